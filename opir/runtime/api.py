"""Compiling a model, and asking a compiled one what was done."""

import inspect
from typing import Any

import torch

from opir import _torch
from opir.errors import ArgumentError
from opir.lowering import Report
from opir.runtime.backend import Backend, shared_backend
from opir.runtime.config import CompilationConfig, CompilationMode, checked_config
from opir.runtime.decorators import CompiledForward


def compile(model: Any, config: CompilationConfig | None = None, **torch_compile_kwargs: Any) -> Any:
    """`torch.compile` with a `Backend` of its own. Under `CompilationMode.NONE`, the model itself."""
    if "backend" in torch_compile_kwargs:
        raise ArgumentError("opir.compile sets the backend itself. Drop backend=, or call torch.compile.")
    if checked_config(config).mode is CompilationMode.NONE:
        return model
    return torch.compile(model, backend=Backend(config), **torch_compile_kwargs)


def reports(compiled: Any) -> list[Report]:
    """A report for each graph of a decorated module, or of anything compiled through opir; oldest first.

    For `backend="opir"`, which all models share, it is that of the latest graph traced through the same code.
    """
    forward = getattr(compiled, "forward", None)
    backend, original = (
        (forward.backend, None) if isinstance(forward, CompiledForward) else _torch.compiled_parts(compiled)
    )
    if not isinstance(backend, Backend):
        raise ArgumentError(
            f"This {type(compiled).__name__} was not compiled through opir. Pass a module whose class has "
            "@support_torch_compile, or what opir.compile or torch.compile(..., backend='opir') returned."
        )
    if backend is not shared_backend:
        return list(backend.reports)
    function: Any = original.forward if isinstance(original, torch.nn.Module) else original
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or inspect.unwrap(type(function).__call__).__code__
    return [backend._latest_by_code[code]] if code in backend._latest_by_code else []


def selected_impls(compiled: Any) -> dict[str, dict[str, str]]:
    """For the latest graph of `compiled`: each op's nodes and their providers. Empty before its first call."""
    return (reports(compiled) or [Report()])[-1].selected_impls
