"""A write that fills a new tensor becomes a reshape, where nothing can tell."""

import pytest
import torch
from torch.utils._pytree import tree_map

from opir.lowering import LiftPass, NoOpEliminationPass, WriteForwardingPass
from tests.helpers import assert_identical, randn, run_passes


def filled(source, x, index=(slice(None), 0), rows=1, **options):
    out = x.new_zeros(len(x), rows, x.shape[1], **options)
    out[index] = source
    return out


def then_written(x):
    return filled(x.clone(), x).add_(1), x + 0


def twice(x):
    return filled(filled(x * 2, x), x, ...).mul_(3)


def from_a_part(x):
    return filled(x.sort().values, x)


def source_written_later(x):
    out = filled(source := x * 2, x)
    return out, source.add_(1)


def source_viewed_before(x):
    view = (source := x * 2).view(-1)
    return filled(source, x).add_(1), view


def blank_seen_before(x):
    out = torch.zeros_like(x)
    view, total = out[0], out.sum()
    out[:] = x * 2
    return out, view, total


def from_itself(x):
    out = torch.zeros_like(x)
    out[...] = out
    return out


def column_major(x):
    out = torch.zeros_like(x.t())
    out[:] = x.t().contiguous()
    return out


DROPPED = [lambda x: filled(x * 2, x), then_written, from_a_part]
KEPT = {
    "one row of two": lambda x: filled(x * 2, x, rows=2),
    "a slice": lambda x: filled(x[:2] * 2, x, (slice(2), 0)),
    "in another order": lambda x: filled(x * 2, x, ([2, 0, 1], 0)),
    "broadcast": lambda x: filled(x[0] * 2, x),
    "cast": lambda x: filled(x * 2, x, dtype=torch.float32),
    "a number": lambda x: filled(2, x),
    "an input": lambda x: filled(x, x).add_(1),
    "a view of an input": lambda x: filled(x.view(3, 8), x).add_(1),
    "through dropout": lambda x: filled(torch.dropout(x, 0.5, False), x).add_(1),
    **{model.__name__: model for model in (source_written_later, source_viewed_before, blank_seen_before)},
    **{model.__name__: model for model in (from_itself, column_major, twice)},
}


def is_dropped(function, x, **options):
    def model(x):
        # A fill that is returned as it is would stay for that reason alone.
        return tree_map(lambda out: out.view(out.shape), function(x))

    copy = x.clone()
    actual, backend = run_passes(model, [WriteForwardingPass(), NoOpEliminationPass(), LiftPass()], x, **options)
    assert_identical((actual, x), (expected := model(copy), copy))
    assert not torch.is_tensor(actual) or actual.squeeze().stride() == expected.squeeze().stride()
    assert "setitem" in str(backend.graph_pre_pass)
    return "setitem" not in str(backend.graph_post_pass)


@pytest.mark.parametrize("model", DROPPED)
def test_a_fill_from_a_temporary_is_dropped(native, model):
    assert is_dropped(model, randn(3, 8))


def test_also_with_dynamic_sizes():
    assert is_dropped(DROPPED[0], randn(3, 8), dynamic=True)


@pytest.mark.parametrize("name", KEPT)
def test_any_other_stays(native, name):
    assert not is_dropped(KEPT[name], randn(3, 8))


def test_a_fill_stays_where_a_gradient_is_needed():
    """The backward of `exp` needs its result, which a write to the filled tensor must not reach."""

    def model(x):
        return filled(x.exp(), x).mul_(2)

    x = randn(3, 8, requires_grad=True)
    actual, _ = run_passes(model, [WriteForwardingPass()], x)
    assert_identical(torch.autograd.grad(actual.sum(), x), torch.autograd.grad(model(x).sum(), x))


def under_no_grad(x):
    with torch.no_grad():
        out = filled(x * 2, x)
    return out.view(3, 8)


def from_inference_mode(x):
    with torch.inference_mode():
        source = x * 2
    return filled(source, x).add_(1) + 0


@pytest.mark.parametrize(
    ("model", "grad"),
    [
        (DROPPED[0], False),
        (lambda x: filled(x * 2, x).add_(1), False),
        (under_no_grad, True),
        (from_inference_mode, True),
    ],
)
def test_the_filled_tensor_can_be_written_in_another_mode(model, grad):
    x, gain = randn(3, 8), randn(8, requires_grad=True)
    with torch.set_grad_enabled(grad):
        actual, expected = run_passes(model, [WriteForwardingPass()], x)[0], model(x)
    assert_identical(actual.mul_(gain), expected.mul_(gain))


def test_later_passes_see_a_write_to_the_filled_tensor(native):
    """Were the norm lifted, it would take its statistic after the write."""

    def model(x):
        out = torch.empty_like(x)
        out[...] = x * 2
        scale = torch.rsqrt(out.pow(2).mean(-1, keepdim=True) + 1e-6)
        out.view(-1).add_(1)
        return out * scale

    assert is_dropped(model, randn(3, 8, dtype=torch.float32))
