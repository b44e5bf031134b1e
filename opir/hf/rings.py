"""Sliding and chunked layers as rings.

transformers' own sliding layers count in Python and roll their rows, which one fixed graph cannot follow. A ring
writes each token over its oldest. Attention does not care for the order of its keys, so only the mask must follow.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.hf.library import transformers

_SPARE_ROWS = 8
"""Steps that are taken back overwrite these, and no key that is still in the window."""
_TOKENS_BEFORE_THE_TURN = 3
"""The first token lies this near the end, so that even a short trial has its keys out of order."""
_WINDOWED_MASKS = ("sliding_attention", "chunked_attention")


def ring_size(window: int) -> int:
    return -(-window // 8) * 8 + _SPARE_ROWS


class Ring:
    """The order of the rows, which all sliding layers of a cache share."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self.row, self.length = (torch.zeros(1, dtype=torch.long, device=device) for _ in range(2))
        _torch.keeps_address(self.row)
        _torch.keeps_address(self.length)
        self.seek(0)

    def row_of(self, token: int) -> int:
        return (token - _TOKENS_BEFORE_THE_TURN) % self.size

    def seek(self, length: int) -> None:
        """The next token comes after `length` others."""
        self.row.fill_(self.row_of(length))
        self.length.fill_(length)

    def next_rows(self, count: int) -> Tensor:
        return self.row if count == 1 else (self.row + torch.arange(count, device=self.row.device)) % self.size

    def advance(self, count: int) -> None:
        self.row.copy_((self.row + count) % self.size)
        self.length.add_(count)

    def tokens(self, capacity: int, count: int = 1) -> Tensor:
        """Which token each row holds once `count` more are written. An unwritten row gets one that is yet to come."""
        row, last = (self.row, self.length) if count == 1 else (self.row + (count - 1), self.length + (count - 1))
        age = (row - torch.arange(self.size, device=self.row.device)) % self.size
        return (last - age) % capacity

    def reorder(self, masks: Any, capacity: int, count: int) -> Any:
        """The masks with a column for each row in the sliding layers, in place of one for each token."""
        tokens = self.tokens(capacity, count)
        if not isinstance(masks, dict):
            return masks[..., tokens]
        return {kind: mask[..., tokens] if kind in _WINDOWED_MASKS else mask for kind, mask in masks.items()}


def stop_sliding(cache: Any, capacity: int, ring: Ring | None) -> None:
    """Make the sliding layers of an empty `StaticCache` keep a ring, or else all tokens. Masks make the window."""
    for layer in cache.layers:
        if isinstance(layer, transformers().cache_utils.StaticSlidingWindowLayer):
            kind: type = type(layer)
            layer.__class__ = _unrolled(kind, ring is not None)
            layer.ring, layer.capacity, layer.max_cache_len = ring, capacity, ring.size if ring else capacity


@functools.cache
def _unrolled(sliding: type, is_ring: bool) -> type:
    """A subclass, since a sliding layer may hold other state beside its keys and values."""
    full = transformers().StaticLayer
    members = {
        "is_sliding": False,
        "update": _write_to_ring if is_ring else full.update,
        "get_seq_length": full.get_seq_length,
        "get_mask_sizes": _mask_sizes,
    }
    return type("RingLayer" if is_ring else "FullLengthLayer", (sliding,), members)


def _write_to_ring(layer: Any, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
    if not layer.is_initialized:
        layer.lazy_initialization(keys, values)
    rows = layer.ring.next_rows(keys.shape[2])
    layer.cumulative_length.add_(keys.shape[2])
    layer.keys.index_copy_(2, rows, keys)
    layer.values.index_copy_(2, rows, values)
    return layer.keys, layer.values


def _mask_sizes(layer: Any, query_length: int) -> tuple[int, int]:
    return layer.capacity, 0
