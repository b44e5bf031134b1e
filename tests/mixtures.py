"""Calls of the ops of a mixture, and the plain loop that they are held against."""

import torch
import torch.nn.functional as F

from opir.ir import ops
from tests.helpers import DEVICE

LAYOUTS = {
    "usual": {},
    "biased": {"biased": True, "activation": "gelu_and_mul", "approximate": "tanh"},
    "interleaved": {"biased": True, "interleaved": True},
    "transposed": {"transposed": True},
    "clamped": {
        "biased": True,
        "transposed": True,
        "interleaved": True,
        "activation": "clamped_silu_and_mul",
        "limit": 1.5,
    },
    "ungated": {"activation": "squared_relu"},
    "ungated transposed": {"biased": True, "transposed": True, "activation": "gelu"},
}


def experts_call(tokens, dtype, device=DEVICE, count=6, k=2, hidden=40, inner=24, biased=False, **options):
    """The arguments of `ops.experts`, as a list that a test may change, and its options."""

    def new(*shape, scale=1.0):
        return (torch.randn(shape, device=device) * scale).to(dtype)

    def stack(outputs, inputs):
        return new(count, *((inputs, outputs) if options.get("transposed") else (outputs, inputs)), scale=inputs**-0.5)

    wide = inner * (2 if options.get("activation", "silu_and_mul").endswith("_mul") else 1)
    shares, indices = torch.randn(tokens, count, device=device).softmax(-1).topk(k)
    biases = [new(count, wide, scale=0.5), new(count, hidden, scale=0.5)] if biased else []
    return [new(tokens, hidden), indices, shares.to(dtype), stack(wide, hidden), stack(hidden, inner), *biases], options


def by_hand(x, indices, shares, gate_up, down, gate_up_bias=None, down_bias=None, **options):
    """In float64, a token and an expert at a time."""

    def product(row, weight, bias, expert):
        matrix = weight[expert].double()
        return row @ (matrix if options.get("transposed") else matrix.T) + (
            0 if bias is None else bias[expert].double()
        )

    def activate(h):
        name, limit = options.get("activation", "silu_and_mul"), options.get("limit", 7.0)
        if name in ("squared_relu", "gelu"):
            return F.gelu(h) if name == "gelu" else h.relu() ** 2
        gate, up = (h[::2], h[1::2]) if options.get("interleaved") else h.chunk(2)
        if name == "clamped_silu_and_mul":
            return (up.clamp(-limit, limit) + 1) * gate.clamp(max=limit) * (1.702 * gate.clamp(max=limit)).sigmoid()
        return (F.silu(gate) if name == "silu_and_mul" else F.gelu(gate, approximate="tanh")) * up

    rows = []
    for row, experts, weights in zip(x.double(), indices.tolist(), shares.double(), strict=True):
        rows.append(torch.zeros_like(row))
        for expert, weight in zip(experts, weights, strict=True):
            if 0 <= expert < len(down):
                hidden = activate(product(row, gate_up, gate_up_bias, expert))
                rows[-1] = rows[-1] + weight * product(hidden, down, down_bias, expert)
    return torch.stack(rows)


def layer(x, residual, norm, router, gate_up, down, *biases, k=2, **options):
    """A mixture's layer from its norm to its residual add, in ops."""
    normed, total = ops.fused_add_rms_norm(x, residual, norm, 1e-6)
    rows = normed.view(-1, normed.shape[-1])
    if rows.is_meta:  # a question about the rows does not count as reading them
        return total
    shares, indices = ops.route(ops.linear(rows, router), k, renormalise=True, dtype=x.dtype)
    return total + ops.experts(rows, indices, shares, gate_up, down, *biases, **options).view(x.shape)


def layer_call(tokens, dtype, **sizes):
    (x, _, _, gate_up, down, *biases), options = experts_call(tokens, dtype, **sizes)
    norm, router = torch.rand_like(x[0]) + 0.5, torch.randn(len(down), x.shape[1], dtype=dtype, device=x.device)
    return (x[None], torch.randn_like(x[None]), norm, router / x.shape[1] ** 0.5, gate_up, down, *biases), options
