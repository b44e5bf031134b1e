"""LayerNorm, and the ways in which models write it."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opir.errors import ArgumentError
from opir.ir.op import register_op
from opir.ir.ops._common import allow_for_cancellation, check_one_device, check_rows, empty, widen
from opir.ir.roles import Kind, Rowwise


@register_op(role=Rowwise("x", kinds={"weight": Kind.PER_COLUMN, "bias": Kind.PER_COLUMN}))
def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float, *, multiply_in_fp32: bool = True
) -> Tensor:
    """Each row of `x`, less its mean and over its standard deviation, times `weight` plus `bias`, in `x`'s dtype.

    It is computed in fp32 and rounded once, as `F.layer_norm` does. Without `multiply_in_fp32`, the normalised row
    is rounded to `x`'s dtype first, and the product and the sum are rounded as PyTorch's operators round them.
    """
    if multiply_in_fp32 and all(given is None or given.dtype == x.dtype for given in (weight, bias)):
        return F.layer_norm(x, x.shape[-1:], weight, bias, epsilon)
    return _affine(x, F.layer_norm(widen(x), x.shape[-1:], eps=epsilon), weight, bias, multiply_in_fp32)


def _affine(x: Tensor, normed: Tensor, weight: Tensor | None, bias: Tensor | None, in_fp32: bool) -> Tensor:
    normed = normed if in_fp32 else normed.to(x.dtype)
    normed = normed if weight is None else normed * weight
    return (normed if bias is None else normed + bias).to(x.dtype)


@layer_norm.register_pattern
def _(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias, epsilon)


@layer_norm.register_pattern
def _(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    weight, bias = (None if given is None else given.float() for given in (weight, bias))
    return F.layer_norm(x.float(), x.shape[-1:], weight, bias, epsilon).to(x.dtype)


def _by_squares(wide: Tensor) -> tuple[Tensor, Tensor]:
    centred = wide - wide.mean(-1, keepdim=True)
    return centred, centred.square().mean(-1, keepdim=True)


def _by_var(wide: Tensor) -> tuple[Tensor, Tensor]:
    return wide - wide.mean(-1, keepdim=True), wide.var(-1, correction=0, keepdim=True)


def _by_var_mean(wide: Tensor) -> tuple[Tensor, Tensor]:
    both = torch.var_mean(wide, -1, correction=0, keepdim=True)
    return wide - both[1], both[0]


def _written_out(
    moments: Callable[[Tensor], tuple[Tensor, Tensor]],
    divides: bool,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    multiply_in_fp32: bool,
) -> Tensor | None:
    if weight is None and bias is None and not multiply_in_fp32:
        return None
    centred, variance = moments(x.float())
    normed = centred / torch.sqrt(variance + epsilon) if divides else centred * torch.rsqrt(variance + epsilon)
    return _affine(x, normed, weight, bias, multiply_in_fp32)


for _spelling in itertools.product((_by_squares, _by_var, _by_var_mean), (False, True)):
    layer_norm.register_pattern(functools.partial(_written_out, *_spelling))

layer_norm.register_fake(lambda x, *_: empty(x))


@layer_norm.register_check
def _(x: Tensor, weight: Tensor | None, bias: Tensor | None, *_: Any) -> None:
    check_one_device("layer_norm", x=x, weight=weight, bias=bias)
    check_rows("layer_norm", "x", x)
    for name, vector in (("weight", weight), ("bias", bias)):
        if vector is None:
            continue
        check_rows("layer_norm", name, vector)
        if vector.dim() != 1 or vector.shape[0] != x.shape[-1]:
            raise ArgumentError(
                f"layer_norm: {name} has shape {tuple(vector.shape)}, but the rows of x are {x.shape[-1]} wide. "
                f"Pass a {name} of shape ({x.shape[-1]},), or None."
            )


@layer_norm.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    weight, bias = (torch.randn(width, dtype=dtype, device=device) for _ in range(2))
    return torch.randn(tokens, width, dtype=dtype, device=device) + 0.5, weight, bias, 1e-5


allow_for_cancellation(layer_norm)
