"""Attention for one token in Triton.

A program takes up to 16 query heads of one key head, some of the keys, and up to 256 of the values' columns.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from opir.ir import Op
from opir.providers.skeletons.attention import DecodePlan
from opir.providers.skeletons.provider import Launch
from opir.providers.triton.language import INTERPRETED, narrow, overlap, widen
from opir.providers.triton.launch import declining, over, overlap_options

_PROGRAMS = 512
"""About as many as keep an H100 busy."""
_MOST_COLUMNS = 256


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    if INTERPRETED or a.dtype == tl.float32:
        product = tl.dot(widen(a), widen(b), input_precision="ieee")
    else:
        product = tl.dot(a, b)
    return product


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the formula cancels, and a large cap would magnify that. There the series takes over."""
    square = x * x
    series = -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835 - square * (1382 / 155925))))
    decay = tl.exp(-2 * tl.abs(x))
    return tl.where(square < 0.1, x + x * square * series, tl.where(x < 0, decay - 1, 1 - decay) / (1 + decay))


@triton.jit
def _bias(mask: tl.tensor, offsets: tl.tensor, inside: tl.tensor) -> tl.tensor:
    """What the mask adds to the scores."""
    if mask is None:
        added = tl.zeros(inside.shape, tl.float32)
    elif mask.dtype.element_ty.is_int():
        added = tl.where(tl.load(mask + offsets, inside, 0) != 0, 0.0, -float("inf"))
    else:
        added = widen(tl.load(mask + offsets, inside, 0.0))
    return tl.where(inside, added, -float("inf"))


@triton.jit
def _floor(mask: tl.tensor, rows: tl.tensor, step: tl.tensor, tokens: tl.tensor, own: tl.tensor) -> tl.tensor:
    """The largest entry that counts as masked. Beside one above -1e9, an entry under -1e30 has no weight."""
    floor = tl.full((), -float("inf"), tl.float32)
    if mask is not None:  # noqa: SIM102
        if not mask.dtype.element_ty.is_int():
            start = tl.full((), 0, tl.int64)
            while (start < tokens) & (floor < -1e31):
                key = start + tl.arange(0, 512)[None, :]
                is_open = (_bias(mask, rows + key * step, own & (key < tokens)) > -1e9) | ~own
                floor = tl.where(tl.max(tl.min(is_open.to(tl.int32), 0)) > 0, -1e30, floor)
                start += 512
    return floor


