"""Decoding with mixtures of experts, and the hook through which their experts reach the ops."""

import collections
import copy
import pickle

import pytest
import torch
import transformers
from transformers.integrations import moe

import opir
from opir.errors import ArgumentError, NoProviderError
from opir.hf import experts
from opir.tools.demo import relative_error
from tests.helpers import DEVICE, assert_identical, run_python
from tests.hf.models import EAGER, fast, prompts, tiny, usual_providers

TWO = {"num_experts_per_tok": 2}
LOCAL = TWO | {"num_local_experts": 8}
NARROW = TWO | {"num_experts": 8, "moe_intermediate_size": 32}
GROUPED = TWO | {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 32}
GROUPED |= {"first_k_dense_replace": 0, "n_shared_experts": 1, "routed_scaling_factor": 2.5}
LATENT = GROUPED | {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32}
LATENT |= {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16}
WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA4 = WINDOW | {"global_head_dim": 32, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 100}
MIXTURES = {
    "qwen3_moe": NARROW | {"norm_topk_prob": True},
    "gpt_oss": LOCAL | WINDOW | {"max_position_embeddings": 131072},
    "deepseek_v3": LATENT,
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 64, "attention_chunk_size": 4},
    "deepseek_v2": LATENT | {"topk_method": "group_limited_greedy"},
    "mixtral": LOCAL,
    "olmoe": TWO | {"num_experts": 8},
    "glm4_moe": GROUPED,
    "minimax_m2": LOCAL,
    "granitemoe": LOCAL,
    "qwen2_moe": NARROW | {"shared_expert_intermediate_size": 32},
    "gemma4_text": GEMMA4
    | {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 32},
}
MODELS = {name: (name, settings) for name, settings in MIXTURES.items()}
MODELS |= {"gemma2": ("gemma2", WINDOW), "dense_gemma4": ("gemma4_text", GEMMA4)}
QUICK = ("qwen3_moe", "gpt_oss", "llama4_text")


def build(name, **more):
    family, settings = MODELS[name]
    model = tiny(family, **settings | more)
    with torch.no_grad():  # these start as zeros, which would hide a bias that is dropped
        for label, held in model.state_dict(keep_vars=True).items():
            if "bias" in label:
                held.normal_(0, 0.2)
    return model


def one_layer(name="qwen3_moe", **more):
    return build(name, num_hidden_layers=1, **more)


def served(model):
    """For each op, fused or not, the providers of its calls."""
    (report,) = opir.hf.reports(model)
    found = collections.defaultdict(list)
    for name, nodes in report.selected_impls.items():
        for member in name.split("__"):
            found[member] += nodes.values()
    return found


def assert_nothing_is_plain(model, name):
    (report,) = opir.hf.reports(model)
    assert [call for call in report.plain if "norm" not in call.call] == []
    assert report.coverage > 0.99
    layers = 2 * (name in MIXTURES)
    assert len(served(model)["route"]) == layers


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n in QUICK else pytest.mark.slow) for n in MODELS])
def test_the_ops_give_the_stock_loops_tokens(name, no_inductor):
    plain = build(name)
    model, arguments = opir.hf.accelerate(copy.deepcopy(plain)), prompts(6, 3) | {"max_new_tokens": 8}
    assert model.generate(**arguments).tolist() == plain.generate(**arguments).tolist()
    assert_nothing_is_plain(model, name)
    assert len(served(model)["experts"]) == 2 * (name in MIXTURES)


@pytest.mark.parametrize("name", [pytest.param(n, marks=[] if n == "glm4_moe" else pytest.mark.slow) for n in MODELS])
def test_the_same_ops_are_lifted_in_bfloat16(name, no_inductor):
    model = opir.hf.accelerate(build(name).bfloat16())
    model.generate(**prompts(3), max_new_tokens=2)
    assert_nothing_is_plain(model, name)
    assert len(served(model)["experts"]) == 2 * (name in MIXTURES)
    assert len(served(model)["widened_linear"]) == 2 * name.startswith(("deepseek", "glm4"))


