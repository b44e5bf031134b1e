"""The passes change no derivative, however it is taken."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import opir
from opir.ir import ops
from opir.lowering import FusionPass, LiftPass, NoOpEliminationPass
from opir.tools.explain import Explainer
from tests.helpers import assert_identical, randn, run_passes
from tests.lowering.test_lift import normalise


def written_without_grad(x):
    y = x * 2
    with torch.no_grad():
        y.copy_(F.rms_norm(y, (8,)))
    return y + x


def straight_through(x):
    y, z = x * 2, ops.rms_norm(x, None, 1e-6)
    with torch.no_grad():
        y.copy_(z)
    return y * 1


def viewed_without_grad(x):
    h = x * 2
    with torch.no_grad():
        y = h.view(2, 8)
    return h * y


@pytest.mark.parametrize("model", [written_without_grad, straight_through, viewed_without_grad])
def test_what_is_done_under_no_grad_stays_out_of_the_gradient(model):
    x = randn(2, 8, dtype=torch.float32, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(run(x).sum(), x) for run in (opir.compile(model), model)))


def tangent(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize(
    "transform",
    [tangent, lambda f, x: torch.vmap(f)(x), lambda f, x: torch.func.grad(lambda x: f(x).sin().sum())(x)],
    ids=["forward_ad", "vmap", "grad"],
)
def test_transforms_inside_a_compiled_function(transform):
    def model(x):
        return transform(lambda x: ops.silu_and_mul(normalise(x)), x)

    x = randn(2, 8, dtype=torch.float32)
    torch.testing.assert_close(opir.compile(model, fullgraph=True)(x), model(x), atol=1e-4, rtol=1e-4)


def test_tangents_that_enter_a_graph_with_its_inputs_survive():
    x, compiled = randn(2, 8, dtype=torch.float32), torch.compile(lambda x: normalise(x), backend=Explainer())
    assert_identical(tangent(compiled, x), tangent(normalise, x))


def test_a_sum_that_needs_no_gradient_gets_none_from_the_norm_after_it():
    def model(x, weight):
        total = x + x.cos()
        return ops.rms_norm(total, weight, 1e-6), total

    results, backend = run_passes(model, [LiftPass()], randn(2, 8), randn(8, requires_grad=True))
    assert [result.requires_grad for result in results] == [True, False]
    assert "would come to require one" in str(backend.report)


def test_equal_quantisations_each_get_their_own_gradient():
    def model(x, weight, scale):
        return sum(ops.scaled_linear(*ops.dynamic_quant(x), weight, scale) for _ in range(2))

    x, weight = randn(2, 64, requires_grad=True), ops.dynamic_quant(randn(16, 64))
    actual, _ = run_passes(model, [FusionPass()], x, *weight)
    assert_identical(*(torch.autograd.grad(y.sum(), x) for y in (actual, model(x, *weight))))


def base_written_after_a_view_without_grad(x):
    h = x * 2
    with torch.no_grad():
        h.unsqueeze(0).reshape(2, 8).mul_(2)
    return h


def base_transposed_after_a_view(x):
    h = x * 2
    h.view(-1).mul_(2)
    return h.t_() * 1


@pytest.mark.parametrize("model", [base_written_after_a_view_without_grad, base_transposed_after_a_view])
def test_a_view_that_autograd_could_not_make_again_compiles(model):
    x = randn(2, 8, requires_grad=True)
    assert_identical(run_passes(model, [NoOpEliminationPass()], x)[0], model(x))


def test_a_result_that_is_detached_in_place_does_not_become_a_view():
    def model(x):
        return (F.silu(x) * x).detach_()

    x = randn(8, 2).t()
    assert_identical(run_passes(model, [LiftPass()], x)[0], model(x))
