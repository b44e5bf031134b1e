import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from opir import ir
from opir.ir import ops
from tests.helpers import DEVICE, PassesOnly, add_marked, assert_agrees, assert_identical, randn, scale_op


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(randn(16), requires_grad=False)

    def forward(self, x):
        return ops.rms_norm(x, self.weight, epsilon=1e-6, weight_offset=1.0)


def targets(graph):
    return [node.target for node in graph.nodes if node.op == "call_function"]


def dynamic_export(model, x, strict):
    return torch.export.export(model, (x,), dynamic_shapes=({0: torch.export.Dim("tokens")},), strict=strict).module()


@pytest.mark.parametrize(
    "trace",
    [
        lambda model, x: make_fx(model)(x),
        lambda model, x: make_fx(model, pre_dispatch=True)(x),
        lambda model, x: torch.fx.symbolic_trace(model),
        lambda model, x: dynamic_export(model, x, strict=False),
        lambda model, x: dynamic_export(model, x, strict=True),
    ],
    ids=["make_fx", "pre_dispatch", "symbolic_trace", "export", "strict_export"],
)
def test_a_tracer_sees_one_node(trace, provider):
    model, other = Model(), randn(7, 16)
    traced = trace(model, randn(4, 16))
    assert targets(traced.graph) == [ops.rms_norm.torch_op]
    assert_identical(traced(other), model(other))


def test_dynamo_sees_one_node_for_every_size():
    model, backend = Model(), PassesOnly()
    compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
    compiled(randn(4, 16))
    with torch.compiler.set_stance("fail_on_recompile"):
        x = randn(9, 16)
        assert_identical(compiled(x), model(x))
    assert targets(backend.graph_pre_pass) == [ops.rms_norm.torch_op]


def test_stock_compile_dispatches_at_run_time():
    op = scale_op()
    add_marked(op, "a", 1)
    compiled = torch.compile(lambda x: op(x) + 10, fullgraph=True)
    assert compiled(torch.zeros(1)) == 10
    with op.set_priority(["a"]), torch.compiler.set_stance("fail_on_recompile"):
        assert compiled(torch.zeros(1)) == 11


def test_an_eager_call_goes_through_the_torch_op_only_when_asked():
    def calls_torch_op():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            ops.silu_and_mul(randn(2, 8))
        return "opir::silu_and_mul" in {event.name for event in profile.events()}

    assert not calls_torch_op()
    with ir.enable_torch_wrap(True):
        assert calls_torch_op()
        with ir.enable_torch_wrap(False):
            assert not calls_torch_op()
        assert calls_torch_op()


def test_with_wrapping_off_a_tracer_sees_the_provider():
    op, x, backend = scale_op(), torch.zeros(1), PassesOnly()
    add_marked(op, "a", 1)
    with ir.enable_torch_wrap(False):
        assert targets(make_fx(lambda x: op(x))(x).graph) == [torch.ops.aten.mul.Tensor]
        assert torch.compile(lambda x: op(x), backend=backend, fullgraph=True)(x) == 0
        assert backend.op_count(op) == 0
        compiled = torch.compile(lambda x: op(x), fullgraph=True)
        assert compiled(x) == 0
        with op.set_priority(["a"]):
            assert compiled(x) == make_fx(lambda x: op(x))(x)(x) == 1


def test_a_default_device_changes_nothing(provider):
    x = randn(2, 8)
    expected = ops.silu_and_mul(x)
    with torch.device(DEVICE):
        assert ops.silu_and_mul.dispatch(x).provider == provider
        assert_identical(ops.silu_and_mul(x), expected)


def test_function_transforms_are_right(provider):
    x, tangent = randn(3, 8, dtype=torch.float32), randn(3, 8, dtype=torch.float32)
    op = ops.silu_and_mul
    assert_agrees(op, torch.vmap(op)(x), op.native(x))
    expected = torch.func.jvp(op.native, (x,), (tangent,))
    assert_agrees(op, torch.func.jvp(op, (x,), (tangent,)), expected)
    with torch.autograd.forward_ad.dual_level():
        dual = op(torch.autograd.forward_ad.make_dual(x, tangent))
        assert_agrees(op, torch.autograd.forward_ad.unpack_dual(dual), expected)


def test_autocast_does_not_reach_inside_an_op():
    @ir.register_op
    def gram(x: torch.Tensor) -> torch.Tensor:
        return x @ x.t()

    x = randn(3, 8, dtype=torch.float32)
    with torch.autocast(DEVICE):
        results = gram(x), torch.compile(lambda x: gram(x), backend="opir")(x)
    torch.testing.assert_close(results, (x @ x.t(), x @ x.t()))
