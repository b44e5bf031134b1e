"""Lifting routers and experts, and the steps in place that they are written with."""

import pytest
import torch
import torch.nn.functional as F

import opir
from opir.ir import ops
from opir.lowering import LiftPass, NoOpEliminationPass, WriteForwardingPass
from tests.helpers import DEVICE, assert_identical, randn, run_passes

pytestmark = pytest.mark.usefixtures("native")


def lifted(function, *args, dynamic=None):
    return run_passes(function, [WriteForwardingPass(), NoOpEliminationPass(), LiftPass()], *args, dynamic=dynamic)


def softmax_first(logits, bias):
    weights, indices = torch.topk(F.softmax(logits, dim=1, dtype=torch.float), 3, sorted=False)
    weights /= weights.sum(dim=-1, keepdim=True)
    return weights.to(logits.dtype), indices


def softmax_last(logits, bias):
    best, indices = logits.topk(3, dim=-1)
    return best.softmax(1), indices


def sigmoid_last(logits, bias):
    best, indices = (40 + logits).topk(3, dim=-1)  # every sigmoid is 1
    return best.sigmoid(), indices


def grouped(masked):
    def router(logits, bias):
        scores = logits.float().sigmoid()
        choice = scores + bias
        merits = choice.view(-1, 4, 4).topk(2, dim=-1)[0].sum(dim=-1)
        kept = torch.zeros_like(merits)
        kept.scatter_(1, merits.topk(2, dim=-1, sorted=False)[1], 1)
        kept = kept.unsqueeze(-1).expand(-1, 4, 4).reshape(-1, 16).bool()
        indices = choice.masked_fill(~kept, masked).topk(3, dim=-1, sorted=False)[1]
        weights = scores.gather(1, indices)
        weights /= weights.sum(dim=-1, keepdim=True) + 1e-20
        return weights * 2.5, indices

    return router


def routing_inputs():
    """Distinct logits. About three biased scores of a token are above 0, so the value that masks matters."""
    logits = (torch.rand(9, 16, device=DEVICE).argsort(-1) - 8).bfloat16() / 4
    return logits, torch.linspace(-0.8, -0.7, 16, device=DEVICE)


def by_expert(weights, indices):
    return weights.new_zeros(len(weights), 16).scatter(1, indices, weights)


@pytest.mark.parametrize(
    ("router", "dynamic"),
    [(softmax_first, True), (softmax_last, False), (sigmoid_last, False), (grouped(-torch.inf), True)],
)
def test_a_router_is_lifted_whole(router, dynamic):
    inputs = routing_inputs()
    actual, backend = lifted(router, *inputs, dynamic=dynamic)
    assert backend.op_count(ops.route) == 1
    torch.testing.assert_close(by_expert(*actual), by_expert(*router(*inputs)))
    assert all(node.target.__name__ in ("getitem", "add") or "route" in node.name for node in calls_after(backend))


def calls_after(backend):
    return [node for node in backend.graph_post_pass.nodes if node.op.startswith("call_")]


def test_groups_that_are_masked_with_zero_stay_so():
    _, backend = lifted(grouped(0.0), *routing_inputs())
    (node,) = [node for node in calls_after(backend) if "route" in node.name]
    assert node.args[ops.route.signature.names.index("masked")] == 0.0


def test_a_router_whose_scores_are_also_read_stays_and_is_listed():
    def model(x, logits, gate_up, down):
        scores = logits.softmax(-1)
        weights, indices = scores.topk(2)
        return ops.experts(x, indices, weights, gate_up, down), scores

    x, _, _, gate_up, down, *_ = ops.experts.generate_inputs(3, 16, torch.float32, DEVICE)
    (call,) = opir.explain(model, x, torch.randn(3, 6, device=DEVICE), gate_up, down).plain
    assert call.call == "router's topk" and "also read elsewhere" in call.reason


def test_scores_in_16_bits_choose_otherwise_and_stay():
    _, backend = lifted(lambda logits: tuple(logits.softmax(-1).topk(2)), randn(4, 16))
    assert backend.op_count(ops.route) == 0


def test_a_choice_of_no_experts_stays():
    (weights, _), backend = lifted(lambda logits: tuple(logits.float().softmax(-1).topk(0)), randn(4, 16))
    assert weights.shape == (4, 0) and backend.op_count(ops.route) == 0


def test_a_router_with_an_input_in_float64_keeps_its_rounding():
    def routers(logits, bias):
        best, scores = (logits + bias).topk(2), logits.sigmoid()
        indices = (scores + bias).topk(2).indices
        return best.values.float().softmax(-1), best.indices, scores.gather(-1, indices), indices

    inputs = randn(4, 16, dtype=torch.float32), randn(16, dtype=torch.float64) + 1e8
    assert_identical(lifted(routers, *inputs)[0], routers(*inputs))


def test_sampling_is_no_router():
    def sample(x, weight):
        return F.linear(x, weight).topk(5).values.exp()

    assert not opir.explain(sample, randn(2, 16), randn(32, 16)).plain


