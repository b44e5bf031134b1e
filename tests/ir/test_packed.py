"""Packed weight formats: what their codes mean, their ops, and declaring one."""

import pickle

import pytest
import torch
import torch.nn.functional as F

import opir
from opir import ir
from opir.errors import ArgumentError, RegistrationError, UnknownNameError
from opir.ir import ops, registry
from tests.helpers import assert_identical, unique
from tests.ir.fixtures import forget_new_ops, install  # noqa: F401
from tests.providers.packed_calls import STORAGES, packed_call

F32 = {"dtype": torch.float32}


def codes(*rows):
    return torch.tensor(rows, dtype=torch.uint8)


def test_int4_has_the_low_half_first_and_a_zero_point_of_8():
    weight, scale = codes([0x09, 0x8F]), torch.tensor([[0.5, 2.0]])
    assert ops.int4_unpack(weight, scale, group_size=2, **F32).tolist() == [[0.5, -4, 14, 0]]
    assert ops.int4_unpack(weight, scale, codes([1, 15]), group_size=2, **F32).tolist() == [[4, -0.5, 0, -14]]


def test_mxfp4_has_the_values_of_e2m1_and_the_scales_of_e8m0():
    weight, sizes = codes(*[[16 * (n + 1) + n for n in range(0, 16, 2)]] * 3), [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    values = ops.mxfp4_unpack(weight, codes([128], [0], [255]), group_size=32, **F32)
    signed = [*sizes, *(-size for size in sizes)]
    assert values[:2].tolist() == [[2 * v for v in signed], [v * 2.0**-127 for v in signed]]
    assert values[2].isnan().all()


def test_mxfp4_rounds_ties_to_the_even_code():
    matrix = torch.tensor([[0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, -7.9]])
    packed = ir.formats.find("mxfp4").pack(matrix, 32)
    assert ops.mxfp4_unpack(*packed, 32, **F32).tolist() == [[0, 1, 1, 2, 2, 4, 4, -6]]


def test_the_last_blocks_may_be_short():
    weight, scale = torch.ones(576, 192).to(torch.float8_e4m3fn), torch.arange(1.0, 11).view(5, 2)
    values = ops.fp8_block_unpack(weight, scale, None, 128, 128, **F32)
    assert [values[place].item() for place in ((120, 100), (120, 128), (128, 0), (575, 191))] == [1, 2, 3, 10]


def test_one_group_may_be_far_larger_than_the_weight():
    weight, scale = torch.ones(2, 3, 8).to(torch.float8_e4m3fn), torch.tensor([2.0, 3.0]).view(2, 1, 1)
    assert torch.equal(ops.fp8_block_unpack(weight, scale, None, 1 << 60, 1 << 60, **F32), scale.expand(2, 3, 8))


@pytest.mark.parametrize(("name", "error"), [("int4", 0.12), ("mxfp4", 0.13), ("fp8_block", 0.03)])
def test_packing_is_near_and_keeps_zeros(name, error):
    format, matrix = ir.formats.find(name), torch.randn(2, 200, 176) * torch.tensor([1.0, 0])[:, None, None]
    sizes = format.group_size or 64, format.group_rows
    unpacked = format.ops["unpack"](*format.pack(matrix, *sizes), *sizes, **F32)
    assert 0 < (unpacked - matrix).norm() < error * matrix.norm()
    assert not unpacked[1].any()


@pytest.mark.parametrize("tokens", [0, 1, 9])
@pytest.mark.parametrize("storage", ["int4 in 32 with zeros", "mxfp4", "fp8_block"])
def test_the_experts_are_the_dense_ones_on_the_unpacked_weights(storage, tokens):
    storage = STORAGES[storage]
    given, x, bias = storage.weight((5, 16, 64), torch.float32, "cpu"), torch.randn(tokens, 2, 64), torch.randn(5, 16)
    indices, shares = torch.randint(-1, 6, (tokens, 2)), torch.rand(tokens, 2)
    indices[:1, :1] = 5  # no expert
    dense = storage.op("unpack")(**given, **F32)
    up = storage.op("experts_up")(x[:, 0], indices, **given, bias=bias, interleaved=True)
    torch.testing.assert_close(up, ops.experts_up.native(x[:, 0], indices, dense, bias, interleaved=True))
    down = storage.op("experts_down")(x, indices, shares, **given, bias=bias)
    torch.testing.assert_close(down, ops.experts_down.native(x, indices, shares, dense, bias))


def test_a_gradient_reaches_the_rows():
    given, x = STORAGES["int4"].weight((8, 256), torch.float32, "cpu"), torch.randn(3, 256, requires_grad=True)
    results = ops.int4_linear(x, **given), F.linear(x, ops.int4_unpack(**given, **F32))
    assert_identical(*(torch.autograd.grad(result.square().sum(), x) for result in results))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"group_size": 64}, r"scale has shape \(16, 4\).*in the shape \(16, 2\)"),
        ({"group_size": 0}, "Pass positive sizes"),
        ({"x": torch.ones(1, 64, dtype=torch.bfloat16)}, "which is 128 inputs"),
        ({"weight": torch.ones(16, 16, dtype=torch.int32)}, r"Pass torch.uint8 of shape \(outputs, inputs / 2\)"),
        ({"zero": torch.ones(16, 4)}, "zero is torch.float32. Pass torch.uint8"),
        ({"bias": torch.ones(16)}, r"Pass torch.bfloat16 of shape \(16,\)"),
    ],
)
def test_arguments_that_do_not_fit_are_errors(change, message):
    op, args = packed_call("bias", STORAGES["int4 in 32 with zeros"], 1, 128, 16, torch.bfloat16, "cpu")
    with pytest.raises(ArgumentError, match=message):
        op(**dict(zip(op.signature.names, args, strict=True)) | change)


