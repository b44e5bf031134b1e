"""A provider writes an op's new state over the old one only where the program cannot tell."""

from unittest import mock

import pytest
import torch
from torch import Tensor
from torch._inductor.decomposition import register_decomposition
from torch._subclasses.functional_tensor import FunctionalTensorMode
from torch.utils.checkpoint import checkpoint

import opir
from opir import ir
from opir.lowering import in_place as writing
from tests.helpers import randn, unique, without_inductor


@pytest.fixture
def average():
    def average(x: Tensor, first: Tensor, second: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return x + 1, first * 0.5 + x, second * 0.25 + x

    op = ir.register_op(name=unique("average"), inplace=(None, "first", "second"))(average)
    op.register_impl("mine")(average)
    with ir.set_priority(["mine"]):
        yield op


def agrees_with_eager(model, *args):
    own = [arg.clone() for arg in args]
    actual, expected = opir.compile(model, fullgraph=True)(*own), model(*args)
    torch.testing.assert_close((actual, own), (expected, list(args)))
    assert actual.untyped_storage().data_ptr() not in [arg.untyped_storage().data_ptr() for arg in own]


def three():
    return [randn(4, 8, dtype=torch.float32) for _ in range(3)]


def test_a_state_can_be_rolled_back(average):
    def model(x, first, second):
        before = first.clone()
        result = average.inplace(x, first, second)[0] + first.sum()
        first.copy_(before)
        return result

    agrees_with_eager(model, *three())


def assigned(state):
    copy = torch.empty(state.shape, device=state.device)
    copy[:] = state
    return copy


@torch.compiler.allow_in_graph
def first_rows(state):
    return state[:2].clone()


LIBRARY = torch.library.Library("tests", "FRAGMENT")


def library_op(name, *keys):
    LIBRARY.define(f"{name}(Tensor state) -> Tensor")
    for key in keys:
        LIBRARY.impl(name, first_rows, key)
    return getattr(torch.ops.tests, name)


DECOMPOSED = library_op("decomposed", "CompositeExplicitAutograd")
register_decomposition(DECOMPOSED.default)(first_rows)


@torch.library.triton_op("tests::snapshot", mutates_args=())
def snapshot(state: Tensor) -> Tensor:
    return state.clone()


@torch.library.custom_op("tests::scaled", mutates_args=())
def scaled(weight: Tensor, state: Tensor) -> Tensor:
    return weight * state


scaled.register_fake(lambda weight, state: torch.empty_like(weight))
scaled.register_autograd(
    lambda ctx, gradient: (gradient * ctx.saved_tensors[0], None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1].clone()),
)


@torch.library.custom_op("tests::doubled", mutates_args=())
def doubled(state: Tensor) -> Tensor:
    return state * 2


doubled.register_fake(torch.empty_like)

COPIES = {
    "copy_": lambda state: torch.empty_like(state).copy_(state),
    "stack": lambda state: torch.stack([state]),
    "setitem": assigned,
    "casts": lambda state: state.double().float(),
    "unbind_copy": lambda state: torch.unbind_copy(state)[0],
    "checkpoint": lambda state: checkpoint(torch.clone, state, use_reentrant=False),
    "beside a view": lambda state: checkpoint(lambda same: (same, same.clone()), state, use_reentrant=False)[1],
    "narrow_copy": lambda state: state.narrow_copy(0, 0, 2),
    "two results": lambda state: torch.native_dropout(state, 0.5, False)[0],
    "prims": lambda state: torch.ops.prims.convert_element_type(state, state.dtype),
    "allow_in_graph": first_rows,
    "composite op": library_op("composite", "CompositeImplicitAutograd"),
    "autograd kernel": library_op("differentiable", "Autograd", "CompositeExplicitAutograd"),
    "view kernel": library_op("tracked", "ADInplaceOrView", "CompositeExplicitAutograd"),
    "decomposition": DECOMPOSED,
    "triton_op": snapshot,
}


