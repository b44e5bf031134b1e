"""A cache that is passed to `generate` takes the fast loop, and ends as the stock loop would leave it."""

import copy
import itertools
import warnings

import pytest
import torch
import transformers

import opir
from opir.hf import caches, decoder, loop, reply, state
from opir.hf.library import cache_keyword
from opir.hf.refusal import Unsupported
from tests.helpers import DEVICE
from tests.hf import families
from tests.hf.models import EAGER, fast, prompts, stock, tiny, usual_providers
from tests.hf.test_states import accelerated, assert_same_reply, count_calls, held, state_of

pytestmark = usual_providers
KINDS = {
    "dynamic": caches.dynamic,
    "bare": lambda model: transformers.DynamicCache(),
    "static": lambda model, size=96: transformers.StaticCache(config=model.config, max_cache_len=size),
}


@pytest.fixture(autouse=True)
def ahead(monkeypatch):
    """The order of work that a GPU gets."""
    monkeypatch.setattr(loop, "_runs_ahead", lambda _: True)


def on(generate, model, cache, **call):
    # On a GPU, transformers compiles for a static cache.
    uncompiled = {"disable_compile": True} if generate is stock else {}
    return generate(model, **call, **uncompiled, **{cache_keyword(model): cache})


def assert_same_cache(actual, expected):
    actual, expected = ([held(cache.layers), type(cache) is transformers.StaticCache] for cache in (actual, expected))
    torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-3)


def assert_same_turn(model, cache, **call):
    twin = copy.deepcopy(cache)
    actual, expected = on(fast, model, cache, **call), on(stock, model, twin, **call)
    assert actual.tolist() == expected.tolist()
    assert_same_cache(cache, twin)
    return actual


def next_turn(prompt, ids, tokens=3):
    ids = torch.cat([ids, torch.arange(20, 20 + tokens, device=DEVICE).expand(len(ids), -1)], dim=1)
    mask = prompt["attention_mask"]
    return {
        "input_ids": ids,
        "attention_mask": torch.nn.functional.pad(mask, (0, ids.shape[1] - mask.shape[1]), value=1),
    }


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *itertools.product(["gemma3"], KINDS),
        ("lfm2", "dynamic"),
        ("lfm2", "static"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                *itertools.product(["gemma4_shared", "qwen2_5_vl"], KINDS),
                # transformers 5.17 cannot make a chunked mask for a static cache.
                *itertools.product(["llama4"], ["dynamic", "bare"]),
                *itertools.product(["qwen3_5", "falcon_h1"], ["dynamic", "static"]),
            ]
        ),
    ],
)
def test_each_turn_leaves_the_cache_as_the_stock_loop_does(name, kind):
    model, prompt = accelerated(name), families.prompt(1 if name in families.WITH_PICTURES else 2)
    cache = KINDS[kind](model)
    # The first reply goes round a ring of 16, and an EOS ends the second.
    prompt = next_turn(prompt, assert_same_turn(model, cache, **prompt, max_new_tokens=20))
    whole = on(stock, model, copy.deepcopy(cache), **prompt, max_new_tokens=5)
    ids = assert_same_turn(model, cache, **prompt, max_new_tokens=5, eos_token_id=whole[:, -3].tolist())
    assert ids.shape[1] < whole.shape[1]


def test_a_static_sliding_layer_may_fill_up_within_a_later_prompt():
    model = opir.hf.accelerate(tiny("mistral", sliding_window=8), EAGER)
    cache, prompt = KINDS["static"](model), prompts(3)
    ids = assert_same_turn(model, cache, **prompt, max_new_tokens=3)
    assert_same_turn(model, cache, **next_turn(prompt, ids, 6), max_new_tokens=3)


