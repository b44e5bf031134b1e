"""Lifting by pattern: users' ops, and the built-in ones that are found in the same way."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from opir import OpirError, ir
from opir.ir import ops, registry
from opir.lowering import LiftPass, NoOpEliminationPass
from opir.lowering.lift import patterns
from opir.tools.explain import Explainer
from tests.helpers import assert_identical, randn, run_passes, unique


@pytest.fixture(autouse=True)
def forget_new_patterns():
    before = set(registry.all_ops())
    yield
    for op in set(registry.all_ops()) - before:
        op.patterns.clear()


def declare(function, **options):
    return ir.register_op(name=unique(function.__name__), lift=True, **options)(function)


def dyt(x: Tensor, gain: Tensor, alpha: float) -> Tensor:
    return gain * torch.tanh(alpha * x)


def lifted(model, *args, exact=True, **options):
    """The backend, once the rewritten model has given the model's own result."""
    with ir.set_priority(["native"]):
        actual, backend = run_passes(model, [NoOpEliminationPass(), LiftPass()], *args, **options)
    if exact:
        assert_identical(actual, model(*args))
    else:
        torch.testing.assert_close(actual, model(*args), atol=2**-6, rtol=2**-6)
    return backend


def misses(backend):
    return "\n".join(note.detail for note in backend.report.near_misses)


@pytest.mark.parametrize("dynamic", [False, True])
def test_any_spelling_of_the_body_is_found_with_its_own_numbers(dynamic):
    def model(x, gain, alpha):
        first = x.mul(alpha).tanh() * gain
        return torch.multiply(gain, F.tanh(first.to(x.dtype) * 3)).sum(-1)

    op = declare(dyt)
    assert lifted(model, randn(3, 8), randn(8), 0.25, dynamic=dynamic).op_count(op) == 2


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (lambda x, g: g * torch.tanh((0.5 * x).float()), "of tanh, the model has a cast to float32 where the pattern"),
        (lambda x, g: g * torch.sigmoid(0.5 * x), "the model has sigmoid where the pattern has tanh"),
        (lambda x, g: g * (0.5 * x).tanh_(), "tanh_ in place"),
        (lambda x, g: (g * (t := torch.tanh(0.5 * x)), t), "also read elsewhere"),
    ],
)
def test_a_near_miss_says_where_it_differs(model, why):
    op = declare(dyt)
    backend = lifted(model, randn(3, 8), randn(8))
    assert backend.op_count(op) == 0
    assert why in misses(backend) and f"not {op.name}" in misses(backend)


def test_a_constant_and_a_number_that_is_used_twice_must_agree():
    def capped(x: Tensor, limit: float) -> Tensor:
        return torch.tanh(x / limit) * limit + 1

    def model(x):
        return (x / 5.0).tanh() * 5.0 + 1, (x / 5.0).tanh() * 6.0 + 1, (x / 5.0).tanh() * 5.0 + 2

    op = declare(capped)
    backend = lifted(model, randn(3, 8))
    assert backend.op_count(op) == 1
    assert "6.0 where the pattern has 5.0" in misses(backend) or "5.0 where the pattern has 6.0" in misses(backend)
    assert "2 where the pattern has 1" in misses(backend)


def test_branches_on_none_bools_and_shapes_are_followed():
    def unit(x: Tensor, weight: Tensor | None = None, wide: bool = False) -> Tensor:
        rows = x.float() if wide else x
        rows = (rows / rows.abs().sum(-1, keepdim=True) * math.sqrt(x.shape[-1])).to(x.dtype)
        return rows if weight is None else rows * weight

    def model(x, weight):
        wide = x.float()
        return (
            x / x.abs().sum(dim=[1], keepdim=True) * 4.0,
            weight * (wide / wide.abs().sum(-1, True) * 4).type_as(x),
            x / x.abs().sum(-1, keepdim=True) * 5.0,
            x / x.abs().sum(0, keepdim=True) * 4.0,
        )

    op = declare(unit)
    graph = lifted(model, randn(16, 16), randn(16)).graph_post_pass
    calls = [op.signature.complete(node.args) for node in graph.nodes if node.target is op.torch_op]
    assert [(weight is not None, wide) for _, weight, wide in calls] == [(False, False), (True, True)]


