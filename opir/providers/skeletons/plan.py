"""From a flow with real sizes to what a kernel must load and store.

The `Program` is what a kernel is specialised on. Sizes, strides and floats stay out of it: it refers to them by
their place in `Plan.ints` and `Plan.floats`, which the kernel gets at launch.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import torch

from opir.ir import Op
from opir.ir.operands import VECTOR, Memory, Rows, Shape, Value
from opir.providers.skeletons.flow import Accumulator, Flow, Scattered, Step


@attrs.frozen
class Access:
    """Where a row lies in memory: `pointer + (offset + sum(index[d] * strides[d])) * vector` elements."""

    pointer: int
    dtype: torch.dtype
    vector: int
    """How many elements may move at once, if the pointer is aligned."""
    offset: int | None
    strides: tuple[int | None, ...]
    """None where the rows share one place in memory."""
    period: int = 0
    repeat: int = 1
    """Column `c` is element `c // repeat`; modulo `period`, if that is set."""
    lookup: "Lookup | None" = None


@attrs.frozen
class Lookup:
    """Adds `table row * stride` to an `Access`. A row outside `range(limit)` reads as NaN, and is not written."""

    index: Access
    stride: int
    limit: int
    page_size: int = 1
    row_stride: int | None = None
    """For a store into a table of pages: `stride` is then from page to page, and this from row to row in a page."""


@attrs.frozen
class Ref:
    """An operand: load, float, accumulator or stage result number `index`, or a constant."""

    kind: str
    index: int = 0
    constant: bool | int | None = attrs.field(default=None, eq=repr)


@attrs.frozen
class StageCall:
    """One call of a stage in a kernel's source."""

    op: Op
    operands: tuple[Ref, ...]
    results: tuple[tuple[int, torch.dtype], ...]
    """The number and dtype of each result."""


@attrs.frozen
class Part:
    """Stages over one set of rows. A kernel has several where one launch serves several tensors."""

    sizes: tuple[int, ...]
    loads: tuple[Access, ...]
    calls: tuple[StageCall, ...]
    stores: tuple[tuple[int, Access], ...]
    taken: tuple[Ref, ...] = ()
    """What the skeleton goes on with."""


@attrs.frozen(cache_hash=True)
class Program:
    """What a row kernel is specialised on."""

    name: str
    width: int
    whole_rows: bool
    parts: tuple[Part, ...]
    pointers: tuple[torch.dtype, ...]
    int_count: int
    float_count: int

    @property
    def ops(self) -> list[Op]:
        return list(dict.fromkeys(call.op for part in self.parts for call in part.calls))


def contiguous_strides(shape: Shape) -> Shape:
    return tuple(math.prod(max(size, 1) for size in shape[dim + 1 :]) for dim in range(len(shape)))


