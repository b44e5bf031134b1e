"""How each op's arguments become the operands of its stage, for CUDA and Triton alike.

A form takes `stage` and the op's arguments, with `Rows` in place of tensors. It calls `stage(*operands)` once for
each set of rows, the rows first, and returns what the op returns.
"""

import functools
from collections.abc import Callable
from typing import Any

import attrs
import torch

from opir.ir import Op, ops
from opir.ir.ops import backward
from opir.ir.ops.quant import LARGEST
from opir.providers.rows.flow import Decline, Memory, Rows, Value, in_memory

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


def _static_quant(stage: Stage, x: Rows, scale: Rows, dtype: torch.dtype) -> Any:
    return stage(x, in_memory(scale).scalar(), results=[(dtype, 1)])[0]


def _dynamic_quant(stage: Stage, x: Rows, dtype: torch.dtype, group: int | None, scale_ub: Rows | None) -> Any:
    if group not in (None, 8, 16, 32, 64, 128, 256):
        if group != x.shape[-1]:
            raise Decline(f"takes groups of a power of two from 8 to 256 columns, not {group}")
        group = None
    cap = None if scale_ub is None else in_memory(scale_ub).scalar()
    return stage(x, group, cap, LARGEST[dtype], results=[(dtype, 1), (torch.float32, group)])


def _rotary_embedding(
    stage: Stage, positions: Rows, query: Rows, key: Rows | None, head_size: int, table: Rows, is_neox: bool
) -> Any:
    size = table.shape[-1]
    index = in_memory(positions).unsqueeze_last().unsqueeze_last()
    angles = attrs.evolve(in_memory(table), index=index, repeat=1 if is_neox else 2)
    cos, sin = angles.columns(0, size // 2), angles.columns(size // 2, size // 2)

    def turn(x: Rows) -> Value:
        heads = x if len(x.shape) == len(index.shape) else x.split_last(head_size)
        return stage(heads, cos, sin, size, bool(is_neox), results=[(x.dtype, 1)])[0].reshape(x.shape)

    return turn(query), None if key is None else turn(key)


def _apply_rotary(stage: Stage, x: Rows, cos: Rows, sin: Rows, is_neox: bool) -> Any:
    angles = [attrs.evolve(in_memory(part), repeat=1) for part in (cos, sin)]
    return stage(x, *angles, cos.shape[-1], bool(is_neox))[0]


def _rms_norm_backward(
    stage: Stage, x: Rows, grad: Rows, weight: Any, epsilon: float, residual_grad: Any, terms: bool, *rest: Any
) -> Any:
    offset, in_fp32 = _weighting(*rest)
    wide = in_fp32 or (weight is not None and weight.dtype != x.dtype)
    results = [(x.dtype, 1), (torch.float32 if wide else x.dtype, 1)]
    by_x, shares = stage(x, grad, weight, float(epsilon), residual_grad, offset, in_fp32, results=results)
    return by_x, shares if terms and weight is not None else None


def _plain(op: Op, stage: Stage, rows: Rows, *rest: Any) -> Any:
    """For users' ops: the stage takes the op's own arguments, and each output is like the first of them."""

    def operand(parameter: Any, value: Any) -> Any:
        if not isinstance(value, Memory):
            return float(value) if parameter.annotation in (float, float | None) and value is not None else value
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
    ops.residual_add: lambda stage, x, residual: stage(x, residual)[0],
    ops.silu_and_mul: _silu_and_mul,
    ops.gelu_and_mul: _gelu_and_mul,
    ops.static_quant: _static_quant,
    ops.dynamic_quant: _dynamic_quant,
    ops.rotary_embedding: _rotary_embedding,
    ops.apply_rotary: _apply_rotary,
    backward.rms_norm_backward: _rms_norm_backward,
    backward.silu_and_mul_backward: lambda stage, *rows: stage(*rows),
    backward.gelu_and_mul_backward: lambda stage, *args: stage(*args[:3], args[3] == "tanh"),
    backward.apply_rotary_backward: _apply_rotary,
}


@functools.cache
def plain_form(op: Op) -> Callable[..., Any]:
    return functools.partial(_plain, op)


def form_of(op: Op) -> Callable[..., Any]:
    return BUILT_IN.get(op) or plain_form(op)
