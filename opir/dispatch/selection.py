"""Choosing a provider for a call. Eager calls and lowering share `Order.select`."""

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from opir.dispatch.arguments import Args
from opir.dispatch.impl import Impl, KernelFailure, Reject, Runner, Verdict
from opir.dispatch.table import Entry
from opir.errors import NoProviderError, _KernelUnavailableError, _NoKernelError

log = logging.getLogger(__name__)
_MEMO_LIMIT = 4096


@attrs.frozen
class Choice:
    """The provider that serves a call. Several, if only the run-time arguments can tell them apart."""

    candidates: tuple[Impl, ...]
    passed_over: tuple[tuple[str, str], ...]


class Route:
    """The chosen provider for one kind of call, with its runner made on first use."""

    def __init__(self, impl: Impl, order: "Order", key: Any) -> None:
        self.impl = impl
        self.run_inplace: Runner | None = None
        self._order, self._key = order, key
        self._runner: Runner = self._first_run

    def run(self, args: Args) -> Any:
        try:
            return self._runner(args)
        except _KernelUnavailableError as error:
            other = self.instead(args, error)
        return other.run(args)

    def _first_run(self, args: Args) -> Any:
        self._runner = self.impl.runner(args)
        return self._runner(args)

    def instead(self, args: Args, error: _KernelUnavailableError) -> "Route":
        """The route that takes over from a kernel that has failed."""
        if self.impl.kernels is None:  # a user's function called a kernel by name
            raise error
        self.impl.kernels.give_up(self.impl.signature.numbers_as_tensors(args), KernelFailure(str(error)))
        self._order.routes.pop(self._key, None)
        try:
            other = self._order.route(args, self._key)
        except NoProviderError as last:
            raise _NoKernelError(str(last), last.passed_over) from error
        _warn_once(f"{self.impl!r} declines, and {other.impl!r} serves in its place. {error}")
        return other


@functools.cache
def _warn_once(message: str) -> None:
    log.warning("%s", message)


class Order:
    """The providers to try for an op, best first. It ends in native unless the priority is strict."""

    def __init__(
        self, op: Entry, impls: Sequence[Impl], barred: Sequence[tuple[str, str]] = (), parts: Sequence["Order"] = ()
    ) -> None:
        self.op: Any = op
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
            route = Route(self.select(args).candidates[0], self, key)
            asked = self.impls[: self.impls.index(route.impl) + 1]
            if key is not None and all(impl.predicate is None for impl in asked):
                if len(self.routes) >= _MEMO_LIMIT:
                    self.routes.clear()
                self.routes[key] = route
        return route


Watcher = Callable[[str, dict[str, str]], None]
"""Takes the provider that served a call, and the reasons of those that were expected to."""


class LoweredOrder(Order):
    """The order behind a node of a compiled graph. It tells its watchers when a chosen provider declines after all."""

    def __init__(self, op: Entry, impls: Sequence[Impl], certain: bool) -> None:
        super().__init__(op, impls)
        self.certain = certain
        """Whether the first provider took the call when it was compiled."""
        self._watchers: list[Watcher] = []
        self._known = {self.impls[0]}

    def watch(self, watcher: Watcher) -> None:
        self._watchers.append(watcher)
        self._known = {self.impls[0]}

    def route(self, args: Args, key: Any) -> Route:
        route = self.routes.get(key) or super().route(args, key)
        if route.impl not in self._known:
            self._known.add(route.impl)
            self._tell(route.impl, args)
        return route

    def _tell(self, served: Impl, args: Args) -> None:
        verdicts = {impl.provider: impl.accepts(args) for impl in self.impls[: self.impls.index(served)]}
        unexpected = Reject if self.certain else KernelFailure
        if reasons := {name: verdict.reason for name, verdict in verdicts.items() if isinstance(verdict, unexpected)}:
            log.warning("%r declined a call that it took when compiled. %r serves it.", self.impls[0], served)
            for watcher in self._watchers:
                watcher(served.provider, reasons)
