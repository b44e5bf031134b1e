"""Dynamo: its guards, its compiled code and its settings."""

import contextlib
import copy
import functools
import itertools
import threading
import time
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from opir._torch.eager import F
from opir._torch.inductor import _in_cache_key, inductor_mode_options
from opir._torch.patches import _size_oblivious_helpers
from opir.errors import OpirError


@functools.cache
def import_compiler() -> None:
    """As `torch.compile` does. Dynamo and Inductor import each other, so threads must not start at different ends."""
    torch.compile(lambda: None, backend=lambda graph, _: graph)


def add_guard(holds: Callable[[], bool], description: str) -> None:
    """Make Dynamo recompile the frame being compiled once `holds()` is false. Does nothing outside Dynamo."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import TracingContext

    def opir_guard(builder: Any, _guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _locals: holds(), [description], None)

    if TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(opir_guard))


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


@contextlib.contextmanager
def forgetting_compiles() -> Iterator[None]:
    """Afterwards, each function that this thread compiled within has no graphs, and all of its recompiles left.

    PyTorch crashes if another thread is in such a function, or waits to compile it.
    """
    from torch._dynamo import convert_frame, reset_code, utils

    frames: list[types.CodeType] = []
    thread, tracebacks = threading.get_ident(), utils.get_metrics_context()._edits
    earlier = len(tracebacks)

    def note(code: types.CodeType, _: types.CodeType) -> None:
        if threading.get_ident() == thread:
            frames.append(code)

    with convert_frame.compile_lock:  # a compile loops over the hooks
        hook = convert_frame.register_bytecode_hook(note)  # type: ignore[arg-type]
    try:
        yield
    finally:
        with convert_frame.compile_lock:
            hook.remove()
            # As last owners of the rewritten code, they would free it under a lock that can deadlock with the GIL.
            del tracebacks[earlier:]
            for code in frames:
                reset_code(code)


def follow_graph_breaks() -> None:
    """On torch 2.11, `fullgraph` calls that overlap on two threads can leave Dynamo skipping what follows a break."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_eval_frame_override"):
        frames.set_eval_frame_override(frames._EvalFrameOverride.NONE)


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


def compiled_versions(function: Callable[..., Any]) -> dict[int, Callable[..., Any]]:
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


class _Compiling(threading.local):
    def __init__(self) -> None:
        self.setting: Callable[[], contextlib.AbstractContextManager[None]] | None = None


_COMPILING, _UNDO = _Compiling(), contextlib.ExitStack()


def _on_compile_start(_: Any) -> None:
    if _COMPILING.setting:
        _UNDO.enter_context(_COMPILING.setting())


def call_compiled(compiled: Callable[..., Any], args: Sequence[Any], setting: Callable[[], Any]) -> Any:
    """Call it, and if that makes Dynamo compile, have it do so within `setting()`. Other calls pay nothing for it."""
    callbacks = torch._dynamo.callback_handler
    if _on_compile_start not in callbacks.start_callbacks:  # `torch.compiler.reset` drops them
        # The end first, so that no thread starts what would not be undone.
        callbacks.register_end_callback(lambda _: _UNDO.close())
        callbacks.register_start_callback(_on_compile_start)
    outer = _COMPILING.setting
    try:
        _COMPILING.setting = setting
        return compiled(*args)
    except Exception as error:
        # Dynamo wraps what a backend raises.
        if isinstance(inner := getattr(error, "inner_exception", None), OpirError):
            raise inner from None
        raise
    finally:
        _COMPILING.setting = outer


@contextlib.contextmanager
def marked_as_compiling() -> Iterator[None]:
    """As torch 2.13 does itself. Unmarked, a backend's FX tracing makes other threads' compiled functions raise."""
    before = torch.compiler._is_compiling_flag
    try:
        torch.compiler._is_compiling_flag = True
        yield
    finally:
        torch.compiler._is_compiling_flag = before


