"""Fp8Linear, and converting a model to it."""

import collections
import copy
import gc
import math
import pydoc_data.topics
import re
import weakref

import pytest
import safetensors.torch
import torch
import transformers
from torch import nn

import opir
from opir import OpirError
from opir.layers import Fp8Linear, quantize
from opir.tools.cli import main
from opir.tools.demo import relative_error
from opir.tools.explain import Explainer
from tests.helpers import DEVICE, assert_identical, randn
from tests.hf.models import usual_providers
from tests.test_models import tiny_model

FP8 = torch.float8_e4m3fn
# Each factor is rounded to 3 bits after the point, so by up to 2^-4, and by 2^-4 / sqrt(3) or less in the mean.
ONE_PRODUCT = math.sqrt(2 / 3) / 16


def mlp():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.Linear(96, 32, bias=False)).to(DEVICE, torch.bfloat16)


def tokens(*shape):
    return torch.randint(100, shape, device=DEVICE)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("rows", [(1,), (2, 40), (0,), ()])
@pytest.mark.parametrize("scale", [None, 0.02])
@torch.no_grad()
def test_a_layer_is_as_near_to_its_linear_as_fp8_allows(dtype, rows, scale):
    linear, x = nn.Linear(256, 64).to(DEVICE, dtype), randn(*rows, 256, dtype=dtype)
    linear.weight *= torch.logspace(-3, 1, 64, device=DEVICE)[:, None].to(dtype)  # one scale would not do for these
    linear.bias *= linear.weight.abs().amax(1)
    actual, expected = Fp8Linear.from_linear(linear, scale)(x), linear(x)
    assert (actual.shape, actual.dtype) == (expected.shape, dtype)
    size = linear.weight.float().norm(dim=1)
    assert not x.numel() or relative_error(actual / size, expected / size) < ONE_PRODUCT


def test_a_gradient_passes_through_eagerly_and_compiled():
    linear, x = nn.Linear(64, 32).to(DEVICE), randn(5, 64, dtype=torch.float32, requires_grad=True)
    layer = Fp8Linear.from_linear(linear)
    (expected,), (eager,), (compiled,) = (
        torch.autograd.grad(model(x).sum(), x) for model in (linear, layer, opir.compile(layer, fullgraph=True))
    )
    assert relative_error(eager, expected) < ONE_PRODUCT
    torch.testing.assert_close(compiled, eager)


@torch.no_grad()
def test_a_cast_of_the_model_and_autocast_leave_the_weights_and_scales():
    model = mlp()
    opir.quantize_fp8(model, calibration=[randn(4, 64)])
    before = copy.deepcopy(model.state_dict())
    after = model.float().state_dict()
    assert_identical(after, before | {"0.bias": before["0.bias"].float()})
    with torch.autocast(DEVICE, torch.float16):
        assert model(randn(2, 64, dtype=torch.float32)).dtype == torch.float16


def test_what_cannot_be_converted_stays_and_is_listed(caplog):
    class Reader(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = nn.Linear(16, 16)

        def forward(self, x):
            return self.inner(x.to(self.inner.weight.dtype))

    names = ["good", "hooked", "tied", "wide", "lm_head"]
    model = nn.ModuleDict({name: nn.Linear(16, 16) for name in names} | {"odd": nn.Linear(16, 7), "reader": Reader()})
    model.update({"again": model.good, "heads": nn.MultiheadAttention(16, 2), "embedding": nn.Embedding(16, 16)})
    model.hooked.register_forward_hook(lambda *_: None)
    model.embedding.weight = model.tied.weight
    model.wide.double()
    done = opir.quantize_fp8(model)
    assert done.converted == ("good", "again")
    assert model.good is model.again and isinstance(model.good, Fp8Linear)
    reasons = {"hooked": "hooks", "tied": "tied", "wide": "float32", "lm_head": "skip", "odd": "multiples of 16"}
    reasons |= {"reader.inner": "read its weight", "heads.out_proj": "may do more"}
    assert done.skipped.keys() == reasons.keys()
    for name, reason in reasons.items():
        assert isinstance(model.get_submodule(name), nn.Linear)
        assert re.search(f"{name} stays as it is: .*{reason}", caplog.text)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.used, self.experts = nn.Linear(16, 16), nn.Linear(16, 16), nn.ModuleList([nn.Linear(16, 16)])
        self.inner = nn.ModuleDict({"gate": nn.Linear(16, 16), "used": nn.Linear(16, 16)})

    def route(self, x):
        return x @ self.gate.weight.float().T @ self.inner.used.weight.float().T

    def reset(self):
        self.inner.gate.weight.zero_()

    def forward(self, x):
        return sum(self.route(x) @ self.experts[n].weight.float().T for n in range(1))


def test_a_weight_that_is_read_from_a_method_a_list_or_further_up_stays():
    model, x = Router(), torch.randn(2, 16)
    expected = model(x)
    assert opir.quantize_fp8(model).converted == ("used", "inner.gate")
    assert_identical(model(x), expected)

    # Stored state dicts have such layers in fp8.
    stored = Fp8Linear.from_linear(nn.Linear(16, 16))
    copied = copy.deepcopy(model)
    copied.load_state_dict(model.state_dict() | stored.state_dict(prefix="gate."))
    assert_identical(copied.gate(x), stored(x))
    assert type(model.gate) is nn.Linear


def test_a_model_converted_in_inference_mode_loads_and_passes_gradients():
    model, x = mlp(), randn(2, 64, requires_grad=True)
    with torch.inference_mode():
        opir.quantize_fp8(model, calibration=[x])
    model(x).sum().backward()
    assert x.grad.any()
    assert not model.load_state_dict(model.state_dict()).missing_keys


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"skip": "lm_head"}, "list of names"),
        ({"skip": ["lmhead"]}, "no module matches"),
        ({"calibration": []}, "reached no layer"),
        ({"calibration": 3}, "list of inputs"),
        ({"calibration": lambda model: model(randn(1, 64) / 0)}, "NaN or infinity"),
        ({"poison": True}, "2.weight holds NaN"),
    ],
)
def test_a_refusal_changes_nothing(options, message):
    model = mlp()
    if options.get("poison"):
        options, model[2].weight.data[3, 3] = {}, torch.nan
    layers, before = list(model), copy.deepcopy(model.state_dict())
    with pytest.raises(OpirError, match=message):
        opir.quantize_fp8(model, **options)
    assert list(model) == layers and model.training and not model[0]._forward_pre_hooks
    assert_identical(model.state_dict(), before)


