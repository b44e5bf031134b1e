"""The passes change no derivative, however it is taken."""

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad

import opir
from opir.ir import ops
from tests.helpers import randn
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
