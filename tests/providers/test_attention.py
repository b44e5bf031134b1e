"""Attention for one token, against float64."""

import pytest
import torch

from opir import OpirError, ir
from opir.ir import ops
from tests.helpers import DEVICE, assert_identical, randn
from tests.providers.launches import ATTENTIONS, assert_as_exact_as_native, attention_call

gpu = pytest.mark.gpu


def exact_attention(query, key, value, mask=None, scale=None):
    group = query.shape[1] // key.shape[1]
    key, value = (heads.double().repeat_interleave(group, 1) for heads in (key, value))
    scores = query.double() @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1).nan_to_num(0.0) @ value


def check(query, key, value, mask=None, scale=None):
    actual, tolerance = ops.attention(query, key, value, mask, scale=scale), ops.attention.tolerance(query.dtype)
    assert actual.is_contiguous()
    exact = exact_attention(query, key, value, mask, scale)
    torch.testing.assert_close(actual.double(), exact, atol=tolerance.atol, rtol=tolerance.rtol)
    assert (actual - exact).norm() <= tolerance.rtol * exact.norm()
    return actual


def heads(batch, query_heads, key_heads, size, tokens, dtype=torch.bfloat16):
    return attention_call("plain", batch, query_heads, key_heads, size, tokens, dtype, DEVICE)[1]


@pytest.mark.parametrize(
    "shape",
    [
        (1, 8, 2, 64, 300),
        (2, 3, 3, 16, 1),
        (1, 7, 1, 128, 77),
        (2, 4, 2, 96, 131),
        (1, 4, 1, 256, 200),
        (1, 24, 1, 8, 33),
        pytest.param((1, 32, 8, 64, 16411), marks=gpu),
        pytest.param((1, 4, 1, 256, 9000), marks=gpu),
        pytest.param((64, 32, 8, 128, 1500), marks=gpu),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_shapes(kernel, shape, dtype):
    check(*heads(*shape, dtype))


def test_float32():
    with ir.set_priority(["triton"], strict=True):
        check(*heads(2, 4, 2, 32, 150, torch.float32), scale=0.3)


def masks(tokens):
    key = torch.arange(tokens, device=DEVICE)
    starts = torch.tensor([0, tokens - 40, tokens], device=DEVICE).view(3, 1, 1, 1)
    return {
        "left padding, and a row that sees nothing": key >= starts,
        "sliding window": ((key > tokens - 150) & (key < tokens - 90))[None],
        "for each head": torch.rand(3, 4, 1, tokens, device=DEVICE) < torch.rand(4, 1, 1, device=DEVICE) ** 4,
        "one entry for all keys": torch.tensor([True, False, True], device=DEVICE).view(3, 1, 1, 1),
        "strided": (torch.rand(tokens, 3, 1, 1, device=DEVICE) < 0.5).permute(1, 2, 3, 0),
    }


@pytest.mark.parametrize("name", masks(1))
@pytest.mark.parametrize("tokens", [200, pytest.param(5000, marks=gpu)])
def test_masks(provider, name, tokens):
    tensors, mask = heads(3, 4, 2, 32, tokens), masks(tokens)[name]
    check(*tensors, mask)
    check(*tensors, torch.where(mask, randn(*mask.shape), -torch.inf))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_mask_of_the_lowest_finite_value_hides_keys_only_beside_open_ones(kernel, dtype):
    query, key, value = heads(3, 4, 2, 32, 200, dtype)
    mask = torch.where(masks(200)["left padding, and a row that sees nothing"], 0.0, torch.finfo(dtype).min).to(dtype)
    assert check(query * (mask[..., -1:] == 0), key, value, mask)[2].any()


@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.bfloat16).min])
def test_masked_keys_are_not_read(kernel, hidden):
    query, key, value = heads(1, 4, 2, 64, 400)
    seen = masks(400)["sliding window"]
    mask = seen if hidden is False else torch.where(seen, 0.0, hidden).bfloat16()
    expected = check(query, key, value, mask)
    key[:, :, ~seen[0]] = value[:, :, ~seen[0]] = torch.nan
    assert_identical(ops.attention(query, key, value, mask), expected)


