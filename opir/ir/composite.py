"""The launches of a composite op: each of its products, fused with the rowwise ops that follow it."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
from torch import Tensor

from opir.dispatch.arguments import Args
from opir.ir.fused import op_of
from opir.ir.group import Builder, Port
from opir.ir.op import Op
from opir.ir.roles import Composite

Launches = list[tuple[Op, Args]]
"""Calls in order. The last one gives the op's result."""


@attrs.frozen
class _Held:
    """Stands for a tensor, by its place among the op's arguments followed by each launch's result."""

    place: int


def launches(role: Composite, args: Args) -> Launches:
    """They serve every call that has tensors in the same places as `args`, and the same other arguments."""
    chains: list[Launches] = []

    def call(op: Op, *given: Any) -> _Held:
        if not op.rowwise or not chains:
            chains.append([])
        chains[-1].append((op, given))
        return _Held(len(args) + len(chains) - 1)

    def joined(result: _Held, chain: Launches) -> tuple[Op, Args]:
        builder, latest = Builder(), dict[Any, Port]()
        for op, given in chain:
            (latest[result],) = builder.call(op, (latest.get(arg, arg) if arg == result else arg for arg in given))
        group, wired = builder.finish()
        return (op_of(group), wired) if len(chain) > 1 else chain[0]

    role.parts(call, *(_Held(place) if isinstance(arg, Tensor) else arg for place, arg in enumerate(args)))
    return [joined(_Held(place), chain) for place, chain in enumerate(chains, len(args))]


def run(calls: Sequence[tuple[Any, Args]], args: Args, call: Callable[[Any, Args], Any]) -> Any:
    """The op's result, where `call` gives that of each launch, or of what stands for its op."""
    held = list(args)
    for op, wired in calls:
        held.append(call(op, tuple(held[arg.place] if isinstance(arg, _Held) else arg for arg in wired)))
    return held[-1]
