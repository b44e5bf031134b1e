"""The built-in ops."""

from opir.ir import registry as _registry
from opir.ir.ops import backward as _backward  # noqa: F401
from opir.ir.ops import mixture_patterns as _mixture_patterns  # noqa: F401
from opir.ir.ops import packed_formats as _packed
from opir.ir.ops import recurrent_patterns as _recurrent_patterns  # noqa: F401
from opir.ir.ops.activation import clamped_silu_and_mul, gelu, gelu_and_mul, relu, silu, silu_and_mul, squared_relu
from opir.ir.ops.attention import attention
from opir.ir.ops.experts import experts, experts_down, experts_up, head_linear
from opir.ir.ops.layer_norm import layer_norm
from opir.ir.ops.linear import linear, matmul, residual_add, scaled_add, scaled_linear, widened_linear
from opir.ir.ops.norm import fused_add_rms_norm, gated_rms_norm, rms_norm
from opir.ir.ops.paged import paged_attention, write_paged_cache
from opir.ir.ops.quant import dynamic_quant, scaled_fp8_quant, static_quant
from opir.ir.ops.recurrent import causal_conv1d_update, gated_delta_rule
from opir.ir.ops.rotary import apply_rotary, rotary_embedding
from opir.ir.ops.router import route
from opir.ir.ops.sampling import sample

int4_linear, int4_experts_up, int4_experts_down, int4_unpack = _packed.int4.ops.values()
mxfp4_linear, mxfp4_experts_up, mxfp4_experts_down, mxfp4_unpack = _packed.mxfp4.ops.values()
fp8_block_linear, fp8_block_experts_up, fp8_block_experts_down, fp8_block_unpack = _packed.fp8_block.ops.values()

__all__ = [
    "apply_rotary",
    "attention",
    "causal_conv1d_update",
    "clamped_silu_and_mul",
    "dynamic_quant",
    "experts",
    "experts_down",
    "experts_up",
    "fp8_block_experts_down",
    "fp8_block_experts_up",
    "fp8_block_linear",
    "fp8_block_unpack",
    "fused_add_rms_norm",
    "gated_delta_rule",
    "gated_rms_norm",
    "gelu",
    "gelu_and_mul",
    "head_linear",
    "int4_experts_down",
    "int4_experts_up",
    "int4_linear",
    "int4_unpack",
    "layer_norm",
    "linear",
    "matmul",
    "mxfp4_experts_down",
    "mxfp4_experts_up",
    "mxfp4_linear",
    "mxfp4_unpack",
    "paged_attention",
    "relu",
    "residual_add",
    "rms_norm",
    "rotary_embedding",
    "route",
    "sample",
    "scaled_add",
    "scaled_fp8_quant",
    "scaled_linear",
    "silu",
    "silu_and_mul",
    "squared_relu",
    "static_quant",
    "widened_linear",
    "write_paged_cache",
]
_registry.seal()
