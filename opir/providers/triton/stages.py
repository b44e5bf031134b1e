"""The built-in stages, each named after its op. The skeleton passes the row's width last, and rounds each result."""

import triton
import triton.language as tl

from opir.providers.triton.language import masked, narrow, quotient, round_like, row_sum, sigmoid, widen


@triton.jit
def _factor(weight: tl.tensor, weight_offset: tl.tensor, multiply_in_fp32: tl.constexpr) -> tl.tensor:
    factor = widen(weight)
    if weight_offset is not None:
        factor += weight_offset
        if not multiply_in_fp32:
            factor = round_like(weight, factor)
    return factor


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
        if not multiply_in_fp32:
            normed = round_like(x, normed)
        normed *= _factor(weight, weight_offset, multiply_in_fp32)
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
def gated_rms_norm(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, epsilon: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    normed = rms_norm(x, weight, epsilon, None, False, width)
    if weight.dtype == x.dtype:
        normed = round_like(x, normed)
    return normed * (widen(gate) * sigmoid(widen(gate)))


@triton.jit
def layer_norm(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    epsilon: tl.tensor,
    multiply_in_fp32: tl.constexpr,
    width: tl.constexpr,
) -> tl.tensor:
    centred = widen(x) - quotient(row_sum(widen(x), width), tl.full((), width, tl.float32))
    normed = centred * tl.rsqrt(row_sum(centred * centred, width) * (1.0 / width) + epsilon)
    if not multiply_in_fp32:
        normed = round_like(x, normed)
    if weight is not None:
        normed *= widen(weight)
        if not multiply_in_fp32 and weight.dtype == x.dtype:
            normed = round_like(x, normed)
    if bias is not None:
        normed += widen(bias)
    return normed


@triton.jit
def scaled_add(x: tl.tensor, other: tl.tensor, scale: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return widen(x) + round_like(other, widen(other) * scale)


@triton.jit
def residual_add(x: tl.tensor, residual: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return widen(x) + widen(residual)


@triton.jit
def relu(x: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return tl.where(widen(x) < 0.0, 0.0, widen(x))


@triton.jit
def squared_relu(x: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return relu(x, width) * relu(x, width)


@triton.jit
def silu(x: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return widen(x) * sigmoid(widen(x))


@triton.jit
def gelu(x: tl.tensor, tanh: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    wide = widen(x)
    if tanh:
        # (1 + tanh(u)) / 2 is sigmoid(2 u).
        result = wide * sigmoid(wide * (wide * wide * 0.07135481627260025 + 1.5957691216057308))
    else:
        result = wide * 0.5 * (1.0 + tl.erf(wide * 0.7071067811865476))
    return result


@triton.jit
def silu_and_mul(gate: tl.tensor, up: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return round_like(gate, silu(gate, width)) * widen(up)


@triton.jit
def gelu_and_mul(gate: tl.tensor, up: tl.tensor, tanh: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    return round_like(gate, gelu(gate, tanh, width)) * widen(up)


@triton.jit
def clamped_silu_and_mul(
    gate: tl.tensor, up: tl.tensor, alpha: tl.tensor, limit: tl.tensor, width: tl.constexpr
) -> tl.tensor:
    # Comparisons, so that NaN stays NaN.
    capped = round_like(gate, tl.where(widen(gate) > limit, limit, widen(gate)))
    raised = tl.where(widen(up) < -limit, -limit, widen(up))
    clamped = round_like(up, tl.where(raised > limit, limit, raised))
    share = round_like(gate, sigmoid(round_like(gate, capped * alpha)))
    return round_like(up, clamped + 1.0) * round_like(gate, capped * share)


@triton.jit
def experts_up(sums: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """An indexed product's sums already hold its biases and routing weights."""
    return sums


experts_down = experts_up


@triton.jit
def static_quant(x: tl.tensor, scale: tl.tensor, width: tl.constexpr) -> tl.tensor:
    size = tl.abs(widen(scale))
    shift = tl.where(size < 2.0**-64, 2.0**64, tl.where(size > 2.0**64, 2.0**-64, 1.0))
    return quotient(widen(x) * shift, widen(scale) * shift)


@triton.jit
def dynamic_quant(
    x: tl.tensor, group: tl.constexpr, scale_ub: tl.tensor, limit: tl.constexpr, width: tl.constexpr
) -> tuple:
    if group is None:
        groups = masked(widen(x), width, 0.0)[:, None, :]
    else:
        groups = tl.reshape(widen(x), (x.shape[0], x.shape[1] // group, group))
    # As integers, magnitudes order alike, with NaN on top.
    largest = tl.max(groups.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 2).to(tl.float32, bitcast=True)
    largest = tl.where(largest > 3.4028234663852886e38, 3.4028234663852886e38, largest)
    if scale_ub is not None:
        largest = tl.minimum(largest, widen(scale_ub), propagate_nan=tl.PropagateNan.ALL)
    scale = quotient(largest, tl.full((), limit, tl.float32))
    scale = tl.where(scale < 2.0**-60, 2.0**-60, scale)
    return tl.reshape(quotient(groups, scale[:, :, None]), x.shape), scale


@triton.jit
def _partners(x: tl.tensor, distance: tl.constexpr) -> tl.tensor:
    """rotate_half: the column `distance` ahead, negated, or the one as far behind."""
    column = tl.arange(0, x.shape[1])[None, :]
    first = column // distance % 2 == 0
    if distance & (distance - 1) == 0:
        # A pair's sum less one of them is the other, and in integers nothing is lost. It compiles to shuffles.
        pairs = tl.reshape(x.to(tl.int32, bitcast=True), (x.shape[0], x.shape[1] // (2 * distance), 2, distance))
        other = tl.reshape(tl.sum(pairs, 2, keep_dims=True) - pairs, x.shape).to(tl.float32, bitcast=True)
    else:
        partner = tl.where(first, column + distance, column - distance) % x.shape[1]
        other = tl.gather(x, tl.broadcast_to(partner, x.shape), 1)
    return tl.where(first, other * -1.0, other)


@triton.jit
def _rotate(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, size: tl.constexpr, neox: tl.constexpr, products: tl.constexpr
) -> tl.tensor:
    wide = widen(x)
    straight, across = wide * widen(cos), _partners(wide, size // 2 if neox else 1) * widen(sin)
    turned = widen(narrow(straight, products)) + widen(narrow(across, products))
    return tl.where(tl.arange(0, x.shape[1])[None, :] < size, turned, wide)


@triton.jit
def rotary_embedding(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, size: tl.constexpr, neox: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    return _rotate(x, cos, sin, size, neox, tl.float32)


@triton.jit
def apply_rotary(
    x: tl.tensor, cos: tl.tensor, sin: tl.tensor, size: tl.constexpr, neox: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    return _rotate(x, cos, sin, size, neox, x.dtype if x.dtype == cos.dtype else tl.float32)


@triton.jit
def rms_norm_backward(
    x: tl.tensor,
    grad: tl.tensor,
    weight: tl.tensor,
    epsilon: tl.tensor,
    residual_grad: tl.tensor,
    weight_offset: tl.tensor,
    multiply_in_fp32: tl.constexpr,
    width: tl.constexpr,
) -> tuple:
    wide, by_normed = widen(x), widen(grad)
    scale = tl.rsqrt(row_sum(wide * wide, width) * (1.0 / width) + epsilon)
    normed = wide * scale
    if weight is not None:
        by_normed *= _factor(weight, weight_offset, multiply_in_fp32)
    by_x = (by_normed - normed * (row_sum(by_normed * normed, width) * (1.0 / width))) * scale
    if residual_grad is not None:
        by_x += widen(residual_grad)
    if not multiply_in_fp32:
        normed = round_like(x, normed)
    return by_x, widen(grad) * normed


@triton.jit
def _gated_backward(gate: tl.tensor, up: tl.tensor, grad: tl.tensor, share: tl.tensor, slope: tl.tensor) -> tuple:
    return widen(grad) * widen(up) * (share + widen(gate) * slope), widen(grad) * (widen(gate) * share)


@triton.jit
def silu_and_mul_backward(gate: tl.tensor, up: tl.tensor, grad: tl.tensor, width: tl.constexpr) -> tuple:
    share = sigmoid(widen(gate))
    return _gated_backward(gate, up, grad, share, share * (1.0 - share))


@triton.jit
def gelu_and_mul_backward(
    gate: tl.tensor, up: tl.tensor, grad: tl.tensor, tanh: tl.constexpr, width: tl.constexpr
) -> tuple:
    wide = widen(gate)
    if tanh:
        near = tl.where(wide > 20.0, 20.0, tl.where(wide < -20.0, -20.0, wide))
        share = sigmoid(near * (near * near * 0.07135481627260025 + 1.5957691216057308))
        slope = share * (1.0 - share) * (near * near * 0.21406444881780073 + 1.5957691216057308)
    else:
        share = 0.5 * (1.0 + tl.erf(wide * 0.7071067811865476))
        slope = 0.3989422804014327 * tl.exp2(wide * wide * -0.7213475204444817)
    return _gated_backward(gate, up, grad, share, slope)


@triton.jit
def apply_rotary_backward(
    grad: tl.tensor, cos: tl.tensor, sin: tl.tensor, size: tl.constexpr, neox: tl.constexpr, width: tl.constexpr
) -> tl.tensor:
    products: tl.constexpr = grad.dtype if grad.dtype == cos.dtype else tl.float32
    wide = widen(grad)
    straight, across = widen(narrow(wide * widen(cos), products)), widen(narrow(wide * widen(sin), products))
    turned = straight - _partners(across, size // 2 if neox else 1)
    return tl.where(tl.arange(0, grad.shape[1])[None, :] < size, turned, wide)


@triton.jit
def write_paged_cache(x: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """It computes nothing: the skeleton stores each row in its slot."""
    return x
