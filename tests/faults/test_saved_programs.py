"""Programs that hold composed ops, or fp8 layers, load and run in a process that has composed nothing."""

import pytest
import torch
import torch.utils.cpp_extension

import opir
from opir import ir
from opir.ir import ops
from tests.helpers import DEVICE, assert_identical, randn, run_python


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.fused = ir.compose(ops.fused_add_rms_norm, ops.dynamic_quant)
        self.linear = torch.nn.Sequential(torch.nn.Linear(64, 32, device=DEVICE).bfloat16())
        opir.quantize_fp8(self.linear)

    def forward(self, x):
        q, scale, total = self.fused(x, x, None, 1e-6, scale_ub=2.0)
        return q, scale, self.linear(total)


def save_pickle(model, x, path):
    torch.save(model, path)
    return f"torch.load({str(path)!r}, weights_only=False)"


def save_export(model, x, path, strict=False):
    torch.export.save(torch.export.export(model, (x,), strict=strict), path)
    return f"torch.export.load({str(path)!r}).module()"


def save_strict_export(model, x, path):
    return save_export(model, x, path, strict=True)


def save_package(model, x, path):
    torch._inductor.aoti_compile_and_package(torch.export.export(model, (x,)), package_path=str(path))
    return f"torch._inductor.aoti_load_package({str(path)!r})"


@pytest.mark.parametrize("save", [save_pickle, save_export, save_strict_export, save_package])
@torch.no_grad()
@pytest.mark.slow
def test_a_saved_program_runs_in_a_new_process(save, tmp_path):
    if save is save_package and DEVICE == "cuda" and not torch.utils.cpp_extension.CUDA_HOME:
        pytest.skip("AOTInductor needs the CUDA toolkit")
    model, x = Block(), randn(3, 64)
    torch.save(x, tmp_path / "x")
    code = f"""
        import torch, torch._inductor.codecache, opir
        with torch.no_grad():
            torch.save({save(model, x, tmp_path / "program.pt2")}(torch.load("x")), "y")
    """
    run_python(code, cwd=tmp_path)
    assert_identical(tuple(torch.load(tmp_path / "y")), model(x))
