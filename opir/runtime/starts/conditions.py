"""What a compile depends on beside the code and the values that Dynamo has read."""

import contextlib
import functools
import importlib.metadata
import os
import platform
import sys
import types
from collections.abc import Iterator
from typing import Any

import attrs
import torch

from opir import _torch
from opir.dispatch.impl import NATIVE
from opir.dispatch.state import STATE, Priorities
from opir.ir import registry
from opir.ir.fused import FusedOp
from opir.lowering.extra import registered_passes
from opir.runtime.cache import source_digest
from opir.runtime.config import CompilationConfig, rewrite_limit, tuned_on
from opir.runtime.starts.portraits import is_versioned, portrait, whole_digest

PRIORITY = "the priority"
_VARIABLES = ("OPIR_PRIORITY", "OPIR_PDL", "TRITON_INTERPRET")


def conditions(config: CompilationConfig, priorities: Priorities) -> dict[str, str]:
    """The conditions as they are now, each under the name by which a report says that it differed."""
    passes = registered_passes()  # first, since it loads the plugins
    found = _releases() | {
        "the device": _device(),
        PRIORITY: priorities.text,
        "the tuned device": str(tuned_on(config)),
    }
    found |= {name: repr(os.environ.get(name)) for name in _VARIABLES}
    for name, held in attrs.asdict(config, recurse=False).items():
        found |= {} if name in ("cache_dir", "priority", "check_guards") else {f"the config's {name}": portrait(held)}
    found |= {"the limit on rewrites": str(rewrite_limit(config.pass_config)), "torch_wrap": str(STATE.never_wrap)}
    found["a registered pass"] = whole_digest(passes)
    settings = dict(_torch.compiler_settings())
    found |= {name: portrait(held) for name, held in settings.items()}
    hooks = [(name, held) for name, held in settings.items() if held and "_pass" in name and not isinstance(held, int)]
    for name, held in (*hooks, *_users_definitions(), *_replaced_functions()):
        try:
            found[name] = whole_digest(held)
        except _torch.CannotSave as error:
            raise _torch.CannotSave(f"{name} cannot be compared: {error}") from error
    return found


@functools.cache
def _releases() -> dict[str, str]:
    found = {
        "opir": source_digest(),
        "Python": sys.version,
        "torch": f"{torch.__version__} {torch.version.git_version}",
    }
    for name in ("triton", "transformers"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _device() -> str:
    if not torch.cuda.is_initialized():
        return f"{platform.machine()} with {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"
    gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
    return ", ".join(sorted({f"{gpu.name} with {gpu.multi_processor_count} SMs" for gpu in gpus}))


def _users_definitions() -> Iterator[tuple[str, Any]]:
    for op in registry.all_ops():
        is_users = not isinstance(op, FusedOp) and not registry.is_built_in(op)
        if is_users:
            parts = op.native, op._fake, op._check, op.role, op.inplace_names, op.derivative
            yield f"the op {op.name}", (str(op.torch_op), str(op.signature.python), *parts)
        if patterns := [(p.function, p.where, p.fixed, p.becomes) for p in op.patterns if p.is_users]:
            yield f"a pattern of {op.name}", patterns
        for name, impl in op.impls.items():
            provider = getattr(impl.kernels, "provider", None)
            if impl.kernels is None and name != NATIVE:
                # A graph calls the function as it is then, so its workspaces and caches do not count.
                code = getattr(impl.function, "__code__", None)
                yield f"the provider {name} of {op.name}", (code, impl.predicate, impl.overwrites, impl.left_out)
            elif provider and is_users:
                yield f"the {name} stage of {op.name}", provider.stages.get(op)
            # A graph that was compiled around a failed kernel would keep avoiding it.
            if provider and provider.failures:
                yield f"the number of failed {name} kernels", len(provider.failures)


def _replaced_functions() -> Iterator[tuple[str, Any]]:
    """A graph calls PyTorch's functions by name, and those call others."""
    for owner in (torch, torch.Tensor, torch.nn.functional):
        for name, held in list(vars(owner).items()):
            if type(held) is types.FunctionType and not is_versioned(held):
                yield f"{owner.__name__}.{name}", held
