"""Norm and activation layers."""

from typing import Any

import torch
from torch import Tensor, nn

from opir.ir import ops


class RMSNorm(nn.Module):
    """`ops.rms_norm` with a learned weight. Given a residual, it adds that first and also returns the sum."""

    def __init__(
        self,
        hidden_size: int,
        eps: float = 1e-6,
        var_hidden_size: int | None = None,
        has_weight: bool = True,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size, self.eps = hidden_size, eps
        self.variance_size = None if var_hidden_size == hidden_size else var_hidden_size
        self.weight = nn.Parameter(torch.ones(hidden_size, dtype=dtype)) if has_weight else None

    def forward(self, x: Tensor, residual: Tensor | None = None) -> Any:
        if residual is None:
            return ops.rms_norm(x, self.weight, self.eps, self.variance_size)
        return ops.fused_add_rms_norm(x, residual, self.weight, self.eps, self.variance_size)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, eps={self.eps}"


class SiluAndMul(nn.Module):
    """`ops.silu_and_mul`."""

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return ops.silu_and_mul(gate, up)


class GeluAndMul(nn.Module):
    """`ops.gelu_and_mul`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return ops.gelu_and_mul(gate, up, self.approximate)

    def extra_repr(self) -> str:
        return f"approximate={self.approximate!r}"
