"""Attention for a few new tokens at once, as when a draft is checked."""

import pytest
import torch

from opir import ir
from opir.ir import ops
from opir.providers.cuda import compiler
from tests.helpers import DEVICE, assert_identical, randn
from tests.providers.build_kernels import skeleton_source
from tests.providers.launches import ATTENTIONS, assert_as_exact_as_native, attention_call
from tests.providers.test_attention import check

FORMS = [name for name in ATTENTIONS if "latent" not in name]
# The sizes, the first new token's position, and how many there are. The new rows span two blocks' keys.
CALLS = [
    ((1, 32, 8, 64, 1024), 510, 5),
    ((3, 12, 1, 96, 70), 0, 2),
    ((2, 8, 4, 256, 300), 282, 8),
    ((1, 4, 2, 128, 9000), 8189, 7),
    ((2, 3, 3, 8, 40), 30, 3),
]


def call(name, shape, position, queries, device):
    op, args, options = attention_call(name, *shape, torch.bfloat16, device, position, queries)
    return op, args, options | ({"tokens_first": queries != 2} if op.updates else {})


@pytest.mark.parametrize(("name", "given"), list(zip(FORMS[2:], CALLS, strict=True)))
def test_the_kernels_build(name, given):
    op, args, options = call(name, *given, "cpu")
    plan = op.impls["cuda"].kernels.plan(op.signature.bind(*args, **options))
    assert compiler.compile_source(skeleton_source(plan, 90, aligned=True), 90).startswith(b"\x7fELF")


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMS)
@pytest.mark.parametrize("given", CALLS)
def test_stages_and_cache_writes_in_one_launch(name, given):
    op, args, options = call(name, *given, "cuda")
    before = [arg.clone() if torch.is_tensor(arg) else arg for arg in args]
    with ir.set_priority(["cuda"], strict=True):
        assert op.dispatch(*args, **options).provider == "cuda"
        result = op(*args, **options)
        if op.updates:
            assert_identical(op.inplace(*args, **options), result)
    assert_as_exact_as_native(op, result, before, options)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(2, 6, 3, 50), (1, 1, 3, 50), (2, 6, 1, 50), (3, 50)])
@pytest.mark.parametrize("additive", [False, True])
def test_a_mask_may_differ_by_head_and_by_token(shape, additive):
    query, (key, value) = randn(2, 6, 3, 64), randn(2, 2, 2, 50, 64)
    seen = torch.rand(shape, device=DEVICE) < 0.4
    with ir.set_priority(["cuda"], strict=True):
        check(query, key, value, torch.where(seen, randn(*shape), -torch.inf) if additive else seen, sinks=randn(6))


@pytest.mark.gpu
def test_one_index_outside_the_cache_writes_nothing_and_gives_nan():
    op, args, options = attention_call("cached", 2, 4, 2, 64, 70, torch.bfloat16, "cuda", 67, 4)
    before = [cache.clone() for cache in args[-3:-1]]
    attended, *caches = op.inplace(*args, **options)
    assert attended.isnan().all()
    assert_identical(caches, before)


def test_nine_tokens_are_left_to_the_next_provider(cuda_or_stand_in):
    calls = (attention_call("plain", 1, 4, 2, 64, 70, torch.bfloat16, DEVICE, 9, queries) for queries in (8, 9))
    with ir.set_priority(["cuda"]):
        assert [ops.attention.dispatch(*args, **options).provider for _, args, options in calls] == ["cuda", "native"]
