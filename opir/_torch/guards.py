"""Guards on what Dynamo takes for granted."""

import bisect
import contextlib
import functools
import inspect
import re
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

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
        known = {found[1] for guard, _ in guarded if (found := _GLOBAL_SOURCE.match(guard.name))}
        unchanged = _code_check([value for _, value in guarded], traced, known)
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


def _code_check(values: list[Any], traced: set[types.CodeType], known: set[str]) -> Callable[[Any], bool]:
    """A check of the traced methods of these values' classes, and of the callables that traced code names.

    Dynamo guards the `known` globals itself. All is held weakly, since the collector cannot see into a guard.
    """
    methods, callables, codes = [], [], []
    pending = [value for value in values if type(value) is types.FunctionType]
    for kind in {value if isinstance(value, type) else type(value) for value in values}:
        for name in {name for base in kind.__mro__ for name in vars(base)}:
            functions = [_function_of(vars(base).get(name)) for base in kind.__mro__]
            was_traced = any(function and function.__code__ in traced for function in functions)
            if was_traced or (name == "__call__" and issubclass(kind, torch.nn.Module)):
                # A base's method may have run through `super()`.
                owners = [base for base, function in zip(kind.__mro__, functions, strict=True) if function]
                methods += [(owner, name) for owner in (kind, *owners)]
                pending += filter(None, functions)
    seen = set()
    while pending:
        if (function := pending.pop()) in seen or function.__code__ not in traced:
            continue
        seen.add(function)
        codes.append((weakref.ref(function), function.__code__))
        scope = function.__globals__
        for name in names_in(function.__code__):
            if name not in known and callable(found := scope.get(name)):
                with contextlib.suppress(TypeError):  # it has no weak references
                    callables.append((scope, name, weakref.ref(found)))
                pending += [found] if inspect.isfunction(found) else []
    bound = [
        (weakref.ref(kind), name, weakref.ref(method))
        for kind, name in set(methods)
        if (method := _function_of(getattr(kind, name, None)))
    ]
    callables = list({(id(entry[0]), entry[1]): entry for entry in callables}.values())

    def unchanged(_locals: Any) -> bool:
        for kind, name, function in bound:
            if (found := getattr(kind(), name, None)) is not function() and _function_of(found) is not function():
                return False
            if function() is None:
                return False
        for scope, name, held in callables:
            if scope.get(name, scope) is not held():
                return False
        return all(getattr(function(), "__code__", code) is code for function, code in codes)

    return unchanged


def _function_of(member: Any) -> types.FunctionType | None:
    """The function behind a method or a property."""
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, staticmethod | classmethod | types.MethodType):
        member = member.__func__
    return member if inspect.isfunction(member) else None


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> tuple[str, ...]:
    """The globals and attributes that the code names, in its nested functions too."""
    inner = (name for constant in code.co_consts if inspect.iscode(constant) for name in names_in(constant))
    return tuple(dict.fromkeys((*code.co_names, *inner)))


def no_guard_shortcuts() -> contextlib.AbstractContextManager[None]:
    """Guards made within the block look at each tensor, even one in a dictionary that has not been assigned to."""
    return torch._dynamo.config.patch(
        skip_tensor_guards_with_matching_dict_tags=False, use_recursive_dict_tags_for_guards=False
    )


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


@contextlib.contextmanager
def separate_fake_mode() -> Iterator[None]:
    """Within the block, new tensors are fakes of fixed sizes that have nothing to do with the compile in progress."""
    from torch._guards import tracing
    from torch._subclasses.fake_tensor import FakeTensorMode

    with tracing(None), FakeTensorMode(), torch.no_grad():
        yield


def sizes_are_oblivious() -> bool:
    """Is the compile in progress taking its dynamic sizes not to be 0 or 1, without a guard?"""
    from torch.fx.experimental import _config

    return _config.backed_size_oblivious


def implementations(op: Any) -> list[Callable[..., Any]]:
    """The Python functions behind an op that `torch.library.custom_op` made. Those of other ops cannot be found."""
    from torch._library.custom_ops import OPDEFS

    definition = OPDEFS.get(op)
    return [definition._init_fn, *definition._backend_fns.values()] if definition else []
