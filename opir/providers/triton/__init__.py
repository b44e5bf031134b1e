"""The `triton` provider: Triton stages in a generated kernel. Under `TRITON_INTERPRET=1` it takes CPU tensors."""

import os
import sysconfig
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from opir import _torch
from opir.dispatch.impl import Verdict
from opir.errors import RegistrationError
from opir.ir import Attention, Op, Reject, Rowwise, registry
from opir.ir.roles import Composite, IndexedProduct, PagedAttention, PagedWrite
from opir.providers.skeletons.attention import BareDecodeKernels
from opir.providers.skeletons.attention_blocks import BlocksKernels
from opir.providers.skeletons.composite import CompositeKernels
from opir.providers.skeletons.in_turn import InTurn
from opir.providers.skeletons.indexed import GroupedKernels
from opir.providers.skeletons.paged import PagedKernels, PagedWriteKernels
from opir.providers.skeletons.pdl import Launch
from opir.providers.skeletons.provider import RowProvider, gpu_availability

__all__ = ["register_stage"]
F = TypeVar("F")

# Python 3.11 shows these half read to other threads, and Triton's import then fails beside a first `torch.compile`.
sysconfig.get_config_vars()


def _interpreter_requested() -> bool:
    return os.environ.get("TRITON_INTERPRET", "").lower() in ("1", "true", "on", "yes", "y")


class _Triton(RowProvider):
    name = "triton"
    max_shuffled_width = 1024  # wider ones take minutes to compile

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

    def rehearse(self, launch: Launch, operands: Sequence[Any]) -> None:
        if _interpreter_requested():
            return
        with _torch.unobserved():
            launch([_on_meta(operand) for operand in operands])


def _on_meta(operand: Any) -> Any:
    """A tensor or an output as a meta tensor, whose address Triton takes for an aligned one."""
    if isinstance(operand, torch.Tensor):
        return torch.empty_strided(operand.shape, operand.stride(), dtype=operand.dtype, device="meta")
    return torch.empty(operand.shape, dtype=operand.dtype, device="meta") if hasattr(operand, "shape") else operand


def _attention(provider: RowProvider, op: Op) -> InTurn:
    return InTurn((BareDecodeKernels(provider, op), BlocksKernels(provider, op)))


PROVIDER = _Triton(
    {
        Attention: _attention,
        PagedAttention: PagedKernels,
        PagedWrite: PagedWriteKernels,
        IndexedProduct: GroupedKernels,
        Composite: CompositeKernels,
    }
)


def register_stage(op: Op) -> Callable[[F], F]:
    """Decorate a `triton.jit` function to make `triton` a provider of a rowwise op."""

    def register(function: F) -> F:
        if not hasattr(function, "fn"):
            raise RegistrationError(
                f"The stage of {op!r} is not a Triton function. Put @triton.jit below this decorator."
            )
        PROVIDER.check_takes_stage(op, Rowwise)
        PROVIDER.add_stage(op, function)
        return function

    return register


def _has_stage(op: Op) -> bool:
    if isinstance(op.role, IndexedProduct):
        return op.role.index is not None and op.role.format.dtype is None
    return isinstance(op.role, Rowwise | Composite | PagedWrite) or (isinstance(op.role, Attention) and not op.updates)


for _op in registry.all_ops():
    if _has_stage(_op):
        PROVIDER.add_stage(_op, _op.name)  # its name in `stages.py`, so that Triton is not imported yet
