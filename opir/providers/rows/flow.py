"""A call as stages over rows. Sizes may be symbolic here, so nothing branches on a number of rows."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir.ir import Op
from opir.ir.signature import Args, tensors_in

Shape = tuple[int, ...]
HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32)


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

    def unsqueeze_last(self) -> "Memory":
        return attrs.evolve(self, shape=(*self.shape, 1), strides=(*self.strides, 1))

    def scalar(self) -> "Memory":
        """The view's one element, in every column."""
        return attrs.evolve(self, shape=(1,), strides=(1,), repeat=8)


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


Rows = Memory | Value


@attrs.frozen(eq=False)
class Given:
    """Rows that the skeleton itself computes from `inputs`, such as a matrix product, and hands to a stage."""

    name: str
    dtype: torch.dtype
    shape: Shape
    inputs: tuple[Any, ...]


def in_memory(operand: Any) -> Memory:
    if not isinstance(operand, Memory):
        raise Decline(f"needs the output of {operand.name} in memory")
    return operand


@attrs.frozen
class Step:
    """One stage applied to rows of `shape`. Its operands are `Rows` and Python scalars."""

    op: Op
    operands: tuple[Any, ...]
    shape: Shape
    span: int | None
    results: tuple[Value, ...]

    @property
    def given(self) -> list[Given]:
        return [operand for operand in self.operands if isinstance(operand, Given)]


class Flow:
    """The steps that compute a call of `op`, and the values that it returns."""

    def __init__(self, op: Op, args: Args, form_of: Callable[[Op], Callable[..., Any]]) -> None:
        devices = {tensor.device for tensor in tensors_in(args)}
        if len(devices) != 1:
            raise Decline("needs all tensors on one device")
        (self.device,) = devices
        self.op = op
        self.steps: list[Step] = []
        operands = tuple(
            Memory.of(slot, name, value) if isinstance(value, Tensor) else value
            for slot, (name, value) in enumerate(zip(op.signature.names, args, strict=True))
        )

        def apply(member: Op, member_args: Args) -> Any:
            def stage(
                *stage_operands: Any, results: Sequence[tuple[torch.dtype, int | None]] = ()
            ) -> tuple[Value, ...]:
                return self._add_step(member, stage_operands, member.span(member_args), results)

            return form_of(member)(stage, *member_args)

        self.outputs: tuple[Any, ...] = op.signature.unpack(op.evaluate(operands, apply))

    @property
    def width(self) -> int:
        return self.steps[0].shape[-1]

    def check_ungrouped(self, *values: Rows) -> None:
        """A skeleton takes rows from a stage as that stage had them."""
        for value in values:
            if isinstance(value, Value) and (self.steps[value.step].shape != value.shape or value.group != 1):
                raise Decline(f"cannot regroup the rows of {value.name} without writing them out")

    def steps_for(self, *values: Any) -> list[Step]:
        """The steps whose results these values need, up to what lies in memory or is given."""
        needed = {value.step for value in values if isinstance(value, Value)}
        for number in reversed(range(len(self.steps))):
            if number in needed:
                needed |= {operand.step for operand in self.steps[number].operands if isinstance(operand, Value)}
        return [self.steps[number] for number in sorted(needed)]

    @property
    def whole_rows(self) -> bool:
        """Must a row stay in one block? If not, it may be cut at any multiple of 256 columns."""
        return any(step.span is None or 256 % step.span for step in self.steps)

    def _add_step(
        self, op: Op, operands: tuple[Any, ...], span: int | None, results: Sequence[tuple[torch.dtype, int | None]]
    ) -> tuple[Value, ...]:
        """Each result is a dtype and a group (None: the whole row). By default each is like the first operand."""
        rows = operands[0]
        for operand in operands:
            self._check_operand(operand, rows.shape)
        *leading, width = rows.shape
        values = tuple(
            Value(len(self.steps), index, op.name, dtype, (*leading, width // group if group else 1), group or width)
            for index, (dtype, group) in enumerate(results or [(rows.dtype, 1)] * len(op.signature.outputs))
        )
        self.steps.append(Step(op, operands, rows.shape, span, values))
        return values

    def _check_operand(self, operand: Any, shape: Shape) -> None:
        if not isinstance(operand, Memory | Value):
            if not (operand is None or isinstance(operand, Given | int | float | torch.SymInt | torch.SymFloat)):
                raise Decline(f"takes tensors, numbers and None, not {operand!r}")
        elif operand.dtype not in FLOATS:
            raise Decline(f"takes float16, bfloat16 and float32, and {operand.name} is {operand.dtype}")
        elif isinstance(operand, Value):
            if self.steps[operand.step].shape != shape or operand.group != 1:
                raise Decline(f"cannot regroup the rows of {operand.name} without writing them out")
        elif operand.strides[-1] != 1 and operand.shape[-1] != 1:
            raise Decline(f"needs a contiguous last dimension in {operand.name}")
