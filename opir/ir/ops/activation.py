"""Activations, with a gate and without."""

import functools
import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from opir.errors import ArgumentError
from opir.ir.op import Op, register_op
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


@register_op(role=_GATED)
def clamped_silu_and_mul(gate: Tensor, up: Tensor | None = None, alpha: float = 1.702, limit: float = 7.0) -> Tensor:
    """`(up + 1) * (gate * sigmoid(gate * alpha))`, with `gate` at most `limit`, and `up` within `limit` of zero.

    Each step is rounded to the input dtype.
    """
    gate, up = halves(gate, up)
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * (gate * torch.sigmoid(gate * alpha))


_UNGATED = Rowwise("x", span=1)


@register_op(role=_UNGATED)
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    """GELU: exact, or with `approximate="tanh"`. It is computed in fp32 and rounded once."""
    return F.gelu(x, approximate=approximate)


@register_op(role=_UNGATED)
def silu(x: Tensor) -> Tensor:
    """`x * sigmoid(x)`."""
    return F.silu(x)


@register_op(role=_UNGATED)
def relu(x: Tensor) -> Tensor:
    """`max(x, 0)`. NaN stays NaN."""
    return x.relu()


@register_op(role=_UNGATED)
def squared_relu(x: Tensor) -> Tensor:
    """The square of `max(x, 0)`."""
    return x.relu().square()


def _is_spelled(op: Op, gated: Op, spelling: Callable[[Tensor], Tensor], **fixed: str) -> None:
    """An activation alone is lifted only after a product. Elsewhere Inductor fuses it with its neighbours."""
    op.register_pattern(spelling, fixed=fixed, where="after_product")
    gated.register_pattern(lambda gate, up: spelling(gate) * up, fixed=fixed)


_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_is_spelled(silu, silu_and_mul, lambda x: F.silu(x))
_is_spelled(silu, silu_and_mul, lambda x: x * x.sigmoid())
for _approximate, _spelling in (
    ("none", lambda x: F.gelu(x)),
    ("none", lambda x: 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))),
    ("none", lambda x: 0.5 * x * (1 + torch.erf(x * math.sqrt(0.5)))),
    ("none", lambda x: x * (0.5 * (1 + torch.erf(x / math.sqrt(2))))),
    ("tanh", lambda x: F.gelu(x, approximate="tanh")),
    ("tanh", lambda x: 0.5 * x * (1 + torch.tanh(_SLOPE * (x + _CUBIC * x**3)))),
    ("tanh", lambda x: x * (0.5 * (1 + torch.tanh(_SLOPE * (x + _CUBIC * x**3))))),
    ("tanh", lambda x: 0.5 * x * (1 + torch.tanh(_SLOPE * (x + _CUBIC * x * x * x)))),
    ("tanh", lambda x: 0.5 * x * (1 + torch.tanh(_SLOPE * x * (1 + _CUBIC * x * x)))),
):
    _is_spelled(gelu, gelu_and_mul, _spelling, approximate=_approximate)
for _op in (relu, squared_relu):
    _op.register_pattern(_op.native, where="after_product")

gelu.register_form(lambda stage, x, approximate: stage(x, approximate == "tanh")[0])


@gelu_and_mul.register_form
def _(stage: CallStage, gate: Rows, up: Rows | None, approximate: str) -> Value:
    return stage(*(halves_of(gate) if up is None else (gate, up)), approximate == "tanh")[0]


@silu_and_mul.register_fake
@gelu_and_mul.register_fake
@clamped_silu_and_mul.register_fake
def _(gate: Tensor, up: Tensor | None, *_: str | float) -> Tensor:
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


@clamped_silu_and_mul.register_check
def _(gate: Tensor, up: Tensor | None, alpha: float, limit: float) -> None:
    _check_gated("clamped_silu_and_mul", gate, up)


@gelu_and_mul.register_check
def _(gate: Tensor, up: Tensor | None, approximate: str) -> None:
    _check_gated("gelu_and_mul", gate, up)
    _check_approximate("gelu_and_mul", approximate)


def _check_approximate(op: str, approximate: str) -> None:
    if approximate not in ("none", "tanh"):
        raise ArgumentError(f"{op}: approximate is {approximate!r}. Pass 'none' or 'tanh'.")


def _check_ungated(op: str, x: Tensor, approximate: str = "none") -> None:
    check_rows(op, "x", x)
    _check_approximate(op, approximate)


def _ungated_inputs(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Tensor, ...]:
    return (torch.randn(tokens, width, dtype=dtype, device=device),)


for _op in (gelu, silu, relu, squared_relu):
    _op.register_fake(lambda x, *_: empty(x))
    _op.register_check(functools.partial(_check_ungated, _op.name))
    _op.register_input_generator(_ungated_inputs)


@silu_and_mul.register_input_generator
@gelu_and_mul.register_input_generator
@clamped_silu_and_mul.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Tensor, ...]:
    # Halves of one projection: strided and offset, as real models pass them.
    return torch.randn(tokens, 2 * width, dtype=dtype, device=device).chunk(2, dim=-1)
