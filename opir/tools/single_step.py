"""One decode step in a fixed setting, for benchmarks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opir import _torch, ir
from opir.errors import ArgumentError
from opir.hf import caches, support
from opir.hf.library import cache_keyword, transformers

_CHUNK = 512


def check_has_step(model: Any) -> None:
    if why := support.against_static_cache(model):
        raise ArgumentError(f"There is no fixed decode step for this model: {why}. Give one such as llama-1b.")


class DecodeStep:
    """Feeds the last column of `tokens` to a model whose `StaticCache` holds the others, with `room` rows to spare.

    Each call takes one more of those rows, at the same position. `rewind` gives them back.
    """

    @torch.no_grad()
    def __init__(self, model: Any, tokens: Tensor, room: int = 512) -> None:
        check_has_step(model)
        batch, self._context = len(tokens), tokens.shape[1] - 1
        _, history = caches.prefill(model, input_ids=tokens[:, :-1], **support.last_logits_only(model))
        self.device, self.room, self._left = tokens.device, room, room
        self._cache = caches.static_cache(model, history, batch, self._context + room)
        caches.fill(self._cache, history)
        self.inputs = {
            "input_ids": tokens[:, -1:].clone(memory_format=torch.contiguous_format),
            "position_ids": torch.full((batch, 1), self._context, device=tokens.device),
            cache_keyword(model): self._cache,
            "use_cache": True,
        }

    def __call__(self, forward: Callable[..., Any]) -> Tensor:
        """The logits from `forward`, which is the model's own or a compiled one. Call it under `torch.no_grad()`."""
        if not self._left:
            raise ArgumentError(f"The cache is full after {self.room} steps. Call rewind(), or ask for more room.")
        self._left -= 1
        torch.compiler.cudagraph_mark_step_begin()
        return forward(**self.inputs).logits

    def rewind(self) -> None:
        caches.set_length(self._cache, self._context)
        self._left = self.room


@torch.no_grad()
def fp32_logits(model: Any, tokens: Tensor) -> Tensor:
    """The logits after `tokens`, as `[batch, 1, vocabulary]`, with the model's weights and all arithmetic in fp32.

    Each weight is widened as it is used, so there is never a second copy of the model. Quantised weights
    are taken for the values that they stand for.
    """
    inputs = {cache_keyword(model): transformers().DynamicCache(), **support.last_logits_only(model)}
    with _Widening(), ir.set_priority(["native"]):
        # In fp32, attention may hold all of its scores at once.
        for chunk in tokens.split(_CHUNK, dim=1):
            logits = model(input_ids=chunk, use_cache=True, **inputs).logits
    return logits[:, -1:].clone()


class _Widening(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype in (torch.bfloat16, torch.float16) else tensor

        args, kwargs = _torch.tree_map_only(Tensor, widen, (args, kwargs or {}))
        return function(*args, **kwargs)
