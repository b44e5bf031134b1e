"""Asking, while compiling, which provider would serve a call."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from opir import _torch
from opir.dispatch.arguments import Args
from opir.dispatch.impl import NATIVE
from opir.dispatch.selection import Choice, Order
from opir.dispatch.state import STATE, UNSET, Layer, Priorities, stack
from opir.distributed import sharding
from opir.errors import NoProviderError
from opir.ir import Op, library, registry
from opir.lowering.nodes import Call, described, needs_gradient
from opir.lowering.report import reasons_text


class Selector:
    """Selects once for each kind of call: layers repeat, and so does the answer."""

    def __init__(self, priorities: Priorities) -> None:
        self.priorities = priorities
        self.orders: dict[Op, Order] = {}
        """Those asked so far. They are kept, since an op makes its orders anew whenever a provider is added."""
        self._choices: dict[tuple[Op, Any], Choice] = {}
        self._targets: dict[Any, Any] = {}

    def order(self, op: Op) -> Order:
        if op not in self.orders:
            self.orders[op] = op.order(self.priorities)
        return self.orders[op]

    def choice(self, op: Op, args: Args) -> Choice:
        if (kind := (op, described(args))) not in self._choices:
            self._choices[kind] = library.select_while_tracing(self.order(op), args)
        return self._choices[kind]

    def provider(self, op: Op, args: Args) -> str:
        """The first that may serve the call."""
        return self.choice(op, args).candidates[0].provider

    def is_native(self, op: Op, args: Args) -> bool:
        return self.provider(op, args) == NATIVE

    def require_provider(self, call: Call) -> None:
        """Raise if a strict list leaves the call with none."""
        op = call.op
        if any(impl.provider == NATIVE for impl in op.order(self.priorities).impls):
            return
        if not any(impl.supported for impl in self.order(op).impls):
            raise NoProviderError(f"the strict priority has no provider of {op.name}")
        if not sharding.involved(args := call.values()):  # a provider will see only this rank's shards
            try:
                self.choice(op, args)
            except NoProviderError as error:
                reasons = reasons_text(error.passed_over)
                raise NoProviderError(f"no provider in the strict priority takes this {op.name} ({reasons})") from None

    def reasons(self, op: Op, args: Args) -> str:
        return reasons_text(self.choice(op, args).passed_over)

    def target(self, call: Call, in_place: bool = False) -> Any:
        """The torch op that runs the call's choice."""
        op, args, differentiated = call.op, call.values(), needs_gradient(call.node)
        if (kind := (op, described(args), in_place, differentiated)) not in self._targets:
            # A weight requires a gradient even under `no_grad`, and native would be traced for a backward.
            seen = args if differentiated else _torch.tree_map_only(Tensor, Tensor.detach, args)
            define = library.updating_op if in_place else library.lowered_op
            self._targets[kind] = define(self.order(op), self.choice(op, args), seen)
        return self._targets[kind]


class PrioritySource:
    """The priority that a backend's passes select under: `base`, beneath the blocks in force.

    With `keep`, the blocks in force at the first compile stand in for calls made outside any.
    """

    def __init__(self, base: Priorities = UNSET, keep: bool = True) -> None:
        self._base = base
        self._kept: Priorities | None = None if keep else UNSET

    @contextlib.contextmanager
    def selecting(self, with_patterns: bool = False) -> Iterator[Selector]:
        """Afterwards, Dynamo recompiles where another priority would answer the selector's questions differently.

        It does so for a new pattern too. Without `with_patterns`, a selector that was asked nothing adds no guard.
        """
        selector = Selector(self.in_force())
        yield selector
        if selector.orders or with_patterns:
            unchanged = Answers(self, {op: order.text for op, order in selector.orders.items()})
            _torch.add_guard(unchanged, "opir: the priority, the definition or the patterns of an op changed")

    def in_force(self) -> Priorities:
        """The priorities for a compile that begins now."""
        if self._kept is None:
            self._kept = STATE.priorities
        return self._priorities()

    def _priorities(self) -> Priorities:
        ambient = self._kept if STATE.priorities is UNSET and self._kept else STATE.priorities
        return _lenient(ambient if self._base is UNSET else stack(*self._base.layers, *ambient.layers))


class Answers:
    """A guard: would these ops have these orders, with the definitions and the patterns that they have now?"""

    def __init__(self, source: PrioritySource, orders: dict[Op, str], every_definition: bool = False) -> None:
        self._source, self.orders = source, orders
        self._revision, self._rewrites = registry.revision(), registry.rewrites_revision()
        # A user's op may have been replaced, or one that its function calls.
        self._replaceable = every_definition or any(map(registry.has_users_code, orders))

    def __call__(self) -> bool:
        replaced = self._replaceable and registry.revision() != self._revision
        if replaced or registry.rewrites_revision() != self._rewrites:
            return False
        priorities = self._source._priorities()
        return all(text == op.order(priorities).text for op, text in self.orders.items())


def _lenient(priorities: Priorities) -> Priorities:
    """cuBLAS and flash attention are no fallback, so a strict list bars them from a graph only if it names the op."""
    if not any(layer.strict for layer in priorities.layers):
        return priorities
    listings = {
        op.name: op.listing(priorities) for op in registry.all_ops() if op.role and not (op.rowwise or op.updates)
    }
    lists = tuple((name, (*found.providers, NATIVE)) for name, found in listings.items() if found.strict > found.own)
    return stack(*priorities.layers, Layer(per_op=lists))
