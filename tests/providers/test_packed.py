"""Packed weights in the matrix-vector skeletons."""

import itertools

import pytest
import torch

from opir import ir
from opir.ir import ops
from opir.ir.operands import Decline
from opir.providers.cuda import compiler
from tests.faults.forms import Call, placed
from tests.helpers import assert_identical
from tests.providers.build_kernels import skeleton_source
from tests.providers.packed_calls import DIRECT, INDEXED, STAGED, STORAGES, assert_as_exact_as_eager, packed_call

BF16, FP16 = torch.bfloat16, torch.float16
FORMS = DIRECT + STAGED + INDEXED


def plan_of(op, args):
    """That of the matrix-vector skeleton, which must take the call."""
    from opir.providers.cuda import PROVIDER
    from opir.providers.skeletons.indexed import IndexedMatvecKernels
    from opir.providers.skeletons.matvec import MatvecKernels

    indexed = any("experts" in member.name for member in op._members)
    kernels = (IndexedMatvecKernels if indexed else MatvecKernels)(PROVIDER, op)
    kernels.check(kernels.flow(args))
    return kernels.plan(args)


def on_cuda(op, args):
    call = Call(op, args)
    plan_of(op, args)
    assert call.provider == "cuda"
    return call()


@pytest.mark.parametrize(("number", "form"), list(enumerate(FORMS)))
def test_the_kernels_build_and_wait_before_they_write(number, form):
    storage = list(STORAGES.values())[number % len(STORAGES)]
    arch = 80 if number % 2 and storage.format != "fp8_block" else 90
    op, args = packed_call(form, storage, 1 + number % 4, 576, 46, (BF16, BF16, FP16)[number % 3], "cpu", count=6)
    ptx = compiler.compile_source(skeleton_source(plan_of(op, args), arch, number != 1), arch, ptx=True).decode()
    assert "ld.global.nc" not in ptx
    assert (0 < ptx.find("griddepcontrol.wait") < ptx.index("st.global")) == (arch == 90)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda call: call.replace(weight=placed(call.tensors["weight"], gap=8)), "16 bytes apart"),
        (lambda call: call.replace(scale=placed(call.tensors["scale"], step=2)), "contiguous last dimension"),
        (lambda call: call.replace(zero=placed(call.tensors["zero"], gap=1)), "strides of scale"),
        (lambda call: call.replace(scale=call.tensors["scale"].double()), "not to be float64"),
        (lambda call: call.replace(group_size=34), "multiple of 32 long"),
    ],
)
def test_what_the_kernel_cannot_stream_is_declined(change, reason):
    call = change(Call(*packed_call("bias", STORAGES["int4 in 32 with zeros"], 1, 64, 16, BF16, "cpu")))
    call.op.check(call.args)
    with pytest.raises(Decline, match=reason):
        plan_of(call.op, call.args)


def test_halves_that_share_a_block_of_scales_are_declined():
    op = ir.compose(ops.fp8_block_linear, ops.silu_and_mul)
    weight = STORAGES["fp8_block"].weight((192, 128), BF16, "cpu")
    with pytest.raises(Decline, match="within a group of 128 rows"):
        plan_of(op, op.signature.bind(torch.randn(1, 128, dtype=BF16), **weight))


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("storage", STORAGES)
def test_every_form_is_as_exact_as_eager(storage, form):
    most = 16 if form in DIRECT else 4
    for rows, depth, width, dtype in ((1, 2880, 300, BF16), (most - 1, 576, 46, FP16)):
        op, args = packed_call(form, STORAGES[storage], rows, depth, width, dtype, "cuda")
        result = on_cuda(op, args)
        assert_as_exact_as_eager(op, args, result)
        assert_identical(on_cuda(op, args), result)


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 2, 3, 4, 5, 8, 9, 16])
@pytest.mark.parametrize(("depth", "width"), [(32, 1), (4096, 4096), (14336, 1030), (1024, 20000)])
def test_every_tiling_is_as_exact_as_eager(rows, depth, width):
    op, args = packed_call("residual", STORAGES["int4"], rows, depth, width, BF16, "cuda")
    assert_as_exact_as_eager(op, args, on_cuda(op, args))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [BF16, FP16])
@pytest.mark.parametrize("storage", ["int4", "int4 in 32 with zeros", "mxfp4", "fp8_block"])
def test_the_kernel_multiplies_by_the_very_weights_that_native_unpacks(storage, dtype):
    """Rows of the identity pick out single weights, among which is every code."""
    storage = STORAGES[storage]
    given = storage.weight((256, 256), dtype, "cuda")
    codes = torch.randint(256, given["weight"].shape, dtype=torch.uint8, device="cuda")
    is_nan = (codes & 127 == 127) & (storage.format == "fp8_block")
    given["weight"] = codes.masked_fill(is_nan, 0).view(given["weight"].dtype)
    op, unpacked = storage.op("linear"), storage.op("unpack").native(**given, dtype=dtype)
    columns = [on_cuda(op, op.signature.bind(x, **given)) for x in torch.eye(256, dtype=dtype, device="cuda").split(16)]
    assert torch.equal(torch.cat(columns).t(), unpacked)


@pytest.mark.gpu
def test_mxfp4_has_the_whole_range_of_its_scales():
    scale = torch.arange(256, dtype=torch.uint8, device="cuda")[:, None]
    weight = torch.full((256, 16), 0x22, dtype=torch.uint8, device="cuda")  # ones
    x = torch.eye(1, 32, dtype=BF16, device="cuda")
    result = on_cuda(ops.mxfp4_linear, ops.mxfp4_linear.signature.bind(x, weight, scale, group_size=32))[0]
    assert result[:255].tolist() == [2.0 ** (n - 127) for n in range(255)]
    assert result[255].isnan()


@pytest.mark.gpu
@pytest.mark.parametrize(("form", "storage"), list(zip(FORMS, itertools.cycle(STORAGES))))
def test_tensors_off_alignment_and_between_nans_give_the_same_bits(form, storage):
    call = Call(*packed_call(form, STORAGES[storage], 2, 160, 24, BF16, "cuda"))
    moved = call.map(lambda tensor: placed(tensor, offset=1, gap=16))
    assert_identical(on_cuda(moved.op, moved.args), on_cuda(call.op, call.args))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["up", "down"])
def test_an_index_that_names_no_expert_adds_nothing(form):
    call = Call(*packed_call(form, STORAGES["int4 in 32 with zeros"], 2, 256, 64, BF16, "cuda"))
    call.tensors["indices"].copy_(torch.tensor([[20, 3, -1], [5, 1 << 40, 5]]))
    call.tensors["scale"][0] = torch.nan  # the expert that such a slot reads in its place
    assert_as_exact_as_eager(call.op, call.args, on_cuda(call.op, call.args))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["up", "slots", "down"])
@pytest.mark.parametrize("storage", ["int4", "mxfp4"])
def test_experts_are_streamed_for_more_tokens_than_dense_ones(storage, form):
    op, args = packed_call(form, STORAGES[storage], 300, 544, 136, BF16, "cuda", count=128)
    assert_as_exact_as_eager(op, args, on_cuda(op, args))
