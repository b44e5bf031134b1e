"""Masked attention for many tokens in Triton, as flash attention computes it.

A first kernel finds two spans in each row of the mask: the keys outside which all are hidden, and a run of clear keys,
to whose scores the mask adds nothing. The second visits only the first span, and reads no mask within the second.

Its program takes a block of rows of one key head. A row is one token of one query head, with a token's heads side by
side, so that a few tokens fill a block. Where that leaves too few programs, they share out the keys (split-KV).
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
import triton
import triton.language as tl

from opir.ir import Op
from opir.providers.skeletons.attention_blocks import BlocksPlan, BlocksProgram
from opir.providers.skeletons.paged import PagedProgram
from opir.providers.skeletons.provider import Launch
from opir.providers.triton.attention import _dot, _quotient, _reference, _tanh, opir_attention_merge
from opir.providers.triton.language import INTERPRETED, narrow, overlap, widen
from opir.providers.triton.launch import declining, gpu_of, over, overlap_options

_LOG2_E = tl.constexpr(math.log2(math.e))
_SCANNED_ROWS = 128 if INTERPRETED else 1
"""The mask's rows for each program. The interpreter's time goes by the number of programs."""
MOST_SPLITS = 32
_SPLIT_KEYS = 512
"""Fewer keys for each split would not pay for the launch that merges them."""


@triton.jit
def _bound(x: tl.tensor) -> tl.tensor:
    """`x` for `range`. Only a `for` loop is pipelined, and Triton 3.6's interpreter fails on one with NumPy 2.4."""
    return x.handle.data.item() if INTERPRETED else x


