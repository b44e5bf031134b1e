import json

import pytest

from opir.tools.cli import main
from tests.test_models import counts, tiny_model

pytestmark = pytest.mark.usefixtures("native")


def test_explain_reads_a_folder(tmp_path, capsys):
    tiny_model("llama").save_pretrained(tmp_path)
    assert main(["explain", str(tmp_path)]) == 0
    assert "modeling_llama.py:" in capsys.readouterr().out
    assert main(["explain", str(tmp_path), "--json", "--dtype", "float32"]) == 0
    assert counts(json.loads(capsys.readouterr().out)["selected_impls"]) == (5, 2)


def test_explain_says_what_is_wrong_with_a_model(tmp_path, capsys):
    assert main(["explain", str(tmp_path)]) == 1
    assert "a folder with its config.json" in capsys.readouterr().err


def test_the_demo(capsys):
    assert main(["demo"]) == 0
    assert "Logit error against fp32" in capsys.readouterr().out
