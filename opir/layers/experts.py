"""Packed weights in the experts modules of transformers. These are told by their structure, with no import.

    up = PackedStack.from_tensors("int4", weight, scale, zero, group_size=128)  # (E, 2 * inner, hidden)
    down = PackedStack.from_tensors(...)  # (E, hidden, inner)
    pack_experts(layer.mlp.experts, up, down)

The stacks become children of the module, under the names of the parameters that they replace: `gate_up_proj`, or
`up_proj` where there is no gate, and `down_proj`. So a state dict has `experts.down_proj.weight` and
`experts.down_proj.scale`. A stack is (E, N, K) even where the module `is_transposed`. Its rows are in the order of the
module's own outputs, so gate and up alternate unless the module `is_concatenated`. The biases stay the module's own
parameters, such as `down_proj_bias`.
"""

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from opir.errors import ArgumentError
from opir.layers.frozen import product_dtype
from opir.layers.packed import PackedStack

_FLAGS = ("config", "has_gate", "has_bias", "is_transposed")


def is_experts(module: nn.Module) -> bool:
    """Is this a module that transformers lets choose among implementations of experts? It may be packed already."""
    return all(flag in vars(module) for flag in _FLAGS)


def stack_names(module: Any) -> tuple[str, str]:
    """The attributes that hold the first and the second weight."""
    return "gate_up_proj" if module.has_gate else "up_proj", "down_proj"


def matrices(module: Any, name: str) -> Tensor:
    """A view of an unquantised weight as (E, N, K)."""
    weight = getattr(module, name)
    return weight.mT if module.is_transposed else weight


def against(module: Any) -> str | None:
    """Why this module cannot run on packed stacks, if it cannot."""
    if isinstance(module, PackedExperts):
        return None
    if not is_experts(module) or "forward" in vars(module) or not _is_switch(type(module).forward):
        return "it has a forward of its own, which reads its weights directly"
    if getattr(module, "has_post_expert_norm", False):
        return "it normalises each expert's output before their sum"
    if not all(
        isinstance(own := getattr(module, name, None), Tensor) and own.dim() == 3 for name in stack_names(module)
    ):
        return f"it does not keep its weights in {' and '.join(stack_names(module))}"
    return None


def _is_switch(forward: Any) -> bool:
    """Does it only hand the call to the implementation that the config names?"""
    return inspect.isfunction(forward) and "experts_interface" in forward.__code__.co_freevars


def pack_experts(module: Any, up: PackedStack, down: PackedStack) -> None:
    """Put packed stacks in the place of the two weights of a transformers experts module, which may be on meta.

    From then on the module calls the stacks' ops, whichever implementation of experts its config names.
    """
    if why := against(module):
        raise ArgumentError(f"pack_experts: {type(module).__name__} cannot hold packed weights, as {why}.")
    stacks = dict(zip(stack_names(module), (up, down), strict=True))
    for name, stack in stacks.items():
        old = getattr(module, name, stack)  # an interrupted call may have removed it
        needed = matrices(module, name).shape if isinstance(old, Tensor) else _shape(old)
        if not isinstance(stack, PackedStack) or _shape(stack) != needed:
            raise ArgumentError(
                f"pack_experts: {name} needs a PackedStack of {needed[0]} matrices with {needed[2]} inputs and "
                f"{needed[1]} outputs, not {stack!r}."
            )
    if not isinstance(module, PackedExperts):
        module.__class__ = _packed_class(module.__class__)
    for name, stack in stacks.items():
        if isinstance(getattr(module, name, None), Tensor):
            delattr(module, name)
        setattr(module, name, stack.train(module.training))


def _shape(stack: PackedStack) -> tuple[int, ...]:
    return stack.weight.shape[0], stack.out_features, stack.in_features


class PackedExperts(nn.Module):
    """The `forward` of experts with packed stacks. `pack_experts` puts this class ahead of the module's own."""

    def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        up, down = stack_names(self)
        up_bias, down_bias = (getattr(self, f"{name}_bias") if self.has_bias else None for name in (up, down))
        x = hidden_states.to(product_dtype(hidden_states))
        sums = getattr(self, up).up(x, top_k_index, up_bias).flatten(0, 1)
        hidden = self._apply_gate(sums) if self.has_gate else self.act_fn(sums)
        hidden = hidden.to(x.dtype).reshape(*top_k_index.shape, hidden.shape[-1])
        return getattr(self, down).down(hidden, top_k_index, top_k_weights, down_bias).to(hidden_states.dtype)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[1],), self.__getstate__()


@functools.cache
def _packed_class(kind: type) -> Any:
    return type(f"Packed{kind.__name__}", (PackedExperts, kind), {"__module__": __name__})


def _blank(kind: type) -> Any:
    return object.__new__(_packed_class(kind))
