"""An operator IR for PyTorch: declare an op once; lift, fuse and lower it to the best kernel at hand."""

import importlib
import threading
from typing import TYPE_CHECKING, Any

from opir import ir, layers, providers
from opir.errors import OpirError
from opir.layers.quantize import quantize, quantize_fp8

if TYPE_CHECKING:
    from opir import hf
    from opir.lowering import Report
    from opir.runtime.api import compile, reports, selected_impls
    from opir.runtime.backend import Backend
    from opir.runtime.config import CompilationConfig, CompilationMode, CUDAGraphMode, PassConfig
    from opir.runtime.context import (
        BatchDescriptor,
        get_forward_context,
        set_current_config,
        set_forward_context,
        set_model_tag,
    )
    from opir.runtime.counter import compilation_counter
    from opir.runtime.cudagraphs import CUDAGraphRunner
    from opir.runtime.decorators import ignore_torch_compile, support_torch_compile
    from opir.tools.check import check
    from opir.tools.explain import explain
    from opir.tools.tune import Tuning, tune

__all__ = [
    "Backend",
    "BatchDescriptor",
    "CUDAGraphMode",
    "CUDAGraphRunner",
    "CompilationConfig",
    "CompilationMode",
    "OpirError",
    "PassConfig",
    "Report",
    "Tuning",
    "check",
    "compilation_counter",
    "compile",
    "explain",
    "get_forward_context",
    "hf",
    "ignore_torch_compile",
    "ir",
    "layers",
    "providers",
    "quantize",
    "quantize_fp8",
    "reports",
    "selected_impls",
    "set_current_config",
    "set_forward_context",
    "set_model_tag",
    "support_torch_compile",
    "tune",
]

# The compiler and the tools would nearly double the time of `import opir`, so they load on first use.
_PACKAGES = ("hf", "lowering", "runtime", "tools")
_HOMES = {
    "lowering": ("Report",),
    "runtime.api": ("compile", "reports", "selected_impls"),
    "runtime.backend": ("Backend",),
    "runtime.config": ("CompilationConfig", "CompilationMode", "CUDAGraphMode", "PassConfig"),
    "runtime.context": (
        "BatchDescriptor",
        "get_forward_context",
        "set_current_config",
        "set_forward_context",
        "set_model_tag",
    ),
    "runtime.counter": ("compilation_counter",),
    "runtime.cudagraphs": ("CUDAGraphRunner",),
    "runtime.decorators": ("ignore_torch_compile", "support_torch_compile"),
    "tools.check": ("check",),
    "tools.explain": ("explain",),
    "tools.tune": ("Tuning", "tune"),
}
# Threads that enter these packages at different modules can each hold a module that the other waits for.
_IMPORTING = threading.RLock()


def _import(module: str) -> Any:
    with _IMPORTING:
        return importlib.import_module(f"opir.{module}")


layers.saving.writer = lambda: _import("hf.checkpoints.saving").save


def _load(name: str) -> Any:
    if name in _PACKAGES:
        return _import(name)
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(_import(home), name))
    raise AttributeError(f"module 'opir' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


if not TYPE_CHECKING:  # a type checker would take any name for valid
    __getattr__ = _load
