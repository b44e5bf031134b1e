import itertools

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from opir import OpirError
from opir.layers import RotaryEmbedding, get_rope
from tests.helpers import DEVICE, assert_identical, randn

LLAMA3 = {"factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + i / 100 for i in range(32)],
    "long_factor": [1.0 + i for i in range(32)],
    "original_max_position_embeddings": 16,
}
LAYOUTS = {
    "flat": lambda *tokens: randn(*tokens, 17 * 80),
    "by_head": lambda *tokens: randn(*tokens, 17, 80),
    "padded": lambda *tokens: randn(*tokens, 17, 144)[..., :80],
}


@pytest.mark.parametrize("with_key", [True, False])
@pytest.mark.parametrize("tokens", [(7,), (5, 11), pytest.param((5, 8192), marks=pytest.mark.gpu)], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_forward_rotates_in_place_as_forward_native_does(provider, layout, tokens, with_key):
    rope = RotaryEmbedding(80, 32, 8192, 10000, True, torch.bfloat16).to(DEVICE)
    at, query = torch.randint(8192, tokens, device=DEVICE), LAYOUTS[layout](*tokens)
    key, before = LAYOUTS[layout](*tokens) if with_key else None, query.clone()
    expected = rope.forward_native(at, query, key)
    assert_identical(query, before)
    result = rope(at, query, key)
    assert result[0] is query
    assert result[1] is key
    assert_identical(result, expected)


@pytest.mark.gpu
def test_forward_is_one_kernel_on_slices_of_one_projection(kernel):
    rope = get_rope(64, 64, 16, 10000, dtype=torch.bfloat16)
    at, qkv = torch.arange(5, device=DEVICE), randn(5, 1024)
    query, key, _ = qkv.split([512, 256, 256], -1)
    expected = torch.cat([*rope.forward_native(at, query, key), qkv[:, 768:]], -1)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        rope(at, query, key)
        torch.cuda.synchronize()
    launched = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert launched == ["opir_rotary_embedding"]
    assert_identical(qkv, expected)


@pytest.mark.parametrize("flat", [True, False])
def test_offsets_pick_among_stacked_linear_tables(provider, flat):
    def linear(factor):
        return get_rope(16, 16, 8, 10000, rope_scaling={"rope_type": "linear", "factor": factor}, dtype=torch.float32)

    stacked = linear((1, 2, 4))
    assert (stacked.scaling_factor_to_offset, len(stacked.cos_sin_cache)) == ({1: 0, 2: 8, 4: 24}, 56)
    at, query = torch.randint(8, (3, 5), device=DEVICE), randn(3, 5, 32)
    offsets = torch.tensor([0, 8, 24], device=DEVICE)[:, None].expand(3, 5)
    expected = torch.stack([linear(f).forward_native(at[n], query[n])[0] for n, f in enumerate((1, 2, 4))])
    assert_identical(
        stacked(at.flatten() if flat else at, query, None, offsets.flatten() if flat else offsets)[0], expected
    )
    with pytest.raises(OpirError, match="5 offsets for 15 positions"):
        stacked(at, query, None, offsets[0])


@pytest.mark.parametrize(
    ("scaling", "max_position", "rows"),
    [
        ({"type": "linear", "factor": 2.5}, 64, 160),
        ({"type": "dynamic", "factor": 4.0}, 64, 256),
        ({"rope_type": "llama3", **LLAMA3}, 9000, 9000),
        ({"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}, 512, 2048),
        (
            {
                "type": "yarn",
                "factor": 40,
                "original_max_position_embeddings": 64,
                "mscale": 1.0,
                "mscale_all_dim": 0.707,
                "beta_fast": 4,
            },
            2560,
            2560,
        ),
        (
            {
                "rope_type": "yarn",
                "factor": 8.0,
                "original_max_position_embeddings": 256,
                "truncate": False,
                "attention_factor": 1.5,
            },
            2048,
            2048,
        ),
        (LONGROPE, 128, 128),
        (LONGROPE, 16, 16),
    ],
)
def test_a_scaled_table_is_that_of_transformers_at_the_longest_length(scaling, max_position, rows):
    config = transformers.LlamaConfig(
        head_dim=64, max_position_embeddings=max_position, rope_parameters={**scaling, "rope_theta": 10000.0}
    )
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[config.rope_parameters["rope_type"]](config, "cpu", seq_len=rows)
    angles = torch.arange(rows)[:, None] * frequencies
    table = get_rope(64, 64, max_position, 10000, True, scaling, torch.float32).cos_sin_cache
    # An angle near `rows` has this much rounding in fp32.
    torch.testing.assert_close(
        table, torch.cat([angles.cos(), angles.sin()], -1) * magnitude, rtol=0, atol=rows * 2**-22
    )
    assert get_rope(64, 64, max_position, 10000, True, config.rope_parameters, torch.float32).cos_sin_cache is table


@pytest.mark.parametrize("spelling", ["type", "rope_type"])
def test_llama3_frequencies(spelling):
    sines = get_rope(64, 64, 2, 500000, True, {spelling: "llama3", **LLAMA3}, torch.float32).cos_sin_cache[1, 32:]
    assert sines.asin()[[14, 16, 31]].tolist() == pytest.approx([3.21145e-3, 4.29557e-4, 9.41831e-8], rel=1e-5)


def test_how_tokens_are_fed_does_not_change_the_table():
    rope, at, query = get_rope(64, 64, 128, 10000, True, LONGROPE), torch.arange(20), torch.randn(20, 64)
    halves = [rope.forward_native(at[part], query[part])[0] for part in (slice(10), slice(10, 20))]
    assert_identical(torch.cat(halves), rope.forward_native(at, query)[0])


def test_angles_are_fp32_whatever_the_ambient_dtype():
    expected = RotaryEmbedding(8, 8, 8192, 10000, True, torch.float32).cos_sin_cache.bfloat16()
    torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast("cpu"):
            assert_identical(RotaryEmbedding(8, 8, 8192, 10000).cos_sin_cache, expected)
    finally:
        torch.set_default_dtype(torch.float32)
    assert expected[257, 0].item() == pytest.approx(0.8195, abs=4e-3)


def test_get_rope_shares_a_layer_between_equal_settings_alone():
    scalings = (None, {"rope_type": "linear", "factor": (1,)}, {"rope_type": "dynamic", "factor": 1})
    choices = (
        (64, 80, 128),
        (32, 64),
        (123, 1234, 12),
        (1e4, 1e6),
        (True, False),
        scalings,
        (torch.float16, torch.bfloat16, torch.float32),
    )
    settings = list(itertools.product(*choices))
    identities = [id(get_rope(*setting)) for setting in settings]
    assert len(set(identities)) == len(settings) == 648
    assert [id(get_rope(*setting)) for setting in settings] == identities
    assert all(buffer.dtype == setting[-1] for setting in settings for buffer in get_rope(*setting).buffers())
    assert get_rope(8, 8, 4, 10, True, {"type": "linear", "factor": [2]}) is get_rope(
        8, 8, 4, 10.0, True, {"factor": (2.0,), "rope_type": "linear"}
    )


def test_casting_a_shared_layer_does_not_reach_the_next_caller():
    expected = get_rope(8, 8, 5, 10).cos_sin_cache
    for cast in (lambda rope: rope.half(), lambda rope: rope.bfloat16().float(), lambda rope: rope.to("meta")):
        cast(get_rope(8, 8, 5, 10))
        assert_identical(get_rope(8, 8, 5, 10).cos_sin_cache, expected)


@pytest.mark.parametrize(
    ("rotary_dim", "scaling", "message"),
    [
        (5, None, "even number"),
        (10, None, "from 2 to the head size"),
        (8, {"type": "yarm", "factor": 2}, "Did you mean 'yarn'"),
        (8, {"factor": 2}, "'default' does not know 'factor'"),
        (8, {"type": "default", "mrope_section": [1, 1, 2]}, "mrope_section"),
        (8, {"type": "yarn", "factor": 2, "attn_factor": 2}, "Did you mean 'attention_factor'"),
        (8, {"type": "linear", "rope_type": "yarn", "factor": 2}, "'rope_type' or 'type' alone"),
        (8, {"type": "linear"}, "needs 'factor'"),
        (8, {"type": "linear", "factor": "2"}, "positive number"),
        (8, {"type": "linear", "factor": 0}, "positive number"),
        (8, {"type": "dynamic", "factor": [2]}, "one positive number"),
        (8, {"type": "default", "rope_theta": 5.0}, "Pass that as base"),
        (8, {"type": "default", "partial_rotary_factor": 0.5}, "Pass rotary_dim=4"),
        (8, LONGROPE, "needs 4 of each"),
        (8, LONGROPE | {"original_max_position_embeddings": None}, "top level"),
        (8, "linear", "the dictionary from config.json"),
    ],
)
def test_bad_settings(rotary_dim, scaling, message):
    with pytest.raises(OpirError, match=message):
        get_rope(8, rotary_dim, 16, 10000, True, scaling)
