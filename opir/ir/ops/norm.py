"""Root-mean-square norms."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opir.dispatch.impl import Reject
from opir.errors import ArgumentError
from opir.ir.op import register_op
from opir.ir.operands import CallStage
from opir.ir.ops._common import check_alike, check_one_device, check_rows, empty, widen
from opir.ir.patterns import Hints
from opir.ir.roles import Kind, Rowwise


@register_op(role=Rowwise("x", kinds={"weight": Kind.PER_COLUMN}))
def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
    *,
    weight_offset: float = 0.0,
    multiply_in_fp32: bool = False,
) -> Tensor:
    """Each row of `x` over its root mean square, times `weight + weight_offset`. The result has `x`'s dtype.

    The row is normalised in fp32, rounded to `x`'s dtype, multiplied and rounded again (Llama). With
    `multiply_in_fp32` it is rounded once, at the end (OLMo 2; with `weight_offset=1.0`, Gemma). `variance_size`
    takes the mean over the first so many columns.
    """
    wide = widen(x)
    measured = wide if variance_size is None else wide[..., :variance_size]
    normed = wide * torch.rsqrt(measured.pow(2).mean(-1, keepdim=True) + epsilon)
    if weight is None:
        return normed.to(x.dtype)
    if multiply_in_fp32:
        weight = widen(weight)
    else:
        normed = normed.to(x.dtype)
    return (normed * (weight + weight_offset if weight_offset else weight)).to(x.dtype)


@register_op(role=Rowwise(("x", "residual"), kinds={"weight": Kind.PER_COLUMN}))
def fused_add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None = None,
    *,
    weight_offset: float = 0.0,
    multiply_in_fp32: bool = False,
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(x + residual, ...), x + residual)`. The sum is rounded to the input dtype before the norm."""
    total = x + residual
    options = {"weight_offset": weight_offset, "multiply_in_fp32": multiply_in_fp32}
    return rms_norm.native(total, weight, epsilon, variance_size, **options), total


@register_op(role=Rowwise(("x", "gate"), kinds={"weight": Kind.PER_COLUMN}), lift=True)
@Hints(gives_way_to=[rms_norm, "silu"])
def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """`rms_norm(x, weight, epsilon)`, times SiLU of `gate`. The SiLU and that last product are in fp32."""
    wide = widen(x)
    normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + epsilon)).to(x.dtype)
    return (weight * normed * F.silu(widen(gate))).to(x.dtype)


@fused_add_rms_norm.register_pattern
def _(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None,
    epsilon: float,
    variance_size: int | None,
    weight_offset: float,
    multiply_in_fp32: bool,
) -> tuple[Tensor, Tensor]:
    total = x + residual
    options = {"weight_offset": weight_offset, "multiply_in_fp32": multiply_in_fp32}
    return rms_norm(total, weight, epsilon, variance_size, **options), total


def weighting(weight_offset: float, multiply_in_fp32: bool) -> tuple[float | None, bool]:
    """As the stages take them: with no offset, they add none."""
    return float(weight_offset) or None, bool(multiply_in_fp32)


@rms_norm.register_form
@fused_add_rms_norm.register_form
def _(stage: CallStage, *args: Any) -> Any:
    *rows, weight, epsilon, variance_size, offset, in_fp32 = args
    if variance_size is not None:
        return Reject("does not take variance_size")
    outputs = stage(*rows, weight, float(epsilon), *weighting(offset, in_fp32))
    return outputs if len(outputs) > 1 else outputs[0]


rms_norm.register_fake(lambda x, *_: empty(x))
gated_rms_norm.register_fake(lambda x, *_: empty(x))
fused_add_rms_norm.register_fake(lambda x, *_: (empty(x), empty(x)))


def _check_norm(op: str, x: Tensor, weight: Tensor | None, variance_size: int | None) -> None:
    check_rows(op, "x", x)
    width = x.shape[-1]
    if weight is not None:
        check_rows(op, "weight", weight)
        if weight.dim() != 1 or weight.shape[0] != width:
            raise ArgumentError(
                f"{op}: weight has shape {tuple(weight.shape)}, but the rows of x are {width} wide. "
                f"Pass a weight of shape ({width},), or None."
            )
    if variance_size is not None and not 0 < variance_size <= width:
        raise ArgumentError(f"{op}: variance_size is {variance_size}. Pass 1 to {width}, the width of x, or None.")


@rms_norm.register_check
def _(x: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None, **_: Any) -> None:
    check_one_device("rms_norm", x=x, weight=weight)
    _check_norm("rms_norm", x, weight, variance_size)


@fused_add_rms_norm.register_check
def _(x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None, **_: Any) -> None:
    check_one_device("fused_add_rms_norm", x=x, residual=residual, weight=weight)
    check_alike("fused_add_rms_norm", x=x, residual=residual)
    _check_norm("fused_add_rms_norm", x, weight, variance_size)


@gated_rms_norm.register_check
def _(x: Tensor, gate: Tensor, weight: Tensor, epsilon: float) -> None:
    check_one_device("gated_rms_norm", x=x, gate=gate, weight=weight)
    check_alike("gated_rms_norm", x=x, gate=gate)
    _check_norm("gated_rms_norm", x, weight, None)


@rms_norm.register_input_generator
def _norm_inputs(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    return torch.randn(tokens, width, dtype=dtype, device=device), torch.randn(width, dtype=dtype, device=device), 1e-6


@fused_add_rms_norm.register_input_generator
@gated_rms_norm.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    return torch.randn(tokens, width, dtype=dtype, device=device), *_norm_inputs(tokens, width, dtype, device)
