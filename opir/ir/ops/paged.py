"""A paged KV cache: writing tokens into it, and attending over it."""

from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.errors import ArgumentError
from opir.ir.op import register_op
from opir.ir.operands import check_lookup
from opir.ir.ops._common import allow_for_cancellation, check_one_device, check_rows, empty
from opir.ir.ops.attention import attention, check_softmax
from opir.ir.roles import Kind, PagedAttention, PagedWrite


@register_op(role=PagedWrite(kinds={"slot_mapping": Kind.PER_ROW}), inplace=("key_cache", "value_cache"))
def write_paged_cache(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> tuple[Tensor, Tensor]:
    """The caches, with each token's key and value in the slot that `slot_mapping` names. Engines call `.inplace`.

    A cache is (pages, page size, heads, size), and slot `i` is row `i % page size` of page `i // page size`. `key` and
    `value` are (tokens, heads, size) or (tokens, heads * size). A negative slot skips the token, as padding needs.
    No two tokens may have one slot.

    A slot past the end is an error on the CPU. A GPU, where checking would stall, skips the token.
    """
    pages, page_size = key_cache.shape[:2]
    if slot_mapping.device.type == "cpu":
        check_lookup("write_paged_cache", "slot_mapping", slot_mapping.clamp(min=0), "key_cache", pages * page_size)
    if _torch.certainly(slot_mapping.shape[0] == 0):
        return key_cache.clone(), value_cache.clone()
    # No shape may depend on the slots. So a skipped token repeats another's write, or writes back what is there.
    kept = (slot_mapping >= 0) & (slot_mapping < pages * page_size)
    source = torch.where(kept, torch.arange(kept.shape[0], device=kept.device), kept.int().argmax())
    slots = slot_mapping[source].clamp(0, pages * page_size - 1)
    place = slots // page_size, slots % page_size

    def written(cache: Tensor, rows: Tensor) -> Tensor:
        heads = rows.reshape(rows.shape[0], *cache.shape[2:])
        return cache.index_put(place, torch.where(kept.any(), heads[source], cache[place]))

    return written(key_cache, key), written(value_cache, value)


def _extents(
    query: Tensor, cache: Tensor, tables: Tensor, lengths: Tensor, starts: Tensor, window: int | None
) -> list[tuple[int, slice, slice]]:
    """Each sequence, with the tokens and the keys that it may have. Only on the CPU are they read, and checked."""
    op, tokens, (pages, page_size) = "paged_attention", query.shape[0], cache.shape[:2]
    capacity = tables.shape[1] * page_size
    if query.device.type != "cpu" or _torch.is_fake(query) or _torch.observed():
        return [(sequence, slice(0, tokens), slice(0, capacity)) for sequence in range(tables.shape[0])]
    bounds, found = starts.tolist(), []
    if [0, *bounds, tokens] != sorted([0, *bounds, tokens]):
        raise ArgumentError(
            f"{op}: query_start_loc is {bounds}. Pass where each sequence starts among the query's {tokens} tokens, "
            "and then where the last one ends."
        )
    for sequence, (start, end, length) in enumerate(zip(bounds, bounds[1:], lengths.tolist(), strict=False)):
        if start == end or length <= 0:
            continue
        if length > capacity:
            raise ArgumentError(
                f"{op}: sequence {sequence} has {length} tokens, and a row of block_tables holds {capacity}. "
                "Pass a wider table."
            )
        first = max(length - (end - start) + 1 - (window or capacity), 0)
        needed = tables[sequence, first // page_size : -(-length // page_size)]
        check_lookup(op, "block_tables", needed, "key_cache", pages)
        found.append((sequence, slice(start, end), slice(first, length)))
    return found


@register_op(role=PagedAttention(check_indices=_extents))
def paged_attention(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    context_lens: Tensor,
    query_start_loc: Tensor,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal `attention` of several sequences' new tokens, over caches that already hold those tokens.

    `query` is (tokens, heads, size), and a cache is (pages, page size, key heads, size). Sequence `s` has the tokens
    from `query_start_loc[s]` up to `query_start_loc[s + 1]`. They are the last of its `context_lens[s]` tokens, whose
    pages `block_tables[s]` lists in order. With `window`, a token sees only the last so many, itself included.

    Slots and entries of `block_tables` that no token sees may hold anything. A token that belongs to no sequence, or
    that sees no key, gives zeros. A context that is longer than its table, or that needs a page outside the caches, is
    an error on the CPU. A GPU, where checking would stall, gives NaN.
    """
    pages, page_size = key_cache.shape[:2]
    capacity, device = block_tables.shape[1] * page_size, query.device
    result = query.new_zeros(*query.shape[:2], value_cache.shape[-1])
    for sequence, tokens, keys in _extents(query, key_cache, block_tables, context_lens, query_start_loc, window):
        token, key = (torch.arange(part.start, part.stop, device=device) for part in (tokens, keys))
        (start, end), length = query_start_loc[sequence : sequence + 2].clamp(0, len(query)), context_lens[sequence]
        own, position = (token >= start) & (token < end), (token - end + length)[:, None]
        visible = own[:, None] & (key <= position) & (key > position - min(window or capacity, capacity))
        page = block_tables[sequence, key // page_size]
        missing = (page < 0) | (page >= pages)
        place, used = (page.clamp(0, pages - 1), key % page_size), visible.any(0)[:, None, None]
        heads = [query[tokens], *(torch.where(used, cache[place], 0.0) for cache in (key_cache, value_cache))]
        blind = ~visible.any(1, keepdim=True)
        batched = (part.transpose(0, 1)[None] for part in heads)
        attended = attention.native(*batched, visible | blind, False, scale, softcap=softcap, sinks=sinks)
        attended = torch.where(blind[..., None], result[tokens], attended[0].transpose(0, 1))
        lost = (visible & missing).any(1) | (own & (length > capacity))
        result[tokens] = torch.where(lost[:, None, None], torch.nan, attended)
    return result


write_paged_cache.register_fake(lambda key, value, key_cache, value_cache, *_: (empty(key_cache), empty(value_cache)))
paged_attention.register_fake(lambda query, key_cache, value_cache, *_: empty(query, width=value_cache.shape[-1]))


def _check_caches(op: str, keys: Tensor, values: Tensor, **rows: Tensor) -> None:
    check_rows(op, "key_cache", keys)
    if not (keys.dim() == values.dim() == 4 and keys.shape[:3] == values.shape[:3] and all(keys.shape[:3])):
        raise ArgumentError(
            f"{op}: key_cache and value_cache have shapes {tuple(keys.shape)} and {tuple(values.shape)}. "
            "Pass (pages, page size, heads, size) for each, with the first three the same and above 0."
        )
    for name, tensor in {"value_cache": values, **rows}.items():
        if tensor.dtype != keys.dtype:
            raise ArgumentError(f"{op}: {name} is {tensor.dtype}, and key_cache {keys.dtype}. Cast them to one dtype.")


@write_paged_cache.register_check
def _(key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor) -> None:
    op = "write_paged_cache"
    check_one_device(op, key=key, value=value, key_cache=key_cache, value_cache=value_cache, slot_mapping=slot_mapping)
    _check_caches(op, key_cache, value_cache, key=key, value=value)
    if slot_mapping.dim() != 1 or slot_mapping.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(
            f"{op}: slot_mapping is {slot_mapping.dtype} of shape {tuple(slot_mapping.shape)}. "
            "Pass an int32 or an int64 for each token."
        )
    for name, rows, cache in (("key", key, key_cache), ("value", value, value_cache)):
        tokens, heads, size = slot_mapping.shape[0], *cache.shape[2:]
        if rows.shape != ((tokens, heads * size) if rows.dim() == 2 else (tokens, heads, size)):
            raise ArgumentError(
                f"{op}: {name} has shape {tuple(rows.shape)}. For this slot_mapping and cache, pass "
                f"{(tokens, heads, size)} or {(tokens, heads * size)}."
            )


@paged_attention.register_check
def _(query: Tensor, keys: Tensor, values: Tensor, tables: Tensor, lengths: Tensor, starts: Tensor, *rest: Any) -> None:
    op, (_, window, softcap, sinks) = "paged_attention", rest
    indices = {"block_tables": tables, "context_lens": lengths, "query_start_loc": starts}
    check_one_device(op, query=query, key_cache=keys, value_cache=values, **indices)
    _check_caches(op, keys, values, query=query)
    heads, size = keys.shape[2:]
    if not (query.dim() == 3 and query.shape[2] == size and query.shape[1] >= heads and query.shape[1] % heads == 0):
        raise ArgumentError(
            f"{op}: query has shape {tuple(query.shape)}. For this key_cache, pass (tokens, heads, {size}), "
            f"with a multiple of {heads} for the heads."
        )
    for name, index in indices.items():
        if index.dtype != torch.int32:
            raise ArgumentError(f"{op}: {name} is {index.dtype}. Cast it to int32.")
    ranks = tables.dim(), lengths.dim(), starts.dim()
    if not (ranks == (2, 1, 1) and tables.shape[0] == lengths.shape[0] == starts.shape[0] - 1 and tables.shape[1] > 0):
        raise ArgumentError(
            f"{op}: block_tables, context_lens and query_start_loc have shapes {tuple(tables.shape)}, "
            f"{tuple(lengths.shape)} and {tuple(starts.shape)}. Pass (sequences, pages for each), (sequences,) and "
            "(sequences + 1,), with at least one page for each."
        )
    if window is not None and window < 1:
        raise ArgumentError(f"{op}: window is {window}. Pass how many tokens each token sees, or None for all.")
    check_softmax(op, query, softcap, sinks)


def _caches(pages: int, width: int, dtype: torch.dtype, device: str) -> tuple[Tensor, ...]:
    return torch.randn(2, pages, 16, 2, max(width, 1), dtype=dtype, device=device).unbind()


@write_paged_cache.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    # Keys and values are parts of one projection, and every fourth token is padding.
    caches = _caches(tokens // 16 + 2, width, dtype, device)
    _, key, value = torch.randn(tokens, 6, max(width, 1), dtype=dtype, device=device).split(2, 1)
    slots = torch.randperm(16 * len(caches[0]), device=device)[:tokens]
    slots[3::4] = -1
    return key, value, *caches, slots


@paged_attention.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    # One decode step of `tokens` sequences, each of a length of its own. They share some pages.
    query = torch.randn(tokens, 4, max(width, 1), dtype=dtype, device=device)
    options: Any = {"dtype": torch.int32, "device": device}
    tables, lengths = torch.randint(12, (tokens, 5), **options), torch.randint(1, 81, (tokens,), **options)
    return query, *_caches(12, width, dtype, device), tables, lengths, torch.arange(tokens + 1, **options)


allow_for_cancellation(paged_attention)