@pytest.mark.parametrize("given", ["all ids", "new ids", "embeddings"])
@pytest.mark.parametrize("lengths", [(6,), (6, 4)])
def test_only_the_new_tokens_are_computed(given, lengths, monkeypatch):
    model, prompt = opir.hf.accelerate(tiny(), EAGER), prompts(*lengths)
    cache = KINDS["bare"](model)
    call = next_turn(prompt, on(fast, model, cache, **prompt, max_new_tokens=3))
    if given == "new ids":
        call["input_ids"] = call["input_ids"][:, -4:]
    elif given == "embeddings":
        call["inputs_embeds"] = model.get_input_embeddings()(call.pop("input_ids"))
    steps = count_calls(monkeypatch, decoder.Decoder, "step")
    assert_same_turn(model, cache, **call, max_new_tokens=4, do_sample=True)
    assert (cache.get_seq_length(), len(steps)) == (6 + 3 + 3 + 3, 3)


@pytest.mark.parametrize("kind", [None, "static"])
def test_a_returned_cache_changes_only_in_a_call_that_is_given_it(kind):
    model, prompt = opir.hf.accelerate(tiny(), EAGER), prompts(6)
    settings = {"return_dict_in_generate": True, "cache_implementation": kind, "max_cache_len": 32}
    first = fast(model, **prompt, max_new_tokens=3, **settings)
    before = copy.deepcopy(cache := first[cache_keyword(model)])
    fast(model, **prompts(9), max_new_tokens=4, **settings)
    assert_same_cache(cache, before)
    second = on(
        fast, model, cache, **next_turn(prompt, first.sequences), max_new_tokens=3, return_dict_in_generate=True
    )
    assert second[cache_keyword(model)] is cache
    assert cache.get_seq_length() == second.sequences.shape[1] - 1


def test_the_older_keyword_serves_too(monkeypatch):
    warnings.filterwarnings("ignore", ".*past_key_values", FutureWarning)
    model, cache = opir.hf.accelerate(tiny(), EAGER), transformers.DynamicCache()
    steps = count_calls(monkeypatch, decoder.Decoder, "step")
    fast(model, **prompts(4), max_new_tokens=3, past_key_values=cache)
    assert (cache.get_seq_length(), len(steps)) == (6, 2)


@pytest.mark.slow
def test_a_cache_without_a_config_keeps_every_token_while_the_reply_moves_to_larger_decoders(monkeypatch):
    monkeypatch.setattr(decoder, "_SHORTEST_CACHE", 8)
    monkeypatch.setattr(reply, "_FORESEEN_TOKENS", 1)
    model = opir.hf.accelerate(tiny("mistral", sliding_window=4), EAGER)
    assert_same_turn(model, KINDS["bare"](model), **prompts(5), max_new_tokens=45)
    assert (state_of(model).capacity, state_of(model).ring.size) == (64, 16)


@pytest.mark.parametrize(("size", "left"), [(4, 0), (8, 8)])
def test_a_static_cache_that_is_too_short_raises_what_the_stock_loop_does(size, left):
    model, call = opir.hf.accelerate(tiny(), EAGER), prompts(6) | {"max_new_tokens": 6}
    with pytest.raises(IndexError) as ours:
        on(fast, model, cache := KINDS["static"](model, size), **call)
    assert [int(layer.get_seq_length()) for layer in cache.layers] == [left] * len(cache.layers)
    if DEVICE == "cpu":
        with pytest.raises(IndexError) as theirs:
            on(stock, model, KINDS["static"](model, size), **call)
        assert str(ours.value) == str(theirs.value)


def test_a_reply_may_end_just_as_a_static_cache_is_full():
    model, prompt = opir.hf.accelerate(tiny(), EAGER), prompts(6)
    eos = stock(model, **prompt, max_new_tokens=3)[0, -1].item()
    assert (
        assert_same_turn(model, KINDS["static"](model, 8), **prompt, max_new_tokens=9, eos_token_id=eos).shape[1] == 9
    )


@pytest.mark.parametrize(("length", "goes_to"), [(4, "eager steps"), (7, "own loop")])
def test_a_static_cache_that_is_shorter_than_the_window_narrows_it_as_in_the_stock_loop(length, goes_to, monkeypatch):
    model = opir.hf.accelerate(tiny("mistral", sliding_window=16), EAGER)
    monkeypatch.setattr(model, "_valid_auto_compile_criteria", lambda *_: False)
    with pytest.warns(UserWarning, match=f"{goes_to}.*shorter than the model's sliding window"):
        assert_same_turn(model, KINDS["static"](model, 6), **prompts(length), max_new_tokens=6)


