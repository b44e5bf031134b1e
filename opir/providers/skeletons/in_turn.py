"""Several skeletons of one provider for one op. The first that takes a call serves it."""

from collections.abc import Sequence
from typing import Any

import attrs

from opir.dispatch.arguments import Args
from opir.dispatch.impl import KernelFailure, Runner, Verdict
from opir.ir import Impl, Op, Reject
from opir.providers.skeletons.provider import has_real_sizes


@attrs.frozen
class InTurn:
    """Kernels that hand each call to the first of their skeletons that takes it."""

    skeletons: tuple[Any, ...]
    """Their kernels, from the most specialised to the most general. All but the last have a `title`."""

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

    def passed_over(self, args: Args) -> dict[str, str]:
        """Why each one before the one that serves declines. With symbolic sizes, that is left to each call."""
        reasons = {}
        for kernels in self.skeletons[:-1] if has_real_sizes(args) else ():
            if verdict := kernels.accepts(args):
                break
            reasons[f"{kernels.provider.name}'s {kernels.title}"] = verdict.reason
        return reasons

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
