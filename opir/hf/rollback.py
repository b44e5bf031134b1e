"""Putting the caller's cache back as it was given, after a forward that has filled only some of its layers."""

from typing import Any

import torch
from torch import Tensor

from opir.hf import caches


class Rollback:
    """What a cache holds now. Only the tensors that a forward overwrites are copied."""

    def __init__(self, cache: Any) -> None:
        self._cache, self._length = cache, caches.length(cache)
        self._layers = [(layer, _copied(vars(layer))) for layer in cache.layers]
        self._copies: list[tuple[Tensor, Tensor]] = []
        self._appended_to: list[Tensor] = []
        for place, held in caches.contents(cache).items():
            if not isinstance(held, Tensor) or not (held.dim() or place.is_counter):
                continue
            has_tokens = place.path[0] in caches.KEYS_AND_VALUES
            if not has_tokens or (caches.is_static(cache) and cache.layers[place.layer].is_sliding):
                self._copies.append((held, held.clone()))
            elif caches.is_static(cache):
                self._appended_to.append(held)

    # The cache may have been made in inference mode.
    @torch.inference_mode()
    def restore(self) -> None:
        self._cache.layers[:] = [layer for layer, _ in self._layers]
        for layer, attributes in self._layers:
            layer.__dict__ = _copied(attributes)
        for held, copy in self._copies:
            held.copy_(copy)
        for held in self._appended_to:
            held[:, :, self._length :].zero_()


def _copied(value: Any) -> Any:
    """New dictionaries and lists, with the same tensors in them."""
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if type(value) is list else value
