"""Linear layers, in 16 bits and in fp8, and the residual add that can follow one."""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opir import _torch
from opir.errors import ArgumentError
from opir.ir import formats
from opir.ir.dtypes import ALL_FLOATS, has_fp8
from opir.ir.op import register_op
from opir.ir.ops._common import (
    aligned,
    allow_for_cancellation,
    check_alike,
    check_one_device,
    check_rows,
    empty,
)
from opir.ir.ops.quant import E4M3, dynamic_quant
from opir.ir.roles import Kind, Product, Rowwise


@register_op(role=Product(format=formats.DENSE, kinds={"bias": Kind.PER_COLUMN}), lift=True)
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, all of one dtype. The products and the bias are summed in fp32 and rounded once."""
    return F.linear(x, weight, bias)


@register_op(role=Product(format=formats.K_OUTER, kinds={"bias": Kind.PER_COLUMN}))
def matmul(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight + bias`: `linear` for a weight of shape (inputs, outputs)."""
    return F.linear(x, formats.K_OUTER.dequantise(weight), bias)


@register_op(role=Product(format=formats.DENSE, kinds={"bias": Kind.PER_COLUMN}, result_dtype="dtype"))
def widened_linear(x: Tensor, weight: Tensor, bias: Tensor | None = None, dtype: torch.dtype = torch.float32) -> Tensor:
    """`linear` of arguments that are first cast to the wider `dtype`, as a router does to keep its logits exact."""
    wide = torch.promote_types(dtype, x.dtype)
    return F.linear(x.to(wide), weight.to(wide), None if bias is None else bias.to(wide))


linear.register_pattern(lambda x, weight: x @ weight.mT if weight.dim() == 2 else None)
linear.register_pattern(lambda x, weight, bias: torch.addmm(bias, x, weight.mT))
matmul.register_pattern(lambda x, weight: x @ weight if weight.dim() == 2 else None)
matmul.register_pattern(lambda x, weight, bias: torch.addmm(bias, x, weight))
_SCALES = {"x_scale": Kind.PER_ROW, "weight_scale": Kind.PER_COLUMN, "bias": Kind.PER_COLUMN}


@register_op(role=Product(format=formats.FP8, x_scale="x_scale", kinds=_SCALES, result_dtype="dtype"))
def scaled_linear(
    x: Tensor,
    x_scale: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    bias: Tensor | None = None,
    dtype: torch.dtype = torch.bfloat16,
) -> Tensor:
    """`(x @ weight.T) * x_scale * weight_scale.T + bias` of fp8 `x` and `weight`, in fp32, rounded once to `dtype`.

    Each scale is fp32, and holds one number, or one for each row, as `dynamic_quant` returns them. A GPU's fp8 tensor
    cores keep fewer bits than fp32 in their partial sums.
    """
    rows, outputs = x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), weight.shape[0]
    by_row, by_column = x_scale.reshape(x_scale.numel(), 1), weight_scale.reshape(1, weight_scale.numel())
    wide = torch.promote_types(dtype, x_scale.dtype)
    # PyTorch has no derivative of the fp8 product.
    given = (x, x_scale, weight, weight_scale, bias)
    differentiated = torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in given)
    if wide == torch.float64 or differentiated or not _suits_tensor_cores(rows, weight):
        sums = rows.to(wide) @ formats.FP8.dequantise(weight).to(wide).t()
    elif dtype != torch.bfloat16:
        one = by_row.new_ones(())
        sums = _torch.scaled_mm(rows.contiguous(), weight.t(), one, one, out_dtype=torch.float32)
    else:
        by_row, by_column = by_row.expand(rows.shape[0], 1), by_column.expand(1, outputs)
        scales = aligned(by_row.contiguous()), aligned(by_column.contiguous())
        added = None if bias is None else aligned(bias.contiguous())
        result = _torch.scaled_mm(rows.contiguous(), weight.t(), *scales, added, out_dtype=dtype)
        return result.view(*x.shape[:-1], outputs)
    scaled = sums * by_row * by_column
    return (scaled if bias is None else scaled + bias).to(dtype).view(*x.shape[:-1], outputs)


def _suits_tensor_cores(rows: Tensor, weight: Tensor) -> bool:
    if not has_fp8(rows.device) or _torch.certainly(rows.numel() == 0) or not weight.is_contiguous():
        return False
    return all(n % 16 == 0 for n in (*weight.shape, weight.storage_offset(), rows.storage_offset()))


@register_op(role=Rowwise(("x", "residual"), span=1))
def residual_add(x: Tensor, residual: Tensor) -> Tensor:
    """`x + residual`, of one shape and dtype. As an op, it can share a launch with a product or a norm."""
    return x + residual


@register_op(role=Rowwise(("x", "other"), span=1))
def scaled_add(x: Tensor, other: Tensor, scale: float) -> Tensor:
    """`x + other * scale`, in the dtype of `x`. `other` has the same shape, and may have another dtype.

    The product is rounded to the dtype of `other`. This is how a low-rank adapter's result joins its layer's.
    """
    return (x + other * scale).to(x.dtype)


