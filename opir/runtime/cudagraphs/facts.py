"""What a graph has baked in of a Python object: its tensors' addresses and its plain values."""

import enum
import functools
import inspect
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from opir.ir import Op

PLAIN = (bool, int, float, str, types.NoneType, enum.Enum, torch.dtype, torch.device)
_LEAVES = (Tensor, *PLAIN)
_HOLDERS = (Tensor, torch.nn.Module, dict, list, tuple, types.SimpleNamespace)
_EVERY_MODULES = frozenset(vars(torch.nn.Module())) - {"training"}


def facts(root: Any, *, values: bool = True) -> tuple[Any, ...]:
    """Equal for two objects only if a graph captured over one suits the other. Without `values`, of tensors alone."""
    found: list[Any] = []
    for leaf in leaves(root):
        if isinstance(leaf, Tensor) and (leaf.is_cuda or not values):
            found.append((leaf.data_ptr(), leaf.shape, leaf.stride(), leaf.dtype))
        elif values:
            found.append(leaf if isinstance(leaf, PLAIN) else repr(leaf.tolist()))
    return tuple(found)


def needs_gradient(root: Any) -> bool:
    return any(isinstance(leaf, Tensor) and leaf.requires_grad for leaf in leaves(root))


def leaves(root: Any) -> Iterator[Any]:
    """The tensors, arrays and plain values that an object holds, at any depth."""
    seen, pending = set(), [root]
    while pending:
        item = pending.pop()
        if isinstance(item, _LEAVES):
            yield item
        elif id(item) not in seen:
            seen.add(id(item))
            if isinstance(item, torch.nn.Module) or not hasattr(type(item), "__array_interface__"):
                pending += _contents(item)
            else:
                yield item


def _contents(item: Any) -> Iterable[Any]:
    if isinstance(item, torch.nn.Module):
        fields = vars(item)
        added = [v for k, v in fields.items() if k not in _EVERY_MODULES and (k[0] != "_" or isinstance(v, _HOLDERS))]
        tables = fields["_parameters"].values(), fields["_buffers"].values(), fields["_modules"].values()
        return *tables[0], *tables[1], *tables[2], *added, type(item).forward
    if isinstance(item, Mapping):
        return (*item.keys(), *item.values())
    if isinstance(item, list | tuple | set | frozenset):
        return item
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if inspect.isfunction(item):
        return *_globals_of(item), *(item.__closure__ or ()), item.__defaults__
    if isinstance(item, types.CellType):
        return [] if item == types.CellType() else [item.cell_contents]
    if isinstance(item, type | types.ModuleType | Op):
        return ()
    names = (
        [field.name for field in attrs.fields(type(item))] if attrs.has(type(item)) else getattr(item, "__slots__", ())
    )
    return *getattr(item, "__dict__", {}).values(), *(getattr(item, name, None) for name in names)


def _globals_of(function: types.FunctionType) -> list[Any]:
    """The containers that it names, and the functions and objects of its own module. Others would lead everywhere."""
    scope = function.__globals__
    home = scope.get("__name__")
    named = (scope[name] for name in _names_in(function.__code__) if name in scope)
    return [found for found in named if isinstance(found, _HOLDERS) or getattr(found, "__module__", None) == home]


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[str, ...]:
    inner = (name for constant in code.co_consts if inspect.iscode(constant) for name in _names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))
