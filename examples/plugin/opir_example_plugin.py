"""A provider and a pattern for `silu_and_mul`. After `pip install .`, run `opir check --provider example`."""

import torch
import torch.nn.functional as F
from torch import Tensor

from opir import ir
from opir.ir import ops


def takes(gate: Tensor, up: Tensor | None) -> bool | ir.Reject:
    return up is not None or ir.Reject("needs up as a tensor of its own")


@ops.silu_and_mul.register_impl("example", supports_args=takes, overwrites="gate")
def silu_and_mul(gate: Tensor, up: Tensor | None = None) -> Tensor:
    return F.silu(gate, inplace=True).mul_(up)


@ops.silu_and_mul.register_pattern
def with_exp(gate: Tensor, up: Tensor) -> Tensor:
    return gate / (1 + torch.exp(-gate)) * up
