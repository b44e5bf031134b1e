"""The fast loop on every kind of cache and prompt: recurrent states, rings, shared and extra tensors, and pictures."""

import functools
import warnings

import pytest
import torch
import transformers

import opir
from opir.hf import decoder, loop, reply
from opir.hf.library import cache_keyword
from opir.runtime import backend
from tests.helpers import DEVICE
from tests.hf import families
from tests.hf.models import EAGER, assert_same_tokens, fast, prompts, stock, tiny, usual_providers
from tests.hf.test_written_attention import providers_of

pytestmark = usual_providers
WHOLE = {"return_dict_in_generate": True, "output_logits": True}
QUICK = ("gemma4_shared", "llama4", "falcon_h1", "qwen3_vl")


@pytest.fixture(autouse=True)
def ahead(monkeypatch):
    """The order of work that a GPU gets."""
    monkeypatch.setattr(loop, "_runs_ahead", lambda _: True)


def accelerated(name, config=EAGER, **settings):
    return opir.hf.accelerate(families.build(name, **settings), config)


def state_of(model):
    (only,) = model.generate.decoders._by_rows.values()
    return only.state


def held(value):
    """The tensors and numbers in a cache, at any depth, and the classes that hold them."""
    if isinstance(value, torch.Tensor | int):
        return value
    if isinstance(value, dict | list):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: held(item) for key, item in items}
    return {type(value).__name__: held(vars(value))} if type(value).__module__.startswith("transformers") else {}


def assert_same_reply(model, **call):
    actual, expected = (generate(model, **call, **WHOLE) for generate in (fast, stock))
    assert actual.sequences.tolist() == expected.sequences.tolist()
    torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-3)
    keyword = cache_keyword(model)
    torch.testing.assert_close(held(actual[keyword]), held(expected[keyword]), atol=1e-3, rtol=1e-3)
    return actual


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: calls.append(1) or real(*args, **kwargs))
    return calls


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in families.DECODERS]
)
def test_a_family_gives_the_stock_reply_and_cache(name):
    model = accelerated(name)
    # The second call has a spare row, which the first has used. The first goes round a ring of 16.
    assert_same_reply(model, **families.prompt(4), max_new_tokens=18)
    assert_same_reply(model, **families.prompt(3), max_new_tokens=3)
    last = families.image(name) if name in families.WITH_PICTURES else families.prompt(1)
    assert_same_reply(model, **last, max_new_tokens=4)


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("mamba", {}),
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False}),
        ("bloom", {}),
    ],
)
def test_a_model_may_lack_attention_or_positions(family, settings):
    assert_same_tokens(opir.hf.accelerate(tiny(family, **settings), EAGER), **prompts(7, 3, 5), max_new_tokens=6)


@pytest.mark.parametrize("kind", [None, "static"])
@pytest.mark.parametrize("name", ["gemma3", "qwen3_5", "deepseek_v32"])
def test_a_cache_that_is_returned_after_an_eos_has_no_step_too_many(name, kind):
    # With no tokens to drop, rounding cannot change which ones an indexer keeps.
    model, prompt = accelerated(name, **{"index_topk": 64} if name == "deepseek_v32" else {}), families.prompt()
    whole = stock(model, **prompt, max_new_tokens=12)
    call = prompt | {"max_new_tokens": 12, "eos_token_id": whole[:, -6].tolist(), "cache_implementation": kind}
    assert assert_same_reply(model, **call).sequences.shape[1] < whole.shape[1]


@pytest.mark.parametrize("name", ["gemma3", "qwen3_5"])
def test_the_stock_loop_carries_on_from_a_returned_cache(name):
    model, prompt = accelerated(name), families.prompt(1)
    first, keyword = fast(model, **prompt, max_new_tokens=9, **WHOLE), cache_keyword(model)
    fast(model, **prompts(4), max_new_tokens=3)
    carried_on = stock(model, first.sequences, max_new_tokens=5, **{keyword: first[keyword]})
    assert carried_on.tolist() == stock(model, **prompt, max_new_tokens=14).tolist()


@pytest.mark.parametrize(
    ("name", "returned", "saved_bytes", "wasted"),
    [("lfm2", False, 0, 1), ("lfm2", True, 0, 0), ("lfm2", True, 1 << 20, 1), ("gemma3", True, 0, 1)],
)
def test_a_step_runs_ahead_unless_it_would_show(name, returned, saved_bytes, wasted, monkeypatch):
    monkeypatch.setattr("opir.hf.state._MOST_SAVED_BYTES", saved_bytes)
    model, prompt = accelerated(name), families.prompt(1)
    first = stock(model, **prompt, max_new_tokens=1)[0, -1].item()
    steps = count_calls(monkeypatch, decoder.Decoder, "step")
    fast(model, **prompt, max_new_tokens=5, eos_token_id=first, return_dict_in_generate=returned)
    assert len(steps) == wasted


