"""What ops mean: declaring them, their providers and their priorities."""

from opir.dispatch.impl import Impl, Reject
from opir.dispatch.priority import set_priority
from opir.dispatch.state import enable_torch_wrap
from opir.ir import formats, ops
from opir.ir.definition import Tolerance
from opir.ir.fused import compose
from opir.ir.op import Op, register_op
from opir.ir.ops.packed import register_format
from opir.ir.roles import Attention, Kind, Lookup, Product, Rowwise

__all__ = [
    "Attention",
    "Impl",
    "Kind",
    "Lookup",
    "Op",
    "Product",
    "Reject",
    "Rowwise",
    "Tolerance",
    "compose",
    "enable_torch_wrap",
    "formats",
    "ops",
    "register_format",
    "register_op",
    "set_priority",
]
