"""Whatever changes how PyTorch itself behaves, apart from its handling of sizes, which is in `size_patches.py`.

Each change ends with the call of opir's that needs it, except `pin_triton_cache` and `protect_cpp_builds`. One that
replaces a function of PyTorch's is made only in the releases that it is known to fit, and the others go without what it
gives.
"""

import collections
import contextlib
import functools
import os
import random
import shlex
import sys
import threading
import traceback
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch

from opir._torch.dynamo import enters_compiled_code
from opir.errors import OpirError

_RELEASE = tuple(map(int, torch.__version__.split(".")[:2]))
_NEWEST_KNOWN = (2, 14)
_LOCK = threading.Lock()
_REGISTERING: set[int] = set()
"""The threads that have loaded the entry point's backend, and have yet to register it."""
_SETTINGS: dict[int, Callable[[], Any]] = {}
"""For each thread that is in `call_compiled`, what it wants a compile to run within."""
_UNDO = contextlib.ExitStack()


@contextlib.contextmanager
def _replaced(owner: Any, name: str, stand_in: Any) -> Iterator[None]:
    original = vars(owner)[name]
    try:
        setattr(owner, name, stand_in)
        yield
    finally:
        setattr(owner, name, original)


def excuse_next_registration() -> None:
    """Let this thread register the backend that it is loading, even if another thread does so first.

    Each thread that finds an entry point's backend missing loads and registers it, and the second one would raise.
    """
    from torch._dynamo.backends import registry

    class Backends(collections.ChainMap[str, Any]):
        def __contains__(self, name: object) -> bool:
            return threading.get_ident() not in _REGISTERING and super().__contains__(name)

        def __setitem__(self, name: str, backend: Any) -> None:
            with _LOCK:
                super().__setitem__(name, backend)
                _REGISTERING.discard(threading.get_ident())
                if not _REGISTERING:
                    registry._COMPILER_FNS = self.maps[0]  # type: ignore[assignment]

    if _RELEASE <= _NEWEST_KNOWN and registry.lookup_backend.__code__ in _running(sys._getframe()):
        with _LOCK:
            if not _REGISTERING:
                registry._COMPILER_FNS = Backends(registry._COMPILER_FNS)  # type: ignore[assignment]
            _REGISTERING.add(threading.get_ident())


def _running(*frames: types.FrameType) -> list[types.CodeType]:
    """The code of these frames and of all their callers."""
    return [caller.f_code for frame in frames for caller, _ in traceback.walk_stack(frame)]


def call_compiled(compiled: Callable[..., Any], args: Sequence[Any], setting: Callable[[], Any]) -> Any:
    """Call it, and if that makes Dynamo compile, have it do so within `setting()`, which other calls do not pay for."""
    callbacks, thread = torch._dynamo.callback_handler, threading.get_ident()
    outer = _SETTINGS.get(thread)
    try:
        with _LOCK:
            _SETTINGS[thread] = setting
            if _on_compile_start not in callbacks.start_callbacks:
                # The end first, so that no thread starts what would not be undone.
                callbacks.register_end_callback(_on_compile_end)
                callbacks.register_start_callback(_on_compile_start)
        return compiled(*args)
    except Exception as error:
        # Dynamo wraps what a backend raises.
        if isinstance(inner := getattr(error, "inner_exception", None), OpirError):
            raise inner from None
        raise
    finally:
        with _LOCK:
            _SETTINGS.pop(thread, None)
            if outer:
                _SETTINGS[thread] = outer
            # `torch.compiler.reset` may have dropped the callbacks.
            if not _SETTINGS and _on_compile_start in callbacks.start_callbacks:
                callbacks.remove_start_callback(_on_compile_start)
                callbacks.remove_end_callback(_on_compile_end)
                _UNDO.close()  # Dynamo reports no end while another thread compiles a backward


def _on_compile_start(_: Any) -> None:
    if setting := _SETTINGS.get(threading.get_ident()):
        _UNDO.enter_context(setting())


def _on_compile_end(_: Any) -> None:
    _UNDO.close()


@contextlib.contextmanager
def following_graph_breaks() -> Iterator[None]:
    """On torch 2.11, `fullgraph` calls that overlap on two threads can leave Dynamo skipping what follows a break."""
    frames: Any = torch._C._dynamo.eval_frame
    with contextlib.ExitStack() as undo:
        if _RELEASE < (2, 13) and hasattr(frames, "set_eval_frame_override"):
            # A compiled call that is still running puts back what it found, and must have the last word.
            is_idle = not any(map(enters_compiled_code, _running(*sys._current_frames().values())))
            before = frames.set_eval_frame_override(frames._EvalFrameOverride.NONE)
            if is_idle:
                undo.callback(frames.set_eval_frame_override, before)
        yield


@contextlib.contextmanager
def marked_as_compiling() -> Iterator[None]:
    """Set the flag behind `torch.compiler.is_compiling` within the block, as torch 2.13 does itself.

    Without it, a backend's FX tracing makes other threads' compiled functions raise.
    """
    with _replaced(torch.compiler, "_is_compiling_flag", True) if _RELEASE < (2, 13) else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def short_inductor_log() -> Iterator[None]:
    """Shorten a log line in which torch 2.11 prints all that an opaque op's arguments came from.

    Writing it takes time exponential in the graph's depth.
    """
    from torch._inductor import exc

    short = staticmethod(lambda target, *_: f"  target: {target}")
    with _replaced(exc.OperatorIssue, "operator_str", short) if _RELEASE < (2, 13) else contextlib.nullcontext():
        yield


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


