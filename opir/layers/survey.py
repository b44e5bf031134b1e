"""Which of a model's linear layers can be replaced with no change but the rounding."""

import collections
import dis
import functools
import inspect
import re
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from opir import _torch
from opir.errors import ArgumentError, UnknownNameError, choices

USUAL_SKIP = ("lm_head",)
SKIPPED = "named in skip"
READ = "a module that holds it may read its weight directly"
_DTYPES = (torch.float16, torch.bfloat16, torch.float32)


def layers(model: nn.Module, skip: Iterable[str]) -> tuple[list[list[str]], dict[str, str]]:
    """The names of each layer to convert, and why not for the rest. It keeps no layer alive."""
    patterns = _checked_skip(model, skip)
    names_of = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear):
            names_of[module].append(name)
    owners = collections.Counter(id(own) for module in model.modules() for own in module.parameters(recurse=False))
    places, skipped = [], dict[str, str]()
    for layer, names in names_of.items():
        wanted = not any(_covers(pattern, name) for pattern in patterns for name in names)
        if why := _against(model, layer, names, owners) if wanted else SKIPPED:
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


def _against(model: nn.Module, layer: nn.Linear, names: list[str], owners: Mapping[int, int]) -> str | None:
    if type(layer) is not nn.Linear:
        return f"it is a {type(layer).__name__}, which may do more than nn.Linear"
    if _torch.has_hooks(layer) or "forward" in vars(layer):
        return "it has hooks, which would be lost"
    if type(layer.weight) is not nn.Parameter or layer.weight.dtype not in _DTYPES:
        return "its weight is not a plain parameter in float16, bfloat16 or float32"
    if any(owners[id(own)] > 1 for own in layer.parameters()):
        return "its weight is tied to another module's"
    if any(size == 0 or size % 16 for size in layer.weight.shape):
        return f"fp8 products need multiples of 16, and it is {layer.out_features} by {layer.in_features}"
    return READ if any(_weight_is_read(model, name) for name in names) else None


def _weight_is_read(model: nn.Module, name: str) -> bool:
    """Code that goes round the layer's `forward` would take the fp8 values without their scale."""
    parts = name.split(".")
    for depth in range(len(parts)):
        holder: Any = type(model.get_submodule(".".join(parts[:depth])))
        code = getattr(inspect.unwrap(holder.forward), "__code__", None)
        # The parent may reach the weight through a variable. Elsewhere only the path as a whole counts.
        if code and depth == len(parts) - 1 and {parts[-1], "weight"} <= set(code.co_names):
            return True
        path = [part for part in parts[depth:] if not part.isdigit()]
        if path and f".self.{'.'.join(path)}.weight." in _attributes_read(holder):
            return True
    return False


@functools.lru_cache(maxsize=64)
def _attributes_read(holder: type) -> str:
    """The attributes that `forward` and the methods that it calls look up, in order and between dots."""
    methods, names = ["forward"], []
    for method in methods:  # it grows as they are found
        for function in (vars(owner)[method] for owner in holder.__mro__ if method in vars(owner)):
            function = inspect.unwrap(getattr(function, "fget", function))
            found = list(_lookups(function.__code__)) if inspect.isfunction(function) else []
            methods += [name for name in dict.fromkeys(found) if name not in methods and not hasattr(nn.Module, name)]
            names += [*found, ""]
    # These are the same in fp8.
    return re.sub(r"\.weight\.(?=(device|shape|size)\.)", ".", f".{'.'.join(names)}.")


def _lookups(code: types.CodeType) -> Iterator[str]:
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR") or step.argval == "self":
            yield step.argval
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield from _lookups(inner)
