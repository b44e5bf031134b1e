"""A new weight format, NF4: what its codes mean, how to round to them, and one CUDA stage that decodes them."""

import torch
from torch import Tensor, nn

import opir
from opir import ir, providers


def _levels() -> Tensor:
    """As the QLoRA paper defines them: evenly spaced quantiles of a normal distribution, scaled to end at -1 and 1."""
    last = 1 - (1 / 30 + 1 / 32) / 2
    below, above = (torch.special.ndtri(torch.linspace(0.5, last, count, dtype=torch.float64)) for count in (8, 9))
    return (torch.cat([-below[1:].flip(0), above]) / above[-1]).float()


LEVELS = _levels().tolist()


def to_nf4(groups: Tensor) -> tuple[Tensor, Tensor, None]:
    scale = groups.abs().amax(-1, keepdim=True).float().clamp(min=1e-30)
    levels = scale.new_tensor(LEVELS)
    codes = torch.bucketize((groups / scale).contiguous(), (levels[1:] + levels[:-1]) / 2).to(torch.uint8)
    return codes[..., ::2] * 16 + codes[..., 1::2], scale, None


@ir.register_format(bits=4, quantise=to_nf4, group_size=64)
def nf4(codes: Tensor, scale: Tensor, zero: None) -> Tensor:
    """A code's level times the group's scale. A byte's high half comes first."""
    nibbles = torch.stack([codes // 16, codes % 16], dim=-1).flatten(-2)
    return torch.tensor(LEVELS, dtype=torch.float32, device=codes.device)[nibbles.int()] * scale


providers.cuda.register_stage(
    nf4,
    f"__device__ const float LEVELS[] = {{{', '.join(f'{level!r}f' for level in LEVELS)}}};"
    """
    template <class T> INLINE Run decode(const unsigned* codes, auto scale, None) {
      return eight<T>([&](int i) { return LEVELS[*codes >> 4 * (i ^ 1) & 15] * number(scale); });
    }
    """,
)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate, self.up, self.down = (nn.Linear(width, width, bias=False) for _ in range(3))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        return x + self.down(nn.functional.silu(self.gate(normed)) * self.up(normed))


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model, x = Block(1024).to(device, torch.bfloat16), torch.randn(1, 1024, dtype=torch.bfloat16, device=device)
    with torch.no_grad():
        before = model(x)
        print(opir.quantize(model, nf4))
        compiled = opir.compile(model)
        print(f"Rounding the weights changes the output by {(compiled(x) - before).norm() / before.norm():.1%}.")

    for selection in opir.reports(compiled)[0].selections:
        print(f"{selection.op} runs on {selection.provider}.")
