import json
import os
import pickle

import attrs
import pytest
import torch

import opir
from opir import CompilationConfig, OpirError, ir
from opir.dispatch.priority_file import PriorityFile
from opir.ir import ops, registry
from opir.runtime.config import priorities_of
from opir.tools.explain import explain_under
from tests.helpers import randn, scale_op

VERSION_1 = """{
  "format_version": 1,
  "device": "cpu",
  "priority": {
    "rms_norm": ["triton", "native"],
    "silu_and_mul": ["native"]
  }
}
"""
"""Users keep such files. This text must go on loading as it is."""
CONTENTS = PriorityFile("cpu", {"rms_norm": ("triton", "native"), "silu_and_mul": ("native",)})


@pytest.fixture
def path(tmp_path):
    (tmp_path / "tuned.json").write_text(VERSION_1)
    return tmp_path / "tuned.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_loads_as_editors_save_it(path, encoding, newline):
    path.write_text(VERSION_1.replace("  ", "\t").replace("{", '{"note": "é",', 1), encoding, newline=newline)
    assert CompilationConfig(priority=path).priority == CONTENTS


def test_a_config_holds_what_it_read(path):
    config = CompilationConfig(priority=str(path))
    path.unlink()
    copied = pickle.loads(pickle.dumps(attrs.evolve(config, check_guards=False)))
    assert ops.rms_norm.listing(priorities_of(copied)).providers == ("triton", "native")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (VERSION_1, "", r"it is empty"),
        (VERSION_1, "[]", 'needs a number as "format_version"'),
        ("  }\n}\n", "", r"damaged.*line 7, column 1.*opir tune"),
        ('"cpu"', '"\udcff"', "not text in UTF-8"),
        (": 1", ": 2", "format version 2.*Upgrade opir"),
        (": 1", ": true", 'needs a number as "format_version"'),
        ('"device"', '"devise"', 'needs a name or null as "device"'),
        ('"priority"', '"priorities"', 'needs an object as "priority"'),
        ('"cpu"', '"NVIDIA Z1"', "another device, 'NVIDIA Z1'.*Run `opir tune` here"),
        ('"rms_norm"', '"rmsnorm"', "no op 'rmsnorm'.*Did you mean 'rms_norm'"),
        ('"rms_norm"', '"rms_norm__liner"', "no op 'liner'.*Did you mean 'linear'"),
        ('"rms_norm"', '"silu_and_mul"', '"silu_and_mul" is given 2 times'),
        ('"triton"', '"trition"', "rms_norm has no provider 'trition'.*Did you mean 'triton'.*install"),
        ('["native"]', '"native"', '"silu_and_mul" is "native". Give a list'),
    ],
)
def test_a_bad_file_names_the_cause_and_the_fix(path, old, new, message):
    path.write_text(VERSION_1.replace(old, new), errors="surrogateescape")
    with pytest.raises(OpirError, match=f"tuned.json cannot be used.*{message}"):
        CompilationConfig(priority=path)


def test_a_missing_file_may_be_a_mistaken_list():
    with pytest.raises(OpirError, match=r"No such file.*list of provider names"):
        CompilationConfig(priority="triton")


@pytest.mark.parametrize("links", ["", "__chain", "__0a1b2c", "__from0_0_to1_x__from0_0_to2_x"])
def test_a_fused_op_may_be_named_before_it_is_made(path, links):
    op = scale_op()
    name = f"{op.name}__static_quant{links}"
    PriorityFile(None, {name: ("native",)}).save(path)
    priorities = priorities_of(CompilationConfig(priority=path))
    assert registry.get(name) is None
    assert ir.compose(op, ops.static_quant).listing(priorities).own == (not links)


def test_saving_replaces_the_file_whole_or_not_at_all(path, monkeypatch):
    (link := path.with_name("link")).symlink_to(path)
    PriorityFile(None, {}).save(link)
    assert json.loads(path.read_text()) == {"format_version": 1, "device": None, "priority": {}}
    CONTENTS.save(path)
    assert path.read_text() == VERSION_1

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OpirError, match="No space left"):
        PriorityFile(None, {}).save(path)
    assert (path.read_text(), set(path.parent.iterdir())) == (VERSION_1, {path, link})
    with pytest.raises(OpirError, match="it is a folder"):
        CONTENTS.save(path.parent)


def test_the_environment_takes_a_path_and_a_list_wins_over_a_file(path, environment, monkeypatch):
    monkeypatch.chdir(path.parent)
    for name in ("tuned", "native"):
        CONTENTS.save(name)
    for text, expected in ((path, ["triton", "native"]), ("tuned", ["triton", "native"]), ("native", ["native"])):
        environment(text)
        assert ops.rms_norm.get_priority() == expected
    environment("lost.json")
    with pytest.raises(OpirError, match=r"OPIR_PRIORITY.*lost.json.*No such file"):
        ops.rms_norm.get_priority()


def test_a_model_on_another_device_than_the_tuned_one_warns(op):
    config, x = CompilationConfig(priority=opir.Tuning("NVIDIA Z1", {})), randn(2)
    with pytest.warns(UserWarning, match="tuned on NVIDIA Z1"):
        report = explain_under(config, lambda: op(x))
    assert [note.rule for note in report.fallbacks] == ["priority"]
    on_cpu = torch.ones(2)
    assert not explain_under(CompilationConfig(priority=opir.Tuning("cpu", {})), lambda: op(on_cpu)).fallbacks
