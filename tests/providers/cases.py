"""One table of calls, which every provider's tests run and the compile test builds."""

import torch

from opir import ir
from opir.ir import ops
from opir.ir.ops import backward


def _norm(**options):
    return ops.rms_norm, lambda rows, column: ((rows(), column(), 1e-6), options)


def _add_norm(**options):
    return ops.fused_add_rms_norm, lambda rows, column: ((rows(), rows(), column(), 1e-5), options)


# Each takes makers of a new block of rows and of a new weight.
CASES = {
    "llama_norm": _norm(),
    "olmo_norm": _norm(multiply_in_fp32=True),
    "gemma_norm": _norm(weight_offset=1.0, multiply_in_fp32=True),
    "offset_norm": _norm(weight_offset=0.5),
    "bare_norm": (ops.rms_norm, lambda rows, column: ((rows(), None, 1e-6), {})),
    "add_norm": _add_norm(),
    "add_gemma_norm": _add_norm(weight_offset=1.0, multiply_in_fp32=True),
    "silu": (ops.silu_and_mul, lambda rows, column: ((rows(), rows()), {})),
    "silu_halves": (ops.silu_and_mul, lambda rows, column: ((torch.cat([rows(), rows()], -1),), {})),
    "gelu": (ops.gelu_and_mul, lambda rows, column: ((rows(), rows()), {})),
    "gelu_tanh": (ops.gelu_and_mul, lambda rows, column: ((rows(), rows()), {"approximate": "tanh"})),
}
MAIN = ["llama_norm", "add_norm", "silu", "silu_halves"]


def quantised(producer, quant, **options):
    """A case of `producer` composed with a quantisation."""
    op, make = CASES[producer]

    def inputs(rows, column):
        args, keywords = make(rows, column)
        required = [p.name for p in op.signature.parameters if p.default is p.empty]
        keywords |= dict(zip(op.signature.names[len(required) :], args[len(required) :], strict=False))
        scale = [torch.full((1,), 0.02, device=args[0].device)] if quant is ops.static_quant else []
        return (*args[: len(required)], *scale), keywords | options

    return ir.compose(op, quant), inputs


def _rotary(size, neox):
    def inputs(rows, column):
        query = rows()
        positions = torch.arange(len(query), device=query.device)
        table = torch.randn(len(query), size, device=query.device).to(query.dtype)
        return (positions, query, rows(), 64, table, neox), {}

    return ops.rotary_embedding, inputs


# With CASES, these use every stage and every way to load and store. They take rows that 64 divides.
MORE_CASES = {
    "norm_fp8": quantised("llama_norm", ops.static_quant),
    "add_norm_tokens": quantised("add_norm", ops.dynamic_quant, dtype=torch.int8),
    "silu_groups": quantised("silu_halves", ops.dynamic_quant, group_size=64),
    "gelu_capped": (
        ir.compose(ops.gelu_and_mul, ops.dynamic_quant),
        lambda rows, column: ((rows(),), {"up": rows(), "scale_ub": column()[:1].abs()}),
    ),
    "layer_norm": (ops.layer_norm, lambda rows, column: ((rows() + 3, column(), column(), 1e-5), {})),
    "rounded_layer_norm": (
        ops.layer_norm,
        lambda rows, column: ((rows(), column(), None, 1e-5), {"multiply_in_fp32": False}),
    ),
    "gated_norm": (ops.gated_rms_norm, lambda rows, column: ((rows(), rows(), column(), 1e-6), {})),
    "activations": (
        ir.compose(ir.compose(ops.gelu, ops.silu), ir.compose(ops.relu, ops.squared_relu)),
        lambda rows, column: ((rows(),), {}),
    ),
    "neox": _rotary(64, True),
    "odd_neox": _rotary(60, True),
    "gptj": _rotary(32, False),
    "apply_rotary": (ops.apply_rotary, lambda rows, column: ((rows()[..., :64], column()[:64], column()[:64]), {})),
    "norm_backward": (backward.rms_norm_backward, lambda rows, column: ((rows(), rows(), column(), 1e-6, rows()), {})),
    "silu_backward": (backward.silu_and_mul_backward, lambda rows, column: ((rows(), rows(), rows()), {})),
    "gelu_backward": (backward.gelu_and_mul_backward, lambda rows, column: ((rows(), rows(), rows(), "tanh"), {})),
    "rotary_backward": (
        backward.apply_rotary_backward,
        lambda rows, column: ((rows()[..., :64], column()[:32], column()[:32]), {}),
    ),
}


def build(name, shape, dtype, device):
    """The op, arguments and keywords of a case, on dense inputs."""
    op, make = (CASES | MORE_CASES)[name]
    options = {"dtype": dtype, "device": device}
    return op, *make(lambda: torch.randn(shape, **options), lambda: torch.randn(shape[-1], **options))
