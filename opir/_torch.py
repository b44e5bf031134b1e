"""Every private PyTorch API that opir uses, so that a new torch release is checked in one place.

Dynamo and Inductor take a second to import, so they are imported inside the functions that need them.
"""

import contextlib
import copy
import functools
import itertools
import operator
import os
import shlex
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, fx
from torch.autograd import forward_ad
from torch.utils import _pytree

from opir.errors import OpirError

F = TypeVar("F", bound=Callable[..., Any])
OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket
tree_flatten = _pytree.tree_flatten
tree_unflatten = _pytree.tree_unflatten
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only

# Eager calls

dynamo_tracing = torch.compiler.is_dynamo_compiling
assert_later = torch._assert_async
function_mode_active = torch._C._is_torch_function_mode_enabled
no_function_modes = torch._C.DisableTorchFunction
autocast_active = torch._C._is_any_autocast_enabled
no_autocast = torch._C._DisableAutocast
add_to_all = torch._foreach_add_
scaled_mm = torch._scaled_mm
is_autograd_view = Tensor._is_view
shares_storage = torch._C._is_alias_of  # type: ignore[attr-defined]
_dispatch_modes = torch._C._len_torch_dispatch_stack
_functorch_active = torch._C._are_functorch_transforms_active
_jit_tracing = torch._C._is_tracing

# CPU builds lack these two, and never call them.
current_device: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", lambda index: torch.cuda.current_stream(index).cuda_stream
)


def allocator(device: torch.device) -> Callable[..., Tensor]:
    """`(shape, strides, dtype) -> Tensor` on the current device of this type, faster than `torch.empty`."""
    guards = torch._C._dynamo.guards
    return guards._empty_strided_cuda if device.type == "cuda" else guards._empty_strided_cpu  # type: ignore[attr-defined]


def transformed() -> bool:
    """Is a `torch.func` transform or forward-mode AD active? Only plain PyTorch has rules for those."""
    return _functorch_active() or forward_ad._current_level >= 0


def observed() -> bool:
    """Does a tracer or a transform need to see this call? It would miss a bare kernel launch."""
    return _dispatch_modes() > 0 or _jit_tracing() or _functorch_active() or forward_ad._current_level >= 0


def compiler_tracing() -> bool:
    """Is this thread traced by Dynamo or by `torch.export`? `is_compiling` also holds while another one compiles."""
    return dynamo_tracing() or (torch.compiler.is_compiling() and observed())


def autocast_state() -> Any:
    """False, or the dtype that autocast casts to on each kind of device."""
    return autocast_active() and tuple(
        torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device) for device in ("cpu", "cuda")
    )


def unobserved() -> contextlib.AbstractContextManager[Any]:
    """Hide the block from tracers and fake modes."""
    from torch.utils._python_dispatch import _disable_current_modes

    return _disable_current_modes()


def tracing_before_dispatch() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.PreDispatch)


def constant_while_tracing(function: F) -> F:
    """`torch.compiler.assume_constant_result`, without importing Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def autograd_kernel(op: OpOverload, backward: Callable[..., Any], setup_context: Callable[..., Any]) -> Any:
    """What `torch.library.register_autograd` would register: a function of the dispatch keys and the arguments."""
    from torch._library import autograd

    return autograd.make_autograd_impl(op, autograd.Info(backward, setup_context))


def schemas_of(op: OpOverload | OpOverloadPacket) -> list[torch.FunctionSchema]:
    return [op._schema] if isinstance(op, OpOverload) else list(op._schemas.values())


def op_name(op: Any) -> str | None:
    """`namespace::name` of an overload, a packet or a `torch.library.custom_op`; None for anything else."""
    if isinstance(op, torch.library.CustomOpDef):
        op = op._opoverload
    if isinstance(op, OpOverload):
        op = op.overloadpacket
    return op._qualified_op_name if isinstance(op, OpOverloadPacket) else None


def all_op_names() -> set[str]:
    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


def argument(node: fx.Node, name: str) -> Any:
    """An argument of an ATen node, whether it came by position, by keyword or by default."""
    place, formal = next((n, a) for n, a in enumerate(node.target._schema.arguments) if a.name == name)  # type: ignore[union-attr]
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, formal.default_value)


def called_op(node: fx.Node) -> Any:
    """The node's target; or, for the wrapper that makes a mutating op functional, that op."""
    return node.args[0] if getattr(node.target, "__name__", "").startswith("auto_functionalized") else node.target