def test_a_gpu_without_fp8_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA A100")
    with pytest.raises(OpirError, match=r"A100 \(sm_80\) has no fp8 .* sm_89"):
        opir.quantize_fp8(mlp()) if DEVICE == "cuda" else quantize.check_device(torch.device("cuda"))


def test_each_old_weight_is_freed_before_the_next_layer_goes_to_its_device(monkeypatch):
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(4))).to(DEVICE)
    old, alive, install = [weakref.ref(layer.weight) for layer in model], [], quantize._install

    def counting(model, names, layer):
        alive.append((sum(weight() is not None for weight in old), layer.weight.device.type))
        return install(model, names, layer)

    monkeypatch.setattr(quantize, "_install", counting)
    gc.disable()
    try:
        opir.quantize_fp8(model, calibration=[torch.ones(1, 16, device=DEVICE)])
    finally:
        gc.enable()
    assert alive == [(count, "cpu") for count in (4, 3, 2, 1)]
    assert {parameter.device.type for parameter in model.parameters()} == {DEVICE}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("target_is_static", [False, True])
@torch.no_grad()
def test_the_state_dict_goes_through_safetensors_exactly(tmp_path, static, target_is_static):
    source, target, ids = tiny_model("qwen2"), tiny_model("qwen2"), tokens(2, 7)
    opir.quantize_fp8(source, calibration=[ids] if static else None)
    opir.quantize_fp8(target, calibration=[{"input_ids": ids[:1]}] if target_is_static else None)
    safetensors.torch.save_file(source.state_dict(), tmp_path / "model.safetensors")
    target.load_state_dict(safetensors.torch.load_file(tmp_path / "model.safetensors"))
    assert_identical(dict(target.state_dict()), dict(source.state_dict()))
    assert_identical(target(ids).logits, source(ids).logits)
    attention = target.model.layers[0].self_attn
    assert attention.q_proj.input_scale is attention.v_proj.input_scale


def test_the_first_stored_format_loads():
    """These keys, shapes and dtypes are what users have on disk."""
    layer = Fp8Linear(16, 16)
    weight, scales = (2 * torch.eye(16)).to(FP8), torch.arange(16.0)[:, None]
    layer.load_state_dict(
        {"weight": weight, "weight_scale": scales, "bias": torch.ones(16), "input_scale": torch.ones(1)}
    )
    assert layer(torch.full((16,), 1000.0)).tolist() == [448 * 2 * n + 1 for n in range(16)]


def test_weights_of_another_kind_or_shape_are_refused_before_any_is_loaded():
    plain, model, partly = mlp(), mlp(), mlp()
    opir.quantize_fp8(model)
    opir.quantize_fp8(partly, skip=["2"])
    for target, source in ((model, plain), (model, partly), (partly, model)):
        before = copy.deepcopy(target.state_dict())
        with pytest.raises(OpirError, match="same skip"):
            target.load_state_dict(source.state_dict(), strict=False)
        assert_identical(target.state_dict(), before)
    before = copy.deepcopy(model.state_dict())
    for key in ("2.weight", "2.weight_scale", "2.input_scale"):
        wrong = {"0.bias": before["0.bias"] + 1, key: torch.ones(2).to(before.get(key, torch.ones(1)).dtype)}
        with pytest.raises(OpirError, match=rf"{key} is saved with the shape \(2,\)"):
            model.load_state_dict(before | wrong)
        assert_identical(model.state_dict(), before)


