"""The kernels of a recurrent layer's step."""

import pytest
import torch

from opir import ir
from opir.providers import cuda
from opir.providers.cuda import compiler, convolution, parts, recurrence
from tests.helpers import assert_identical
from tests.providers.recurrent_calls import RECURRENCES, recurrent_call

# Batch, heads, key heads, key size and value size.
SIZES = [(1, 16, 16, 128, 128), (3, 6, 2, 96, 192), (2, 4, 2, 5, 24), (2, 8, 1, 256, 128), (1, 2, 2, 128, 256)]


def source(op, args, aligned):
    plan = op.impls["cuda"].kernels.plan(args)
    if plan.skeleton == "convolution":
        return convolution.source(plan.program)
    stages = parts.stages_of(plan.ops, cuda.PROVIDER.stages)
    return recurrence.source(plan.program, recurrence.choose_threads(plan.program), aligned, stages)


@pytest.mark.parametrize(("number", "name"), list(enumerate(RECURRENCES)))
def test_they_build_and_wait_before_they_touch_memory(number, name):
    for arch, sizes, dtype in ((80, SIZES[0], torch.float32), (90, SIZES[1 + number % 4], torch.bfloat16)):
        call = recurrent_call(name, *sizes, dtype, "cpu")
        ptx = compiler.compile_source(source(*call, aligned=number != 2), arch, ptx=True).decode()
        assert "ld.global.nc" not in ptx
        assert (0 < ptx.find("griddepcontrol.wait") < min(map(ptx.index, ("ld.global", "st.global")))) == (arch == 90)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.parametrize("name", RECURRENCES)
def test_they_agree_with_native_and_update_the_states_in_place(name, dtype):
    for sizes in SIZES:
        op, args = recurrent_call(name, *sizes, dtype, "cuda")
        expected = op.signature.call(op.native, args)
        with ir.set_priority(["cuda"], strict=True):
            assert op.signature.call(op.dispatch, args).provider == "cuda"
            actual = op.signature.call(op, args)
            assert_identical(op.signature.call(op.inplace, args), actual)
        assert_identical([args[op.signature.names.index(name)] for name in op.inplace_names[1:]], list(actual[1:]))
        for got, wanted in zip(actual, expected, strict=True):
            error = (got.double() - wanted.double()).norm() / wanted.double().norm()
            assert error < max(torch.finfo(dtype).eps / 4, 2e-6)
