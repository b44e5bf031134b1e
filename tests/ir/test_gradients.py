import pytest
import torch

import opir
from opir import OpirError
from opir.ir import ops
from tests.helpers import scale_op


def test_second_derivatives():
    x, w = (
        torch.randn(2, 4, dtype=torch.float64, requires_grad=True),
        torch.randn(4, dtype=torch.float64, requires_grad=True),
    )
    assert torch.autograd.gradgradcheck(lambda x, w: ops.fused_add_rms_norm(x, x, w, 1e-6), (x, w))


@pytest.mark.parametrize("way", ["eager", "stock", "opir"])
def test_a_providers_own_backward_is_used(way):
    op = scale_op()
    op.register_impl("mine", backward=lambda grad, x, factor: [grad * factor + 100])(op.native)
    x = torch.ones(2, requires_grad=True)

    def model(x):
        return op(x, 3.0).sum()

    run = {"stock": torch.compile(model), "opir": opir.compile(model)}.get(way, model)
    with op.set_priority(["mine"]):
        assert torch.autograd.grad(run(x), x)[0].tolist() == [103, 103]
    assert torch.autograd.grad(model(x), x)[0].tolist() == [3, 3]


def test_a_backward_of_the_wrong_shape_is_named():
    op = scale_op()
    op.register_impl("mine", backward=lambda grad, x, factor: [grad[:1]])(op.native)
    with op.set_priority(["mine"]), pytest.raises(OpirError, match="backward of <provider mine"):
        op(torch.ones(2, requires_grad=True)).sum().backward()


@pytest.mark.parametrize(("change", "gradient"), [(lambda y: y.mul_(3), 6), (lambda y: y.detach_(), 0)])
def test_a_result_can_be_changed_in_place_though_the_provider_returns_a_view(change, gradient):
    op = scale_op()
    op.register_impl("mine")(lambda x, factor=2.0: (x.flatten() * factor).view(x.shape))
    x = torch.ones(2, 3, requires_grad=True)
    with op.set_priority(["mine"], strict=True):
        (change(op(x)) + x * 0).sum().backward()
    assert x.grad.eq(gradient).all()
