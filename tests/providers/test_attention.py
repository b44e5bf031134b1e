"""Attention for one token, against float64."""

import itertools

import pytest
import torch

from opir import OpirError, ir
from opir.ir import ops
from opir.ir.ops.attention import cached_attention
from tests.conftest import PROVIDERS
from tests.helpers import DEVICE, assert_identical, randn
from tests.providers.launches import ATTENTIONS, assert_as_exact_as_native, attention_call

gpu = pytest.mark.gpu


def exact_attention(query, key, value, mask=None, scale=None, softcap=None, sinks=None, value_query=None):
    if value_query is not None:
        query, key = torch.cat([query, value_query], -1), torch.cat([key, value], -1)
    group = query.shape[1] // key.shape[1]
    key, value = (heads.double().repeat_interleave(group, 1) for heads in (key, value))
    scores = query.double() @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = (scores / softcap).tanh() * softcap
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    share = 1 if sinks is None else (scores.logsumexp(-1, keepdim=True) - sinks.double()[:, None, None]).sigmoid()
    return (scores.softmax(-1) * share).nan_to_num(0.0) @ value


def check(query, key, value, mask=None, **options):
    actual, tolerance = ops.attention(query, key, value, mask, **options), ops.attention.tolerance(query.dtype)
    assert actual.is_contiguous()
    exact = exact_attention(query, key, value, mask, **options)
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


@pytest.mark.parametrize(
    ("shape", "value_size"),
    [
        ((2, 4, 4, 192, 70), 128),
        ((1, 8, 1, 8, 40), 264),
        ((1, 4, 1, 576, 150), 512),
        ((1, 3, 1, 520, 33), 24),
        pytest.param((2, 8, 2, 512, 300), 512, marks=gpu),
        pytest.param((3, 16, 1, 576, 9000), 576, marks=gpu),
        pytest.param((1, 16, 16, 192, 16411), 128, marks=gpu),
    ],
)
def test_large_heads_and_values_of_another_size(kernel, shape, value_size):
    query, key, _ = heads(*shape)
    check(query * 3, key, randn(*key.shape[:-1], value_size))


def test_values_that_are_the_first_columns_of_the_keys(kernel):
    query, key, _ = heads(1, 4, 1, 576, 40)
    check(query * 3, key, key[..., :512])


def latent_heads(batch, query_heads, key_heads, size, tokens, value_size, dtype=torch.bfloat16):
    """The query, keys and values; and the query of the values."""
    query, key, _ = heads(batch, query_heads, key_heads, size, tokens, dtype)
    value_query = 2 * randn(batch, 1, query_heads, value_size, dtype=dtype).transpose(1, 2)
    return (4 * query, key, randn(*key.shape[:-1], value_size, dtype=dtype)), value_query


@pytest.mark.parametrize(
    "shape",
    [
        (1, 16, 1, 64, 150, 512),
        (2, 6, 2, 8, 1, 40),
        pytest.param((1, 16, 1, 64, 1024, 512), marks=gpu),
        pytest.param((1, 16, 1, 64, 16411, 512), marks=gpu),
        pytest.param((1, 128, 1, 128, 3000, 512), marks=gpu),
        pytest.param((5, 40, 1, 32, 700, 264), marks=gpu),
        pytest.param((3, 7, 1, 72, 2500, 72), marks=gpu),
        pytest.param((130, 16, 1, 64, 300, 512), marks=gpu),
    ],
)
def test_values_that_are_part_of_the_keys(kernel, shape):
    for dtype in (torch.bfloat16, torch.float16):
        tensors, value_query = latent_heads(*shape, dtype)
        check(*tensors, value_query=value_query)


@pytest.mark.parametrize("tokens", [100, pytest.param(5000, marks=gpu)])
def test_a_value_query_with_masks_a_soft_cap_and_sinks(provider, tokens):
    tensors, value_query = latent_heads(3, 4, 1, 16, tokens, 72)
    for mask in list(masks(tokens).values())[:: 1 if DEVICE == "cuda" else 2]:
        check(*tensors, mask, value_query=value_query)
        added = torch.where(mask, randn(*mask.shape), -torch.inf)
        check(*tensors, added, value_query=value_query, softcap=2.0, sinks=randn(4) + 3)


@pytest.mark.parametrize("hidden", [False, torch.finfo(torch.bfloat16).min])
def test_a_value_query_reads_no_masked_row(kernel, hidden):
    (query, key, value), value_query = latent_heads(1, 4, 1, 16, 200, 64)
    seen = masks(200)["sliding window"]
    mask = seen if hidden is False else torch.where(seen, 0.0, hidden).bfloat16()
    expected = check(query, key, value, mask, value_query=value_query)
    key[:, :, ~seen[0]] = value[:, :, ~seen[0]] = torch.nan
    assert_identical(ops.attention(query, key, value, mask, value_query=value_query), expected)


def test_heads_past_the_limit_are_left_to_native():
    with ir.set_priority(PROVIDERS):
        assert ops.attention.dispatch(*heads(1, 2, 1, 584, 9)).provider == "native"


@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}, {"softcap": 1e4}])
@pytest.mark.parametrize("size", [32, pytest.param(576, marks=gpu)])
def test_float32(options, size):
    with ir.set_priority(["triton"], strict=True):
        check(*heads(2, 4, 2, size, 150, torch.float32), scale=1.7 / size**0.5, **options)


