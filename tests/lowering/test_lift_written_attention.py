"""Attention that a model writes out as a product, a softmax and a second product."""

import pytest
import torch
import torch.nn.functional as F

from opir.ir import ops
from opir.lowering import LiftPass
from opir.lowering.effects import function_name
from opir.tools.demo import relative_error
from tests.helpers import DEVICE, assert_identical, randn, run_passes
from tests.lowering.test_lift import calls_of, run_without_new_guards
from tests.lowering.test_lift_attention import expanded

pytestmark = pytest.mark.usefixtures("native")


def inputs(tokens=1, dtype=torch.float32):
    """The query, grouped keys, values of another size, what each token sees, and sinks."""
    query = 2 * randn(3, tokens, 4, 16, dtype=dtype).transpose(1, 2)
    seen = (randn(3, 1, tokens, 7) > 0) | (torch.arange(7, device=DEVICE) == 2)
    return query, randn(3, 2, 7, 16, dtype=dtype), randn(3, 2, 7, 8, dtype=dtype), seen, randn(4, dtype=dtype) + 1


def additive(seen, dtype):
    return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, torch.finfo(dtype).min)


def attending(weigh):
    """A model from a function of the unscaled scores, the mask and the sinks."""
    return lambda q, k, v, seen, sinks: weigh(q @ expanded(k).transpose(2, 3), seen, sinks) @ expanded(v)


def capped(scores, seen, sinks):
    scores = torch.tanh(scores * 0.25 / 3) * 3 + additive(seen, scores.dtype)
    return F.dropout(F.softmax(scores, dim=-1, dtype=torch.float32).to(scores.dtype), p=0.1, training=False)


def beside(scores, sinks):
    return torch.cat([scores, sinks.reshape(1, -1, 1, 1).expand(scores.shape[0], -1, scores.shape[2], -1)], dim=-1)


def sunk(scores, seen, sinks):
    logits = beside(scores * 0.25 + additive(seen, scores.dtype), sinks)
    return F.softmax(logits - logits.max(dim=-1, keepdim=True).values, dim=-1, dtype=logits.dtype)[..., :-1]


def shifted(largest):
    return attending(lambda scores, *_: (scores - largest(scores)).softmax(-1))


def in_fp32(q, k, v, seen, sinks):
    scores = torch.matmul(q.float(), expanded(k).float().transpose(-1, -2)) / 4
    return torch.matmul(scores.softmax(3).to(v.dtype), expanded(v))


def by_einsum(first, second, layout=lambda heads: heads):
    def model(q, k, v, seen, sinks):
        scores = torch.einsum(first, layout(q), layout(expanded(k)))
        return torch.einsum(second, (scores * 0.25).softmax(-1), layout(expanded(v)))

    return model


def keys_by_token(q, k, v, seen, sinks):
    keys = expanded(k).transpose(1, 2).contiguous()
    return ((q * 0.25) @ keys.permute(0, 2, 3, 1)).softmax(-1) @ expanded(v)


SPELLINGS = {
    "bare": attending(lambda scores, *_: scores.softmax(-1)),
    "capped": attending(capped),
    "tanh_alone": attending(lambda scores, *_: scores.tanh().softmax(-1)),
    "sinks": attending(sunk),
    "sinks_unshifted": attending(lambda scores, _, sinks: beside(scores / 4, sinks).softmax(-1)[:, :, :, :7]),
    "amax": shifted(lambda scores: scores.amax(-1, keepdim=True)),
    "max": shifted(lambda scores: torch.max(scores, 3, True)[0]),
    "bias_first": attending(
        lambda scores, _, sinks: (sinks.view(4, 1, 1) * torch.arange(7, device=DEVICE) + scores).softmax(-1)
    ),
    "masked_fill": attending(lambda scores, seen, _: (0.3 * scores).masked_fill(~seen, float("-inf")).softmax(-1)),
    "finite_fill": attending(lambda scores, seen, _: (-0.3 * scores).masked_fill(seen == 0, -1e9).softmax(-1)),
    "where": attending(lambda scores, seen, _: torch.where(seen, scores / 4, -torch.inf).softmax(-1)),
    "where_hidden": attending(lambda scores, seen, _: torch.where(~seen, -1e20, scores / 4).softmax(-1)),
    "one_key_head": lambda q, k, v, *_: (q @ k[:, :1].mT).softmax(-1) @ v[:, :1],
    "in_fp32": in_fp32,
    "keys_by_token": keys_by_token,
    "einsum": by_einsum("b h i d, b h j d -> b h i j", "...ij,...jd->...id"),
    "einsum_by_token": by_einsum("...qhd,...khd->...hqk", "bhqk,bkhd->qdbh", lambda heads: heads.transpose(1, 2)),
}


