"""A new norm: one op and one CUDA stage. It is found in plain PyTorch, and joins the launch of the product after it."""

import torch
from torch import Tensor, nn

import opir
from opir import ir, providers


@ir.register_op(role=ir.Rowwise("x"), lift=True)
def l1_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Each row of `x` over its mean absolute value, times `weight`. It is computed in fp32 and rounded once."""
    wide = x.float()
    return (wide / (wide.abs().mean(-1, keepdim=True) + epsilon) * weight).to(x.dtype)


providers.cuda.register_stage(
    l1_norm,
    """
    auto l1_norm(auto x, auto weight, float epsilon) {
      float total = row_sum(map([](float value) { return fabsf(value); }, x));
      return widen(x) / (total / x.WIDTH + epsilon) * weight;
    }
    """,
)


class Model(nn.Module):
    """It knows nothing of opir, and spells the norm in its own way."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.gain = nn.Parameter(torch.rand(width) + 0.5)
        self.project = nn.Linear(width, width)

    def forward(self, hidden: Tensor) -> Tensor:
        values = hidden.to(torch.float32)
        size = 1e-6 + torch.mean(torch.abs(values), dim=-1, keepdim=True)
        return self.project((self.gain * (values / size)).type_as(hidden))


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = Model(1024).to(device, torch.bfloat16)
    hidden = torch.randn(1, 1024, dtype=torch.bfloat16, device=device)
    compiled = opir.compile(model)
    with torch.no_grad():
        torch.testing.assert_close(compiled(hidden), model(hidden), atol=2**-6, rtol=2**-6)

    (report,) = opir.reports(compiled)
    print(report, end="\n\n")
    for selection in report.selections:
        print(f"{selection.op} runs on {selection.provider}.")
