"""A decoder for a serving engine: built from `opir.layers`, compiled once for all batch sizes, split at attention.

Each call decodes one token for each sequence. Sequence `i` of the batch owns row `i` of the KV caches.
"""

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import opir
from opir.layers import RMSNorm, SiluAndMul, get_rope


@attrs.frozen
class Shape:
    """By default that of Llama 3.2 1B."""

    layers: int = 16
    hidden: int = 2048
    intermediate: int = 8192
    heads: int = 32
    kv_heads: int = 8
    head_size: int = 64
    vocabulary: int = 128256
    sequences: int = 16
    context: int = 1024


SMALL = Shape(layers=3, hidden=128, intermediate=256, heads=4, kv_heads=2, head_size=32, vocabulary=512, context=64)


@torch.library.custom_op("decoder::attention", mutates_args=("cache", "out"))
def attention(query: Tensor, key: Tensor, value: Tensor, positions: Tensor, cache: Tensor, out: Tensor) -> None:
    """Store this step's keys and values, and attend. An engine would call its own kernel here."""
    _, _, kv_heads, context, size = cache.shape
    tokens = len(query)
    # The engine may promise that no sequence is longer than this, which spares reading the rest of the cache.
    length = (opir.get_forward_context().metadata or {}).get("longest", context)
    keys, values = cache[:, :tokens, :, :length]
    at = positions.view(tokens, 1, 1, 1)
    for past, new in ((keys, key), (values, value)):
        past.scatter_(2, at.expand(tokens, kv_heads, 1, size), new.view(tokens, kv_heads, 1, size))
    visible = torch.arange(length, device=at.device) <= at
    grouped = query.view(tokens, kv_heads, -1, size)
    out.view(grouped.shape).copy_(F.scaled_dot_product_attention(grouped, keys, values, visible))


class Layer(nn.Module):
    def __init__(self, shape: Shape, dtype: torch.dtype) -> None:
        super().__init__()
        self.sizes = [heads * shape.head_size for heads in (shape.heads, shape.kv_heads, shape.kv_heads)]
        self.attention_norm, self.mlp_norm = (RMSNorm(shape.hidden, 1e-5, dtype=dtype) for _ in range(2))
        self.qkv = nn.Linear(shape.hidden, sum(self.sizes), bias=False, dtype=dtype)
        self.rope = get_rope(shape.head_size, shape.head_size, shape.context, 500000, dtype=dtype)
        self.out = nn.Linear(self.sizes[0], shape.hidden, bias=False, dtype=dtype)
        self.gate_up = nn.Linear(shape.hidden, 2 * shape.intermediate, bias=False, dtype=dtype)
        self.activation = SiluAndMul()
        self.down = nn.Linear(shape.intermediate, shape.hidden, bias=False, dtype=dtype)
        cache = torch.zeros(2, shape.sequences, shape.kv_heads, shape.context, shape.head_size, dtype=dtype)
        self.register_buffer("cache", cache, persistent=False)

    def forward(self, x: Tensor, residual: Tensor | None, positions: Tensor) -> tuple[Tensor, Tensor]:
        x, residual = (self.attention_norm(x), x) if residual is None else self.attention_norm(x, residual)
        query, key, value = self.qkv(x).split(self.sizes, dim=-1)
        query, key = self.rope(positions, query, key)
        attended = query.new_empty(query.shape)
        attention(query, key, value, positions, self.cache, attended)
        x, residual = self.mlp_norm(self.out(attended), residual)
        return self.down(self.activation(self.gate_up(x))), residual


@opir.support_torch_compile
class Decoder(nn.Module):
    def __init__(self, shape: Shape, dtype: torch.dtype = torch.bfloat16) -> None:
        super().__init__()
        self.embedding = nn.Embedding(shape.vocabulary, shape.hidden, dtype=dtype)
        self.layers = nn.ModuleList(Layer(shape, dtype) for _ in range(shape.layers))
        self.norm = RMSNorm(shape.hidden, 1e-5, dtype=dtype)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x, residual = self.embedding(tokens), None
        for layer in self.layers:
            x, residual = layer(x, residual, positions)
        return F.linear(self.norm(x, residual)[0], self.embedding.weight)


def make(shape: Shape, config: opir.CompilationConfig, device: str) -> Decoder:
    torch.manual_seed(0)
    with opir.set_current_config(config), torch.device(device):
        return Decoder(shape)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = opir.CompilationConfig(
        splitting_ops=["decoder::attention"],
        cudagraph_mode=opir.CUDAGraphMode.PIECEWISE if device == "cuda" else opir.CUDAGraphMode.NONE,
        cudagraph_capture_sizes=[1, 2, 4],
    )
    model, eager = make(SMALL, config, device), make(SMALL, opir.CompilationConfig(opir.CompilationMode.NONE), device)
    worst = 0.0
    with torch.inference_mode():
        for step, batch in enumerate([8, 4, 4, 2, 2, 1, 1]):
            inputs = torch.randint(SMALL.vocabulary, (batch,), device=device), torch.full((batch,), step, device=device)
            with opir.set_forward_context({"longest": step + 1}):
                actual, expected = model(*inputs).float(), eager(*inputs).float()
            worst = max(worst, ((actual - expected).norm() / expected.norm()).item())
    print(opir.reports(model)[-1], opir.compilation_counter, f"Largest difference from eager: {worst:.1e}", sep="\n\n")
