"""`register_op(replace=True)`: a notebook's cell runs twice, and nothing of the old definition runs again."""

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import opir
from opir import OpirError, ir, providers
from opir.ir import ops
from opir.lowering import LoweringPass
from opir.providers.triton.language import widen
from tests.helpers import PassesOnly, assert_identical, randn, unique


def declare(name, power, **options):
    @ir.register_op(name=name, replace=True, rowwise=ir.Rowwise("x", span=1), **options)
    def raised(x: Tensor) -> Tensor:
        return x**power

    return raised


@pytest.fixture
def name():
    return unique("raised")


@pytest.fixture
def x():
    return torch.full((2, 8), 2.0, device=randn(1).device)


def test_a_second_declaration_is_told_to_replace(name):
    op = declare(name, 2)
    with pytest.raises(OpirError, match=r"already registered.*replace=True"):
        ir.register_op(op.native, name=name)


@pytest.mark.parametrize("taken", ["rms_norm", "rms_norm__dynamic_quant"])
def test_a_built_in_op_is_not_replaced(taken):
    ir.compose(ops.rms_norm, ops.dynamic_quant)
    with pytest.raises(OpirError, match=r"cannot be replaced.*register_impl"):
        declare(taken, 2)


def test_whoever_holds_the_op_gets_the_new_definition_and_no_old_provider(name, x):
    old = declare(name, 2)
    old.register_impl("mine")(lambda x: x * x)
    old.set_default(["mine"])
    old_torch_op = old.torch_op
    assert old(x).eq(4).all()
    new = declare(name, 3)
    assert list(new.impls) == ["native"]
    for call in (old, new, old_torch_op, getattr(torch.ops.opir, name)):
        assert call(x).eq(8).all()
    new.register_impl("mine")(lambda x: x * x * x + 1)
    with new.set_priority(["mine"]):
        assert old(x).eq(9).all()


def test_a_faulty_definition_changes_nothing(name, x):
    op = declare(name, 2)
    op.register_impl("mine")(lambda x: x * x)
    with pytest.raises(OpirError, match="not a tensor parameter"):
        declare(name, 3, inplace=["y"])
    assert op(x).eq(4).all() and "mine" in op.impls


@pytest.mark.parametrize("backend", ["aot_eager", "inductor", "opir", "passes"])
@pytest.mark.slow
def test_compiled_code_and_its_backward_follow(name, x, backend):
    op = declare(name, 2)
    backend = PassesOnly(LoweringPass()) if backend == "passes" else backend
    compiled = torch.compile(lambda x: op(x) + 0, backend=backend)
    for power, value, slope in ((2, 4, 4), (3, 8, 12)):
        if power == 3:
            declare(name, power)
        y = compiled(x.requires_grad_())
        assert y.eq(value).all() and torch.autograd.grad(y.sum(), x)[0].eq(slope).all()


@pytest.mark.parametrize("backend", ["inductor", "opir"])
def test_an_op_that_calls_the_replaced_one_follows(name, x, backend):
    inner = declare(name, 2)

    @ir.register_op(name=unique("outer"))
    def outer(x: Tensor) -> Tensor:
        return inner(x) + 1

    compiled = torch.compile(lambda x: outer(x), backend=backend)
    assert torch.autograd.grad(compiled(x.requires_grad_()).sum(), x)[0].eq(4).all()
    declare(name, 3)
    assert torch.autograd.grad(compiled(x).sum(), x)[0].eq(12).all()


def test_stages_and_composed_ops_follow(name, x, kernel):
    @triton.jit
    def square(x, width: tl.constexpr):
        return widen(x) * widen(x)

    @triton.jit
    def cube(x, width: tl.constexpr):
        return widen(x) * widen(x) * widen(x)

    for power, stage in ((2, square), (3, cube)):
        op = declare(name, power)
        providers.triton.register_stage(op)(stage)
        providers.cuda.register_stage(op, f"auto {name}(auto x) {{ return {' * '.join(['widen(x)'] * power)}; }}")
        fused = ir.compose(op, ops.residual_add)
        assert (fused.name, fused.dispatch(x, x).provider) == (f"{name}__residual_add", kernel)
        assert_identical((op(x), fused(x, x)), (x**power, x**power + x))


def test_a_splitting_op_stays_one(name, x):
    op = declare(name, 2)
    compiled = opir.compile(lambda x: op(x + 1) + 1, config=opir.CompilationConfig(splitting_ops=[op]))
    for power in (2, 3):
        declare(name, power)
        with opir.compilation_counter.expect(num_piecewise_graphs_seen=3):
            assert compiled(x).eq(3**power + 1).all()


def test_other_parameters(name, x):
    old = declare(name, 2)
    old_torch_op, after, before = old.torch_op, ir.compose(old, ops.residual_add), ir.compose(ops.residual_add, old)

    @ir.register_op(name=name, replace=True)
    def scaled(rows: Tensor, factor: float) -> Tensor:
        return rows * factor

    assert scaled(x, 3.0).eq(6).all() and after(x, 3.0, x).eq(8).all()
    assert scaled.torch_op(x, 3.0).eq(6).all()
    with pytest.raises(OpirError, match="before it was replaced"):
        old_torch_op(x)
    with pytest.raises(OpirError, match="Compose it again"):
        before(x, x)
    assert ir.compose(ops.residual_add, scaled)(x, x, 3.0).eq(12).all()


def test_a_backward_does_not_mix_definitions(name, x):
    with ir.enable_torch_wrap():
        y = declare(name, 2)(x.requires_grad_())
    declare(name, 3)
    with pytest.raises(OpirError, match="Run the forward pass again"):
        y.sum().backward()


def test_an_export_names_the_op_as_a_new_process_will(name, x):
    declare(name, 2)
    op = declare(name, 3)
    program = torch.export.export(type("Model", (torch.nn.Module,), {"forward": lambda _, x: op(x)})(), (x,))
    assert [str(node.target) for node in program.graph.nodes if node.op == "call_function"] == [f"opir.{name}.default"]
    assert program.module()(x).eq(8).all()


def test_an_op_made_from_a_built_in_ops_function_is_the_users(name, x):
    ir.register_op(ops.silu_and_mul.native, name=name)
    assert declare(name, 3)(x).eq(8).all()
