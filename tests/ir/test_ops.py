"""What each built-in op means, held for every provider."""

import pytest
import torch
import torch.nn.functional as F

from opir import OpirError
from opir.ir import ops
from tests.helpers import DEVICE, assert_identical, randn


def test_native_rounds_as_the_models_do():
    x, w = randn(4, 64), randn(64)
    normed = x.float() * torch.rsqrt(x.float().pow(2).mean(-1, keepdim=True) + 1e-6)
    llama, olmo, gemma = w * normed.bfloat16(), (w * normed).bfloat16(), (normed * (1 + w.float())).bfloat16()
    assert not torch.equal(llama, olmo)
    assert_identical(ops.rms_norm.native(x, w, 1e-6), llama)
    assert_identical(ops.rms_norm.native(x, w, 1e-6, multiply_in_fp32=True), olmo)
    assert_identical(ops.rms_norm.native(x, w, 1e-6, weight_offset=1.0, multiply_in_fp32=True), gemma)
    assert_identical(ops.silu_and_mul.native(x), F.silu(x[:, :32]) * x[:, 32:])


def test_variance_size_measures_the_first_columns(provider):
    x = torch.tensor([[2.0, 2.0, 8.0, 100.0]], device=DEVICE)
    assert ops.rms_norm.dispatch(x, None, 0.0, 2).provider == "native"
    assert ops.rms_norm(x, None, 0.0, 2).tolist() == [[1, 1, 4, 50]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.silu_and_mul(randn(2, 3)), "3 wide, which cannot be halved"),
        (lambda: ops.gelu_and_mul(randn(2, 4), randn(1, 4)), "nothing is broadcast"),
        (lambda: ops.gelu_and_mul(randn(2, 4), approximate="fast"), "'none' or 'tanh'"),
        (lambda: ops.fused_add_rms_norm(randn(4, 32), randn(4, 16), None, 1e-6), r"\(4, 32\).*\(4, 16\)"),
        (lambda: ops.fused_add_rms_norm(randn(4, 32), randn(1, 32), None, 1e-6), "nothing is broadcast"),
        (lambda: ops.fused_add_rms_norm(randn(4, 32), randn(4, 32).float(), None, 1e-6), "one shape and dtype"),
        (lambda: ops.rms_norm(randn(4, 32), randn(16), 1e-6), r"Pass a weight of shape \(32,\)"),
        (lambda: ops.rms_norm(randn(4, 32), torch.ones(32, device="meta"), 1e-6), "different devices.*weight on meta"),
        (lambda: ops.rms_norm(randn(4, 32), None, 1e-6, 33), "variance_size is 33"),
        (lambda: ops.rms_norm(randn(4, 32).long(), None, 1e-6), "x is torch.int64"),
        (lambda: ops.rms_norm(randn(()), None, 1e-6), "no dimensions"),
        (lambda: ops.rms_norm(randn(4, 32), 1e-6, None), "weight is a float"),
        (lambda: ops.rms_norm(randn(4, 32), None, None), "epsilon is a NoneType"),
    ],
)
def test_impossible_arguments_get_one_error_from_every_provider(provider, call, message):
    with pytest.raises(OpirError, match=message):
        call()