@pytest.mark.parametrize("name", ["gemma3", "lfm2", "qwen2_5_vl"])
def test_a_reply_moves_to_larger_decoders(name, monkeypatch):
    monkeypatch.setattr(decoder, "_SHORTEST_CACHE", 8)
    monkeypatch.setattr(reply, "_FORESEEN_TOKENS", 1)
    model = accelerated(name)
    prompt = families.image(name) if name in families.WITH_PICTURES else families.prompt(3)
    assert_same_reply(model, **prompt, max_new_tokens=24)
    assert state_of(model).capacity == 64


@pytest.mark.parametrize("name", ["gemma3", "lfm2", "qwen2_5_vl"])
def test_a_reply_moves_to_eager_steps(name):
    model, hooks = accelerated(name), []

    def add_a_hook(ids, scores):
        if ids.shape[1] == families.PROMPT_LENGTH + 6:
            hooks.append(model.lm_head.register_forward_hook(lambda *_: None))
        return scores

    prompt = families.image(name) if name in families.WITH_PICTURES else families.prompt(3)
    with pytest.warns(UserWarning, match="eager steps from here on"):
        assert_same_reply(model, **prompt, max_new_tokens=10, logits_processor=[add_a_hook])


def test_a_recurrent_state_keeps_no_nan_from_the_last_call():
    model = accelerated("lfm2", tie_word_embeddings=False)
    model.get_input_embeddings().weight.data[1] = torch.nan
    fast(model, torch.ones(4, 5, dtype=torch.long, device=DEVICE), max_new_tokens=2)
    assert_same_tokens(model, **families.prompt(3), max_new_tokens=4, suppress_tokens=[1])
    assert state_of(model).cache.layers[0].conv_states[0].isfinite().all()


def size(cache):
    return sum(layer.keys.nbytes + layer.values.nbytes for layer in cache.layers)


def test_a_sliding_model_holds_about_as_much_as_transformers_static_cache():
    layers = ["sliding_attention"] * 5 + ["full_attention"]
    model = opir.hf.accelerate(tiny("gemma3_text", sliding_window=100, layer_types=layers, num_hidden_layers=6), EAGER)
    call = prompts(5) | {"max_new_tokens": 2, "max_cache_len": 2048}
    fast(model, **call)
    theirs = stock(model, **call, cache_implementation="static", **WHOLE)[cache_keyword(model)]
    assert [layer.keys.shape[2] for layer in state_of(model).cache.layers] == [112] * 5 + [2048]
    assert size(state_of(model).cache) < 1.1 * size(theirs)


def test_the_prompts_own_cache_is_freed_during_the_reply(monkeypatch):
    model, sizes, step = opir.hf.accelerate(tiny(), EAGER), [], reply.Reply.step_ahead
    monkeypatch.setattr(reply.Reply, "step_ahead", lambda self, *a: sizes.append(size(self._cache)) or step(self, *a))
    fast(model, **prompts(30), max_new_tokens=2)
    assert sizes == [0]


def test_a_ring_can_take_eight_steps_back():
    model, call = accelerated("mistral"), families.prompt(1) | WHOLE
    cache = fast(model, **call, max_new_tokens=20, cache_implementation="static")[cache_keyword(model)]
    state_of(model).store(cache, families.PROMPT_LENGTH + 11)
    expected = stock(model, **call, max_new_tokens=12, cache_implementation="static")[cache_keyword(model)]
    torch.testing.assert_close(held(cache), held(expected), atol=1e-3, rtol=1e-3)


def test_attention_that_cares_for_the_order_of_its_keys_keeps_full_length_layers(monkeypatch):
    module = transformers.models.mistral.modeling_mistral
    attend = module.eager_attention_forward

    def prefer_late_keys(layer, query, keys, values, mask, **more):
        bias = torch.arange(keys.shape[2], device=DEVICE)
        return attend(layer, query, keys, values, bias if mask is None else mask + bias, **more)

    monkeypatch.setattr(module, "eager_attention_forward", prefer_late_keys)
    model = accelerated("mistral", attn_implementation="eager")
    assert_same_reply(model, **families.prompt(), max_new_tokens=12)
    assert state_of(model).ring is None


def test_a_window_that_only_the_cache_keeps_gets_a_ring():
    model = opir.hf.accelerate(tiny(sliding_window=3), EAGER)
    assert_same_tokens(model, **prompts(5), max_new_tokens=16)
    assert state_of(model).ring


@pytest.mark.parametrize("with_ids", [False, True])
def test_a_prompt_of_embeddings(with_ids):
    model, prompt = accelerated("gemma3"), families.prompt()
    embeddings = model.get_input_embeddings()(prompt["input_ids"] if with_ids else prompt.pop("input_ids")).detach()
    assert_same_reply(model, **prompt, inputs_embeds=embeddings.flip(2), max_new_tokens=6)


def test_token_types_reach_each_step():
    model, prompt = opir.hf.accelerate(tiny("gpt2"), EAGER), prompts(6, 4, 5)
    plain = assert_same_tokens(model, **prompt, max_new_tokens=6)
    typed = assert_same_tokens(model, **prompt, token_type_ids=prompt["input_ids"].flip(0), max_new_tokens=6)
    assert not torch.equal(typed, plain)


