"""What the skeletons share whose ops update state, such as a cache."""

from collections.abc import Sequence

import torch

from opir.dispatch.arguments import Args
from opir.dispatch.impl import Runner
from opir.providers.skeletons.provider import RowKernels


class UpdatingKernels(RowKernels):
    """Every output but the first is a state, which the kernel updates where it lies. A pure call gives it a copy."""

    def prepare(self, args: Args, targets: Sequence[int | None] | None) -> Runner | None:
        states = [out.slot for out in self.flow(args).outputs[1:]]
        if not states:
            return None if targets else super().prepare(args, None)
        if targets:
            return super().prepare(args, targets)

        def with_new_states(args: Args) -> Args:
            new = {slot: args[slot].clone(memory_format=torch.contiguous_format) for slot in states}
            return tuple(new.get(slot, arg) for slot, arg in enumerate(args))

        run = super().prepare(with_new_states(args), [None, *states])
        return run and (lambda args: run(with_new_states(args)))