@triton.jit(do_not_specialize=["mask_batch", "mask_heads", "mask_queries"])
def opir_attention_spans(
    mask: tl.tensor,
    spans: tl.tensor,
    mask_strides: tl.tuple,
    mask_batch: tl.tensor,
    mask_heads: tl.tensor,
    mask_queries: tl.tensor,
    tokens: tl.tensor,
    rows: tl.constexpr,
    run: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    """Both spans of each row, in whole runs of `run` keys, which is what a thread loads at once."""
    row = tl.minimum(tl.program_id(0) * rows + tl.arange(0, rows), mask_batch * mask_heads * mask_queries - 1)
    batch, head, query = row // mask_queries // mask_heads, row // mask_queries % mask_heads, row % mask_queries
    mask += batch.to(tl.int64) * mask_strides[0] + head.to(tl.int64) * mask_strides[1]
    mask += query.to(tl.int64) * mask_strides[2]
    zeros, highest = tl.zeros((rows, 256), tl.int32), tl.full((rows, 256), -float("inf"), tl.float32)
    first, last, clear_first, clear_last, clear_count = zeros + tokens, zeros, zeros + tokens, zeros, zeros
    overlap(pdl)
    for start in range(0, _bound(tokens), 256 * run):
        starts = start + tl.arange(0, 256)[None, :] * run
        key = starts[:, :, None] + tl.arange(0, run)[None, None, :]
        entries = tl.load(mask[:, None, None] + key.to(tl.int64) * mask_strides[3], key < tokens, 0.0)
        if entries.dtype.is_int():
            count = tl.sum((entries != 0).to(tl.int32), 2)
            seen, clear = count > 0, count == run
        else:
            added = tl.where(key < tokens, widen(entries), -float("inf"))
            seen, clear = tl.min((added <= -1e30).to(tl.int32), 2) == 0, tl.min((added == 0.0).to(tl.int32), 2) == 1
            highest = tl.maximum(highest, tl.max(added, 2))
        first, last = tl.where(seen, tl.minimum(first, starts), first), tl.where(seen, starts + run, last)
        clear_first = tl.where(clear, tl.minimum(clear_first, starts), clear_first)
        clear_last, clear_count = tl.where(clear, starts + run, clear_last), tl.where(clear, run, 0) + clear_count
    first, last = tl.min(first, 1), tl.max(last, 1)
    clear_first, clear_last = tl.min(clear_first, 1), tl.max(clear_last, 1)
    if not mask.dtype.element_ty.is_int():
        # A finite entry under -1e30 has no weight only beside one above -1e9.
        top = tl.max(highest, 1)
        sees_all = (top <= -1e9) & (top > -float("inf"))
        first, last = tl.where(sees_all, 0, first), tl.where(sees_all, tokens, last)
    spans += row.to(tl.int64) * 4
    tl.store(spans, first)
    tl.store(spans + 1, last)
    tl.store(spans + 2, clear_first)
    tl.store(spans + 3, tl.where(tl.sum(clear_count, 1) == clear_last - clear_first, clear_last, 0))


@triton.jit
def _load(
    rows: tl.tensor, inside: tl.tensor, first: tl.constexpr, count: tl.constexpr, size: tl.constexpr
) -> tl.tensor:
    """`count` columns of these rows, from `first` on. Zeros lie past `size`, and in the rows that are not `inside`."""
    column = first + tl.arange(0, count)[None, :]
    return tl.load(rows[:, None] + column, inside[:, None] & (column < size), 0.0)


@triton.jit
def _scores(
    q: tl.tensor, more_q: tl.tensor, rows: tl.tensor, inside: tl.tensor, squeeze: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    """The scores before their last factor, which is the scale or the soft cap."""
    scores = _dot(q, tl.trans(_load(rows, inside, 0, q.shape[1], size)))
    if size > q.shape[1]:
        scores += _dot(more_q, tl.trans(_load(rows, inside, q.shape[1], more_q.shape[1], size)))
    if squeeze is not None:
        scores = _tanh(scores * squeeze)
    return scores


@triton.jit
def _accumulate(
    running_max: tl.tensor, denominator: tl.tensor, sums: tl.tensor, scores: tl.tensor, v: tl.tensor, factor: tl.tensor
) -> tl.tuple:
    """One step of the online softmax of `factor * scores`. Subtracting first keeps the largest weight at exactly 1."""
    highest = tl.maximum(running_max, tl.max(scores, 1))
    reference, to_bits = _reference(highest), factor * _LOG2_E
    weights, decay = tl.exp2((scores - reference[:, None]) * to_bits), tl.exp2((running_max - reference) * to_bits)
    sums = sums * decay[:, None] + _dot(narrow(weights, v.dtype), v)
    return highest, denominator * decay + tl.sum(weights, 1), sums


@triton.jit
def _finish(
    softmax: tl.tuple,
    sinks: tl.tensor,
    head: tl.tensor,
    sink_stride: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    place: tl.tensor,
    own: tl.tensor,
    split: tl.tensor,
    splits: tl.tensor,
    size: tl.constexpr,
) -> None:
    """Add the sinks, and store the `own` rows at `place`: in the output, or among the partials of several splits."""
    running_max, denominator, sums = softmax
    if sinks is not None:
        sink = tl.where(split == 0, widen(tl.load(sinks + head * sink_stride)), -float("inf"))
        highest = tl.maximum(running_max, sink)
        decay = tl.exp(running_max - _reference(highest))
        denominator = denominator * decay + tl.exp(sink - _reference(highest))
        running_max, sums = highest, sums * decay[:, None]
    column = tl.arange(0, sums.shape[1])[None, :]
    stored = own[:, None] & (column < size)
    if splits == 1:
        attended = _quotient(sums, denominator[:, None], output.dtype.element_ty)
        tl.store(output + place[:, None] * size + column, attended, stored)
    else:
        partial = partials + (place * splits + split) * (size + 8)
        tl.store(partial[:, None] + column, sums, stored)
        tl.store(partial + size, running_max, own)
        tl.store(partial + size + 1, denominator, own)


@triton.jit
def _whole_vectors(stride: tl.tensor) -> tl.tensor:
    """The stride as it is, in 64 bits. This shows the compiler that it is a multiple of 8."""
    return tl.cast(stride, tl.int64) // 8 * 8


@triton.jit(do_not_specialize=["mask_batch", "mask_heads", "mask_queries", "queries", "splits"])
def opir_attention_blocks(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    sinks: tl.tensor,
    spans: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    mask_strides: tl.tuple,
    sink_stride: tl.tensor,
    mask_batch: tl.tensor,
    mask_heads: tl.tensor,
    mask_queries: tl.tensor,
    queries: tl.tensor,
    tokens: tl.tensor,
    splits: tl.tensor,
    factor: tl.tensor,
    squeeze: tl.tensor,
    key_heads: tl.constexpr,
    group: tl.constexpr,
    key_size: tl.constexpr,
    key_columns: tl.constexpr,
    more_columns: tl.constexpr,
    size: tl.constexpr,
    columns: tl.constexpr,
    rows: tl.constexpr,
    chunk: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    program, split, blocks = tl.program_id(0), tl.program_id(1), tl.cdiv(queries * group, rows)
    key_head, batch = (program % key_heads).to(tl.int64), (program // key_heads // blocks).to(tl.int64)
    # The last tokens see the most keys, so they start first. Rows past the end repeat the last one.
    row = (blocks - 1 - program // key_heads % blocks) * rows + tl.arange(0, rows)
    own, row = row < queries * group, tl.minimum(row, queries * group - 1)
    head, token = key_head * group + row % group, (row // group).to(tl.int64)
    query += batch * query_strides[0] + head * query_strides[1] + token * query_strides[2]
    keys += batch * _whole_vectors(key_strides[0]) + key_head * _whole_vectors(key_strides[1])
    values += batch * _whole_vectors(value_strides[0]) + key_head * _whole_vectors(value_strides[1])
    key_step, value_step, lane = _whole_vectors(key_strides[2]), _whole_vectors(value_strides[2]), tl.arange(0, chunk)
    keys, values = keys + lane * key_step, values + lane * value_step
    spans += ((batch % mask_batch * mask_heads + head % mask_heads) * mask_queries + token % mask_queries) * 4
    overlap(pdl)
    q = _load(query, own, 0, key_columns, key_size)
    more_q = _load(query, own, key_columns, more_columns, key_size)

    # From here on the spans count chunks, and hold only this split's share.
    first, last = tl.min(tl.load(spans)) // chunk, tl.cdiv(tl.max(tl.load(spans + 1)), chunk)
    share = tl.cdiv(tl.maximum(last - first, 0), splits)
    first += split * share
    last = tl.maximum(tl.minimum(last, first + share), first)
    clear_first = tl.minimum(tl.maximum(tl.cdiv(tl.max(tl.load(spans + 2)), chunk), first), last)
    clear_last = tl.minimum(tl.maximum(tl.min(tl.load(spans + 3)) // chunk, clear_first), last)

    running_max = tl.full((rows,), -float("inf"), tl.float32)
    denominator, sums = tl.zeros((rows,), tl.float32), tl.zeros((rows, columns), tl.float32)
    whole = tl.full((chunk,), True, tl.int1)
    for start in range(_bound(clear_first * chunk), _bound(clear_last * chunk), chunk):
        scores = _scores(q, more_q, keys + start * key_step, whole, squeeze, key_size)
        v = _load(values + start * value_step, whole, 0, columns, size)
        running_max, denominator, sums = _accumulate(running_max, denominator, sums, scores, v, factor)
    running_max *= factor

    mask += batch * mask_strides[0] + head * mask_strides[1] + token * mask_strides[2]
    # Two stages leave room in shared memory for the mask.
    for number in tl.range(_bound(first), _bound(last - (clear_last - clear_first)), num_stages=2):
        edge = tl.where(number < clear_first, number, number + clear_last - clear_first) * chunk
        inside = edge + lane < tokens
        # Loaded after the product, an unaligned mask would draw the softmax out of the tensor cores' layout.
        entries = tl.load(mask[:, None] + (edge + lane).to(tl.int64)[None, :] * mask_strides[3], inside[None, :], 0.0)
        scores = _scores(q, more_q, keys + edge * key_step, inside, squeeze, key_size) * factor
        if entries.dtype.is_int():
            scores = tl.where(entries != 0, scores, -float("inf"))
        else:
            scores = tl.where(inside[None, :], scores + widen(entries), -float("inf"))
        v = _load(values + edge * value_step, inside, 0, columns, size)
        running_max, denominator, sums = _accumulate(running_max, denominator, sums, scores, v, 1.0)

    softmax, place = (running_max, denominator, sums), (batch * key_heads * group + head) * queries + token
    _finish(softmax, sinks, head, sink_stride, output, partials, place, own, split, splits, size)


@attrs.frozen
class Tiling:
    """A program takes so many `rows`. The last two fields are Triton's launch options."""

    rows: int
    chunk: int
    """How many keys one step takes."""
    num_warps: int
    num_stages: int


def choose_tiling(program: BlocksProgram | PagedProgram, arch: int) -> Tiling:
    """It depends on no length, so one kernel serves them all."""
    widest = max(program.size, program.value_size)
    if program.dtype == torch.float32:
        return Tiling(32, 32, 4, 2) if widest <= 64 else Tiling(32, 16, 8, 2)
    if arch != 90:  # some have only 99 KB of shared memory
        return Tiling(64, 64, 4, 2) if widest <= 128 else Tiling(64, 32, 8, 2)
    if widest <= 128:
        return Tiling(64, 128 if widest <= 64 else 64, 4, 3)
    return Tiling(128, 64, 8, 3) if program.value_size <= 128 and widest <= 192 else Tiling(128, 32, 8, 3)


def column_counts(key_size: int, size: int) -> tuple[int, ...]:
    """A kernel's `key_size` to `columns`. Keys of 192 columns are multiplied as 128 and 64."""

    def padded(count: int) -> int:
        return max(triton.next_power_of_2(count), 16)

    first = padded(key_size // 2 + 1)
    return key_size, first, padded(key_size - first), size, padded(size)


def factors(scale: float, softcap: float | None) -> tuple[float, float | None]:
    """A kernel's `factor` and `squeeze`."""
    return (scale, None) if softcap is None else (softcap, scale / softcap)


def in_splits(
    kernel: Any, programs: int, splits: int, numbers: Sequence[Any], size: int, tiling: Tiling, device: torch.device
) -> Launch:
    """Launch `kernel` on tensors that end with the output. Then merge what its splits found for each head of `size`."""
    pdl, columns = overlap_options(device), column_counts(size, size)[-1]
    options = attrs.asdict(tiling) | pdl

    def run(tensors: Sequence[Any]) -> None:
        output = tensors[-1]
        results = output.numel() // size
        partials = output.new_empty(results * splits * (size + 8) if splits > 1 else 1, dtype=torch.float32)
        over(kernel, programs, splits)(*tensors, partials, *numbers, **options)
        if splits > 1:
            over(opir_attention_merge, results)(output, partials, splits, MOST_SPLITS, size, columns, **pdl)

    return run


def launcher(plan: BlocksPlan, _: Mapping[Op, Any], device: torch.device) -> Launch:
    program, call, (arch, processors) = plan.program, plan.call, gpu_of(device)
    tiling = choose_tiling(program, arch)
    programs = plan.batch * plan.key_heads * math.ceil(plan.queries * program.group / tiling.rows)
    splits = max(min(processors * 128 // max(tiling.rows, 64) // programs, plan.tokens // _SPLIT_KEYS, MOST_SPLITS), 1)
    views: list[Any] = [call.query, call.keys, call.values, call.mask, call.sinks]
    strides = *(view.strides[:3] for view in views[:3]), plan.mask_strides, call.sinks and call.sinks.strides[0]
    numbers = *strides, *plan.mask_rows, plan.queries, plan.tokens, splits, *factors(plan.scale, plan.softcap)
    numbers += plan.key_heads, program.group, *column_counts(program.size, program.value_size)
    attend = in_splits(opir_attention_blocks, programs, splits, numbers, program.value_size, tiling, device)
    scan = plan.mask_strides, *plan.mask_rows, plan.tokens, _SCANNED_ROWS, 16 // program.mask_dtype.itemsize
    mask_rows, pdl = math.prod(plan.mask_rows), overlap_options(device)

    def run(tensors: Sequence[Any]) -> None:
        inputs, output = [view and tensors[view.slot] for view in views], tensors[-1]
        spans = output.new_empty(mask_rows * 4, dtype=torch.int32)
        over(opir_attention_spans, math.ceil(mask_rows / _SCANNED_ROWS))(inputs[3], spans, *scan, **pdl)
        attend([*inputs, spans, output])

    return declining(run)
