"""The built-in packed formats. In those of 4 bits, a byte's low half comes first."""

import torch
from torch import Tensor

from opir.ir.formats import Packed
from opir.ir.ops.packed import register_format
from opir.ir.ops.quant import E4M3

_E8M0_BIAS = 127
_E2M1_TOP_EXPONENT = 2


def _nibbles(codes: Tensor) -> Tensor:
    # Shifts in place of a stack, so that Inductor makes one loop of it.
    shifts = torch.arange(0, 8, 4, dtype=torch.uint8, device=codes.device)
    return (torch.bitwise_right_shift(codes[..., None], shifts) & 15).flatten(-2)


def _bytes(nibbles: Tensor) -> Tensor:
    nibbles = nibbles.to(torch.uint8)
    return nibbles[..., ::2] | nibbles[..., 1::2] << 4


def _largest(groups: Tensor) -> Tensor:
    return groups.abs().amax(-1, keepdim=True).float()


def _to_int4(groups: Tensor) -> Packed:
    """Symmetric, with the scales in the weight's own dtype."""
    scale = (_largest(groups) / 7.5).clamp(min=torch.finfo(groups.dtype).tiny).to(groups.dtype)
    return _bytes((groups.float() / scale).round().clamp(-8, 7) + 8), scale, None


@register_format(bits=4, zero_dtypes=[torch.uint8], quantise=_to_int4)
def int4(codes: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """`(code - zero) * scale`. Only the low four bits of a zero point count, and without one it is 8."""
    return (_nibbles(codes).float() - (8 if zero is None else zero & 15)) * scale


def _power_of_two(biased: Tensor) -> Tensor:
    """An e8m0 number in fp32. The smallest is subnormal there, and the largest stands for NaN."""
    bits = biased.int()
    return (bits * (1 << 23) + ((bits == 0) | (bits == 255)).int() * (1 << 22)).view(torch.float32)


def _to_mxfp4(groups: Tensor) -> Packed:
    """As the OCP specification has it: the largest weight sets the exponent, and ties go to the even code."""
    scale = ((_largest(groups).view(torch.int32) >> 23) - _E2M1_TOP_EXPONENT).clamp(0, 2 * _E8M0_BIAS).to(torch.uint8)
    size = groups.float().abs() / _power_of_two(scale)
    # The codes stand for 0, 0.5, 1, 1.5, 2, 3, 4 and 6.
    code = torch.where(size < 2, 2 * size, torch.where(size < 4, size, size / 2)).round()
    code = (code + 2 * (size >= 2) + 2 * (size >= 4)).clamp(max=7)
    return _bytes(code + 8 * groups.signbit()), scale, None


@register_format(bits=4, scale_dtypes=[torch.uint8], quantise=_to_mxfp4, group_size=32)
def mxfp4(codes: Tensor, scale: Tensor, zero: None) -> Tensor:
    """An e2m1 float times `2 ** (scale - 127)`."""
    nibbles = _nibbles(codes)
    code = (nibbles & 7).float()
    size = torch.where(code < 4, code / 2, torch.where(code < 7, code - 2, 6))
    return torch.where(nibbles < 8, size, -size) * _power_of_two(scale)


def _to_fp8(groups: Tensor) -> Packed:
    most = torch.finfo(E4M3).max
    scale = (_largest(groups) / most).clamp(min=torch.finfo(torch.float32).tiny)
    return (groups.float() / scale).clamp(-most, most).to(E4M3), scale, None


@register_format(bits=8, dtype=E4M3, quantise=_to_fp8, group_rows=128)
def fp8_block(codes: Tensor, scale: Tensor, zero: None) -> Tensor:
    """An e4m3 float times its block's scale."""
    return codes.float() * scale
