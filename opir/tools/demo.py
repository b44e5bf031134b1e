"""A small decoder in plain PyTorch, compiled through opir and held against eager."""

import contextlib
import copy
import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from opir import _torch
from opir.errors import OpirError
from opir.runtime.backend import Backend
from opir.tools.tune.clocks import seconds

_VOCABULARY, _WIDTH, _HEADS = 1024, 256, 4


class _Norm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.rand(_WIDTH) + 0.5)

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class _Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = _Norm(), _Norm()
        self.qkv, self.out = nn.Linear(_WIDTH, 3 * _WIDTH, bias=False), nn.Linear(_WIDTH, _WIDTH, bias=False)
        self.gate_up, self.down = nn.Linear(_WIDTH, 8 * _WIDTH, bias=False), nn.Linear(4 * _WIDTH, _WIDTH, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(-1, (3, _HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        gate, up = self.gate_up(self.mlp_norm(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


def relative_error(actual: Tensor, exact: Tensor) -> float:
    return ((actual.double() - exact.double()).norm() / exact.double().norm()).item()


@torch.no_grad()
def demo() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    layers = nn.Embedding(_VOCABULARY, _WIDTH), _Block(), _Block(), _Norm(), nn.Linear(_WIDTH, _VOCABULARY, bias=False)
    model = nn.Sequential(*layers).to(device, torch.bfloat16)
    tokens = torch.randint(_VOCABULARY, (1, 16), device=device)
    mode = "reduce-overhead" if device == "cuda" else None

    print(
        f"Compiling a 2-layer bf16 decoder on {torch.cuda.get_device_name() if mode else 'the CPU'} ...\n", flush=True
    )
    backend = Backend()
    compiled = torch.compile(model, backend=backend, mode=mode, fullgraph=True)
    exact = copy.deepcopy(model).float()(tokens)
    logits = _torch.call_compiled(compiled, (tokens,), contextlib.nullcontext)
    ours, eager = relative_error(logits, exact), relative_error(model(tokens), exact)
    print(backend.reports[-1])
    print(f"\nLogit error against fp32: opir {ours:.2e}, eager {eager:.2e}")
    if not ours <= 1.25 * eager:
        raise OpirError(
            "The compiled model is further from fp32 than eager is. Please report this, with the table above."
        )
    if device == "cuda":
        versions: dict[str, Any] = {
            "eager": model,
            "torch.compile": torch.compile(model, mode=mode, fullgraph=True),
            "opir": compiled,
        }
        for name, version in versions.items():
            call = functools.partial(version, tokens)
            seconds(call, tokens.device, count=5)  # to warm up
            print(f"{name:>14}: {seconds(call, tokens.device, count=200) * 1e6:7.1f} us a call")
