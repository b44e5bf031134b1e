"""Backward passes as rowwise ops, so that they too run as stages. A forward call on a kernel uses them."""

import math
from typing import Any

import torch
from torch import Tensor

from opir.dispatch.arguments import Args
from opir.ir.definition import Derivative
from opir.ir.op import Op, register_op
from opir.ir.operands import CallStage, Rows
from opir.ir.ops._common import allow_for_cancellation, check_alike, check_one_device, widen
from opir.ir.ops.activation import gelu_and_mul, halves, silu_and_mul
from opir.ir.ops.norm import fused_add_rms_norm, rms_norm, weighting
from opir.ir.ops.rotary import apply_rotary, partners, rotary_form
from opir.ir.roles import Kind, Rowwise


@register_op(role=Rowwise(("x", "grad", "residual_grad"), kinds={"weight": Kind.PER_COLUMN}))
def rms_norm_backward(
    x: Tensor,
    grad: Tensor,
    weight: Tensor | None,
    epsilon: float,
    residual_grad: Tensor | None = None,
    terms: bool = True,
    weight_offset: float = 0.0,
    multiply_in_fp32: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """The gradient of `x`, plus `residual_grad`, in fp32 and rounded once.

    With `terms`, also each row's share of the weight's gradient, in the dtype that the forward multiplies in.
    """
    wide, by_normed = widen(x), widen(grad)
    scale = torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + epsilon)
    normed = wide * scale
    if weight is not None:
        by_normed = by_normed * widen((widen(weight) if multiply_in_fp32 else weight) + weight_offset)
    by_x = (by_normed - normed * (by_normed * normed).mean(-1, keepdim=True)) * scale
    by_x = (by_x if residual_grad is None else by_x + residual_grad).to(x.dtype)
    if weight is None or not terms:
        return by_x, None
    shares = widen(grad) * (normed if multiply_in_fp32 else normed.to(x.dtype))
    return by_x, shares if multiply_in_fp32 or weight.dtype != x.dtype else shares.to(x.dtype)


_GATED = Rowwise(("gate", "up", "grad"), span=1)


