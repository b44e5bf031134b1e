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

PLAIN = (bool, int, float, str, types.NoneType, enum.Enum, torch.dtype, torch.device)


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
        if isinstance(item, (Tensor, *PLAIN)) or hasattr(type(item), "__array_interface__"):
            yield item
        elif id(item) not in seen:
            seen.add(id(item))
            pending += _contents(item)


def _contents(item: Any) -> Iterable[Any]:
    if isinstance(item, Mapping):
        return (*item.keys(), *item.values())
    if isinstance(item, list | tuple | set | frozenset):
        return item
    if isinstance(item, torch.nn.Module):
        tables = (vars(item)[name].values() for name in ("_parameters", "_buffers", "_modules"))
        return (
            *(held for table in tables for held in table),
            *(v for k, v in vars(item).items() if k[0] != "_" or isinstance(v, Tensor)),
        )
    if isinstance(item, types.MethodType):
        return item.__self__, item.__func__
    if isinstance(item, functools.partial):
        return item.func, item.args, item.keywords
    if inspect.isfunction(item):
        named = (item.__globals__.get(name) for name in item.__code__.co_names)
        held = [found for found in named if isinstance(found, Tensor | torch.nn.Module | dict | list)]
        return *held, *(item.__closure__ or ()), item.__defaults__
    if isinstance(item, types.CellType):
        return [] if item == types.CellType() else [item.cell_contents]
    if isinstance(item, type | types.ModuleType):
        return ()
    names = (
        [field.name for field in attrs.fields(type(item))] if attrs.has(type(item)) else getattr(item, "__slots__", ())
    )
    return *getattr(item, "__dict__", {}).values(), *(getattr(item, name, None) for name in names)