def test_a_format_is_found_and_pickled_by_name():
    assert pickle.loads(pickle.dumps(ir.formats.find("int4"))) is ops.int4_linear.role.format
    with pytest.raises(UnknownNameError, match="Did you mean 'mxfp4'"):
        ir.formats.find("mxfp")


def test_the_format_of_a_plugin_is_found(install):  # noqa: F811
    name = install(ops.relu, "from opir import ir\nir.register_format(bits=8, name=__name__)(lambda c, s, _: c * s)")
    assert ir.formats.find(name).ops["unpack"](codes([1, 2]), torch.full((1, 1), 3.0), **F32).tolist() == [[3, 6]]


def test_quantize_finds_the_format_of_a_plugin(install):  # noqa: F811
    rounding = "quantise=lambda g: (g.to(torch.uint8), torch.ones_like(g[..., :1]), None)"
    declaration = f"ir.register_format(bits=8, name=__name__, {rounding})(lambda c, s, _: c * s)"
    name = install(ops.relu, f"import torch\nfrom opir import ir\n{declaration}")
    model = torch.nn.Sequential(torch.nn.Linear(128, 4))
    opir.quantize(model, name)
    assert model[0].format.name == name


@pytest.mark.parametrize(
    ("options", "function", "message"),
    [
        ({"bits": 3}, None, "cannot have 3 bits"),
        ({"bits": 4}, lambda codes, scale, zero: codes * scale, "a float for each code"),
        ({"bits": 8}, lambda codes, scale: codes * scale, "fails on two groups"),
        ({"bits": 8, "quantise": lambda g: (g, g, None)}, lambda c, s, z: c * s, "the result of quantise"),
        ({"bits": 8, "name": "int4", "replace": True}, lambda c, s, z: c * s, "one of opir's formats"),
    ],
)
def test_a_wrong_declaration_changes_nothing(options, function, message):
    before = ir.formats.names(), registry.all_ops()
    with pytest.raises(RegistrationError, match=message):
        ir.register_format(**{"name": unique("format")} | options)(function)
    assert (ir.formats.names(), registry.all_ops()) == before


@pytest.mark.slow
def test_compiled_code_follows_a_replaced_format():
    name, args = unique("format"), (torch.ones(1, 2), codes([1, 2]), torch.ones(1, 1))
    linear = ir.register_format(bits=8, name=name)(lambda codes, scale, _: codes * scale).ops["linear"]
    compiled = opir.compile(lambda *args: linear(*args))
    assert compiled(*args).item() == 3
    with pytest.raises(RegistrationError, match="replace=True"):
        ir.register_format(bits=8, name=name)(lambda codes, scale, _: codes * scale)
    ir.register_format(bits=8, name=name, replace=True)(lambda codes, scale, _: (codes + 1) * scale)
    assert compiled(*args).item() == 5
