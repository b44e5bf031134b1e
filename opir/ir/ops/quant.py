"""Quantisation to fp8 e4m3 and int8."""

from typing import Any

import torch
from torch import Tensor

from opir.dispatch.impl import Reject
from opir.errors import ArgumentError
from opir.ir.dtypes import ALL_FLOATS
from opir.ir.op import register_op
from opir.ir.operands import CallStage, Rows
from opir.ir.ops._common import check_one_device, check_rows, empty, widen
from opir.ir.roles import Kind, Rowwise

E4M3 = torch.float8_e4m3fn
LARGEST = {E4M3: 448, torch.int8: 127}
SMALLEST_SCALE = 2.0**-60
"""The scale of a row of zeros. The kernels' stages have the same floor."""


def _saturate(values: Tensor, dtype: torch.dtype) -> Tensor:
    if dtype == E4M3:
        return values.clamp(-448, 448).to(E4M3)
    return values.nan_to_num(0.0).round().clamp(-128, 127).to(torch.int8)


def _scale_for(largest: Tensor, dtype: torch.dtype) -> Tensor:
    largest = largest.float().clamp(max=torch.finfo(torch.float32).max)
    # A tensor as the divisor: CUDA multiplies by the reciprocal of a Python number, and the CPU does not.
    return (largest / largest.new_full((), LARGEST[dtype])).clamp(min=SMALLEST_SCALE)


@register_op(
    role=Rowwise("x", span=1, epilogue=True, quantises=True, kinds={"scale": Kind.NUMBER}, result_dtype="dtype")
)
def static_quant(x: Tensor, scale: Tensor, dtype: torch.dtype = E4M3) -> Tensor:
    """`x / scale` in fp32, rounded to the nearest even value of `dtype`, saturating. `scale` holds one number.

    NaN stays NaN in fp8, and becomes 0 in int8.
    """
    return _saturate(widen(x) / widen(scale).reshape(()), dtype)


@register_op(role=Rowwise("x", span="group_size", epilogue=True, quantises=True, kinds={"scale_ub": Kind.NUMBER}))
def dynamic_quant(
    x: Tensor, dtype: torch.dtype = E4M3, group_size: int | None = None, scale_ub: Tensor | float | None = None
) -> tuple[Tensor, Tensor]:
    """`x` quantised as by `static_quant`, and its fp32 scales: one for each row, or for each group of columns.

    A scale is the group's largest magnitude, capped at `scale_ub`, over the largest value of `dtype`. It is never
    zero or infinite.
    """
    size = x.shape[-1] if group_size is None else group_size
    groups = widen(x).unflatten(-1, (1 if group_size is None else x.shape[-1] // size, size))
    largest = groups.abs().amax(-1)
    if scale_ub is not None:
        largest = largest.clamp(max=widen(scale_ub).reshape(()) if isinstance(scale_ub, Tensor) else scale_ub)
    scale = _scale_for(largest, dtype)
    return _saturate(groups / scale[..., None], dtype).flatten(-2), scale


@dynamic_quant.register_form
def _(stage: CallStage, x: Rows, dtype: torch.dtype, group: int | None, scale_ub: Rows | None) -> Any:
    if group not in (None, 8, 16, 32, 64, 128, 256):
        if group != x.shape[-1]:
            return Reject(f"takes groups of a power of two from 8 to 256 columns, not {group}")
        group = None
    return stage(x, group, scale_ub and scale_ub.scalar(), LARGEST[dtype], results=[(dtype, 1), (torch.float32, group)])


def scaled_fp8_quant(
    x: Tensor, scale: Tensor | None = None, *, use_per_token_if_dynamic: bool = False
) -> tuple[Tensor, Tensor]:
    """`x` in fp8, and its scale: the one given, or else one found for the whole tensor or for each token."""
    if scale is None:
        if use_per_token_if_dynamic:
            return dynamic_quant(x)
        check_rows("scaled_fp8_quant", "x", x)
        largest = torch.linalg.vector_norm(x, float("inf")) if x.numel() else x.new_zeros(())
        scale = _scale_for(largest, E4M3).reshape(1)
    return static_quant(x, scale), scale


static_quant.register_fake(lambda x, scale, dtype: empty(x, dtype))


@dynamic_quant.register_fake
def _(x: Tensor, dtype: torch.dtype, group_size: int | None, _: Tensor | None) -> tuple[Tensor, Tensor]:
    return empty(x, dtype), empty(x, torch.float32, 1 if group_size is None else x.shape[-1] // group_size)


def _check_quant(op: str, x: Tensor, dtype: torch.dtype, **numbers: Tensor | None) -> None:
    check_rows(op, "x", x)
    check_one_device(op, x=x, **numbers)
    if dtype not in LARGEST:
        raise ArgumentError(f"{op}: dtype is {dtype}. Pass torch.float8_e4m3fn or torch.int8.")
    for name, number in numbers.items():
        if number is not None and (number.numel() != 1 or number.dtype not in ALL_FLOATS):
            raise ArgumentError(
                f"{op}: {name} is {number.dtype} of shape {tuple(number.shape)}. Pass a float32 tensor of one element."
            )


@static_quant.register_check
def _(x: Tensor, scale: Tensor, dtype: torch.dtype) -> None:
    _check_quant("static_quant", x, dtype, scale=scale)


@dynamic_quant.register_check
def _(x: Tensor, dtype: torch.dtype, group_size: int | None, scale_ub: Tensor | None) -> None:
    _check_quant("dynamic_quant", x, dtype, scale_ub=scale_ub)
    width = x.shape[-1]
    if group_size is None and width == 0:
        raise ArgumentError("dynamic_quant: the rows of x are empty, so they have no scale. Pass at least one column.")
    if group_size is not None and (group_size < 1 or width % group_size):
        raise ArgumentError(
            f"dynamic_quant: groups of {group_size} do not divide rows of {width}. Pass a size that does, or None."
        )


@dynamic_quant.register_input_generator
def _rows(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    return (torch.randn(tokens, width, dtype=dtype, device=device),)


@static_quant.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    # Small enough that some values saturate.
    return *_rows(tokens, width, dtype, device), torch.full((1,), 0.005, dtype=torch.float32, device=device)


for _op in (static_quant, dynamic_quant):
    for _dtype in LARGEST:
        _op.override_tolerance(_dtype, atol=0, rtol=0)
