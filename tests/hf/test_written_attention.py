"""Decoding with models that write their attention out, with a soft cap, sinks or a complex rotary."""

import copy

import pytest
import torch

import opir
from opir.tools.demo import relative_error
from tests.hf.models import assert_same_tokens, fast, prompts, tiny

WINDOW = {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
# Each token takes all the experts, so that rounding cannot change the choice.
EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
MODELS = {
    "gemma2": WINDOW | {"attn_logit_softcapping": 0.5},
    "gpt_oss": WINDOW | EXPERTS | {"max_position_embeddings": 131072},
    "llama4_text": EXPERTS | {"intermediate_size_mlp": 64, "attention_chunk_size": 64},
}


def written_out(family):
    model = tiny(family, **MODELS[family])
    model.set_attn_implementation("eager")
    return opir.hf.accelerate(model)


def providers_of(model, op):
    (report,) = opir.hf.reports(model)
    return [name for found, nodes in report.selected_impls.items() if op in found for name in nodes.values()]


@pytest.mark.parametrize("family", MODELS)
def test_the_op_gives_the_stock_loops_tokens(family, no_inductor):
    model = written_out(family)
    assert_same_tokens(model, **prompts(6, 3), max_new_tokens=8)
    assert len(providers_of(model, "attention")) == 2
    assert providers_of(model, "apply_rotary")


@pytest.mark.gpu
@pytest.mark.parametrize("family", MODELS)
def test_cuda_serves_it_and_is_as_exact_as_the_model(family):
    model = written_out(family).bfloat16()
    reply = fast(model, **prompts(6), max_new_tokens=24, output_logits=True, return_dict_in_generate=True)
    assert providers_of(model, "attention") == ["cuda"] * 2
    with torch.no_grad():
        rounded, exact = (m(reply.sequences[:, :-1]).logits[0, 5:] for m in (model, copy.deepcopy(model).float()))
    assert relative_error(torch.cat(reply.logits), exact) < 1.5 * relative_error(rounded, exact)
