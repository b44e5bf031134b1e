"""What `accelerate` does to a model, when it compiles, and when it steps aside."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import transformers

import opir
from opir.hf import library
from opir.hf.library import cache_keyword
from tests.helpers import DEVICE
from tests.hf.models import EAGER, Recorder, assert_same_tokens, fast, prompts, stock, tiny, usual_providers


def assert_falls_back_once(model, cause, make=dict, **kwargs):
    kwargs = {**prompts(6), "max_new_tokens": 5} | kwargs
    with pytest.warns(UserWarning, match=f"own loop: .*{cause}") as caught:
        results = [fast(model, **kwargs, **make()).tolist() for _ in range(2)]
    assert [warning.filename for warning in caught if "own loop" in str(warning.message)] == [inspect.getfile(fast)]
    assert results == [stock(model, **kwargs, **make()).tolist()] * 2


@usual_providers
def test_one_compiled_step_serves_other_prompts_lengths_settings_and_weights():
    model = opir.hf.accelerate(tiny("mistral", sliding_window=6, num_hidden_layers=1))
    assert opir.hf.reports(model) == []
    with opir.compilation_counter.expect(num_graphs_seen=1, num_cudagraph_captured=int(DEVICE == "cuda")):
        inputs = prompts(7, 3, 5)
        eos = assert_same_tokens(model, **inputs, max_new_tokens=10)[:, -5].tolist()
        assert_same_tokens(model, **inputs, max_new_tokens=10, eos_token_id=eos)
        assert_same_tokens(model, **prompts(40, 40, 40, 40), max_new_tokens=3, cache_implementation="static")
        model.lm_head.weight.data.neg_()
        with torch.inference_mode():
            assert_same_tokens(opir.hf.accelerate(model), **prompts(1, 2, 2), max_new_tokens=20, do_sample=True)
    (report,) = opir.hf.reports(model)
    assert any("rms_norm" in op for op in report.selected_impls)
    assert not report.fallbacks


def test_a_changed_model_compiles_again_past_dynamos_limit(no_inductor):
    model = opir.hf.accelerate(tiny(num_hidden_layers=1))
    with torch._dynamo.config.patch(recompile_limit=1):
        before = assert_same_tokens(model, **prompts(5), max_new_tokens=6)
        model.model.layers[0].mlp.act_fn = torch.nn.Tanh()
        assert not torch.equal(assert_same_tokens(model, **prompts(5), max_new_tokens=6), before)
    assert len(opir.hf.reports(model)) == 2

    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


def test_a_forward_that_counts_in_python_falls_back(no_inductor):
    class Drifting(torch.nn.Module):
        steps = 0

        def forward(self, x):
            self.steps = self.steps + 1 if x.shape[1] == 1 else 0
            return x.roll(self.steps, -1)

    model = opir.hf.accelerate(tiny(num_hidden_layers=1))
    model.model.norm = Drifting()
    assert_falls_back_once(model, "changes Python state")


def test_a_forward_that_branches_on_data_falls_back_and_streams_once(no_inductor):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 100.0}
    model, ours, theirs = tiny(rope_parameters=rope, max_position_embeddings=8), Recorder(), Recorder()
    with pytest.warns(UserWarning, match="cannot be compiled"):
        fast(opir.hf.accelerate(model), **prompts(6), max_new_tokens=6, streamer=ours)
    stock(model, **prompts(6), max_new_tokens=6, streamer=theirs)
    assert ours.seen == theirs.seen
    assert_same_tokens(model, **prompts(6), max_new_tokens=6)


@pytest.mark.parametrize(
    ("cause", "settings"),
    [
        ("beam search", {"num_beams": 2}),
        ("output_hidden_states", {"output_hidden_states": True}),
        ("use_cache", {"use_cache": False}),
    ],
)
def test_settings_for_the_stock_loop(cause, settings):
    model = opir.hf.accelerate(tiny(), EAGER)
    assert_falls_back_once(model, cause, **settings)
    assert_same_tokens(model, **prompts(6), max_new_tokens=3)


def test_arguments_for_the_stock_loop():
    model = opir.hf.accelerate(tiny(), EAGER)
    keyword = cache_keyword(model)
    own = type("OwnCache", (transformers.DynamicCache,), {})
    assert_falls_back_once(model, "cache is a OwnCache", lambda: {keyword: own()})


def test_models_for_the_stock_loop():
    config = transformers.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0)
    t5 = transformers.T5ForConditionalGeneration(config).to(DEVICE).eval()
    assert_falls_back_once(opir.hf.accelerate(t5), "encoder-decoder")
    assert_falls_back_once(opir.hf.accelerate(tiny().train()), r"model.eval\(\)")
    assert_falls_back_once(opir.hf.accelerate(tiny("phi3", original_max_position_embeddings=8)), "at this length")


def test_a_fallback_that_is_made_an_error_is_one_at_every_call():
    model = opir.hf.accelerate(tiny().train(), EAGER)
    for _ in range(2):
        with pytest.raises(UserWarning, match="training mode"):
            fast(model, **prompts(3), max_new_tokens=3)


def test_an_old_transformers_keeps_its_own_loop(monkeypatch):
    model = opir.hf.accelerate(tiny(), EAGER)
    monkeypatch.setattr(library.transformers(), "__version__", "5.9.0.dev0")
    assert_falls_back_once(model, "too old")


def test_hooks_are_honoured_for_as_long_as_they_are_there():
    model = opir.hf.accelerate(tiny(), EAGER)
    with model.model.norm.register_forward_hook(lambda module, args, output: -output):
        assert_falls_back_once(model, "forward hooks")
    assert_same_tokens(model, **prompts(6), max_new_tokens=3)


def test_a_processor_may_call_generate():
    model = opir.hf.accelerate(tiny(), EAGER)

    def processor(ids, scores):
        return scores.index_fill(1, model.generate(ids[:, -2:], max_new_tokens=2)[0], -torch.inf)

    with pytest.warns(UserWarning, match="within another call"):
        assert_same_tokens(model, **prompts(6), max_new_tokens=4, logits_processor=[processor])


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_decodes_with_its_own_weights(duplicate):
    model = opir.hf.accelerate(tiny(), EAGER)
    before = fast(model, **prompts(5), max_new_tokens=5)
    twin = duplicate(model)
    twin.lm_head.weight.data.neg_()
    assert opir.hf.reports(twin) == []
    assert not torch.equal(assert_same_tokens(twin, **prompts(5), max_new_tokens=5), before)
    assert torch.equal(fast(model, **prompts(5), max_new_tokens=5), before)


def test_casting_saving_and_restoring(tmp_path):
    model = opir.hf.accelerate(tiny(), EAGER)
    before = fast(model, **prompts(5), max_new_tokens=5)
    model.save_pretrained(tmp_path)
    assert torch.equal(fast(type(model).from_pretrained(tmp_path).to(DEVICE), **prompts(5), max_new_tokens=5), before)
    assert_same_tokens(model.double(), **prompts(5), max_new_tokens=5)
    assert inspect.signature(model.generate) == inspect.signature(tiny().generate)
    assert "generate" not in vars(opir.hf.restore(opir.hf.restore(model)))


def test_errors_name_the_fix():
    for wrong in ("gpt2", torch.nn.Linear(2, 2), tiny().model, torch.compile(tiny())):
        with pytest.raises(opir.OpirError, match="AutoModelForCausalLM"):
            opir.hf.accelerate(wrong)
    with pytest.raises(opir.OpirError, match="CompilationConfig"):
        opir.hf.accelerate(tiny(), "fast")
    with pytest.raises(opir.OpirError, match="not accelerated"):
        opir.hf.reports(tiny())
    with pytest.raises(ValueError, match="max_new_token"):
        opir.hf.accelerate(tiny(), EAGER).generate(**prompts(3), max_new_token=3)


@pytest.mark.download
def test_the_real_smollm2_answers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = opir.hf.accelerate(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), EAGER)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt", return_dict=True)
    ids = assert_same_tokens(model, **inputs, max_new_tokens=16, stop_strings="Paris", tokenizer=tokenizer)
    assert tokenizer.decode(ids[0]).endswith("The capital of France is Paris")
