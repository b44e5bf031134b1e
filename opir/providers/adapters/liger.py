"""The `liger` provider: the forward kernels of Liger Kernel."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from opir.dispatch.impl import Verdict
from opir.ir import Reject, ops
from opir.ir.dtypes import FLOATS
from opir.providers.adapters import _common as needs

_MAX_WIDTH = 65536
_MODULES = ("rms_norm", "fused_add_rms_norm", "swiglu", "geglu")


def _available() -> Verdict:
    verdict = needs.has_gpu()
    for name in _MODULES:
        verdict = verdict and needs.imports(f"liger_kernel.ops.{name}", "liger-kernel")
    return verdict


@functools.cache
def _forward(name: str) -> Any:
    return getattr(importlib.import_module(f"liger_kernel.ops.{name}"), f"{name}_forward")


def _fits(x: Tensor) -> Verdict:
    return x.shape[-1] <= _MAX_WIDTH or Reject(f"takes rows of up to {_MAX_WIDTH} columns")


def _takes_norm(
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None,
    *,
    weight_offset: float,
    multiply_in_fp32: bool,
) -> Verdict:
    if weight is not None and weight_offset and not multiply_in_fp32 and weight.dtype != torch.float32:
        return Reject("does not round weight + weight_offset, so with an offset it needs multiply_in_fp32=True")
    return (
        needs.whole_row_norm(weight, variance_size, needs_weight=False)
        and needs.tensors(FLOATS, x=x)
        and (weight is None or needs.tensors(FLOATS, weight=weight))
        and needs.contiguous(weight=weight)
        and needs.even_rows("x", x)
        and _fits(x)
    )


def _rms_norm(
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
    *,
    weight_offset: float = 0.0,
    multiply_in_fp32: bool = False,
) -> Tensor:
    mode = "gemma" if multiply_in_fp32 else "llama"
    with torch.cuda.device_of(x):
        return _forward("rms_norm")(x, weight, float(epsilon), float(weight_offset), mode, None)[0]


def _takes_add_norm(x: Tensor, residual: Tensor, weight: Tensor | None, *rest: Any, **options: Any) -> Verdict:
    return (
        needs.whole_row_norm(weight, None)
        and _takes_norm(x, weight, *rest, **options)
        and needs.even_rows("residual", residual)
    )


def _fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
    *,
    weight_offset: float = 0.0,
    multiply_in_fp32: bool = False,
) -> tuple[Tensor, Tensor]:
    mode = "gemma" if multiply_in_fp32 else "llama"
    with torch.cuda.device_of(x):
        return _forward("fused_add_rms_norm")(x, residual, weight, float(epsilon), float(weight_offset), mode)[:2]


def _takes_gated(gate: Tensor, up: Tensor | None, approximate: str = "tanh") -> Verdict:
    if up is None:
        return Reject("needs up as a tensor of its own")  # its kernel for halves does not round the activation
    if approximate != "tanh":
        return Reject("has GELU only with approximate='tanh'")
    # The kernels step through their inputs with the stride of their output.
    return needs.tensors(FLOATS, gate=gate, up=up) and needs.contiguous(gate=gate, up=up) and _fits(gate)


def _gated(name: str, gate: Tensor, up: Any) -> Tensor:
    with torch.cuda.device_of(gate):
        return _forward(name)(gate, up)[-1]


def _silu_and_mul(gate: Tensor, up: Tensor | None = None) -> Tensor:
    return _gated("swiglu", gate, up)


def _gelu_and_mul(gate: Tensor, up: Tensor | None = None, approximate: str = "none") -> Tensor:
    return _gated("geglu", gate, up)


def register() -> None:
    provides = functools.partial(needs.provide, "liger", _available)
    provides(ops.rms_norm, _rms_norm, _takes_norm)
    provides(ops.fused_add_rms_norm, _fused_add_rms_norm, _takes_add_norm)
    provides(ops.silu_and_mul, _silu_and_mul, _takes_gated)
    provides(ops.gelu_and_mul, _gelu_and_mul, _takes_gated)
