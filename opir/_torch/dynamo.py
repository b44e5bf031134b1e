"""Dynamo: its guards, its compiled code and its settings."""

import contextlib
import functools
import itertools
import time
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from opir._torch.eager import F


@functools.cache
def import_compiler() -> None:
    """Import Dynamo and Inductor as `torch.compile` does.

    They import each other, so threads must not start at different ends.
    """
    torch.compile(lambda: None, backend=lambda graph, _: graph)


def add_guard(holds: Callable[[], bool], description: str) -> None:
    """Make Dynamo recompile the frame being compiled once `holds()` is false. Does nothing outside Dynamo."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import TracingContext

    def opir_guard(builder: Any, _guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _locals: holds(), [description], None)

    opir_guard.holds = holds  # type: ignore[attr-defined]
    if TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(opir_guard))


def added_guards() -> list[Callable[[], bool]]:
    """What `add_guard` has been given in the compile in progress."""
    from torch._guards import TracingContext

    made: Any = [guard.create_fn for guard in TracingContext.get().guards_context.dynamo_guards]
    return [function.holds for function in made if hasattr(function, "holds")]


@contextlib.contextmanager
def following_modes() -> Iterator[Callable[[Any], bool]]:
    """Gives a function to call on a graph's nodes in turn. If one switches grad mode or autocast, it does so too."""
    from torch.amp.autocast_mode import _enter_autocast, _exit_autocast

    entered = []

    def follow(node: Any) -> bool:
        if node.target is torch._C._set_grad_enabled:
            node.target(*node.args)
        elif node.target is _enter_autocast:
            entered.append(_enter_autocast(*node.args))
        elif node.target is _exit_autocast and entered:
            _exit_autocast(entered.pop())
        return node.target in (torch._C._set_grad_enabled, _enter_autocast, _exit_autocast)

    with torch.set_grad_enabled(torch.is_grad_enabled()):
        try:
            yield follow
        finally:
            for autocast in reversed(entered):
                _exit_autocast(autocast)


def calls_user_code(module: str) -> bool:
    """Do this module's functions stand in a graph for a user's, such as a hook or an autograd function?"""
    return module.startswith(("torch._dynamo", "torch.autograd.function"))


def mark_dynamic(tensor: torch.Tensor, dims: list[int]) -> None:
    """A compile fails if it fixes one of these sizes."""
    torch._dynamo.mark_dynamic(tensor, dims)


def assume_equal(sizes: Sequence[int], others: Sequence[int]) -> None:
    """In traced code: give these sizes the same symbols."""
    for size, other in zip(sizes, others, strict=True):
        torch._check(size == other)


def assume_several(*sizes: int) -> None:
    """In traced code: these sizes are neither 0 nor 1."""
    for size in sizes:
        torch._check(size >= 2)


def branch_on_sizes() -> str | None:
    """Where the Python code being compiled has branched on a dynamic size, if it has."""
    from torch._guards import TracingContext

    for guard in TracingContext.get().fake_mode.shape_env.guards:  # type: ignore[union-attr]
        if "_dynamo" in (place := str(guard.sloc.framework_loc)) and "evaluate_expr" in place:
            return str(guard.sloc.maybe_user_loc)
    return None


def traced_code() -> Sequence[Any]:
    """The code objects that Dynamo traced for the graph being compiled."""
    from torch._guards import TracingContext

    context = TracingContext.try_get()
    return tuple(context.traced_code) if context else ()


def compiled_parts(compiled: Any) -> tuple[Any, Any]:
    """The backend and the original callable behind the result of `torch.compile`; `(None, None)` for anything else."""
    from torch._dynamo.eval_frame import OptimizedModule

    original: Any
    if isinstance(compiled, OptimizedModule):
        wrapper, original = compiled.forward, compiled._orig_mod
    elif isinstance(compiled, torch.nn.Module):
        wrapper, original = compiled._compiled_call_impl or compiled.forward, compiled
    else:
        wrapper, original = compiled, getattr(compiled, "_torchdynamo_orig_callable", None)
    cells = (cell.cell_contents for cell in getattr(wrapper, "__closure__", None) or () if is_filled(cell))
    backend = next((held.callback for held in cells if hasattr(held, "enter_exit_hooks")), None)
    while backend is not None and not hasattr(backend, "compiler_fn"):
        backend = getattr(backend, "_torchdynamo_orig_backend", None)
    return (backend.compiler_fn, original) if backend else (None, None)


def is_filled(cell: Any) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def with_own_code(function: F) -> F:
    """A copy that Dynamo takes for another function, with its own compiled graphs and allowance of recompiles."""
    code = function.__code__.replace(co_name=f"{function.__code__.co_name}_{next(_COPIES)}")
    return types.FunctionType(code, function.__globals__, closure=function.__closure__)  # type: ignore[return-value]


_COPIES = itertools.count()


def compiled_for(function: Callable[..., Any], *args: Any) -> Callable[..., Any] | None:
    """Dynamo's rewritten `function` whose guards hold for these arguments, callable with no guard check.

    The order of Dynamo's entries says nothing of which one ran last, since a process can turn its reordering off.
    """
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list

    given = dict(zip(function.__code__.co_varnames, args, strict=False))
    for entry in _debug_get_cache_entry_list(function.__code__):
        if entry.code is not None and entry.guard_manager.check(given):
            return types.FunctionType(entry.code, function.__globals__, closure=function.__closure__)
    return None


def compiled_versions(function: Callable[..., Any]) -> dict[int, Any]:
    """All of Dynamo's rewritten forms of `function`, by the identity of their code."""
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list

    codes = [entry.code for entry in _debug_get_cache_entry_list(function.__code__) if entry.code is not None]
    return {id(code): types.FunctionType(code, function.__globals__, closure=function.__closure__) for code in codes}


def enters_compiled_code(code: types.CodeType) -> bool:
    """Is it the wrapper that `torch.compile` puts around a function?"""
    return code.co_name == "compile_wrapper"


def is_internal(kind: type) -> bool:
    """Is the class part of PyTorch's machinery, such as an op or a compiler's context?"""
    return kind.__module__.startswith("torch._")


def is_compile_error(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def is_tracing_error(error: Exception) -> bool:
    """Did Dynamo refuse the code itself, before any backend ran?"""
    return isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError)


def seconds_in_dynamo() -> float:
    """Since Dynamo began on the frame being compiled."""
    from torch._dynamo.utils import get_metrics_context

    context = get_metrics_context()
    return (time.time_ns() - context._start_time_ns) / 1e9 if context.in_progress() else 0.0
