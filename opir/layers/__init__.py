"""`nn.Module`s over the ops."""

from opir.layers.fp8 import Fp8Linear
from opir.layers.rotary import RotaryEmbedding, get_rope
from opir.layers.rows import GeluAndMul, RMSNorm, SiluAndMul

__all__ = ["Fp8Linear", "GeluAndMul", "RMSNorm", "RotaryEmbedding", "SiluAndMul", "get_rope"]
