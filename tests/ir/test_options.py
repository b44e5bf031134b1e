"""A provider may leave out an op's keyword-only options, so that an op can gain one."""

import pytest
import torch
from torch import Tensor

from opir import OpirError, ir
from opir.ir import ops
from tests.helpers import assert_identical, randn, unique


@pytest.fixture
def op():
    @ir.register_op(name=unique("affine"))
    def affine(x: Tensor, factor: float = 2.0, *, shift: float = 0.0, gain: Tensor | None = None) -> Tensor:
        return (x if gain is None else x * gain) * factor + shift

    return affine


def marked(x, factor=2.0):
    return x * factor + 100


@pytest.mark.parametrize("options", [{"shift": 1.0}, {"shift": -0.0}, {"gain": torch.tensor(3.0)}])
def test_it_serves_only_the_calls_that_leave_them_alone(op, options):
    impl, x = op.register_impl("old")(marked), torch.ones(2)
    with ir.set_priority(["old"]):
        assert op(x, shift=0.0, gain=None).tolist() == [102, 102]
        assert op.dispatch(x, **options).provider == "native"
    with ir.set_priority(["old"], strict=True), pytest.raises(OpirError, match=f"does not take {min(options)}"):
        op(x, **options)
    with pytest.raises(OpirError, match="does not take"):
        impl(x, **options)


def test_its_predicate_and_backward_do_not_get_them(op):
    seen = []

    def predicate(*args, **kwargs):
        seen.append((len(args), kwargs))
        return True

    op.register_impl("old", supports_args=predicate, backward=lambda grad, x, factor: [grad * 7])(marked)
    x = torch.ones(2, requires_grad=True)
    with ir.set_priority(["old"]):
        assert torch.autograd.grad(op(x).sum(), x)[0].tolist() == [7, 7]
    assert seen and all(call == (2, {}) for call in seen)


def test_a_check_that_lacks_an_option_cannot_pass_a_call_that_sets_it(op):
    op.register_check(lambda x, factor: None)
    assert op(torch.ones(1)).item() == 2
    with pytest.raises(OpirError, match="sets shift, which the check"):
        op(torch.ones(1), shift=1.0)


def test_a_positional_parameter_cannot_be_left_out(op):
    with pytest.raises(OpirError, match="does not match"):
        op.register_impl("short")(lambda x, *, shift=0.0, gain=None: x)


@pytest.mark.parametrize("fused", [False, True])
def test_a_provider_of_attention_needs_no_soft_cap_or_sinks(fused, monkeypatch):
    def alone(query, key, value, mask=None, is_causal=False, scale=None):
        return torch.ones_like(query)

    def after_relu(x, key, value, *, mask=None, is_causal=False, scale=None):
        return torch.ones_like(x)

    op, name = ir.compose(ops.relu, ops.attention) if fused else ops.attention, unique("old")
    monkeypatch.setattr(op, "impls", dict(op.impls))
    op.register_impl(name, supports_args=lambda q, k, v, mask, causal, scale: True)(after_relu if fused else alone)
    tensors = randn(3, 1, 2, 3, 8)
    with op.set_priority([name]):
        assert op(*tensors).eq(1).all()
        assert_identical(op(*tensors, softcap=1.0), op.native(*tensors, softcap=1.0))
