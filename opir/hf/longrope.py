"""LongRoPE without a branch on the positions.

Older releases of transformers choose between the short and the long frequencies with an `if`, which no fixed graph can
follow. While a step is traced, such a rotary module chooses with `torch.where`, as later releases do.
"""

import contextlib
import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.hf.library import text_config, transformers


@contextlib.contextmanager
def without_branch(model: Any) -> Iterator[None]:
    """A step that was traced within a block needs one for its guards to hold, but not to run."""
    modules = [module for module in model.modules() if _branches(module)] if _has_longrope(model) else []
    try:
        for module in modules:
            _keep_long_frequencies(module)
            undecorated = inspect.unwrap(type(module).forward)
            vars(module).update(_opir_undecorated=undecorated, forward=types.MethodType(_forward, module))
        yield
    finally:
        for module in modules:
            vars(module).pop("forward", None)
            vars(module).pop("_opir_undecorated", None)


def changes(model: Any) -> list[range]:
    """The positions whose frequencies differ from those before. All tokens of a step get those of its last."""
    config = text_config(model)
    parameters, found = getattr(config, "rope_parameters", None) or {}, []
    # There may be a set for each type of layer.
    for each in (parameters, *(held for held in parameters.values() if isinstance(held, dict))):
        if (kind := each.get("rope_type") or "") == "longrope":
            found.append(range(first := each["original_max_position_embeddings"], first + 1))
        elif "dynamic" in kind:
            found.append(range(config.max_position_embeddings, sys.maxsize))
    return found


def _has_longrope(model: Any) -> bool:
    parameters = getattr(text_config(model), "rope_parameters", None) or {}
    return bool(parameters.get("rope_type") == "longrope")


def _branches(module: Any) -> bool:
    """Is its `forward` a function under `torch.no_grad` and a `dynamic_rope_update` that branches, and nothing else?"""
    if vars(module).get("rope_type") != "longrope" or "forward" in vars(module):
        return False
    wrapper: Any = getattr(forward := type(module).forward, "__wrapped__", None)
    if getattr(wrapper, "__globals__", None) is not vars(transformers().modeling_rope_utils):
        return False
    if forward.__code__ is not torch.no_grad()(wrapper).__code__ or hasattr(wrapper.__wrapped__, "__wrapped__"):
        return False
    update = inspect.getclosurevars(wrapper).nonlocals.get("longrope_frequency_update")
    return update is not None and "register_buffer" in update.__code__.co_names


def _original_length(module: Any) -> Any:
    return module.config.rope_parameters["original_max_position_embeddings"]


def _keep_long_frequencies(module: Any) -> None:
    """They stay on the module, at one address, since the compiled step reads them there."""
    compute = transformers().modeling_rope_utils.ROPE_INIT_FUNCTIONS["longrope"]
    fresh, _ = compute(module.config, module.original_inv_freq.device, seq_len=_original_length(module) + 1)
    kept = vars(module).get("_opir_long_inv_freq")
    if kept is None or kept.is_inference() or (kept.shape, kept.device) != (fresh.shape, fresh.device):
        _torch.keeps_address(kept := torch.empty_like(fresh))
        module._opir_long_inv_freq = kept
    kept.copy_(fresh)


def _forward(module: Any, x: Tensor, position_ids: Tensor) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        return type(module).forward(module, x, position_ids)
    is_long = position_ids.max() + 1 > _original_length(module)
    chosen = torch.where(is_long, module._opir_long_inv_freq, module.original_inv_freq)
    return module._opir_undecorated(_WithFrequencies(module, chosen), x, position_ids)


class _WithFrequencies:
    """A rotary module with other frequencies. The step writes nothing to the model, so it may run ahead."""

    def __init__(self, module: Any, inv_freq: Tensor) -> None:
        self.module, self.inv_freq = module, inv_freq

    def __getattr__(self, name: str) -> Any:
        return getattr(self.module, name)
