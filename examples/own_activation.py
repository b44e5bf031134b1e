"""A new gated activation: one op and one stage for each provider, and it fuses with every quantisation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

import opir
from opir import ir, providers
from opir.ir import ops
from opir.providers.triton.language import round_like, widen


@ir.register_op(rowwise=ir.Rowwise(("gate", "up"), span=1))
def relu2_and_mul(gate: Tensor, up: Tensor) -> Tensor:
    """The squared ReLU of `gate`, rounded to its dtype, times `up`."""
    return gate.relu().square() * up


providers.cuda.register_stage(
    relu2_and_mul,
    """
    auto relu2_and_mul(auto gate, auto up) {
      auto positive = map([](float g) { return maximum(g, 0.f); }, gate);
      return round_like(gate, positive * positive) * up;
    }
    """,
)


@providers.triton.register_stage(relu2_and_mul)
@triton.jit
def relu2_and_mul_stage(gate: tl.tensor, up: tl.tensor, width: tl.constexpr) -> tl.tensor:
    positive = tl.where(widen(gate) < 0.0, 0.0, widen(gate))
    return round_like(gate, positive * positive) * widen(up)


def quantised_forms(gate: Tensor, up: Tensor, scale: Tensor) -> list[Tensor]:
    return [
        ops.static_quant(relu2_and_mul(gate, up), scale),
        ops.static_quant(relu2_and_mul(gate, up), scale, torch.int8),
        *ops.dynamic_quant(relu2_and_mul(gate, up)),
        *ops.dynamic_quant(relu2_and_mul(gate, up), torch.int8, group_size=128),
    ]


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    gate, up = torch.randn(2, 16, 1024, dtype=torch.bfloat16, device=device)
    scale = torch.full((1,), 0.05, device=device)
    print(opir.explain(quantised_forms, gate, up, scale))

    fused = ir.compose(relu2_and_mul, ops.dynamic_quant)
    torch.testing.assert_close(fused(gate, up), ops.dynamic_quant(relu2_and_mul(gate, up)), rtol=0, atol=0)
    print(f"\nCalled by hand, {fused.name} runs on {fused.dispatch(gate, up).provider} and changes no bit.")
