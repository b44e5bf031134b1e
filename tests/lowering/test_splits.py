import pytest
import torch

import opir
from opir.layers import RotaryEmbedding
from opir.lowering import NoOpEliminationPass, ScatterSplitReplacementPass, SplitCoalescingPass
from opir.testing import TestBackend
from tests.helpers import DEVICE, assert_identical, randn

aten = torch.ops.aten
SIZES = [512, 256, 256]


def compile_with_passes(model, *args):
    backend = TestBackend(NoOpEliminationPass(), SplitCoalescingPass(), ScatterSplitReplacementPass())
    return torch.compile(model, backend=backend, fullgraph=True)(*args), backend


def rotating(dtype, clone=True, also_return=lambda qkv, q: ()):
    rope = RotaryEmbedding(64, 64, 16, 10000, True, dtype).to(DEVICE)

    def model(at, qkv):
        qkv = qkv.clone() if clone else qkv
        q, k, v = qkv.split(SIZES, dim=-1)
        q, k = rope(at, q, k)
        return q + 1, k + 2, v + 3, *also_return(qkv, q)

    args = torch.arange(5, device=DEVICE), randn(5, 1024, dtype=dtype)
    for arg in args:
        torch._dynamo.mark_dynamic(arg, 0)
    return model, args


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_an_inplace_rotary_leaves_no_scatter(dtype):
    model, args = rotating(dtype)
    result, backend = compile_with_passes(model, *args)
    assert backend.op_count(aten.slice_scatter.default, before=True) > 0
    assert (backend.op_count(aten.slice_scatter.default), backend.op_count(aten.split_with_sizes.default)) == (0, 1)
    assert_identical(result, model(*args))


@pytest.mark.parametrize(
    "options",
    [{"clone": False}, {"also_return": lambda qkv, q: (qkv,)}, {"also_return": lambda qkv, q: (q, qkv[:, 8:])}],
    ids=["input", "returned", "views_returned"],
)
def test_a_write_that_can_be_seen_survives(options):
    model, (at, qkv) = rotating(torch.float16, **options)
    copy = qkv.clone()
    actual, expected = opir.compile(model, fullgraph=True)(at, qkv), model(at, copy)
    assert_identical((actual, qkv), (expected, copy))
    assert [out.stride() for out in actual] == [out.stride() for out in expected]


def test_only_equal_splits_are_merged():
    def model(x):
        a, b, c, d = x.split([2, 6], -1), x.split([2, 6], 1), x.split([2, 6], 0), x.split([6, 2], 1)
        return a[0] + 1, b[1] + 2, c[0] + 3, d[0] + 4

    x, backend = randn(8, 8), TestBackend(SplitCoalescingPass())
    assert_identical(torch.compile(model, backend=backend)(x), model(x))
    assert [backend.op_count(aten.split_with_sizes.default, before) for before in (True, False)] == [4, 3]


@pytest.mark.parametrize(
    ("read", "scatters"),
    [
        (lambda y: y[2:4] * y[-2:], 0),
        (lambda y: y.chunk(4)[1] * y.chunk(4)[0], 0),
        (lambda y: y[3:5] * 2, 1),
        (lambda y: y[:, 2:4] * 2, 1),
        (lambda y: y[2:6:2] * 2, 1),
    ],
    ids=["slices", "chunks", "overlap", "other_dimension", "strided"],
)
def test_any_write_is_forwarded_to_reads_that_lie_on_it_or_beside_it(read, scatters):
    def model(x):
        y = x * 2
        y[2:4] = x[:2] * 4
        return read(y)

    x = randn(8, 8, dtype=torch.float32)
    result, backend = compile_with_passes(model, x)
    assert (
        backend.op_count(aten.slice_scatter.default, before=True),
        backend.op_count(aten.slice_scatter.default),
    ) == (1, scatters)
    assert_identical(result, model(x))


def test_the_backend_runs_them_and_then_the_users_own_pass():
    def model(x):
        y = x * 2
        y[2:4] = x[:2] * 4
        return y[2:4] * y[-2:]

    for enabled in (True, False):
        seen = []
        options = {"post_grad_custom_post_pass": lambda graph, seen=seen: seen.extend(n.target for n in graph.nodes)}
        config = opir.CompilationConfig(pass_config=opir.PassConfig(enable_noop=enabled))
        opir.compile(model, config, options=options)(randn(8, 8))
        assert (aten.mul.Tensor in seen, aten.slice_scatter.default in seen) == (True, not enabled)