def clamped(gate, up):
    gate = gate.clamp(min=None, max=0.5)
    return (up.clamp(min=-0.5, max=0.5) + 1) * (gate * torch.sigmoid(gate * 1.5))


ACTIVATIONS = {
    "halves": (lambda h: F.gelu((parts := h.chunk(2, -1))[0], approximate="tanh") * parts[1], 24, 1),
    "interleaved": (lambda h: clamped(h[..., ::2], h[..., 1::2]), 24, 1),
    "ungated": (lambda h: F.relu(h).square(), 48, 1),
    "up_first": (lambda h: F.silu((parts := h.chunk(2, -1))[1]) * parts[0], 24, 0),
}


@pytest.mark.parametrize(("name", "transposed"), [*((name, True) for name in ACTIVATIONS), ("halves", False)])
def test_two_products_around_an_activation_are_experts(name, transposed):
    activation, inner, count = ACTIVATIONS[name]

    def model(x, indices, shares, up, down, bias):
        hidden = activation(ops.experts_up(x, indices, up, bias, transposed).flatten(0, 1))
        return ops.experts_down(hidden.reshape(*indices.shape, inner), indices, shares, down, None, transposed)

    x, indices, shares, up, _, bias, _ = ops.experts.generate_inputs(3, 48, torch.float32, DEVICE)
    weights = (w.mT if transposed else w for w in (up, randn(6, 48, inner, dtype=torch.float32)))
    actual, backend = lifted(model, *(inputs := (x, indices, shares, *weights, bias)))
    assert backend.op_count(ops.experts) == count
    torch.testing.assert_close(actual, model(*inputs))


@pytest.mark.parametrize(("k", "dynamic"), [(1, False), (2, True)])
def test_every_expert_on_weighted_inputs_becomes_the_chosen_ones(k, dynamic):
    def model(x, logits, gate_up, down, k):
        best, indices = logits.topk(k, dim=1)
        scores = torch.full_like(logits, -torch.inf).scatter_(1, indices, best).sigmoid()
        rows = x.repeat(len(gate_up), 1) * scores.t().reshape(-1, 1)
        gate, up = torch.bmm(rows.view(len(gate_up), -1, x.shape[1]), gate_up).chunk(2, dim=-1)
        return torch.bmm(up * F.silu(gate), down).sum(dim=0)

    x, logits, gate_up, down = (randn(*s, dtype=torch.float32) for s in ((5, 8), (5, 4), (4, 8, 12), (4, 6, 8)))
    logits[0] += 40  # the sigmoids are all 1, and the logits still decide
    actual, backend = lifted(model, x, logits, gate_up, down, k, dynamic=dynamic)
    assert backend.op_count(ops.experts) == backend.op_count(ops.route) == 1
    torch.testing.assert_close(actual, model(x, logits, gate_up, down, k))


def test_logits_in_fp32_read_the_weight_as_it_is_stored():
    def model(x, weight):
        return F.linear(x.type(torch.float32), weight.float())

    actual, backend = lifted(model, *(inputs := (randn(2, 16), randn(8, 16))))
    assert backend.op_count(ops.widened_linear) == 1
    assert_identical(actual, model(*inputs))


def twice(x):
    y = x + 1
    y /= 3
    y.mul_(x)
    later = y[0]
    y *= 2
    return y, later + 0


def after_a_view(x):
    y = x + 1
    early = y[0]
    y /= 3
    return y, early + 0


def through_a_view(x):
    y = x + 1
    y[0].div_(3)
    return y


def of_a_part(x):
    best = x.topk(2)
    best[0].div_(3)
    return best[0] + 0, best[1]


def with_a_wider_operand(x):
    y = x + 1
    y /= x.float() + 9
    return y


@pytest.mark.parametrize(
    ("function", "taken"),
    [
        (twice, 2),
        (of_a_part, 1),
        (after_a_view, 0),
        (through_a_view, 0),
        (with_a_wider_operand, 0),
        (lambda x: x.div_(3) + 1, 0),
        (lambda x: x.contiguous().div_(3) + x, 0),
        (lambda x: F.dropout(x, 0.5, False).div_(3) + x, 0),
    ],
)
def test_only_a_step_on_a_temporary_is_taken_out_of_place(function, taken):
    x = randn(3, 4)
    actual, backend = run_passes(function, [WriteForwardingPass()], given := x.clone())
    assert_identical((actual, given), (function(x), x))
    assert len(backend.report.rewrites) == taken


def test_a_step_on_the_values_of_a_nested_tensor_stays_in_place():
    def model(x, offsets):
        y = x + 1
        nested = torch.nested.nested_tensor_from_jagged(y, offsets)
        y *= 2
        return nested.values() + 0

    inputs = randn(5, 4), torch.tensor([0, 2, 5], device=DEVICE)
    actual, backend = run_passes(model, [WriteForwardingPass()], *inputs)
    assert not backend.report.rewrites
    assert_identical(actual, model(*inputs))
