"""An operator IR for PyTorch: declare an op once; lift, fuse and lower it to the best kernel at hand."""

from typing import TYPE_CHECKING, Any

from opir import hf, ir, layers, providers
from opir.errors import OpirError
from opir.layers.quantize import quantize_fp8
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

if TYPE_CHECKING:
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
    "quantize_fp8",
    "reports",
    "selected_impls",
    "set_current_config",
    "set_forward_context",
    "set_model_tag",
    "support_torch_compile",
    "tune",
]


def __getattr__(name: str) -> Any:
    """Tuning brings rich along, which `import opir` should not wait for."""
    if name not in ("Tuning", "tune"):
        raise AttributeError(f"module 'opir' has no attribute {name!r}")
    from opir.tools import tune

    return getattr(tune, name)
