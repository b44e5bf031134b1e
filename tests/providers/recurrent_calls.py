"""Calls of the recurrent ops, alone and in one launch."""

import torch

from opir import ir
from opir.ir import ops

RECURRENCES = ["conv", "apart", "joined", "normed", "convolved", "whole"]
_CONVOLVED = ir.compose(ops.causal_conv1d_update, ops.gated_delta_rule)


def recurrent_call(name, batch, heads, key_heads, size, value_size, dtype, device, taps=4):
    """The op, and all its arguments by position."""

    def randn(*shape):
        return torch.randn(shape, device=device).to(dtype)

    channels = 2 * key_heads * size + heads * value_size
    conv = randn(batch, channels), randn(batch, channels, taps), randn(channels, taps) / 2
    state, joined = torch.randn(batch, heads, size, value_size, device=device), (conv[0], None, None)
    apart = randn(batch, key_heads, size), randn(batch, key_heads, size), randn(batch, heads, value_size)
    finished = -torch.rand(batch, heads, device=device), randn(batch, heads).sigmoid(), state
    raw = randn(batch, heads), randn(batch, heads), state
    gates = {"a_log": randn(heads) - 1, "dt_bias": randn(heads), "sigmoid_beta": True}
    norm = randn(batch, heads, value_size), randn(value_size), 1e-6
    op, args, options = {
        "conv": (ops.causal_conv1d_update, (*conv, randn(channels), True), {}),
        "apart": (ops.gated_delta_rule, (*apart, *finished), {"normalize": False, "scale": 1 / size}),
        "joined": (ops.gated_delta_rule, (*joined, *raw), gates),
        "normed": (ir.compose(ops.gated_delta_rule, ops.gated_rms_norm), (*apart, *finished, *norm), {}),
        "convolved": (_CONVOLVED, (*conv, None, None, *finished), {"bias": randn(channels)}),
        "whole": (
            ir.compose(_CONVOLVED, ops.gated_rms_norm),
            (*conv, None, None, *raw, *norm),
            {"silu": True, **gates},
        ),
    }[name]
    return op, op.signature.bind(*args, **options)
