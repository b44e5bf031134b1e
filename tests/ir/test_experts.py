"""`ops.experts`, its products and the router, on every provider that runs here."""

import functools
import math

import pytest
import torch

from opir import OpirError, ir
from opir.ir import ops
from tests.helpers import DEVICE, assert_agrees, assert_identical, without_inductor
from tests.mixtures import LAYOUTS, by_hand, experts_call
from tests.providers.launches import assert_as_exact_as_native

# Triton's interpreter is wrong for bf16, and `cuda` takes no fp32.
HALF = torch.bfloat16 if DEVICE == "cuda" else torch.float16


def served(provider, args, options):
    assert ops.experts.dispatch(*args, **options).provider == provider
    return ops.experts(*args, **options)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_native_is_the_loop_over_tokens_and_experts(layout, native):
    args, options = experts_call(5, torch.float64, **LAYOUTS[layout])
    torch.testing.assert_close(ops.experts(*args, **options), by_hand(*args, **options))


@pytest.mark.parametrize("tokens", [1, 3, 20])
def test_native_is_the_same_without_looking_at_the_indices(tokens):
    args, options = experts_call(tokens, torch.float64, **LAYOUTS["clamped"])
    args[1][0, 0], args[1][-1, 1] = 6, -1
    traced = torch.compile(ops.experts.native, backend="eager", fullgraph=True)
    torch.testing.assert_close(traced(*args, **options), by_hand(*args, **options))


@pytest.mark.parametrize("layout", LAYOUTS)
def test_kernels_are_as_exact_as_native(layout, kernel):
    args, options = experts_call(3, HALF, **LAYOUTS[layout])
    result = served(kernel, args, options)
    assert_as_exact_as_native(ops.experts, result, args, options)
    assert_identical(ops.experts(*args, **options), result)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("tokens", "dtype", "sizes"),
    [
        (1, torch.bfloat16, {"count": 128, "k": 8, "hidden": 2048, "inner": 768}),
        (4, torch.float16, {"count": 8, "k": 3, "hidden": 2880, "inner": 1416}),
        (16, torch.bfloat16, {"count": 16, "k": 1, "hidden": 8, "inner": 8}),
        (2, torch.bfloat16, {"count": 20, "k": 13, "hidden": 200, "inner": 4104}),
    ],
)
def test_kernels_at_the_sizes_of_models(layout, tokens, dtype, sizes, kernel):
    args, options = experts_call(tokens, dtype, **sizes, **LAYOUTS[layout])
    result = served(kernel, args, options)
    assert_as_exact_as_native(ops.experts, result, args, options)
    assert_identical([ops.experts(*args, **options) for _ in range(10)], [result] * 10)


@pytest.mark.parametrize("layout", ["usual", "clamped"])
def test_routing_at_its_edges(layout, provider):
    """All tokens go to expert 1. Experts 0 and 5, where a stray index would land, have no token and are NaN."""
    args, options = experts_call(4, HALF, k=3, **LAYOUTS[layout])
    args[1] = torch.tensor([[1, 2, 3], [1, 6, 4], [-1, 1, 1], [1, 1 << 32, 2]], device=DEVICE)
    args[2][1, 1] = 0
    clean = served(provider, args, options)
    assert_as_exact_as_native(ops.experts, clean, args, options)
    for weights in args[3:]:
        weights[0] = weights[5] = math.nan
    args[0][0] = args[2][2, 0] = math.nan
    spoiled = ops.experts(*args, **options)
    assert spoiled[0].isnan().all()
    assert_identical(spoiled[1:], clean[1:])


def test_no_tokens(provider):
    args, options = experts_call(0, HALF)
    assert served(provider, args, options).shape == (0, 40)


