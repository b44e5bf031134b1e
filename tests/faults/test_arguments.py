"""Arguments reach an op's function as they were given, on every path."""

import math
from collections.abc import Sequence
from typing import Literal

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

import opir
from opir import ir, providers
from opir.ir import ops
from opir.lowering import FusionPass, LoweringPass
from opir.providers.triton.language import widen
from tests.helpers import DEVICE, assert_identical, randn, run_passes, unique


@ir.register_op(rowwise=ir.Rowwise("x", span=1))
def times(x: Tensor, factor: Tensor | float = 1.0) -> Tensor:
    return x * factor


@ir.register_op(rowwise=ir.Rowwise("x", span=1))
def signed(x: Tensor, zero: float = 0.0) -> Tensor:
    return x * zero


for _op in (times, signed):
    providers.cuda.register_stage(_op, f"auto {_op.name}(auto x, auto by) {{ return widen(x) * by; }}")


@providers.triton.register_stage(times)
@triton.jit
def _times(x, factor, width: tl.constexpr):
    return widen(x) * widen(factor)


@providers.triton.register_stage(signed)
@triton.jit
def _signed(x, zero, width: tl.constexpr):
    return widen(x) * zero


def wrapped(op, *args):
    with ir.enable_torch_wrap():
        return op(*args)


PATHS = {
    "eager": lambda op, *args: op(*args),
    "wrapped": wrapped,
    "gradient": lambda op, x, *rest: op(x.clone().requires_grad_(x.is_floating_point()), *rest).detach(),
    "traced": lambda op, *args: torch.compile(lambda *a: op(*a), backend="aot_eager", fullgraph=True)(*args),
    "dynamic": lambda op, *args: run_passes(lambda *a: op(*a), [LoweringPass()], *args, dynamic=True)[0],
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("dtype", "number"), [(torch.float64, 0.1), (torch.float64, 1e300), (torch.bfloat16, 0.1), (torch.int64, 2**40 + 1)]
)
def test_a_number_for_a_tensor_or_a_float_keeps_its_bits(native, path, dtype, number):
    x = (randn(4, 64, dtype=torch.float64) * 100).to(dtype)
    assert_identical(PATHS[path](times, x, number), x * number)


def test_numbers_and_tensors_take_turns(provider):
    x = randn(2, 8, dtype=torch.float32)
    for factor in (0.5, torch.tensor(4.0, device=DEVICE), 2):
        assert times.dispatch(x, factor).provider == provider
        assert_identical([times(x, factor), times.inplace(x.clone(), factor)], [x * factor] * 2)
    assert_identical(times(x), x)


def test_a_provider_gets_the_number_as_a_tensor_as_wide_as_the_others():
    op = ir.register_op(times.native, name=unique("times"))
    backward = lambda grad, x, factor: (grad * factor.double(), None)  # noqa: E731
    op.register_impl("mine", backward=backward)(lambda x, factor=1.0: x * factor.double())
    x = randn(8, dtype=torch.float64, requires_grad=True)
    with op.set_priority(["mine"], strict=True):
        y = op(x, 0.1)
    assert_identical([y, *torch.autograd.grad(y.sum(), x)], [x * 0.1, torch.full_like(x, 0.1)])


def test_an_op_with_a_number_fuses(provider):
    def model(x):
        return ops.dynamic_quant(times(x, 0.5), scale_ub=0.25)

    x = randn(2, 64)
    actual, backend = run_passes(model, [FusionPass(), LoweringPass()], x)
    assert list(backend.report.selected_impls) == ["times__dynamic_quant"]
    assert_identical(actual, model(x))
    assert_identical(opir.compile(model)(x)[1], model(x)[1])


@pytest.mark.parametrize("path", PATHS)
def test_zero_keeps_its_sign(provider, path):
    if provider == "triton" and DEVICE == "cpu" and triton.__version__.startswith("3.6."):
        pytest.skip("this Triton's interpreter loses the sign itself")
    x = torch.ones(2, 8, device=DEVICE)
    for zero in (0.0, -0.0):
        torch.compiler.reset()  # Dynamo's own guard calls the two equal
        assert PATHS[path](signed, x, zero).signbit().eq(math.copysign(1, zero) < 0).all()


@pytest.mark.parametrize("path", PATHS)
def test_defaults_that_a_schema_cannot_spell(path):
    @ir.register_op(name=unique("total"))
    def total(x: Tensor, keep: bool = False, dims: Sequence[int] = (0,), weights: Sequence[float] = [0.5]) -> Tensor:
        return x.sum(dims, keep) * weights[0]

    x = randn(2, 3, 4, dtype=torch.float32)
    assert_identical(PATHS[path](total, x), x.sum(0) / 2)
    assert_identical(PATHS[path](total, x, True, (1, 2)), x.sum((1, 2), True) / 2)


@pytest.mark.parametrize("path", PATHS)
def test_ordinary_annotations(path):
    @ir.register_op(name=unique("mixed"))
    def mixed(
        x: Tensor,
        shift: Tensor | int,
        gain: int | float,
        dims: tuple[int, ...] | None = (0,),
        how: Literal["sum", "amax"] = "sum",
    ) -> Tensor:
        return getattr(x * gain + shift, how)(dims + (2,))  # noqa: RUF005

    x = torch.arange(24, device=DEVICE).view(2, 3, 4)
    for args in ((3, 2), (x, 0.5, (1,), "amax")):
        assert_identical(PATHS[path](mixed, x, *args), mixed.native(x, *args))


def test_a_fake_gets_the_number_as_native_does():
    op = ir.register_op(times.native, name=unique("times"))
    op.register_fake(lambda x, factor: torch.empty_like(x * factor))
    assert op.fake((torch.ones((), dtype=torch.bfloat16, device="meta"), 0.1)).dtype == torch.bfloat16


@pytest.mark.parametrize("path", PATHS)
def test_a_function_that_takes_its_number_for_a_tensor_gets_one(path):
    @ir.register_op(name=unique("cast"))
    def cast(x: Tensor, factor: Tensor | float) -> Tensor:
        return x * factor.to(x.dtype)

    assert_identical(PATHS[path](cast, x := randn(2, 8), 0.5), x * 0.5)
