"""What ops mean: declaring them, their providers and their priorities."""

from opir.ir import ops
from opir.ir.composition import compose
from opir.ir.impl import Impl, Reject
from opir.ir.op import Op, Rowwise, Tolerance, register_op
from opir.ir.priority import set_priority
from opir.ir.state import enable_torch_wrap

__all__ = [
    "Impl",
    "Op",
    "Reject",
    "Rowwise",
    "Tolerance",
    "compose",
    "enable_torch_wrap",
    "ops",
    "register_op",
    "set_priority",
]