def test_a_users_pattern_wins_over_the_built_in_ones_within_it():
    def gated_projection(x: Tensor, weight: Tensor, gate: Tensor) -> Tensor:
        return (F.silu(F.linear(x, weight)) * gate).neg()

    op = declare(gated_projection)
    backend = lifted(lambda x, w: -(x * F.silu(F.linear(x, w))), randn(2, 8), randn(8, 8))
    assert [backend.op_count(each) for each in (op, ops.linear, ops.silu_and_mul)] == [1, 0, 0]


def test_several_outputs_sizes_in_views_and_gradients():
    def grouped(x: Tensor, size: int) -> tuple[Tensor, Tensor]:
        groups = x.view(-1, size)
        largest = groups.amax(-1, keepdim=True)
        return largest, (groups - largest).view(x.shape)

    def model(x):
        largest = x.reshape(-1, 4).amax(1, keepdim=True)
        return (x.reshape(-1, 4) - largest).reshape(2, 8).square().sum() + largest.sum()

    op, x = declare(grouped), randn(2, 8, dtype=torch.float32, requires_grad=True)
    actual, backend = run_passes(model, [LiftPass()], x)
    assert backend.op_count(op) == 1
    torch.testing.assert_close(torch.autograd.grad(actual, x), torch.autograd.grad(model(x), x))


def test_nothing_is_lifted_across_a_write():
    def model(x, gain):
        x = x.clone()
        inner = torch.tanh(0.5 * x)
        x.add_(1)
        return gain * inner + x

    op = declare(dyt)
    backend = lifted(model, randn(3, 8), randn(8))
    assert backend.op_count(op) == 0 and "writes to one of its tensors" in misses(backend)


def test_float64_constants_are_compared_exactly():
    def shifted(x: Tensor) -> Tensor:
        return x.exp() + 0.3

    op = declare(shifted)
    x = randn(4, dtype=torch.float64)
    assert lifted(lambda x: (x.exp() + 0.3, x.exp() + 0.30000001), x).op_count(op) == 1