def calls(node: fx.Node, op: Any) -> bool:
    """Does the node call this overload or packet?"""
    target = called_op(node)
    if isinstance(target, OpOverload) and isinstance(op, OpOverload):
        return target is op
    return node.op == "call_function" and getattr(target, "overloadpacket", target) is getattr(op, "overloadpacket", op)


# Distributed tensors. Their modules are slow to import, and until someone has done so there are none.


def dtensor_type() -> Any:
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def awaited(value: Any) -> Any:
    """The fake that the pending result of a collective stands for. Anything else is returned as it is."""
    pending = getattr(sys.modules.get("torch.distributed._functional_collectives"), "AsyncCollectiveTensor", None)
    if type(value) is not pending:
        return value
    return value.elem.detach().requires_grad_(value.requires_grad)


def local_part(tensor: Any) -> Tensor:
    """The fake whose memory a DTensor or a pending result uses on this rank; else the tensor itself."""
    return awaited(tensor._local_tensor if type(tensor) is dtensor_type() else tensor)


def converts_dtensor(node: fx.Node) -> bool:
    """Does the node call `from_local`, `to_local` or `redistribute`? Dynamo wraps them in torch 2.11."""
    wrapped = getattr(node.target, "__name__", "") in ("prim from_local", "prim_to_local", "prim_redistribute")
    return wrapped or getattr(node.target, "__qualname__", "") == "DTensor.from_local"


# Fake tensors and symbolic sizes


class NeedsGuard(Exception):
    """Code under `no_new_guards` asked a question that only the run-time sizes can answer."""


def is_fake(tensor: Tensor) -> bool:
    from torch._subclasses import fake_tensor

    return fake_tensor.is_fake(tensor)


def is_plain_fake(tensor: Tensor) -> bool:
    """Is this the fake of an ordinary strided tensor?"""
    return type(tensor) is torch._subclasses.FakeTensor and tensor.layout == torch.strided


def hint(size: Any) -> int:
    """The value that a size has in this trace. Adds no guard; a size that depends on data counts as large."""
    if not isinstance(size, torch.SymInt):
        return size
    node = size.node
    return node.hint if node.hint is not None else int(node.expr.subs(dict.fromkeys(node.expr.free_symbols, 8191)))


def values_of(constant: Tensor) -> Any:
    """The numbers in a traced graph's constant, even while a fake mode is active."""
    with unobserved():
        return getattr(constant, "constant", constant).tolist()


def fake_mode_of(values: Any) -> Any:
    """The mode of the fake tensors among `values`. A backend's own mode is not that of its graph's values."""
    from torch._subclasses.fake_tensor import FakeTensorMode, maybe_get_fake_mode

    modes = (maybe_get_fake_mode(leaf) for leaf in tree_leaves(values) if isinstance(leaf, Tensor))
    return next(filter(None, modes), None) or FakeTensorMode()


@contextlib.contextmanager
def faking(values: Any) -> Iterator[None]:
    """Compute on the fake `values` as Dynamo does, symbolic sizes included."""
    from torch._dispatch.python import enable_python_dispatcher

    with fake_mode_of(values), enable_python_dispatcher():
        yield


@contextlib.contextmanager
def no_new_guards(values: Any) -> Iterator[None]:
    """Raise `NeedsGuard` where a branch on a symbolic size would add a guard."""
    shape_env = fake_mode_of(values).shape_env
    if shape_env is None or "evaluate_sym_node" in vars(shape_env):
        yield
        return

    def evaluate(node: Any, *_: Any, **__: Any) -> Any:
        known = shape_env._maybe_evaluate_static(node.expr)
        if known is None or known.free_symbols:
            raise NeedsGuard(str(node.expr))
        return known

    shape_env.evaluate_sym_node = evaluate
    try:
        with shape_env.ignore_fresh_unbacked_symbols():
            yield
    finally:
        del shape_env.evaluate_sym_node


