"""Gated activations."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from opir.errors import ArgumentError
from opir.ir.op import register_op
from opir.ir.operands import CallStage, Rows, Value, halves_of
from opir.ir.ops._common import check_alike, check_one_device, check_rows, empty
from opir.ir.roles import Rowwise

_GATED = Rowwise(("gate", "up"), span=1, halves=True)


def halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    if up is not None:
        return gate, up
    width = gate.shape[-1] // 2
    return gate[..., :width], gate[..., width:]


@register_op(role=_GATED)
def silu_and_mul(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """SiLU of `gate`, times `up`. Without `up`, the two are the halves of `gate`'s last dimension.

    The activation is rounded to the input dtype before the product.
    """
    gate, up = halves(gate, up)
    return F.silu(gate) * up


@register_op(role=_GATED)
def gelu_and_mul(gate: Tensor, up: Tensor | None = None, approximate: str = "none") -> Tensor:
    """As `silu_and_mul`, with GELU: exact, or with `approximate="tanh"`."""
    gate, up = halves(gate, up)
    return F.gelu(gate, approximate=approximate) * up


def _tanh_gelu(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


silu_and_mul.register_pattern(lambda gate, up: F.silu(gate) * up)
silu_and_mul.register_pattern(lambda gate, up: gate * gate.sigmoid() * up)
gelu_and_mul.register_pattern(lambda gate, up, approximate: F.gelu(gate, approximate=approximate) * up)
gelu_and_mul.register_pattern(lambda gate, up: _tanh_gelu(gate) * up, fixed={"approximate": "tanh"})


@gelu_and_mul.register_form
def _(stage: CallStage, gate: Rows, up: Rows | None, approximate: str) -> Value:
    return stage(*(halves_of(gate) if up is None else (gate, up)), approximate == "tanh")[0]


@silu_and_mul.register_fake
@gelu_and_mul.register_fake
def _(gate: Tensor, up: Tensor | None, *_: str) -> Tensor:
    return empty(gate, width=gate.shape[-1] // 2 if up is None else None)


def _check_gated(op: str, gate: Tensor, up: Tensor | None) -> None:
    check_rows(op, "gate", gate)
    check_one_device(op, gate=gate, up=up)
    if up is not None:
        check_alike(op, gate=gate, up=up)
    elif gate.shape[-1] % 2:
        raise ArgumentError(
            f"{op}: gate is {gate.shape[-1]} wide, which cannot be halved. Pass an even width, or pass up as well."
        )


@silu_and_mul.register_check
def _(gate: Tensor, up: Tensor | None) -> None:
    _check_gated("silu_and_mul", gate, up)


@gelu_and_mul.register_check
def _(gate: Tensor, up: Tensor | None, approximate: str) -> None:
    _check_gated("gelu_and_mul", gate, up)
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"gelu_and_mul: approximate is {approximate!r}. Pass 'none' or 'tanh'.")


@silu_and_mul.register_input_generator
@gelu_and_mul.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Tensor, ...]:
    # Halves of one projection: strided and offset, as real models pass them.
    return torch.randn(tokens, 2 * width, dtype=dtype, device=device).chunk(2, dim=-1)
