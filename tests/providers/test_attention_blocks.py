"""Masked attention for many tokens, against float64."""

import pytest
import torch
import torch.nn.functional as F

import opir
from opir import ir
from opir.ir import ops
from opir.lowering import LiftPass
from tests.faults.forms import placed
from tests.helpers import DEVICE, assert_identical, randn, run_passes, without_inductor
from tests.lowering.test_lift import calls_of, run_without_new_guards
from tests.lowering.test_lift_attention import expanded
from tests.lowering.test_lift_written_attention import SPELLINGS, inputs

gpu = pytest.mark.gpu


@pytest.fixture(autouse=True)
def triton():
    with ir.set_priority(["triton"]):
        yield


def check(query, key, value, mask, **options):
    assert ops.attention.dispatch(query, key, value, mask, **options).provider == "triton"
    actual, tolerance = ops.attention(query, key, value, mask, **options), ops.attention.tolerance(query.dtype)
    assert ops.attention.dispatch(query, key, value, mask, **options).provider == "triton", "it did not build"
    assert actual.is_contiguous()
    # With sinks, native writes the scores out on every device. These take no share.
    options = {"sinks": torch.full(query.shape[1:2], -torch.inf, device=DEVICE)} | options
    wide = (given.double() if given.is_floating_point() else given for given in (query, key, value, mask))
    exact = ops.attention.native(*wide, **options)
    torch.testing.assert_close(actual.double(), exact, atol=tolerance.atol, rtol=tolerance.rtol)
    assert (actual - exact).norm() <= tolerance.rtol * exact.norm()
    return actual


def heads(batch, query_heads, key_heads, queries, keys, size=16, value_size=None, dtype=torch.bfloat16):
    query = randn(batch, queries, query_heads, size, dtype=dtype).transpose(1, 2)
    return query, *(randn(batch, key_heads, keys, width, dtype=dtype) for width in (size, value_size or size))


def behind(queries, keys, cached):
    """How far each key lies behind each token."""
    return torch.arange(cached, cached + queries, device=DEVICE)[:, None] - torch.arange(keys, device=DEVICE)


