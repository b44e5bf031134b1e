import pytest
import torch

import opir
from opir import OpirError, ir
from opir.ir import ops
from tests.helpers import randn, scale_op


def loss(x, w, *, norm=ops.rms_norm, add_norm=ops.fused_add_rms_norm, silu=ops.silu_and_mul, gelu=ops.gelu_and_mul):
    y, total = add_norm(x + norm(x, w, 1e-6), x, w, 1e-6, weight_offset=1.0)
    return (silu(y) * gelu(total, y)[:, :8]).sum() + add_norm(x, x, None, 1e-6)[0].pow(3).sum()


@pytest.mark.parametrize("way", ["eager", "unwrapped", "stock", "opir"])
def test_every_provider_has_natives_gradients(provider, way):
    x, w = randn(4, 16, dtype=torch.float32, requires_grad=True), randn(16, dtype=torch.float32, requires_grad=True)
    natives = {
        "norm": ops.rms_norm,
        "add_norm": ops.fused_add_rms_norm,
        "silu": ops.silu_and_mul,
        "gelu": ops.gelu_and_mul,
    }
    expected = torch.autograd.grad(loss(x, w, **{name: op.native for name, op in natives.items()}), (x, w))
    run = {"stock": torch.compile(loss, fullgraph=True), "opir": opir.compile(loss, fullgraph=True)}.get(way, loss)
    with ir.enable_torch_wrap(way != "unwrapped"):
        actual = torch.autograd.grad(run(x, w), (x, w))
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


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
