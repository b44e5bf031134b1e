"""A user's op gets kernels from a stage, as the built-in ones do."""

import pytest
import torch
import triton
import triton.language as tl
from torch import Tensor

from opir import OpirError, ir, providers
from opir.providers.triton.language import row_sum, widen
from tests.helpers import DTYPES, assert_matches_native, randn, scale_op


@ir.register_op(rowwise=ir.Rowwise("x"))
def center(x: Tensor, bias: Tensor | None, gain: Tensor, power: int = 1, shift: float = 0.0) -> Tensor:
    moved = x.float() + shift
    y = (moved - moved.mean(-1, keepdim=True)) * gain * power
    return (y if bias is None else y + bias).to(x.dtype)


providers.cuda.register_stage(
    center,
    """
    auto center(auto x, auto bias, auto gain, int power, float shift) {
      auto moved = widen(x) + shift;
      auto y = (moved - row_sum(moved) / x.WIDTH) * gain * power;
      if constexpr (is_none<decltype(bias)>) return y; else return y + bias;
    }
    """,
)


@providers.triton.register_stage(center)
@triton.jit
def _center(x, bias, gain, power: tl.constexpr, shift, width: tl.constexpr):
    moved = widen(x) + shift
    y = (moved - row_sum(moved, width) / width) * widen(gain) * power
    if bias is not None:
        y += widen(bias)
    return y


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_users_stage_runs(kernel, dtype):
    x, gain = randn(3, 5, 300, dtype=dtype), randn((), dtype=torch.float32)
    assert_matches_native(center, x, randn(5, 300, dtype=dtype), gain, 3, 2)
    assert_matches_native(center, x, None, gain)
    with pytest.raises(OpirError, match="needs bias to be one number, or shaped like"):
        center(x, randn(3, 1, 300), gain)


def test_a_stage_whose_op_returns_another_dtype_is_refused(kernel):
    @ir.register_op(name=f"to_float_{kernel}", rowwise=ir.Rowwise("x", span=1))
    def to_float(x: Tensor) -> Tensor:
        return x.float()

    providers.cuda.register_stage(to_float, f"auto {to_float.name}(auto x) {{ return x; }}")
    providers.triton.register_stage(to_float)(_center)
    with pytest.raises(OpirError, match="shape and dtype of its first argument"):
        to_float(randn(2, 8))


def test_a_stage_needs_a_rowwise_op_and_the_right_kind_of_code():
    op = scale_op()
    with pytest.raises(OpirError, match="Rowwise"):
        providers.cuda.register_stage(op, f"auto {op.name}();")
    with pytest.raises(OpirError, match="named after the op"):
        providers.cuda.register_stage(op, "auto other();")
    with pytest.raises(OpirError, match=r"@triton\.jit"):
        providers.triton.register_stage(op)(lambda x: x)
