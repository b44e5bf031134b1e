import pytest
import torch

import opir
from opir import OpirError
from opir.ir import ops
from tests.helpers import DEVICE, assert_agrees, assert_identical, randn, scale_op

WAYS = {
    "eager": lambda f: f,
    "stock": lambda f: torch.compile(f, fullgraph=True),
    "opir": lambda f: opir.compile(f, fullgraph=True),
}


@pytest.fixture
def destructive():
    op = scale_op()
    op.register_impl("destructive", overwrites=("x",))(lambda x, factor=2.0: x.mul_(factor))
    with op.set_priority(["destructive"], strict=True):
        yield op


def test_an_overwriting_provider_keeps_what_the_backward_needs(destructive):
    x = torch.full((2,), 3.0, requires_grad=True)
    (destructive(x) * x).sum().backward()
    assert x.grad.tolist() == [12, 12]


def test_inplace_works_for_a_users_op(destructive):
    x = torch.ones(2)
    assert destructive.inplace(x, factor=3.0) is x
    assert x.tolist() == [3, 3]


@pytest.mark.parametrize("way", WAYS)
def test_inplace_writes_over_views_and_nothing_else(provider, way):
    def model(both, weight):
        return ops.fused_add_rms_norm.inplace(both[:, :16], both[:, 24:40], weight, 1e-6)

    both, weight = randn(5, 48, dtype=torch.float32), randn(16, dtype=torch.float32)
    expected = both.clone()
    expected[:, :16], expected[:, 24:40] = ops.fused_add_rms_norm(both[:, :16], both[:, 24:40], weight, 1e-6)
    y, _ = WAYS[way](model)(both, weight)
    assert y.data_ptr() == both.data_ptr()
    assert_agrees(ops.rms_norm, both, expected)


def test_inplace_is_right_when_a_target_is_also_read_elsewhere(provider):
    x = randn(600, 512)
    expected = ops.rms_norm(x, x[0], 1e-6)
    assert_identical(ops.rms_norm.inplace(x, x[0], 1e-6), expected)


def test_inplace_has_gradients_and_tells_autograd_of_the_write(provider):
    leaf = randn(2, 8, dtype=torch.float32, requires_grad=True)
    actual = torch.autograd.grad(ops.rms_norm.inplace(leaf * 2, None, 1e-6).pow(3).sum(), leaf)
    torch.testing.assert_close(
        actual, torch.autograd.grad(ops.rms_norm.native(leaf * 2, None, 1e-6).pow(3).sum(), leaf)
    )

    saved = randn(2, 8, dtype=torch.float32)
    product = (leaf * saved).sum()
    ops.rms_norm.inplace(saved, None, 1e-6)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_inplace_works_in_inference_mode(provider):
    with torch.inference_mode():
        x = torch.full((2, 8), 3.0, device=DEVICE)
        ops.rms_norm.inplace(x, None, 0.0)
    assert_agrees(ops.rms_norm, x, torch.ones_like(x))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda h: ops.fused_add_rms_norm.inplace(h, h, None, 1e-6), "twice"),
        (lambda h: ops.fused_add_rms_norm.inplace(h[:, :8], h[:, 4:12], None, 1e-6), "twice"),
        (lambda h: ops.rms_norm.inplace(h[:1].expand(3, 16), None, 1e-6), "twice"),
        (lambda h: ops.silu_and_mul.inplace(h), "differs in shape"),
    ],
)
def test_an_impossible_inplace_call_changes_nothing(provider, call, message):
    h = randn(4, 16)
    before = h.clone()
    with pytest.raises(OpirError, match=message):
        call(h)
    assert_identical(h, before)
