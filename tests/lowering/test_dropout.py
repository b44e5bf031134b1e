"""A dropout that drops nothing returns its input, although PyTorch traces it as a copy."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import opir
from opir import ir
from opir.ir import ops
from opir.lowering import LiftPass, NoOpEliminationPass
from tests.helpers import assert_identical, randn, run_passes, without_inductor


def test_dropout_outside_training_is_no_obstacle():
    def model(x, weight, training):
        return F.relu(F.dropout(F.linear(x, weight), 0.5, training).view(1, 2, 8))

    for training in (False, True):
        _, backend = run_passes(model, [NoOpEliminationPass(), LiftPass()], randn(2, 8), randn(8, 8), training)
        assert backend.op_count(ops.relu) == (not training)


@pytest.mark.parametrize("training", [False, True])
def test_dropout_in_place_is_removed_only_outside_training(training):
    def after_a_product(x, weight):
        return F.dropout(F.linear(x, weight), 0.5, training, inplace=True)

    def within_a_norm(x, weight):
        wide = x.float()
        normed = (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)
        F.dropout(wide, 0.5, training, inplace=True)
        return normed, wide

    x, weight = randn(2, 64, dtype=torch.float16), randn(64, 64, dtype=torch.float16)
    for model in (after_a_product, within_a_norm):
        with ir.set_priority(["native"]):
            torch.manual_seed(0)
            actual, backend = run_passes(model, [NoOpEliminationPass(), LiftPass()], x, weight)
        torch.manual_seed(0)
        assert_identical(actual, model(x, weight))
        assert any(note.rule == "drop_idle_views" for note in backend.report.rewrites) == (not training)


def idle(x):
    return F.dropout(x, 0.5, False)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def into_a_function_that_returns_a_view(x):
    return Reversed.apply(idle(x * 2)) + 1


def into_a_checkpoint_that_returns_it(x):
    sine, same = checkpoint(lambda a: (a.sin(), a), idle(x * 2), use_reentrant=False)
    return sine + same


def result_is_written(x):
    a = x * 2
    b = F.dropout(a, 0.0, True)
    b += x
    return a * b


def source_is_written(x):
    a = x * 2
    b = torch.dropout(a, 0.5, train=False)
    a.add_(1)
    return b * 1


def source_is_transposed(x):
    a = x * 2
    b = idle(a).view(4, 2, 32) + 1
    a.t_()
    return b


def result_gains_a_dimension(x):
    return idle(x * 2).unsqueeze_(0) + 1


def slice_is_written(x):
    a = x * 2
    idle(a[:, 32:]).add_(1)
    return a


def slice_into_a_checkpoint(x):
    return checkpoint(lambda a: a.contiguous().view(-1).sin(), idle((x * 2)[:, :32]), use_reentrant=False)


def layout_of_a_slice_is_read(x):
    b = idle((x * 2)[:, 32:])
    return b.view(-1) if b.is_contiguous() else b.reshape(-1)


def beside_its_source_in_a_branch(x):
    a = x * 2
    return torch.cond(x.sum() > -1e9, lambda a, b: a + b, lambda a, b: a * b, (a, idle(a)))


@pytest.mark.parametrize("gradients", [False, True])
@pytest.mark.parametrize(
    "model",
    [
        into_a_function_that_returns_a_view,
        into_a_checkpoint_that_returns_it,
        result_is_written,
        source_is_written,
        source_is_transposed,
        result_gains_a_dimension,
        slice_is_written,
        slice_into_a_checkpoint,
        layout_of_a_slice_is_read,
        beside_its_source_in_a_branch,
    ],
)
def test_values_and_gradients_are_eagers(model, gradients):
    x = randn(4, 64, dtype=torch.float32, requires_grad=gradients)
    with without_inductor():
        actual, expected = opir.compile(model, fullgraph=True)(x), model(x)
    torch.testing.assert_close(actual, expected)
    if gradients:
        torch.testing.assert_close(*(torch.autograd.grad(result.sum(), x) for result in (actual, expected)))


def whole_branch(x):
    return torch.cond(x.sum() > -1e9, idle, lambda a: a * 2, (x * 2,)) + 1


def viewed_in_a_branch(x):
    return torch.cond(x.sum() > -1e9, lambda a: idle(a).view(-1), lambda a: a.view(-1) * 2, (x * 2,)) + 1


def whole_checkpoint(x):
    a = x * 2
    b = checkpoint(idle, a, use_reentrant=False)
    gate = F.silu(a)
    b.add_(1)
    return gate * x


@pytest.mark.parametrize("model", [whole_branch, viewed_in_a_branch, whole_checkpoint])
def test_a_nested_graph_does_not_come_to_return_its_input(model):
    x = randn(4, 64, dtype=torch.float32)
    with without_inductor():
        torch.testing.assert_close(opir.compile(model, fullgraph=True)(x), model(x))


@torch._dynamo.config.patch(capture_scalar_outputs=True)
def test_a_slice_whose_size_depends_on_data():
    def model(x):
        return idle(x * 2)[: (x[:, 0] > 0).sum().item()] * 2

    x = randn(4, 64, dtype=torch.float32)
    torch.testing.assert_close(opir.compile(model, fullgraph=True)(x), model(x))


def test_a_write_after_a_graph_break_reaches_a_dropout_of_a_slice():
    def model(x):
        a = x * 2
        b = idle(a[:, 32:])
        torch._dynamo.graph_break()
        a.add_(1)
        return b * 1

    x = randn(4, 64, dtype=torch.float32)
    with without_inductor():
        torch.testing.assert_close(opir.compile(model)(x), model(x))


def test_the_caller_gets_the_objects_that_eager_gives():
    def model(x):
        return idle(x), idle(x.view(4, 64))

    x = randn(4, 64)
    (same, view), _ = run_passes(model, [NoOpEliminationPass()], x)
    assert same is x
    assert view is not x
    assert view.data_ptr() == x.data_ptr()
