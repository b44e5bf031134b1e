"""A mixture's experts as opir's ops, through the hook that transformers has for them."""

import contextlib
import inspect
import weakref
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from opir.dispatch.state import STATE
from opir.errors import ArgumentError, NoProviderError
from opir.hf.library import folder, transformers
from opir.ir import ops
from opir.ir.dtypes import FLOATS
from opir.layers.experts import PackedExperts, is_experts, stack_names

M = TypeVar("M")

_NAME = "opir"
_ATTRIBUTE = "_opir_previous"
_USUAL = "grouped_mm"
_PARAMETERS = ("hidden_states", "top_k_index", "top_k_weights")


def use_experts(model: M) -> M:
    """Make the experts of a transformers model call opir's ops, and return the model. `restore` undoes it.

    `accelerate` does this itself. Packed experts need no hook. Those that another library has quantised, or that have
    an implementation of yours, stay as they are.
    """
    if not isinstance(model, nn.Module):
        raise ArgumentError(f"use_experts takes a transformers model, not a {type(model).__name__}.")
    by_config: dict[int, list[Any]] = {}
    for module in model.modules():
        if is_experts(module) and not isinstance(module, PackedExperts):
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


@contextlib.contextmanager
def using_experts(model: nn.Module) -> Iterator[None]:
    """`use_experts` for a block. A model that had it before keeps it."""
    had_it = any(_ATTRIBUTE in vars(module) for module in model.modules())
    try:
        use_experts(model)
        yield
    finally:
        if not had_it:
            restore_experts(model)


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


def _forward(module: Any, *args: Any, **kwargs: Any) -> Tensor:
    """A call that the ops do not suit goes to the previous implementation, as it came."""
    given = [*args, *(kwargs[name] for name in _PARAMETERS[len(args) :] if name in kwargs)]
    if len(given) == len(args) + len(kwargs) == len(_PARAMETERS) and _suit_the_ops(module, *given):
        try:
            return _through_the_ops(module, *given)
        except NoProviderError:
            # As in a compiled graph, a strict list bars PyTorch's products only if it names the op.
            if any(op.listing(STATE.priorities).own for op in (ops.experts_up, ops.experts_down)):
                raise
    previous = getattr(module, _ATTRIBUTE, None)
    return (previous.forward if previous else _registry()[_USUAL])(module, *args, **kwargs)


def _through_the_ops(module: Any, x: Tensor, indices: Tensor, shares: Tensor) -> Tensor:
    """The two products are ops, and the activation is the module's own. Lifting joins the three if it knows that."""
    up, down, *biases = _stored(module)
    up_bias, down_bias = biases or (None, None)
    sums = ops.experts_up(x, indices, up, up_bias, module.is_transposed).flatten(0, 1)
    hidden = module._apply_gate(sums) if module.has_gate else module.act_fn(sums)
    hidden = hidden.reshape(*indices.shape, hidden.shape[-1])
    return ops.experts_down(hidden, indices, shares, down, down_bias, module.is_transposed)


def _stored(module: Any) -> list[Any]:
    """Both weights, and then any biases. None for one that a class of the user's keeps otherwise."""
    names = list(stack_names(module))
    names += [f"{name}_bias" for name in names] if module.has_bias else []
    return [getattr(module, name, None) for name in names]


def _suit_the_ops(module: Any, x: Tensor, indices: Tensor, shares: Tensor) -> bool:
    """transformers' own code is the quicker one for gradients, and the only one for autocast and other tensor types."""
    if x.dim() != 2 or x.dtype not in FLOATS or x.is_meta or torch.is_autocast_enabled(x.device.type):
        return False
    if indices.dim() != 2 or indices.shape != shares.shape or getattr(module, "has_post_expert_norm", False):
        return False
    tensors = [x, *_stored(module)]
    if not all(type(tensor) in (Tensor, nn.Parameter) and tensor.dtype == x.dtype for tensor in tensors):
        return False
    return not (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (*tensors, shares)))
