"""A composite op, served by one provider's kernels for each of its launches."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs

from opir import _torch
from opir.dispatch.arguments import Args
from opir.dispatch.impl import KernelFailure, Kernels, Runner, Verdict
from opir.ir import Impl, Op, Reject, composite
from opir.ir.operands import Decline
from opir.ir.roles import Composite
from opir.providers.skeletons.provider import RowProvider


@attrs.frozen
class CompositeKernels:
    """They take a call only if the provider takes each of its launches."""

    provider: RowProvider
    op: Op

    def _launches(self, args: Args) -> composite.Launches:
        if not isinstance(self.op.role, Composite):
            raise Decline("cannot join an op of several launches to another")
        return composite.launches(self.op.role, args)

    def _visit(self, args: Args, visit: Callable[[Kernels, Args], Any]) -> list[Any]:
        """What `visit` gives for each launch. An empty tensor stands in for each result that a later one takes."""
        launches, found = self._launches(args), list[Any]()

        def call(op: Op, given: Args) -> Any:
            kernels: Any = op.impls[self.provider.name].kernels
            found.append(visit(kernels, given))
            (result,) = kernels.outputs(given)
            return None if len(found) == len(launches) else _torch.empty_beside(args[0], result.shape, result.dtype)

        composite.run(launches, args, call)
        return found

    def accepts(self, args: Args) -> Verdict:
        refusals: list[Verdict] = []

        def ask(kernels: Kernels, given: Args) -> None:
            if not (verdict := kernels.accepts(given)):
                refusals.append(verdict)
                raise Decline

        try:
            self._visit(args, ask)
        except Decline as decline:
            return refusals[0] if refusals else Reject(str(decline))
        return True

    def give_up(self, args: Args, failure: KernelFailure) -> None:
        self._visit(args, lambda kernels, given: kernels.give_up(given, failure))

    def impl_for(self, op: Op) -> Impl:
        return self.provider.impl_for(op)

    def outputs(self, args: Args) -> Sequence[Any]:
        return self._visit(args, lambda kernels, given: kernels.outputs(given))[-1]

    def prepare(self, args: Args, targets: Sequence[int | None] | None) -> Runner | None:
        if targets:
            return None
        runners = self._visit(args, lambda kernels, given: kernels.prepare(given, None))
        calls = [(runner, wired) for runner, (_, wired) in zip(runners, self._launches(args), strict=True)]
        return lambda args: composite.run(calls, args, lambda runner, given: runner(given))
