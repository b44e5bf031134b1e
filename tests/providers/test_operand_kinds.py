"""A stranger's stage takes operands of every kind, and a stranger's product gets the matrix-vector kernel."""

import pytest
import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from opir import OpirError, ir, providers
from opir.ir import Kind, ops
from opir.providers.cuda import compiler
from opir.providers.triton.language import widen
from tests.helpers import DEVICE, assert_identical, randn, unique
from tests.providers.build_kernels import cuda_source, skeleton_source
from tests.providers.launches import assert_as_exact_as_native

KINDS = {"gain": Kind.PER_ROW, "steps": Kind.PER_ROW, "keep": Kind.PER_COLUMN, "table": ir.Lookup("index")}


@ir.register_op(role=ir.Rowwise("x", span=1, kinds=KINDS))
def every_kind(x: Tensor, gain: Tensor, steps: Tensor, keep: Tensor, index: Tensor, table: Tensor) -> Tensor:
    scaled = x.float() * gain[..., None] + table[index] + (steps % 7)[..., None]
    return torch.where(keep, scaled, 0).to(x.dtype)


providers.cuda.register_stage(
    every_kind,
    """
    auto every_kind(auto x, auto gain, auto steps, auto keep, auto index, auto table) {
      const auto sum = [](float scaled, long long step, bool kept) { return kept ? scaled + step % 7 : 0.f; };
      return map(sum, widen(x) * gain + table, steps, keep);
    }
    """,
)


@providers.triton.register_stage(every_kind)
@triton.jit
def _(x, gain, steps, keep, index, table, width: tl.constexpr):
    return tl.where(keep != 0, widen(x) * widen(gain) + widen(table) + (steps % 7).to(tl.float32), 0.0)


def kinds_call(leading, width):
    def integers(low, high, *shape):
        return torch.randint(low, high, shape, device=DEVICE)

    steps, keep = integers(1 << 40, 1 << 41, *leading), integers(0, 2, width).bool()
    return randn(*leading, width), randn(*leading), steps, keep, integers(0, 5, *leading).int(), randn(5, width)


@pytest.mark.parametrize(("leading", "width"), [((5,), 5), ((2, 3), 1100), ((1,), 64)])
def test_operands_of_every_kind(kernel, leading, width):
    args = kinds_call(leading, width)
    assert_identical(every_kind(*args), every_kind.native(*args))


def test_an_operand_that_does_not_fit_its_kind_is_declined(kernel):
    x, gain, *rest = kinds_call((2, 3), 8)
    with pytest.raises(OpirError, match="needs gain to be shaped as its kind says"):
        every_kind(x, gain[0], *rest)


@ir.register_op(role=ir.Product("rows", "matrix", kinds={"gain": Kind.PER_COLUMN}))
def capped_linear(matrix: Tensor, rows: Tensor, gain: Tensor, cap: float) -> Tensor:
    return (F.linear(rows.to(gain.dtype), matrix.to(gain.dtype)) * gain).clamp(max=cap).to(rows.dtype)


providers.cuda.register_stage(
    capped_linear,
    """
    auto capped_linear(auto sums, auto gain, float cap) {
      return map([=](float value) { return minimum(value, cap); }, sums * gain);
    }
    """,
)


def product_call():
    op = ir.compose(ir.compose(ops.layer_norm, capped_linear, into="rows"), ops.relu)
    return op, (randn(2, 256), None, None, 1e-5, randn(40, 256) / 16, randn(40, dtype=torch.float32), 0.5)


def test_the_kernels_build():
    def plan(op, args):
        return op.impls["cuda"].kernels.plan(op.signature.bind(*args))

    sources = cuda_source(plan(every_kind, kinds_call((2, 3), 1100))), skeleton_source(plan(*product_call()), 90, True)
    assert all(compiler.compile_source(source, 90).startswith(b"\x7fELF") for source in sources)


@pytest.mark.gpu
def test_a_strangers_product_runs_between_other_stages():
    op, args = product_call()
    assert op.dispatch(*args).provider == "cuda"
    assert_as_exact_as_native(op, op(*args), args, {})


@pytest.mark.parametrize(
    ("role", "message"),
    [
        (lambda: ir.Rowwise("x", kinds={"wieght": Kind.NUMBER}), "Did you mean 'weight'"),
        (lambda: ir.Rowwise("x", kinds={"weight": "column"}), "members of ir.Kind"),
        (lambda: ir.Rowwise("x", kinds={"weight": ir.Lookup("index")}), "names 'index'"),
        (lambda: ir.Rowwise("x", halves=True), "two inputs"),
        (lambda: ir.Product(weight="w"), "names 'w'"),
        (lambda: ir.Product(format="dense"), "ir.formats"),
        (lambda: ir.Attention(), "names 'query'"),
        (lambda: "rowwise", "one role"),
    ],
)
def test_a_role_that_does_not_fit_is_an_error(role, message):
    def scaled(x: Tensor, weight: Tensor) -> Tensor:
        return x * weight

    name = unique("misdeclared")
    with pytest.raises(OpirError, match=message):
        ir.register_op(name=name, role=role())(scaled)
    assert ir.register_op(name=name)(scaled).name == name


def staged(function, stage, **role):
    op = ir.register_op(name=unique(function.__name__), role=ir.Rowwise("x", span=1, **role))(function)
    providers.triton.register_stage(op)(stage)
    return op


@triton.jit
def _times(x, other, width: tl.constexpr):
    return widen(x) * widen(other)


@triton.jit
def _times_row(x, index, table, width: tl.constexpr):
    return widen(x) * widen(table)


def test_what_shapes_leave_in_doubt_is_left_to_native():
    def by_column(x: Tensor, other: Tensor) -> Tensor:
        return x * other.reshape(-1)

    def by_position(x: Tensor, index: Tensor, table: Tensor) -> Tensor:
        return x * table[index]

    def in_dtype(x: Tensor, other: torch.dtype) -> Tensor:
        return x.to(other).square().to(x.dtype)

    looking_up, index = (
        staged(by_position, _times_row, kinds={"table": ir.Lookup("index")}),
        torch.randperm(4).to(DEVICE),
    )
    for op, args in [
        (staged(by_column, _times), (randn(8, 8), randn(8, 1))),
        (staged(in_dtype, _times), (randn(8, 8), torch.float32)),
        (looking_up, (randn(4, 4, 8), index, randn(4, 8))),
        (looking_up, (randn(4, 8), index, randn(4, 8).int())),
        (ir.compose(ops.relu, looking_up, into="table"), (randn(4, 8), randn(4, 8), index)),
    ]:
        assert op.dispatch(*args).provider == "native"
        assert_identical(op(*args), op.native(*args))
    assert looking_up.dispatch(randn(4, 8), index, randn(4, 8)).provider == "triton"
