"""Guards on what Dynamo takes for granted."""

import bisect
import dis
import functools
import inspect
import itertools
import re
import sys
import types
import weakref
from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from operator import call, is_
from typing import Any, NamedTuple

import torch

from opir._torch.dynamo import is_filled
from opir._torch.ops import is_defined, torch_op_named

_ABSENT = itertools.repeat(object())
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_GLOBAL_SOURCE = re.compile(r"G\['(?:__import_\w+'\]\.)?(\w+)")


def add_missing_guards() -> None:
    """Make Dynamo recompile the frame being compiled once a method or function is replaced, or a zero changes sign."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import TracingContext

    if (context := TracingContext.try_get()) is None:
        return
    guards, traced = context.guards_context.dynamo_guards, set(context.traced_code)

    def opir_code_guard(builder: Any, _guard: Any) -> None:
        guarded = list(_guarded_values(builder, guards))
        for guard, value in guarded:
            if guard.create_fn_name() in ("CONSTANT_MATCH", "EQUALS_MATCH") and _has_zero(value):
                same = functools.partial(_reads_as, repr(value))
                builder.get_guard_manager(guard).add_lambda_guard(same, [f"opir: {guard.name} is {value!r}"], None)
        # A guard of opir's may only be a note for a saved start.
        checked = (guard.name for guard, _ in guarded if not guard.create_fn_name().startswith("opir_"))
        known = {found[1] for name in checked if (found := _GLOBAL_SOURCE.match(name))}
        unchanged = code_guard(find_code([value for _, value in guarded], traced, known))
        builder.guard_manager.root.add_lambda_guard(unchanged, ["opir: a method or a function was replaced"], None)

    install_guard(GlobalStateSource().make_guard(opir_code_guard))


def _guarded_values(builder: Any, guards: Iterable[Any]) -> Iterator[tuple[Any, Any]]:
    for guard in guards:
        if guard.name:
            try:
                yield guard, builder.get(guard)
            except Exception:  # the guard is on something's absence
                continue


def _has_zero(value: Any) -> bool:
    if isinstance(value, slice):
        value = value.start, value.stop, value.step
    if isinstance(value, complex):
        value = value.real, value.imag
    return any(map(_has_zero, value)) if isinstance(value, tuple | list) else isinstance(value, float) and value == 0


def _reads_as(text: str, value: Any) -> bool:
    return repr(value) == text


class TracedCode(NamedTuple):
    """Where a trace has found code. Dynamo does not guard all of those places."""

    methods: list[tuple[type, str]]
    named: list[tuple[dict[str, Any], str]]
    """The callables and modules that traced code names, each as a table of globals and a key."""
    functions: list[types.FunctionType]

    def found(self) -> Iterator[tuple[str, Any]]:
        """What is in each place now, with a name for the place."""
        for kind, name in self.methods:
            yield f"{kind.__module__}.{kind.__qualname__}.{name}", _behind_fx(_member(kind, name))
        for table, name in self.named:
            yield f"{table.get('__name__')}.{name}", _behind_fx(table[name])
        for function in self.functions:
            yield f"{function.__module__}.{function.__qualname__}", function


def find_code(values: Sequence[Any], traced: Container[types.CodeType], known: Container[str]) -> TracedCode:
    """The traced methods of these values' classes, and what traced code names. The `known` globals are left out."""
    methods = []
    named: dict[tuple[int, str], tuple[dict[str, Any], str]] = {}
    # Traced code may be handed a module, or find it in a closure.
    modules = {value for value in values if isinstance(value, types.ModuleType)}
    pending = [value for value in values if type(value) is types.FunctionType]
    for kind in {value if isinstance(value, type) else type(value) for value in values}:
        members = ((name, _function_of(held)) for base in kind.__mro__ for name, held in vars(base).items())
        names = {name for name, function in members if function and function.__code__ in traced}
        for name in names | ({"__call__", "_call_impl"} if issubclass(kind, torch.nn.Module) else set()):
            functions = [_function_of(vars(base).get(name)) for base in kind.__mro__]
            # A base's method may have run through `super()`.
            owners = [base for base, function in zip(kind.__mro__, functions, strict=True) if function]
            methods += [(owner, name) for owner in (kind, *owners)]
            pending += filter(None, functions)
    seen = set()
    while pending:
        if (function := pending.pop()) in seen or function.__code__ not in traced:
            continue
        seen.add(function)
        # A decorator keeps the function that it wraps in a closure.
        cells = filter(is_filled, function.__closure__ or ())
        pending += [cell.cell_contents for cell in cells if type(cell.cell_contents) is types.FunctionType]
        for table, name in places_named(function, modules):
            is_known = table is function.__globals__ and name in known
            if not is_known and (callable(found := table.get(name)) or isinstance(found, types.ModuleType)):
                named[id(table), name] = table, name
                pending += [found] if inspect.isfunction(found) else []
    return TracedCode(list(set(methods)), list(named.values()), list(seen))