def test_strided_and_unaligned_arguments(provider):
    args, options = experts_call(3, HALF, biased=True)
    expected = served(provider, args, options)

    def shifted(tensor):
        return torch.cat([tensor.flatten()[:1], tensor.flatten()])[1:].view(tensor.shape)

    x, indices, shares, *weights = args
    given = torch.cat([x, x[:, :3]], 1)[:, :40], indices.int().T.contiguous().T, shares.float().T.contiguous().T
    assert_agrees(ops.experts, served(provider, [*given, *map(shifted, weights)], options), expected)


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_sum_is_rounded_only_after_its_bias_is_added(tokens, provider):
    half_step, new = torch.finfo(HALF).eps / 2, functools.partial(torch.zeros, dtype=HALF, device=DEVICE)
    x, indices = new(tokens, 8), new(tokens, 1, dtype=torch.int64)
    x[:, 0], x[:, 1] = 1, half_step
    args = x, indices, new(2, 8, 8) + 1, new(2, 8) + half_step
    for run in (ops.experts_up, torch.compile(ops.experts_up.native, backend="eager", fullgraph=True)):
        assert run(*args).unique().tolist() == [1 + 2 * half_step]


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_are_those_of_the_loop(compiled):
    args, options = experts_call(7, torch.float32, **LAYOUTS["clamped"])
    args[1][args[1] == 2] = 6
    floats = [tensor.requires_grad_() for tensor in args if tensor.is_floating_point()]
    grad = torch.randn_like(args[0])
    expected = torch.autograd.grad(by_hand(*args, **options), floats, grad.double())
    with torch.no_grad():
        args[3][2] = args[4][2] = math.nan
    with without_inductor():
        function = torch.compile(ops.experts, backend="opir", fullgraph=True) if compiled else ops.experts
        actual = torch.autograd.grad(function(*args, **options), floats, grad)
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 4, 300])
def test_it_is_captured_at_every_size_and_follows_new_indices(tokens, provider):
    args, options = experts_call(tokens, HALF)
    ops.experts(*args, **options)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = ops.experts(*args, **options)
    for _ in range(3):
        args[1].copy_(torch.randint_like(args[1], 6))
        graph.replay()
        assert_identical(result, ops.experts(*args, **options))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["usual", "clamped"])
def test_an_expert_beyond_two_to_the_31_elements(layout, kernel):
    args, options = experts_call(1, HALF, count=3, **LAYOUTS[layout])
    args[1][0] = torch.tensor([2, 0])
    expected = ops.experts(*args, **options)
    memory = args[3].new_empty((1 << 31) + (1 << 16))
    for place in (3, 4):
        spread = memory.as_strided(args[place].shape, (1 << 30, *args[place].stride()[1:]), place * 4096)
        args[place] = spread.copy_(args[place])
    assert_identical(ops.experts(*args, **options), expected)


@pytest.mark.parametrize(
    ("place", "change", "message"),
    [
        (0, lambda x: x[None], r"Pass x as \(tokens, hidden\)"),
        (0, lambda x: x[:, :8], "gate_up has shape"),
        (0, lambda x: x.half(), "Cast them to one dtype"),
        (1, lambda indices: indices[:2], r"indices as \(tokens, k\)"),
        (1, lambda indices: indices.float(), "int32 or int64"),
        (2, lambda shares: shares[:, :1], "a weight for each index"),
        (3, lambda gate_up: gate_up.mT, "transposed=True"),
        (3, lambda gate_up: gate_up[:0], "one or more matrices"),
        (4, lambda down: down[..., :8], "down has shape"),
        (5, lambda bias: bias[0], "gate_up_bias has shape"),
        (6, lambda bias: bias[:, :8], "down_bias has shape"),
    ],
)
def test_shapes_that_do_not_fit(place, change, message):
    args, _ = experts_call(3, torch.float32, biased=True)
    args[place] = change(args[place])
    with pytest.raises(OpirError, match=message):
        ops.experts(*args)


def test_options_that_do_not_fit():
    (*rest, gate_up, down), _ = experts_call(3, torch.float32)
    with pytest.raises(OpirError, match="Did you mean 'silu_and_mul'"):
        ops.experts(*rest, gate_up, down, activation="silu_mul")
    with pytest.raises(OpirError, match="no gate to interleave"):
        ops.experts(*rest, gate_up[:, :24], down, activation="relu", interleaved=True)
    with pytest.raises(OpirError, match="Pass an even number"):
        ops.experts(*rest, gate_up[:, :47], down)
    with pytest.raises(OpirError, match="6 experts, and down 5"):
        ops.experts(*rest, gate_up, down[:5])


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("batch", [1, 5])
def test_head_linear_on_views(transposed, batch):
    x = torch.randn(batch, 4, 1, 200, device=DEVICE).to(HALF)[..., :136].transpose(1, 2)
    stored = (torch.randn(4, 272, 136, device=DEVICE) / 12).to(HALF)
    weight = stored[:, 136:] if transposed else stored[:, 200:]
    assert ops.head_linear.dispatch(x, weight, transposed).provider == ("cuda" if DEVICE == "cuda" else "native")
    heads = [
        x[:, :, head].double() @ (matrix if transposed else matrix.T).double() for head, matrix in enumerate(weight)
    ]
    assert_agrees(ops.head_linear, ops.head_linear(x, weight, transposed), torch.stack(heads, 2).to(HALF))


