"""The built-in stages, each named after its op. The skeleton passes the row's width last, and rounds each result."""

import triton
import triton.language as tl

from opir.providers.triton.language import narrow, round_like, row_sum, sigmoid, widen


@triton.jit
def rms_norm(
    x: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    weight_offset: tl.tensor,
    multiply_in_fp32: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    wide = widen(x)
    normed = wide * tl.rsqrt(row_sum(wide * wide, width) * (1.0 / width) + epsilon)
    if weight is not None:
        factor = widen(weight)
        if weight_offset is not None:
            factor += weight_offset
            if not multiply_in_fp32:
                factor = round_like(weight, factor)
        if not multiply_in_fp32:
            normed = round_like(x, normed)
        normed *= factor
    return normed


@triton.jit
def fused_add_rms_norm(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    weight_offset: tl.tensor,
    multiply_in_fp32: tl.constexpr,
    width: tl.constexpr,
) -> tuple:
    total = narrow(widen(x) + widen(residual), x.dtype)
    return rms_norm(total, weight, epsilon, weight_offset, multiply_in_fp32, width), total


@triton.jit
def silu_and_mul(gate: tl.tensor, up: tl.tensor, width: tl.constexpr) -> tl.tensor:
    wide = widen(gate)
    return round_like(gate, wide * sigmoid(wide)) * widen(up)


@triton.jit
def gelu_and_mul(gate: tl.tensor, up: tl.tensor, tanh: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    wide = widen(gate)
    if tanh:
        # (1 + tanh(u)) / 2 is sigmoid(2 u).
        gelu = wide * sigmoid(wide * (wide * wide * 0.07135481627260025 + 1.5957691216057308))
    else:
        gelu = wide * 0.5 * (1.0 + tl.erf(wide * 0.7071067811865476))
    return round_like(gate, gelu) * widen(up)
