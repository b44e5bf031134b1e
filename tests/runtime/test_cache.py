"""Each process checks its own results against eager."""

import json
import shutil

import pytest
import torch

from tests.helpers import ROOT, finish, start_python
from tests.runtime.models import Lambda, make, rows


def start(cache, *variants, root=ROOT, **environment):
    script = ROOT / "tests/runtime/cached_model.py"
    return start_python(
        script, CACHE=cache, VARIANTS=json.dumps(variants or [{}]), **{"PYTHONPATH": root} | environment
    )


def outcome(process):
    out, errors = finish(process)
    return json.loads(out), errors


def test_a_cache_is_shared_never_stale_movable_and_mended(tmp_path):
    cache, edited = tmp_path / "cache", {"priority": "edited"}
    together = [start(cache, {}, edited, PYTHONHASHSEED=1) for _ in range(2)]
    (cold, _), _ = map(outcome, together)

    halved, missing, moved, install = (tmp_path / name for name in ("halved", "missing", "moved", "install"))
    for copy in (halved, missing, moved):
        shutil.copytree(cache, copy)
    shutil.copytree(ROOT / "opir", install / "opir")
    changes = [{"eps": 2.0}, {"factor": 3}, {"dtype": "float16"}, {"lifting": False}, {"other": True}]
    stale = start(cache, *changes, edited | {"body": 5})
    elsewhere = start(moved, {}, edited, root=f"{install}:{ROOT}", cwd=tmp_path, PYTHONHASHSEED=2, TORCH_LOGS="dynamo")
    assert [result["hit"] for result in outcome(stale)[0]] == [False] * len(changes) + [True]
    assert outcome(elsewhere)[0] == [result | {"hit": True} for result in cold]

    shutil.rmtree(cache)
    for path in halved.glob("*/**/*"):
        if path.is_file():
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    for path in [*missing.rglob("*.so"), *missing.rglob("*.cubin")]:
        path.unlink()
    for process in [start(halved), start(missing)]:
        assert "is damaged" in outcome(process)[1]
    (mended,), errors = outcome(start(halved))
    assert mended["hit"]
    assert "damaged" not in errors


@torch.no_grad()
def test_a_folder_that_cannot_be_written_costs_a_warning(tmp_path):
    (tmp_path / "file").touch()
    model, x = make(Lambda, torch.neg, cache_dir=tmp_path / "file" / "cache"), rows(2)
    with pytest.warns(UserWarning, match="cannot be written.*choose a writable one"):
        torch.testing.assert_close(model(x), -x)


@torch.no_grad()
def test_a_full_disk_costs_a_warning(tmp_path, monkeypatch):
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
