"""A mixture's experts as opir's ops, through the hook that transformers has for them."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from opir.errors import ArgumentError
from opir.hf.library import folder, transformers
from opir.ir import ops
from opir.ir.dtypes import FLOATS

M = TypeVar("M")

_NAME = "opir"
_ATTRIBUTE = "_opir_previous"
_USUAL = "grouped_mm"
_FLAGS = ("config", "has_gate", "has_bias", "is_transposed")


def use_experts(model: M) -> M:
    """Make the experts of a transformers model call opir's ops, and return the model. `restore` undoes it.

    `accelerate` does this itself. Experts that are quantised, or have an implementation of yours, stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"use_experts takes a transformers model, not a {type(model).__name__}.")
    by_config: dict[int, list[Any]] = {}
    for module in model.modules():
        if all(flag in vars(module) for flag in _FLAGS):
            by_config.setdefault(id(module.config), []).append(module)
    for modules in by_config.values():
        config = modules[0].config
        name = next((other.name for other in _holders(config)), _NAME) if _is_on(config) else _name_in(config)
        # Another registry would not know the name.
        if _is_stock(name) and all(_own_forward(type(module)) for module in modules):
            for module in modules:
                if not (_is_on(config) and _ATTRIBUTE in vars(module)):
                    vars(module)[_ATTRIBUTE] = _Previous(config, name, type(module))
            config._experts_implementation_internal = _NAME
    return model


def restore_experts(model: nn.Module) -> None:
    """A config that another model shares keeps the hook until that one is restored too."""
    found = [vars(module).pop(_ATTRIBUTE) for module in model.modules() if _ATTRIBUTE in vars(module)]
    _IN_USE.difference_update(found)
    for previous in found:
        if _is_on(previous.config) and not any(_holders(previous.config)):
            previous.config._experts_implementation_internal = previous.name


class _Previous:
    """The implementation that a module of experts had. A process that unpickles one gets the hook with it."""

    def __init__(self, config: Any, name: str | None, kind: type) -> None:
        self.config, self.name, self.kind = config, name, kind
        _moe().ExpertsInterface.register(_NAME, _forward)
        self.forward = _registry().get(_USUAL if name == _NAME else name) or _own_forward(kind)
        _IN_USE.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _Previous, (self.config, self.name, self.kind)


_IN_USE: "weakref.WeakSet[_Previous]" = weakref.WeakSet()


def _holders(config: Any) -> Iterator[_Previous]:
    return (previous for previous in list(_IN_USE) if previous.config is config)


def _moe() -> Any:
    transformers()
    from transformers.integrations import moe

    return moe


def _registry() -> Any:
    return _moe().ALL_EXPERTS_FUNCTIONS


def _name_in(config: Any) -> str | None:
    return config._experts_implementation


def _is_on(config: Any) -> bool:
    return _name_in(config) == _NAME


def _is_stock(name: str | None) -> bool:
    code = getattr(_registry().get(name), "__code__", None)
    return name in (None, "eager", _NAME) or (code is not None and code.co_filename.startswith(folder()))


def _own_forward(kind: type) -> Callable[..., Tensor] | None:
    """The class's `forward` beneath transformers' switch. None unless that switch looks in the usual registry."""
    for base in kind.__mro__:
        function = vars(base).get("forward")
        while inspect.isfunction(function):
            held = inspect.getclosurevars(function).nonlocals
            if "experts_interface" in held:
                return held.get("original_forward") if held["experts_interface"] is _registry() else None
            function = getattr(function, "__wrapped__", None)
    return None


def _forward(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """The two products are ops, and the activation is the module's own. Lifting joins the three if it knows that."""
    x, indices, first = hidden_states, top_k_index, "gate_up_proj" if module.has_gate else "up_proj"
    up, down = getattr(module, first), module.down_proj
    biases = (getattr(module, f"{first}_bias"), module.down_proj_bias) if module.has_bias else (None, None)
    if getattr(module, "has_post_expert_norm", False) or not _suit_the_ops(x, top_k_weights, [up, down, *biases]):
        previous = getattr(module, _ATTRIBUTE, None)
        return (previous.forward if previous else _registry()[_USUAL])(module, x, indices, top_k_weights)
    sums = ops.experts_up(x, indices, up, biases[0], module.is_transposed).flatten(0, 1)
    hidden = module._apply_gate(sums) if module.has_gate else module.act_fn(sums)
    hidden = hidden.reshape(*indices.shape, hidden.shape[-1])
    return ops.experts_down(hidden, indices, top_k_weights, down, biases[1], module.is_transposed)


def _suit_the_ops(x: Tensor, shares: Tensor, stored: list[Tensor | None]) -> bool:
    """transformers' own code is the quicker one for gradients, and the only one for autocast and other tensor types."""
    if x.dim() != 2 or x.dtype not in FLOATS or x.is_meta or torch.is_autocast_enabled(x.device.type):
        return False
    tensors = [x, *(tensor for tensor in stored if tensor is not None)]
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, shares)):
        return False
    return all(type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == x.dtype for tensor in tensors)
