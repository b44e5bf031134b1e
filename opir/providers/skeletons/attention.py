"""The decoding skeleton: attention for a few new tokens. Which calls it takes, and their plan.

Stages before it make the query, and the key and value that go into a cache. To a kernel, each token of each query head
is a head of its own.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from opir.dispatch.arguments import Args
from opir.ir import Attention, Op
from opir.ir.dtypes import FLOATS, HALVES
from opir.ir.operands import VECTOR, CallStage, Decline, Memory, Rows, in_memory
from opir.providers.skeletons.flow import Accumulator, Flow
from opir.providers.skeletons.plan import KernelArguments, Part
from opir.providers.skeletons.updating import UpdatingKernels

MAX_HEAD_SIZE = 576
_MAX_STAGED_SIZE = 32 * VECTOR
"""A stage needs its head within one warp. With a `value_query`, a whole block takes the value."""


@attrs.frozen
class AttentionCall:
    """The arguments of a call of attention, as views and as the results of stages."""

    query: Rows
    keys: Memory
    values: Memory
    mask: Memory | None
    scale: float | None
    softcap: float | None
    sinks: Memory | None
    value_query: Memory | None
    fresh: tuple[Rows, ...] = ()
    """The key and the value to write into the caches."""
    index: Memory | None = None
    tokens_first: bool = False


def attention_form(op: Op, most: int | None, _stage: CallStage, *args: Any) -> Any:
    """The form for a query of up to `most` tokens, or of any number."""
    given = dict(zip(op.signature.names, args, strict=True))
    query, fresh = given["query"], (given["key"], given["value"]) if op.updates else ()
    counts = (heads.shape[2] for heads in (query, *fresh[:1]))
    if most and not all(isinstance(count, int) and 0 < count <= most for count in counts):
        limit = f"up to {most} tokens" if most > 1 else "one token"
        raise Decline(f"decodes {limit} at a time")
    if given.get("is_causal"):
        raise Decline("leaves is_causal to PyTorch's kernels")
    stored = ("key_cache", "value_cache") if op.updates else ("key", "value")
    names = *stored, "mask", "sinks", "value_query", "index"
    views: list[Any] = [view and in_memory(view) for view in map(given.get, names)]
    keys, values, mask, sinks, value_query, index = views
    options = given["scale"], given["softcap"], sinks, value_query, fresh, index, bool(given.get("tokens_first"))
    call, (batch, heads, tokens, _) = AttentionCall(query, keys, values, mask, *options), query.shape
    rows = (batch, tokens, heads) if call.tokens_first else (batch, heads, tokens)
    result = Accumulator(op.name, query.dtype, (*rows, call.values.shape[-1]), (call,))
    return (result, keys, values) if op.updates else result


@attrs.frozen
class Heads:
    """A tensor of (batch, heads, tokens, ...): its pointer, and where its first two strides are among the integers."""

    pointer: int
    dtype: torch.dtype
    strides: int
    token_stride: int


@attrs.frozen(cache_hash=True)
class DecodeProgram:
    """The first integers are the query's heads and the keys' tokens, and the first float is the scale."""

    name: str
    size: int
    value_size: int
    group: int
    """Query heads for each key head, times `queries`."""
    queries: int
    """How many tokens the query has."""
    keys: Heads
    values: Heads
    mask: Heads | None
    mask_by_head: bool
    mask_by_query: int
    """Where the mask's stride along the query's tokens is among the integers."""
    softcap: int | None
    """Its place among the floats."""
    sinks: Heads | None
    value_query: Heads | None
    index: tuple[int, torch.dtype] | None
    output: int
    tokens_first: bool
    parts: tuple[Part, ...]
    """They make the query, and any fresh key and value."""
    counts: tuple[int, int, int]
    """Of pointers, integers and floats."""


class DecodePlan(KernelArguments):
    """The decoding skeleton's program, with its numbers for one kind of call."""

    skeleton = "attention"

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow)
        result = flow.outputs[0]
        self.call: AttentionCall = result.inputs[0]
        call = self.call
        self.batch, heads, queries, size = call.query.shape
        self.heads, self.tokens = heads * queries, call.keys.shape[2]
        self.ints += [self.heads, self.tokens]
        summed = size + (call.values.shape[-1] if call.value_query else 0)
        self.floats.append(1 / math.sqrt(summed) if call.scale is None else float(call.scale))
        softcap = None if call.softcap is None else self.real(float(call.softcap))
        sinks = call.sinks and self._heads(call.sinks, (0, call.sinks.strides[0], 0))
        by_batch, by_head, by_query, by_key = broadcast_strides(call.mask) if call.mask else (0, 0, 0, 0)
        self.mask_strides = by_batch, by_head, by_key
        mask = call.mask and self._heads(call.mask, self.mask_strides)
        index = call.index and (self.pointer(call.index), call.index.dtype)
        self.narrow = len(self.slots)
        keys, values = (self._heads(view, view.strides[:3]) for view in (call.keys, call.values))
        value_query = call.value_query and self._heads(call.value_query, (*call.value_query.strides[:2], 0))
        output = self.pointer(Memory(len(flow.op.signature.names), result.name, result.dtype, (), ()))
        parts = tuple(self.part(flow.steps_for(rows), rows) for rows in (call.query, *call.fresh))
        self.ops = list(dict.fromkeys(step.op for step in flow.steps))
        self.program = DecodeProgram(
            name=self.name,
            size=size,
            value_size=call.values.shape[-1],
            group=self.heads // call.keys.shape[1],
            queries=queries,
            keys=keys,
            values=values,
            mask=mask,
            mask_by_head=bool(by_head or by_query),
            mask_by_query=self.integer(by_query),
            softcap=softcap,
            sinks=sinks,
            value_query=value_query,
            index=index,
            output=output,
            tokens_first=call.tokens_first and queries > 1,
            parts=parts,
            counts=(len(self.slots), len(self.ints), len(self.floats)),
        )

    def _heads(self, view: Memory, strides: Sequence[int]) -> Heads:
        first, _ = map(self.integer, strides[:2])
        return Heads(self.pointer(view), view.dtype, first, strides[2])


