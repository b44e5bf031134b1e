"""How each op's arguments become the operands of its stage, for CUDA and Triton alike.

A form takes `stage` and the op's arguments, with `Rows` in place of tensors. It calls `stage(*operands)` once for
each set of rows, the rows first, and returns what the op returns.
"""

import functools
from collections.abc import Callable
from typing import Any

from opir.ir import Op, ops
from opir.providers.rows.flow import Decline, Memory, Rows, Value

Stage = Callable[..., tuple[Value, ...]]


def _rms_norm(
    stage: Stage, x: Rows, weight: Memory | None, epsilon: float, variance_size: int | None, *rest: Any
) -> Any:
    _whole_variance(variance_size)
    return stage(x, weight, float(epsilon), *_weighting(*rest))[0]


def _fused_add_rms_norm(
    stage: Stage, x: Rows, residual: Rows, weight: Memory | None, epsilon: float, variance_size: int | None, *rest: Any
) -> Any:
    _whole_variance(variance_size)
    return stage(x, residual, weight, float(epsilon), *_weighting(*rest))


def _whole_variance(variance_size: int | None) -> None:
    if variance_size is not None:
        raise Decline("does not take variance_size")


def _weighting(weight_offset: float, multiply_in_fp32: bool) -> tuple[float | None, bool]:
    return float(weight_offset) or None, bool(multiply_in_fp32)


def _halves(gate: Rows, up: Rows | None) -> tuple[Rows, Rows]:
    if up is not None:
        return gate, up
    width = gate.shape[-1] // 2
    return gate.columns(0, width), gate.columns(width, width)


def _silu_and_mul(stage: Stage, gate: Rows, up: Rows | None) -> Any:
    return stage(*_halves(gate, up))[0]


def _gelu_and_mul(stage: Stage, gate: Rows, up: Rows | None, approximate: str) -> Any:
    return stage(*_halves(gate, up), approximate == "tanh")[0]


def _plain(op: Op, stage: Stage, rows: Rows, *rest: Any) -> Any:
    """For users' ops: the stage takes the op's own arguments, and each output is like the first of them."""

    def operand(parameter: Any, value: Any) -> Any:
        if not isinstance(value, Memory):
            return float(value) if parameter.annotation is float else value
        if len(value.shape) <= 1 and value.shape in ((), (1,)):
            return value.scalar()
        if value.shape != rows.shape[-len(value.shape) :]:
            raise Decline(f"needs {value.name} to be one number, or shaped like the last dimensions of {rows.name}")
        return value

    if not isinstance(rows, Rows) or not rows.shape:
        raise Decline("needs rows as its first argument")
    return op.signature.pack(stage(rows, *map(operand, op.signature.parameters[1:], rest)))


BUILT_IN: dict[Op, Callable[..., Any]] = {
    ops.rms_norm: _rms_norm,
    ops.fused_add_rms_norm: _fused_add_rms_norm,
    ops.silu_and_mul: _silu_and_mul,
    ops.gelu_and_mul: _gelu_and_mul,
}


def form_of(op: Op) -> Callable[..., Any]:
    return BUILT_IN.get(op) or functools.partial(_plain, op)