@pytest.mark.slow
@usual_providers
def test_inductor_compiles_the_step():
    plain, arguments = one_layer(), prompts(6, 3) | {"max_new_tokens": 8}
    model = opir.hf.accelerate(copy.deepcopy(plain))
    assert model.generate(**arguments).tolist() == plain.generate(**arguments).tolist()
    assert not opir.hf.reports(model)[0].plain


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_cuda_serves_the_step_in_bfloat16(name):
    plain = build(name, initializer_range=0.05).bfloat16()
    model = opir.hf.accelerate(copy.deepcopy(plain))
    reply = fast(model, **prompts(6), max_new_tokens=24, output_logits=True, return_dict_in_generate=True)
    assert_nothing_is_plain(model, name)
    heavy = {op: set(names) for op, names in served(model).items() if names and "norm" not in op}
    assert heavy == {op: {"cuda"} for op in heavy}
    assert any(op.startswith("experts") for op in heavy) == (name in MIXTURES)
    with torch.no_grad():
        rounded, exact = (m(reply.sequences[:, :-1]).logits[0, 5:] for m in (plain, copy.deepcopy(plain).float()))

    def usual_error(logits):
        """Rounding changes the experts of a few tokens, in either run."""
        return torch.tensor([float(relative_error(*pair)) for pair in zip(logits, exact, strict=True)]).median()

    assert usual_error(torch.cat(reply.logits)) < 1.5 * usual_error(rounded)


def test_an_unknown_router_is_listed_and_its_experts_are_lifted(no_inductor):
    plain, arguments = tiny("phimoe", **LOCAL, num_hidden_layers=1), prompts(3) | {"max_new_tokens": 4}
    model = opir.hf.accelerate(copy.deepcopy(plain))
    assert model.generate(**arguments).tolist() == plain.generate(**arguments).tolist()
    assert {call.call for call in opir.hf.reports(model)[0].plain} == {"router's max"}
    assert len(served(model)["experts"]) == 1


@pytest.fixture
def calls(monkeypatch, native):
    """One entry for each time that the hook takes the ops."""
    seen, real = [], experts.ops.experts_up
    monkeypatch.setattr(experts.ops, "experts_up", lambda *args: (seen.append(1), real(*args))[1])
    return seen


@torch.no_grad()
def logits(model):
    return model(**prompts(5)).logits


@pytest.mark.parametrize("before", ["eager", "batched_mm", "grouped_mm"])
def test_restore_puts_back_what_was_there(before, calls):
    model = one_layer()
    model.set_experts_implementation(before)
    expected, attributes = logits(model), [set(vars(module)) for module in model.modules()]
    opir.hf.accelerate(opir.hf.accelerate(model, EAGER))
    torch.testing.assert_close(logits(model), expected, rtol=1e-4, atol=1e-4)
    assert calls == [1]
    opir.hf.restore(model)
    assert model.config._experts_implementation == before
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert_identical(logits(model), expected)
    assert calls == [1]


def test_a_later_choice_of_the_users_outlasts_restore():
    model = opir.hf.use_experts(one_layer())
    model.set_experts_implementation("eager")
    assert opir.hf.restore(model).config._experts_implementation == "eager"


def test_a_shared_config_keeps_the_hook_until_both_models_are_restored():
    first = one_layer()
    first.set_experts_implementation("batched_mm")
    second = type(first)(first.config)
    assert second.config is first.config
    opir.hf.use_experts(first), opir.hf.use_experts(second)
    assert opir.hf.restore(first).config._experts_implementation == "opir"
    assert opir.hf.restore(second).config._experts_implementation == "batched_mm"


def test_a_copy_is_restored_on_its_own_and_a_saved_model_is_plain(tmp_path):
    model = one_layer()
    before = model.config._experts_implementation
    twin = copy.deepcopy(opir.hf.accelerate(model))
    assert opir.hf.restore(twin).config._experts_implementation == before != "opir"
    assert model.config._experts_implementation == "opir"
    model.save_pretrained(tmp_path)
    assert "opir" not in (tmp_path / "config.json").read_text()


@pytest.mark.slow
def test_a_pickle_runs_in_a_new_process(tmp_path):
    (path := tmp_path / "model").write_bytes(pickle.dumps(opir.hf.use_experts(one_layer().cpu())))
    run_python(f"""
        import pickle, torch
        with open({str(path)!r}, "rb") as file, torch.no_grad():
            model = pickle.load(file)
            assert model.config._experts_implementation == "opir"
            assert model(torch.tensor([[3, 4]])).logits.isfinite().all()
    """)