def test_widened_linear_keeps_the_bits_that_linear_rounds_off():
    x, weight, bias = ops.linear.generate_inputs(3, 256, torch.bfloat16, DEVICE)
    assert ops.widened_linear.dispatch(x, weight, bias).provider == ("cuda" if DEVICE == "cuda" else "native")
    exact = x.double() @ weight.double().T + bias.double()
    torch.testing.assert_close(ops.widened_linear(x, weight, bias), exact.float(), atol=1e-5, rtol=1e-5)


@pytest.fixture(params=ops.route.supported_providers())
def router(request):
    with ir.set_priority([request.param], strict=True):
        yield


def test_a_closed_group_loses_to_negative_scores(router):
    """Biased, the scores are -0.1, -0.2, -0.5 and -0.6."""
    logits, bias = torch.zeros(1, 4, device=DEVICE), torch.tensor([-0.6, -0.7, -1.0, -1.1], device=DEVICE)
    options = {"scoring": "sigmoid", "groups": 2, "group_score": 2, "scale": 3.0}
    weights, indices = ops.route(logits, 2, bias, **options)
    assert indices.tolist() == [[0, 1]]
    torch.testing.assert_close(weights, torch.full_like(weights, 1.5))
    assert sorted(ops.route(logits, 2, bias, masked=0.0, **options)[1][0].tolist()) == [2, 3]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("groups", [1, 3])
def test_equal_logits_nan_and_infinities_still_choose_distinct_experts(dtype, groups, router):
    logits = torch.zeros(4, 12, dtype=dtype, device=DEVICE)
    logits[1], logits[2, 1:], logits[3] = math.nan, -math.inf, -math.inf
    weights, indices = ops.route(logits, 3, renormalise=True, groups=groups)
    assert all(len(set(row) & set(range(12))) == 3 for row in indices.tolist())
    torch.testing.assert_close(weights[[0, 2]], weights.new_tensor([[1 / 3] * 3, [1, 0, 0]]))
    assert indices[2, 0] == 0 and weights[[1, 3]].isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(
    ("count", "k", "options"),
    [
        (128, 8, {"renormalise": True}),
        (7, 7, {"scale": 2.5}),
        (60, 4, {"scoring": "sigmoid"}),
        (512, 10, {"renormalise": True, "epsilon": 0.5}),
        (256, 8, {"biased": True, "scoring": "sigmoid", "groups": 8, "top_groups": 4, "group_score": 2}),
        (160, 6, {"groups": 8, "top_groups": 3, "masked": 0.0}),
        (900, 32, {"biased": True, "groups": 30, "top_groups": 7, "group_score": 3, "renormalise": True}),
    ],
)
def test_the_cuda_router_chooses_as_native_does(dtype, count, k, options):
    # Distinct numbers that bf16 holds, so that there are no ties.
    steps = torch.arange(0x3D00, 0x3D00 + count, dtype=torch.int16, device=DEVICE).view(torch.bfloat16)
    values = steps * (1 - 2 * (torch.arange(count, device=DEVICE) % 2))
    logits, options = values[torch.rand(37, count, device=DEVICE).argsort(-1)].to(dtype), dict(options)
    bias = torch.randn(count, device=DEVICE) / 8 if options.pop("biased", False) else None
    actual = ops.route.impls["cuda"](logits, k, bias, dtype=dtype, **options)
    assert_agrees(ops.route, actual, ops.route.native(logits, k, bias, dtype=dtype, **options))


def test_the_gradient_of_the_routers_weights():
    logits = torch.randn(5, 8, device=DEVICE, requires_grad=True)
    grad = torch.randn(5, 3, device=DEVICE)
    actual = torch.autograd.grad(ops.route(logits, 3, renormalise=True)[0], logits, grad)
    torch.testing.assert_close(actual, torch.autograd.grad(logits.topk(3).values.softmax(-1), logits, grad))


@pytest.mark.parametrize(
    ("k", "options", "message"),
    [
        (9, {}, "Pass from 1 to 8"),
        (5, {"groups": 2}, "Pass from 1 to 4"),
        (1, {"groups": 3}, "divides the experts"),
        (1, {"groups": 4, "group_score": 3}, "a group's size"),
        (1, {"scoring": "tanh"}, "'softmax' or 'sigmoid'"),
        (1, {"bias": torch.zeros(7, device=DEVICE)}, r"floats of shape \(8,\)"),
    ],
)
def test_routers_that_cannot_be(k, options, message):
    with pytest.raises(OpirError, match=message):
        ops.route(torch.zeros(2, 8, device=DEVICE), k, **options)
