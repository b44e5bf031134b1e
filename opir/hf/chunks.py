"""One chunk of a prompt, which is the function that gets compiled, and the buffers that it writes.

The buffers are a static cache with a row for each token, in sliding layers too. A chunk is padded on the right, where
the causal mask hides it. So one graph serves first and later turns, padded batches and chunks of any length.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.hf import caches
from opir.hf.library import cache_keyword, transformers

Buffers = list[tuple[Tensor, ...]]
"""Each layer's keys and values, `[batch, heads, capacity, size]`. A layer that keeps none has neither."""
Layout = tuple[tuple[tuple[int, int, torch.dtype], ...], ...]
"""The heads, the size and the dtype of each buffer."""


def layout_of(cache: Any) -> Layout:
    """The layout of a stock cache which has had a prompt."""
    layers = map(caches.keys_and_values, cache.layers)
    return tuple(tuple((held.shape[1], held.shape[3], held.dtype) for held in layer) for layer in layers)


def token_bytes(layout: Layout) -> int:
    return sum(heads * size * dtype.itemsize for layer in layout for heads, size, dtype in layer)


class Memory:
    """Room for the buffers of `tokens` tokens in all. Buffers of any shape begin at the same addresses."""

    def __init__(self, layout: Layout, tokens: int, device: torch.device) -> None:
        self.layout, self.tokens, self.device = layout, tokens, device
        self._flat = [
            [torch.empty(tokens * heads * size, dtype=dtype, device=device) for heads, size, dtype in layer]
            for layer in layout
        ]
        self._shaped: dict[tuple[int, int], Buffers] = {}

    def buffers(self, batch: int, capacity: int) -> Buffers:
        """The buffers for `batch` sequences of `capacity` tokens. They hold whatever the last prompt left."""
        if (batch, capacity) not in self._shaped:

            def shaped(flat: Tensor, heads: int, size: int) -> Tensor:
                held = flat[: batch * heads * capacity * size].view(batch, heads, capacity, size).detach()
                _torch.keeps_address(held)
                return held

            self._shaped[batch, capacity] = [
                tuple(shaped(flat, heads, size) for flat, (heads, size, _) in zip(flats, layer, strict=True))
                for flats, layer in zip(self._flat, self.layout, strict=True)
            ]
        return self._shaped[batch, capacity]


def fits(cache: Any, layout: Layout, batch: int, device: torch.device) -> bool:
    """Can buffers of this layout take the tokens of a stock cache?"""
    found = (*layout_of(cache), *((),) * (len(layout) - len(cache.layers)))
    tensors = (held for layer in cache.layers for held in caches.keys_and_values(layer))
    return found == layout and all((len(held), held.device) == (batch, device) for held in tensors)


def load(buffers: Buffers, cache: Any, length: int) -> None:
    """Hold the `length` tokens of a stock cache, and zeros. A mask does not hide a NaN that an earlier prompt left."""
    _torch.zero_all([held for layer in buffers for held in layer])
    for place, given in caches.tensors(cache).items() if length else ():
        if given.dim() == 4:
            count = caches.tokens_kept(cache, place, given.shape[2], length)
            held = buffers[place.layer][caches.KEYS_AND_VALUES.index(place.path[0])]
            held[:, :, length - count : length] = given[:, :, :count]


def store(buffers: Buffers, cache: Any, start: int, stop: int, lends: bool) -> None:
    """Add these tokens to a stock cache, as the model's own forward would. It empties `buffers`, to free them early.

    With `lends`, a layer that is empty may get views of the buffers, which the next prompt overwrites.
    """
    takers = cache.layers if lends and not start else []
    plain = transformers().DynamicLayer
    for index, layer in enumerate(buffers):
        buffers[index] = ()
        if not layer:
            continue
        keys, values = (caches.part(held, 2, start, stop - start) for held in layer)
        if index < len(takers) and type(takers[index]) is plain:
            takers[index].lazy_initialization(keys, values)
            takers[index].keys, takers[index].values = keys, values
        else:
            cache.update(keys, values, index)


