"""`opir.quantize` on transformers models: experts, adapters, the fast loop, and what rounding costs."""

import copy
import io
import pydoc_data.topics

import pytest
import torch
import transformers

import opir
from opir.errors import ArgumentError, OpirError
from opir.layers import Fp8Linear, PackedLinear, PackedStack, experts, pack_experts
from opir.tools.demo import relative_error
from tests.helpers import DEVICE, assert_identical
from tests.hf.models import EAGER, prompts, tiny, usual_providers
from tests.hf.test_mixtures import MIXTURES, QUICK, build, one_layer, served

pytestmark = pytest.mark.usefixtures("native")
REPLY = {"max_new_tokens": 6}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def converted(model, format="int4"):
    opir.quantize(model, format, group_size=None if format == "fp8" else 32)
    return model


@torch.no_grad()
def with_twin(plain, format="int4"):
    """The converted model, and a stock one with the weights that its codes stand for."""
    model = converted(copy.deepcopy(plain), format)
    for name, layer in model.named_modules():
        if isinstance(layer, PackedLinear):
            plain.get_submodule(name).weight.copy_(layer.unpack())
        elif isinstance(layer, PackedStack):
            owner, _, own = name.rpartition(".")
            experts.matrices(plain.get_submodule(owner), own).copy_(layer.unpack())
    return model, plain


@torch.no_grad()
def logits(model):
    return model(**prompts(5)).logits


def experts_of(model):
    return next(filter(experts.is_experts, model.modules()))


@pytest.mark.parametrize("name", [n if n in QUICK else slow(n) for n in MIXTURES if n != "llama4_text"])
def test_a_packed_mixture_computes_what_its_unpacked_weights_do(name):
    plain = build(name, initializer_range=0.05)
    before = logits(plain)
    model, twin = with_twin(plain)
    assert isinstance(experts_of(model).down_proj, PackedStack)
    torch.testing.assert_close(logits(model), logits(twin))
    assert relative_error(logits(model), before) > 0.01


@pytest.mark.parametrize("name", ["qwen2_moe", "gemma4_text"])
def test_routers_stay_with_no_warning(name, caplog):
    done = opir.quantize(build(name), "int4", group_size=32)
    left = {".".join(name.split(".")[3:]) for name, why in done.skipped.items() if "routes" in why}
    assert left == {"mlp.shared_expert_gate" if name == "qwen2_moe" else "router.proj"}
    assert "stays as it is" not in caplog.text


def test_experts_that_stay_are_reported():
    def why(model, **options):
        done = opir.quantize(model, "int4", **{"group_size": 32} | options)
        assert logits(model).isfinite().all()
        return next(reason for name, reason in done.skipped.items() if name.endswith("experts"))

    assert "a forward of its own" in why(build("llama4_text"))
    assert "32 inputs are not whole groups of 64" in why(one_layer(), group_size=64)
    assert why(one_layer(), skip=["experts"]) == "named in skip"
    assert why(converted(one_layer())) == "it is quantised already"
    normed, overridden = one_layer(), one_layer()
    experts_of(normed).has_post_expert_norm, experts_of(normed)._apply_post_expert_norm = True, lambda rows, _: rows
    assert "normalises each expert's output" in why(normed)

    class Doubled(type(experts_of(overridden))):
        def forward(self, *args):
            return 2 * super().forward(*args)

    experts_of(overridden).__class__ = Doubled
    assert "a forward of its own" in why(overridden)


def test_experts_without_a_gate():
    plain = one_layer()
    module = experts_of(plain)
    module.has_gate, module.up_proj = False, torch.nn.Parameter(module.gate_up_proj[:, :32].detach().clone())
    del module.gate_up_proj
    plain.set_experts_implementation("batched_mm")
    model, twin = with_twin(plain)
    assert isinstance(experts_of(model).up_proj, PackedStack)
    torch.testing.assert_close(logits(model), logits(twin), rtol=1e-4, atol=1e-4)


def test_fp8_packs_experts_by_row_and_quantize_fp8_leaves_them():
    model, released = converted(one_layer(), "fp8"), one_layer()
    assert type(model.model.layers[0].self_attn.q_proj) is Fp8Linear
    assert experts_of(model).down_proj.scale.shape == (8, model.config.hidden_size, 1)
    assert list(opir.quantize_fp8(released).skipped) == ["lm_head"]
    assert type(experts_of(released).down_proj) is torch.nn.Parameter


def test_a_model_on_meta_converts_and_is_loaded_into():
    model = converted(one_layer())
    with torch.device("meta"):
        blank = converted(transformers.AutoModelForCausalLM.from_config(model.config))
    blank.load_state_dict(model.state_dict(), assign=True)
    assert_identical(blank.state_dict(), model.state_dict())


