"""An op's gradient is that of its plain function, or an error."""

import random
from itertools import product

import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from opir import OpirError, ir
from tests.helpers import DEVICE, assert_identical, randn, unique

TRACED = pytest.mark.parametrize("traced", [False, True], ids=["wrapped", "traced"])


def gradients(function, traced, *args, of):
    """Through the torch op, whose backward runs the op's function again."""
    run = torch.compile(lambda *a: function(*a), backend="aot_eager", fullgraph=True) if traced else function
    with ir.enable_torch_wrap():
        return torch.autograd.grad(run(*args).sum(), of)


def op_of(body):
    @ir.register_op(name=unique("body"))
    def op(x: Tensor, other: Tensor) -> Tensor:
        return body(x, other)

    return op


def leaf(*shape):
    return randn(*shape, dtype=torch.float32, requires_grad=True)


def accumulate(x, residual):
    residual += x
    return residual * 2


@TRACED
@pytest.mark.parametrize(
    ("body", "fault"),
    [
        (lambda x, _: F.dropout(x), "draws random numbers"),
        (lambda x, other: x * op_of(lambda _, other: torch.rand_like(other))(other, other), "draws random numbers"),
        (accumulate, "writes to an argument"),
        (lambda x, other: x * other[0].mul_(2), "writes to an argument"),
        (lambda x, other: F.batch_norm(x, other[0], other[1], training=True), "writes to an argument"),
    ],
    ids=["dropout", "nested", "add", "view", "statistics"],
)
def test_an_impure_op_has_no_gradient(traced, body, fault):
    x, other = leaf(4, 8), torch.ones(4, 8, device=DEVICE)
    with pytest.raises(Exception, match=f"has no gradient, because its function {fault}"):
        gradients(op_of(body), traced, x, other, of=x)


@pytest.mark.parametrize("needs_gradient", [False, True])
def test_a_write_happens_once(needs_gradient):
    x, residual = leaf(8), torch.zeros(8, device=DEVICE, requires_grad=needs_gradient).clone()
    with ir.enable_torch_wrap():
        y = op_of(accumulate)(x, residual)
    with pytest.raises(OpirError, match="Return the new value"):
        y.sum().backward()
    assert_identical(residual.detach(), x.detach())


def test_a_parameter_that_is_no_argument_does_not_lose_its_gradient_silently():
    x, weight = leaf(8), leaf(8)
    with pytest.raises(OpirError, match="Pass it in"):
        gradients(op_of(lambda x, _: x * weight), False, x, x, of=x)


def test_numbers_that_change_are_not_compiled_into_a_backward():
    x = leaf(8)
    with pytest.raises(Exception, match="change from call to call"):
        gradients(op_of(lambda x, _: x * random.random()), True, x, x, of=x)


@pytest.mark.parametrize("body", [lambda x, _: F.dropout(x), lambda x, _: x * random.random(), accumulate])
def test_an_eager_call_has_the_plain_functions_gradient_and_state(body):
    def outcome(function):
        torch.manual_seed(0), random.seed(0)
        x, other = leaf(32), torch.ones(32, device=DEVICE)
        y = function(x, other).mul_(2)
        return y, torch.autograd.grad(y.sum(), x), other

    assert_identical(outcome(op_of(body)), outcome(body))


WEIGHT = leaf(4, 8)


def frozen_weight(x, _):
    return x * WEIGHT.detach() * torch.ones_like(WEIGHT) * x.detach().t_().t()


def branch(x, _):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def own_temporaries(x, other):
    total = torch.tensor([1.0], device=x.device).add_(1) * x
    total[0] += other[0]
    return F.dropout(total.relu_(), training=False)


def seeded(x, _):
    return x * torch.rand(x.shape, device=x.device, generator=torch.Generator(x.device).manual_seed(3))


def attend(x, other):
    return F.scaled_dot_product_attention(*[(x * other)[None, None]] * 3)


@pytest.mark.parametrize(
    ("body", "traced"),
    [*product([own_temporaries, attend], [False, True]), *product([seeded, frozen_weight, branch], [False])],
)
def test_a_pure_op_that_looks_impure_has_its_gradient(body, traced):
    x, other = leaf(4, 8), leaf(4, 8)
    torch.testing.assert_close(gradients(op_of(body), traced, x, other, of=x), gradients(body, 0, x, other, of=x))


@ir.register_op
def weighted_sum(x: Tensor, terms: list[Tensor | None], more: list[Tensor], powers: list[int]) -> Tensor:
    present = [term for term in (*terms, *more) if term is not None]
    return x * 2 + sum(term**power for term, power in zip(present, powers, strict=True))


@TRACED
@pytest.mark.parametrize(("terms", "more"), [("-t", ""), ("", ""), ("--", "t"), ("t-t", "tt")])
@pytest.mark.parametrize("x_needs_gradient", [False, True])
def test_lists(traced, terms, more, x_needs_gradient):
    lists = [[leaf(8) if kind == "t" else None for kind in kinds] for kinds in (terms, more)]
    present = [term for terms in lists for term in terms if term is not None]
    x = leaf(8).requires_grad_(x_needs_gradient or not present)
    args, wanted = (x, *lists, list(range(2, 2 + len(present)))), [*present, *[x] * x.requires_grad]
    expected = gradients(weighted_sum.native, False, *args, of=wanted)
    assert_identical(gradients(weighted_sum, traced, *args, of=wanted), expected)
