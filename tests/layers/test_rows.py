import torch

from opir.ir import ops
from opir.layers import GeluAndMul, RMSNorm, SiluAndMul
from tests.helpers import DEVICE, assert_identical, randn


def test_each_layer_calls_its_op():
    x, residual, norm = randn(2, 16), randn(2, 16), RMSNorm(16, 0.5, dtype=torch.bfloat16).to(DEVICE)
    norm.weight.data.normal_()
    assert_identical(norm(x), ops.rms_norm(x, norm.weight, 0.5))
    assert_identical(norm(x, residual), ops.fused_add_rms_norm(x, residual, norm.weight, 0.5))
    assert_identical(RMSNorm(16, var_hidden_size=8, has_weight=False)(x), ops.rms_norm(x, None, 1e-6, 8))
    assert_identical(SiluAndMul()(x), ops.silu_and_mul(x))
    assert_identical(GeluAndMul("tanh")(x, residual), ops.gelu_and_mul(x, residual, "tanh"))
