"""Routers in the row skeleton. A warp holds a token's logits, and each of its first lanes gets one of the choices."""

from collections.abc import Callable, Sequence
from typing import Any

from opir.ir import Op
from opir.ir.dtypes import FLOATS
from opir.ir.operands import Decline
from opir.ir.roles import Router
from opir.providers.skeletons.flow import Flow, Step
from opir.providers.skeletons.provider import RowKernels

_MOST_COLUMNS, _MOST_CHOICES = 1024, 32


def check_router(steps: Sequence[Step]) -> None:
    step, *others = steps
    if others or not isinstance(step.op.role, Router):
        raise Decline("runs a router on logits in memory, with no other stage beside it")
    if step.shape[-1] > _MOST_COLUMNS or step.results[0].shape[-1] > _MOST_CHOICES:
        raise Decline(f"chooses up to {_MOST_CHOICES} of up to {_MOST_COLUMNS} experts")
    if step.results[0].dtype not in FLOATS:
        raise Decline(f"gives float16, bfloat16 and float32, and not {step.results[0].dtype}")


class RouterKernels(RowKernels):
    """One provider's kernels for a router that has a launch of its own."""

    in_place = False

    def form_of(self, op: Op) -> Callable[..., Any]:
        return op.form if isinstance(op.role, Router) else super().form_of(op)

    def check(self, flow: Flow) -> None:
        check_router(flow.steps)
