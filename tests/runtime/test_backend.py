import pytest
import torch
import torch.nn.functional as F

import opir
from opir import OpirError, ir
from tests.helpers import randn

X = torch.zeros(1)


def test_a_backend_keeps_its_first_priority_and_obeys_a_different_one(op):
    backend = opir.Backend()
    compiled = torch.compile(lambda x: op(x), backend=backend)
    with op.set_priority(["a"]):
        assert compiled(X) == 1
    with ir.set_priority(rms_norm=["native"]), op.set_priority(["a"]):
        assert compiled(X) == 1
    assert (compiled(X), len(backend.reports)) == (1, 1)
    with op.set_priority(["b"]):
        assert compiled(X) == 2
    assert backend.selected_impls == {op.name: {op.name: "b"}}
    assert (compiled(X), len(backend.reports)) == (1, 2)


def test_the_shared_backend_follows_the_priority_in_force(op):
    compiled = torch.compile(lambda x: op(x), backend="opir")
    with op.set_priority(["a"]):
        assert compiled(X) == 1
        assert opir.selected_impls(compiled) == {op.name: {op.name: "a"}}
    assert compiled(X) == 0
    op.set_default(["b"])
    assert compiled(X) == 2


def test_the_config_sets_the_priority_and_a_block_overrides_it(op):
    compiled = opir.compile(lambda x: op(x), opir.CompilationConfig(priority={op.name: ["a"]}))
    assert opir.selected_impls(compiled) == {}
    assert compiled(X) == 1
    with op.set_priority(["b"]):
        assert compiled(X) == 2
    assert opir.compile(lambda x: op(x), opir.CompilationConfig(priority=["b"]))(X) == 2


def test_lifting_can_be_turned_off_and_modes_and_options_reach_inductor(native):
    model, x = torch.nn.RMSNorm(8), torch.ones(2, 8)
    lifted = opir.compile(model, mode="max-autotune-no-cudagraphs")
    plain = opir.compile(model, opir.CompilationConfig(pass_config=opir.PassConfig(enable_lifting=False)))
    torch.testing.assert_close(lifted(x), plain(x))
    assert (opir.selected_impls(lifted), opir.selected_impls(plain)) == ({"rms_norm": {"rms_norm": "native"}}, {})
    with pytest.raises(Exception, match="no_such_option"):
        torch.compile(model, backend="opir", options={"no_such_option": True})(x)


def test_explain_spans_graph_breaks_and_can_be_repeated(native):
    def model(x):
        x = F.silu(x) * x
        torch._dynamo.graph_break()
        return F.silu(x) * x

    for width in range(1, 12):
        report = opir.explain(model, x=randn(width))
        assert report.selected_impls == {"silu_and_mul": {"silu_and_mul": "native", "silu_and_mul_1": "native"}}


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: opir.Backend({"priority": []}), "Pass an opir.CompilationConfig"),
        (lambda: opir.CompilationConfig(priority=["trition"]), "Did you mean 'triton'"),
        (lambda: opir.CompilationConfig(pass_config={}), "Pass a PassConfig"),
        (lambda: opir.compile(abs, backend="inductor"), "Drop backend="),
        (lambda: opir.selected_impls(torch.compile(torch.nn.ReLU())), "not compiled through opir"),
        (lambda: opir.selected_impls(abs), "not compiled through opir"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(OpirError, match=message):
        call()


def test_a_strict_list_without_rotary_leaves_a_models_own_rotary_alone(op):
    def model(x, cos, sin):
        first, second = x.chunk(2, -1)
        return op(x * cos + torch.cat([-second, first], -1) * sin)

    with ir.set_priority(["a"], strict=True):
        report = opir.explain(model, randn(2, 16), randn(16), randn(16))
    assert list(report.selected_impls) == [op.name]
    assert "no provider of apply_rotary" in str(report)
