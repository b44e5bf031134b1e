"""What a call pays when its step fails, and steps that look as if they had to fail."""

import types

import pytest
import torch
import torch.nn.functional as F
import transformers

import opir
from opir.hf import failures
from tests.helpers import DEVICE
from tests.hf.models import EAGER, Recorder, assert_same_tokens, fast, prompts, stock, tiny, usual_providers
from tests.hf.test_states import accelerated, assert_same_reply, state_of

pytestmark = usual_providers


def failing():
    return opir.hf.accelerate(tiny(is_causal=False, num_hidden_layers=1), EAGER)


@pytest.fixture
def clock(monkeypatch):
    """It moves by a second for each look at the model."""
    clock, real = types.SimpleNamespace(now=0, looks=0), failures.fingerprint

    def look(*roots):
        clock.now, clock.looks = clock.now + 1, clock.looks + 1
        return real(*roots)

    monkeypatch.setattr(failures, "fingerprint", look)
    monkeypatch.setattr(failures, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_known_failure_seldom_costs_a_look_at_the_model_and_still_ends_with_its_cause(clock):
    model, call = failing(), prompts(4) | {"max_new_tokens": 2}
    with pytest.warns(UserWarning, match="own loop"):
        for _ in range(3):
            fast(model, **call)
    looks = clock.looks
    for _ in range(3):
        fast(model, **call)
    assert clock.looks == looks
    model.config.is_causal, clock.now = True, clock.now + 1000
    assert_same_tokens(model, **call)
    assert state_of(model)


def untraceable():
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}
    return opir.hf.accelerate(tiny(rope_parameters=rope, num_hidden_layers=1))


@pytest.mark.parametrize("make", [failing, untraceable])
def test_the_call_that_finds_a_failure_runs_its_prompt_once(make, monkeypatch):
    model, streamers = make(), (Recorder(), Recorder())
    lengths, real = [], F.embedding
    monkeypatch.setattr(F, "embedding", lambda ids, *more: lengths.append(ids.shape[1]) or real(ids, *more))
    call = prompts(11, 3, 5) | {"max_new_tokens": 4, "do_sample": True}
    with pytest.warns(UserWarning, match="own loop") as caught:
        actual = fast(model, **call, streamer=streamers[0])
    assert lengths.count(11) == 1
    assert caught[0].filename.endswith("models.py")
    assert torch.equal(actual, stock(model, **call, streamer=streamers[1]))
    assert streamers[0].seen == streamers[1].seen


def test_the_prompt_runs_again_if_the_trials_have_left_a_trace():
    class Remembering(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.memory = {}

        def forward(self, x):
            if x.shape[1] > 1:
                self.memory["prompt"] = x[0, -1]
            return x + 5 * self.memory["prompt"]

    model = failing()
    model.model.norm = Remembering()
    with pytest.warns(UserWarning, match="own loop"):
        assert_same_reply(model, **prompts(11), max_new_tokens=4)


@pytest.mark.parametrize("config", [EAGER, pytest.param(None, marks=pytest.mark.slow)], ids=["eager", "compiled"])
def test_a_ring_is_proven_again_for_a_changed_model(config, no_inductor, monkeypatch):
    module = transformers.models.mistral.modeling_mistral
    attend, call = module.eager_attention_forward, prompts(7, 4) | {"max_new_tokens": 12}

    def prefer_late_keys(layer, query, keys, values, mask, **more):
        bias = torch.arange(keys.shape[2], device=DEVICE)
        return attend(layer, query, keys, values, bias if mask is None else mask + bias, **more)

    model = accelerated("mistral", config, attn_implementation="eager", num_hidden_layers=1)
    fast(model, **call)
    assert state_of(model).ring
    monkeypatch.setattr(module, "eager_attention_forward", prefer_late_keys)
    assert_same_reply(model, **call)
    assert state_of(model).ring is None


def test_longrope_takes_one_step_for_short_and_long_prompts(no_inductor):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [3.0] * 8}
    settings = {"original_max_position_embeddings": 16, "num_hidden_layers": 1, "head_dim": 16}
    model = opir.hf.accelerate(tiny("phi3", rope_parameters=rope, **settings))
    for length in (5, 20, 6):
        assert_same_reply(model, **prompts(length, 3), max_new_tokens=4)
    assert len(opir.hf.reports(model)) == 1
    assert "forward" not in vars(model.model.rotary_emb)