@pytest.mark.parametrize("tokens", [5, 200, pytest.param(9000, marks=gpu)])
@pytest.mark.parametrize("sink_dtype", [torch.bfloat16, torch.float32])
def test_a_soft_cap_and_sinks(provider, tokens, sink_dtype):
    query, key, value = heads(2, 4, 2, 32, tokens)
    sinks = torch.tensor([1, 0, -torch.inf, 0, 9, 0, 6], dtype=sink_dtype, device=DEVICE)[::2]
    cases = [{}, {"softcap": 1.5}, {"sinks": sinks}, {"softcap": 1.5, "sinks": sinks}]
    results = [check(query * 2, key, value, **options) for options in cases]
    assert not any(torch.allclose(a, b, rtol=0.1, atol=1e-4) for a, b in itertools.combinations(results, 2))


def test_the_cap_comes_before_the_mask_and_a_sink_is_not_masked(provider):
    tensors, mask = heads(3, 4, 2, 32, 200), masks(200)["left padding, and a row that sees nothing"]
    for options in ({"softcap": 0.5}, {"sinks": randn(4) + 3}):
        assert not check(*tensors, mask, **options)[2].any()
        assert not check(*tensors, torch.where(mask, 3 * randn(*mask.shape), -torch.inf), **options)[2].any()


def test_a_sink_by_hand(provider):
    query, key, value = torch.zeros(3, 1, 2, 3, 8, dtype=torch.float16, device=DEVICE)
    sinks = torch.tensor([1.0, 5.0], device=DEVICE).log()
    assert ops.attention(query[:, :, :1], key, value + 8, sinks=sinks)[0, :, 0, 0].tolist() == [6, 3]


def test_a_sink_of_nan_shows(provider):
    sinks = torch.tensor([0, torch.nan], device=DEVICE)
    assert ops.attention(*heads(1, 2, 1, 16, 300), sinks=sinks).isnan().all(-1).flatten().tolist() == [False, True]


def test_gradients_with_a_soft_cap_and_sinks():
    tensors = [randn(*shape, dtype=torch.float64, requires_grad=True) for shape in [(1, 4, 3, 2), *[(1, 2, 3, 2)] * 2]]
    sinks = randn(4, dtype=torch.float64, requires_grad=True)

    def causal(query, key, value, sinks):
        return ops.attention(query, key, value, is_causal=True, softcap=0.7, sinks=sinks)

    mask = torch.ones(3, 3, dtype=torch.bool, device=DEVICE).tril()
    torch.testing.assert_close(causal(*tensors, sinks), exact_attention(*tensors, mask, softcap=0.7, sinks=sinks))
    assert torch.autograd.gradcheck(causal, (*tensors, sinks))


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


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"softcap": cap}, "number above 0") for cap in (0.0, -1.0, torch.inf, torch.nan)),
        ({"sinks": torch.zeros(2, device=DEVICE)}, r"shape \(4,\)"),
        ({"sinks": torch.zeros(4, dtype=torch.int32, device=DEVICE)}, "a float for each query head"),
        ({"value_query": torch.zeros(1, 4, 1, 8, dtype=torch.bfloat16, device=DEVICE)}, r"\(1, 4, 1, 16\)"),
        ({"value_query": torch.zeros(1, 4, 1, 16, device=DEVICE)}, "Pass torch.bfloat16"),
    ],
)
def test_impossible_options(provider, options, message):
    with pytest.raises(OpirError, match=message):
        ops.attention(*heads(1, 4, 2, 16, 5), **options)


@gpu
@pytest.mark.parametrize("sizes", [(576, 512), (264, 8), (64, 512)])
def test_cache_writes_of_large_heads(sizes):
    query, keys, _ = heads(2, 4, 2, sizes[0], 70)
    values, key, value = randn(2, 2, 70, sizes[1]), randn(2, 2, 1, sizes[0]), randn(2, 2, 1, sizes[1])
    args = query, key, value, keys, values, torch.tensor([41], device=DEVICE)
    _, *written = cached_attention.native(*args)
    with ir.set_priority(["cuda"], strict=True):
        attended, *_ = cached_attention.inplace(*args)
        assert_identical([attended, keys, values], [check(query, *written), *written])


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
@pytest.mark.parametrize("name", ["cached", "rotary_latent"])
@pytest.mark.parametrize("index", [70, -71, 2**32 + 1])
def test_an_index_outside_the_cache_writes_nothing_and_gives_nan(name, index):
    op, (*args, _), options = attention_call(name, 2, 4, 2, 64, 70, torch.bfloat16, "cuda")
    before = [cache.clone() for cache in args[-2:]]
    attended, *caches = op.inplace(*args, torch.tensor([index], device=DEVICE), **options)
    assert attended.isnan().all()
    assert_identical(caches, before)


def test_a_negative_index_counts_from_the_end():
    op, (*args, _), options = attention_call("cached", 2, 4, 2, 64, 70, torch.bfloat16, DEVICE, 69)
    last, minus_one = (op(*args, torch.tensor([n], dtype=torch.int32, device=DEVICE), **options) for n in (69, -1))
    assert_identical(minus_one, last)
    assert_identical(last[1][:, :, 69:], args[1])