def certainly(condition: Any) -> bool:
    """Does `condition` hold for every value of the symbolic sizes in it? Adds no guard."""
    # An eager call is spared the import of SymPy. Dynamo gives a symbolic condition the type `bool` too.
    if not dynamo_tracing() and type(condition) is bool:
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def is_contiguous(fake: Tensor) -> bool:
    """For every value of its symbolic sizes. Adds no guard."""
    from torch._prims_common import is_contiguous_or_false

    return is_contiguous_or_false(fake)


def specialise(value: Any) -> Any:
    """The current value of a symbolic number, guarded so that another value recompiles."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    return guard_scalar(value)


def has_value(number: Any) -> bool:
    """Is this a plain number, or a symbolic one that does not depend on a tensor's data?"""
    from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

    return not free_unbacked_symbols(number)


def symbols(size: Any) -> set[Any]:
    return set(size.node.expr.free_symbols) if isinstance(size, torch.SymInt) else set()


def guards_allow(size: Any, number: int) -> bool:
    """Would what has been compiled so far be right with `number` for this symbol, whatever the others are?"""
    symbol, shape_env = size.node.expr, size.node.shape_env
    if not symbol.is_Symbol or number not in shape_env.var_to_range[symbol]:
        return False
    guards = (shape_env.replace(guard.expr) for guard in shape_env.guards)
    return all(guard.subs(symbol, number) == True for guard in guards if symbol in guard.free_symbols)  # noqa: E712


def backend_inputs(values: Sequence[Any]) -> list[Any]:
    """Stand-ins for a Dynamo graph's example values, in the fake mode that Inductor compiles under."""
    from torch._guards import TracingContext

    def stand_in(tensor: Tensor) -> Tensor:
        with TracingContext.get().fake_mode, torch.inference_mode(False), torch.enable_grad():  # type: ignore[union-attr]
            new = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
            if tensor.requires_grad and not tensor.is_leaf:
                return new.copy_(torch.empty_like(new, requires_grad=True))
            return new.requires_grad_(tensor.requires_grad)

    return [stand_in(value) if isinstance(value, Tensor) else value for value in values]


def rebuild_size(size: torch.SymInt, known: Sequence[tuple[torch.SymInt, Any]], call: Callable[..., Any]) -> Any:
    """`size` as sums and products of what stands for the `known` sizes, made by `call(function, a, b)`; or None."""
    table = {symbol.node.expr: stand_in for symbol, stand_in in known}

    def build(expression: Any) -> Any:
        if expression.is_Integer or expression in table:
            return table.get(expression) or int(expression)
        parts = [build(part) for part in expression.args] if expression.is_Mul or expression.is_Add else [None]
        function = operator.mul if expression.is_Mul else operator.add
        return None if None in parts else functools.reduce(functools.partial(call, function), parts)

    return build(size.node.expr)


def storage_id(tensor: Tensor) -> int:
    """Equal for tensors that are views of one another; works on fake tensors."""
    while torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        tensor = torch._C._functorch.get_unwrapped(tensor)
    tensor = local_part(tensor)
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def trace(function: Callable[..., Any], tensors: Sequence[Tensor]) -> fx.GraphModule:
    """The ATen graph of `function` on fake `tensors`."""
    from torch._guards import tracing
    from torch._subclasses.functional_tensor import mb_unwrap_functional_tensor
    from torch.fx.experimental.proxy_tensor import make_fx

    # AOTAutograd may be tracing the caller.
    tensors = [mb_unwrap_functional_tensor(tensor) for tensor in tensors]
    with tracing(None), unobserved(), faking(tensors):
        return make_fx(function)(*tensors)


# Dynamo


@functools.cache
def import_compiler() -> None:
    """As `torch.compile` does. Dynamo and Inductor import each other, so threads must not start at different ends."""
    torch.compile(lambda: None, backend=lambda graph, _: graph)


def let_backend_register_again(name: str) -> None:
    """Each thread that finds an entry point's backend missing loads and registers it, and a second one would raise."""
    from torch._dynamo.backends import registry

    class Backends(dict[str, Any]):
        def __contains__(self, key: object) -> bool:
            return key != name and super().__contains__(key)

    registry._COMPILER_FNS = Backends(registry._COMPILER_FNS)


