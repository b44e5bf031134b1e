"""A composite op, served by one provider's launches of its parts. Each product takes the rowwise ops after it along."""

from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from torch import Tensor

from opir import _torch
from opir.dispatch.arguments import Args
from opir.dispatch.impl import KernelFailure, Runner, Verdict
from opir.ir import Impl, Op, Reject
from opir.ir.fused import op_of
from opir.ir.group import Builder, Port
from opir.ir.operands import Decline
from opir.ir.roles import Composite
from opir.providers.skeletons.provider import RowProvider


@attrs.frozen
class _Held:
    """Stands for a tensor, by its place among the call's arguments followed by each launch's result."""

    place: int


def _filled(wired: Args, held: Sequence[Any]) -> Args:
    return tuple(held[arg.place] if isinstance(arg, _Held) else arg for arg in wired)


def _launches(role: Composite, args: Args) -> list[tuple[Op, Args]]:
    chains: list[list[tuple[Op, Args]]] = []

    def call(op: Op, *given: Any) -> _Held:
        if not op.rowwise or not chains:
            chains.append([])
        chains[-1].append((op, given))
        return _Held(len(args) + len(chains) - 1)

    def joined(place: int, chain: list[tuple[Op, Args]]) -> tuple[Op, Args]:
        builder, last = Builder(), dict[Any, Port]()
        for op, given in chain:
            (last[_Held(place)],) = builder.call(op, (last.get(arg, arg) for arg in given))
        group, wired = builder.finish()
        return (op_of(group), wired) if len(chain) > 1 else chain[0]

    role.parts(call, *(_Held(place) if isinstance(arg, Tensor) else arg for place, arg in enumerate(args)))
    return [joined(place, chain) for place, chain in enumerate(chains, len(args))]


@attrs.frozen
class CompositeKernels:
    provider: RowProvider
    op: Op

    def _calls(self, args: Args) -> Iterator[tuple[Any, Args, Args]]:
        """Each launch's kernels, its arguments as wired, and those with a stand-in for each earlier result."""
        if not isinstance(self.op.role, Composite):
            raise Decline("cannot join an op of several launches to another")
        held, launches = list(args), _launches(self.op.role, args)
        for number, (op, wired) in enumerate(launches, 1):
            kernels, given = op.impls[self.provider.name].kernels, _filled(wired, held)
            yield kernels, wired, given
            if number < len(launches):
                (result,) = kernels.outputs(given)  # type: ignore[union-attr]
                held.append(_torch.empty_beside(args[0], result.shape, result.dtype))

    def accepts(self, args: Args) -> Verdict:
        try:
            verdicts = (kernels.accepts(given) for kernels, _, given in self._calls(args))
            return next((verdict for verdict in verdicts if not verdict), True)
        except Decline as decline:
            return Reject(str(decline))

    def give_up(self, args: Args, failure: KernelFailure) -> None:
        for kernels, _, given in self._calls(args):
            kernels.give_up(given, failure)

    def impl_for(self, op: Op) -> Impl:
        return self.provider.impl_for(op)

    def outputs(self, args: Args) -> Sequence[Any]:
        *_, (kernels, _, given) = self._calls(args)
        return kernels.outputs(given)

    def prepare(self, args: Args, targets: Sequence[int | None] | None) -> Runner | None:
        if targets:
            return None
        launches = [(kernels.prepare(given, None), wired) for kernels, wired, given in self._calls(args)]

        def run(args: Args) -> Any:
            held = list(args)
            for launch, wired in launches:
                held.append(launch(_filled(wired, held)))
            return held[-1]

        return run
