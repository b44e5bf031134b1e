"""Caches that are stale, shared, moved, damaged, or left by a process that was killed."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys

import pytest
import torch
from filelock import FileLock

from opir.runtime.cache import compile_in
from tests.helpers import DEVICE, ROOT
from tests.runtime.models import Lambda, make, rows

EDITED = {"priority": "edited"}
both_folders = pytest.mark.parametrize("kind", ["cache_dir", "default"])


class Jobs:
    """Each job is a new process, forked from one that has only imported PyTorch."""

    def __init__(self, cwd=ROOT, **environment):
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | environment
        command, pipe = [sys.executable, "-m", "tests.faults.jobs"], subprocess.PIPE
        self.process = subprocess.Popen(command, cwd=cwd, env=environment, text=True, stdin=pipe, stdout=pipe)

    def close(self):
        self.process.communicate()

    def start(self, function, environment, **arguments):
        job = {"function": function, "environment": environment, "arguments": arguments}
        print(json.dumps(job, default=str), file=self.process.stdin, flush=True)

    def finish(self, status=0):
        found, result, log = json.loads(self.process.stdout.readline())
        assert found == status, log[-4000:]
        return result, log

    def start_compile(self, folder, *variants, kind="cache_dir", dies_at=None):
        """Either kind of folder has its files in the same places."""
        usual = {"TORCHINDUCTOR_CACHE_DIR": folder / "inductor", "TRITON_CACHE_DIR": folder / "triton"}
        environment, cache = (usual, None) if kind == "default" else ({}, folder)
        self.start("compile_variants", environment, variants=variants or [{}], cache=cache, dies_at=dies_at)

    def compile(self, *args, **options):
        self.start_compile(*args, **options)
        return self.finish(-signal.SIGKILL if options.get("dies_at") else 0)


@pytest.fixture(scope="module")
def jobs():
    with contextlib.closing(Jobs(PYTHONHASHSEED="1")) as started:
        yield started


@pytest.fixture(scope="module")
def filled(jobs, tmp_path_factory):
    """A cache that two processes filled at once, with what each saw. Test workers share it."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "filled"
    seen = folder.with_suffix(".json")
    with FileLock(folder.with_suffix(".lock")):
        if not seen.exists():
            with contextlib.closing(Jobs(PYTHONHASHSEED="1")) as second:
                for process in (second, jobs):
                    process.start("compile_variants", {}, variants=[])
                    process.finish()  # so that neither is still importing
                for process in (second, jobs):
                    process.start_compile(folder, {}, EDITED)
                seen.write_text(json.dumps([process.finish() for process in (second, jobs)]))
    return folder, json.loads(seen.read_text())


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copytree(filled[0], tmp_path / "cache")


def hits(results):
    return [result["hit"] for result in results]


@pytest.mark.slow
def test_stale_cache(jobs, cache):
    changes = [{"eps": 2.0}, {"factor": 3}, {"dtype": "float16"}, {"model": "Other"}, {"helper_adds": 4}]
    changes += [{"passes": {"enable_lifting": False}}, {"passes": {"enable_noop": False}}]
    results, _ = jobs.compile(cache, *changes, EDITED | {"provider_adds": 5})
    # A provider's body is never compiled in.
    assert hits(results) == [False] * len(changes) + [True]


@pytest.mark.slow
def test_stale_cache_of_a_backward(jobs, tmp_path):
    trained = {"model": "Trained"}
    jobs.compile(tmp_path, trained, kind="default")
    assert hits(jobs.compile(tmp_path, trained, trained | {"inner_factor": 3}, kind="default")[0]) == [True, False]


@pytest.mark.slow
def test_stale_cache_of_a_pattern_or_a_pass(jobs, tmp_path):
    def outcome(**change):
        jobs.start("extend_and_compile", {}, cache=tmp_path, **change)
        return jobs.finish()[0]

    changes = [{}, {"pattern": "sin"}, {"pattern": "tan"}, {"pattern": "tan", "body": 2}]
    changes += [{"edit": "tanh"}, {"edit": "sigmoid"}]
    assert [outcome(**change) for change in changes] == [[n, False] for n in (100, 101, 110, 120, 0, 50)]
    assert outcome(pattern="tan") == [110, True]


@pytest.mark.slow
def test_shared_cache(filled):
    (first, first_log), (second, second_log) = filled[1]
    assert [result["records"] for result in first] == [result["records"] for result in second]
    assert "'rms_norm'" in first[0]["records"]
    assert "damaged" not in first_log + second_log