def places_named(function: Any, within_reach: Collection[Any]) -> list[tuple[dict[str, Any], str]]:
    """The globals that a function reads, and the attributes that it may read of modules there or `within_reach`."""
    scope, code = function.__globals__, function.__code__
    imported, own = map(sys.modules.get, _operands(code, "IMPORT_NAME")), globals_in(code)
    attributes = _module_attributes([*map(scope.get, own), *imported, *within_reach], _attributes(code, within_reach))
    return [*((scope, name) for name in own), *attributes]


def _attributes(code: types.CodeType, within_reach: Collection[Any]) -> tuple[str, ...]:
    """The names of the attributes that the code may read. With `getattr`, any string `within_reach` may be one."""
    strings = (held for held in within_reach if type(held) is str and held.isidentifier())
    return *_operands(code, *_ATTRIBUTES), *(strings if "getattr" in globals_in(code) else ())


def look_up_ops(function: Any, within_reach: Collection[Any]) -> None:
    """Let `places_named` find the torch ops that a function names. `torch.ops` holds one from its first lookup on."""
    names, spaces = set(_attributes(function.__code__, within_reach)), set[str]()
    for held in (*within_reach, *(table.get(name) for table, name in places_named(function, within_reach))):
        spaces.update(names if held is torch.ops else [held.name] if isinstance(held, torch._ops._OpNamespace) else [])
    for space, name in itertools.product(spaces, names):
        if is_defined(qualified := f"{space}::{name}"):
            torch_op_named(qualified, None)


def code_guard(code: TracedCode) -> Callable[[Any], bool]:
    """A check that all of it is still in place. All is held weakly, since the collector cannot see into a guard."""
    codes = [(weakref.ref(function), function.__code__) for function in code.functions]
    callables = [(table, name, held) for table, name in code.named if (held := _weakly(table[name]))]
    bound = [(weakref.ref(kind), name, held) for kind, name in code.methods if (held := _weakly(_member(kind, name)))]

    # Most can be compared in C, many times faster. The loops below decide only where that finds a difference.
    plain = [entry for entry in bound if getattr(entry[0](), entry[1], None) is entry[2]()]
    others = [entry for entry in bound if entry not in plain]
    owners, members, held_members = _columns(plain, 3)
    tables, keys, held_values = _columns(callables, 3)
    held_functions, bodies = _columns(codes, 2)

    def unchanged(_locals: Any) -> bool:
        quick = _are(map(getattr, map(call, owners), members, _ABSENT), held_members)
        for kind, name, held in others if quick else bound:
            if ((found := _member(kind(), name)) is not held() and _behind_fx(found) is not held()) or found is None:
                return False
        for table, name, held in () if _are(map(dict.get, tables, keys, _ABSENT), held_values) else callables:
            if (found := table.get(name, table)) is not held() and _behind_fx(found) is not held():
                return False
        return all(map(is_, map(getattr, map(call, held_functions), itertools.repeat("__code__"), bodies), bodies))

    return unchanged


def _columns(rows: list[Any], count: int) -> list[list[Any]]:
    return [[row[n] for row in rows] for n in range(count)]


def _are(found: Iterable[Any], references: Iterable[Any]) -> bool:
    return all(map(is_, found, map(call, references)))


def _behind_fx(found: Any) -> Any:
    """While FX traces on any thread, it wraps `Module.__call__` and the functions of `math` for the whole process."""
    while inspect.isfunction(found) and found.__globals__.get("__name__") == "torch.fx._symbolic_trace":
        found = getattr(found, "__wrapped__", None)
    return found