def test_ids_that_are_no_longer_than_the_cache_go_to_the_stock_loop():
    model, cache = opir.hf.accelerate(tiny(), EAGER), transformers.DynamicCache()
    ids = on(fast, model, cache, **prompts(6), max_new_tokens=3)
    with pytest.warns(UserWarning, match="no longer than what its cache holds"):
        assert_same_turn(model, cache, input_ids=ids[:, :-1], max_new_tokens=3)


@pytest.mark.parametrize(
    ("cause", "spoil"),
    [
        ("another sliding window", lambda cache: setattr(cache.layers[0], "sliding_window", 3)),
        ("other layers", lambda cache: cache.layers.append(transformers.DynamicLayer())),
        ("records its past", lambda cache: setattr(cache.layers[0], "record_past", True)),
    ],
)
def test_a_cache_that_is_not_the_models_goes_to_the_stock_loop_and_spoils_no_later_call(cause, spoil):
    model = opir.hf.accelerate(tiny("mistral", sliding_window=16, num_hidden_layers=1), EAGER)
    spoil(cache := caches.dynamic(model))
    with pytest.warns(UserWarning, match=cause):
        assert_same_turn(model, cache, **prompts(5), max_new_tokens=3)
    assert_same_turn(model, caches.dynamic(model), **prompts(5), max_new_tokens=3)


def after_one_turn(name, kind):
    model, prompt = accelerated(name), families.prompt(1)
    cache = KINDS[kind](model)
    return model, cache, next_turn(prompt, on(fast, model, cache, **prompt, max_new_tokens=2)) | {"max_new_tokens": 5}


def interrupting(function, at):
    calls = itertools.count(1)

    def interrupted(*args, **kwargs):
        if next(calls) == at:
            raise KeyboardInterrupt
        return function(*args, **kwargs)

    return interrupted


@pytest.mark.parametrize("name", ["gemma3", "lfm2"])
@pytest.mark.parametrize("argument", ["logits_processor", "stopping_criteria"])
def test_an_interrupt_between_steps_leaves_the_cache_as_the_stock_loop_does(name, argument):
    model, cache, call = after_one_turn(name, "dynamic")
    twin = copy.deepcopy(cache)
    idle = {"logits_processor": lambda ids, scores: scores, "stopping_criteria": lambda ids, _: ids[:, 0] < 0}
    for generate, given in ((fast, cache), (stock, twin)):
        with pytest.raises(KeyboardInterrupt):
            on(generate, model, given, **call, **{argument: [interrupting(idle[argument], 3)]})
    assert cache.get_seq_length() == call["input_ids"].shape[1] + 2
    assert_same_cache(cache, twin)


def test_an_interrupt_after_a_step_ahead_takes_that_step_back_from_a_recurrent_state(monkeypatch):
    model, cache, call = after_one_turn("lfm2", "dynamic")
    on(stock, model, expected := copy.deepcopy(cache), **call | {"max_new_tokens": 3})
    steps = count_calls(monkeypatch, decoder.Decoder, "step")
    monkeypatch.setattr(loop._Readback, "all_finished", interrupting(loop._Readback.all_finished, 3))
    with pytest.raises(KeyboardInterrupt):
        on(fast, model, cache, **call, eos_token_id=0)
    assert len(steps) == 3
    assert_same_cache(cache, expected)


@pytest.mark.parametrize(("name", "kind"), [("gemma3", "bare"), ("gemma3", "static"), ("lfm2", "dynamic")])
@pytest.mark.parametrize("within", ["prompt", "store"])
def test_an_interrupt_that_finds_half_of_the_layers_filled_leaves_the_cache_as_it_came(name, kind, within, monkeypatch):
    model, cache, call = after_one_turn(name, kind)
    before = copy.deepcopy(cache)
    if within == "prompt":
        last = model.get_decoder().layers[-1]
        monkeypatch.setattr(last, "forward", interrupting(last.forward, 1))
    else:
        monkeypatch.setattr(caches, "set_length", interrupting(caches.set_length, 1))
    with pytest.raises(KeyboardInterrupt):
        on(fast, model, cache, **call)
    assert_same_cache(cache, before)
    assert_same_turn(model, cache, **call)