@pytest.mark.slow
def test_cache_never_hits(filled, cache, tmp_path):
    shutil.copytree(ROOT / "opir", tmp_path / "install/opir")
    moved = cache.rename(tmp_path / 'a "moved" cache\'s\npath')
    changed = {"PYTHONPATH": f"{tmp_path / 'install'}{os.pathsep}{ROOT}", "PYTHONHASHSEED": "2", "TORCH_LOGS": "dynamo"}
    with contextlib.closing(Jobs(tmp_path, **changed)) as elsewhere:
        results, _ = elsewhere.compile(moved, {}, EDITED)
    assert results == [result | {"hit": True} for result in filled[1][0][0]]


@pytest.mark.parametrize(
    ("kind", "pattern", "share", "mended"),
    [
        ("cache_dir", "*/**/*", 0.5, True),
        ("cache_dir", "*/**/*.so" if DEVICE == "cpu" else "*/**/*.cubin", None, True),
        ("default", "*/**/*", 0.5, False),
        ("default", "*/**/*.so", 0.5, True),
    ],
    ids=lambda value: str(value).rpartition("/")[2],
)
@pytest.mark.slow
def test_damaged_cache(jobs, cache, kind, pattern, share, mended):
    """Each file that matches keeps a share of its bytes, or goes."""
    for path in filter(os.path.isfile, list(cache.glob(pattern))):
        path.unlink() if share is None else os.truncate(path, int(path.stat().st_size * share))
    assert "is damaged" in jobs.compile(cache, kind=kind)[1]
    if mended:
        results, log = jobs.compile(cache, kind=kind)
        assert hits(results) == [True]
        assert "is damaged" not in log


def test_damaged_probe_of_the_cpus_instructions(tmp_path, monkeypatch):
    """Inductor would take it to mean that the CPU lacks them, and compile slower code from then on."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    def probe():
        return compile_in(None, lambda: instructions.check_build('extern "C" void probe() {}'))

    instructions = pick_vec_isa()
    flags = f"{instructions.build_arch_flags()} -DEXTRA"  # some CPUs add to their base flags
    monkeypatch.setattr(instructions, "build_arch_flags", lambda: flags)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    assert probe()
    (library,) = tmp_path.glob("*/*.so")
    os.truncate(library, 100)
    with pytest.warns(UserWarning, match="is truncated"):
        assert probe()


@torch.no_grad()
def test_damaged_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    model, x = make(Lambda, torch.neg, cache_dir=tmp_path / "file" / "cache"), rows(2)
    with pytest.warns(UserWarning, match="cannot be written.*choose a writable one"):
        torch.testing.assert_close(model(x), -x)


@torch.no_grad()
def test_damaged_cache_on_a_full_disk(tmp_path, monkeypatch):
    def write(path, *args, **kwargs):
        if str(path).startswith(str(tmp_path)):
            raise OSError(28, "No space left on device")
        return real(path, *args, **kwargs)

    from torch._inductor import codecache

    real = codecache.write_atomic
    monkeypatch.setattr(codecache, "write_atomic", write)
    model, x = make(Lambda, lambda x: x * 17, cache_dir=tmp_path), rows(2)
    with pytest.warns(UserWarning, match="No space left"):
        torch.testing.assert_close(model(x), x * 17)


@torch.no_grad()
def test_a_cache_folder_may_have_any_name(tmp_path):
    folder = tmp_path / "a b'c\"d\\\né"
    model, x = make(Lambda, lambda x: x * 19, cache_dir=folder), rows(2)
    torch.testing.assert_close(model(x), x * 19)
    assert list(folder.glob("inductor/*/*.py"))


@both_folders
@pytest.mark.slow
def test_killed_while_writing_a_compile_cache(jobs, tmp_path, kind):
    """Each process gets past what the one before left, and dies in a later write."""
    points = [r"\.py$", r"\.so" if DEVICE == "cpu" else r"\.cubin$", "/aotautograd/"]
    for point in points + [r"sizes\.json$"] * (kind == "cache_dir"):
        assert "damaged" not in jobs.compile(tmp_path, kind=kind, dies_at=point)[1]
    assert "damaged" not in jobs.compile(tmp_path, kind=kind)[1]


@pytest.mark.slow
def test_killed_while_writing_a_cubin(jobs, tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")
    for point, status, right in ((".", -signal.SIGKILL, None), (r"\.cubin$", -signal.SIGKILL, None), (None, 0, True)):
        jobs.start("build_cubin", {"OPIR_CACHE_DIR": tmp_path}, dies_at=point)
        result, log = jobs.finish(status)
        assert (result, "damaged" in log) == (right, False)
    assert len(list(tmp_path.glob("cuda/*.cubin"))) == 1