@pytest.mark.parametrize("before", ["eager", "batched_mm"])
def test_gradients_and_autocast_go_to_the_previous_implementation(before, calls):
    plain = one_layer()
    plain.set_experts_implementation(before)
    model = opir.hf.use_experts(copy.deepcopy(plain))

    def gradient(model):
        return torch.autograd.grad(model(**prompts(5)).logits.sum(), model.model.layers[0].mlp.experts.down_proj)

    assert_identical(gradient(model), gradient(plain))
    with torch.autocast(DEVICE, torch.bfloat16):
        assert_identical(logits(model), logits(plain))
    assert not calls


@torch.no_grad()
def test_calls_that_only_the_previous_implementation_takes_go_to_it(calls):
    model = build("gpt_oss")
    module, x = model.model.layers[0].mlp.experts, torch.randn(5, 64, device=DEVICE)
    shares, indices = torch.rand(5, 8, device=DEVICE).topk(2)
    cases = {
        "eager": lambda: module(x, router_indices=indices, routing_weights=shares),
        "batched_mm": lambda: module(x, indices[None], shares[None]),
    }
    for before, call in cases.items():
        model.set_experts_implementation(before)
        expected = call()
        opir.hf.use_experts(model)
        assert_identical(call(), expected)
    assert not calls
    module(x, top_k_weights=shares, top_k_index=indices)
    assert calls == [1]


def test_experts_that_keep_their_weights_otherwise_run_their_own_code():
    @moe.use_experts_implementation
    class Doubling(torch.nn.Module):
        def __init__(self, config):
            super().__init__()

        def forward(self, x, indices, shares):
            return 2 * x

    model = one_layer()
    model.set_experts_implementation("eager")
    model.model.layers[0].mlp.experts = Doubling(model.config)
    expected = logits(model)
    assert_identical(logits(opir.hf.use_experts(model)), expected)


def test_a_strict_list_stops_a_prompt_only_if_it_names_the_op():
    model = one_layer().cpu()
    with torch.no_grad():
        expected = model(ids := torch.tensor([[3, 4]])).logits
        with opir.ir.set_priority(["cuda"], strict=True):
            assert_identical(opir.hf.use_experts(model)(ids).logits, expected)
        with opir.ir.set_priority(experts_up=["cuda"], strict=True), pytest.raises(NoProviderError):
            model(ids)


def test_an_implementation_of_the_users_stays(monkeypatch):
    monkeypatch.setitem(moe.ExpertsInterface._global_mapping, "mine", lambda module, x, *_: x)
    model = one_layer()
    model.set_experts_implementation("mine")
    assert opir.hf.accelerate(model).config._experts_implementation == "mine"


def test_experts_that_look_in_another_registry_stay():
    class Registry(moe.ExpertsInterface):
        _global_mapping = {}  # noqa: RUF012

    model = one_layer()
    model.set_experts_implementation("eager")
    module = model.model.layers[0].mlp.experts
    kind = type("Quantised", (type(module),), {"forward": lambda self, x, *_: x})
    module.__class__ = moe.use_experts_implementation(kind, experts_interface=Registry())
    expected = logits(model)
    assert_identical(logits(opir.hf.use_experts(model)), expected)


def test_an_unknown_activation_runs_between_the_two_products(native):
    plain = one_layer(hidden_act="mish")
    model = opir.hf.use_experts(copy.deepcopy(plain))
    block, x = model.model.layers[0].mlp, torch.randn(1, 3, 64, device=DEVICE)
    with torch.no_grad():
        torch.testing.assert_close(block(x), plain.model.layers[0].mlp(x), rtol=1e-4, atol=1e-4)
        report = opir.explain(block, x)
    assert set(report.selected_impls) == {"linear", "route", "experts_up", "experts_down"}
    assert report.coverage == 1 and not report.plain


def test_use_experts_takes_a_model():
    with pytest.raises(ArgumentError, match="not a str"):
        opir.hf.use_experts("a name")


@pytest.mark.download
def test_the_real_granite_mixture_answers(no_inductor):
    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    model = opir.hf.accelerate(transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16))
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = model.generate(**tokenizer("The capital of France is", return_tensors="pt"), max_new_tokens=4)
    assert "Paris" in tokenizer.decode(ids[0])
    assert len(served(model)["experts"]) == len(served(model)["route"]) == model.config.num_hidden_layers
