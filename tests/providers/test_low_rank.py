"""The launches of a low-rank adapter: thin products with fp32 weights, and short ones beside a layer's own."""

import pytest
import torch

from opir import ir
from opir.ir import ops
from opir.ir.fused import op_of
from opir.ir.group import Builder, Input
from opir.providers.cuda import compiler
from tests.providers.build_kernels import skeleton_source
from tests.providers.launches import assert_as_exact_as_native
from tests.providers.test_linear import on_cuda

FORMS = ["thin", "norm_thin", "one", "two_of_three", "gated", "k_outer", "narrow"]
# Rows, K, outputs and rank.
SIZES = [(1, 2048, 520, 16), (3, 584, 40, 8), (16, 8192, 2056, 64), (1, 1152, 4104, 20)]


def call(form, rows, k, width, rank, device):
    def new(*shape, dtype=torch.bfloat16):
        return (torch.randn(shape, device=device) / (shape[1] ** 0.5 if shape[0] != rows else 1)).to(dtype)

    builder, x, wide = Builder(), Input(new(rows, k)), torch.bfloat16 if form == "narrow" else torch.float32

    def adapted():
        product = (ops.matmul, new(k, width) / 8) if form == "k_outer" else (ops.linear, new(width, k))
        (base,) = builder.call(product[0], (x, product[1], None))
        (update,) = builder.call(ops.linear, (new(rows, rank, dtype=wide), new(width, rank, dtype=wide), None))
        return builder.call(ops.scaled_add, (base, update, 0.7))[0]

    if form == "norm_thin":
        norm = (x, new(rows, k), 1 + new(rows, k)[0] / 10, 1e-6, None, 0.0, False)
        x, _ = builder.call(ops.fused_add_rms_norm, norm)
    if "thin" in form:
        for outputs in (rank + 1, rank + 4)[: 1 + (form == "norm_thin")]:
            builder.call(ops.widened_linear, (x, new(outputs, k, dtype=wide), None, wide))
    elif form == "gated":
        builder.call(ops.silu_and_mul, (adapted(), adapted()))
    else:
        adapted()
    if form == "two_of_three":
        builder.call(ops.linear, (x, new(24, k), None))
        adapted()
    group, args = builder.finish([x] * (form == "norm_thin"))
    op = op_of(group) if len(group.members) > 1 else group.ops[0]
    return op, args


def split(op, args):
    count = sum(p.kind != p.KEYWORD_ONLY for p in op.signature.parameters)
    return args[:count], dict(zip(op.signature.names[count:], args[count:], strict=True))


@pytest.mark.parametrize(("number", "form"), list(enumerate(FORMS)))
def test_the_kernels_build_and_wait_before_they_write(number, form, cuda_or_stand_in):
    op, args = call(form, *SIZES[number % 4], "cuda" if torch.cuda.is_available() else "cpu")
    assert op.impls["cuda"].accepts(args)
    source = skeleton_source(op.impls["cuda"].kernels.plan(args), 90, aligned=number != 3)
    ptx = compiler.compile_source(source, 90, ptx=True).decode()
    assert "ld.global.nc" not in ptx
    assert 0 < ptx.find("griddepcontrol.wait") < ptx.index("st.global")


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sizes", SIZES)
def test_they_are_as_exact_as_native(form, sizes):
    op, given = call(form, *sizes, "cuda")
    for offset in (0, 1):
        moved = [
            a.new_empty(a.numel() + 1)[offset:][: a.numel()].view_as(a).copy_(a) if torch.is_tensor(a) else a
            for a in given
        ]
        args, options = split(op, moved)
        actual = on_cuda(op, *args, **options)
        if "thin" in form:  # its results are in fp32, and its rows only as exact as the norm's rounding
            with ir.set_priority(rms_norm=["cuda"], fused_add_rms_norm=["cuda"], widened_linear=["native"]):
                torch.testing.assert_close(actual, op(*args, **options), atol=2e-5, rtol=1e-5)
        else:
            assert_as_exact_as_native(op, actual, args, options)
