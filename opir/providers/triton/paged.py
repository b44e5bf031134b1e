"""Attention over a paged cache in Triton. It is attention in blocks, with each key looked up in its sequence's table.

A program takes a block of rows of one sequence and one key head. The lengths lie in memory, so it first finds out
which sequence that is.
"""

from collections.abc import Mapping
from typing import Any

import attrs
import torch
import triton
import triton.language as tl

from opir.ir import Op
from opir.providers.skeletons.paged import PagedPlan
from opir.providers.skeletons.provider import Launch
from opir.providers.triton.attention_blocks import (
    MOST_SPLITS,
    Tiling,
    _accumulate,
    _bound,
    _finish,
    _load,
    _scores,
    _whole_vectors,
    choose_tiling,
    column_counts,
    factors,
    in_splits,
)
from opir.providers.triton.language import overlap
from opir.providers.triton.launch import declining, gpu_of

_SPLIT_KEYS = 256
"""Fewer keys for each split would not pay for the launch that merges them."""


@triton.jit
def _start(starts: tl.tensor, step: tl.tensor, number: tl.tensor, sequences: tl.tensor, tokens: tl.tensor) -> tl.tensor:
    """The first token of a sequence. Numbers -1 and `sequences` are the padding before and after all others."""
    start = tl.load(starts + number.to(tl.int64) * step, (number >= 0) & (number <= sequences), 0)
    return tl.where(number > sequences, tokens, tl.minimum(tl.maximum(start, 0), tokens)).to(tl.int64)


