import pytest
import torch

import opir
from opir import OpirError
from opir.ir import ops
from tests.helpers import DEVICE, DTYPES, assert_identical, randn

FP8, INT8 = torch.float8_e4m3fn, torch.int8
INF = float("inf")


def tensor(*values, dtype=torch.float32):
    return torch.tensor(values, dtype=dtype, device=DEVICE)


@pytest.mark.parametrize("to", [FP8, INT8], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_is_rounded_as_native_rounds_it(kernel, dtype, to):
    x = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(dtype).view(64, -1)
    for scale in (1.0, 0.3, 7 / 448, 1e-41, 3e38, 0.0, -2.5, INF):
        assert_identical(ops.static_quant(x, tensor(scale), to), ops.static_quant.native(x, tensor(scale), to))


@pytest.mark.parametrize(
    ("width", "group"), [(1, None), (7, None), (769, None), (14336, None), (64, 64), (640, 64), (3456, 128)]
)
@pytest.mark.parametrize(("dtype", "to"), [(torch.float16, INT8), (torch.bfloat16, FP8), (torch.float32, FP8)], ids=str)
def test_dynamic_quant_has_natives_bits(kernel, dtype, to, width, group):
    x = randn(3, 5, width + 8, dtype=dtype)[..., 8:] if width > 1 else randn(3, 5, 1, dtype=dtype)
    x *= tensor(1e-4, 0, 1, 50, 4e3)[:, None]
    assert_identical(ops.dynamic_quant(x, to, group), ops.dynamic_quant.native(x, to, group))


def test_what_the_scales_are(provider):
    x = tensor(*range(-96, 32)).view(1, 128)
    q, scale = ops.dynamic_quant(x)
    assert (q.dtype, scale.shape, scale.item(), q.float().min()) == (FP8, (1, 1), pytest.approx(96 / 448), -448)
    q, scale = ops.dynamic_quant(x, INT8, group_size=64)
    assert (scale.tolist(), q[0, 0], q[0, 64]) == ([pytest.approx([96 / 127, 32 / 127])], -127, -127)


@pytest.mark.parametrize("cap", [lambda: tensor(2.0), lambda: 2.0], ids=["tensor", "number"])
def test_scale_ub_caps_the_largest_magnitude(provider, cap):
    x = tensor([1.0] * 7 + [100.0], [0.5] * 8)
    q, scale = ops.dynamic_quant(x, scale_ub=cap())
    assert scale.flatten().tolist() == pytest.approx([2 / 448, 0.5 / 448])
    assert q.float()[0].tolist() == [224] * 7 + [448]
    assert ops.dynamic_quant.dispatch(x, scale_ub=cap()).provider == provider


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_scaled_fp8_quant_in_its_three_forms(provider, dtype):
    x, given = randn(4, 64, dtype=dtype), tensor(0.1)
    assert ops.scaled_fp8_quant(x, given)[1] is given
    for options, shape in (({"scale": given}, (1,)), ({}, (1,)), ({"use_per_token_if_dynamic": True}, (4, 1))):
        q, scale = ops.scaled_fp8_quant(x, **options)
        assert (scale.shape, scale.dtype) == (shape, torch.float32)
        assert_identical(q, (x.float() / scale).clamp(-448, 448).to(FP8))
    assert ops.scaled_fp8_quant(x)[1].item() == pytest.approx(x.abs().max().item() / 448)


def test_compiled_with_dynamic_tokens(provider):
    def model(x):
        return *ops.scaled_fp8_quant(x), *ops.dynamic_quant(x, INT8, 64, scale_ub=1.5)

    compiled = opir.compile(model, fullgraph=True, dynamic=True)
    for x in (randn(5, 128), randn(9, 128)):
        (q, scale, groups, scales), expected = compiled(x), model(x)
        torch.testing.assert_close((scale, scales), expected[1::2])
        assert (q.float() != expected[0].float()).float().mean() < 0.02
        assert (groups.int() - expected[2].int()).abs().max() <= 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.dynamic_quant(randn(2, 200), group_size=128), "groups of 128 do not divide rows of 200"),
        (lambda: ops.dynamic_quant(randn(2, 200), group_size=0), "groups of 0"),
        (lambda: ops.dynamic_quant(randn(2, 0)), "at least one column"),
        (lambda: ops.dynamic_quant(randn(2, 8), torch.float16), "float8_e4m3fn or torch.int8"),
        (lambda: ops.dynamic_quant(randn(2, 8), scale_ub=randn(2)), "one element"),
        (lambda: ops.static_quant(randn(2, 8), randn(2, 1)), "one element"),
        (lambda: ops.static_quant(randn(2, 8), 0.5), "scale is a float"),
        (lambda: ops.static_quant(randn(2, 8), torch.ones(1, device="meta")), "different devices"),
    ],
)
def test_impossible_arguments(provider, call, message):
    with pytest.raises(OpirError, match=message):
        call()
