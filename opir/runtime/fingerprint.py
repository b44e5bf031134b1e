"""Keys for the code that runs without Dynamo's guards: compiled code that is called directly, and CUDA graphs.

A fingerprint compares by value what it can see into, and anything else by identity.
"""

import contextlib
import contextvars
import copyreg
import ctypes
import enum
import functools
import inspect
import logging
import operator
import struct
import types
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from opir import _torch
from opir.dispatch.state import STATE
from opir.ir import Op, registry
from opir.lowering.nodes import Identity

_EXACT = frozenset({bool, int, str, bytes, range, types.NoneType, types.CodeType, torch.dtype, torch.device})
"""Two values of one of these types are interchangeable if `==` holds. That is not so for floats, or for tuples."""
_BY_IDENTITY = (type, types.ModuleType, enum.Enum, Op, logging.Logger, torch.Generator, torch.cuda.Stream)
_SCALARS = frozenset({bool, int, float, str, types.NoneType})
_HOLDERS = (Tensor, nn.Module, dict, list, tuple, types.SimpleNamespace)
_TABLES = ("_parameters", "_buffers", "_modules", "_forward_pre_hooks", "_forward_hooks")
_BOOKKEEPING = frozenset(vars(nn.Module())) - {"training"}
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_SHORT = 8
_float_bits = struct.Struct("d").pack
Parts = Callable[[Any], Sequence[Any]]


class Fingerprint(NamedTuple):
    """What some objects hold, with their arrays apart from all else."""

    values: tuple[Any, ...]
    """Equal for two objects only if they differ in nothing but their arrays."""
    arrays: list[Any]
    """Its tensors and NumPy arrays, each once. What matters of them is for the caller to say."""


def fingerprint(*roots: Any, counts: Callable[[str, Any], bool] | None = None, tables: bool = True) -> Fingerprint:
    """All that the objects hold, at any depth. A class stands for itself: its attributes are not looked at.

    `counts` is given the name and the value of each attribute that is a number, a string or None, and may leave it out.
    Without `tables`, a long list that begins and ends with numbers, or with lists of them, is passed over.
    """
    values: list[Any] = []
    arrays = []
    seen: dict[int, tuple[int, Any]] = {}  # it holds each object, so that no id is used twice
    pending = list(roots)
    while pending:
        kind: Any = type(item := pending.pop())
        if kind in _EXACT:
            values += kind, item
        elif kind is float:
            values += kind, _float_bits(item)
        elif kind is tuple and not _is_flat(item):
            values += kind, len(item)
            pending += item
        elif kind is tuple:
            values += kind, (type(item[0]), item)
        elif kind is Identity:
            values += kind, item
        elif kind is list and not tables and len(item) > _SHORT and _ends_in_numbers(item):
            continue
        elif id(item) in seen:
            values += None, seen[id(item)][0]
        elif kind is Tensor and not item.__dict__:  # the usual argument, spared a few calls
            seen[id(item)] = len(seen), item
            values += kind, 0
            arrays.append(item)
        else:
            seen[id(item)] = len(seen), item
            parts_of, is_array, skipped = _reader(kind)
            parts = parts_of(item)
            if skipped is not None and (fields := getattr(item, "__dict__", None)):
                parts = [*parts]
                for name, held in dict(fields).items():  # a compile on another thread may be marking it
                    if name not in skipped and (counts is None or type(held) not in _SCALARS or counts(name, held)):
                        parts += name, held
            values += kind, len(parts)
            pending += parts
            if is_array:
                arrays.append(item)
    return Fingerprint(tuple(values), arrays)


def _is_flat(items: tuple[Any, ...]) -> bool:
    """Is it a long run of one exact type, such as a block table? It then goes into a key whole, with no Python loop."""
    return (
        len(items) > _SHORT
        and (kind := type(items[0])) in _EXACT
        and operator.countOf(map(type, items), kind) == len(items)
    )


def _ends_in_numbers(table: list[Any]) -> bool:
    rows = (row if type(row) is list else [row] for row in (table[0], table[-1]))
    return all(row and type(row[0]) in (int, float) and type(row[-1]) in (int, float) for row in rows)


def modes() -> tuple[Any, ...]:
    """The settings in force that change what a call computes, and the definitions of the ops."""
    return STATE.priorities, STATE.never_wrap, definitions(), _torch.autocast_state(), torch.get_default_dtype()


def definitions() -> int:
    """A number that changes whenever an op is replaced."""
    return registry.revision() + registry.rewrites_revision()


def contents(array: Any) -> tuple[Any, ...]:
    """The values in a tensor or a NumPy array on the host."""
    if not isinstance(array, Tensor):
        return array.dtype, array.shape, array.tobytes()
    dense = array.resolve_conj().resolve_neg().contiguous()
    if type(dense) in (Tensor, nn.Parameter) and dense.is_cpu and dense.data_ptr():
        return array.dtype, array.shape, ctypes.string_at(dense.data_ptr(), dense.nbytes)
    return array.dtype, array.shape, repr(array.tolist())  # as text, 0.0 is not -0.0 and NaN equals itself


