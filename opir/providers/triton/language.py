"""What a Triton stage works with. A stage gets tiles of shape (rows, columns), each in its own dtype.

Triton's interpreter converts bf16 and fp8 wrongly, so conversions go through these functions, which use integer
arithmetic there.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.jit import JITFunction

INTERPRETED = tl.constexpr(not isinstance(tl.zeros, JITFunction))


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """`x` in fp32."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """`x`, rounded to the nearest value of a float `dtype`."""
    wide = widen(x)
    if INTERPRETED and dtype == tl.bfloat16:
        bits = wide.to(tl.uint32, bitcast=True)
        nearest = tl.where(wide != wide, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        rounded = nearest.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = wide.to(dtype)
    return rounded


@triton.jit
def round_like(like: tl.tensor, x: tl.tensor) -> tl.tensor:
    """`x` rounded to the dtype of `like`, in fp32."""
    return widen(narrow(x, like.dtype))


@triton.jit
def to_fp8(x: tl.tensor, in_hardware: tl.constexpr) -> tl.tensor:
    """The e4m3 bits of `x`, saturating."""
    if in_hardware:
        bits = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = tl.where(tl.abs(x) < 448.0, tl.abs(x), 448.0)
        wide = size.to(tl.int32, bitcast=True)
        normal = ((wide + 0x7FFFF + ((wide >> 20) & 1)) >> 20) - (120 << 3)
        tiny = _nearest_integer(size * 512.0)
        sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
        bits = tl.where(x != x, 0x7F, tl.where(size < 0.015625, tiny, normal) | sign).to(tl.uint8)
    return bits


@triton.jit
def to_int8(x: tl.tensor) -> tl.tensor:
    """`x` rounded and saturated. NaN becomes 0."""
    return _nearest_integer(tl.where(x != x, 0.0, tl.minimum(tl.maximum(x, -128.0), 127.0))).to(tl.int8)


@triton.jit
def _nearest_integer(x: tl.tensor) -> tl.tensor:
    # Adding 1.5 * 2^23 leaves the nearest even integer in the low bits.
    return (x + 12582912.0).to(tl.int32, bitcast=True) - 0x4B400000


@triton.jit
def masked(x: tl.tensor, width: tl.constexpr, neutral: tl.constexpr) -> tl.tensor:
    """`x` with `neutral` in the columns past the end of the row."""
    tl.static_assert(x.shape[1] >= width, "this stage reduces over the row, so its op must declare Rowwise(span=None)")
    if x.shape[1] != width:
        x = tl.where(tl.arange(0, x.shape[1])[None, :] < width, x, neutral)
    return x


@triton.jit
def row_sum(x: tl.tensor, width: tl.constexpr) -> tl.tensor:
    """The sum of each row's first `width` columns, of shape (rows, 1).

    The order of `tl.sum` follows the layout that Triton picks, which changes with alignment and with the stages
    around. Pairs have one order, and fp64 carries 29 more bits than the result keeps.
    """
    x = masked(x, width, 0.0)
    for _ in tl.static_range(3):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return tl.sum(x.to(tl.float64), 1, keep_dims=True).to(tl.float32)


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    power = tl.exp2(x * -1.4426950408889634)
    if INTERPRETED:
        result = 1.0 / (1.0 + power)
    else:
        result = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [1.0 + power], tl.float32, True, 1)
    return result


@triton.jit
def quotient(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """`x / divisor` as IEEE rounds it, for a divisor of ordinary size, with one reciprocal for each divisor."""
    if INTERPRETED:
        result = x / divisor
    else:
        reciprocal = tl.div_rn(1.0, divisor)
        rough = x * reciprocal
        exact = tl.fma(tl.fma(-divisor, rough, x), reciprocal, rough)
        # Infinities and signed zeros do not survive the correction.
        result = tl.where(tl.abs(exact) > 0.0, exact, rough)
    return result


@triton.jit
def overlap(pdl: tl.constexpr) -> None:
    """For skeletons: let the next kernel start, and wait for the last one's results."""
    if pdl:
        gdc_launch_dependents()
        gdc_wait()