@triton.jit
def _quotient(sums: tl.tensor, denominator: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return narrow(sums / tl.where(denominator == 0.0, 1.0, denominator), dtype)


@triton.jit
def _own_columns(size: tl.constexpr, columns: tl.constexpr) -> tl.tensor:
    """The program's share of the values' columns."""
    column = tl.arange(0, columns)[None, :]
    if size > columns:
        column += tl.program_id(1) * columns
    return column


@triton.jit
def _reference(running_max: tl.tensor) -> tl.tensor:
    return tl.where(running_max == -float("inf"), 0.0, running_max)


@triton.jit(do_not_specialize=["tokens", "splits"])
def opir_attention(
    query: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    sinks: tl.tensor,
    value_query: tl.tensor,
    output: tl.tensor,
    partials: tl.tensor,
    query_strides: tl.tuple,
    key_strides: tl.tuple,
    value_strides: tl.tuple,
    mask_strides: tl.tuple,
    sink_stride: tl.tensor,
    value_query_strides: tl.tuple,
    tokens: tl.tensor,
    splits: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    all_heads: tl.constexpr,
    group: tl.constexpr,
    heads: tl.constexpr,
    mask_rows: tl.constexpr,
    key_size: tl.constexpr,
    key_columns: tl.constexpr,
    size: tl.constexpr,
    columns: tl.constexpr,
    chunk: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    split, first = program % splits, program // splits * heads
    batch, head = first // all_heads, first % all_heads
    row, key_column = tl.arange(0, 16)[:, None], tl.arange(0, key_columns)[None, :]
    column = _own_columns(size, columns)
    own = (row < heads) & (column < size)
    query += batch * query_strides[0] + (head + row) * query_strides[1] + key_column
    keys += batch * key_strides[0] + head // group * key_strides[1]
    values += batch * value_strides[0] + head // group * value_strides[1]
    if value_query is not None:
        value_query += batch * value_query_strides[0] + (head + row) * value_query_strides[1]
    mask_row = tl.arange(0, mask_rows)[:, None]
    mask_starts = batch * mask_strides[0] + (head + mask_row) * mask_strides[1]
    overlap(pdl)
    q = tl.load(query, (row < heads) & (key_column < key_size), 0.0)
    floor = _floor(mask, mask_starts, mask_strides[2], tokens, mask_row < heads)

    running_max = tl.full((16, 1), -float("inf"), tl.float32)
    denominator, sums = tl.zeros((16, 1), tl.float32), tl.zeros((16, columns), tl.float32)
    if sinks is not None:
        running_max = widen(tl.load(sinks + (head + row) * sink_stride, row < heads, 0.0))
        running_max = tl.where(split == 0, running_max, -float("inf"))
        denominator += (split == 0).to(tl.float32)
    start = split * chunk
    while start < tokens:
        key = start + tl.arange(0, chunk)
        inside = (mask_row < heads) & (key[None, :] < tokens)
        added = _bias(mask, mask_starts + key[None, :] * mask_strides[2], inside)
        live = tl.min((added <= floor).to(tl.int32), 0) == 0
        if tl.max(live.to(tl.int32)) > 0:
            key_rows = keys + key[:, None] * key_strides[2] + key_column
            k = tl.load(key_rows, live[:, None] & (key_column < key_size), 0.0)
            v = tl.load(values + key[:, None] * value_strides[2] + column, live[:, None] & (column < size), 0.0)
            scores = _dot(q, tl.trans(k))
            for offset in tl.static_range(key_columns, key_size, key_columns):
                more_q = tl.load(query + offset, (row < heads) & (key_column < key_size - offset), 0.0)
                more_k = tl.load(key_rows + offset, live[:, None] & (key_column < key_size - offset), 0.0)
                scores += _dot(more_q, tl.trans(more_k))
            if value_query is not None:
                for offset in tl.static_range(0, size, columns):
                    at = offset + tl.arange(0, columns)[None, :]
                    value_q = tl.load(value_query + at, (row < heads) & (at < size), 0.0)
                    value_k = tl.load(values + key[:, None] * value_strides[2] + at, live[:, None] & (at < size), 0.0)
                    scores += _dot(value_q, tl.trans(value_k))
            scores *= scale
            if softcap is not None:
                scores = softcap * _tanh(scores / softcap)
            scores = tl.where(added <= floor, -float("inf"), scores + added)
            highest = tl.maximum(running_max, tl.max(scores, 1, keep_dims=True))
            weights, decay = tl.exp(scores - _reference(highest)), tl.exp(running_max - _reference(highest))
            denominator = denominator * decay + tl.sum(weights, 1, keep_dims=True)
            sums = sums * decay + _dot(narrow(weights, v.dtype), v)
            running_max = highest
        start += splits * chunk

    if partials is None:
        tl.store(output + (first + row) * size + column, _quotient(sums, denominator, output.dtype.element_ty), own)
    else:
        partial = partials + ((first + row) * splits + split) * (size + 8)
        tl.store(partial + column, sums, own)
        tl.store(partial + size, running_max, row < heads)
        tl.store(partial + size + 1, denominator, row < heads)


@triton.jit(do_not_specialize=["splits"])
def opir_attention_merge(
    output: tl.tensor,
    partials: tl.tensor,
    splits: tl.tensor,
    most_splits: tl.constexpr,
    size: tl.constexpr,
    columns: tl.constexpr,
    pdl: tl.constexpr,
) -> None:
    head = tl.program_id(0).to(tl.int64)
    split, column = tl.arange(0, most_splits)[:, None], _own_columns(size, columns)
    partial = partials + (head * splits + split) * (size + 8)
    overlap(pdl)
    running_max = tl.load(partial + size, split < splits, -float("inf"))
    factor = tl.exp(running_max - _reference(tl.max(running_max)))
    denominator = tl.sum(factor * tl.load(partial + size + 1, split < splits, 0.0))
    sums = tl.sum(factor * tl.load(partial + column, (split < splits) & (column < size), 0.0), 0, keep_dims=True)
    tl.store(output + head * size + column, _quotient(sums, denominator, output.dtype.element_ty), column < size)


def launcher(plan: DecodePlan, _: Mapping[Op, Any], device: torch.device) -> Launch:
    program, call = plan.program, plan.call
    heads = max(n for n in range(1, 17) if program.group % n == 0)
    teams, size = plan.batch * plan.heads // heads, program.value_size
    key_columns, columns = (min(max(triton.next_power_of_2(n), 16), _MOST_COLUMNS) for n in (program.size, size))
    shares = math.ceil(size / columns)
    chunk = 64 if max(key_columns, columns) * program.keys.dtype.itemsize <= 256 else 32
    splits = min(math.ceil((4 if INTERPRETED else _PROGRAMS) / teams), math.ceil(plan.tokens / chunk / 2), 64)
    shared = {"size": size, "columns": columns, **overlap_options(device)}
    views: list[Any] = [call.query, call.keys, call.values]
    strides = *(view.strides[:3] for view in views), plan.mask_strides, call.sinks and call.sinks.strides[0]
    softcap = None if program.softcap is None else plan.floats[program.softcap]
    numbers = *strides, call.value_query and call.value_query.strides[:2], plan.tokens, splits, plan.floats[0], softcap
    shape = plan.heads, program.group, heads, 16 if program.mask_by_head else 1, program.size, key_columns
    views += [call.mask, call.sinks, call.value_query]

    def run(tensors: Sequence[Any]) -> None:
        output, floats = tensors[-1], plan.batch * plan.heads * splits * (size + 8)
        partials = output.new_empty(floats, dtype=torch.float32) if splits > 1 else None
        inputs = [view and tensors[view.slot] for view in views]
        over(opir_attention, teams * splits, shares)(*inputs, output, partials, *numbers, *shape, chunk=chunk, **shared)
        if partials is not None:
            most = triton.next_power_of_2(splits)
            over(opir_attention_merge, plan.batch * plan.heads, shares)(output, partials, splits, most, **shared)

    return declining(run)
