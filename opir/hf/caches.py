"""Moving keys and values between transformers' caches.

Sliding-window layers are kept at full length here, and the model's mask makes the window. transformers' own sliding
layers count in Python and roll their rows, which one fixed graph cannot follow.
"""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.hf.library import cache_keyword, transformers

History = Sequence[tuple[Tensor, Tensor]]
"""Each layer's keys and values, as `[batch, heads, tokens, head size]`."""

_PLAIN_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer")


def odd_layer(cache: Any) -> str | None:
    """The name of a layer's class that holds more, or less, than a key and a value for each token."""
    plain = [getattr(transformers().cache_utils, name) for name in _PLAIN_LAYERS]
    return next((type(layer).__name__ for layer in cache.layers if type(layer) not in plain), None)


def prefill(model: Any, **inputs: Any) -> tuple[Tensor, History]:
    """Run a prompt eagerly: the last token's logits in fp32, and the keys and values of all of them.

    A cache of the prompt's own size keeps attention on the flash kernels, and shows the shape of each layer.
    """
    cache = transformers().DynamicCache()
    logits = model(**inputs, **{cache_keyword(model): cache}, use_cache=True, return_dict=True).logits
    return logits[:, -1].to(torch.float32, copy=True), [(layer.keys, layer.values) for layer in cache.layers]


def static_cache(model: Any, like: History, rows: int, length: int) -> Any:
    """An empty `StaticCache` with the heads, dtypes and device of `like`."""
    cache = transformers().StaticCache(config=model.config, max_cache_len=length)
    cache.layers = [transformers().StaticLayer(max_cache_len=length) for _ in like]
    for layer, pair in zip(cache.layers, like, strict=True):
        layer.lazy_initialization(*(held.new_empty(rows, held.shape[1], 0, held.shape[3]) for held in pair))
    return cache


def fill(cache: Any, history: History) -> None:
    """Make a static cache hold `history` in its first rows, and nothing else."""
    for layer, pair in zip(cache.layers, history, strict=True):
        for target, source in zip((layer.keys, layer.values), pair, strict=True):
            # A mask does not hide a NaN that an earlier sequence left.
            target.zero_()[: len(source), :, : source.shape[2]] = source
    set_length(cache, history[0][0].shape[2])


def hand_over(cache: Any, history: History) -> None:
    """Make the empty cache that `generate` made hold `history`."""
    for index, pair in enumerate(history):
        cache.update(*pair, index)
        # A replaced `update` may alter what it is given, and these tokens came before it.
        for target, source in zip((cache.layers[index].keys, cache.layers[index].values), pair, strict=True):
            if kept := min(target.shape[2], source.shape[2]):
                target[:, :, :kept] = source[:, :, -kept:]


def classes() -> list[type]:
    """Those that the stock loop or a decoder keeps keys and values in, with their bases."""
    kinds = (getattr(transformers().cache_utils, name) for name in (*_PLAIN_LAYERS, "DynamicCache", "StaticCache"))
    return list(dict.fromkeys(base for kind in kinds for base in kind.__mro__[:-1]))


def clear(cache: Any, length: int) -> None:
    """Make a static cache hold `length` tokens of zeros."""
    for layer in cache.layers:
        layer.keys.zero_(), layer.values.zero_()
    set_length(cache, length)


def windows(model: Any) -> list[int | None]:
    """How many tokens each layer of the model's usual cache shows to a step, the new one included. None for all."""
    return [getattr(layer, "sliding_window", None) for layer in transformers().DynamicCache(config=model.config).layers]


def spoil_hidden_rows(cache: Any, length: int, windows: Sequence[int | None]) -> None:
    """Put large values in the rows that the step after `length` tokens must not see."""
    for layer, window in itertools.zip_longest(cache.layers, windows[: len(cache.layers)]):
        # Not a constant, which a norm could take away again.
        large = 1000 * torch.arange(layer.values.shape[3], device=layer.values.device).cos()
        layer.values[:, :, length + 1 :] = large
        layer.values[:, :, : max(length + 1 - window, 0) if window else 0] = large


def set_length(cache: Any, length: int) -> None:
    first, *others = (layer.cumulative_length for layer in cache.layers)
    _torch.copy_all(others, [first.fill_(length)] * len(others))


def history_of(cache: Any, batch: int, length: int) -> History:
    """Views of what a static cache holds."""
    return [(layer.keys[:batch, :, :length], layer.values[:batch, :, :length]) for layer in cache.layers]