def router(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    top = logits.topk(k)
    return top.values.softmax(-1), top.indices


def scale_norm(x: Tensor, dim: int) -> Tensor:
    return x / torch.norm(x, dim=dim, keepdim=True)


def unit_groups(x: Tensor, groups: int) -> Tensor:
    parts = x.view(*x.shape[:-1], groups, -1)
    return (F.normalize(parts, dim=-1) * torch.linalg.vector_norm(parts, dim=-1)[..., None]).flatten(-2)


def sinkhorn(x: Tensor) -> Tensor:
    for dim in (-1, -2) * 20:
        x = x / x.sum(dim, keepdim=True)
    return x


@pytest.mark.parametrize(("body", "numbers"), [(router, (2,)), (scale_norm, (1,)), (unit_groups, (2,)), (sinkhorn, ())])
def test_a_model_that_holds_the_very_body_gets_the_op(body, numbers):
    op = declare(body)
    assert lifted(lambda x: body(x, *numbers), randn(2, 3, 8).abs()).op_count(op) == 1


def test_a_router_whose_indices_are_not_read():
    op = declare(router)
    assert lifted(lambda x: F.softmax(torch.topk(x, 3, dim=-1)[0], dim=-1), randn(2, 8)).op_count(op) == 1


def test_a_lifted_number_is_guarded():
    def model(x, gain, alpha):
        return gain * torch.tanh(alpha * x)

    op, args = declare(dyt), (randn(3, 8), randn(8))
    compiled = torch.compile(model, backend=(backend := Explainer()), dynamic=True)
    for alpha in (0.5, 0.25):
        assert_identical(compiled(*args, alpha), model(*args, alpha))
        assert op.name in backend.selected_impls


def test_a_near_miss_leaves_numbers_and_sizes_dynamic():
    def model(x, gain, temperature):
        return gain * torch.sigmoid(temperature * x) + gain * torch.tanh(x.shape[0] * x)

    declare(dyt)
    compiled = torch.compile(model, backend=(backend := Explainer()), dynamic=True)
    for rows, temperature in ((2, 0.5), (3, 0.25), (4, 0.75)):
        compiled(randn(rows, 8), randn(8), temperature)
    assert [report.selections for report in backend.reports] == [[]]


TABLE = torch.ones(8)


def _in_place(x, gain, alpha):
    y = alpha * x
    y += gain
    return y


@pytest.mark.parametrize(
    ("pattern", "why"),
    [
        (lambda x, gain, alpha: gain * x * alpha if x.sum() > 0 else x, "reads the value of a tensor"),
        (lambda x, gain, alpha: gain * x * alpha * x.max().item(), "reads the value of a tensor"),
        (lambda x, gain, alpha: gain * x * alpha * TABLE, "not made from its arguments"),
        (lambda x, gain, alpha: (x * alpha).mul_(gain), "mul_ in place"),
        (_in_place, "in place"),
        (lambda x, gain, alpha: gain * (x / (1 / alpha)).tanh(), "takes alpha as it is"),
        (lambda x, gain, alpha: (x * alpha).tanh(), "takes gain as it is"),
        (lambda x, gain, alpha: (x * alpha, gain), "does not return"),
        (lambda x, weight, alpha: weight * x * alpha, r"op's parameters, \(x, gain, alpha\)"),
        (3, "is a function"),
    ],
)
def test_a_pattern_that_cannot_be_traced_is_an_error_that_says_why(pattern, why):
    op = declare(dyt)
    with pytest.raises(OpirError, match=why):
        op.register_pattern(pattern)
    assert len(op.patterns) == 1


def test_an_op_whose_body_cannot_be_traced_is_not_declared():
    def branching(x: Tensor) -> Tensor:
        return x.exp() if x.sum() > 0 else -x

    name = unique("branching")
    with pytest.raises(OpirError, match="reads the value"):
        ir.register_op(name=name, lift=True)(branching)
    op = ir.register_op(name=name)(branching)
    with pytest.raises(OpirError, match="calls the op itself"):
        op.register_pattern(lambda x: op(x))


# The built-in patterns


def _moments(x, weight, bias):
    variance, mean = torch.var_mean(x.float(), dim=-1, keepdim=True, unbiased=False)
    return ((x - mean) / (variance + 1e-5) ** 0.5 * weight + bias).to(x.dtype)


def _cohere(x, weight, bias):
    wide = x.to(torch.float32)
    mean = wide.mean(-1, keepdim=True)
    variance = (wide - mean).pow(2).mean(-1, keepdim=True)
    return (weight.to(torch.float32) * ((wide - mean) * torch.rsqrt(variance + 1e-5))).to(x.dtype)


def _deberta(x, weight, bias):
    wide = x.float()
    mean = wide.mean(-1, keepdim=True)
    return weight * ((wide - mean) / torch.sqrt((wide - mean).pow(2).mean(-1, keepdim=True) + 1e-7)).to(x.dtype) + bias


def _by_var(x, weight, bias, **options):
    wide = x.float()
    return ((wide - wide.mean(-1, True)) * (wide.var(-1, keepdim=True, **options) + 1e-5).rsqrt()).type_as(x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize(
    "model",
    [
        lambda x, weight, bias: F.layer_norm(x, (64,), weight, bias),
        lambda x, weight, bias: torch.layer_norm(x, [64], weight, eps=1e-3),
        lambda x, weight, bias: F.layer_norm(x.float(), x.shape[-1:]).to(x.dtype),
        lambda *args: _by_var(*args, correction=0),
        _moments,
        _cohere,
        _deberta,
    ],
)
def test_layer_norm_is_lifted_whole(model, dtype):
    graph = lifted(
        model, *(randn(*shape, dtype=dtype) for shape in ((2, 3, 64), (64,), (64,))), exact=False
    ).graph_post_pass
    assert [node.target for node in graph.nodes if node.op.startswith("call")] == [ops.layer_norm.torch_op]


@pytest.mark.parametrize(
    ("model", "why"),
    [
        (_by_var, "the model has 1 where the pattern has 0"),
        (lambda x, *_: F.layer_norm(x, (3, 64)), "the model has"),
        (lambda x, *_: (x - x.mean(-1, True)) * (x.var(-1, False, True) + 1e-5).rsqrt(), "a cast to bfloat16"),
    ],
)
def test_what_only_resembles_layer_norm_stays(model, why):
    backend = lifted(model, randn(2, 3, 64), randn(64), randn(64))
    assert backend.op_count(ops.layer_norm) == 0 and why in misses(backend)


@pytest.mark.parametrize(
    ("activation", "op"),
    [
        (F.gelu, ops.gelu),
        (lambda h: F.gelu(h, approximate="tanh"), ops.gelu),
        (lambda h: h * 0.5 * (1.0 + torch.erf(h / math.sqrt(2.0))), ops.gelu),
        (
            lambda h: 0.5 * h * (1.0 + torch.tanh(math.sqrt(2.0 / math.pi) * (h + 0.044715 * torch.pow(h, 3.0)))),
            ops.gelu,
        ),
        (lambda h: h * 0.5 * (1.0 + torch.tanh(0.79788456 * h * (1 + 0.044715 * h * h))), ops.gelu),
        (F.relu, ops.relu),
        (lambda h: torch.square(F.relu(h)), ops.squared_relu),
        (lambda h: torch.sigmoid(h) * h, ops.silu),
    ],
)
def test_an_activation_is_lifted_after_a_product_and_nowhere_else(activation, op):
    def model(x, weight):
        return activation((x.view(-1, 16) @ weight).view(2, 3, 8)), activation(x), activation(x @ weight) + 1

    x, weight = randn(2, 3, 16, dtype=torch.float32), randn(16, 8, dtype=torch.float32)
    actual, backend = run_passes(model, [LiftPass()], x, weight)
    # The two GELUs differ by up to 5e-4.
    torch.testing.assert_close(actual, model(x, weight), atol=2e-5, rtol=2e-5)
    assert (backend.op_count(op), len(backend.report.rewrites)) == (1, 3)


@pytest.mark.parametrize(
    ("model", "op"),
    [
        (lambda x, w, b: torch.addmm(b, x, w), ops.matmul),
        (lambda x, w, b: x[None] @ w, ops.matmul),
        (lambda x, w, b: torch.mm(x, w), ops.matmul),
        (lambda x, w, b: b.addmm(x, w.t()), ops.linear),
        (lambda x, w, b: torch.addmm(b, x, w, alpha=2), None),
        (lambda x, w, b: torch.addmm(x, x, w), None),
        (lambda x, w, b: x @ w[None], None),
    ],
)
def test_a_product_takes_its_weight_as_it_is_stored(model, op):
    backend = lifted(model, randn(3, 16), torch.nn.Parameter(randn(16, 16)).requires_grad_(False), randn(16))
    calls = [node for node in backend.graph_post_pass.nodes if "opir" in str(node.target)]
    assert [(node.target, node.args[1].op) for node in calls] == ([(op.torch_op, "placeholder")] if op else [])


def test_every_outline_of_a_built_in_pattern_has_the_calls_that_its_first_one_needs():
    shapes = [shape for shape in patterns.shapes_of(["anywhere", "after_product"]) if not shape.pattern.is_users]
    assert len({shape.op for shape in shapes}) == 17
    assert all(patterns._needed_kinds(s.op, s.pattern) <= s.kinds | {(k, "cast") for k in s.kinds} for s in shapes)