@pytest.mark.slow
@pytest.mark.parametrize("again", [False, True])
@pytest.mark.parametrize("copy", COPIES.values(), ids=COPIES)
def test_any_copy_of_a_state_stays_apart_from_it(average, copy, again):
    def model(x, first, second):
        average.inplace(x, first, second)
        kept = copy(first)
        if again:
            average.inplace(x * 2, first, second)
        return kept

    agrees_with_eager(model, *three())


@pytest.mark.slow
def test_a_copy_that_an_op_saves_for_its_backward_stays_apart_from_the_state(average):
    def model(weight, x, first, second):
        average.inplace(x, first, second)
        result = scaled(weight, first)
        average.inplace(x, first, second)
        return result

    weight, (x, first, second) = torch.ones_like(three()[0], requires_grad=True), three()
    expected = first * 0.5 + x
    opir.compile(model, fullgraph=True)(weight, x, first, second).sum().backward()
    torch.testing.assert_close(weight.grad, expected)


PASSED_ON = library_op("passed_on", "CompositeExplicitAutograd")
LIBRARY.impl("passed_on", torch.library.fallthrough_kernel, "Autograd")
NAMED = torch.library.custom_op(
    "tests::halved.rows", lambda state: state / 2, mutates_args=(), schema="(Tensor state) -> Tensor"
)
NAMED.register_fake(torch.empty_like)

READS = {
    "fallthrough": PASSED_ON,
    "named overload": NAMED,
    "custom op": doubled,
    "custom op with a backward": lambda state: scaled(state, state),
    "library op": library_op("opaque", "CompositeExplicitAutograd"),
    "sum": lambda state: state.sum(0),
    "gather": lambda state: state[[1, 0]],
}


RULED = library_op("ruled", "CompositeExplicitAutograd")
torch.library.register_torch_dispatch(
    "tests::ruled", FunctionalTensorMode, lambda mode, op, types, args, kwargs: first_rows(*args), lib=LIBRARY
)
CAST = torch.library.custom_op("tests::widened", first_rows, mutates_args=(), schema="(Tensor state) -> Tensor")
CAST.register_fake(first_rows)
LIBRARY.impl("widened", first_rows, "AutocastCPU")
POSSIBLE_COPIES = {
    "autocast kernel of a custom op": CAST,
    "clone": torch.clone,
    "autocast kernel": library_op("cast", "AutocastCPU", "AutocastCUDA", "CompositeExplicitAutograd"),
    "dispatch rule": RULED,
}


@pytest.mark.parametrize("name", READS | POSSIBLE_COPIES)
def test_only_a_copy_of_the_state_keeps_the_provider_from_writing_it(average, name):
    read, in_place = (READS | POSSIBLE_COPIES)[name], name in READS

    def model(x, first, second):
        average.inplace(x, first, second)
        return read(first)

    with mock.patch.object(writing, "absorb", wraps=writing.absorb) as absorb:
        report = opir.explain(model, *three())
    assert absorb.called == in_place
    assert ["may clone that state" in note.detail for note in report.fallbacks] == [True] * (not in_place)


@pytest.mark.parametrize(
    "states",
    [lambda a, b: (a[:4], a[1:]), lambda a, b: (a[:4], b[:4])],
    ids=["overlapping", "another dtype"],
)
def test_stores_that_only_copy_can_make(average, states):
    def model(x, a, b):
        first, second = states(a, b)
        result, new_first, new_second = average(x, first, second)
        first.copy_(new_first)
        second.copy_(new_second)
        return result

    with without_inductor():
        agrees_with_eager(model, randn(4, 8, dtype=torch.float32), randn(5, 8, dtype=torch.float32), randn(5, 8))


def test_a_size_that_meets_a_state_stays_symbolic(average):
    def model(x, first, second):
        return average.inplace(x.sum(0), first, second)[0] + first / len(x)

    with without_inductor():
        compiled = opir.compile(model, fullgraph=True, dynamic=True)
        for rows in (3, 5, 6):
            compiled(randn(rows, 4, 8, dtype=torch.float32), *three()[1:])
    assert len(opir.reports(compiled)) == 1
