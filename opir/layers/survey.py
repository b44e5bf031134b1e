"""Which of a model's linear layers and experts can be replaced with no change but the rounding."""

import collections
import inspect
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from opir import _torch
from opir.errors import ArgumentError, UnknownNameError, choices
from opir.ir.dtypes import FLOATS
from opir.layers import experts, lora, weight_reads
from opir.layers.frozen import FrozenLayer
from opir.layers.packed import PackedStack
from opir.layers.rounding import Rounding

USUAL_SKIP = ("lm_head",)
SKIPPED = "named in skip"
READ = "a module that holds it may read its weight directly"
EXTRA = "it holds more than a weight and a bias"
ROUTER = "it routes tokens to experts"
QUANTISED = "it is quantised already"


def layers(
    model: nn.Module, skip: Iterable[str], caller: str, linears: Rounding | None, stacks: Rounding | None
) -> tuple[list[list[str]], dict[str, str]]:
    """The names of each layer to convert, and why not for the rest. It keeps no layer alive.

    `linears` is None for fp8. Without `stacks`, mixtures get no attention: experts stay, and a router is a layer.
    """
    patterns = _checked_skip(model, skip, caller)
    names_of = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, FrozenLayer):
            if stacks and not isinstance(module, PackedStack):
                names_of[module].append(name)
        elif isinstance(module, nn.Linear) or (stacks and _holds_experts(module)):
            names_of[module].append(name)
    owners = collections.Counter(id(own) for module in model.modules() for own in module.parameters(recurse=False))
    suspects = weight_reads.suspects(model, lora.own_modules(model), not linears or linears.format.bits == 8)
    routers = _routers(model) if stacks else set()

    def against(layer: nn.Module, names: list[str]) -> str | None:
        holders = [holder for name in names for holder in _holders(model, name)]
        if any(_covers(pattern, name) for pattern in patterns for name in names):
            return SKIPPED
        if isinstance(layer, FrozenLayer | experts.PackedExperts):
            return QUANTISED
        if why := lora.against(layer, holders):
            return why
        if stacks and not isinstance(layer, nn.Linear):
            return _against_experts(layer, holders, owners, stacks)
        why = ROUTER if layer in routers else _against_linear(layer, holders, owners, linears)
        return why or (READ if any(is_read(model, name, suspects) for name in names) else None)

    places, skipped = [], dict[str, str]()
    for layer, names in names_of.items():
        if why := against(layer, names):
            skipped |= dict.fromkeys(names, why)
        else:
            places.append(names)
    return places, skipped


def _holds_experts(module: nn.Module) -> bool:
    """Those that cannot be converted count too, so that they are reported."""
    stacked = (own.dim() == 3 for own in module.parameters(recurse=False))
    return experts.is_experts(module) or ("Expert" in type(module).__name__ and any(stacked))


def _routers(model: nn.Module) -> set[nn.Module]:
    """What stands beside a mixture's experts to choose or weigh them."""
    found = set[nn.Module]()
    for block in model.modules():
        children = dict(block.named_children())
        if "experts" in children or any(map(_holds_experts, children.values())):
            found.update(*(child.modules() for name, child in children.items() if name.endswith(("gate", "router"))))
    return found


def _covers(pattern: str, name: str) -> bool:
    return f".{pattern}." in f".{name}."


def _checked_skip(model: nn.Module, skip: Iterable[str], caller: str) -> tuple[str, ...]:
    patterns = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (None,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentError(f"{caller}: skip is {skip!r}. Pass a list of names, such as ['lm_head', 'layers.0'].")
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in set(patterns) - set(USUAL_SKIP):
        if not any(_covers(str(pattern), name) for name in names):
            parts = {part for name in names for part in name.split(".") if part and not part.isdigit()}
            raise UnknownNameError(f"{caller}: no module matches {pattern!r} in skip. {choices(pattern, parts)}")
    return patterns  # type: ignore[return-value]


def _against_weights(
    layer: nn.Module, weights: list[Any], holders: list[nn.Module], owners: Mapping[int, int]
) -> str | None:
    if any(type(weight) is not nn.Parameter or weight.dtype not in FLOATS for weight in weights):
        return "its weight is not a plain parameter in float16, bfloat16 or float32"
    if weights[0].is_meta and any(_torch.has_hooks(holder) or "_hf_hook" in vars(holder) for holder in holders):
        return "its weight is offloaded, and a hook may load it"
    if any(owners[id(own)] > 1 for own in layer.parameters()):
        return "its weight is tied to another module's"
    return None


def _against_linear(
    layer: nn.Module, holders: list[nn.Module], owners: Mapping[int, int], rounding: Rounding | None
) -> str | None:
    if type(layer) is not nn.Linear:
        return f"it is a {type(layer).__name__}, which may do more than nn.Linear"
    if _torch.has_hooks(layer) or "forward" in vars(layer):
        return "it has hooks, which would be lost"
    if why := _against_weights(layer, [layer.weight], holders, owners) or (
        rounding and rounding.against(*layer.weight.shape)
    ):
        return why
    if not rounding and any(size == 0 or size % 16 for size in layer.weight.shape):
        return f"fp8 products need multiples of 16, and it is {layer.out_features} by {layer.in_features}"
    own = (*layer.named_parameters(), *layer.named_buffers(), *layer.named_children())
    return EXTRA if {name for name, _ in own} - {"weight", "bias"} else None


def _against_experts(
    module: nn.Module, holders: list[nn.Module], owners: Mapping[int, int], rounding: Rounding
) -> str | None:
    if why := experts.against(module):
        return why
    names = experts.stack_names(module)
    misfits = (rounding.against(*experts.matrices(module, name).shape[1:]) for name in names)
    why = _against_weights(module, [getattr(module, name) for name in names], [*holders, module], owners)
    return why or next(filter(None, misfits), None)


def _holders(model: nn.Module, name: str) -> list[nn.Module]:
    parts = name.split(".")
    return [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]


def is_read(model: nn.Module, name: str, suspects: set[nn.Module]) -> bool:
    """A wrapper hands out its base layer's weight as its own, so the base layer is judged in the wrapper's place."""
    outer, _, last = name.rpartition(".")
    parent = model.get_submodule(outer)
    if model.get_submodule(name) in suspects:
        return True
    if lora.is_wrapper(parent):
        return bool(outer) and is_read(model, outer, suspects)
    code = getattr(inspect.unwrap(type(parent).forward), "__code__", None)
    return code is not None and {last, "weight"} <= set(code.co_names)
