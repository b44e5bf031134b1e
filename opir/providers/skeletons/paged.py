"""The skeletons of a paged KV cache: attention over it, and the row kernel that writes it. Which calls they take."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
import torch

from opir.dispatch.arguments import Args
from opir.dispatch.impl import Runner
from opir.ir import Op
from opir.ir.dtypes import FLOATS, HALVES
from opir.ir.operands import VECTOR, CallStage, Decline, Memory, Rows, in_memory
from opir.ir.roles import PagedAttention, PagedWrite
from opir.providers.skeletons.attention import MAX_HEAD_SIZE, check_dtypes, check_head_size
from opir.providers.skeletons.attention_blocks import MAX_HEAD_SIZE as MAX_BLOCKS_HEAD_SIZE
from opir.providers.skeletons.flow import Accumulator, Flow, Scattered
from opir.providers.skeletons.plan import KernelArguments
from opir.providers.skeletons.provider import RowKernels
from opir.providers.skeletons.updating import UpdatingKernels

_MOST_KEYS = 1 << 30
"""Kernels count a sequence's keys in 32 bits."""


@attrs.frozen
class PagedCall:
    """The arguments of a call of paged attention, in their order."""

    query: Memory
    keys: Memory
    values: Memory
    tables: Memory
    lengths: Memory
    starts: Memory
    scale: float | None
    window: int | None
    softcap: float | None
    sinks: Memory | None


def _attention_form(op: Op, _stage: CallStage, *args: Any) -> Accumulator:
    call = PagedCall(*args)
    return Accumulator(op.name, call.query.dtype, (*call.query.shape[:2], call.values.shape[-1]), (call,))


@attrs.frozen(cache_hash=True)
class PagedProgram:
    """What the kernels are specialised on. No length is among it."""

    name: str
    dtype: torch.dtype
    size: int
    value_size: int
    group: int
    """Query heads for each key head."""
    page_size: int
    slot_strides: tuple[int, int]
    """From one token of a page to the next, in the keys and in the values."""
    capped: bool
    sink_dtype: torch.dtype | None


class PagedPlan(KernelArguments):
    """The program of paged attention, with its numbers for one kind of call."""

    skeleton = "paged"

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow)
        self.call: PagedCall = flow.outputs[0].inputs[0]
        call = self.call
        self.tokens, self.heads, size = call.query.shape
        self.pages, page_size, self.key_heads, value_size = call.values.shape
        self.sequences = call.tables.shape[0]
        self.capacity = min(call.tables.shape[1] * page_size, _MOST_KEYS)
        """The longest context that a row of the tables holds."""
        self.window = min(call.window or self.capacity, self.capacity)
        self.scale = 1 / math.sqrt(size) if call.scale is None else float(call.scale)
        self.softcap = None if call.softcap is None else float(call.softcap)
        sizes = size, value_size, self.heads // self.key_heads, page_size
        strides, sink_dtype = (call.keys.strides[1], call.values.strides[1]), call.sinks.dtype if call.sinks else None
        self.program = PagedProgram(self.name, call.query.dtype, *sizes, strides, self.softcap is not None, sink_dtype)


class PagedKernels(RowKernels):
    """Attention in blocks of tokens, which suits any batch."""

    in_place = False
    dtypes: ClassVar[tuple[torch.dtype, ...]] = FLOATS
    largest_head: ClassVar[int] = MAX_BLOCKS_HEAD_SIZE

    def form_of(self, op: Op) -> Callable[..., Any]:
        if not isinstance(op.role, PagedAttention):
            raise Decline("runs paged attention in a launch of its own")
        return functools.partial(_attention_form, op)

    def check(self, flow: Flow) -> None:
        call: PagedCall = flow.outputs[0].inputs[0]
        check_dtypes(call.query, call.sinks, self.dtypes)
        for view in (call.query, call.keys, call.values):
            check_head_size(view, self.largest_head)
            if view.strides[-1] != 1:
                raise Decline(f"needs a contiguous last dimension in {view.name}")
            if any(step % VECTOR and n != 1 for n, step in zip(view.shape[:-1], view.strides, strict=False)):
                raise Decline(f"needs the rows of {view.name} a multiple of {VECTOR} apart")

    def plan(self, args: Args, targets: Sequence[int | None] | None = None) -> PagedPlan:
        return PagedPlan(self.flow(args))

    def prepare(self, args: Args, targets: Sequence[int | None] | None) -> Runner | None:
        run, role = super().prepare(args, targets), self.op.role
        if run is None or args[0].is_cuda or not isinstance(role, PagedAttention):
            return run

        def checked(args: Args) -> Any:
            role.check_indices(*args[:2], *args[3:6], args[7])
            return run(args)

        return checked


class PagedDecodeKernels(PagedKernels):
    """The decoding skeleton on a paged cache. It reads a sequence's keys again for every few tokens."""

    dtypes = HALVES
    largest_head = MAX_HEAD_SIZE
    most_tokens = 8
    smallest_page = 16

    def check(self, flow: Flow) -> None:
        super().check(flow)
        call: PagedCall = flow.outputs[0].inputs[0]
        if call.keys.shape[1] < self.smallest_page:
            raise Decline(f"needs pages of at least {self.smallest_page} tokens")
        if call.query.shape[0] > self.most_tokens * call.tables.shape[0]:
            raise Decline(f"takes up to {self.most_tokens} new tokens for each sequence, on average")


def _write_form(stage: CallStage, key: Rows, value: Rows, keys: Rows, values: Rows, slots: Rows) -> Any:
    # A row kernel has one width, so heads of two sizes are cut into equal parts.
    width = math.gcd(keys.shape[-1], values.shape[-1])

    def written(rows: Rows, cache: Memory) -> Scattered:
        if 0 in (keys.shape[-1], values.shape[-1]) or (cache.strides[-1] != 1 and cache.shape[-1] != 1):
            raise Decline(f"needs a contiguous last dimension in {cache.name}")
        heads = rows.split_last(cache.shape[-1]) if len(rows.shape) == 2 else rows
        heads, table = (
            (heads, cache) if width == cache.shape[-1] else (heads.split_last(width), cache.split_last(width))
        )
        (copy,) = stage(heads, results=[(cache.dtype, 1)])
        return Scattered(cache, copy, table.looked_up(in_memory(slots).per_row(len(heads.shape))))

    return written(key, in_memory(keys)), written(value, in_memory(values))


class PagedWriteKernels(UpdatingKernels):
    """The row skeleton, with stores that go to each token's slot."""

    def form_of(self, op: Op) -> Callable[..., Any]:
        if op is not self.op._members[-1] or self.op._members.count(op) > 1:
            return super().form_of(op)
        if not isinstance(op.role, PagedWrite):
            raise Decline("runs stages only before the write")
        return _write_form
