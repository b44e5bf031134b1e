"""Linear layers, and the residual add that can follow one."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opir.errors import ArgumentError
from opir.ir.op import Rowwise, register_op
from opir.ir.ops._common import allow_for_cancellation, check_alike, check_one_device, check_rows, empty


@register_op
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`x @ weight.T + bias`, all of one dtype. The products and the bias are summed in fp32 and rounded once."""
    return F.linear(x, weight, bias)


@register_op(rowwise=Rowwise(("x", "residual"), span=1))
def residual_add(x: Tensor, residual: Tensor) -> Tensor:
    """`x + residual`, of one shape and dtype. As an op, it can share a launch with the `linear` before it."""
    return x + residual


linear.register_fake(lambda x, weight, _: empty(x, width=weight.shape[0]))
residual_add.register_fake(lambda x, _: empty(x))


@linear.register_check
def _(x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_one_device("linear", x=x, weight=weight, bias=bias)
    check_rows("linear", "x", x)
    for name, other in (("weight", weight), ("bias", bias)):
        if other is not None and other.dtype != x.dtype:
            raise ArgumentError(f"linear: x is {x.dtype}, but {name} is {other.dtype}. Cast them to one dtype.")
    if weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ArgumentError(
            f"linear: weight has shape {tuple(weight.shape)}, but the rows of x are {x.shape[-1]} wide. "
            f"Pass a weight of shape (outputs, {x.shape[-1]})."
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ArgumentError(
            f"linear: bias has shape {tuple(bias.shape)}. Pass one of shape ({weight.shape[0]},), or None."
        )


@residual_add.register_check
def _(x: Tensor, residual: Tensor) -> None:
    check_one_device("residual_add", x=x, residual=residual)
    check_rows("residual_add", "x", x)
    check_alike("residual_add", x=x, residual=residual)


@linear.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    x, weight, bias = (torch.randn(shape, device=device) for shape in ((tokens, width), (72, width), (72,)))
    return x.to(dtype), (weight / max(width, 1) ** 0.5).to(dtype), bias.to(dtype)


@residual_add.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    return torch.randn(2, tokens, width, dtype=dtype, device=device).unbind()


allow_for_cancellation(linear)
