"""The fast loop against transformers' own, token for token."""

import concurrent.futures

import pytest
import torch
import transformers

import opir
from opir.hf import decoder, loop, reply
from opir.hf.library import cache_keyword
from tests.helpers import DEVICE
from tests.hf.models import EAGER, Recorder, assert_same_tokens, fast, prompts, stock, tiny


@pytest.fixture(params=["ahead", "in turn"])
def model(request, monkeypatch):
    """With the order of work that a GPU gets, and with the CPU's."""
    monkeypatch.setattr(loop, "_runs_ahead", lambda _: request.param == "ahead")
    return opir.hf.accelerate(tiny(), EAGER)


def stops(model, inputs, *steps):
    """EOS tokens that end each row by its step."""
    new = stock(model, **inputs, max_new_tokens=max(steps) + 1)[:, inputs["input_ids"].shape[1] :]
    return [row[step] for row, step in zip(new.tolist(), steps, strict=True)]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"cache_implementation": "static"},
        {"max_new_tokens": 1},
        {"max_new_tokens": 2},
        {"max_new_tokens": None, "max_length": 14},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "suppress_tokens": [5, 6]},
        {"do_sample": True},
        {"do_sample": True, "temperature": 1.7, "top_k": 20, "top_p": 0.9, "num_return_sequences": 2},
        {"prefix_allowed_tokens_fn": lambda row, ids: [row + 2, len(ids)]},
    ],
    ids=lambda settings: "-".join(settings) or "greedy",
)
def test_a_padded_batch(model, settings):
    assert_same_tokens(model, **prompts(7, 3, 5), **{"max_new_tokens": 10} | settings)


def test_arguments_by_position_and_no_prompt_at_all(model):
    assert_same_tokens(model, prompts(5)["input_ids"].int(), transformers.GenerationConfig(max_new_tokens=4))
    assert_same_tokens(model, max_new_tokens=4)


def test_given_positions(model):
    assert_same_tokens(model, **prompts(4), position_ids=torch.tensor([[0, 3, 9, 20]], device=DEVICE), max_new_tokens=6)


@pytest.mark.parametrize("steps", [(0,), (4,), (2, 6, 4)])
def test_eos_ends_rows_and_the_streamer_sees_nothing_past_it(model, steps):
    inputs, ours, theirs = prompts(*(7, 3, 5)[: len(steps)]), Recorder(), Recorder()
    settings = inputs | {"eos_token_id": stops(model, inputs, *steps), "pad_token_id": 1, "max_new_tokens": 20}
    actual = fast(model, **settings, streamer=ours)
    assert actual.tolist() == stock(model, **settings, streamer=theirs).tolist()
    assert ours.seen == theirs.seen
    assert actual.shape[1] <= 8 + max(steps)
    assert len(steps) == 1 or actual[0, -1] == 1


@pytest.mark.parametrize("least", [{"min_new_tokens": 3}, {"min_length": 10}])
def test_a_least_length_holds_eos_back(model, least):
    def prefer_eos(ids, scores):
        return scores + 1000 * (torch.arange(100, device=DEVICE) == 9)

    settings = {"eos_token_id": [8, 9], "logits_processor": [prefer_eos], "max_new_tokens": 8}
    assert assert_same_tokens(model, **prompts(7), **settings, **least)[0, 10:].tolist() == [9]


def test_processors_criteria_and_the_generator_see_no_step_past_the_stop(model):
    def run(generate):
        calls = []

        def processor(ids, scores):
            calls.append(ids.view(-1).tolist())
            return scores.mul_(-1)

        def criterion(ids, scores):
            calls.append(scores)
            return ids.shape[1] >= 11

        hooks = {"logits_processor": [processor], "stopping_criteria": [criterion]}
        ids = generate(model, **prompts(7, 3), do_sample=True, max_new_tokens=20, **hooks)
        return ids.tolist(), calls, torch.rand(1, device=DEVICE).item()

    assert run(fast) == run(stock)


@pytest.mark.parametrize("kind", [None, "static"])
def test_the_returned_dictionary_has_scores_logits_and_a_cache_of_its_own(model, kind):
    inputs = prompts(7, 7, 7)
    settings = inputs | {"eos_token_id": stops(model, inputs, 2, 4, 3), "max_new_tokens": 9, "min_new_tokens": 1}
    settings |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    actual, expected = (generate(model, **settings, cache_implementation=kind) for generate in (fast, stock))
    fast(model, **prompts(4, 4, 4), max_new_tokens=3)

    def contents(output):
        cache = output[cache_keyword(model)]
        length = int(cache.get_seq_length())
        held = [(layer.keys[:, :, :length], layer.values[:, :, :length]) for layer in cache.layers]
        return output.sequences, output.scores, output.logits, held

    assert (type(actual), list(actual)) == (type(expected), list(expected))
    assert type(actual[cache_keyword(model)]) is type(expected[cache_keyword(model)])
    torch.testing.assert_close(contents(actual), contents(expected), atol=1e-3, rtol=1e-3)


def test_the_cache_grows_under_a_long_reply(model, monkeypatch):
    monkeypatch.setattr(decoder, "_SHORTEST_CACHE", 8)
    monkeypatch.setattr(reply, "_FORESEEN_TOKENS", 1)
    assert_same_tokens(model, **prompts(7, 3, 5), max_new_tokens=30)
    assert model.generate.decoders._by_rows[4].capacity == 64


def test_nans_from_one_call_do_not_reach_the_next(model):
    model.get_input_embeddings().weight.data[1] = torch.nan
    fast(model, torch.ones(1, 30, dtype=torch.long, device=DEVICE), max_new_tokens=2)
    assert_same_tokens(model, **prompts(4), max_new_tokens=5, suppress_tokens=[1])


def test_calls_in_and_out_of_inference_mode(model):
    with torch.inference_mode():
        assert_same_tokens(model, **prompts(4), max_new_tokens=4)
    assert_same_tokens(model, **prompts(5), max_new_tokens=4)


def test_threads_take_turns(model):
    def run(length):
        return model.generate(**prompts(length), max_new_tokens=12).tolist()

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        actual = list(pool.map(run, (3, 4, 5)))
    assert actual == [stock(model, **prompts(length), max_new_tokens=12).tolist() for length in (3, 4, 5)]


def test_a_call_that_raises_leaves_the_model_usable(model):
    with pytest.raises(ZeroDivisionError):
        model.generate(**prompts(4), max_new_tokens=5, stopping_criteria=[lambda ids, _: 1 / (ids.shape[1] - 7) > 0])
    assert_same_tokens(model, **prompts(4), max_new_tokens=5)


def test_a_window_shorter_than_the_trials_prompt():
    assert_same_tokens(opir.hf.accelerate(tiny("mistral", sliding_window=2), EAGER), **prompts(7, 3), max_new_tokens=20)