scaled_add.register_pattern(scaled_add.native, where="in_launch")
residual_add.register_pattern(residual_add.native, where="in_launch")
linear.register_fake(lambda x, weight, _: empty(x, width=weight.shape[0]))
matmul.register_fake(lambda x, weight, _: empty(x, width=weight.shape[1]))
widened_linear.register_fake(lambda x, weight, _, dtype: empty(x, torch.promote_types(dtype, x.dtype), weight.shape[0]))
scaled_linear.register_fake(lambda x, _, weight, *rest: empty(x, rest[-1], weight.shape[0]))
scaled_add.register_fake(lambda x, *_: empty(x))
residual_add.register_fake(lambda x, _: empty(x))


def _check_shapes(op: str, x: Tensor, weight: Tensor, bias: Tensor | None, k_outer: bool = False) -> None:
    if x.dim() == 0 or weight.dim() != 2 or weight.shape[not k_outer] != x.shape[-1]:
        raise ArgumentError(
            f"{op}: weight has shape {tuple(weight.shape)}, and x {tuple(x.shape)}. "
            f"Pass x as (..., inputs) and weight as ({'inputs, outputs' if k_outer else 'outputs, inputs'})."
        )
    if bias is not None and bias.shape != (outputs := (weight.shape[k_outer],)):
        raise ArgumentError(f"{op}: bias has shape {tuple(bias.shape)}. Pass one of shape {outputs}, or None.")


def _check_dense(op: str, k_outer: bool, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_one_device(op, x=x, weight=weight, bias=bias)
    check_rows(op, "x", x)
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other.dtype != x.dtype:
            raise ArgumentError(f"{op}: x is {x.dtype}, but {name} is {other.dtype}. Cast them to one dtype.")
    _check_shapes(op, x, weight, bias, k_outer)


linear.register_check(functools.partial(_check_dense, "linear", False))
matmul.register_check(functools.partial(_check_dense, "matmul", True))


@widened_linear.register_check
def _(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> None:
    op = "widened_linear"
    check_one_device(op, x=x, weight=weight, bias=bias)
    for name, given in (("x", x), ("weight", weight), ("bias", bias)):
        if given is not None:
            check_rows(op, name, given)
    _check_shapes(op, x, weight, bias)
    if dtype not in (torch.float32, torch.float64):
        raise ArgumentError(f"{op}: dtype is {dtype}. Pass float32, or call linear.")


@scaled_linear.register_check
def _(
    x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> None:
    op = "scaled_linear"
    check_one_device(op, x=x, x_scale=x_scale, weight=weight, weight_scale=weight_scale, bias=bias)
    _check_shapes(op, x, weight, bias)
    if dtype not in ALL_FLOATS or (bias is not None and bias.dtype != dtype):
        raise ArgumentError(f"{op}: dtype is {dtype}. Pass float16, bfloat16 or float32, and any bias in that dtype.")
    for name, rows, scale in (("x", x, x_scale), ("weight", weight, weight_scale)):
        if rows.dtype != E4M3:
            raise ArgumentError(f"{op}: {name} is {rows.dtype}. Quantise it to {E4M3} first, with dynamic_quant.")
        each = (*rows.shape[:-1], 1)
        fits = _torch.certainly(scale.numel() == 1) or scale.shape == each
        if scale.dtype != torch.float32 or not fits:
            raise ArgumentError(
                f"{op}: {name}_scale is {scale.dtype} of shape {tuple(scale.shape)}. "
                f"Pass float32, with one element or of shape {each}."
            )


@residual_add.register_check
def _(x: Tensor, residual: Tensor) -> None:
    check_one_device("residual_add", x=x, residual=residual)
    check_rows("residual_add", "x", x)
    check_alike("residual_add", x=x, residual=residual)


@scaled_add.register_check
def _(x: Tensor, other: Tensor, scale: float) -> None:
    check_one_device("scaled_add", x=x, other=other)
    check_rows("scaled_add", "x", x)
    check_rows("scaled_add", "other", other)
    if x.shape != other.shape:
        raise ArgumentError(
            f"scaled_add: x has shape {tuple(x.shape)}, and other {tuple(other.shape)}. "
            "Give both one shape; nothing is broadcast."
        )


@linear.register_input_generator
@widened_linear.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    x, weight, bias = (torch.randn(shape, device=device) for shape in ((tokens, width), (80, width), (80,)))
    return x.to(dtype), (weight / max(width, 1) ** 0.5).to(dtype), bias.to(dtype)


@matmul.register_input_generator
def _(*args: Any, **kwargs: Any) -> tuple[Any, ...]:
    x, weight, bias = linear.generate_inputs(*args, **kwargs)
    return x, weight.mT.contiguous(), bias


@scaled_linear.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    x, weight, bias = linear.generate_inputs(tokens, max(width, 1), dtype, device)
    return *dynamic_quant.native(x), *dynamic_quant.native(weight), bias, dtype


@residual_add.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    return torch.randn(2, tokens, width, dtype=dtype, device=device).unbind()


scaled_add.register_input_generator(lambda *args, **kwargs: (*residual_add.generate_inputs(*args, **kwargs), 0.3))
allow_for_cancellation(linear, matmul, scaled_linear, scaled_add)