def broadcast_strides(mask: Memory) -> tuple[int, ...]:
    """Its strides along the batch, the heads, the query's tokens and the keys."""
    strides = [0, 0, *(step if size != 1 else 0 for size, step in zip(mask.shape, mask.strides, strict=True))]
    return tuple(strides[-4:])


def check_dtypes(query: Rows, sinks: Memory | None, dtypes: tuple[torch.dtype, ...]) -> None:
    if query.dtype not in dtypes:
        raise Decline(f"does not take {query.dtype}")
    if sinks and sinks.dtype not in FLOATS:
        raise Decline(f"does not take sinks in {sinks.dtype}")


def check_head_size(heads: Memory, largest: int) -> None:
    if not 0 < heads.shape[-1] <= largest or heads.shape[-1] % VECTOR:
        raise Decline(f"needs head sizes that are multiples of {VECTOR}, up to {largest}")


class DecodeKernels(UpdatingKernels):
    """One provider's decoding kernels for attention, or for a fused op that ends in it."""

    dtypes: tuple[torch.dtype, ...] = HALVES
    most_tokens = 8
    latent_sizes = 128, 512
    """The largest key and value in a call with a `value_query`."""

    def form_of(self, op: Op) -> Callable[..., Any]:
        *before, last = self.op._members
        # Only some warps run a stage here, so it must not wait for the others.
        if last.rowwise or not all(member.rowwise and not self.provider.has_barrier(member) for member in before):
            raise Decline("takes only rowwise stages that hold no barrier, and only before attention")
        return (
            functools.partial(attention_form, op, self.most_tokens)
            if isinstance(op.role, Attention)
            else super().form_of(op)
        )

    def check(self, flow: Flow) -> None:
        call: AttentionCall = flow.outputs[0].inputs[0]
        made, read = (call.query, *call.fresh), [view for view in (call.keys, call.values, call.value_query) if view]
        check_dtypes(call.query, call.sinks, self.dtypes)
        for heads in (call.keys, call.values):
            check_head_size(heads, MAX_HEAD_SIZE)
        if call.fresh and call.fresh[0].shape[2] != call.query.shape[2]:
            raise Decline("writes one key for each token of the query")
        if call.index and call.index.strides[0] != 1 and call.index.shape[0] != 1:
            raise Decline("needs a contiguous index")
        if call.value_query:
            if call.query.shape[2] != 1:
                raise Decline("takes a value_query for one token at a time")
            most_key, most_value = self.latent_sizes
            if call.keys.shape[-1] > most_key or call.values.shape[-1] > most_value:
                raise Decline(f"takes a value_query with keys of up to {most_key} and values of up to {most_value}")
        elif any(step.shape[-1] > _MAX_STAGED_SIZE for step in flow.steps):
            raise Decline(f"runs stages only on heads of up to {_MAX_STAGED_SIZE} columns")
        for view in (*read, *made):
            if isinstance(view, Memory) and view.strides[-1] != 1:
                raise Decline(f"needs a contiguous last dimension in {view.name}")
        for view in read:
            if any(step % VECTOR and n != 1 for n, step in zip(view.shape[:3], view.strides, strict=False)):
                raise Decline(f"needs the rows of {view.name} a multiple of {VECTOR} apart")
        if call.keys.shape[2] == 0:
            raise Decline("needs at least one key")
        flow.check_ungrouped(*made)
        if any(not isinstance(out, Accumulator | Memory) for out in flow.outputs):
            raise Decline("cannot return a result of the stages before it")
        self.check_width(flow.steps)

    def plan(self, args: Args, targets: Sequence[int | None] | None = None) -> DecodePlan:
        return DecodePlan(self.flow(args))


class BareDecodeKernels(DecodeKernels):
    """For a provider that runs no stages before attention."""

    title = "decoding kernel"
    dtypes = FLOATS
    most_tokens = 1
    latent_sizes = MAX_HEAD_SIZE, MAX_HEAD_SIZE

    def check(self, flow: Flow) -> None:
        if flow.steps:
            raise Decline("runs attention in a launch of its own")
        super().check(flow)