@pytest.mark.parametrize(("name", "can_rewind"), [("gemma3", True), ("lfm2", False)])
def test_a_step_that_is_interrupted_leaves_no_trace_in_the_cache(name, can_rewind, monkeypatch):
    model, cache, call = after_one_turn(name, "dynamic")
    expected, step, third = copy.deepcopy(cache), decoder.Decoder.step, interrupting(lambda logits: logits, 3)
    if can_rewind:
        on(stock, model, expected, **call | {"max_new_tokens": 3})
    monkeypatch.setattr(decoder.Decoder, "step", lambda *args: third(step(*args)))
    with pytest.raises(KeyboardInterrupt):
        on(fast, model, cache, **call)
    assert_same_cache(cache, expected)


@pytest.mark.parametrize(("name", "kind"), [("gemma3", "static"), ("lfm2", "dynamic")])
def test_a_call_that_falls_back_after_its_prompt_caches_the_prompt_once(name, kind, monkeypatch):
    def refuse(*_):
        raise Unsupported("the test says so")

    model, cache, call = after_one_turn(name, kind)
    monkeypatch.setattr(model, "_valid_auto_compile_criteria", lambda *_: False)
    monkeypatch.setattr(state.State, "load", refuse)
    with pytest.warns(UserWarning, match="the test says so"):
        assert_same_turn(model, cache, **call)


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_first_call_that_is_refused_after_its_prompt_steps_eagerly_on_the_cache(is_interrupted, monkeypatch):
    model, prompt = opir.hf.accelerate(tiny(is_causal=False), EAGER), prompts(6, 4)
    cache, last = KINDS["dynamic"](model), model.model.layers[-1]
    call = next_turn(prompt, on(stock, model, cache, **prompt, max_new_tokens=2)) | {"max_new_tokens": 4}
    before, steps, step = copy.deepcopy(cache), [], reply.Reply._stock_step

    def counted(*args):
        steps.append(1)
        if is_interrupted:
            monkeypatch.setattr(last, "forward", interrupting(last.forward, 1))
        return step(*args)

    monkeypatch.setattr(reply.Reply, "_stock_step", counted)
    with pytest.warns(UserWarning, match="own loop"):
        if is_interrupted:
            with pytest.raises(KeyboardInterrupt):
                on(fast, model, cache, **call)
            assert_same_cache(cache, before)
        else:
            assert_same_turn(model, cache, **call, do_sample=True)
    assert len(steps) == (1 if is_interrupted else 3)


@pytest.mark.parametrize("name", ["gemma3", "lfm2"])
def test_a_prompt_runs_in_the_chunks_that_are_asked_for(name, monkeypatch):
    model, call = accelerated(name), families.prompt() | {"max_new_tokens": 3, "prefill_chunk_size": 5}
    assert_same_reply(model, **call)
    lengths, embed = [], model.get_input_embeddings().forward
    monkeypatch.setattr(model.get_input_embeddings(), "forward", lambda ids: lengths.append(ids.shape[1]) or embed(ids))
    fast(model, **call)
    assert lengths[:3] == [5, 5, 2]  # a ring's trial comes next
    assert_same_turn(model, KINDS["static"](model), **call)


@pytest.mark.slow
def test_later_turns_use_the_step_that_the_first_call_compiled(no_inductor):
    model, prompt = opir.hf.accelerate(tiny("mistral", sliding_window=8)), prompts(6)
    fast(model, **prompt, max_new_tokens=2)
    for make in KINDS.values():
        ids = assert_same_turn(
            model, cache := make(model, 1024) if make is KINDS["static"] else make(model), **prompt, max_new_tokens=20
        )
        assert_same_turn(model, cache, **next_turn(prompt, ids), max_new_tokens=3)
    assert len(opir.hf.reports(model)) == 1
