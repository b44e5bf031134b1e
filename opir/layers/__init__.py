"""`nn.Module`s over the ops."""

from opir.layers.experts import pack_experts
from opir.layers.fp8 import Fp8Linear
from opir.layers.packed import PackedLinear, PackedStack
from opir.layers.rotary import RotaryEmbedding, get_rope
from opir.layers.rows import GeluAndMul, RMSNorm, SiluAndMul

__all__ = [
    "Fp8Linear",
    "GeluAndMul",
    "PackedLinear",
    "PackedStack",
    "RMSNorm",
    "RotaryEmbedding",
    "SiluAndMul",
    "get_rope",
    "pack_experts",
]
