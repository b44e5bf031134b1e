"""Attention over keys and values that are expanded from a latent."""

import pytest
import torch
import torch.nn.functional as F

from opir.ir import ops
from opir.lowering import LiftPass
from tests.helpers import DEVICE, randn, run_passes

pytestmark = pytest.mark.usefixtures("native")
HEADS, KEY, SHARED, VALUE, LATENT = 4, 16, 8, 24, 32


def inputs(tokens=1, context=21, dtype=torch.float32):
    """The query, the latent, the part of the key that all heads share, the expansion's weight, and a mask."""
    query = randn(3, tokens, HEADS, KEY + SHARED, dtype=dtype).transpose(1, 2)
    caches = randn(3, 1, context, LATENT, dtype=dtype), randn(3, 1, context, SHARED, dtype=dtype)
    seen = (randn(3, 1, tokens, context) > 0) | (torch.arange(context, device=DEVICE) == 0)
    return query, *caches, randn(HEADS * (KEY + VALUE), LATENT, dtype=dtype) / 4, seen


def expand(latent, weight, bias=None):
    return F.linear(latent, weight, bias).view(3, latent.shape[-2], HEADS, -1).transpose(1, 2).split([KEY, VALUE], -1)


def by_cat(first, second):
    return torch.cat([first, second.expand(-1, HEADS, -1, -1)], -1)


def by_copies(first, second):
    keys = first.new_empty(*first.shape[:-1], KEY + SHARED)
    keys[..., :KEY].copy_(first)
    keys[..., KEY:].copy_(second.expand(-1, HEADS, -1, -1))
    return keys


def by_assignment(first, second):
    keys = first.new_zeros(*first.shape[:-1], KEY + SHARED)
    keys[:, :, :, -SHARED:] = second
    keys[:, :, :, :KEY] = first
    return keys


def attending(join=by_cat, expand=expand, before=lambda query: query):
    def model(query, latent, shared, weight, seen):
        query = before(query)
        keys, values = expand(latent, weight)
        return F.scaled_dot_product_attention(query, join(keys, shared), values, seen)

    return model


def two_products(latent, weight):
    parts = weight.split([HEADS * KEY, HEADS * VALUE])
    return [F.linear(latent, part).view(3, 21, HEADS, -1).transpose(1, 2) for part in parts]


def written_out(query, latent, shared, weight, seen):
    keys, values = expand(latent, weight)
    return ((query @ by_cat(keys, shared).mT * 0.3).masked_fill(~seen, -torch.inf).softmax(-1)) @ values


def with_the_querys_part_changed(query, latent, shared, weight, seen):
    first = query[..., :KEY] * 2
    query = torch.cat([first, query[..., KEY:]], -1)
    first.zero_()
    return attending()(query, latent, shared, weight, seen)


SPELLINGS = {
    "cat": attending(),
    "copies": attending(by_copies),
    "assignment": attending(by_assignment),
    "two_products": attending(expand=two_products),
    "three_dimensions": attending(expand=lambda latent, weight: expand(latent[:, 0], weight)),
    "joined_query": attending(before=lambda query: torch.cat([query[..., :KEY], -query[..., KEY:]], -1)),
    "query_joined_elsewhere": attending(before=lambda query: torch.cat([query[..., :3], -query[..., 3:]], -1)),
    "query_part_changed": with_the_querys_part_changed,
    "written_out": written_out,
}


def lifted(model, *args):
    copies = [arg.clone() for arg in args]
    result, backend = run_passes(model, [LiftPass()], *args)
    torch.testing.assert_close(result, model(*copies))
    return backend


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.parametrize("tokens", [1, 3])
def test_a_few_tokens_attend_to_the_latent_itself(name, tokens):
    backend = lifted(SPELLINGS[name], *inputs(tokens))
    assert [backend.op_count(op) for op in (ops.linear, ops.head_linear, ops.attention)] == [0, 2, 1]
    assert "copy_" not in str(backend.graph_post_pass)


def test_a_growing_context_needs_one_graph():
    args = inputs()
    for tensor, dim in ((args[1], 2), (args[2], 2), (args[4], 3)):
        torch._dynamo.mark_dynamic(tensor, dim)
    backend = lifted(attending(by_copies), *args)
    assert backend.op_count(ops.head_linear) == 2


def returning_values(query, latent, shared, weight, seen):
    keys, values = expand(latent, weight)
    return F.scaled_dot_product_attention(query, by_cat(keys, shared), values, seen), values


def then(change):
    def model(query, latent, shared, weight, seen):
        keys, values = expand(latent, weight)
        keys = by_copies(keys, shared)
        change(keys=keys, values=values, latent=latent, shared=shared)
        return F.scaled_dot_product_attention(query, keys, values, seen)

    return model


def of_two_latents(latent, weight):
    return expand(latent, weight)[0], expand(-latent, weight)[1]


def heads_innermost(latent, weight):
    return F.linear(latent, weight).view(3, 21, -1, HEADS).permute(0, 3, 1, 2).split([KEY, VALUE], -1)


def overlapping(first, second):
    keys = first.new_zeros(*first.shape[:-1], KEY + SHARED)
    keys[..., :KEY], keys[..., KEY - 1 : -1] = first, second
    return keys


ELSEWHERE = "also read elsewhere"
NEAR_MISSES = {
    "bias": (attending(expand=lambda latent, weight: expand(latent, weight, weight[:, 0])), "has a bias"),
    "values_returned": (returning_values, ELSEWHERE),
    "keys_changed": (then(lambda keys, **_: keys.mul_(2)), ELSEWHERE),
    "values_changed": (then(lambda values, **_: values.mul_(2)), None),
    "latent_changed": (then(lambda latent, **_: latent.mul_(2)), "part-way"),
    "shared_changed": (then(lambda shared, **_: shared.mul_(2)), "part-way"),
    "two_latents": (attending(expand=of_two_latents), None),
    "heads_innermost": (attending(expand=heads_innermost), None),
    "negated_view": (attending(expand=lambda *args: [torch._neg_view(part) for part in expand(*args)]), None),
    "overlapping": (attending(overlapping), None),
    "not_shared": (attending(lambda first, second: torch.cat([first, first[..., :SHARED] * second], -1)), None),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_keeps_its_expansion(name):
    model, reason = NEAR_MISSES[name]
    backend = lifted(model, *inputs())
    assert [backend.op_count(op) for op in (ops.head_linear, ops.attention)] == [0, 1]
    assert reason is None or reason in str(backend.report)


@pytest.mark.parametrize(("tokens", "context"), [(5, 5), (17, 40)])
def test_a_prompt_keeps_its_expansion(tokens, context):
    backend = lifted(attending(), *inputs(tokens, context))
    assert [backend.op_count(op) for op in (ops.head_linear, ops.attention)] == [0, 1]


def test_float16_keeps_its_expansion_since_the_query_could_overflow():
    query, latent, shared, weight, seen = inputs(dtype=torch.float16)
    args = query * 300, latent / 1000, shared, weight * 1000, seen
    result, backend = run_passes(attending(), [LiftPass()], *args)
    assert result.isfinite().all()
    assert "overflow float16" in str(backend.report)
