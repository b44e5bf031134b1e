# ruff: noqa: F811
import logging
import os
import shutil
import subprocess
import sys

import pytest
import torch
from torch import Tensor

import opir
from opir import OpirError, ir
from opir.ir import ops, registry
from opir.lowering.extra import registered_passes
from opir.providers import cuda
from opir.tools.explain import explain_under
from tests.helpers import ROOT, run_python, scale_op, unique
from tests.ir.fixtures import forget_new_ops, forget_new_passes, install  # noqa: F401

X = torch.ones(2)


@pytest.mark.slow
def test_the_example_installs_and_serves_with_no_import(tmp_path):
    source = shutil.copytree(ROOT / "examples/plugin", tmp_path / "source")
    pip = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-index", "--no-build-isolation"]
    done = subprocess.run([*pip, "--target", tmp_path / "site", source], capture_output=True, text=True)
    if "bdist_wheel" in done.stderr or "No module named pip" in done.stderr:
        pytest.skip("building offline needs pip, and setuptools 70.1 or wheel")
    assert done.returncode == 0, done.stderr
    code = """
        import importlib.metadata as metadata, sys, torch
        scanned, real = [], metadata.entry_points
        metadata.entry_points = lambda **query: scanned.append(query.get("group")) or real(**query)
        import opir, runpy
        from opir.ir import ops

        libraries = ("opir_example_plugin", "liger_kernel", "flashinfer", "vllm", "opir.providers.adapters.")
        assert "opir.providers" not in scanned and not [name for name in sys.modules if name.startswith(libraries)]
        assert list(ops.silu_and_mul.impls) == ["native", "cuda", "triton"]
        print(ops.silu_and_mul.dispatch(torch.ones(2, 8), torch.ones(2, 8)).provider)
        assert list(ops.rms_norm.impls) == ["native", "cuda", "triton", "vllm"]
        tests = runpy.run_path("examples/plugin/test_plugin.py")
        tests["test_the_provider_and_the_pattern_are_right"]()
        tests["test_the_pattern_is_found_in_a_model"]()
    """
    path = os.pathsep.join([str(ROOT), str(tmp_path / "site")])
    assert run_python(code, PYTHONPATH=path, OPIR_PRIORITY="vllm,example") == "example\n"


@pytest.mark.parametrize(
    "ask",
    [
        lambda op, name: ir.set_priority([name]),
        lambda op, name: op.set_priority([name]),
        lambda op, name: op.set_default([name]),
        lambda op, name: opir.CompilationConfig(priority={op.name: [name]}),
        lambda op, name: opir.check(op, name),
    ],
)
def test_only_the_named_plugin_loads(install, ask):
    op = scale_op()
    wanted, other = install(op, "add()"), install(op, "add()")
    op(X)
    assert list(op.impls) == ["native"]
    ask(op, wanted)
    assert list(op.impls) == ["native", wanted] and other not in sys.modules


def test_a_function_is_called_once_and_its_provider_may_have_another_name(install):
    op, name = scale_op(), unique("other")
    install(op, f"def register(): add({name!r})", ":register")
    with ir.set_priority([name]):
        registry.load_plugins()
        assert op(X).tolist() == [8, 8]


def test_a_plugins_op_is_found_by_name(install):
    name = unique("their_op")
    install(scale_op(), f"from opir import ir\nir.register_op(name={name!r})(op.native)")
    assert registry.find(name)(X).tolist() == [2, 2]


@pytest.mark.parametrize("fault", ["import no_such_library", "raise SystemExit('no_such_library')"])
def test_a_broken_plugin_warns_once_and_leaves_the_rest_working(install, caplog, fault):
    op = scale_op()
    broken, good = install(op, f"add()\n{fault}"), install(op, "add()")
    for _ in range(2):
        with ir.set_priority([broken, good]):
            assert op.dispatch(X).provider == good
        registry.load_plugins()
    (record,) = [record for record in caplog.records if record.levelno >= logging.WARNING]
    assert broken in record.getMessage() and "no_such_library" in record.getMessage()
    assert broken not in op.impls
    with pytest.raises(OpirError, match="no_such_library"), ir.set_priority([broken], strict=True):
        op(X)
    with pytest.raises(OpirError, match="no_such_library"):
        opir.check(provider=broken)


EXTENDS = """
import torch
from opir import ir, lowering, providers

@ir.register_op(name=__name__ + "_op", lift=True)
def own(x: torch.Tensor) -> torch.Tensor:
    return x.sinh().asinh()

class Counts(lowering.Pass):
    def run(self, graphs, report):
        pass

def register():
    ir.ops.silu.register_pattern(lambda x: x / (1 + (-x).exp()))
    providers.cuda.register_stage(op, f"auto {op.name}(auto x) {{ return x; }}")
    lowering.register_pass(Counts())
"""


@pytest.fixture
def rowwise(monkeypatch):
    """A new op that can have a stage. The patterns that a test gives `silu` go with the test."""
    monkeypatch.setattr(ops.silu, "patterns", list(ops.silu.patterns))

    @ir.register_op(name=unique("same"), role=ir.Rowwise("x", span=1))
    def same(x: Tensor) -> Tensor:
        return x.clone()

    return same


def spelled_out():
    return X.sinh().asinh(), X / (1 + (-X).exp())


@pytest.mark.parametrize("lifting", [True, False])
def test_the_first_compile_gets_all_that_a_plugin_brings(install, rowwise, lifting):
    name = install(rowwise, EXTENDS, ":register")
    report = explain_under(opir.CompilationConfig(pass_config=opir.PassConfig(enable_lifting=lifting)), spelled_out)
    assert set(report.selected_impls) == ({f"{name}_op", "silu"} if lifting else set())
    assert "Counts" in report.seconds and "cuda" in rowwise.impls
    registry.remove(registry.find(f"{name}_op"))


@pytest.mark.parametrize("target", ["", ":fail"])
def test_a_plugin_that_raises_leaves_no_pattern_stage_or_pass(install, rowwise, caplog, target):
    fused = ir.compose(rowwise, ops.dynamic_quant)
    fail = "def fail():\n    register()\n    assert 'cuda' in op.impls\n    raise OSError('part-way')\n"
    install(rowwise, EXTENDS + fail + ("" if target else "fail()"), target)
    report = opir.explain(spelled_out)
    assert "part-way" in caplog.text
    assert not report.selections and not registered_passes()
    assert list(rowwise.impls) == list(fused.impls) == ["native"] and rowwise not in cuda.PROVIDER.stages


def test_a_package_that_a_broken_plugin_imported_keeps_its_own(install, rowwise, tmp_path, caplog):
    (tmp_path / f"{(library := unique('library'))}.py").write_text(
        "from opir import lowering\nlowering.register_pass(lowering.NoOpEliminationPass())\n"
    )
    install(rowwise, f"{EXTENDS}\nregister()\nimport {library}\nraise OSError('part-way')")
    assert [type(found).__name__ for found in registered_passes()] == ["NoOpEliminationPass"]
    assert "part-way" in caplog.text
