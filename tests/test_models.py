"""Unmodified Hugging Face models."""

import collections
import copy

import pytest
import torch
import transformers

import opir
from opir.lowering import LiftPass
from opir.tools.demo import relative_error
from tests.helpers import DEVICE, assert_identical, run_passes

TINY = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": 100,
    "pad_token_id": 0,
}


def tiny_model(family, **settings):
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **TINY | settings))
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data.uniform_(0.5, 1.5)
    return model.to(DEVICE, torch.bfloat16).eval()


def counts(selected):
    """Nodes for each kind of op."""
    found = collections.Counter()
    for name, nodes in selected.items():
        found["norms"] += name.count("rms_norm") * len(nodes)
        found["gated"] += name.count("_and_mul") * len(nodes)
    return found["norms"], found["gated"]


@pytest.mark.parametrize(("family", "norms"), [("llama", 5), ("olmo2", 9), ("gemma2", 9), ("qwen3", 9), ("phi3", 5)])
@torch.no_grad()
def test_every_norm_and_mlp_is_lifted_with_the_same_logits(native, family, norms):
    model, tokens = tiny_model(family), torch.randint(100, (2, 7), device=DEVICE)
    lowering = opir.lowering.LoweringPass()
    result, _ = run_passes(model, [LiftPass(), lowering], tokens, use_cache=False)
    assert counts(lowering.selected_impls) == (norms, 2)
    assert_identical(result.logits, model(tokens, use_cache=False).logits)


@torch.no_grad()
def test_t5(native):
    config = transformers.T5Config(
        d_model=32, d_kv=8, d_ff=48, num_layers=2, num_heads=4, feed_forward_proj="gated-gelu"
    )
    model = transformers.T5EncoderModel(config).to(DEVICE).eval()
    report = opir.explain(model, torch.randint(100, (2, 7), device=DEVICE))
    assert counts(report.selected_impls) == (5, 2)


@torch.no_grad()
def check_logits(model, tokens):
    """Compile `model`, hold its logits against an fp32 run, and return its providers."""
    exact = copy.deepcopy(model).float()(tokens, use_cache=False).logits
    compiled = torch.compile(model, backend="opir", fullgraph=True)
    error = relative_error(compiled(tokens, use_cache=False).logits, exact)
    assert error <= 1.25 * relative_error(model(tokens, use_cache=False).logits, exact)
    return opir.selected_impls(compiled)


@pytest.mark.download
def test_the_real_smollm2(native):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    text = "The capital of France is Paris, and the river that runs through it is called the Seine."
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    assert counts(check_logits(model, tokens)) == (61, 30)


@pytest.mark.gpu
def test_a_llama_of_the_1b_shape_runs_on_the_kernels(kernel):
    shape = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32}
    with torch.device("cuda"):
        model = tiny_model("llama", **shape, num_key_value_heads=8, head_dim=64, vocab_size=128256)
    selected = check_logits(model, torch.randint(128256, (2, 64), device="cuda"))
    assert counts(selected) == (33, 16)
    assert {provider for nodes in selected.values() for provider in nodes.values()} == {kernel}
