import json

import pytest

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
    model = tiny_model("llama")
    opir.quantize_fp8(model)
    model.save_pretrained(tmp_path)
    assert "drops their scales" in complaint()
    (tmp_path / "model.safetensors").write_text("cut")
    assert "Cannot load" in complaint()


def test_a_bad_priority_is_a_message_though_the_compiler_meets_it(environment, capsys):
    environment("trition")
    assert main(["demo"]) == 1
    assert "Did you mean 'triton'" in capsys.readouterr().err


def test_the_demo(capsys):
    assert main(["demo"]) == 0
    assert "Logit error against fp32" in capsys.readouterr().out
