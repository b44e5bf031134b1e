"""Decoding with models that cache a latent, and expand it into keys and values."""

import copy

import pytest
import torch

import opir
from opir.tools.demo import relative_error
from tests.hf.models import assert_same_tokens, fast, prompts, tiny
from tests.hf.test_written_attention import providers_of

SHAPE = {"num_key_value_heads": 4, "kv_lora_rank": 64, "qk_rope_head_dim": 16, "qk_nope_head_dim": 32, "v_head_dim": 24}
MODELS = {"deepseek_v2": {"q_lora_rank": None}, "deepseek_v3": {"q_lora_rank": 32}}


def latent(family):
    return opir.hf.accelerate(tiny(family, **SHAPE, **MODELS[family], first_k_dense_replace=2))


@pytest.mark.parametrize("family", [pytest.param("deepseek_v2", marks=pytest.mark.slow), "deepseek_v3"])
def test_the_latent_gives_the_stock_loops_tokens(family, no_inductor):
    model = latent(family)
    assert_same_tokens(model, **prompts(6, 3), max_new_tokens=6)
    assert len(providers_of(model, "head_linear")) == 4
    (report,) = opir.hf.reports(model)
    assert sum(note.rule == "lift_rotary" for note in report.rewrites) == 4


@pytest.mark.gpu
@pytest.mark.parametrize("family", MODELS)
def test_one_launch_attends_and_is_as_exact_as_the_model(family):
    model = latent(family).bfloat16()
    reply = fast(model, **prompts(6), max_new_tokens=24, output_logits=True, return_dict_in_generate=True)
    assert providers_of(model, "rms_norm__apply_rotary__apply_rotary__cached_attention") == ["cuda"] * 2
    with torch.no_grad():
        rounded, exact = (m(reply.sequences[:, :-1]).logits[0, 5:] for m in (model, copy.deepcopy(model).float()))
    assert relative_error(torch.cat(reply.logits), exact) < 1.5 * relative_error(rounded, exact)