@attrs.frozen
class Text:
    """The tokens of one forward."""

    ids: Tensor
    positions: Tensor
    """`[..., batch or 1, tokens]`."""
    mask: Tensor | None
    """`[batch, cached + tokens]`, zero for padding."""
    cached: int
    settings: Mapping[str, Any]

    def arguments(self, model: Any, buffers: Buffers, capacity: int, start: int, stop: int, width: int) -> Any:
        """The arguments of `chunk` for the tokens from `start` to `stop`. The last token pads it to `width`."""
        ids, batch = self.ids, len(self.ids)
        taken = torch.arange(start, start + width, device=ids.device).clamp_(max=stop - 1)
        positions = self.positions.expand(*self.positions.shape[:-2], batch, -1)
        mask = ids.new_ones(batch, capacity, dtype=torch.bool)
        if self.mask is not None:
            mask[:, : self.mask.shape[1]] = self.mask
        inputs = {"input_ids": ids.index_select(1, taken), "position_ids": positions.index_select(-1, taken)}
        inputs |= {"attention_mask": mask, **self.settings}
        last = ids.new_full((1,), stop - start - 1, dtype=torch.long)
        cached = ids.new_full((), self.cached + start, dtype=torch.long)
        return model, inputs, buffers, cached, last, _cache_classes(), cache_keyword(model)


def dynamic_dims(arguments: Sequence[Any]) -> list[tuple[Tensor, int, int]]:
    """Each of `chunk`'s tensors, with the dimension that counts its sequences and the one that counts its tokens."""
    inputs, buffers = arguments[1:3]
    given = (inputs[name] for name in ("input_ids", "position_ids", "attention_mask"))
    cached = ((held, 0, 2) for layer in buffers for held in layer)
    return [*((held, held.dim() - 2, held.dim() - 1) for held in given), *cached]


def chunk(
    model: Any, inputs: dict[str, Any], buffers: Buffers, cached: Tensor, last: Tensor, kinds: Any, keyword: str
) -> Tensor:
    """The logits of the token at `last`, `[batch, 1, vocabulary]`. The chunk is written after `cached` tokens."""
    (batch, width), (rows, capacity) = inputs["input_ids"].shape, inputs["attention_mask"].shape
    _torch.assume_several(width, capacity)
    _torch.assume_equal((rows, *inputs["position_ids"].shape[-2:]), (batch, batch, width))
    for layer in buffers:
        for held in layer:
            _torch.assume_equal((held.shape[0], held.shape[2]), (batch, capacity))
    cache_kind, layer_kind = kinds
    given = {**inputs, keyword: cache_kind(layers=[layer_kind(held, cached, capacity) for held in buffers])}
    if "logits_to_keep" in inputs:
        return model(**{**given, "logits_to_keep": last}).logits
    return model(**given).logits[:, last]


@functools.cache
def _cache_classes() -> tuple[type, type]:
    """Dynamo can make instances of these only if they are arguments."""
    library = transformers()

    class ChunkLayer(library.StaticLayer):  # type: ignore[name-defined,misc]
        def __init__(self, held: tuple[Tensor, ...], cached: Tensor, capacity: int) -> None:
            self.keys: Any = held[0] if held else None
            self.values: Any = held[1] if held else None
            self.cumulative_length, self.max_cache_len, self.is_initialized = cached, capacity, True

        def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
            rows = torch.arange(keys.shape[2], device=keys.device) + self.cumulative_length
            self.cumulative_length = self.cumulative_length + keys.shape[2]
            return self.keys.index_copy_(2, rows, keys), self.values.index_copy_(2, rows, values)

    class ChunkCache(library.StaticCache):  # type: ignore[name-defined,misc]
        __init__ = library.Cache.__init__

    return ChunkCache, ChunkLayer
