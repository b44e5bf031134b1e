"""One decode step in a fixed setting, for benchmarks."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from opir import _torch, ir
from opir.errors import ArgumentError
from opir.hf import caches, support
from opir.hf.library import cache_keyword, signature, transformers
from opir.ir.dtypes import HALVES

_CHUNK = 512


def check_has_step(model: Any) -> None:
    if why := support.against_static_cache(model) or _against_rewinding(model):
        raise ArgumentError(f"There is no fixed decode step for this model: {why}. Give one such as llama-1b.")


def _against_rewinding(model: Any) -> str | None:
    """A step here runs with no trial, and is taken back by setting a length."""
    name, module = type(model).__name__, transformers().cache_utils
    if "position_ids" not in signature(model.forward).parameters:
        return f"{name}.forward takes no position_ids"
    for layer in caches.dynamic(model).layers:
        if type(layer) not in (module.DynamicLayer, module.DynamicSlidingWindowLayer):
            return f"the cache of {name} has a {type(layer).__name__}"
    # Some of these would trace, and then take the cache's length for the sequence's.
    if not getattr(model, "_can_compile_fullgraph", False):
        return f"transformers does not mark {name} as fit for a static cache and one graph"
    return None


def _prompt_inputs(model: Any) -> dict[str, Any]:
    """A new cache that keeps every token, and no logits but the last."""
    last = {"logits_to_keep": 1} if "logits_to_keep" in signature(model.forward).parameters else {}
    return {cache_keyword(model): transformers().DynamicCache(), "use_cache": True, **last}


class DecodeStep:
    """Feeds the last column of `tokens` to a model whose `StaticCache` holds the others, with `room` rows to spare.

    Each call takes one more of those rows, at the same position. `rewind` gives them back.
    """

    @torch.no_grad()
    def __init__(self, model: Any, tokens: Tensor, room: int = 512) -> None:
        check_has_step(model)
        batch, self._context = len(tokens), tokens.shape[1] - 1
        model(input_ids=tokens[:, :-1], **(prompt := _prompt_inputs(model)))
        self.device, self.room, self._left = tokens.device, room, room
        self._cache = transformers().StaticCache(config=model.config, max_cache_len=self._context + room)
        self._cache.layers = []
        for held in prompt[cache_keyword(model)].layers:
            self._cache.layers.append(layer := transformers().StaticLayer(max_cache_len=self._context + room))
            layer.update(held.keys, held.values)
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
        first, *others = (layer.cumulative_length for layer in self._cache.layers)
        _torch.copy_all(others, [first.fill_(self._context)] * len(others))
        self._left = self.room


@torch.no_grad()
def fp32_logits(model: Any, tokens: Tensor) -> Tensor:
    """The logits after `tokens`, as `[batch, 1, vocabulary]`, with the model's weights and all arithmetic in fp32.

    Each weight is widened as it is used, so there is never a second copy of the model. Quantised weights
    are taken for the values that they stand for.
    """
    inputs = _prompt_inputs(model)
    with _Widening(), ir.set_priority(["native"]):
        # In fp32, attention may hold all of its scores at once.
        for chunk in tokens.split(_CHUNK, dim=1):
            logits = model(input_ids=chunk, **inputs).logits
    return logits[:, -1:].clone()


class _Widening(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def widen(tensor: Tensor) -> Tensor:
            return tensor.float() if tensor.dtype in HALVES else tensor

        args, kwargs = _torch.tree_map_only(Tensor, widen, (args, kwargs or {}))
        return function(*args, **kwargs)
