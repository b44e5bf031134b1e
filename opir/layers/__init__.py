"""`nn.Module`s over the ops."""

from opir.layers.rotary import RotaryEmbedding, get_rope
from opir.layers.rows import GeluAndMul, RMSNorm, SiluAndMul

__all__ = ["GeluAndMul", "RMSNorm", "RotaryEmbedding", "SiluAndMul", "get_rope"]
