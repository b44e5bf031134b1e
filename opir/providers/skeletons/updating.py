"""What the skeletons share whose ops update state, such as a cache."""

from collections.abc import Sequence

import torch

from opir.dispatch.arguments import Args
from opir.dispatch.impl import Runner
from opir.providers.skeletons.provider import RowKernels


class UpdatingKernels(RowKernels):
    """The kernel updates each state where it lies. A pure call gives it a copy."""

    def prepare(self, args: Args, targets: Sequence[int | None] | None) -> Runner | None:
        if not self.op.updates:
            return None if targets else super().prepare(args, None)
        if targets:
            return super().prepare(args, targets)
        places = self.op._inplace_places
        states = [place for place in places if place is not None]

        def with_new_states(args: Args) -> Args:
            new = {slot: args[slot].clone(memory_format=torch.contiguous_format) for slot in states}
            return tuple(new.get(slot, arg) for slot, arg in enumerate(args))

        run = super().prepare(with_new_states(args), places)
        return run and (lambda args: run(with_new_states(args)))