def test_a_prompt_may_come_back_with_another_cache():
    # Phi-3 drops the one that it is given, for a prompt past its original length.
    model = opir.hf.accelerate(tiny("phi3", original_max_position_embeddings=8), EAGER)
    assert_same_reply(model, **prompts(12, 9), max_new_tokens=4)


@pytest.mark.slow
def test_prompts_with_and_without_a_picture_share_a_step(no_inductor):
    model = accelerated("qwen2_5_vl", None)
    for prompt in (families.image("qwen2_5_vl"), families.prompt(1)):
        assert_same_reply(model, **prompt, max_new_tokens=4)
    assert len(opir.hf.reports(model)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mistral", "lfm2", pytest.param("phi4_mini", marks=pytest.mark.gpu)])
def test_a_compiled_step_gives_the_stock_reply(name):
    model = accelerated(name, None, **{"num_hidden_layers": 1} if name == "mistral" else {})
    for batch in (4, 3):
        assert_same_reply(model, **families.prompt(batch), max_new_tokens=20)
    assert len(opir.hf.reports(model)) == 1


def test_a_ring_is_written_in_attentions_launch(cuda_or_stand_in, monkeypatch):
    monkeypatch.setattr(backend.Backend, "_compile", lambda self, graph, *_: graph.forward)
    model = accelerated("gemma3", None, dtype=torch.bfloat16)
    with opir.ir.set_priority(["cuda", "native"]):
        fast(model, **families.prompt(1), max_new_tokens=2)
    assert state_of(model).ring
    assert providers_of(model, "cached_attention") == ["cuda"] * 2


def assert_falls_back(model, cause, **call):
    with pytest.warns(UserWarning, match=f"own loop: .*{cause}"):
        assert_same_tokens(model, **prompts(6, 3, 5) | call, max_new_tokens=5)


@pytest.mark.parametrize(
    ("family", "settings", "cause"),
    [
        ("recurrent_gemma", {"num_hidden_layers": 3, "lru_width": 64}, "keeps conv1d_state in a module"),
        ("minimax", {"num_local_experts": 2}, "a cache of its own kind"),
        # It takes the length of its keys for the position of its query.
        ("gpt_neo", {"attention_types": [[["local"], 2]], "window_size": 4}, "other logits.*its default cache"),
    ],
)
def test_a_step_that_cannot_be_fixed_is_refused(family, settings, cause):
    assert_falls_back(opir.hf.accelerate(tiny(family, **settings), EAGER), cause)


@pytest.mark.parametrize(
    ("steer", "cause"), [(torch.add, "each step reads bias"), (lambda logits, _: -logits, "whether it is given bias")]
)
def test_an_extra_input_that_each_step_uses_is_not_dropped(steer, cause):
    class Steered(transformers.LlamaForCausalLM):
        @functools.wraps(transformers.LlamaForCausalLM.forward)
        def forward(self, bias=None, **inputs):
            outputs = super().forward(**inputs)
            outputs.logits = outputs.logits if bias is None else steer(outputs.logits, bias)
            return outputs

        def _validate_model_kwargs(self, _):
            pass

    model = opir.hf.accelerate(tiny(), EAGER)
    model.__class__ = Steered
    assert_falls_back(model, cause, bias=torch.arange(100.0, device=DEVICE))
    assert_same_tokens(model, **prompts(6, 3, 5), max_new_tokens=5)


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [("input_ids", lambda ids: ids // 2, "changes the inputs"), ("position_ids", lambda at: 2 * at, "neither stays")],
)
def test_inputs_that_a_graph_cannot_follow_are_refused(name, change, cause):
    class Changing(transformers.LlamaForCausalLM):
        def prepare_inputs_for_generation(self, *args, **kwargs):
            prepared = super().prepare_inputs_for_generation(*args, **kwargs)
            return prepared | {name: change(prepared[name])}

    model = opir.hf.accelerate(tiny(), EAGER)
    model.__class__ = Changing
    assert_falls_back(model, cause)


def test_a_known_failure_costs_no_second_prompt(monkeypatch):
    model = opir.hf.accelerate(tiny(is_causal=False), EAGER)
    calls = count_calls(monkeypatch, model.lm_head, "forward")
    with pytest.warns(UserWarning, match="reads rows"):
        fast(model, **prompts(6, 3, 5), max_new_tokens=5)
    before = len(calls)
    fast(model, **prompts(6, 3, 5), max_new_tokens=5)
    assert len(calls) - before == 5


@pytest.mark.parametrize("settings", [{"num_beams": 2, "max_new_tokens": 2}, {"max_new_tokens": 1}])
def test_the_stock_loop_encodes_a_picture_once(settings, monkeypatch):
    model = accelerated("llava")
    calls = count_calls(monkeypatch, model.model.vision_tower, "forward")
    with warnings.catch_warnings(action="ignore"):
        fast(model, **families.image("llava"), **settings)
    assert len(calls) == 1


def test_the_warning_says_what_would_be_fastest():
    assert_falls_back(accelerated("t5"), "encoder-decoder.*fastest with cache_implementation='static'")
    assert_falls_back(accelerated("qwen2"), "beam search.*fastest without that", num_beams=2)