def additive(seen, hidden, dtype=torch.bfloat16):
    return torch.zeros_like(seen, dtype=dtype).masked_fill(~seen, hidden)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        ((1, 4, 2, 70, 300, 64), torch.bfloat16),
        ((2, 3, 1, 33, 200, 72), torch.float16),
        ((1, 2, 2, 17, 150, 192, 128), torch.bfloat16),
        ((1, 2, 1, 2, 100, 256), torch.float16),
        ((1, 7, 1, 9, 90, 8, 40), torch.float32),
        ((1, 2, 1, 16, 1100, 96), torch.bfloat16),
        ((1, 2, 1, 3, 1, 16), torch.bfloat16),
        pytest.param((1, 8, 2, 1000, 4096, 64), torch.bfloat16, marks=gpu),
        pytest.param((3, 8, 2, 515, 1501, 128), torch.float16, marks=gpu),
        pytest.param((1, 32, 8, 16, 16384, 128), torch.bfloat16, marks=gpu),
        pytest.param((2, 4, 2, 300, 1024, 256), torch.float32, marks=gpu),
    ],
)
def test_shapes(shape, dtype):
    queries, keys = shape[3:5]
    check(*heads(*shape, dtype=dtype), behind(queries, keys, keys * 7 // 8 - queries + 2) >= 0)


def masks(queries, keys):
    distance, key = behind(queries, keys, keys - queries - 30), torch.arange(keys, device=DEVICE)
    starts = torch.tensor([70, keys - 50], device=DEVICE).view(2, 1, 1, 1)
    return {
        "left padding, and rows that see nothing": (distance >= 0) & (key >= starts),
        "sliding window": (distance >= 0) & (distance < 180),
        "a hole": (distance >= 0) & ((key < 100) | (key > 103)),
        "for each head": (distance >= 0) & (distance < torch.tensor([3, keys], device=DEVICE).view(2, 1, 1)),
        "one row for all tokens": key >= starts,
        "one entry for all keys": torch.rand(2, 1, queries, 1, device=DEVICE) < 0.8,
        "strided": (torch.rand(keys, queries, device=DEVICE) < 0.5).t(),
        "nothing": distance > keys,
    }


@pytest.mark.parametrize("name", masks(1, 1))
@pytest.mark.parametrize("lengths", [(20, 256), pytest.param((200, 4400), marks=gpu)])
def test_masks(name, lengths):
    tensors, seen = heads(2, 2, 1, *lengths), masks(*lengths)[name]
    check(*tensors, seen)
    check(*tensors, additive(seen, -torch.inf))


def test_a_bias():
    seen = behind(40, 200, 130) >= 0
    check(*heads(1, 2, 1, 40, 200), torch.where(seen, randn(2, 40, 200), -torch.inf))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_a_row_of_the_lowest_finite_value_attends_to_every_key(dtype):
    query, key, value = heads(1, 2, 1, 12, 200, dtype=dtype)
    seen = behind(12, 200, -4) >= 0
    # In fp16 the lowest value swallows no score, and only rounds it.
    query[:, :, :4] *= dtype != torch.float16
    attended = check(query, key, value + 1, additive(seen, torch.finfo(dtype).min, dtype))
    assert attended[:, :, :4].min() > 0.5


@pytest.mark.parametrize("hidden", [False, -torch.inf, torch.finfo(torch.bfloat16).min])
def test_hidden_blocks_are_not_read(hidden):
    (query, key, value), distance = heads(1, 2, 1, 40, 512), behind(40, 512, 300)
    seen = (distance >= 0) & (distance < 150)
    mask = seen if hidden is False else additive(seen, hidden)
    expected = check(query, key, value, mask)
    for held in (key, value):
        held[:, :, :128] = held[:, :, 384:] = torch.nan
    assert_identical(ops.attention(query, key, value, mask), expected)


@pytest.mark.parametrize("keys", [200, 1024])
def test_a_soft_cap_and_sinks(keys):
    (query, key, value), seen = heads(1, 2, 1, 30, keys), behind(30, keys, 160) >= 0
    seen[3] = False
    sinks = torch.tensor([5, 0, -torch.inf], device=DEVICE)[::2]
    check(query * 2, key, value, seen, softcap=1.5)
    check(query * 2, key, value, additive(seen, -torch.inf), sinks=sinks)


def test_large_scores():
    query, key, value = heads(1, 2, 1, 20, 200)
    check(query * 1e6, key * 1e6, value, behind(20, 200, 150) >= 0)


def test_a_nan_in_the_mask_shows():
    mask = additive(behind(3, 200, 10) >= 0, -torch.inf)
    mask[1, 170] = torch.nan
    assert ops.attention(*heads(1, 1, 1, 3, 200), mask).isnan().all(-1).flatten().tolist() == [False, True, False]


def test_views_of_larger_misaligned_buffers():
    (query, key, value), seen = heads(2, 2, 1, 20, 150, 24), behind(20, 150, 130) >= 0
    views = placed(query, offset=1, gap=3), placed(key, offset=3, gap=8), placed(value, order=(2, 0, 1, 3))
    assert_identical(check(*views, placed(seen, offset=1, gap=5)), ops.attention(query, key, value, seen))


@gpu
def test_offsets_past_32_bits():
    query, key, value = heads(1, 2, 1, 20, 130)
    memory = key.new_empty(130, 17 << 20)
    memory[:, :16] = key[0, 0]
    check(query, memory[None, None, :, :16], value, behind(20, 130, 110) >= 0)


def test_other_calls_are_left_to_native():
    (query, key, value), seen = heads(1, 2, 1, 20, 30), behind(20, 30, 10) >= 0
    assert ops.attention.dispatch(query, key, value, seen).provider == "triton"
    for chosen in (
        ops.attention.dispatch(query, key, value),
        ops.attention.dispatch(query, key, value, seen, scale=-1.0),
        ops.attention.dispatch(query, key, value, seen, value_query=query),
        ops.attention.dispatch(*heads(1, 2, 1, 20, 30, 264), seen),
        ops.attention.dispatch(query.requires_grad_(), key, value, seen),
    ):
        assert chosen.provider == "native"


@pytest.mark.parametrize("name", ["capped", "sinks", "where_hidden"])
def test_attention_that_is_written_out_is_lifted(name):
    def checked(q, k, v, seen, sinks):
        torch._check(k.shape[2] == v.shape[2])
        return SPELLINGS[name](q, k, v, seen, sinks)

    args = inputs(tokens=19)
    for arg, dims in zip(args, ([2], [2], [2], [2, 3]), strict=False):
        torch._dynamo.mark_dynamic(arg, dims)
    result, backend = run_without_new_guards(checked, *args)
    (call,) = calls_of(backend, ops.attention)
    assert call.values()[1].shape[1] == 2
    torch.testing.assert_close(result, checked(*args), atol=1e-5, rtol=1e-4)


def test_a_causal_mask_stays_beside_a_soft_cap():
    def model(query, key, value):
        return (query @ key.mT).tanh().masked_fill(behind(9, 9, 0) < 0, -torch.inf).softmax(-1) @ value

    args = heads(1, 2, 2, 9, 9, dtype=torch.float32)
    result, backend = run_passes(model, [LiftPass()], *args)
    assert [call["is_causal"] for call in calls_of(backend, ops.attention)] == [False]
    torch.testing.assert_close(result, model(*args), atol=1e-5, rtol=1e-4)


@without_inductor()
def test_one_graph_serves_every_width_and_capacity():
    def chunk(query, key, value, keys, values, cached):
        rows = torch.arange(query.shape[2], device=DEVICE) + cached
        seen = rows[:, None] >= torch.arange(keys.shape[2], device=DEVICE)
        written = keys.index_copy_(2, rows, key), values.index_copy_(2, rows, value)
        return F.scaled_dot_product_attention(query, *map(expanded, written), seen).transpose(1, 2).flatten(2)

    compiled = opir.compile(chunk, fullgraph=True)
    for width, capacity in ((20, 64), (16, 208), (40, 40)):
        fresh, caches = heads(1, 4, 2, width, width, dtype=torch.float32), randn(2, 1, 2, capacity, 16).float()
        args = *fresh, *(cache.clone() for cache in caches), torch.tensor(capacity - width, device=DEVICE)
        for arg in args[:5]:
            torch._dynamo.mark_dynamic(arg, 2)
        with torch.compiler.set_stance("default" if width == 20 else "fail_on_recompile"):
            actual = compiled(*args)
        torch.testing.assert_close(actual, chunk(*fresh, *caches, args[5]), atol=1e-5, rtol=1e-4)
        assert_identical(list(args[3:5]), list(caches))
    assert list(opir.selected_impls(compiled)["attention"].values()) == ["triton"]
