"""Asking, while compiling, which provider would serve a call."""

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from opir import _torch
from opir.ir import Op, library, ops
from opir.ir.dispatch import Choice
from opir.ir.impl import NATIVE
from opir.ir.signature import Args
from opir.ir.state import STATE, UNSET, Layer, Priorities, stack


class Selector:
    """Selects once for each kind of call: layers repeat, and so does the answer."""

    def __init__(self, priorities: Priorities) -> None:
        self.priorities = priorities
        self.choices: dict[tuple[Op, str], Choice] = {}
        self._targets: dict[Any, Any] = {}

    def choice(self, op: Op, args: Args) -> Choice:
        if (kind := _kind(op, args)) not in self.choices:
            self.choices[kind] = library.select_while_tracing(op.order(self.priorities), args)
        return self.choices[kind]

    def provider(self, op: Op, args: Args) -> str:
        """The first that may serve the call."""
        return self.choice(op, args).candidates[0].provider

    def is_native(self, op: Op, args: Args) -> bool:
        return self.provider(op, args) == NATIVE

    def reasons(self, op: Op, args: Args) -> str:
        return "; ".join(f"{provider}: {reason}" for provider, reason in self.choice(op, args).passed_over)

    def target(self, op: Op, args: Args, in_place: bool = False) -> Any:
        if (kind := (_kind(op, args), in_place)) not in self._targets:
            define = library.updating_op if in_place else library.lowered_op
            self._targets[kind] = define(op.order(self.priorities), self.choice(op, args), args)
        return self._targets[kind]


class PrioritySource:
    """The priority that a backend's passes select under: `base`, beneath the blocks in force.

    With `keep`, the blocks in force at the first compile stand in for calls made outside any.
    """

    def __init__(self, base: Priorities = UNSET, keep: bool = True) -> None:
        self._base = base
        self._kept: Priorities | None = None if keep else UNSET

    @contextlib.contextmanager
    def selecting(self) -> Iterator[Selector]:
        """Afterwards, Dynamo recompiles where another priority would answer the selector's questions differently."""
        if self._kept is None:
            self._kept = STATE.priorities
        selector = Selector(self._priorities())
        yield selector
        asked = [(op, op.order(selector.priorities)) for op in dict.fromkeys(op for op, _ in selector.choices)]

        def unchanged() -> bool:
            priorities = self._priorities()
            return all(order.text == op.order(priorities).text for op, order in asked)

        if asked:
            _torch.add_guard(unchanged, "opir: the priority of an op changed")

    def bars(self, op: Op) -> bool:
        """Does a strict list leave the op with no provider that runs here?"""
        return not any(impl.supported for impl in op.order(self._priorities()).impls)

    def _priorities(self) -> Priorities:
        ambient = self._kept if STATE.priorities is UNSET and self._kept else STATE.priorities
        return _lenient(ambient if self._base is UNSET else stack(*self._base.layers, *ambient.layers))


def _lenient(priorities: Priorities) -> Priorities:
    """cuBLAS and flash attention are no fallback, so a strict list bars them from a graph only if it names the op."""
    if not any(layer.strict for layer in priorities.layers):
        return priorities
    listings = {op.name: op.listing(priorities) for op in (ops.attention, ops.linear, ops.scaled_linear)}
    lists = tuple((name, (*found.providers, NATIVE)) for name, found in listings.items() if found.strict > found.own)
    return stack(*priorities.layers, Layer(per_op=lists))


def _kind(op: Op, args: Args) -> tuple[Op, str]:
    def facts(arg: Any) -> Any:
        if isinstance(arg, list | tuple):
            return [facts(item) for item in arg]
        if isinstance(arg, Tensor):
            return arg.shape, arg.stride(), arg.storage_offset(), arg.dtype, arg.device, arg.requires_grad
        return arg

    return op, repr(facts(args))
