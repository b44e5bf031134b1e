"""Which linear layers have a weight that a model's code may read without calling the layer.

Such code would take the codes without their scales. The search starts at each `forward` and each hook, and follows
the methods, properties, functions and callable objects that they name. Where it cannot tell whose weight is read, it
suspects every layer that fits. A test for the class `nn.Linear` counts as a read: it may be for that exact class.
"""

import contextlib
import dis
import functools
import inspect
import sys
import types
from collections.abc import Callable, Collection, Iterator
from typing import Any, NamedTuple

from torch import nn

from opir import _torch

_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)
_ASKS_SHAPE = frozenset({"shape", "size"})
_ASKS_DTYPE = {"dtype", "is_floating_point"}
_BY_NAME = {"get_parameter()", "state_dict()"}
_GIVES_WEIGHTS = {"parameters()", "named_parameters()", *_BY_NAME}
_Reach = Callable[[nn.Module], set[nn.Module]]
"""From the module that an expression asks, the modules whose weights it reads."""
_LISTS_CHILDREN = {"children", "named_children", "_modules"}
_LISTS_ALL = {"modules", "named_modules", "get_submodule"}


class _Chain(NamedTuple):
    """The expression `root.a.b`. The root is None for the result of a call or of a subscript."""

    root: str | None
    names: tuple[str, ...]
    kept: bool = True
    """It is not merely called, indexed for a call, or compared with None."""
    given_to: frozenset[str] = frozenset()
    """It is `next`, or what a comprehension asks of each item of the expression. An item used whole adds ""."""


def suspects(model: nn.Module, trusted: Collection[nn.Module], keeps_shape: bool = True) -> set[nn.Module]:
    """The modules whose `weight` may be read. The code of those in `trusted` is not searched.

    Unless the conversion `keeps_shape`, to ask for a weight's shape is to read it.
    """
    search = _Search(trusted, frozenset({"device", *(_ASKS_SHAPE if keeps_shape else ())}))
    for module in model.modules():
        search.call(module)
        search.method(module, "dtype")  # callers cast their inputs to it
    for hook in _torch.hooks(model):
        search.follow(hook)
    while search.pending:
        search.scan(*search.pending.pop())
    found = search.read
    for name, module in model.named_modules(remove_duplicate=False):
        path = _without_indices(name.split("."))
        for ending, reach in search.endings:
            if path[-len(ending) :] == ending if ending else module in search.handed_on:
                found |= reach(module)
    return found


class _Search:
    def __init__(self, trusted: Collection[nn.Module], harmless: frozenset[str]) -> None:
        self.read: set[nn.Module] = set()
        self.handed_on: set[nn.Module] = set()
        """Modules that are put in a variable, passed or returned."""
        self.endings: set[tuple[tuple[str, ...], _Reach]] = set()
        """For each `variable.a.b.weight`, the names `a` and `b`."""
        self.pending: list[tuple[types.FunctionType, Any]] = []
        self._seen: dict[tuple[int, int], Any] = {}
        self._trusted, self._harmless = trusted, harmless

    def call(self, module: nn.Module) -> None:
        self.method(module, "__call__")
        self.method(module, "forward")
        self.follow(vars(module).get("forward"))

    def method(self, owner: Any, name: str) -> None:
        if isinstance(owner, nn.Module) and owner in self._trusted:
            return
        for kind in type(owner).__mro__:  # each may call the next
            if name in vars(kind) and kind not in (nn.Module, nn.Linear, *_CONTAINERS):
                self.follow(vars(kind)[name], owner)

    def follow(self, value: Any, owner: Any = None) -> None:
        """Queue the functions behind `value`. Their first argument is `owner`, if that is known."""
        if (id(value), id(owner)) in self._seen:
            return
        self._seen[id(value), id(owner)] = value, owner  # kept alive, so that no other takes their ids
        if isinstance(value, property):
            self.follow(value.fget, owner)
        elif isinstance(value, functools.partial):
            self.follow(value.func)
        elif isinstance(value, staticmethod | classmethod):
            self.follow(value.__func__)
        elif isinstance(value, types.MethodType):
            self.follow(value.__func__, value.__self__)
        elif isinstance(value, types.FunctionType):
            self.follow(vars(value).get("__wrapped__"), owner)
            package = value.__globals__.get("__name__", "").partition(".")[0]
            if isinstance(owner, nn.Module) or package not in ("torch", "opir", *sys.stdlib_module_names):
                self.pending.append((value, owner))
        elif type(value) in (list, tuple, dict):
            for item in filter(callable, value.values() if type(value) is dict else value):
                self.follow(item)
        elif isinstance(value, nn.Module):
            self.call(value)
        elif callable(value):
            self.method(value, "__call__")

    def scan(self, function: types.FunctionType, owner: Any) -> None:
        code = function.__code__
        closure = zip(code.co_freevars, function.__closure__ or (), strict=True)
        cells = {name: cell.cell_contents for name, cell in closure if _torch.is_filled(cell)}
        endings, listed, chains = set[tuple[tuple[str, ...], _Reach]](), set[nn.Module](), _chains(code)
        words = {word for chain in chains for word in (chain.root, *chain.names)}
        for chain in chains:
            root, names, kept, _ = chain
            value: Any = None
            if owner is not None and code.co_argcount and root == code.co_varnames[0]:
                value = owner
            elif root is None and owner is not None and "super" in words and names[0] != "weight":
                self.method(owner, names[0])
            elif root is not None and root not in (*code.co_varnames, *code.co_cellvars):
                value = cells.get(root, function.__globals__.get(root))
            while names and names[0] != "weight" and value is not None:
                if isinstance(value, nn.Module):
                    listed |= _listed(value, names[0])
                self.method(value, names[0])
                if names[0] == "_parameters" or (inner := _attribute(value, names[0])) is None:
                    break
                value, names = inner, names[1:]
            if any(kind is nn.Linear for kind in (value if type(value) is tuple else [value])):
                endings.add(((), _itself))
            elif read := _read(chain._replace(names=names), self._harmless):
                path, reach = read
                if isinstance(value, nn.Module) and not path:
                    self.read |= reach(value)
                else:
                    # The first of the names may be a property, which stands for a layer of any name.
                    endings.add((_without_indices(path[isinstance(value, nn.Module) :]), reach))
            elif isinstance(value, nn.Module):
                self.follow(value)
                if names[:1] == ("__class__",) or (not names and kept):
                    self.handed_on |= _members(value)
                    listed |= _listed(value, "children") if "getattr" in words else set()
                elif names[:1] not in ((), ("forward",)) and isinstance(value, _CONTAINERS):
                    self.handed_on |= _members(value)
            elif value is not vars(function).get("__wrapped__"):  # which is queued with its owner
                self.follow(value)
        self.endings |= endings
        self.read.update(*(reach(module) for ending, reach in endings if not ending for module in listed))