class KernelArguments:
    """Numbers what a kernel gets at launch. `slots` index the call's arguments followed by its outputs."""

    skeleton: ClassVar[str]
    """The module of each provider that launches this kind of plan."""

    def __init__(self, flow: Flow, targets: Sequence[Memory | None] | None = None) -> None:
        self.name = f"opir_{flow.op.name}"
        self.slots: dict[int, torch.dtype] = {}
        self.narrow = 0
        """How many pointers, at the front, are read only an element at a time, and so need no alignment."""
        self.ints: list[int] = []
        self.floats: list[float] = []
        self.sizes: list[Shape] = []
        """For each part, the dimensions that count its rows."""
        self._flow = flow
        self._lookups: dict[Any, Lookup] = {}
        self.stores = {
            (value.step, value.index): self._destination(number, value, targets[number] if targets else None)
            for number, value in enumerate(flow.outputs)
            if isinstance(value, Value)
        } | {(out.rows.step, out.rows.index): out.table for out in flow.outputs if isinstance(out, Scattered)}

    def pointer(self, view: Memory) -> int:
        self.slots[view.slot] = view.dtype
        return list(self.slots).index(view.slot)

    def integer(self, value: int) -> int:
        self.ints.append(value)
        return len(self.ints) - 1

    def real(self, value: float) -> int:
        self.floats.append(value)
        return len(self.floats) - 1

    def part(self, steps: list[Step], *taken: Rows) -> Part:
        """The steps as one part, which also hands `taken` to the skeleton."""
        values = [value for step in steps for value in step.results]
        numbers = {(value.step, value.index): number for number, value in enumerate(values)}
        operands = [*(operand for step in steps for operand in step.operands), *taken]
        loads = list(dict.fromkeys(operand for operand in operands if isinstance(operand, Memory)))
        given = [value for step in steps for value in step.accumulators]
        stored = [(number, self.stores[place]) for place, number in numbers.items() if place in self.stores]
        views = [*loads, *(view.index for view in loads if view.index), *(_within_slot(view) for _, view in stored)]
        views += [view.index for _, view in stored if view.index]
        sizes, strides = _merge_dimensions((taken or steps)[0].shape[:-1], views)
        self.sizes.append(sizes)

        def ref(operand: Any) -> Ref:
            if isinstance(operand, Memory):
                return Ref("load", loads.index(operand))
            if isinstance(operand, Value):
                return Ref("result", numbers[operand.step, operand.index])
            if isinstance(operand, Accumulator):
                return Ref("accumulator", given.index(operand))
            return Ref("float", self.real(operand)) if isinstance(operand, float) else Ref("constant", constant=operand)

        def call(step: Step) -> StageCall:
            results = tuple((numbers[value.step, value.index], value.dtype) for value in step.results)
            return StageCall(step.op, tuple(map(ref, step.operands)), results)

        return Part(
            tuple(map(self.integer, sizes)),
            tuple(self._access(view, strides) for view in loads),
            tuple(map(call, steps)),
            tuple((number, self._store(view, strides, values[number].group)) for number, view in stored),
            tuple(map(ref, taken)),
        )

    def _destination(self, number: int, value: Value, target: Memory | None) -> Memory:
        step = self._flow.steps[value.step]
        shape = step.results[value.index].shape
        if target is None:
            slot = len(self._flow.op.signature.names) + number
            target = Memory(slot, value.name, value.dtype, shape, contiguous_strides(shape))
        return target if target.shape == shape else target.split_last(shape[-1])

    def _store(self, view: Memory, strides: dict[Memory, Shape], group: int) -> Access:
        if not view.index:
            return self._access(view, strides, group)
        access = self._access(_within_slot(view), strides, also=view.strides[:2])
        page_stride, row_stride = (self.integer(stride // access.vector) for stride in view.strides[:2])
        limit = self.integer(math.prod(view.shape[:2]))
        lookup = Lookup(self._access(view.index, strides), page_stride, limit, view.shape[1], row_stride)
        return attrs.evolve(access, lookup=lookup)

    def _access(self, view: Memory, strides: dict[Memory, Shape], group: int = 1, also: Shape = ()) -> Access:
        """`also` are further strides that the address may hold."""
        pointer = self.pointer(view)
        repeat = view.repeat or group
        table_stride = view.strides[0] if view.index else 0
        vector = math.gcd(max(VECTOR // repeat, 1), view.shape[-1], view.offset, table_stride, *also, *strides[view])
        if vector > 1 and view.dtype.is_floating_point:
            self.narrow = min(self.narrow, pointer)  # a stage may share a tensor with the skeleton
        lookup = None
        if view.index:
            # Views of one table share a lookup, so that its index is loaded once.
            table = (len(self.sizes), view.slot, view.index, vector)
            if table not in self._lookups:
                stride, limit = self.integer(table_stride // vector), self.integer(view.shape[0])
                self._lookups[table] = Lookup(self._access(view.index, strides), stride, limit)
            lookup = self._lookups[table]
        return Access(
            pointer=pointer,
            dtype=view.dtype,
            vector=vector,
            offset=self.integer(view.offset // vector) if view.offset else None,
            strides=tuple(self.integer(stride // vector) if stride else None for stride in strides[view]),
            period=view.shape[-1] if view.repeat else 0,
            repeat=repeat,
            lookup=lookup,
        )


class Plan(KernelArguments):
    """A row kernel's program, with its numbers for one kind of call."""

    skeleton = "rows"

    def __init__(self, flow: Flow, targets: Sequence[Memory | None] | None) -> None:
        super().__init__(flow, targets)
        parts = tuple(map(self.part, connected(flow.steps)))
        pointers = tuple(self.slots.values())
        counts = len(self.ints), len(self.floats)
        self.program = Program(self.name, flow.width, flow.whole_rows, parts, pointers, *counts)

    @property
    def rows(self) -> list[int]:
        return [math.prod(sizes) for sizes in self.sizes]


def connected(steps: list[Step]) -> list[list[Step]]:
    """The steps, in groups that pass values among themselves."""
    numbered = {step.results[0].step: step for step in steps}
    groups: list[set[int]] = []
    for number, step in numbered.items():
        linked = {number, *(operand.step for operand in step.operands if isinstance(operand, Value))}
        groups = [group for group in groups if not group & linked] + [linked.union(*(g for g in groups if g & linked))]
    return [[numbered[number] for number in sorted(group)] for group in groups]


def _within_slot(view: Memory) -> Memory:
    """A store's view, less the pages and slots that its index picks among."""
    return attrs.evolve(view, shape=view.shape[2:], strides=view.strides[2:], index=None) if view.index else view


def _merge_dimensions(leading: Shape, views: list[Memory]) -> tuple[Shape, dict[Memory, Shape]]:
    """The fewest dimensions that count the rows, and each view's stride along them: 0 where it is broadcast."""

    def broadcast(view: Memory) -> list[int]:
        own = [] if view.index else zip(view.shape[:-1], view.strides[:-1], strict=True)
        strides = [stride if size != 1 else 0 for size, stride in own]
        return [0] * (len(leading) - len(strides)) + strides

    sizes: list[int] = []
    columns: list[tuple[int, ...]] = []
    for size, column in zip(leading, zip(*map(broadcast, views), strict=True), strict=True):
        if size == 1:
            continue
        if columns and all(outer == inner * size for outer, inner in zip(columns[-1], column, strict=True)):
            size *= sizes.pop()
            columns.pop()
        sizes.append(size)
        columns.append(column)
    if not sizes:
        # One row. Give it the strides that more rows would have, so that it needs no kernel of its own.
        sizes, columns = [1], [tuple(v.shape[-1] if len(v.shape) > 1 and not v.index else 0 for v in views)]
    return tuple(sizes), dict(zip(views, zip(*columns, strict=True), strict=True))
