"""examples/own_norm.py."""

import importlib

import pytest
import torch

import opir
from opir import ir
from opir.ir import ops
from opir.providers.cuda import compiler
from tests.helpers import DEVICE, ROOT, randn, run_python
from tests.ir.fixtures import forget_new_ops  # noqa: F401
from tests.providers.build_kernels import cuda_source, skeleton_source

PATH = ROOT / "examples/own_norm.py"


@pytest.fixture
def example():
    """Imported late, so that its op is forgotten after these tests."""
    return importlib.import_module("examples.own_norm")


@pytest.mark.slow
def test_it_is_short_and_runs():
    assert len(PATH.read_text().splitlines()) < 60
    printed = run_python(PATH, TRITON_INTERPRET=None)
    assert ("l1_norm__linear runs on cuda." if DEVICE == "cuda" else "l1_norm runs on native.") in printed


def test_the_norm_joins_the_launch_of_the_product(example, cuda_or_stand_in):
    with torch.no_grad():
        report = opir.explain(example.Model(64).to(DEVICE, torch.bfloat16), randn(1, 64))
    assert [(s.op, s.provider) for s in report.selections] == [("l1_norm__linear", "cuda")]


def test_its_kernels_build(example):
    x, gain, weight = (torch.ones(shape, dtype=torch.bfloat16) for shape in ((2, 1024), (1024,), (64, 1024)))
    fused = ir.compose(example.l1_norm, ops.linear)
    alone = example.l1_norm.impls["cuda"].kernels.plan((x, gain, 1e-6))
    joined = fused.impls["cuda"].kernels.plan(fused.signature.bind(x, gain, 1e-6, weight))
    for source in (cuda_source(alone), skeleton_source(joined, 90, aligned=True)):
        assert "abs.f" in compiler.compile_source(source, 90, ptx=True).decode()


@pytest.mark.gpu
@pytest.mark.parametrize(("rows", "width"), [(1, 64), (1, 4096), (3, 1000), (4, 2048)])
def test_its_kernels_are_right(example, rows, width):
    model, x = example.Model(width).to("cuda", torch.bfloat16), randn(rows, width) * 3 + 1
    compiled = opir.compile(model)
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), model(x), atol=2**-7, rtol=2**-6)
        with ir.set_priority(["cuda"], strict=True):
            normed = example.l1_norm(x, model.gain, 0.5)
        torch.testing.assert_close(normed, example.l1_norm.native(x, model.gain, 0.5))
    (report,) = opir.reports(compiled)
    assert [(s.op, s.provider) for s in report.selections] == [("l1_norm__linear", "cuda")] and not report.fallbacks