@contextlib.contextmanager
def settings_survive_interrupt() -> Iterator[None]:
    """A compile changes many of PyTorch's settings for a while, and an interrupt can skip the undoing of one."""
    import torch._dynamo
    import torch._functorch.config
    import torch._inductor.config

    configs: list[Any] = [torch._dynamo.config, torch._functorch.config, torch._inductor.config, torch.compiler.config]
    before = [config.get_config_copy() for config in configs]
    try:
        yield
    except (KeyboardInterrupt, SystemExit):
        for config, settings in zip(configs, before, strict=True):
            for name, held in config.get_config_copy().items():
                if held != settings[name]:
                    setattr(config, name, settings[name])
        raise


def is_compile_error(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


def is_tracing_error(error: Exception) -> bool:
    """Did Dynamo refuse the code itself, before any backend ran?"""
    return isinstance(error, torch._dynamo.exc.Unsupported | torch._dynamo.exc.UserError)


@contextlib.contextmanager
def varying(dims: Sequence[tuple[Tensor, int]], oblivious: bool) -> Iterator[None]:
    """Have a compile within the block treat these dimensions as dynamic: if `oblivious`, at sizes 0 and 1 too."""
    from unittest import mock

    from torch._dynamo import maybe_mark_dynamic
    from torch.fx.experimental import _config

    with contextlib.ExitStack() as undo:
        undo.enter_context(_config.patch(backed_size_oblivious=oblivious))  # type: ignore[attr-defined]
        undo.enter_context(torch._dynamo.config.patch(record_runtime_overhead=False))  # profiler marks on each call
        # A cached graph brings its guards along, and PyTorch's key does not cover that setting.
        undo.enter_context(_in_cache_key(f"oblivious={oblivious}"))
        for owner, name, stand_in in _size_oblivious_helpers() if oblivious else ():
            undo.enter_context(mock.patch.object(owner, name, stand_in))
        for tensor, dim in dims:
            marks = {name: copy.copy(held) for name, held in vars(tensor).items() if isinstance(held, set)}
            undo.enter_context(mock.patch.dict(vars(tensor), marks))
            maybe_mark_dynamic(tensor, dim)
        yield


def is_static_input(node: fx.Node) -> bool:
    """Did Dynamo reach this graph input through a module, or was its address marked as fixed?"""
    marked = node.meta.get(_STATIC) or node.meta.get("tensor_dict", {}).get(_STATIC)
    return bool(marked) or isinstance(node.meta.get("example_value"), torch.nn.Parameter)


_STATIC = "_dynamo_static_input_type"


def alignment_checked(graph: fx.Graph) -> contextlib.AbstractContextManager[None]:
    """Have Inductor, within the block, check the alignment of the graph's weights at each call, as of other inputs.

    Its GPU kernels take a static input to stay 16-byte aligned, and nothing guards that. So the marks are moved to
    where only `is_static_input` finds them. Inductor then runs on an aligned copy of a weight that needs one.
    """
    for node in graph.find_nodes(op="placeholder"):
        if _STATIC in (marks := node.meta.get("tensor_dict", {})):
            node.meta["tensor_dict"] = marks = dict(marks)
            node.meta[_STATIC] = marks.pop(_STATIC)
    return _in_cache_key("alignment checked")


def has_own_cudagraphs(mode: str | None, options: Mapping[str, Any] | None) -> bool:
    """Do these arguments of `torch.compile` ask Inductor for CUDA graphs?"""
    from torch._inductor import config

    return bool({**inductor_mode_options(mode), **(options or {})}.get("triton.cudagraphs", config.triton.cudagraphs))


def seconds_in_dynamo() -> float:
    """Since Dynamo began on the frame being compiled."""
    from torch._dynamo.utils import get_metrics_context

    context = get_metrics_context()
    return (time.time_ns() - context._start_time_ns) / 1e9 if context.in_progress() else 0.0


def no_recompile_limit() -> contextlib.AbstractContextManager[None]:
    import torch._dynamo

    return torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)
