"""How an op's arguments become the operands of its stage, for CUDA and Triton alike.

A form takes `stage` and the op's arguments, with a `Memory` or a `Value` in place of each tensor. It calls
`stage(rows, *operands)` once for each set of rows, and returns what the op returns, or a `Reject`.
"""

from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.errors import ArgumentError
from opir.ir.roles import Kind, Lookup, Role, Rowwise
from opir.ir.signature import Parameter, Signature

Shape = tuple[int, ...]
VECTOR = 8
"""A thread holds its columns in runs of this many, whatever the dtype and alignment, so sums have one order."""


class Decline(Exception):
    """The kernels do not take this call, for the reason given."""


def _split_last(shape: Shape, size: int) -> Shape:
    return (*shape[:-1], shape[-1] // size, size)


@attrs.frozen
class Memory:
    """A view of the call's argument number `slot`, broadcast against the rows of the stage that reads it."""

    slot: int
    name: str
    dtype: torch.dtype
    shape: Shape
    strides: Shape
    offset: int = 0
    repeat: int | None = None
    """If set, each element covers so many columns of a row, and the view starts again where it runs out."""
    index: "Memory | None" = None
    """If set, the view is a table, and this holds the table row that each row reads."""

    @classmethod
    def of(cls, slot: int, name: str, tensor: Tensor) -> "Memory":
        return cls(slot, name, tensor.dtype, tuple(tensor.shape), tensor.stride())

    def columns(self, start: int, count: int) -> "Memory":
        return attrs.evolve(self, shape=(*self.shape[:-1], count), offset=self.offset + start * self.strides[-1])

    def split_last(self, size: int) -> "Memory":
        step = self.strides[-1]
        return attrs.evolve(self, shape=_split_last(self.shape, size), strides=(*self.strides[:-1], size * step, step))

    def scalar(self) -> "Memory":
        """The view's one element, in every column."""
        return attrs.evolve(self, shape=(1,), strides=(1,), repeat=VECTOR)

    def per_row(self, rank: int) -> "Memory":
        """Each element in all columns of its row, for rows of `rank` dimensions."""
        ones = (1,) * (rank - len(self.shape))
        return attrs.evolve(self, shape=self.shape + ones, strides=self.strides + ones, repeat=VECTOR)

    def repeated(self, times: int) -> "Memory":
        """Each element in `times` neighbouring columns, and the whole over and over along the row."""
        return attrs.evolve(self, repeat=times)

    def looked_up(self, index: "Memory") -> "Memory":
        """For each row, the row of this table that `index`, a `per_row` view, names."""
        return attrs.evolve(self, index=attrs.evolve(index, repeat=None))


@attrs.frozen
class Value:
    """Result number `index` of step number `step`. It stays in registers unless the op returns it."""

    step: int
    index: int
    name: str
    dtype: torch.dtype
    shape: Shape
    group: int = 1
    """How many columns of the row share one element of it."""
    narrower: "Callable[[int, int], Value] | None" = attrs.field(default=None, eq=False)
    """Computes `columns(start, count)` afresh, where that can be done."""

    def columns(self, start: int, count: int) -> "Value":
        if self.narrower is None:
            raise Decline(f"cannot take part of the rows of {self.name} without writing them out")
        return self.narrower(start, count)

    def split_last(self, size: int) -> "Value":
        return attrs.evolve(self, shape=_split_last(self.shape, size))

    def reshape(self, shape: Shape) -> "Value":
        return attrs.evolve(self, shape=shape)

    def scalar(self, *_: Any) -> Memory:
        return in_memory(self)

    per_row = repeated = looked_up = scalar


Rows = Memory | Value
CallStage = Callable[..., tuple[Value, ...]]
"""Takes the operands; `results`, a dtype and a number of columns for each result; and whether the stage `shuffles`."""


def in_memory(operand: Any) -> Memory:
    if not isinstance(operand, Memory):
        raise Decline(f"needs the output of {operand.name} in memory")
    return operand


def halves_of(rows: Rows) -> tuple[Rows, Rows]:
    width = rows.shape[-1] // 2
    return rows.columns(0, width), rows.columns(width, width)


def default_form(signature: Signature, role: Rowwise, stage: CallStage, *args: Any) -> Any:
    """The stage takes the op's arguments, each as its kind says. Each output is like the first of them."""
    given = dict(zip(signature.names, args, strict=True))
    if role.halves and given[role.inputs[1]] is None:
        given |= zip(role.inputs, halves_of(given[role.inputs[0]]), strict=True)
    rows = given[signature.names[0]]
    if not isinstance(rows, Rows) or not rows.shape:
        raise Decline("needs rows as its first argument")
    operands, dtype = by_kind(signature.parameters[1:], role, given, rows)
    return signature.pack(stage(rows, *operands, results=[(dtype, 1)] * len(signature.outputs)))


def by_kind(parameters: Any, role: Role, given: dict[str, Any], rows: Any) -> tuple[list[Any], torch.dtype]:
    """The operands for these parameters, beside `rows`, and the dtype of the results."""

    def operand(parameter: Parameter, value: Any) -> Any:
        if isinstance(value, Value) and role.kinds.get(parameter.name, Kind.PER_ELEMENT) is not Kind.PER_ELEMENT:
            in_memory(value)
        if not isinstance(value, Memory):
            return float(value) if parameter.annotation in (float, float | None) and value is not None else value
        if parameter.name in role.rows and value.shape == rows.shape:
            return value
        kind, rank = role.kind(parameter.name, value, rows.shape), len(rows.shape)
        if kind is Kind.NUMBER:
            return value.scalar()
        if isinstance(kind, Lookup) and value.shape[1:] == rows.shape[-1:]:
            index = in_memory(given[kind.index])
            fits = index.dtype in (torch.int32, torch.int64) and value.dtype.is_floating_point and value.shape[0] > 0
            if fits and len(index.shape) < rank and _is_per_row(index.shape, rows.shape):
                return value.looked_up(index.per_row(rank))
        if kind is Kind.PER_ROW and _is_per_row(value.shape, rows.shape):
            return value.per_row(rank)
        if kind is Kind.PER_COLUMN and value.shape == (rows.shape[-1], 1):
            return attrs.evolve(value, shape=value.shape[:1], strides=value.strides[:1])
        lines_up = value.shape[-1:] == rows.shape[-1:] and _broadcasts(value.shape, rows.shape)
        if kind in (Kind.PER_COLUMN, Kind.PER_ELEMENT) and lines_up:
            return value
        wanted = "shaped as its kind says" if kind else f"one number, or shaped like the last dimensions of {rows.name}"
        raise Decline(f"needs {value.name} to be {wanted}")

    found = [operand(each, given[each.name]) for each in parameters if each.name != role.result_dtype]
    return found, given.get(role.result_dtype or "") or rows.dtype


def _is_per_row(shape: Shape, rows: Shape) -> bool:
    """It needs all the leading dimensions. With fewer, equal sizes would hide which of them it goes with."""
    if len(shape) == len(rows):
        return _broadcasts(shape, (*rows[:-1], 1))
    return len(shape) == len(rows) - 1 and shape[-1:] == rows[-2:-1] and _broadcasts(shape, rows[:-1])


def _broadcasts(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(_torch.certainly(size == 1) or size == own for size, own in pairs)


def check_lookup(op: str, index_name: str, index: Tensor, table_name: str, rows: int) -> None:
    """Raise unless every index is a row of the table. It reads the values, so it is for the CPU alone."""
    inside = ((index >= 0) & (index < rows)).all()
    message = f"{op}: one of {index_name} is outside {table_name}. Pass a longer table, or smaller {index_name}."
    if _torch.dynamo_tracing() or _torch.is_fake(inside) or _torch.observed():
        _torch.assert_later(inside, message)
    elif not inside:
        raise ArgumentError(f"{message} It has {rows} rows; they span {index.min()} to {index.max()}.")
