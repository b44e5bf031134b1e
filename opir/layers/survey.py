"""Which of a model's linear layers can be replaced with no change but the rounding."""

import collections
import inspect
from collections.abc import Iterable, Mapping

from torch import nn

from opir import _torch
from opir.errors import ArgumentError, UnknownNameError, choices
from opir.ir.dtypes import FLOATS
from opir.layers import lora, weight_reads
from opir.layers.frozen import FrozenLayer

USUAL_SKIP = ("lm_head",)
SKIPPED = "named in skip"
READ = "a module that holds it may read its weight directly"
EXTRA = "it holds more than a weight and a bias"


def layers(model: nn.Module, skip: Iterable[str]) -> tuple[list[list[str]], dict[str, str]]:
    """The names of each layer to convert, and why not for the rest. It keeps no layer alive."""
    patterns = _checked_skip(model, skip)
    names_of = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear) and not isinstance(module, FrozenLayer):
            names_of[module].append(name)
    owners = collections.Counter(id(own) for module in model.modules() for own in module.parameters(recurse=False))
    suspects = weight_reads.suspects(model, trusted=lora.own_modules(model))
    places, skipped = [], dict[str, str]()
    for layer, names in names_of.items():
        wanted = not any(_covers(pattern, name) for pattern in patterns for name in names)
        holders = [holder for name in names for holder in _holders(model, name)]
        why = (lora.against(layer, holders) or _against(layer, holders, owners)) if wanted else SKIPPED
        if why := why or (READ if any(_is_read(model, name, suspects) for name in names) else None):
            skipped |= dict.fromkeys(names, why)
        else:
            places.append(names)
    return places, skipped


def _covers(pattern: str, name: str) -> bool:
    return f".{pattern}." in f".{name}."


def _checked_skip(model: nn.Module, skip: Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (None,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentError(f"quantize_fp8: skip is {skip!r}. Pass a list of names, such as ['lm_head', 'layers.0'].")
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in set(patterns) - set(USUAL_SKIP):
        if not any(_covers(str(pattern), name) for name in names):
            parts = {part for name in names for part in name.split(".") if part and not part.isdigit()}
            raise UnknownNameError(f"quantize_fp8: no module matches {pattern!r} in skip. {choices(pattern, parts)}")
    return patterns  # type: ignore[return-value]


def _against(layer: nn.Linear, holders: list[nn.Module], owners: Mapping[int, int]) -> str | None:
    if type(layer) is not nn.Linear:
        return f"it is a {type(layer).__name__}, which may do more than nn.Linear"
    if _torch.has_hooks(layer) or "forward" in vars(layer):
        return "it has hooks, which would be lost"
    if type(layer.weight) is not nn.Parameter or layer.weight.dtype not in FLOATS:
        return "its weight is not a plain parameter in float16, bfloat16 or float32"
    if layer.weight.is_meta and any(_torch.has_hooks(holder) or "_hf_hook" in vars(holder) for holder in holders):
        return "its weight is offloaded, and a hook may load it"
    if any(owners[id(own)] > 1 for own in layer.parameters()):
        return "its weight is tied to another module's"
    if any(size == 0 or size % 16 for size in layer.weight.shape):
        return f"fp8 products need multiples of 16, and it is {layer.out_features} by {layer.in_features}"
    own = (*layer.named_parameters(), *layer.named_buffers(), *layer.named_children())
    return EXTRA if {name for name, _ in own} - {"weight", "bias"} else None


def _holders(model: nn.Module, name: str) -> list[nn.Module]:
    parts = name.split(".")
    return [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]


def _is_read(model: nn.Module, name: str, suspects: set[nn.Module]) -> bool:
    """A wrapper hands out its base layer's weight as its own, so the base layer is judged in the wrapper's place."""
    outer, _, last = name.rpartition(".")
    parent = model.get_submodule(outer)
    if model.get_submodule(name) in suspects:
        return True
    if lora.is_wrapper(parent):
        return bool(outer) and _is_read(model, outer, suspects)
    code = getattr(inspect.unwrap(type(parent).forward), "__code__", None)
    return code is not None and {last, "weight"} <= set(code.co_names)
