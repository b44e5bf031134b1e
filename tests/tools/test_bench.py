import copy
import json
import types

import pytest
import torch
import transformers

import opir
from opir.tools import bench, reply_speed
from opir.tools.cli import main
from tests.helpers import DEVICE
from tests.hf.models import EAGER, tiny, usual_providers


@usual_providers
@pytest.mark.slow
def test_the_three_contenders_on_a_built_in_shape(capsys):
    assert main(["bench", "tiny", "--context", "16", "--steps", "2", "--json"]) == 0
    eager, *compiled = json.loads(capsys.readouterr().out)["results"]
    assert [result["name"] for result in (eager, *compiled)] == ["eager", "compile", "opir"]
    for result in compiled:
        assert 0 < result["logit_error"] < 1.5 * eager["logit_error"] < 0.05
        assert result["step_ms"] > 0
        assert (result["peak_mib"] is None) == (DEVICE == "cpu")
    assert [result["first_token_ms"] is None for result in (eager, *compiled)] == [False, True, False]


@usual_providers
def test_a_reply_is_timed_to_its_first_token_and_from_there_on(monkeypatch):
    model, clock = tiny(), [0.0]
    forward = model.model.forward

    def slow_forward(input_ids, **inputs):
        clock[0] += 0.01 * input_ids.shape[1]
        return forward(input_ids, **inputs)

    monkeypatch.setattr(model.model, "forward", slow_forward)
    monkeypatch.setattr(reply_speed, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    monkeypatch.setattr(reply_speed, "accelerate", lambda model: opir.hf.accelerate(model, EAGER))
    prompt = bench.random_tokens(model, 2, 4)
    assert reply_speed.reply_speed(model, prompt, 3, accelerated=False) == pytest.approx((50, 200))
    assert reply_speed.reply_speed(model, prompt, 3, accelerated=True)[1] == pytest.approx(200)
    assert "generate" not in vars(model)


def test_the_table_for_a_folder_with_a_sliding_window(tmp_path, capsys):
    tiny("mistral", sliding_window=4).save_pretrained(tmp_path)
    options = ["--context", "9", "--batch", "3", "--steps", "2", "--dtype", "float32", "--only", "eager"]
    assert main(["bench", str(tmp_path), *options]) == 0
    name, _, speed, *_, error = capsys.readouterr().out.splitlines()[-1].split()
    assert (name, speed) == ("eager", "1.00x")
    assert float(error) < 1e-4


@torch.no_grad()
def test_a_step_never_overruns_its_cache_and_repeats_after_a_rewind():
    model = tiny()
    step = opir.hf.DecodeStep(model, bench.random_tokens(model, 2, 5), room=2)
    first, _ = step(model.forward), step(model.forward)
    with pytest.raises(opir.OpirError, match="rewind"):
        step(model.forward)
    step.rewind()
    assert torch.equal(step(model.forward), first)


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@torch.no_grad()
def test_the_reference_is_that_of_an_fp32_copy(family):
    model = tiny(family, initializer_range=0.05).bfloat16()
    tokens = bench.random_tokens(model, 1, 520)
    expected = copy.deepcopy(model).float()(tokens).logits[:, -1:]
    torch.testing.assert_close(opir.hf.fp32_logits(model, tokens), expected, atol=1e-4, rtol=1e-4)
    assert model.dtype == torch.bfloat16


@pytest.mark.parametrize(("name", "millions"), [("llama-1b", 1236), ("llama-8b", 8030), ("qwen3-0.6b", 596)])
def test_built_in_shapes_have_the_size_of_their_models(name, millions):
    assert round(opir.hf.load_decoder(name, torch.bfloat16, "meta").num_parameters() / 1e6) == millions


def test_errors_name_the_fix(tmp_path, capsys):
    assert main(["bench", "tiny", "--context", "99999"]) == 1
    assert "Give a smaller one" in capsys.readouterr().err
    config = transformers.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, vocab_size=10)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    assert main(["bench", str(tmp_path)]) == 1
    assert "decoder-only" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        main(["bench", "tiny", "--batch", "0"])
    assert "not a positive" in capsys.readouterr().err


def test_a_model_with_no_fixed_step_is_refused():
    with pytest.raises(opir.OpirError, match="no fixed decode step"):
        bench.bench(tiny("mamba"), context=4)
    model = tiny()
    model.forward = lambda input_ids, **_: 1 if input_ids.any() else 0
    step = opir.hf.DecodeStep(tiny(), bench.random_tokens(model, 1, 4))
    with pytest.raises(opir.OpirError, match=r"'opir' cannot compile .* --only"):
        bench.measure("opir", bench.contender(model, "opir"), step, torch.ones(1))
