"""One table of calls, which every provider's tests run and the compile test builds."""

import torch

from opir.ir import ops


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


def build(name, shape, dtype, device):
    """The op, arguments and keywords of a case, on dense inputs."""
    op, make = CASES[name]
    options = {"dtype": dtype, "device": device}
    return op, *make(lambda: torch.randn(shape, **options), lambda: torch.randn(shape[-1], **options))
