"""Batches on a paged cache, in which all that must not matter is poisoned."""

import itertools

import torch

from opir.ir import ops
from tests.providers.launches import joined

ROTARY_WRITE = joined([ops.rotary_embedding, ops.write_paged_cache], [((1, "key"), (0, 1))])


def paged_batch(batch, heads, sizes, dtype, device, *, page_size=16, window=None, padding=(0, 0), capacity=0):
    """The positional arguments of `paged_attention` for `batch`, which has each sequence's new tokens and its length.

    Slots that no token sees hold NaN, and such entries of the tables point far outside the caches.
    """
    counts = [-(-length // page_size) for _, length in batch]
    pages = iter(torch.randperm(sum(counts) + 1, device="cpu").tolist())
    tables = torch.full((len(batch), max(*counts, capacity // page_size, 1)), -(1 << 30), dtype=torch.int32)
    used = torch.zeros(sum(counts) + 1, page_size, dtype=torch.bool)
    for table, (new, length) in zip(tables, batch, strict=True):
        first = max(length - new + 1 - (window or length), 0) if new else length
        keys = torch.arange(first, length)
        for entry in (keys // page_size).unique().tolist():
            table[entry] = next(pages)
        used[table[keys // page_size], keys % page_size] = True
    caches = (torch.randn(*used.shape, heads[1], size, device=device).to(dtype) for size in sizes)
    poisoned = [cache.masked_fill(~used.to(device)[..., None, None], torch.nan) for cache in caches]
    starts = list(itertools.accumulate((new for new, _ in batch), initial=padding[0]))
    query = torch.randn(starts[-1] + padding[1], heads[0], sizes[0], device=device).to(dtype)
    numbers = (torch.tensor(row, dtype=torch.int32, device=device) for row in ([n for _, n in batch], starts))
    return query, *poisoned, tables.to(device), *numbers


def write_call(name, tokens, width, dtype, device):
    """A write alone, or behind the rotary that makes its keys."""
    key, value, *rest = ops.write_paged_cache.generate_inputs(tokens, width, dtype, device)
    if name == "plain":
        return ops.write_paged_cache, (key, value, *rest)
    return ROTARY_WRITE, (*ops.rotary_embedding.generate_inputs(tokens, width, dtype, device), value, *rest)
