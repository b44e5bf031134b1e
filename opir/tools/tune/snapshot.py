"""Undoing what a call does to a model and its arguments, so that each timed call is the same call."""

import collections
import functools
import logging
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from opir import _torch
from opir.ir import Impl, Op
from opir.runtime.backend import Backend
from opir.tools.check.cases import memory_of

_NOT_STATE = (type, types.ModuleType, logging.Logger, Op, Impl, Backend, nn.Parameter)
_MUTABLE = (dict, list, set, collections.deque)
_UNSET = object()


class Snapshot:
    """The containers, attributes and tensors that can be reached from `call`, except for parameters.

    They are restored where they lie: with copies in their place, Dynamo would recompile and CUDA graphs re-record.
    """

    def __init__(self, call: Callable[[], Any]) -> None:
        found = list(_reachable(call))
        self._containers = [(held, _entries(held)) for held in found if isinstance(held, _MUTABLE)]
        self._slots = [(held, slot, _read(held, slot)) for held in found for slot in _slots(held)]
        # Whole storages, since views may overlap or be expanded.
        tensors = {_torch.storage_id(held): held for held in found if _has_memory(held)}.values()
        self._memory = [(memory_of(tensor), memory_of(tensor).clone(), tensor, _version(tensor)) for tensor in tensors]

    def keep_only_changed(self) -> None:
        """Forget what one call has left as it was. The next calls change the same things."""
        self._containers = [(held, saved) for held, saved in self._containers if _differs(held, saved)]
        self._slots = [(held, slot, saved) for held, slot, saved in self._slots if _read(held, slot) is not saved]
        self._memory = [
            (live, saved, tensor, version)
            for live, saved, tensor, version in self._memory
            if _version(tensor) != version or not torch.equal(live, saved)
        ]

    def restore(self) -> None:
        for held, saved in self._containers:
            if not _differs(held, saved):
                continue
            held.clear()
            if isinstance(held, dict):
                for key, value in zip(saved[::2], saved[1::2], strict=True):
                    held[key] = value
            else:
                (held.update if isinstance(held, set) else held.extend)(saved)
        for held, slot, value in self._slots:
            if _read(held, slot) is not value:
                slot.__delete__(held) if value is _UNSET else slot.__set__(held, value)
        for live, copy, *_ in self._memory:
            live.copy_(copy)


def _reachable(root: Any) -> Iterator[Any]:
    seen, pending = {}, [root]
    while pending:
        held = pending.pop()
        if id(held) not in seen and not isinstance(held, _NOT_STATE):
            seen[id(held)] = held  # held on to, so that no other object gets its id
            yield held
            pending += _parts(held)


def _parts(held: Any) -> list[Any]:
    if isinstance(held, types.FunctionType):
        # PyTorch's wrappers hold the compiler's state, which must move on.
        if str(held.__globals__.get("__name__")).startswith("torch."):
            return [getattr(held, "__wrapped__", None)]
        cells = [cell.cell_contents for cell in held.__closure__ or () if _torch.is_filled(cell)]
        named = [held.__globals__.get(name) for name in held.__code__.co_names]
        return [*cells, *(value for value in named if not callable(value) or isinstance(value, nn.Module))]
    if isinstance(held, types.MethodType):
        return [held.__self__]
    if isinstance(held, functools.partial):
        return [held.func, held.args, held.keywords]
    entries = _entries(held) if isinstance(held, (*_MUTABLE, tuple)) else []
    return [*entries, *(_read(held, slot) for slot in _slots(held)), getattr(held, "__dict__", None)]


def _slots(held: Any) -> list[Any]:
    """The attributes that lie outside `__dict__`, as with `attrs.define` and `dataclass(slots=True)`."""
    members = (member for owner in type(held).__mro__ if "__slots__" in vars(owner) for member in vars(owner).values())
    return [member for member in members if isinstance(member, types.MemberDescriptorType)]


def _read(held: Any, slot: Any) -> Any:
    try:
        return slot.__get__(held)
    except AttributeError:
        return _UNSET


def _entries(container: Any) -> list[Any]:
    return [part for pair in container.items() for part in pair] if isinstance(container, dict) else list(container)


def _differs(container: Any, saved: list[Any]) -> bool:
    return list(map(id, _entries(container))) != list(map(id, saved))


def _has_memory(held: Any) -> bool:
    return type(held) is Tensor and held.layout == torch.strided and not held.is_meta and held.numel() > 0


def _version(tensor: Tensor) -> int | None:
    return None if tensor.is_inference() else _torch.version(tensor)