@register_op(role=_GATED)
def silu_and_mul_backward(gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `gate` and `up`, in fp32 and rounded once."""
    wide = widen(gate)
    share = wide.sigmoid()
    return _gated(gate, up, grad, share, share * (1 - share))


@register_op(role=_GATED)
def gelu_and_mul_backward(gate: Tensor, up: Tensor, grad: Tensor, approximate: str = "none") -> tuple[Tensor, Tensor]:
    """As `silu_and_mul_backward`."""
    wide = widen(gate)
    if approximate == "none":
        share = 0.5 * torch.erfc(wide * -math.sqrt(0.5))
        return _gated(gate, up, grad, share, torch.exp(-0.5 * wide * wide) / math.sqrt(2 * math.pi))
    # Beyond 20 the share is 0 or 1, and the square could overflow.
    near, factor = wide.clamp(-20, 20), math.sqrt(8 / math.pi)
    share = torch.sigmoid(factor * near * (1 + 0.044715 * near * near))
    return _gated(gate, up, grad, share, share * (1 - share) * factor * (1 + 3 * 0.044715 * near * near))


def _gated(gate: Tensor, up: Tensor, grad: Tensor, share: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    """For the activation `gate * share`, where `slope` is the derivative of the share."""
    wide, given = widen(gate), widen(grad)
    return (given * up * (share + wide * slope)).to(gate.dtype), (given * (wide * share)).to(gate.dtype)


@register_op(role=Rowwise("grad", kinds={"cos": Kind.PER_ELEMENT, "sin": Kind.PER_ELEMENT}))
def apply_rotary_backward(grad: Tensor, cos: Tensor, sin: Tensor, is_neox: bool = True) -> Tensor:
    """The gradient of `x`: the transposed rotation, each product rounded."""
    size = cos.shape[-1]
    turned = (grad[..., :size] * cos - partners(grad[..., :size] * sin, is_neox)).to(grad.dtype)
    return turned if size == grad.shape[-1] else torch.cat([turned, grad[..., size:]], -1)


apply_rotary_backward.register_form(rotary_form)
gelu_and_mul_backward.register_form(lambda stage, *args: stage(*args[:3], args[3] == "tanh"))


@rms_norm_backward.register_form
def _(stage: CallStage, x: Rows, grad: Rows, weight: Any, epsilon: float, residual_grad: Any, *rest: Any) -> Any:
    terms, (offset, in_fp32) = rest[0], weighting(*rest[1:])
    wide = in_fp32 or (weight is not None and weight.dtype != x.dtype)
    results = [(x.dtype, 1), (torch.float32 if wide else x.dtype, 1)]
    by_x, shares = stage(x, grad, weight, float(epsilon), residual_grad, offset, in_fp32, results=results)
    return by_x, shares if terms and weight is not None else None


def _dense(grad: Tensor) -> Tensor:
    """The gradient of a sum is one number, expanded."""
    return grad if grad.stride(-1) == 1 else grad.contiguous()


def _norm(run: Any, grad: Tensor, x: Tensor, residual_grad: Tensor | None, rest: Args, terms: bool) -> Any:
    weight, epsilon, _, *options = rest
    by_x, shares = run(rms_norm_backward, x, _dense(grad), weight, epsilon, residual_grad, terms, *options)
    return by_x, None if shares is None else shares.sum_to_size(weight.shape).to(weight.dtype)


def _rms_norm(run: Any, grads: Any, args: Args, wanted: Args, _: Any) -> Any:
    return None if args[3] is not None else _norm(run, grads[0], args[0], None, args[1:], wanted[1])


def _fused_add_rms_norm(run: Any, grads: Any, args: Args, wanted: Args, total: Tensor | None) -> Any:
    if args[4] is not None:
        return None
    total = args[0] + args[1] if total is None else total
    by_total, by_weight = _norm(run, grads[0], total, _dense(grads[1]), args[2:], wanted[2])
    return by_total, by_total, by_weight


def _gated_derivative(backward: Op) -> Derivative:
    def derivative(run: Any, grads: Any, args: Args, *_: Any) -> Any:
        both = run(backward, *halves(*args[:2]), _dense(grads[0]), *args[2:])
        return (torch.cat(both, -1),) if args[1] is None else both

    return Derivative(derivative)


def _apply_rotary(run: Any, grads: Any, args: Args, wanted: Args, _: Any) -> Any:
    return None if wanted[1] or wanted[2] else (run(apply_rotary_backward, _dense(grads[0]), *args[1:]),)


rms_norm.derivative = Derivative(_rms_norm)
fused_add_rms_norm.derivative = Derivative(_fused_add_rms_norm, keeps=1)
silu_and_mul.derivative = _gated_derivative(silu_and_mul_backward)
gelu_and_mul.derivative = _gated_derivative(gelu_and_mul_backward)
apply_rotary.derivative = Derivative(_apply_rotary)


@rms_norm_backward.register_check
def _(x: Tensor, grad: Tensor, weight: Tensor | None, epsilon: float, residual_grad: Tensor | None, *_: Any) -> None:
    rms_norm.check((x, weight, epsilon, None, 0.0, False))
    check_one_device("rms_norm_backward", x=x, grad=grad, residual_grad=residual_grad)
    for other in (grad, x if residual_grad is None else residual_grad):
        check_alike("rms_norm_backward", x=x, grad=other)


@silu_and_mul_backward.register_check
@gelu_and_mul_backward.register_check
def _(gate: Tensor, up: Tensor, grad: Tensor, approximate: str = "none") -> None:
    for other in (up, grad):
        gelu_and_mul.check((gate, other, approximate))


apply_rotary_backward.register_check(lambda *args: apply_rotary.check(args))
apply_rotary_backward.register_input_generator(apply_rotary.generate_inputs)


@rms_norm_backward.register_input_generator
def _(*args: Any, **kwargs: Any) -> Args:
    return fused_add_rms_norm.generate_inputs(*args, **kwargs)


@silu_and_mul_backward.register_input_generator
@gelu_and_mul_backward.register_input_generator
def _(*args: Any, **kwargs: Any) -> Args:
    gate, up = silu_and_mul.generate_inputs(*args, **kwargs)
    return gate, up, torch.randn_like(up)


allow_for_cancellation(rms_norm_backward)