def test_nan_in_an_expert_changes_nothing():
    model = one_layer()
    experts_of(model).down_proj.data[3, 0, 0] = torch.nan
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ArgumentError, match=r"experts\.down_proj holds NaN"):
        converted(model)
    assert_identical(model.state_dict(), before)


def test_packed_experts_survive_whatever_is_done_to_the_model():
    model = converted(one_layer("gpt_oss", layer_types=["full_attention"]), "mxfp4")
    expected = logits(model)
    torch.save(copy.deepcopy(model), file := io.BytesIO())
    assert_identical(logits(torch.load(io.BytesIO(file.getvalue()), weights_only=False)), expected)
    for implementation in ("eager", "batched_mm"):
        model.set_experts_implementation(implementation)
        assert_identical(logits(model), expected)
    assert_identical(logits(opir.hf.accelerate(model, EAGER)), expected)
    opir.hf.restore(model)
    assert_identical(logits(model.double().float()), expected)


def test_a_model_can_be_converted_after_accelerate_and_then_restored():
    model, twin = opir.hf.accelerate(one_layer(), EAGER), converted(one_layer())
    model.generate(**prompts(3), **REPLY)
    expected = twin.generate(**prompts(3), **REPLY)
    assert_identical(converted(model).generate(**prompts(3), **REPLY), expected)
    opir.hf.restore(model)
    assert_identical(model.generate(**prompts(3), **REPLY), expected)
    assert model.config._experts_implementation == twin.config._experts_implementation


def test_gradients_and_autocast_pass_through_packed_experts():
    module, stock = map(experts_of, with_twin(one_layer()))
    x, shares = torch.randn(3, stock.down_proj.shape[1], device=DEVICE), torch.rand(3, 2, device=DEVICE)
    given = x.requires_grad_(), torch.tensor([[0, 1], [1, 7], [4, 2]], device=DEVICE), shares.requires_grad_()
    grads = (torch.autograd.grad(one(*given).sum(), (x, shares)) for one in (module, stock))
    assert max(map(relative_error, *grads)) < 1e-5
    with torch.autocast(DEVICE, torch.bfloat16):
        result = module(*given)
    assert_identical(result, module(x.bfloat16(), *given[1:]).float())


def test_stacks_of_the_wrong_shape_are_refused():
    module = experts_of(one_layer())
    up = PackedStack.from_matrices(module.gate_up_proj, "int4", group_size=32)
    with pytest.raises(ArgumentError, match="down_proj needs a PackedStack of 8 matrices with 32 inputs"):
        pack_experts(module, up, up)
    assert type(module.gate_up_proj) is torch.nn.Parameter


def test_a_mixtures_state_dict_loads_back_and_into_nothing_else():
    model, twin, partly = converted(one_layer()), converted(one_layer(initializer_range=0.1)), one_layer()
    twin.load_state_dict(model.state_dict())
    assert_identical(logits(twin), logits(model))
    opir.quantize(partly, "int4", group_size=32, skip=["experts", "lm_head"])
    with pytest.raises(ArgumentError, match="gate_up_proj is saved in a packed format"):
        partly.load_state_dict(model.state_dict(), strict=False)
    with pytest.raises(ArgumentError, match="gate_up_proj is saved unquantised"):
        model.load_state_dict(partly.state_dict(), strict=False)


@pytest.mark.parametrize(
    ("name", "format"),
    [
        ("qwen3_moe", "int4"),
        slow("gpt_oss", "mxfp4"),
        slow("llama", "int4"),
        slow("qwen3_moe", "fp8"),
        slow("deepseek_v3", "fp8_block"),
    ],
)
def test_accelerate_gives_the_stock_loops_tokens_and_leaves_no_product_plain(name, format, no_inductor):
    stock = converted(tiny() if name == "llama" else build(name) if name == "gpt_oss" else one_layer(name), format)
    model, arguments = opir.hf.accelerate(copy.deepcopy(stock)), prompts(6, 3) | REPLY
    assert model.generate(**arguments).tolist() == stock.generate(**arguments).tolist()
    (report,) = opir.hf.reports(model)
    assert [call for call in report.plain if "norm" not in call.call] == []
    assert 0.99 < report.coverage <= 1
    assert served(model)["scaled_linear" if format == "fp8" else f"{format}_linear"]
    down = served(model)[f"{'fp8_block' if format == 'fp8' else format}_experts_down"]
    assert len(down) == model.config.num_hidden_layers * (name != "llama")


@pytest.mark.slow
@torch.no_grad()
def test_coverage_counts_the_packed_bytes():
    def counted(model):
        report = opir.explain(opir.hf.use_experts(model), prompts(3)["input_ids"], use_cache=False)
        assert report.coverage == 1
        return report.weight_bytes, sum(own.nbytes for own in model.parameters())

    (dense, dense_size), (packed, packed_size) = counted(one_layer()), counted(converted(one_layer()))
    assert dense - packed == dense_size - packed_size


