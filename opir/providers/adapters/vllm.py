"""The `vllm` provider: the kernels that vLLM registers under `torch.ops._C`.

Its quantisations are left out: they do not treat NaN, rows of zeros and the division by the scale as the ops do.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from opir.dispatch.impl import Verdict
from opir.ir import Reject, ops
from opir.ir.dtypes import FLOATS
from opir.providers.adapters import _common as needs

_KERNELS = ("rms_norm", "fused_add_rms_norm", "silu_and_mul", "gelu_and_mul", "gelu_tanh_and_mul", "rotary_embedding")
_EXTENSIONS = ("vllm._C_stable_libtorch", "vllm._C")
_C: Any = torch.ops._C


def _available() -> Verdict:
    def missing() -> list[str]:
        return [name for name in _KERNELS if not hasattr(_C, name)]

    if not (gpu := needs.has_gpu()):
        return gpu
    # Releases divide the kernels between the two extensions in different ways.
    imported = [needs.imports(extension, "vllm") for extension in _EXTENSIONS if missing()]
    if not missing():
        return True
    return Reject(f"this vLLM has no {', '.join(missing())}") if any(imported) else imported[0]


def _takes_weight(
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None,
    *,
    weight_offset: float,
    multiply_in_fp32: bool,
) -> Verdict:
    return (
        needs.whole_row_norm(weight, variance_size)
        and (not weight_offset or Reject("does not take weight_offset"))
        and needs.rounds_once(x, multiply_in_fp32)
        and needs.tensors(FLOATS, x=x, weight=weight)
        and needs.contiguous(weight=weight)
    )


def _takes_norm(x: Tensor, weight: Tensor | None, *rest: Any, **options: Any) -> Verdict:
    return (
        _takes_weight(x, weight, *rest, **options)
        and needs.even_rows("x", x, 16)
        and needs.aligned(16, x=x, weight=weight)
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
    out, width = x.new_empty(x.shape), x.shape[-1]
    _C.rms_norm(out.view(-1, width), x.view(-1, width), weight, epsilon)
    return out


def _takes_add_norm(x: Tensor, residual: Tensor, weight: Tensor | None, *rest: Any, **options: Any) -> Verdict:
    # It works on copies of the rows, so their layout does not matter.
    return _takes_weight(x, weight, *rest, **options) and needs.aligned(16, weight=weight)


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
    rows, total = needs.as_matrix(x), needs.as_matrix(residual)
    _C.fused_add_rms_norm(rows, total, weight, epsilon)
    return rows.view(x.shape), total.view(x.shape)


def _takes_gated(gate: Tensor, up: Tensor | None, approximate: str = "none") -> Verdict:
    if up is not None:
        return Reject("needs gate and up as the halves of one tensor")
    # From sm_100 on it loads 32 bytes at once.
    return needs.tensors(FLOATS, gate=gate) and needs.contiguous(gate=gate) and needs.aligned(32, gate=gate)


def _gated(kernel: Any, both: Tensor) -> Tensor:
    out = both.new_empty((*both.shape[:-1], both.shape[-1] // 2))
    kernel(out, both)
    return out


def _silu_and_mul(gate: Tensor, up: Tensor | None = None) -> Tensor:
    return _gated(_C.silu_and_mul, gate)


def _gelu_and_mul(gate: Tensor, up: Tensor | None = None, approximate: str = "none") -> Tensor:
    return _gated(_C.gelu_tanh_and_mul if approximate == "tanh" else _C.gelu_and_mul, gate)


def _takes_rotary(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> Verdict:
    return (
        needs.tensors(FLOATS, query=query, key=key)
        and needs.tensors(FLOATS, cos_sin_cache=cos_sin_cache)
        and (key is None or query.numel() % key.numel() == 0 or Reject("needs the key's heads to divide the query's"))
    )


def _rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor | None]:
    positions, table = needs.looked_up(positions, cos_sin_cache)
    queries = needs.as_matrix(query, len(positions))
    keys = None if key is None else needs.as_matrix(key, len(positions))
    _C.rotary_embedding(positions, queries, keys, head_size, table, bool(is_neox))
    return queries.view(query.shape), None if key is None or keys is None else keys.view(key.shape)


def register() -> None:
    provides = functools.partial(needs.provide, "vllm", _available)
    provides(ops.rms_norm, _rms_norm, _takes_norm)
    provides(ops.fused_add_rms_norm, _fused_add_rms_norm, _takes_add_norm, ("x", "residual"))
    provides(ops.silu_and_mul, _silu_and_mul, _takes_gated)
    provides(ops.gelu_and_mul, _gelu_and_mul, _takes_gated)
    provides(ops.rotary_embedding, _rotary_embedding, _takes_rotary, ("query", "key"))