def add_guard(holds: Callable[[], bool], description: str) -> None:
    """Make Dynamo recompile the frame being compiled once `holds()` is false. Does nothing outside Dynamo."""
    from torch._dynamo.guards import install_guard
    from torch._dynamo.source import GlobalStateSource
    from torch._guards import TracingContext

    def opir_guard(builder: Any, _guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _locals: holds(), [description], None)

    if TracingContext.try_get() is not None:
        install_guard(GlobalStateSource().make_guard(opir_guard))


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


def last_compiled(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """The rewritten bytecode that Dynamo last ran for `function`, callable with no guard check."""
    from torch._dynamo.eval_frame import _debug_get_cache_entry_list

    entries = _debug_get_cache_entry_list(function.__code__)  # most recently used first
    return types.FunctionType(entries[0].code, function.__globals__, closure=function.__closure__) if entries else None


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
    outer, _COMPILING.setting = _COMPILING.setting, setting
    try:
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
    before, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        yield
    finally:
        torch.compiler._is_compiling_flag = before


def is_compile_error(error: Exception) -> bool:
    return isinstance(error, torch._dynamo.exc.TorchDynamoException)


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


@functools.cache
def _size_oblivious_helpers() -> list[tuple[Any, str, Any]]:
    """Stand-ins for helpers that go wrong under `backed_size_oblivious`.

    Two guard on size 1 for any slice of columns. The third gives up on a slice that needs a guard, such as `x[:2]`.
    """
    from torch._subclasses import fake_impls

    has_overlap, compute_stride = torch._debug_has_internal_overlap, fake_impls._compute_stride

    slice_index = fake_impls._compute_slice_index

    def guarded_index(size: Any, index: Any) -> Any:
        if not has_value((size, index)):
            return slice_index(size, index)
        return (index + size if -index <= size else 0) if index < 0 else index if index <= size else size

    def overlap(tensor: Tensor) -> int:
        # `copy_` asks only to raise on an expanded target.
        if not any(map(symbols, tensor.shape)):
            return has_overlap(tensor)
        return int(
            any(
                certainly(step == 0) and hint(size) > 1
                for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
        )

    def view_strides(shape: Any, strides: Any, new_shape: Any, size_oblivious: bool = False) -> Any:
        for_all_sizes = compute_stride(shape, strides, new_shape, size_oblivious=True)
        return compute_stride(shape, strides, new_shape, size_oblivious) if for_all_sizes is None else for_all_sizes

    return [
        (torch, "_debug_has_internal_overlap", overlap),
        (fake_impls, "_compute_stride", view_strides),
        (fake_impls, "_compute_slice_index", guarded_index),
    ]


def is_static_input(node: fx.Node) -> bool:
    """Did Dynamo reach this graph input through a module, or was its address marked as fixed?"""
    marked = node.meta.get("tensor_dict", {}).get("_dynamo_static_input_type")
    return bool(marked) or isinstance(node.meta.get("example_value"), torch.nn.Parameter)


def seconds_in_dynamo() -> float:
    """Since Dynamo began on the frame being compiled."""
    from torch._dynamo.utils import get_metrics_context

    context = get_metrics_context()
    return (time.time_ns() - context._start_time_ns) / 1e9 if context.in_progress() else 0.0


def no_recompile_limit() -> contextlib.AbstractContextManager[None]:
    import torch._dynamo

    return torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)


# Inductor


def inductor_mode_options(mode: str | None) -> dict[str, Any]:
    import torch._inductor

    return dict(torch._inductor.list_mode_options(mode)) if mode else {}


def inductor_compile(graph: fx.GraphModule, inputs: Sequence[Any], patches: Mapping[str, Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    # In torch 2.11 the cache's key says whether autocast is on, but not to which dtype.
    with _in_cache_key(f"autocast={autocast_state()}"):
        return compile_fx(graph, inputs, config_patches=dict(patches))  # type: ignore[return-value]


def _in_cache_key(fact: str) -> contextlib.AbstractContextManager[None]:
    config = torch.compiler.config
    return config.patch(cache_key_tag=f"{config.cache_key_tag} {fact}")  # type: ignore[attr-defined]


@functools.cache
def shorten_inductor_log() -> None:
    """For a log line, torch 2.11 prints all that an opaque op's arguments came from, in time exponential in the depth.

    The change stays, since a backward is compiled later, and by any backend.
    """
    if torch.__version__ < "2.13":
        from torch._inductor.exc import OperatorIssue

        OperatorIssue.operator_str = staticmethod(lambda target, *_: f"  target: {target}")  # type: ignore[method-assign, assignment]


@functools.cache
def protect_cpp_builds(drop_if_damaged: Callable[[str], None]) -> None:
    """Inductor has the linker write a library in place, and later takes any file of that name for a finished one.

    So build under another name, and show each file to `drop_if_damaged` before Inductor looks for it: a kernel, or
    a probe that must load for the CPU's vector instructions to be used. The change stays, since a backward is
    compiled later.
    """
    from torch._inductor import codecache, cpp_builder, cpu_vec_isa
    from torch.utils._filelock import FileLock

    run, build_missing = cpp_builder.run_compile_cmd, codecache._worker_compile_cpp
    probe = cpu_vec_isa.VecISA.check_build

    def run_then_rename(cmd_line: str, cwd: str) -> None:
        words = shlex.split(cmd_line)
        place = words.index("-o") + 1 if "-o" in words else 0
        if not words[place].endswith((".so", ".o", ".gch")):
            return run(cmd_line, cwd)
        target = os.path.join(cwd, words[place])
        words[place] = f"{target}.{os.urandom(8).hex()}.tmp"
        run(shlex.join(words), cwd)
        return os.replace(words[place], target)

    def check(lock_path: str, names: Sequence[str]) -> None:
        with FileLock(lock_path, timeout=codecache.LOCK_TIMEOUT):  # whoever is still writing one holds this
            for name in names:
                drop_if_damaged(name)

    def check_then_build(lock_path: str, cpp_builders: Sequence[Any]) -> None:
        check(lock_path, [builder.get_target_file_path() for builder in cpp_builders])
        build_missing(lock_path, cpp_builders)

    def check_then_probe(self: Any, code: str) -> bool:
        for flags in {self._arch_flags, self.build_arch_flags()}:  # torch 2.11 names it by the first
            key, source = codecache.write(code, "cpp", cpu_vec_isa._get_isa_dry_compile_fingerprint(flags))
            check(os.path.join(codecache.get_lock_dir(), f"{key}.lock"), [source.removesuffix("cpp") + "so"])
        return probe(self, code)

    if os.name == "posix":
        cpp_builder.run_compile_cmd, codecache._worker_compile_cpp = run_then_rename, check_then_build
        cpu_vec_isa.VecISA.check_build = check_then_probe  # type: ignore[method-assign]


def is_bad_generated_file(error: BaseException) -> bool:
    """Did Inductor's C++ fail to compile, or its Python lack a function? So it goes with files that are cut short."""
    from torch._inductor.exc import CppCompileError

    return isinstance(error, CppCompileError) or (isinstance(error, AttributeError) and "compile_tasks." in str(error))


def triton_cache_folder() -> Path:
    """Where Inductor has Triton cache, in a folder for each device unless the user chose it."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(os.environ.get("TRITON_CACHE_DIR") or Path(cache_dir(), "triton"))


def forget_cache_paths() -> None:
    """Inductor remembers where each library is to be found, even one that failed."""
    from torch._inductor.utils import clear_caches

    clear_caches()


@contextlib.contextmanager
def partitioned(op_names: Sequence[str], wrap: Callable[[Any], Any]) -> Iterator[dict[str, Any]]:
    """Options under which Inductor cuts its code at these ops, and passes each partition through `wrap`."""
    from torch._inductor.utils import _unstable_customized_partition_wrapper as hook

    before, hook.wrapper = hook.wrapper, lambda function, _: wrap(function)
    try:
        yield {"graph_partition": True, "custom_should_partition_ops": list(op_names)}
    finally:
        hook.wrapper = before


def with_post_grad(patches: Mapping[str, Any], run: Callable[[fx.Graph], None], key: str | None) -> dict[str, Any]:
    """Inductor options that also call `run` on each functional ATen graph. `key` stands for `run` in cache keys."""
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    option = "post_grad_custom_post_pass"
    theirs = tree_leaves(patches.get(option, getattr(config, option)) or [])

    class Hook(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            for graph_pass in (run, *theirs):
                graph_pass(graph)

        def uuid(self) -> Any:
            keys = (key, *(other.uuid() if isinstance(other, CustomGraphPass) else None for other in theirs))
            return None if None in keys else keys

    return {**patches, option: Hook()}


@contextlib.contextmanager
def no_graph_caches() -> Iterator[None]:
    import torch._functorch.config
    import torch._inductor.config

    with torch._functorch.config.patch(enable_autograd_cache=False), torch._inductor.config.patch(fx_graph_cache=False):
        yield


# CUDA graphs


def version(tensor: Tensor) -> int:
    return tensor._version


def addresses_are(values: list[Any], addresses: list[int | None], places: list[int]) -> bool:
    return torch._C._tensors_data_ptrs_at_indices_equal(values, addresses, places)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In one launch where their dtypes and layouts allow."""
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    elif targets:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


def unowned_view(tensor: Tensor) -> Tensor:
    """The same memory, which the allocator may hand out again all the same."""
    storage = tensor.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    with torch.inference_mode(False):
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return view.set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]


_FAILED_GRAPHS: list[torch.cuda.CUDAGraph] = []


def end_failed_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> Any:
    """Do what `capture_end` skips when it raises, and return the pool for the next capture."""
    device = torch.cuda.current_device()
    with contextlib.suppress(RuntimeError):  # a later torch has left the pool by itself
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)
        # Torch 2.11's allocator of pinned memory cannot be told. It refuses the pool for good, and points at the graph.
        pool = torch.cuda.graph_pool_handle()
        _FAILED_GRAPHS.append(graph)
    # A whole capture takes the random generator out of the failed one.
    empty = torch.cuda.CUDAGraph()
    empty.capture_begin(capture_error_mode="thread_local")
    empty.capture_end()
    return pool


@contextlib.contextmanager
def no_autocast_cache() -> Iterator[None]:
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def keeps_address(tensor: Tensor) -> None:
    """Have the graphs that take this tensor use it where it lies, as they do a weight."""
    from torch._dynamo import mark_static_address

    mark_static_address(tensor, guard=False)


# Modules


class ModuleWithFixedDtypes(torch.nn.Module):
    """`.to(dtype)`, `.half()` and the like leave the parameters in `fixed_dtypes` as they are. A move moves them."""

    fixed_dtypes: tuple[str, ...] = ()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        fixed = {id(getattr(self, name)) for name in self.fixed_dtypes}

        def convert(tensor: Tensor) -> Tensor:
            if id(tensor) in fixed and (trial := fn(tensor.new_empty(0))).dtype != tensor.dtype:
                return tensor.to(trial.device)
            return fn(tensor)

        return super()._apply(convert, recurse)


class ModuleThatSeesConversions(torch.nn.Module):
    def after_conversion(self, before: Mapping[str, Any]) -> None:
        """Called after `.to(...)`, `.half()`, `.to_empty(...)` and the like, with the buffers that they replaced."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = dict(self._buffers)
        super()._apply(fn, recurse)
        self.after_conversion(before)
        return self


def has_hooks(module: torch.nn.Module) -> bool:
    tables = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
    return any(getattr(module, table) for table in tables)


def hooks(root: torch.nn.Module) -> Iterator[Callable[..., Any]]:
    """The hooks that run before or after the `forward` of `root` and its submodules."""
    yield from torch.nn.modules.module._global_forward_pre_hooks.values()
    yield from torch.nn.modules.module._global_forward_hooks.values()
    for module in root.modules():
        yield from module._forward_pre_hooks.values()
        yield from module._forward_hooks.values()


def fake_like(fake: Any) -> Tensor:
    """A new fake with this one's shape, strides and dtype. It is many times faster than asking the fake mode."""
    from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

    mode = fake.fake_mode
    unguarded = mode.shape_env.suppress_guards() if mode.shape_env else contextlib.nullcontext()
    with in_kernel_invocation_manager(mode), unguarded:
        memory = torch.empty_strided(fake.shape, fake.stride(), dtype=fake.dtype, device="meta")
    return FakeTensor(mode, memory, fake.device)
