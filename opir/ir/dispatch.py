"""Choosing a provider for a call. Eager calls and lowering share `Order.select`."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from opir.errors import NoProviderError
from opir.ir.impl import Impl, Reject, Runner, Verdict
from opir.ir.signature import Args

if TYPE_CHECKING:
    from opir.ir.op import Op

_MEMO_LIMIT = 4096


@attrs.frozen
class Choice:
    """The provider that serves a call. Several, if only the run-time arguments can tell them apart."""

    candidates: tuple[Impl, ...]
    passed_over: tuple[tuple[str, str], ...]


class Route:
    """The chosen provider for one kind of call, with its runner made on first use."""

    def __init__(self, impl: Impl) -> None:
        self.impl = impl
        self.run: Runner = self._first_run
        self.run_inplace: Runner | None = None

    def _first_run(self, args: Args) -> Any:
        self.run = self.impl.runner(args)
        return self.run(args)


class Order:
    """The providers to try for an op, best first. It ends in native unless the priority is strict."""

    def __init__(
        self, op: "Op", impls: Sequence[Impl], barred: Sequence[tuple[str, str]] = (), parts: Sequence["Order"] = ()
    ) -> None:
        self.op = op
        self.impls = tuple(impls)
        self.barred = tuple(barred)
        self.divisible = bool(parts)
        """Whether native, for a composed op, means that its members are served one by one."""
        self.text: str = repr([[(i.provider, bool(i.backward)) for i in impls], *(part.text for part in parts)])
        """Equal for orders of one op that choose alike."""
        self.routes: dict[Any, Route] = {}

    def select(self, args: Args, ask: Callable[[Impl, Args], Verdict | None] = Impl.accepts) -> Choice:
        """The first provider that accepts `args`. One for which `ask` cannot tell (None) stays a candidate."""
        self.op.check(args)
        candidates, passed_over = [], list(self.barred)
        for impl in self.impls:
            verdict = ask(impl, args)
            if isinstance(verdict, Reject):
                passed_over.append((impl.provider, verdict.reason))
                continue
            candidates.append(impl)
            if verdict:
                break
        if not candidates:
            reasons = "".join(f"\n  {provider}: {reason}" for provider, reason in passed_over)
            raise NoProviderError(
                f"No listed provider serves this call of {self.op.name}, and strict=True forbids falling back to "
                f"native.{reasons}\nAdd 'native' to the priority list, or drop strict.",
                passed_over,
            )
        return Choice(tuple(candidates), tuple(passed_over))

    def route(self, args: Args, key: Any) -> Route:
        """Select, and remember the answer under `key` unless a user's predicate had a say: that may read anything."""
        route = self.routes.get(key)
        if route is None:
            route = Route(self.select(args).candidates[0])
            asked = self.impls[: self.impls.index(route.impl) + 1]
            if key is not None and all(impl.predicate is None for impl in asked):
                if len(self.routes) >= _MEMO_LIMIT:
                    self.routes.clear()
                self.routes[key] = route
        return route