@pytest.mark.parametrize("quant", ["dynamic_quant", "static_quant"])
@torch.no_grad()
@pytest.mark.slow
def test_siblings_share_one_quantisation_which_fuses_with_what_is_before_it(quant):
    model, ids = tiny_model("llama"), tokens(2, 20)
    exact = model(ids).logits
    opir.quantize_fp8(model, calibration=[ids] if quant == "static_quant" else None)
    compiled = opir.compile(model.cpu().to(DEVICE), fullgraph=True)
    errors = [relative_error(run(ids, use_cache=False).logits, exact) for run in (compiled, model)]
    assert errors[0] < 1.25 * errors[1]
    (report,) = opir.reports(compiled)
    assert collections.Counter(s.op for s in report.selections if "quant" in s.op or s.op == "scaled_linear") == {
        f"rms_norm__{quant}": 1,
        f"fused_add_rms_norm__{quant}": 3,
        f"silu_and_mul__{quant}": 2,
        quant: 2,
        "scaled_linear": 14,
    }
    assert sum(note.rule == "share_quantisation" for note in report.rewrites) == 6


@pytest.mark.filterwarnings("error:opir leaves this call")
@usual_providers
def test_accelerate_takes_a_converted_model(monkeypatch):
    if DEVICE == "cpu":  # the test above takes these layers through Inductor
        monkeypatch.setattr(opir.Backend, "_compile", Explainer._compile)
    model, ids = tiny_model("llama", num_hidden_layers=1), tokens(1, 5)
    opir.quantize_fp8(model)
    options = {"min_new_tokens": 2, "max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    stock = model.generate(ids, **options)
    fast = opir.hf.accelerate(model).generate(ids, **options)
    assert relative_error(fast.logits[1], stock.logits[1]) < ONE_PRODUCT
    assert "scaled_linear" in str(opir.hf.reports(model)[0])


@pytest.mark.slow
def test_bench_times_the_converted_model_too_in_plain_pytorch(capsys, monkeypatch):
    real, graphs = torch.compile, []

    def record(graph, inputs):
        graphs.append(graph.code)
        return graph.forward

    if DEVICE == "cpu":  # Inductor would take a minute
        monkeypatch.setattr(torch, "compile", lambda forward, backend, **more: real(forward, backend=record, **more))
    assert main(["bench", "tiny", "--context", "16", "--steps", "2", "--only", "compile", "--fp8"]) == 0
    plain, converted = (line.split() for line in capsys.readouterr().out.splitlines()[-2:])
    assert converted[:2] == ["compile", "fp8"]
    assert float(plain[-1]) < float(converted[-1]) < 4 * ONE_PRODUCT
    if DEVICE == "cpu":
        assert ["float8" in code for code in graphs] == [False, True]
        assert "torch.ops.opir" not in graphs[1]


@pytest.mark.download
@torch.no_grad()
def test_the_perplexity_of_the_real_smollm2_rises_by_under_3_percent(native):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    text = " ".join(" ".join(pydoc_data.topics.topics[topic] for topic in ("objects", "execmodel", "types")).split())
    ids = transformers.AutoTokenizer.from_pretrained(name)(text[:30000], return_tensors="pt").input_ids[0, :3072]

    def perplexity():
        losses = [model(window[None], labels=window[None]).loss for window in ids.view(3, 1024)]
        return torch.stack(losses).mean().exp().item()

    before = perplexity()
    assert len(opir.quantize_fp8(model).converted) == 210
    after = perplexity()
    print(f"perplexity {before:.3f} -> {after:.3f}")
    assert before != after < 1.03 * before


def test_a_converted_layer_is_no_nn_linear_and_still_takes_an_adapter():
    peft = pytest.importorskip("peft")
    model, x = nn.Sequential(nn.Linear(32, 16)), torch.randn(2, 32)
    opir.quantize_fp8(model)
    assert type(model[0]) is Fp8Linear and not isinstance(model[0], nn.Linear)
    before = model(x)
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"], init_lora_weights=False, lora_alpha=8))
    added = model[0].lora_B["default"](model[0].lora_A["default"](x))
    assert added.any()
    torch.testing.assert_close(adapted(x), before + added)


def test_a_second_adapter_finds_layers_that_were_converted_beneath_the_first():
    peft = pytest.importorskip("peft")
    model = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 16))
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["0"]))
    opir.quantize_fp8(model)
    adapted.add_adapter("second", peft.LoraConfig(target_modules=["1"]))
    assert isinstance(model[1].base_layer, Fp8Linear) and list(model[1].lora_A) == ["second"]
