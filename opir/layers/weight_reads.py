"""Which linear layers have a weight that a model's code may read without calling the layer.

Such code would take the fp8 values without their scale. The search starts at each `forward` and each hook, and follows
the methods, properties and functions that they name. Where it cannot tell whose weight is read, it suspects every
layer that fits.
"""

import contextlib
import dis
import functools
import inspect
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from torch import nn

from opir import _torch

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_SAME_IN_FP8 = {"device", "shape", "size"}
_LISTS_CHILDREN = {"children", "named_children", "_modules"}
_LISTS_ALL = {"modules", "named_modules", "get_submodule"}


class _Chain(NamedTuple):
    """The expression `root.a.b`. The root is None for the result of a call or of a subscript."""

    root: str | None
    names: tuple[str, ...]
    called: bool = False


def suspects(model: nn.Module, trusted: Collection[nn.Module]) -> set[nn.Module]:
    """The modules whose `weight` may be read. The code of those in `trusted` is not searched."""
    search = _Search(trusted)
    for module in model.modules():
        search.method(module, "forward")
        search.follow(vars(module).get("forward"))
    for hook in _torch.hooks(model):
        search.follow(hook)
    while search.pending:
        search.scan(*search.pending.pop())
    found = search.read | (search.handed_on if () in search.endings else set())
    for name, module in model.named_modules(remove_duplicate=False):
        path = tuple(part for part in name.split(".") if not part.isdigit())
        if any(path[start:] in search.endings for start in range(len(path))):
            found.add(module)
    return found


class _Search:
    def __init__(self, trusted: Collection[nn.Module]) -> None:
        self.read: set[nn.Module] = set()
        self.handed_on: set[nn.Module] = set()
        """Modules that are put in a variable, passed or returned."""
        self.endings: set[tuple[str, ...]] = set()
        """For each `variable.a.b.weight`, the names `a` and `b`."""
        self.pending: list[tuple[types.FunctionType, nn.Module | None]] = []
        self._seen: set[Any] = set()
        self._trusted = trusted

    def method(self, module: nn.Module, name: str) -> None:
        if module in self._trusted:
            return
        for owner in type(module).__mro__:  # each may call the next
            if name in vars(owner) and owner not in (nn.Module, nn.Linear, *_CONTAINERS):
                self.follow(vars(owner)[name], module)

    def follow(self, value: Any, module: nn.Module | None = None) -> None:
        """Queue the function behind `value`. Its first argument is `module`, if that is known."""
        if isinstance(value, property):
            self.follow(value.fget, module)
        elif isinstance(value, functools.partial):
            self.follow(value.func)
        elif isinstance(value, staticmethod | classmethod):
            self.follow(value.__func__)
        elif isinstance(value, types.MethodType):
            self.follow(value.__func__, value.__self__ if isinstance(value.__self__, nn.Module) else None)
        elif isinstance(value, types.FunctionType) and (value, module) not in self._seen:
            self._seen.add((value, module))
            self.follow(vars(value).get("__wrapped__"), module)
            package = value.__globals__.get("__name__", "").partition(".")[0]
            if module is not None or package not in ("torch", "opir", *sys.stdlib_module_names):
                self.pending.append((value, module))

    def scan(self, function: types.FunctionType, module: nn.Module | None) -> None:
        code, cells = function.__code__, {}
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # an empty cell
                cells[name] = cell.cell_contents
        endings, listed, chains = set(), set[nn.Module](), _chains(code)
        words = {word for chain in chains for word in (chain.root, *chain.names)}
        for root, names, called in chains:
            value: Any = None
            if module is not None and code.co_argcount and root == code.co_varnames[0]:
                value = module
            elif root is None and module is not None and "super" in words and names[0] != "weight":
                self.method(module, names[0])
            elif root is not None and root not in (*code.co_varnames, *code.co_cellvars):
                value = cells.get(root, function.__globals__.get(root))
            while names and names[0] != "weight" and value is not None:
                if isinstance(value, nn.Module):
                    listed |= _listed(value, names[0])
                    self.method(value, names[0])
                if (inner := _attribute(value, names[0])) is None:
                    break
                value, names = inner, names[1:]
            if "weight" in names:
                at = names.index("weight")
                if _SAME_IN_FP8.intersection(names[at + 1 : at + 2]):
                    continue
                if isinstance(value, nn.Module) and not at:
                    self.read.add(value)
                else:
                    # The first of the names may be a property, which stands for a layer of any name.
                    endings.add(names[isinstance(value, nn.Module) : at])
            elif isinstance(value, nn.Module):
                if not names and not called:
                    self.handed_on |= _members(value)
                    listed |= _listed(value, "children") if "getattr" in words else set()
                elif names[:1] in (("parameters",), ("named_parameters",)) and "dtype" in words:
                    self.read |= _owner_of_first_parameter(value)
                elif names[:1] not in ((), ("forward",)) and isinstance(value, _CONTAINERS):
                    self.handed_on |= _members(value)
            elif value is not vars(function).get("__wrapped__"):  # which is queued with its module
                self.follow(value)
        self.endings |= endings
        if () in endings:
            self.read |= listed


def _attribute(value: Any, name: str) -> Any:
    """What `value.name` is, where that can be told without running code."""
    if isinstance(value, nn.Module):
        with contextlib.suppress(AttributeError):
            return vars(value)[name] if name in vars(value) else nn.Module.__getattr__(value, name)
        return None
    if isinstance(value, type) and name == "apply":  # of an autograd function
        name = "forward"
    return inspect.getattr_static(value, name, None)


def _members(module: nn.Module) -> set[nn.Module]:
    return {module}.union(*map(_members, module.children() if isinstance(module, _CONTAINERS) else ()))


def _listed(module: nn.Module, method: str) -> set[nn.Module]:
    if method in _LISTS_CHILDREN:
        return set[nn.Module]().union(*map(_members, module.children()))
    return set(module.modules()) if method in _LISTS_ALL else set()


def _owner_of_first_parameter(module: nn.Module) -> set[nn.Module]:
    """`next(self.parameters()).dtype` is a usual way to ask for a model's dtype."""
    name, _ = next(module.named_parameters(), (None, None))
    return set() if name is None else {module.get_submodule(name.rpartition(".")[0])}


@functools.lru_cache(maxsize=4096)
def _chains(code: types.CodeType) -> frozenset[_Chain]:
    return frozenset(_parse(code))


def _parse(code: types.CodeType) -> Iterator[_Chain]:
    chain = None
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            root, names, _ = chain or _Chain(None, ())
            called = step.opname == "LOAD_METHOD" or (sys.version_info >= (3, 12) and bool((step.arg or 0) & 1))
            chain = _Chain(root, (*names, step.argval), called)
        elif step.opname != "EXTENDED_ARG":
            yield from [chain] if chain else ()
            chain = None
            if "LOAD_FAST" in step.opname or step.opname in ("LOAD_DEREF", "LOAD_GLOBAL"):
                *others, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                yield from (_Chain(other, ()) for other in others)
                chain = _Chain(last, ())
            elif isinstance(step.argval, types.CodeType):
                yield from _parse(step.argval)
            elif step.opname == "LOAD_CONST" and step.argval == "weight":  # for getattr
                yield _Chain(None, ("weight",))
