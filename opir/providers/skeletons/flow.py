"""A call as stages over rows. Sizes may be symbolic here, so nothing branches on a number of rows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir.dispatch.arguments import Args, tensors_in
from opir.ir import Op, Reject
from opir.ir.dtypes import FLOATS
from opir.ir.operands import Decline, Memory, Rows, Shape, Value

_INTEGERS = (torch.bool, torch.int8, torch.int32, torch.int64)


@attrs.frozen(eq=False)
class Accumulator:
    """Rows that the skeleton itself computes from `inputs`, such as a matrix product, and hands to a stage."""

    name: str
    dtype: torch.dtype
    shape: Shape
    inputs: tuple[Any, ...]


@attrs.frozen
class Scattered:
    """A paged `cache`, once `rows` have been stored in it. `table` is the same cache, looked up by each row's slot."""

    cache: Memory
    rows: Value
    table: Memory

    @property
    def shape(self) -> Shape:
        return self.cache.shape

    @property
    def dtype(self) -> torch.dtype:
        return self.cache.dtype


@attrs.frozen
class Step:
    """One stage applied to rows of `shape`. Its operands are `Rows` and Python scalars."""

    op: Op
    operands: tuple[Any, ...]
    shape: Shape
    span: int | None
    results: tuple[Value, ...]
    shuffles: bool
    """Whether the stage moves values between columns, which limits the width."""

    @property
    def accumulators(self) -> list[Accumulator]:
        return [operand for operand in self.operands if isinstance(operand, Accumulator)]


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
            outputs = form_of(member)(functools.partial(self._add_step, member, member.span(member_args)), *member_args)
            if isinstance(outputs, Reject):
                raise Decline(outputs.reason)
            return outputs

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
        """The steps whose results these values need, up to what lies in memory or is an accumulator."""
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
        self,
        op: Op,
        span: int | None,
        *operands: Any,
        results: Sequence[tuple[torch.dtype, int | None]] = (),
        shuffles: bool = False,
        columns: int | None = None,
    ) -> tuple[Value, ...]:
        """Each result is a dtype and a group (None: the whole row). By default each is like the first operand.

        A router's results have `columns` of their own.
        """
        rows = operands[0]
        for operand in operands:
            self._check_operand(operand, rows)
        *leading, width = rows.shape if columns is None else (*rows.shape[:-1], columns)
        values = tuple(
            Value(len(self.steps), index, op.name, dtype, (*leading, width // group if group else 1), group or width)
            for index, (dtype, group) in enumerate(results or [(rows.dtype, 1)] * len(op.signature.outputs))
        )
        self.steps.append(Step(op, operands, rows.shape, span, values, shuffles))
        return values

    def _check_operand(self, operand: Any, rows: Any) -> None:
        if not isinstance(operand, Memory | Value):
            if not (operand is None or isinstance(operand, Accumulator | int | float | torch.SymInt | torch.SymFloat)):
                raise Decline(f"takes tensors, numbers and None, not {operand!r}")
        elif operand.dtype not in FLOATS + _INTEGERS * (operand is not rows and isinstance(operand, Memory)):
            raise Decline(f"takes float16, bfloat16 and float32, and {operand.name} is {operand.dtype}")
        elif isinstance(operand, Value):
            if self.steps[operand.step].shape != rows.shape or operand.group != 1:
                raise Decline(f"cannot regroup the rows of {operand.name} without writing them out")
        elif operand.strides[-1] != 1 and operand.shape[-1] != 1:
            raise Decline(f"needs a contiguous last dimension in {operand.name}")
