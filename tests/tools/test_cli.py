import json

import pytest
import torch

import opir
from opir.tools.cli import main
from tests.test_models import counts, tiny_model

pytestmark = pytest.mark.usefixtures("native")


def test_explain_reads_a_folder(tmp_path, capsys):
    tiny_model("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path), "--json", "--dtype", "float32", "--batch", "4"]) == 0
    printed = capsys.readouterr()
    assert counts(json.loads(printed.out)["selected_impls"]) == (3, 1)
    assert "Pass --decode" in printed.err


def test_explain_says_what_is_wrong_with_a_model(tmp_path, capsys):
    def complaint():
        assert main(["explain", str(tmp_path)]) == 1
        return capsys.readouterr().err

    assert "a folder with its config.json" in complaint()
    tiny_model("llama").save_pretrained(tmp_path)
    (tmp_path / "model.safetensors").write_text("cut")
    assert "Cannot load" in complaint()


def explained(capsys, *arguments):
    """The ops of the report, which must leave nothing in plain PyTorch."""
    assert main(["explain", *arguments, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["plain"], report["coverage"]) == ([], 1)
    return {member for name in report["selected_impls"] for member in name.split("__")}


@pytest.mark.parametrize(
    ("format", "op"), [("int4", "int4_linear"), pytest.param("fp8", "scaled_linear", marks=pytest.mark.slow)]
)
def test_explain_reads_a_quantised_checkpoint(tmp_path, capsys, format, op):
    opir.hf.load_decoder(f"tiny:{format}", torch.bfloat16, "cpu").save_pretrained(folder := tmp_path / "a:b")
    assert op in explained(capsys, str(folder))


@pytest.mark.slow
def test_explain_converts_to_a_format(capsys):
    assert "mxfp4_linear" in explained(capsys, "tiny:mxfp4")
    assert "int4_linear" in explained(capsys, "tiny", "--quantize", "int4", "--decode", "--context", "4")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("llama-8b:int3", "Did you mean 'int4'"),
        ("llama-8b --quantize int4 --group-size 7", "multiple of 32"),
        ("llama-8b --group-size 64", "Pass --quantize"),
        ("llama-8b:int4 --fp8", "only one of the two"),
        ("tiny:int4 --group-size 96", "No layer of the model can be converted to int4 in groups of 96"),
    ],
)
def test_a_conversion_that_cannot_be_is_a_message(capsys, arguments, message):
    assert main(["explain", *arguments.split()]) == 1
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_bench_times_a_format_against_the_fp32_run_of_the_model_that_it_was_given(capsys):
    def errors(*arguments):
        assert main(["bench", *arguments, "--only", "eager", "--context", "4", "--steps", "1", "--json"]) == 0
        return {row["name"]: row["logit_error"] for row in json.loads(capsys.readouterr().out)["results"]}

    both, packed = errors("tiny", "--quantize", "int4", "--group-size", "32"), errors("tiny:int4")
    assert list(both) == ["eager", "eager int4"]
    assert 0 < packed["eager"] < 2 * both["eager"] < 4 * both["eager"] < both["eager int4"]


def test_a_bad_priority_is_a_message_though_the_compiler_meets_it(environment, capsys):
    environment("trition")
    assert main(["demo"]) == 1
    assert "Did you mean 'triton'" in capsys.readouterr().err


@pytest.mark.slow
def test_the_demo(capsys):
    assert main(["demo"]) == 0
    assert "Logit error against fp32" in capsys.readouterr().out