@triton.jit(do_not_specialize=["tokens", "sequences", "pages", "capacity", "window", "splits", "table_stride"])
def opir_paged_attention(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    tables: tl.tensor,
    lengths: tl.tensor,
    starts: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    index_steps: tl.tuple,
    table_stride: tl.tensor,
    sink_stride: tl.tensor,
    tokens: tl.tensor,
    sequences: tl.tensor,
    pages: tl.tensor,
    capacity: tl.tensor,
    window: tl.tensor,
    splits: tl.tensor,
    factor: tl.tensor,
    squeeze: tl.tensor,
    key_heads: tl.constexpr,
    group: tl.constexpr,
    page_size: tl.constexpr,
    key_size: tl.constexpr,
    key_columns: tl.constexpr,
    more_columns: tl.constexpr,
    size: tl.constexpr,
    columns: tl.constexpr,
    rows: tl.constexpr,
    chunk: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    # The last tokens of a prompt see the most keys, so they start first.
    block = (tl.num_programs(0) - 1 - tl.program_id(0)) // key_heads
    key_head, split = (tl.program_id(0) % key_heads).to(tl.int64), tl.program_id(1)
    overlap(pdl)
    # A sequence's first block comes after those that the rows before it would fill, and one more for each sequence.
    sequence = tl.full((), -1, tl.int32)
    for first in range(0, _bound(sequences + 1), 128):
        number = first + tl.arange(0, 128)
        first_block = _start(starts, index_steps[2], number, sequences, tokens) * group // rows + number + 1
        sequence += tl.sum(((first_block <= block) & (number <= sequences)).to(tl.int32))
    start = _start(starts, index_steps[2], sequence, sequences, tokens)
    end = _start(starts, index_steps[2], sequence + 1, sequences, tokens)
    first_row = start * group + (block - start * group // rows - sequence - 1) * rows
    if (first_row < start * group) | (first_row >= end * group):
        return

    row = first_row + tl.arange(0, rows)
    own, row = row < end * group, tl.minimum(row, end * group - 1)
    head, token = key_head * group + row % group, row // group
    query += token * _whole_vectors(query_strides[0]) + head * _whole_vectors(query_strides[1])
    q = _load(query, own, 0, key_columns, key_size)
    more_q = _load(query, own, key_columns, more_columns, key_size)
    length = tl.load(lengths + sequence.to(tl.int64) * index_steps[1], (sequence >= 0) & (sequence < sequences), 0)
    position = tl.maximum(tl.minimum(length, capacity) - (end - token), -1).to(tl.int32)
    earliest = tl.min(position)
    low, high = tl.maximum(earliest + 1 - window, 0), tl.max(position) + 1
    share = tl.cdiv(tl.cdiv(high, chunk) - low // chunk, splits) * chunk
    first_key = low // chunk * chunk + split * share

    tables += sequence.to(tl.int64) * table_stride
    keys += key_head * _whole_vectors(key_strides[2])
    values += key_head * _whole_vectors(value_strides[2])
    running_max = tl.full((rows,), -float("inf"), tl.float32)
    denominator, sums = tl.zeros((rows,), tl.float32), tl.zeros((rows, columns), tl.float32)
    missing = tl.zeros((chunk,), tl.int32)
    for edge in range(_bound(first_key), _bound(tl.minimum(first_key + share, high)), chunk):
        key = edge + tl.arange(0, chunk)
        seen = (key >= low) & (key < high)
        page = tl.load(tables + (key // page_size).to(tl.int64) * index_steps[0], seen, 0)
        found = (page >= 0) & (page < pages)
        missing |= (~found).to(tl.int32)
        key_rows = keys + page * _whole_vectors(key_strides[0]) + key % page_size * _whole_vectors(key_strides[1])
        scores = _scores(q, more_q, key_rows, seen & found, squeeze, key_size) * factor
        if (edge < high - window) | (edge + chunk > earliest + 1):
            behind = position[:, None] - key[None, :]
            scores = tl.where((behind >= 0) & (behind < window), scores, -float("inf"))
        offsets = page * _whole_vectors(value_strides[0]) + key % page_size * _whole_vectors(value_strides[1])
        v = _load(values + offsets, seen & found, 0, columns, size)
        running_max, denominator, sums = _accumulate(running_max, denominator, sums, scores, v, 1.0)
    denominator = tl.where((tl.max(missing) > 0) | (length > capacity), float("nan"), denominator)

    softmax, place = (running_max, denominator, sums), token * (key_heads * group) + head
    _finish(softmax, sinks, head, sink_stride, output, partials, place, own, split, splits, size)


def _tiling(plan: PagedPlan, arch: int) -> Tiling:
    """Decoding and short drafts fill only a few rows."""
    program, tiling = plan.program, choose_tiling(plan.program, arch)
    if plan.tokens * program.group > 16 * plan.sequences:
        return attrs.evolve(tiling, num_stages=2)
    narrow = max(program.size, program.value_size) * program.dtype.itemsize <= 256
    return Tiling(16, 128 if narrow else 32, 4, 2)


def launcher(plan: PagedPlan, _: Mapping[Op, Any], device: torch.device) -> Launch:
    program, call, (arch, processors) = plan.program, plan.call, gpu_of(device)
    tiling = _tiling(plan, arch)
    full = plan.tokens * program.group // tiling.rows
    busy = max(full, min(plan.tokens, plan.sequences), 1) * plan.key_heads
    splits = max(min(processors * 128 // max(tiling.rows, 32) // busy, plan.window // _SPLIT_KEYS, MOST_SPLITS), 1)
    programs = (full + plan.sequences + 2) * plan.key_heads
    views: list[Any] = [call.query, call.keys, call.values, call.tables, call.lengths, call.starts, call.sinks]
    strides = *(view.strides[:-1] for view in views[:3]), tuple(view.strides[-1] for view in views[3:6])
    counts = plan.tokens, plan.sequences, plan.pages, plan.capacity, plan.window, splits
    numbers = *strides, call.tables.strides[0], call.sinks and call.sinks.strides[0], *counts
    numbers += factors(plan.scale, plan.softcap)
    numbers += plan.key_heads, program.group, program.page_size, *column_counts(program.size, program.value_size)
    attend = in_splits(opir_paged_attention, programs, splits, numbers, program.value_size, tiling, device)
    return declining(lambda tensors: attend([*(view and tensors[view.slot] for view in views), tensors[-1]]))
