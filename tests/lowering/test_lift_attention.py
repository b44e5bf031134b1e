import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa

from opir.ir import ops
from opir.lowering import LiftPass
from opir.lowering.effects import function_name
from tests.helpers import DEVICE, assert_agrees, assert_identical, randn, run_passes
from tests.lowering.test_lift import calls_of, run_without_new_guards

pytestmark = pytest.mark.usefixtures("native")


def assert_same(actual, expected):
    """On a GPU, PyTorch may pick another kernel for grouped heads than for repeated ones."""
    if DEVICE == "cpu":
        assert_identical(actual, expected)
    else:
        assert_agrees(ops.attention, actual, expected)


def inputs(tokens=1, heads=2, dtype=torch.bfloat16):
    query = randn(3, tokens, 4, 16, dtype=dtype).transpose(1, 2)
    return query, *(randn(3, heads, 7, 16, dtype=dtype) for _ in "kv"), randn(3, 1, tokens, 7) > -1


def expanded(x):
    batch, heads, tokens, size = x.shape
    return x[:, :, None, :, :].expand(batch, heads, 4 // heads, tokens, size).reshape(batch, 4, tokens, size)


def before_a_transposition(x):
    x = x.transpose(1, 2)
    batch, tokens, heads, size = x.shape
    return x[:, :, :, None].expand(-1, -1, -1, 4 // heads, -1).reshape(batch, tokens, 4, size).transpose(1, 2)


REPEATS = {
    "expand": expanded,
    "unsqueeze": lambda x: x.unsqueeze(2).expand(-1, -1, 4 // x.shape[1], -1, -1).flatten(1, 2),
    "repeat_of_a_new_dimension": lambda x: x.unsqueeze(2).repeat(1, 1, 4 // x.shape[1], 1, 1).view(3, 4, 7, 16),
    "interleave": lambda x: x.repeat_interleave(4 // x.shape[1], dim=1),
    "interleave_function": lambda x: torch.repeat_interleave(x, repeats=4 // x.shape[1], dim=-3).contiguous(),
    "transposed": before_a_transposition,
}


def attending(repeat):
    return lambda q, k, v, mask: sdpa(q, repeat(k), repeat(v), mask, scale=0.3)


def heads_read(backend):
    return [call.values()[1].shape[1] for call in calls_of(backend, ops.attention)]


@pytest.mark.parametrize(("tokens", "heads"), [(1, 2), (5, 2), (1, 1)])
@pytest.mark.parametrize("name", REPEATS)
def test_the_repeat_is_dropped(name, tokens, heads):
    model, args = attending(REPEATS[name]), inputs(tokens, heads)
    result, backend = run_passes(model, [LiftPass()], *args)
    assert heads_read(backend) == [heads]
    assert not {"expand", "repeat", "repeat_interleave"} & set(map(function_name, backend.graph_post_pass.nodes))
    assert_same(result, model(*args))


def causal_prefill(q, k, v, mask):
    tokens = q.shape[2]
    return sdpa(q, expanded(k)[:, :, :tokens, :], expanded(v)[..., :tokens, :], is_causal=True)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        causal_prefill,
        attending(expanded),
        lambda q, k, v, mask: sdpa(query=q, key=k, value=v, attn_mask=mask[0, 0], enable_gqa=True),
        lambda q, k, v, mask: sdpa(q, k, v[..., :8], mask.to(q.dtype).log(), 0.0, enable_gqa=True),
    ],
    ids=["causal", "masked", "keywords", "additive"],
)
def test_options_and_symbolic_sizes(model, dynamic):
    def checked(q, k, v, mask):
        # The op would add a guard for this, which PyTorch assumes without one.
        torch._check(k.shape[2] == v.shape[2])
        return model(q, k, v, mask)

    args = inputs(tokens=5)
    for arg in args if dynamic else ():
        torch._dynamo.mark_dynamic(arg, [0, 2, 3] if arg.dtype == torch.bool else [0, 2])
    result, backend = run_without_new_guards(checked, *args)
    assert heads_read(backend) == [2]
    assert_same(result, model(*args))


def test_the_op_reads_the_caches_own_nodes_after_their_write():
    def model(q, keys, values, mask):
        at = torch.full((1,), 3, device=DEVICE)
        keys.index_copy_(2, at, q[:, :2])
        values[:, :, at] = q[:, 2:]
        return sdpa(q, expanded(keys), expanded(values), mask)

    args = inputs()
    expected = model(*(arg.clone() for arg in args))
    result, backend = run_passes(model, [LiftPass()], *args)
    (call,) = calls_of(backend, ops.attention)
    assert call["key"].op == call["value"].op == "placeholder"
    assert_same(result, expected)


def written_after_the_repeat(write):
    def model(q, k, v, mask):
        k = k.clone()
        repeated = expanded(k)
        write(k, repeated)
        return sdpa(q, repeated, expanded(v), mask)

    return model


NO_REPEATS = {
    "tile": attending(lambda x: x.repeat(1, 2, 1, 1)),
    "tile_by_expand": attending(lambda x: x[:, None].expand(-1, 2, -1, -1, -1).flatten(1, 2)),
    "merged_with_tokens": attending(lambda x: x[:, :, :, None].expand(-1, -1, -1, 2, -1).reshape(3, 4, 7, 16)),
    "some_heads": attending(lambda x: x.repeat_interleave(3, 1)[:, 2:]),
    "uneven": attending(lambda x: x.repeat_interleave(torch.tensor([1, 3], device=DEVICE), 1, output_size=4)),
    "keys_alone": lambda q, k, v, mask: sdpa(q, expanded(k), torch.cat([v, v], 1), mask),
    "source_written": written_after_the_repeat(lambda source, repeated: source.zero_()),
    "repeat_written": written_after_the_repeat(lambda source, repeated: repeated[:, 0].zero_()),
}


@pytest.mark.parametrize("name", NO_REPEATS)
def test_what_only_resembles_a_repeat_is_kept(name):
    args = inputs()
    result, backend = run_passes(NO_REPEATS[name], [LiftPass()], *args)
    assert heads_read(backend) == [4]
    assert_same(result, NO_REPEATS[name](*args))


def with_a_kernel_picked(q, k, v, mask):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v)


def under_autocast(q, k, v, mask):
    with torch.autocast(DEVICE, torch.float16):
        return sdpa(q, k, v)


NEAR_MISSES = {
    "dropout": (lambda q, k, v, mask: sdpa(q, k, v, dropout_p=0.5), "dropout"),
    "three_dimensions": (lambda q, k, v, mask: sdpa(q[0], k[0], v[0]), "not of shape"),
    "one_batch": (lambda q, k, v, mask: sdpa(q, k[:1], v[:1]), "broadcast"),
    "one_query_head": (lambda q, k, v, mask: sdpa(q[:, :1], k, v), "broadcast"),
    "double": (lambda q, k, v, mask: sdpa(q.double(), k.double(), v.double()), "torch.float64"),
    "kernel": (with_a_kernel_picked, "sdpa_kernel"),
    "autocast": (under_autocast, "autocast casts"),
}


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_stays_as_it_is_and_says_why(name):
    (model, reason), args = NEAR_MISSES[name], inputs(heads=4)
    torch.manual_seed(1)
    result, backend = run_passes(model, [LiftPass()], *args)
    assert backend.report.rewrites == []
    assert reason in str(backend.report)
    torch.manual_seed(1)
    assert_identical(result, model(*args))


def test_a_kernel_picked_around_the_call_is_respected():
    with sdpa_kernel(SDPBackend.MATH):
        _, backend = run_passes(attending(expanded), [LiftPass()], *inputs())
    assert backend.report.rewrites == []


def test_it_stays_where_a_gradient_is_needed():
    model, (q, k, v, mask) = attending(expanded), inputs(dtype=torch.float32)
    result, backend = run_passes(model, [LiftPass()], q, k.requires_grad_(), v, mask)
    assert "a gradient is needed" in str(backend.report)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), k) for y in (result, model(q, k, v, mask))))
