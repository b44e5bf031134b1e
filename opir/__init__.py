"""An operator IR for PyTorch: declare an op once; lift, fuse and lower it to the best kernel at hand."""

from opir import ir, layers, providers
from opir.errors import OpirError
from opir.lowering import Report
from opir.runtime.backend import Backend, compile, selected_impls
from opir.runtime.config import CompilationConfig, PassConfig
from opir.tools.explain import explain

__all__ = [
    "Backend",
    "CompilationConfig",
    "OpirError",
    "PassConfig",
    "Report",
    "compile",
    "explain",
    "ir",
    "layers",
    "providers",
    "selected_impls",
]