def test_a_nan_that_is_attended_to_shows(kernel):
    query, key, value = heads(2, 2, 1, 16, 300)
    key[0, 0, 170, 3] = torch.nan
    assert ops.attention(query, key, value).isnan().all(-1).flatten().tolist() == [True, True, False, False]


def test_large_scores(kernel):
    query, key, value = heads(1, 4, 4, 64, 300)
    check(query * 30, key * 30, value)


def test_views_of_larger_misaligned_buffers(kernel):
    query = randn(2, 1, 6, 40)[:, :, 1:5, 1:33].transpose(1, 2)
    key, value = randn(2, 2, 90, 2, 40)[:, :, 5:, :, 3:35].transpose(2, 3)
    assert_identical(check(query, key, value), ops.attention(query.clone(), key.contiguous(), value.contiguous()))


@pytest.mark.parametrize("causal", [False, True])
def test_native_serves_a_prefill(causal):
    query, key, value = randn(2, 4, 9, 16), randn(2, 2, 9, 16), randn(2, 2, 9, 16)
    assert ops.attention.dispatch(query, key, value, None, causal).provider == "native"
    mask = torch.ones(9, 9, dtype=torch.bool, device=DEVICE).tril() if causal else None
    actual = ops.attention(query, key, value, is_causal=causal).double()
    torch.testing.assert_close(actual, exact_attention(query, key, value, mask), atol=2**-7, rtol=2**-6)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda q, k, v: (q[:, :3], k, v), "divides"),
        (lambda q, k, v: (q, k, v[:, :, :4]), "same tokens"),
        (lambda q, k, v: (q, k, v.float()), "one dtype"),
        (lambda q, k, v: (q, k, v, q[..., :4] > 0), "does not broadcast"),
        (lambda q, k, v: (q, k, v, q[..., :5].int()), "boolean mask"),
        (lambda q, k, v: (q, k, v, q[..., :5] > 0, True), "is_causal"),
    ],
)
def test_impossible_arguments(provider, change, message):
    with pytest.raises(OpirError, match=message):
        ops.attention(*change(*heads(1, 4, 2, 16, 5)))


@gpu
@pytest.mark.parametrize("name", ATTENTIONS[1:])
@pytest.mark.parametrize(
    ("shape", "position"),
    [((1, 32, 8, 64, 1024), 512), ((3, 12, 1, 96, 70), 0), ((2, 8, 4, 256, 300), 299), ((1, 4, 2, 128, 9000), 8191)],
)
def test_stages_and_cache_writes_in_the_same_launch(name, shape, position):
    op, args, options = attention_call(name, *shape, torch.bfloat16, "cuda", position)
    with ir.set_priority(["cuda"], strict=True):
        assert op.dispatch(*args, **options).provider == "cuda"
        before = [arg.clone() if torch.is_tensor(arg) else arg for arg in args]
        result = op(*args, **options)
        assert_identical(list(args), before)
        apart = op.evaluate(op.signature.bind(*args, **options), lambda part, given: part.signature.call(part, given))
        assert_identical(result, apart)
        if op.updates:
            updated = op.inplace(*args, **options)
            assert_identical(updated, result)
            assert updated[1] is args[-3] and updated[2] is args[-2]
    assert_as_exact_as_native(op, result, before, options)


@gpu
@pytest.mark.parametrize("index", [70, -71, 2**32 + 1])
def test_an_index_outside_the_cache_writes_nothing_and_gives_nan(index):
    op, (*args, _), options = attention_call("cached", 2, 4, 2, 64, 70, torch.bfloat16, "cuda")
    before = [cache.clone() for cache in args[3:]]
    attended, *caches = op.inplace(*args, torch.tensor([index], device="cuda"), **options)
    assert attended.isnan().all()
    assert_identical(caches, before)


def test_a_negative_index_counts_from_the_end():
    op, (*args, _), options = attention_call("cached", 2, 4, 2, 64, 70, torch.bfloat16, DEVICE, 69)
    last, minus_one = (op(*args, torch.tensor([n], dtype=torch.int32, device=DEVICE), **options) for n in (69, -1))
    assert_identical(minus_one, last)
    assert_identical(last[1][:, :, 69:], args[1])