@contextlib.contextmanager
def partitioned(op_names: Sequence[str], wrap: Callable[[Any], Any]) -> Iterator[dict[str, Any]]:
    """Options under which Inductor splits its code at these ops, and passes each partition through `wrap`."""
    from torch._inductor.utils import _unstable_customized_partition_wrapper as hook

    before, hook.wrapper = hook.wrapper, lambda function, _: wrap(function)
    try:
        yield {"graph_partition": True, "custom_should_partition_ops": list(op_names)}
    finally:
        hook.wrapper = before


def _in_cache_key(text: str) -> contextlib.AbstractContextManager[None]:
    config = torch.compiler.config
    return config.patch(cache_key_tag=f"{config.cache_key_tag} {text}")  # type: ignore[attr-defined]


@contextlib.contextmanager
def no_graph_caches() -> Iterator[None]:
    import torch._functorch.config
    import torch._inductor.config

    with torch._functorch.config.patch(enable_autograd_cache=False), torch._inductor.config.patch(fx_graph_cache=False):
        yield


def bundling(wanted: bool) -> contextlib.AbstractContextManager[None]:
    """If `wanted`, what Inductor compiles within the block can be saved with its kernels."""
    import torch._functorch.config

    settings = {"bundled_autograd_cache": True, "bypass_autograd_cache_key": True}
    return torch._functorch.config.patch(settings if wanted else {})


@contextlib.contextmanager
def between_compiles() -> Iterator[None]:
    """Wait for another thread's compile, which changes settings and functions for the whole process."""
    from torch._dynamo.convert_frame import compile_lock

    with compile_lock:
        yield


@contextlib.contextmanager
def sound_cache_keys(digests: Mapping[str, str]) -> Iterator[None]:
    """Keep PyTorch's caches from serving another graph's code to a compile under `bundling`.

    They know a torch op by its name alone, so its digest joins the key. A graph that they cannot hash gets a random
    key, which would repeat: Dynamo restores Python's generator after each compile, and programs seed it.
    """
    from torch._functorch._aot_autograd import autograd_cache

    keyed = _in_cache_key(repr(sorted(digests.items()))) if digests else contextlib.nullcontext()
    with between_compiles(), keyed, _replaced(autograd_cache, "random", random.SystemRandom()):
        yield


def no_guard_shortcuts() -> contextlib.AbstractContextManager[None]:
    """Guards made within the block look at each tensor, even one in a dictionary that has not been assigned to."""
    return torch._dynamo.config.patch(
        skip_tensor_guards_with_matching_dict_tags=False, use_recursive_dict_tags_for_guards=False
    )


@contextlib.contextmanager
def thorough_guards() -> Iterator[None]:
    """Make a trace within the block guard what Dynamo takes for granted, so that it may be saved.

    That is: that a global and an argument's attribute are the same object; that a key is absent, where the code has
    caught the `KeyError`, as `os.environ.get` does; and the environment that `os.getenv` reads.
    """
    if _RELEASE > _NEWEST_KNOWN:
        yield
        return
    from torch._dynamo import symbolic_convert
    from torch._dynamo.variables import builder
    from torch._dynamo.variables.dicts import ConstDictVariable

    make_guard, look_up = builder.make_dupe_guard, ConstDictVariable.getitem_const_raise_exception_if_absent
    is_stdlib = symbolic_convert.is_stdlib

    def guard_shared(source: Any, first: Any) -> Any:
        noted = functools.partial(opir_shared_object, source_b=first) if first and first != source else None
        return make_guard(source, first) or noted

    def opir_shared_object(_builder: Any, _guard: Any, source_b: Any) -> None:
        """Only `_questions` reads it."""

    def guard_absent(table: Any, tracer: Any, key: Any) -> Any:
        if key not in table:
            table.install_dict_contains_guard(tracer, [key])
        return look_up(table, tracer, key)

    with (
        _replaced(builder, "make_dupe_guard", guard_shared),
        _replaced(ConstDictVariable, look_up.__name__, guard_absent),
        _replaced(symbolic_convert, "is_stdlib", lambda module: module is not os and is_stdlib(module)),
    ):
        yield


def no_recompile_limit() -> contextlib.AbstractContextManager[None]:
    import torch._dynamo

    return torch._dynamo.config.patch(recompile_limit=1 << 20, accumulated_recompile_limit=1 << 20)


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


def pin_triton_cache() -> None:
    """Set `TRITON_CACHE_DIR`, unless the user has, as Inductor does when it loads its first Triton kernel.

    Kernels that are launched before then now use that folder too. The change stays, since Triton reads the variable at
    each kernel's first launch, which may come at any later time and on any thread.
    """
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    os.environ.setdefault("TRITON_CACHE_DIR", triton_cache_dir(0))


@functools.cache
def protect_cpp_builds(drop_if_damaged: Callable[[str], None]) -> None:
    """Inductor has the linker write a library in place, and later takes any file of that name for a finished one.

    So build under another name, and show each file to `drop_if_damaged` before Inductor looks for it: a kernel, or
    a probe that must load for the CPU's vector instructions to be used. The change stays, since a backward is
    compiled later.
    """
    if os.name != "posix" or _RELEASE > _NEWEST_KNOWN:
        return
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

    cpp_builder.run_compile_cmd, codecache._worker_compile_cpp = run_then_rename, check_then_build
    cpu_vec_isa.VecISA.check_build = check_then_probe  # type: ignore[method-assign]
