"""Texts that stand for objects in any process: equal for two only if a compile could not tell them apart."""

import copy
import copyreg
import enum
import functools
import hashlib
import io
import logging
import os
import sys
import threading
import types
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.ir import Op
from opir.lowering import Pass
from opir.lowering.effects import KNOWN_NAMESPACES
from opir.runtime.fingerprint import contents

_VERSIONED = frozenset(("torch", "opir", "triton", "transformers", "numpy", "attr", "attrs", *sys.stdlib_module_names))
"""Packages whose functions' own code is compared, and not all that they call."""
_PLAIN = (types.NoneType, types.EllipsisType, bool, int, float, complex, str, bytes, range)
_TORCH_PLAIN = (torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size)
_NAMED = (types.MethodDescriptorType, types.WrapperDescriptorType, types.GetSetDescriptorType)
_STATELESS = (type(threading.Lock()), type(threading.RLock()), threading.local, io.IOBase)
_MOST_PARTS, _MOST_TENSOR_BYTES = 100_000, 1 << 20


def digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode(errors="backslashreplace")).hexdigest()[:20]


def code_digest(code: types.CodeType) -> str:
    """A digest of the code and of its place in its file, which reports name."""
    return _code_digest(code, code.co_filename)


@functools.lru_cache(8192)
def _code_digest(code: types.CodeType, file: str) -> str:
    def constant(held: Any) -> Any:
        return sorted(map(repr, held)) if type(held) is frozenset else portrait(held)

    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    place = file, code.co_firstlineno, code.co_linetable
    return digest(code.co_code, code.co_exceptiontable, names, counts, place, *map(constant, code.co_consts))


def portrait(item: Any) -> str:
    """The text for a value that a trace has taken for a constant. A function or a class stands for itself alone."""
    if isinstance(item, type):
        # A trace may have relied on the absence of a method, such as `__bool__`.
        members = (member for base in item.__mro__ if not is_versioned(base) for member in vars(base).items())
        methods = sorted(name for name, held in members if isinstance(held, types.FunctionType | property))
        return f"class {_name(item)} ({digest(*map(_name, item.__mro__), methods)[:12]})"
    if type(item) is types.FunctionType:
        result = _torch.unguarded_result(item)
        shown = (repr(held) if is_plain(held) else _name(type(held)) for held in _defaults(item))
        return f"function {_name(item)} ({digest(code_digest(item.__code__), *shown)[:12]}){result}"
    if type(item) in (tuple, list):
        return f"{type(item).__name__}({', '.join(map(portrait, item))})"
    if isinstance(item, types.MethodType):
        return f"method {portrait(item.__func__)}"
    return _leaf(item) or f"a {_name(type(item))} ({whole_digest(item)})"


def _defaults(function: types.FunctionType) -> list[Any]:
    return [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]


def _name(item: Any) -> str:
    return f"{getattr(item, '__module__', None)}.{item.__qualname__}"


def is_plain(item: Any) -> bool:
    return type(item) in _PLAIN or type(item) in _TORCH_PLAIN or (type(item) is tuple and all(map(is_plain, item)))


def _leaf(item: Any) -> str | None:
    """For what has no parts worth looking at."""
    if is_plain(item) or isinstance(item, _NAMED):
        return repr(item)
    if isinstance(item, types.CodeType):
        return f"code {item.co_name} ({code_digest(item)})"
    if isinstance(item, types.ModuleType):
        return f"module {vars(item).get('__name__')}"
    if isinstance(item, types.BuiltinFunctionType) and isinstance(item.__self__, types.ModuleType | type | None):
        return f"function {_name(item)}"
    if isinstance(item, Op | logging.Logger):
        return f"{type(item).__name__} {item.name}"
    if name := _torch.op_name(item):
        return f"{name}.{_torch.overload_name(item)}"
    return None


def is_versioned(item: Any) -> bool:
    """Was this function, class or module written in a package whose version stands for its code?"""
    scope = item.__globals__ if type(item) is types.FunctionType else vars(item)
    home = item.__module__ if isinstance(item, type) else scope.get("__name__")
    return str(home).partition(".")[0] in _VERSIONED


