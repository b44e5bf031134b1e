"""examples/own_format.py."""

import importlib

import pytest
import torch

import opir
from opir.providers.cuda import compiler
from tests.helpers import DEVICE, ROOT, randn, run_python
from tests.ir.fixtures import forget_new_ops  # noqa: F401
from tests.providers.build_kernels import skeleton_source
from tests.providers.packed_calls import Storage, assert_as_exact_as_eager, packed_call
from tests.providers.test_packed import FORMS, on_cuda, plan_of

NF4 = Storage("nf4", 64)
LAUNCHES = ["rms_norm__nf4_linear__nf4_linear__silu_and_mul", "nf4_linear__residual_add"]


@pytest.fixture
def example():
    """Imported late, so that its format is forgotten after these tests."""
    return importlib.import_module("examples.own_format")


@pytest.mark.slow
def test_it_runs():
    printed = run_python(ROOT / "examples/own_format.py", TRITON_INTERPRET=None)
    assert (f"{LAUNCHES[1]} runs on cuda." if DEVICE == "cuda" else "nf4_linear runs on native.") in printed


def test_its_levels_are_the_published_ones_with_the_high_half_first(example):
    codes = torch.tensor([[0x0F, 0x17, 0x8E]], dtype=torch.uint8)
    values = example.nf4.ops["unpack"](codes, torch.ones(1, 1), group_size=64, dtype=torch.float32)
    assert values[0].tolist() == pytest.approx([-1, 1, -0.6961928, 0, 0.0795803, 0.7229568], abs=1e-6)


def test_a_converted_block_is_two_launches(example, cuda_or_stand_in):
    model = example.Block(128).to(DEVICE, torch.bfloat16)
    opir.quantize(model, example.nf4)
    with torch.no_grad():
        report = opir.explain(model, randn(1, 128))
    assert [selection.provider for selection in report.selections] == ["cuda"] * 2
    assert all(selection.op.startswith(name) for selection, name in zip(report.selections, LAUNCHES, strict=True))
    assert report.coverage == 1


def test_its_kernel_builds(example):
    plan = plan_of(*packed_call("down", NF4, 1, 128, 16, torch.bfloat16, "cpu"))
    assert "LEVELS" in compiler.compile_source(skeleton_source(plan, 90, aligned=True), 90, ptx=True).decode()


@pytest.mark.gpu
@pytest.mark.parametrize("form", FORMS)
def test_its_kernels_are_right(example, form):
    op, args = packed_call(form, NF4, 2, 1088, 200, torch.bfloat16, "cuda")
    assert_as_exact_as_eager(op, args, on_cuda(op, args))


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["bias", "down"])
@pytest.mark.parametrize("rows", [100, 3000])
def test_it_serves_many_rows(example, form, rows):
    op, args = packed_call(form, NF4, rows, 1088, 200, torch.bfloat16, "cuda")
    assert op.signature.call(op.dispatch, args).provider == "cuda"
    assert_as_exact_as_eager(op, args, op.signature.call(op, args))
