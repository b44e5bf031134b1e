"""Several skeletons of one provider for one op. The first that takes a call serves it."""

from collections.abc import Sequence
from typing import Any

import attrs

from opir.dispatch.arguments import Args
from opir.dispatch.impl import KernelFailure, Runner, Verdict
from opir.ir import Impl, Op, Reject


@attrs.frozen
class InTurn:
    skeletons: tuple[Any, ...]
    """Their kernels, from the most specialised to the most general."""

    def accepts(self, args: Args) -> Verdict:
        # The most general is asked first: it needs no number of rows, which may be symbolic.
        refusals: list[Any] = []
        for kernels in reversed(self.skeletons):
            if verdict := kernels.accepts(args):
                return True
            refusals.insert(0, verdict)
        kind = KernelFailure if any(isinstance(refusal, KernelFailure) for refusal in refusals) else Reject
        return kind("; ".join(dict.fromkeys(refusal.reason for refusal in refusals)))

    def serving(self, args: Args) -> Any:
        """The first's kernels if none takes the call, as when a provider is called by name."""
        return next((kernels for kernels in self.skeletons if kernels.accepts(args)), self.skeletons[0])

    def plan(self, args: Args) -> Any:
        return self.serving(args).plan(args)

    def give_up(self, args: Args, failure: KernelFailure) -> None:
        self.serving(args).give_up(args, failure)

    def impl_for(self, op: Op) -> Impl:
        return self.skeletons[0].impl_for(op)

    def outputs(self, args: Args) -> Sequence[Any]:
        return self.serving(args).outputs(args)

    def prepare(self, args: Args, targets: Sequence[int | None] | None) -> Runner | None:
        return self.serving(args).prepare(args, targets)