@pytest.mark.slow
@usual_providers
def test_inductor_compiles_a_packed_step():
    stock, arguments = converted(one_layer()), prompts(3) | REPLY
    model = opir.hf.accelerate(copy.deepcopy(stock))
    assert model.generate(**arguments).tolist() == stock.generate(**arguments).tolist()


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def adapter(peft, model, folder, **options):
    config = peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **options)
    adapted = peft.get_peft_model(model, config)
    adapted.save_pretrained(folder)
    return adapted.eval()


@pytest.mark.parametrize("format", ["int4", slow("fp8_block")])
def test_an_adapter_loads_on_a_quantised_model_in_each_of_the_usual_ways(peft, format, tmp_path):
    model, twin = with_twin(tiny(initializer_range=0.05), format)
    expected = logits(adapter(peft, twin, tmp_path, target_modules="all-linear"))
    assert relative_error(logits(model), expected) > 0.1
    wrapped = peft.PeftModel.from_pretrained(copy.deepcopy(model), tmp_path)
    fresh = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules="all-linear"))
    assert peft.get_peft_model_state_dict(fresh).keys() == peft.get_peft_model_state_dict(wrapped).keys()
    model.load_adapter(tmp_path)
    torch.testing.assert_close([logits(wrapped), logits(model)], [expected] * 2)
    with pytest.raises(OpirError, match="Cannot merge"):
        wrapped.merge_and_unload()


@pytest.mark.slow
def test_a_quantised_model_with_an_adapter_takes_the_fast_loop(peft, tmp_path, no_inductor):
    adapter(peft, tiny(), tmp_path, target_modules=["q_proj", "down_proj"])
    model, arguments = converted(tiny()), prompts(3) | REPLY
    model.load_adapter(tmp_path)
    expected = model.generate(**arguments)
    assert_identical(opir.hf.accelerate(model).generate(**arguments), expected)
    assert served(model)["int4_linear"]


@pytest.mark.parametrize(
    "targets",
    [
        {"target_modules": ["q_proj"], "target_parameters": ["experts.down_proj"]},
        {"target_modules": ["q_proj", "down_proj"]},
    ],
)
def test_an_adapter_on_experts_keeps_them_unquantised_and_is_not_dropped_from_packed_ones(peft, targets, tmp_path):
    adapted = adapter(peft, one_layer(), tmp_path, **targets)
    done = opir.quantize(adapted, "int4", group_size=32)
    assert any("experts" in name and "not a plain LoRA" in why for name, why in done.skipped.items())
    with pytest.raises(OpirError, match="quantised"):
        peft.PeftModel.from_pretrained(converted(one_layer()), tmp_path)
    with pytest.raises(OpirError, match="quantised"):
        converted(one_layer()).load_adapter(tmp_path)
    earlier = converted(peft.get_peft_model(one_layer(), peft.LoraConfig(target_modules=["k_proj"])))
    with pytest.raises(OpirError, match=r"add an adapter to .*experts\.down_proj"):
        earlier.load_adapter(tmp_path, "second")


def test_a_target_that_never_matched_the_experts_does_not_match_their_stacks(peft, tmp_path):
    model, twin = with_twin(build("gpt_oss", initializer_range=0.05))
    adapted = adapter(peft, twin, tmp_path, target_modules=["q_proj", "down_proj"])
    assert not adapted.base_model.targeted_parameter_names
    loaded = copy.deepcopy(peft.PeftModel.from_pretrained(model, tmp_path))
    loaded.load_adapter(tmp_path, "second")
    torch.testing.assert_close(logits(loaded), logits(adapted))


@pytest.mark.download
@torch.no_grad()
def test_the_perplexity_of_the_real_smollm2_in_each_format():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    plain = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = " ".join(" ".join(pydoc_data.topics.topics[topic] for topic in ("objects", "execmodel", "types")).split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(text[:30000], return_tensors="pt").input_ids[0, :3072]

    def perplexity(model):
        losses = [model(window[None], labels=window[None]).loss for window in ids.view(3, 1024)]
        return torch.stack(losses).mean().exp().item()

    before = perplexity(plain)
    for format, size, most in [("fp8_block", 64, 1.03), ("int4", 64, 1.35), ("mxfp4", 32, 1.45)]:
        model = copy.deepcopy(plain)
        done = opir.quantize(model, format, group_size=size)
        assert (len(done.converted), list(done.skipped)) == (210, ["lm_head"])
        after = perplexity(model)
        print(f"perplexity {before:.3f} -> {after:.3f} in {done.format}")
        assert before != after < most * before
