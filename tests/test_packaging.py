import os
import shutil
import site
import subprocess
import sys
import venv
from importlib.metadata import version

import pytest

import opir
from tests.helpers import DEVICE, ROOT, run_python


def files_in(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if "__pycache__" not in path.parts}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
@pytest.mark.skipif(tuple(map(int, version("setuptools").split(".")[:2])) < (70, 1), reason="needs setuptools 70.1")
def test_installed_from_a_git_url_it_has_every_file_and_runs_the_demo(tmp_path):
    def run(*command, cwd=tmp_path):
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("PYTHONPATH", "GIT_"))}
        done = subprocess.run(command, cwd=cwd, env=variables, text=True, capture_output=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    source, environment = tmp_path / "source", tmp_path / "environment"
    shutil.copytree(ROOT / "opir", source / "opir")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, source)
    author = "-c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false"
    for command in ("init", "add .", f"{author} commit -m release"):
        run("git", *command.split(), cwd=source)
    venv.create(environment, symlinks=True)
    (packages,) = environment.glob("lib/*/site-packages")
    # The dependencies are borrowed. A plain path in a .pth file does not bring an editable opir along.
    borrowed = [path for path in sys.path if path in site.getsitepackages() or path.endswith("-packages")]
    (packages / "borrowed.pth").write_text("\n".join(borrowed))
    python = environment / "bin" / "python"
    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--ignore-installed")

    run(python, "-m", "pip", "install", *offline, f"git+{source.as_uri()}")

    assert files_in(packages / "opir") == files_in(ROOT / "opir")
    assert {"py.typed", "norm.cuh"} <= {path.name for path in files_in(packages / "opir")}
    assert run(python, "-c", "import importlib.util as u; print(u.find_spec('opir').origin)").startswith(str(packages))
    assert "Logit error against fp32" in run(environment / "bin" / "opir", "demo")


def test_every_public_name_loads():
    assert all(hasattr(opir, name) and name in dir(opir) for name in opir.__all__)
    assert not hasattr(opir, "complie")


@pytest.mark.slow
def test_native_serves_where_triton_and_cuda_bindings_are_absent():
    code = f"""
        import sys
        sys.modules.update(triton=None, cuda=None)
        import torch, opir
        from opir.ir import ops

        x, norm = torch.randn(2, 8), torch.nn.RMSNorm(8)
        assert ops.rms_norm.supported_providers() == ["native"]
        torch.testing.assert_close(ops.silu_and_mul(x.to("{DEVICE}")).cpu(), ops.silu_and_mul.native(x))
        backend = opir.Backend()
        with torch.no_grad():
            torch.testing.assert_close(torch.compile(norm, backend=backend)(x), norm(x))
        print(backend.reports[-1].selections[0].passed_over["triton"])
    """
    assert "install triton" in run_python(code, TRITON_INTERPRET=1)