def assert_lifted(backend):
    assert not {"matmul", "einsum", "softmax", "tanh", "max"} & set(map(function_name, backend.graph_post_pass.nodes))
    (call,) = calls_of(backend, ops.attention)
    return call


@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_is_lifted(name):
    model, args = SPELLINGS[name], inputs()
    result, backend = run_passes(model, [LiftPass()], *args)
    assert assert_lifted(backend).values()[1].shape[1] == (1 if name == "one_key_head" else 2)
    torch.testing.assert_close(result, model(*args), atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", ["capped", "sinks", "in_fp32"])
def test_in_bf16_it_is_no_further_from_the_exact_result(name):
    model, args = SPELLINGS[name], inputs(dtype=torch.bfloat16)
    result, backend = run_passes(model, [LiftPass()], *args)
    assert_lifted(backend)
    exact = model(*(arg.float() if arg.is_floating_point() else arg for arg in args))
    assert relative_error(result, exact) <= max(relative_error(model(*args), exact), 2**-8)


@pytest.mark.parametrize("name", ["capped", "sinks"])
def test_symbolic_sizes(name):
    def checked(q, k, v, seen, sinks):
        torch._check(k.shape[2] == v.shape[2])
        return SPELLINGS[name](q, k, v, seen, sinks)

    args = inputs()
    for arg, dims in zip(args, ([0], [0, 2], [0, 2], [0, 3]), strict=False):
        torch._dynamo.mark_dynamic(arg, dims)
    result, backend = run_without_new_guards(checked, *args)
    assert_lifted(backend)
    torch.testing.assert_close(result, checked(*args), atol=1e-5, rtol=1e-4)


def test_a_token_that_sees_nothing_through_a_finite_fill_gets_the_mean():
    query, key, value, seen, sinks = inputs()
    result, backend = run_passes(SPELLINGS["finite_fill"], [LiftPass()], 100 * query, key, value, seen & False, sinks)
    assert_lifted(backend)
    torch.testing.assert_close(result, expanded(value).mean(2, keepdim=True))


def causal(scores, *_):
    return (scores + torch.full((7, 7), torch.finfo(scores.dtype).min, device=DEVICE).triu(1)).softmax(-1)


@pytest.mark.parametrize("name", ["bare", "masked_fill", "where", "causal", "einsum_by_token"])
def test_many_tokens_are_lifted_where_pytorch_has_a_kernel(name):
    model, args = (SPELLINGS | {"causal": attending(causal)})[name], inputs(tokens=7)
    result, backend = run_passes(model, [LiftPass()], *args)
    assert assert_lifted(backend)["is_causal"] == (name == "causal")
    torch.testing.assert_close(result, model(*args), atol=1e-5, rtol=1e-4)


def returns_weights(q, k, v, *_):
    weights = (q @ expanded(k).mT).softmax(-1)
    return weights @ expanded(v), weights


def overwrites_keys(q, k, v, *_):
    keys = expanded(k)
    scores = q @ keys.mT
    keys.zero_()
    return scores.softmax(-1) @ expanded(v)


def writes_a_wide_copy(q, k, v, *_):
    q, k, v = q.half(), expanded(k).half(), expanded(v).half()
    wide = k.float()
    wide.mul_(2)
    return (q.float() @ wide.mT).softmax(-1).half() @ v


def writes_after_widening(q, k, v, *_):
    q, k, v = q.half(), expanded(k).half(), expanded(v).half()
    wide = q.float()
    q.zero_()
    return (wide @ k.float().mT).softmax(-1).half() @ v


def skips_a_key(q, k, v, _, sinks):
    return beside(q @ expanded(k)[:, :, :2].mT, sinks).softmax(-1)[..., ::2] @ expanded(v)[:, :, :2]


def under_autocast(*args):
    with torch.autocast(DEVICE, torch.float16):
        return SPELLINGS["bare"](*args)


def with_columns(column):
    return attending(lambda scores, *_: torch.cat([scores, column(scores)], -1).softmax(-1)[..., :-1])


NEAR_MISSES = {
    "weights": (returns_weights, 1, "also read elsewhere"),
    "dropout": (attending(lambda scores, *_: F.dropout(scores.softmax(-1), 0.5)), 1, "dropout"),
    "rounded": (attending(lambda scores, *_: scores.softmax(-1).half().float()), 1, "computes in torch.float16"),
    "small_fill": (attending(lambda s, seen, _: s.masked_fill(~seen, -5.0).softmax(-1)), 1, "may still have weight"),
    "sink_by_batch": (
        with_columns(lambda scores: torch.ones(3, 4, 1, 1, device=DEVICE).cumsum(0)),
        1,
        "one logit for each head",
    ),
    "negative_cap": (attending(lambda scores, *_: (-2 * scores.tanh()).softmax(-1)), 1, "softcap is -2"),
    "one_batch": (lambda q, k, v, *_: (q @ expanded(k)[:1].mT).softmax(-1) @ expanded(v), 1, "one batch"),
    "three_dimensions": (lambda q, k, v, *_: (q @ expanded(k)[0].mT).softmax(-1) @ expanded(v), 1, "not of shape"),
    "written": (overwrites_keys, 1, "writes to one of its tensors"),
    "written_copy": (writes_a_wide_copy, 1, "writes to one of its tensors"),
    "written_source": (writes_after_widening, 1, "writes to one of its tensors"),
    "autocast": (under_autocast, 1, "an input is torch.float32"),
    "capped_prefill": (SPELLINGS["capped"], 5, "more than one token"),
    "finite_prefill": (SPELLINGS["finite_fill"], 5, "may hide all keys"),
}
OTHERS = {
    "einsum_sums_apart": by_einsum("bhqd,bhke->bhqk", "bhqk,bhkd->bhqd"),
    "einsum_keeps_the_keys": by_einsum("bhqd,bhkd->bhqk", "bhqk,bhkd->bhkd"),
    "over_heads": attending(lambda scores, *_: scores.softmax(1)),
    "scaled_weights": attending(lambda scores, *_: scores.softmax(-1) * 2),
    "scaled_mask": attending(lambda scores, seen, _: ((scores + seen.float()) * 2).softmax(-1)),
    "cap_after_mask": attending(lambda scores, seen, _: (scores + seen.float()).tanh().softmax(-1)),
    "reciprocal": attending(lambda scores, *_: (2 / scores).softmax(-1)),
    "first_dropped": attending(lambda scores, _, sinks: beside(scores, sinks).softmax(-1)[..., 1:]),
    "strided": skips_a_key,
    "max_over_heads": shifted(lambda scores: scores.max(1, keepdim=True).values),
    "index_of_max": shifted(lambda scores: scores.max(1, keepdim=True)[1]),
}


@pytest.mark.parametrize("name", NEAR_MISSES | OTHERS)
def test_what_differs_stays_as_it_is(name):
    model, tokens, reason = NEAR_MISSES.get(name) or (OTHERS[name], 1, "")
    args = inputs(tokens)
    torch.manual_seed(1)
    result, backend = run_passes(model, [LiftPass()], *args)
    assert calls_of(backend, ops.attention) == []
    assert reason in str(backend.report)
    torch.manual_seed(1)
    assert_identical(result, model(*args))


def test_it_stays_where_a_gradient_is_needed():
    *args, sinks = inputs()
    _, backend = run_passes(SPELLINGS["sinks"], [LiftPass()], *args, sinks.requires_grad_())
    assert calls_of(backend, ops.attention) == []
    assert "a gradient is needed" in str(backend.report)
