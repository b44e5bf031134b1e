"""Weight formats: the ways in which the weight of a product can be stored."""

from collections.abc import Callable

import attrs
import torch
from torch import Tensor

__all__ = ["DENSE", "FP8", "K_OUTER"]


@attrs.frozen
class Format:
    """How a weight of N outputs by K inputs lies in memory."""

    name: str
    dequantise: Callable[[Tensor], Tensor] = attrs.field(repr=False)
    """The specification: the stored weight as an (N, K) matrix of numbers that PyTorch can multiply."""
    decoder: str
    """The CUDA stage, in `csrc/formats.cuh`, that decodes 16 bytes of the weight in registers."""
    dtype: torch.dtype | None = None
    """The dtype of the stored numbers. None for an ordinary float, which is that of the rows."""
    k_outer: bool = False
    """Whether the stored matrix is (K, N)."""


DENSE = Format("dense", lambda weight: weight, "Dense")
"""The weight of `nn.Linear`."""
K_OUTER = Format("k_outer", lambda weight: weight.mT, "Dense", k_outer=True)
"""The `w` of `x @ w` and of `addmm`."""
FP8 = Format("fp8", lambda weight: weight.float(), "Fp8", torch.float8_e4m3fn)
"""Its scales are operands of the product, which applies them to the finished sums."""
