"""The built-in ops."""

from opir.ir.ops.activation import gelu_and_mul, silu_and_mul
from opir.ir.ops.norm import fused_add_rms_norm, rms_norm

__all__ = ["fused_add_rms_norm", "gelu_and_mul", "rms_norm", "silu_and_mul"]