def _read(chain: _Chain, harmless: frozenset[str]) -> tuple[tuple[str, ...], _Reach] | None:
    """If the expression reads weights: the names up to the module that it asks, and how far it reaches from there."""
    for at, name in enumerate(chain.names):
        path, asked = chain.names[:at], set(chain.names[at + 1 : at + 2])
        if name in ("weight", "_parameters"):
            return None if asked & harmless else (path, _itself)
        if name in _GIVES_WEIGHTS:
            if (asked := asked or set(chain.given_to)) and asked <= harmless:
                return None
            first = "next" in chain.given_to or (asked and asked <= _ASKS_DTYPE | harmless)
            return path, _owner_of_first_parameter if first else _all_within
    return None


def _without_indices(names: Collection[str]) -> tuple[str, ...]:
    return tuple(name for name in names if not name.isdigit())


def _itself(module: nn.Module) -> set[nn.Module]:
    return {module}


def _all_within(module: nn.Module) -> set[nn.Module]:
    return set(module.modules())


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
    return _all_within(module) if method in _LISTS_ALL else set()


def _owner_of_first_parameter(module: nn.Module) -> set[nn.Module]:
    """`next(self.parameters()).dtype` is a usual way to ask for a model's dtype."""
    name, _ = next(module.named_parameters(), (None, None))
    return set() if name is None else {module.get_submodule(name.rpartition(".")[0])}


@functools.lru_cache(maxsize=4096)
def _chains(code: types.CodeType) -> frozenset[_Chain]:
    return frozenset(_parse(code))


def _parse(code: types.CodeType) -> Iterator[_Chain]:
    chain, given_to, indexed_calls = None, frozenset[str](), _indexed_calls(code)
    for step in dis.get_instructions(code):
        if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            chain = chain or _Chain(None, ())
            called = step.opname == "LOAD_METHOD" or (sys.version_info >= (3, 12) and bool((step.arg or 0) & 1))
            name = f"{step.argval}()" if called and f"{step.argval}()" in _GIVES_WEIGHTS else step.argval
            chain = chain._replace(names=(*chain.names, name), kept=chain.kept and not called)
        elif chain and _GIVES_WEIGHTS.intersection(chain.names[-1:]) and "CALL" in step.opname:
            continue  # the chain goes on with what is asked of the result
        elif chain and _BY_NAME.intersection(chain.names[-1:]) and _is_key(step):
            chain = chain._replace(names=(*chain.names[:-1], *step.argval.split(".")))
        elif step.opname not in ("EXTENDED_ARG", "MAKE_FUNCTION", "SET_FUNCTION_ATTRIBUTE", "PUSH_NULL"):
            if chain:
                yield chain._replace(kept=False) if step.opname.endswith("_NONE") else chain
                given_to = {"next": frozenset(["next"]), "iter": chain.given_to}.get(chain.root or "", frozenset())
            chain = None
            if "LOAD_FAST" in step.opname or step.opname in ("LOAD_DEREF", "LOAD_GLOBAL"):
                *others, last = step.argval if isinstance(step.argval, tuple) else (step.argval,)
                yield from (_Chain(other, ()) for other in others)
                chain = _Chain(last, (), _start(step) not in indexed_calls, given_to)
            given_to = frozenset()
            if isinstance(step.argval, types.CodeType):
                yield from (inner := _chains(step.argval))
                if ".0" in step.argval.co_varnames:  # a comprehension
                    given_to = frozenset("".join(used.names[:1]) for used in inner if used.root != ".0")
            elif step.opname == "LOAD_CONST" and step.argval == "weight":  # for getattr
                yield _Chain(None, ("weight",))


def _indexed_calls(code: types.CodeType) -> set[Any]:
    """Where in the source each expression `a.b[i](x)` starts."""
    last, found = dict[Any, str](), set()
    for step in dis.get_instructions(code):
        if (start := _start(step)) and step.opname not in ("PUSH_NULL", "KW_NAMES"):
            if "CALL" in step.opname and last.get(start) == "BINARY_SUBSCR":
                found.add(start)
            last[start] = step.opname
    return found


def _start(step: dis.Instruction) -> tuple[int | None, int] | None:
    place = step.positions
    return None if place is None or place.col_offset is None else (place.lineno, place.col_offset)


def _is_key(step: dis.Instruction) -> bool:
    return step.opname == "LOAD_CONST" and str(step.argval).rpartition(".")[2] in ("weight", "bias")