def _module_attributes(roots: list[Any], names: Iterable[str]) -> Iterator[tuple[dict[str, Any], str]]:
    """Where these names lead from the Python modules among `roots`, as in `torch.nn.functional.silu`."""
    seen = set()
    while roots:
        if isinstance(module := roots.pop(), types.ModuleType) and module not in seen:
            seen.add(module)
            for name in filter(vars(module).__contains__, names):
                yield vars(module), name
                roots.append(vars(module)[name])


def replaced_functions(callers: Iterable[types.FunctionType]) -> list[str]:
    """The functions of PyTorch's that these name, and that something else has taken the place of."""
    return sorted(
        {
            f"{table['__name__']}.{name}"
            for caller in callers
            for table, name in _module_attributes(
                [*map(caller.__globals__.get, globals_in(caller.__code__))], _operands(caller.__code__, *_ATTRIBUTES)
            )
            if table["__name__"] in ("torch", "torch.nn.functional") and is_stand_in(table[name], name)
        }
    )


def is_stand_in(found: Any, name: str) -> bool:
    """Is this, which a module of PyTorch's holds under the name, a replacement for its function?"""
    if not callable(found) or isinstance(found, type):
        return False
    # By its globals, since `functools.wraps` gives a replacement the module of the original.
    is_torchs = inspect.isbuiltin(found) or getattr(found, "__globals__", {}).get("__package__") in (
        "torch",
        "torch.nn",
    )
    return not is_torchs or getattr(found, "__name__", None) != name


def _weakly(item: Any) -> Callable[[], Any] | None:
    try:
        return weakref.ref(item)
    except TypeError:
        return None


def _member(kind: Any, name: str) -> Any:
    """What the class stores under the name. No descriptor is run, since it may make a new object each time."""
    for base in kind.__mro__ if kind is not None else ():
        if name in (members := base.__dict__):
            return found if type(found := members[name]) is types.FunctionType else _function_of(found) or found
    return None


def _function_of(member: Any) -> types.FunctionType | None:
    """The function behind a method or a property."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, staticmethod | classmethod | types.MethodType):
        member = member.__func__
    return member if inspect.isfunction(member) else None


def globals_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals that the code reads, in its nested functions too."""
    return _operands(code, "LOAD_GLOBAL", "LOAD_NAME")


@functools.lru_cache(maxsize=8192)
def _operands(code: types.CodeType, *opnames: str) -> tuple[str, ...]:
    own = (step.argval for step in dis.get_instructions(code) if step.opname in opnames)
    inner = (name for nested in code.co_consts if inspect.iscode(nested) for name in _operands(nested, *opnames))
    return tuple(dict.fromkeys((*own, *inner)))


def rule_out(size: torch.SymInt, number: int) -> None:
    """Guard that a symbolic size, which is another number in this trace, is not this one."""
    bool(size != number)


def rule_out_empty(size: torch.SymInt) -> None:
    """Guard that a size symbol is not 0. SymPy is told that it is positive, so no comparison would add that guard."""
    from torch.utils._sympy.numbers import int_oo

    if size.node.expr.is_Symbol:
        size.node.shape_env.constrain_symbol_range(size.node.expr, 1, int_oo)


def where_size_is(size: torch.SymInt, number: int) -> Callable[[Any], Any] | None:
    """A map from symbolic numbers to their values in some call in which `size` is `number`, if one is found."""
    expression, traced = size.node.expr, size.node.shape_env.backed_var_to_val

    def all_at(common: int) -> dict[Any, int]:
        return dict.fromkeys(expression.free_symbols, common)

    # A size seldom falls as its symbols rise.
    least = bisect.bisect_left(range(1 << 20), number, lo=1, key=lambda common: int(expression.subs(all_at(common))))
    chosen = {} if size.node.hint == number else all_at(least)

    def value_of(held: Any) -> Any:
        symbolic = isinstance(held, torch.SymInt | torch.SymFloat | torch.SymBool)
        return held.node.pytype(held.node.expr.subs(chosen).xreplace(traced)) if symbolic else held

    return value_of if value_of(size) == number else None
