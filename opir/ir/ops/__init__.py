"""The built-in ops."""

from opir.ir import registry as _registry
from opir.ir.ops import backward as _backward  # noqa: F401
from opir.ir.ops import mixture_patterns as _mixture_patterns  # noqa: F401
from opir.ir.ops.activation import clamped_silu_and_mul, gelu, gelu_and_mul, relu, silu, silu_and_mul, squared_relu
from opir.ir.ops.attention import attention
from opir.ir.ops.experts import experts, experts_down, experts_up, head_linear
from opir.ir.ops.layer_norm import layer_norm
from opir.ir.ops.linear import linear, matmul, residual_add, scaled_linear, widened_linear
from opir.ir.ops.norm import fused_add_rms_norm, rms_norm
from opir.ir.ops.quant import dynamic_quant, scaled_fp8_quant, static_quant
from opir.ir.ops.rotary import apply_rotary, rotary_embedding
from opir.ir.ops.router import route

__all__ = [
    "apply_rotary",
    "attention",
    "clamped_silu_and_mul",
    "dynamic_quant",
    "experts",
    "experts_down",
    "experts_up",
    "fused_add_rms_norm",
    "gelu",
    "gelu_and_mul",
    "head_linear",
    "layer_norm",
    "linear",
    "matmul",
    "relu",
    "residual_add",
    "rms_norm",
    "rotary_embedding",
    "route",
    "scaled_fp8_quant",
    "scaled_linear",
    "silu",
    "silu_and_mul",
    "squared_relu",
    "static_quant",
    "widened_linear",
]
_registry.seal()
