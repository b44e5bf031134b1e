import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import opir
from opir import OpirError, compilation_counter
from tests.helpers import DEVICE, without_inductor
from tests.runtime.models import Base, Block, Lambda, Parent, eager, make, rows

GUARDS = pytest.mark.parametrize("check_guards", [True, False])


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@opir.support_torch_compile
class Scale(nn.Module):
    def __init__(self, factor=2):
        super().__init__()
        self.factor = factor
        self.weight = nn.Parameter(torch.ones(32))

    def forward(self, x, residual=None):
        y = x * self.weight * self.factor
        return y if residual is None else y + residual


def test_twenty_instances_compile():
    x = rows(2)
    with compilation_counter.expect(num_graphs_seen=20):
        for number in range(20):
            torch.testing.assert_close(make(Scale, number % 2 + 2)(x), x * (number % 2 + 2))


def test_subclasses_inherit_it_unless_ignored():
    class Child(Scale):
        def forward(self, x):
            return super().forward(x) + 1

    class BelowIgnored(Parent):
        pass

    @opir.support_torch_compile
    class CompiledAgain(Parent):
        pass

    with compilation_counter.expect(num_graphs_seen=1):
        assert make(Child)(rows(2, fill=1)).unique() == 3
    with pytest.raises(OpirError, match="not compiled through opir"):
        opir.reports(make(BelowIgnored))
    with compilation_counter.expect(num_graphs_seen=1):  # its decorated children are traced into it
        x = rows(2)
        torch.testing.assert_close(make(CompiledAgain)(x), eager(Parent)(x))


def test_the_config_is_that_of_the_construction():
    model = eager(Scale)
    with opir.set_current_config(opir.CompilationConfig()), compilation_counter.expect(num_graphs_seen=0):
        model(rows(2))
    with compilation_counter.expect(num_graphs_seen=1):
        Scale().to(DEVICE)(rows(2))


@GUARDS
def test_without_guards_weights_are_read_anew_but_attributes_are_not(check_guards):
    model, x = make(Scale, check_guards=check_guards), rows(2, fill=1)
    assert model(x).unique() == 2
    model.weight = nn.Parameter(model.weight * 5)
    assert model(x).unique() == 10
    model.factor = 3
    assert model(x).unique() == (15 if check_guards else 10)


def shifted(x):
    y = x + 1
    y[:2] += 1
    return y


@pytest.mark.parametrize(
    ("function", "graphs"),
    [
        (lambda x: x[-1:] * 2 + x[:1] + (x[1:] - x[:-1]).sum(0), None),
        (lambda x: x + torch.ones(64, 32, device=x.device)[: len(x)], 1),
        (lambda x: (x * 2)[:, :16].view(-1, 4, 4).sin(), 1),
        (shifted, 2),
    ],
)
def test_slices_of_a_dynamic_dimension(function, graphs):
    model = make(Lambda, function)
    for x in (rows(32), rows(2), rows(1)):
        torch.testing.assert_close(model(x), function(x))
    # How many graphs sizes worked out from the token count need differs between releases of PyTorch.
    assert graphs is None or [report.fallbacks for report in opir.reports(model)] == [[]] * graphs


def test_what_cannot_be_traced_with_size_1_open_is_traced_without():
    @torch.compiler.assume_constant_result
    def oblivious():
        return torch.fx.experimental._config.backed_size_oblivious

    model = make(Lambda, lambda x: x + x.t() if oblivious() else x + 1)
    assert model(rows(3, fill=1)).unique() == 2
    assert "graphs of their own" in str(opir.reports(model)[0])


def test_without_guards_one_tensor_twice_is_not_two_views_of_it():
    model, x = make(Lambda, lambda a, b: a * (2 if a is b else 3), check_guards=False), rows(3, fill=1)
    with without_inductor():
        assert [model(x, other).unique().item() for other in (x, x, x, x[:], x[:], x[:], x)] == [2, 2, 2, 3, 3, 3, 2]


def test_named_dynamic_dimensions():
    @opir.support_torch_compile(dynamic_arg_dims={"x": -2, "mask": [0, 1]})
    class Named(nn.Module):
        def forward(self, bias, x, *, mask=None):
            return mask @ (x + bias)

    model, bias = make(Named), rows(1)[0]
    with compilation_counter.expect(num_graphs_seen=1):
        for tokens in (5, 3, 2):
            x, mask = rows(tokens)[None], rows(tokens)[:, :tokens].contiguous()
            torch.testing.assert_close(model(bias, x=x, mask=mask), mask @ (x + bias))
    assert vars(x) == {}
    with pytest.raises(OpirError, match=r"dimensions \[0, 1\] of argument 'mask'"):
        model(bias, x, mask=bias)


def test_it_stays_an_ordinary_module():
    model, x, seen = make(Block), rows(2), []
    expected = model(x)
    model.register_forward_hook(lambda *_: seen.append(torch.compiler.is_compiling()))
    model(x)
    assert seen == [False]
    model._forward_hooks.clear()
    assert list(inspect.signature(model.forward).parameters) == ["x"]
    assert list(model.state_dict()) == list(eager(Block).state_dict())
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        torch.testing.assert_close(clone(x), expected)
        clone.after.weight.zero_()
        assert (clone(x).unique(), len(opir.reports(clone))) == (0, 1)
    torch.testing.assert_close(model(x), expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: opir.support_torch_compile(abs), "subclass of nn.Module"),
        (lambda: opir.support_torch_compile(dynamic_arg_dims={"y": 0})(Base), "'y', which Base.forward lacks"),
        (lambda: opir.support_torch_compile(dynamic_arg_dims={"x": "0"})(Base), "Pass a dimension"),
        (lambda: opir.set_current_config({}), "Pass an opir.CompilationConfig"),
    ],
)
def test_misuse(call, message):
    with pytest.raises(OpirError, match=message):
        call()
