"""The `cuda` provider: CUDA C++ stages in a generated kernel, compiled by NVRTC on first use."""

import torch

from opir.errors import RegistrationError
from opir.ir import Op, Reject, ops, registry
from opir.ir.impl import Verdict
from opir.ir.ops import backward
from opir.ir.ops.attention import cached_attention
from opir.providers.cuda.parts import SOURCES, in_own_namespace
from opir.providers.decode import DecodeKernels
from opir.providers.matvec import MatvecKernels
from opir.providers.rows.provider import RowProvider, Stage, architecture, gpu_availability

__all__ = ["register_stage"]


class _Cuda(RowProvider):
    name = "cuda"

    def availability(self) -> Verdict:
        if not (gpu := gpu_availability()):
            return gpu
        try:
            from opir.providers.cuda import compiler

            compiler.version()
        except (ImportError, OSError, RuntimeError) as error:
            return Reject(f"NVRTC does not load ({error}); install cuda-bindings and nvidia-cuda-nvrtc")
        return True

    def runs_on(self, device: torch.device) -> Verdict:
        from opir.providers.cuda import compiler

        if not (verdict := super().runs_on(device)):
            return verdict
        return Reject(why) if (why := compiler.obstacle(architecture(device))) else True


PROVIDER = _Cuda()


def register_stage(op: Op, source: str) -> None:
    """Make `cuda` a provider of a rowwise op. `source` defines a C++ function named after the op."""
    if not isinstance(source, str) or getattr(op, "name", "") not in source:
        raise RegistrationError(f"The stage of {op!r} must be C++ source that defines a function named after the op.")
    PROVIDER.add_stage(op, Stage(in_own_namespace(op, source) if _is_users(op) else source))


def _is_users(op: Op) -> bool:
    """For anything else, `add_stage` raises, and nothing may have changed."""
    return isinstance(op, Op) and not registry.is_built_in(op)


_GATED = ops.silu_and_mul, ops.gelu_and_mul, backward.silu_and_mul_backward, backward.gelu_and_mul_backward
_ROTARY = ops.rotary_embedding, ops.apply_rotary, backward.apply_rotary_backward
for _stage, _ops in (
    (Stage(SOURCES / "norm.cuh"), (ops.rms_norm, ops.fused_add_rms_norm, backward.rms_norm_backward)),
    (Stage(SOURCES / "activation.cuh"), _GATED),
    (Stage(SOURCES / "linear.cuh"), (ops.residual_add,)),
    (Stage(SOURCES / "quant.cuh"), (ops.static_quant, ops.dynamic_quant)),
    (Stage(SOURCES / "rotary.cuh", max_width=256), _ROTARY),
):
    for _op in _ops:
        PROVIDER.add_stage(_op, _stage)
for _op in (ops.linear, ops.scaled_linear):
    PROVIDER.stages[_op] = Stage(SOURCES / "linear.cuh")
    PROVIDER.add_skeleton(_op, MatvecKernels)
PROVIDER.add_skeleton(ops.attention, DecodeKernels)
PROVIDER.add_skeleton(cached_attention, DecodeKernels)