def whole_digest(*roots: Any, ops: set[str] | None = None) -> str:
    """A digest of all that the objects hold, and of the code and globals that users' functions among them name.

    The names of users' torch ops that it meets are added to `ops`.
    """
    texts: list[str] = []
    seen: dict[int, tuple[int, Any]] = {}  # it holds each object, so that no id is used twice
    pending, strings, reads_environment = list(roots), set[str](), False
    while pending:
        if len(texts) > _MOST_PARTS:
            raise _torch.CannotSave(f"a {type(roots[0]).__name__} that it depends on holds too much to compare")
        if (item := pending.pop()) is os.environ or item is os.getenv:
            reads_environment = True
        elif text := _leaf(item):
            texts.append(text)
            strings.update([item] if type(item) is str else ())
            # An op's fake is traced with the function that calls it.
            if (name := _torch.op_name(item)) and id(item) not in seen:
                seen[id(item)] = 0, item
                if _is_users_op(name):
                    pending += _torch.what_is_compiled_of(name)
                    if ops is not None:
                        ops.add(name)
        elif id(item) in seen and type(item) is not tuple:
            texts.append(f"again {seen[id(item)][0]}")
        else:
            seen[id(item)] = len(texts), item
            parts = list(_parts(item, ops))
            texts.append(f"{_name(type(item))} of {len(parts)}")
            pending += parts
    # `os.environ` holds much that is of no interest, so the variables that are named anywhere stand for it.
    return digest(*texts, sorted(pair for pair in os.environ.items() if pair[0] in strings) if reads_environment else 0)


def _is_users_op(name: str) -> bool:
    is_known = name.partition("::")[0] in KNOWN_NAMESPACES or _torch.is_torchscript_builtin(name)
    return not is_known and _torch.is_defined(name)


def _parts(item: Any, ops: set[str] | None) -> Iterator[Any]:
    if type(item) is types.FunctionType:
        yield from _function_parts(item)
    elif isinstance(item, type):
        yield portrait(item)
        for base in (base for base in item.__mro__ if not is_versioned(base)):
            own = {name: held for name, held in vars(base).items() if callable(held) or not name.startswith("__")}
            yield {name: held for name, held in own.items() if name != "_abc_impl"}
    elif isinstance(item, Tensor):
        if item.nbytes > _MOST_TENSOR_BYTES:
            raise _torch.CannotSave(f"it depends on the values in a tensor of shape {list(item.shape)}")
        yield digest(item.device, item.stride(), item.is_meta or contents(item.detach().cpu()))
    elif isinstance(item, enum.Enum):
        yield from (type(item), item.name, item.value)
    elif isinstance(item, set | frozenset):
        yield from sorted(whole_digest(member, ops=ops) for member in item)
    elif type(item) in (tuple, list):
        yield from item
    elif type(item) in (dict, types.MappingProxyType):
        yield from (*item, *item.values())
    elif isinstance(item, property | staticmethod | classmethod | types.MethodType):
        yield from (getattr(item, name, None) for name in ("fget", "__func__", "__self__"))
    else:
        yield type(item)
        yield from _state(item)


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    yield portrait(function)
    yield (cells := [cell.cell_contents for cell in function.__closure__ or () if _torch.is_filled(cell)])
    if not is_versioned(function):
        yield function.__defaults__, function.__kwdefaults__, {k: v for k, v in vars(function).items() if k[0] != "_"}
        strings = [held for code in with_nested(function.__code__) for held in code.co_consts if type(held) is str]
        yield strings
        own = map(function.__globals__.get, _torch.globals_in(function.__code__))
        within_reach = [*own, *cells, *_defaults(function), *strings]
        _torch.look_up_ops(function, within_reach)
        for table, name in _torch.places_named(function, within_reach):
            is_library = (
                table is not function.__globals__ and str(table.get("__name__")).partition(".")[0] in _VERSIONED
            )
            if not is_library or callable(table[name]) or name == "environ":
                yield table.get(name)


def with_nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for held in code.co_consts:
        yield from with_nested(held) if type(held) is types.CodeType else ()


def _state(item: Any) -> Iterator[Any]:
    """What a copy would be made from. A wrapper of a function stands for that, since the rest is its caches."""
    fields = getattr(item, "__dict__", {})
    is_wrapper = is_versioned(type(item)) and not isinstance(item, functools.partial)
    if is_wrapper and (wrapped := fields.get("__wrapped__") or fields.get("fn")):
        yield wrapped
    elif isinstance(item, Pass) and "report" in fields:  # which each run leaves behind
        vars(unused := copy.copy(item)).pop("report", None)
        yield from _state(unused)
    elif isinstance(item, weakref.ref):
        yield item()
    else:
        try:
            reduce = copyreg.dispatch_table.get(type(item))
            reduced: Any = reduce(item) if reduce else item.__reduce_ex__(4)
        except Exception as error:  # each type has its own way to refuse
            if not fields and not isinstance(item, _STATELESS):
                raise _torch.CannotSave(f"it depends on a {_name(type(item))}, which opir cannot compare") from error
            yield dict(fields)
        else:
            yield reduced if isinstance(reduced, str) else (*reduced[1:3], *(list(more or ()) for more in reduced[3:5]))
