"""One call of every built-in op, and of a fused form for each skeleton."""

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from opir.ir import formats, ops, registry
from opir.ir.fused import FusedOp
from tests.helpers import DEVICE, assert_agrees
from tests.providers.cases import build
from tests.providers.launches import attention_call, fp8_call, linear_call
from tests.providers.recurrent_calls import recurrent_call

# The packed formats' ops all come from one declaration, so each format stands for one of its products.
_PACKED = {op for name in formats.names() for op in formats.find(name).ops.values()}
BUILT_IN = [
    op
    for op in registry.all_ops()
    if not isinstance(op, FusedOp) and op.native.__module__.startswith("opir.") and op not in _PACKED
] + [ops.int4_linear, ops.mxfp4_experts_up, ops.fp8_block_experts_down]


def table(tokens=3, dtype=torch.float16):
    """Each op with all its arguments, by position."""
    calls = [(op, op.generate_inputs(tokens, 64, dtype, DEVICE), {}) for op in BUILT_IN]
    calls += [
        *(build(name, (tokens, 64), dtype, DEVICE) for name in ("add_norm_tokens", "silu_groups")),
        linear_call("norm_gated", (tokens,), 64, 32, dtype, DEVICE),
        fp8_call("quant", (tokens,), 64, 32, DEVICE),
        attention_call("rotary_cached", tokens, 4, 2, 64, 16, dtype, DEVICE),
    ]
    whole = recurrent_call("whole", tokens, 4, 2, 16, 64, dtype, DEVICE)
    return dict([*((op, op.signature.bind(*args, **options)) for op, args, options in calls), whole])


def caller(called):
    """One function that calls each op on its own arguments."""
    called = list(called)
    return lambda *arguments: [op.signature.call(op, args) for op, args in zip(called, arguments, strict=True)]


def mapped(change, calls):
    return tree_map_only(Tensor, change, calls)


def assert_all_agree(called, results, expected):
    for op, result, wanted in zip(called, results, expected, strict=True):
        try:
            assert_agrees(op, result, wanted)
        except AssertionError as error:
            raise AssertionError(op.name) from error