@functools.lru_cache(maxsize=4096)
def _reader(kind: type) -> tuple[Parts, bool, frozenset[str] | None]:
    """How to take an instance apart, whether it is an array, and the names to skip if its attributes count too."""
    if issubclass(kind, nn.Module):
        return _module_parts, False, _BOOKKEEPING
    if issubclass(kind, _BY_IDENTITY) or (_torch.is_internal(kind) and not issubclass(kind, Tensor | tuple | dict)):
        return lambda item: (Identity(item),), False, None
    wrapped = next((name for name in ("__wrapped__", "_wrapped") if hasattr(kind, name)), None)
    if kind.__module__.startswith("opir.") and wrapped:
        # It stands in for a function, and the rest is its caches.
        return lambda item: (getattr(item, wrapped),), False, None
    native = next(base for base in kind.__mro__ if _is_native(base))
    is_array = issubclass(kind, Tensor) or (native.__module__, native.__name__) == ("numpy", "ndarray")
    inner = _array_parts if is_array else _NATIVE_PARTS.get(native, _pickled_parts)
    if kind is native:
        # An object that refuses to be pickled, as a `threading.local` does, may still have attributes.
        return inner, is_array, frozenset() if inner is _pickled_parts else None
    slots = [slot for base in kind.__mro__ if "__slots__" in vars(base) for slot in _slots_of(base)]

    def parts(item: Any) -> Sequence[Any]:
        found = [*inner(item)]
        for slot in slots:
            with contextlib.suppress(AttributeError):  # it is not set
                found += slot.__name__, slot.__get__(item)
        return [*found, kind.__call__] if callable(item) and inspect.isfunction(kind.__call__) else found

    return parts, is_array, frozenset()


def _is_native(kind: type) -> bool:
    """Is the class written in C, where it may keep state that no attribute shows?"""
    made_in_python = kind.__flags__ & _HEAP_TYPE and not kind.__flags__ & _IMMUTABLE_TYPE
    return not made_in_python or inspect.isbuiltin(vars(kind).get("__new__"))


def _slots_of(kind: type) -> list[Any]:
    return [member for member in vars(kind).copy().values() if isinstance(member, types.MemberDescriptorType)]


def _array_parts(array: Any) -> Sequence[Any]:
    return () if isinstance(array, Tensor) or not array.dtype.hasobject else (array.tolist(),)


def _module_parts(module: nn.Module) -> Sequence[Any]:
    fields = vars(module)
    parts = [getattr(type(module), "forward", None)]  # the class of a scripted module has none
    for name in _TABLES:
        if table := fields[name]:
            parts += name, *table.keys(), *table.values()
    return parts


def _function_parts(function: types.FunctionType) -> Sequence[Any]:
    """Of its globals, this looks into data and into what its own module defines. Others would lead everywhere."""
    scope = function.__globals__
    home = scope.get("__name__")
    parts: list[Any] = [function.__code__, function.__defaults__, function.__kwdefaults__, function.__closure__]
    for found in (scope[name] for name in _torch.globals_in(function.__code__) if name in scope):
        near = isinstance(found, _HOLDERS) or getattr(found, "__module__", "builtins") in (home, "builtins")
        parts.append(found if near else Identity(found))
    return *parts, function.__dict__


def _builtin_parts(function: types.BuiltinFunctionType) -> Sequence[Any]:
    """A bound one, such as `tensor.add`, is a new object at each mention."""
    owner = function.__self__
    return (Identity(function),) if isinstance(owner, types.ModuleType | None) else (owner, function.__qualname__)


def _pickled_parts(item: Any) -> Sequence[Any]:
    """What a copy would be made from: the items of a deque, the bounds of a slice, the function of a partial."""
    try:
        reduce = copyreg.dispatch_table.get(type(item))
        reduced = reduce(item) if reduce else item.__reduce_ex__(4)
    except Exception:  # each type has its own way to refuse
        reduced = ""
    if isinstance(reduced, str):
        return (Identity(item),)
    maker, *state = reduced
    return (
        Identity(maker) if inspect.isfunction(maker) else maker,
        *state[:2],
        *(list(more or ()) for more in state[2:4]),
    )


_NATIVE_PARTS: dict[type, Parts] = {
    object: lambda item: (Identity(item),) if type(item) is object else (),
    tuple: lambda items: [*tuple.__iter__(items)],
    list: lambda items: (tuple(items if type(items) is list else list.copy(items)),),
    set: tuple,
    frozenset: tuple,
    slice: lambda item: (item.start, item.stop, item.step),
    dict: lambda items: (*dict.keys(items), *dict.values(items)),
    types.MappingProxyType: lambda items: (*items, *items.values()),
    types.FunctionType: _function_parts,
    types.MethodType: lambda method: (method.__self__, method.__func__),
    types.BuiltinFunctionType: _builtin_parts,
    contextvars.ContextVar: lambda variable: (Identity(variable), variable.get(Identity(variable))),
    weakref.ref: lambda reference: (reference(),),
    types.CellType: lambda cell: (cell.cell_contents,) if _torch.is_filled(cell) else (),
}
