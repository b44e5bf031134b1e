"""Taking what Dynamo and Inductor have made to another process."""

import builtins
import importlib
import inspect
import marshal
import os
import pickle
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import fx

from opir._torch.guards import globals_in
from opir._torch.ops import is_dispatched, is_traced_through, overloads_of, torch_op_named
from opir._torch.patches import _NEWEST_KNOWN, _RELEASE

_WITHOUT_EFFECT = re.compile(r"cache|worker|compile_threads|_dir(_root)?$|^trace\.|(^|[._])log_|recompile_limit")


class CannotSave(Exception):
    """A start cannot be saved. The message says why."""


@attrs.frozen
class Rewritten:
    """Dynamo's bytecode for a function. It gathers a graph's inputs, calls that, and replays the side effects."""

    code: types.CodeType
    scope: Mapping[str, Any]
    graph_name: str

    @classmethod
    def of(cls, function: Any, graph_name: str) -> "Rewritten":
        # Of a copy, since the answer is cached, and Dynamo frees the graph only when its own code goes.
        names = set(globals_in(function.__code__.replace())) & function.__globals__.keys() - {graph_name}
        return cls(function.__code__, {name: function.__globals__[name] for name in names}, graph_name)

    def calling(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        return types.FunctionType(self.code, {**self.scope, self.graph_name: graph, "__builtins__": builtins})

    def __reduce__(self) -> tuple[Any, ...]:
        return Rewritten, (SavedCode(self.code), saved_scope(self.scope), self.graph_name)


def graph_name(graph: fx.GraphModule) -> str:
    """The global under which the rewritten bytecode calls this graph."""
    return str(graph.meta["backend_id"])


@attrs.frozen
class _Call:
    """A stand-in that unpickles as the result of a call."""

    function: Callable[..., Any]
    args: tuple[Any, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return self.function, self.args


@attrs.frozen
class SavedCode:
    """A stand-in that unpickles as a code object. Dynamo's constants include some that `marshal` does not take."""

    code: types.CodeType

    def __reduce__(self) -> tuple[Any, ...]:
        constants = tuple(SavedCode(held) if type(held) is types.CodeType else held for held in self.code.co_consts)
        return _code, (marshal.dumps(self.code.replace(co_consts=())), constants)


def _code(marshalled: bytes, constants: tuple[Any, ...]) -> Any:
    return marshal.loads(marshalled).replace(co_consts=constants)


def saved_scope(scope: Mapping[str, Any]) -> dict[str, Any]:
    """Globals that unpickle as the other process's own modules, classes and functions."""

    def saved(name: str, held: Any) -> Any:
        if held is vars(builtins):
            return _Call(vars, (saved(name, builtins),))
        if isinstance(held, types.ModuleType) and sys.modules.get(held.__name__) is held:
            return _Call(_module, (held.__name__,))
        if isinstance(held, type | types.FunctionType | types.BuiltinFunctionType):
            return held
        raise CannotSave(f"the trace refers to a {type(held).__name__} that no other process can find ({name})")

    return {name: saved(name, held) for name, held in scope.items()}


def _module(name: str) -> types.ModuleType:
    """Tracing imports some of PyTorch's. Another program's modules are not run."""
    is_lazy = name.partition(".")[0] in ("torch", "transformers", "opir", *sys.stdlib_module_names)
    return importlib.import_module(name) if is_lazy else sys.modules[name]


def dynamo_is_on() -> bool:
    """Does `torch.compile` run the graphs that it has?"""
    now = torch._dynamo.eval_frame._stance
    return now.stance in ("default", "fail_on_recompile", "eager_on_recompile") and now.backend is None


def until_reset() -> Callable[[], bool]:
    """A check that holds until `torch.compiler.reset` is called."""
    from torch._dynamo.utils import orig_code_map

    orig_code_map[mark := compile("", "<opir>", "exec")] = None
    return lambda: mark in orig_code_map


def compiles_and_caches() -> bool:
    """Has the process turned off neither Dynamo nor PyTorch's caches? Freezing would put the weights in the code."""
    import torch._inductor.config

    is_off = torch._dynamo.config.disable or os.environ.get("TORCHDYNAMO_DISABLE") == "1"
    if _RELEASE > _NEWEST_KNOWN:  # a start is sound only with the functions that opir replaces
        return False
    is_usual = dynamo_is_on() and torch._dynamo.eval_frame._stance.stance != "eager_on_recompile"
    return is_usual and not (is_off or torch.compiler.config.force_disable_caches or torch._inductor.config.freezing)


def compiler_settings() -> Iterator[tuple[str, Any]]:
    """PyTorch's settings that may change what is compiled, by name. Folders, workers and caches do not."""
    import torch._dynamo.config
    import torch._functorch.config
    import torch._inductor.config

    for config in (torch._dynamo.config, torch._functorch.config, torch._inductor.config):
        for name, entry in config._config.items():  # type: ignore[attr-defined]
            # A deprecated one warns when it is read.
            if not _WITHOUT_EFFECT.search(name) and not getattr(entry, "deprecated", False):
                yield f"{config.__name__}.{name}", getattr(config, name)
    backends = torch.backends.cuda
    for name in ("flash", "mem_efficient", "cudnn", "math"):
        yield f"{name}_sdp_enabled", getattr(backends, f"{name}_sdp_enabled")()
    yield "cache_key_tag", torch.compiler.config.cache_key_tag
    # Dynamo takes these for constants, and has no guard on them.
    is_parallel = torch.distributed.is_available() and torch.distributed.is_initialized()
    yield "the rank", f"{torch.distributed.get_rank()} of {torch.distributed.get_world_size()}" if is_parallel else None


def unguarded_result(function: Any) -> str:
    """What it returns now, if it is a question about the machine that Dynamo answers once and for all."""
    questions = torch.cuda.is_available, torch.cuda.device_count, torch.accelerator.is_available
    return f" that gives {function()}" if any(function is question for question in questions) else ""


def saved_inductor_code(compiled: Any) -> bytes:
    """What Inductor has compiled under `bundling`, as bytes for `load_inductor_code`."""
    with torch._functorch.config.patch(bundled_autograd_cache=True):
        if (entry := compiled.serialize() if hasattr(compiled, "serialize") else None) is None:
            raise CannotSave("PyTorch cannot save the code that Inductor has made for it")
        return pickle.dumps(entry)


def load_inductor_code(saved: bytes) -> Callable[..., Any]:
    from torch._functorch._aot_autograd.aot_autograd_result import deserialize_bundled_cache_entry

    entry = pickle.loads(saved)
    # The code would look for them only when it runs.
    for namespace, name in set(re.findall(r"= torch\.ops\.(\w+)\.(\w+)", entry.compiled_fw.result.source_code)):
        torch_op_named(f"{namespace}::{name}", None)
    with torch._functorch.config.patch(bundled_autograd_cache=True):
        return deserialize_bundled_cache_entry(entry)


def overload_name(op: Any) -> str | None:
    return getattr(op, "_overloadname", None) if isinstance(op, torch._ops.OpOverload) else None


def what_is_compiled_of(name: str) -> Iterable[Any]:
    """What opir can find of all that a compiler takes from a user's torch op: its schemas, tags and fake functions.

    The first item says whether there is more, so that an op which gains such code counts as changed.
    """
    yield hidden_code(name)
    for overload in overloads_of(name):
        yield str(overload._schema), str(overload.tags), _fake_of(overload)


def hidden_code(name: str) -> str | None:
    """If the compiler runs code of this torch op other than a fake function, a clause that says so."""
    from torch._decomp import decomposition_table

    if not is_dispatched(name):
        return f"{name} is registered with TorchScript alone, so its kernel runs while tracing"
    overloads = overloads_of(name)
    if any(is_traced_through(overload) or overload in decomposition_table for overload in overloads):
        return f"the compiler traces code of {name} that opir cannot find"
    if bare := next(filter(_has_kernel_for_fake, overloads), None):
        return f"a kernel of {bare.name()} stands in for its fake; give it one with torch.library.register_fake"
    return None


def _has_kernel_for_fake(overload: Any) -> bool:
    """Without a fake, any of these kernels runs on meta tensors while tracing, even for an op without results."""
    from torch._library.simple_registry import singleton

    if singleton.find(overload.name()).fake_impl.kernel:
        return False
    keys = "Meta", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    return any(torch._C._dispatch_has_kernel_for_dispatch_key(overload.name(), key) for key in keys)


def are_constants(fakes: Iterable[Any]) -> bool:
    """Are there tensors, all of known values? The compiler then runs an op's real kernel, and may keep the result."""
    return {getattr(fake, "constant", None) is not None for fake in fakes} == {True}


def _fake_of(overload: Any) -> Any:
    from torch._library.custom_ops import OPDEFS
    from torch._library.simple_registry import singleton

    if definition := OPDEFS.get(overload.name()):
        return definition._abstract_fn
    fake = getattr(singleton.find(overload.name()).fake_impl.kernel, "func", None)
    # PyTorch's wrapper notes its first call, and would seem to have changed.
    is_wrapped = getattr(fake, "__qualname__", "").startswith("_check_pystubs_once.")
    return inspect.getclosurevars(fake).nonlocals["func"] if fake and is_wrapped else fake


def is_taken_for_constant(function: Any) -> bool:
    """Is it under `assume_constant_result`? No guard then says what its result depended on."""
    return type(function) is types.FunctionType and bool(vars(function).get("_dynamo_marked_constant"))
