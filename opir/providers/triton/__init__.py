"""The `triton` provider: Triton stages in a generated kernel. Under `TRITON_INTERPRET=1` it takes CPU tensors."""

import os
import sysconfig
from collections.abc import Callable
from typing import TypeVar

import torch

from opir.errors import RegistrationError
from opir.ir import Op, Reject, ops
from opir.ir.impl import Verdict
from opir.providers.decode import BareDecodeKernels
from opir.providers.rows import forms
from opir.providers.rows.provider import RowProvider, Stage, gpu_availability

__all__ = ["register_stage"]
F = TypeVar("F")

# Python 3.11 shows these half read to other threads, and Triton's import then fails beside a first `torch.compile`.
sysconfig.get_config_vars()


def _interpreter_requested() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class _Triton(RowProvider):
    name = "triton"

    def availability(self) -> Verdict:
        if not _interpreter_requested() and not (gpu := gpu_availability()):
            return Reject(f"{gpu.reason}, and TRITON_INTERPRET is not 1")  # type: ignore[union-attr]
        try:
            from opir.providers.triton import language
        except ImportError as error:
            return Reject(f"Triton does not import ({error}); install triton")
        if language.INTERPRETED.value != _interpreter_requested():
            return Reject("TRITON_INTERPRET changed after Triton was imported; set it before")
        return True

    def runs_on(self, device: torch.device) -> Verdict:
        return (device.type == "cpu" and _interpreter_requested()) or super().runs_on(device)


PROVIDER = _Triton()


def register_stage(op: Op) -> Callable[[F], F]:
    """Decorate a `triton.jit` function to make `triton` a provider of a rowwise op."""

    def register(function: F) -> F:
        if not hasattr(function, "fn"):
            raise RegistrationError(
                f"The stage of {op!r} is not a Triton function. Put @triton.jit below this decorator."
            )
        PROVIDER.add_stage(op, Stage(function))
        return function

    return register


for _op in forms.BUILT_IN:
    # By name, so that Triton is not imported yet. It takes minutes to compile a rotation of very wide heads.
    PROVIDER.add_stage(_op, Stage(_op.name, max_width=1024) if "rotary" in _op.name else Stage(_op.name))
PROVIDER.add_skeleton(ops.attention, BareDecodeKernels)
