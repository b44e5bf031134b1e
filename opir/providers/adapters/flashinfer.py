"""The `flashinfer` provider.

Its fused norm does not round the sum, and its gated activations do not round the activation. They take only 16-bit
types, where that shows, so they serve no call of those ops.
"""

import functools
import importlib
import math
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from opir.dispatch.impl import Verdict
from opir.ir import Reject, ops
from opir.ir.dtypes import FLOATS, HALVES
from opir.providers.adapters import _common as needs

_HEAD_SIZES = (64, 128, 256, 512)
_NORM_ALIGNMENT = 128


def _available() -> Verdict:
    return needs.has_gpu() and needs.imports("flashinfer", "flashinfer-python")


@functools.cache
def _library() -> Any:
    return importlib.import_module("flashinfer")


def _takes_norm(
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
        and (weight_offset in (0.0, 1.0) or Reject("takes a weight_offset of 0 or 1"))
        and needs.tensors(HALVES, x=x, weight=weight)
        and needs.rounds_once(x, multiply_in_fp32)
        and needs.contiguous(x=x, weight=weight)
        and (x.shape[-1] % 8 == 0 or Reject("needs rows of a multiple of 8 columns"))
        and needs.aligned(16, weight=weight)
        # Its kernel for contiguous rows is compiled for this alignment, and a slice of one row counts as contiguous.
        and needs.aligned(math.gcd(_NORM_ALIGNMENT, x.shape[-1] * x.itemsize), x=x)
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
    norm = _library().gemma_rmsnorm if weight_offset else _library().rmsnorm
    return norm(needs.as_matrix(x), weight, eps=float(epsilon)).view(x.shape)


def _takes_rotary(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> Verdict:
    return (
        (key is not None or Reject("needs a key"))
        and (head_size in _HEAD_SIZES or Reject(f"takes heads of {', '.join(map(str, _HEAD_SIZES))}"))
        # Each half of the turning columns must be whole vectors, of up to 16 elements.
        and (cos_sin_cache.shape[1] % 32 == 0 or Reject("needs a rotary dimension that is a multiple of 32"))
        and needs.tensors(HALVES, query=query, key=key)
        and needs.tensors(FLOATS, cos_sin_cache=cos_sin_cache)
    )


def _rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor | None]:
    positions, table = needs.looked_up(positions, cos_sin_cache)
    if not is_neox:
        table = F.pad(table, (0, 0, 0, 1))  # for neighbouring pairs it loads half a vector past the end of a row
    heads = [x for x in (query, key) if x is not None]
    queries, keys = (needs.as_matrix(x, len(positions)) for x in heads)
    _library().apply_rope_with_cos_sin_cache_inplace(positions, queries, keys, head_size, table.float(), bool(is_neox))
    return queries.view(query.shape), keys.view(heads[1].shape)


def register() -> None:
    provides = functools.partial(needs.provide, "flashinfer", _available)
    provides(ops.rms_norm, _rms_norm, _takes_norm)
    provides(ops.rotary_embedding, _rotary_embedding, _takes_rotary, ("query", "key"))
