"""The rotary layer's table: no scaling is dropped, no feed changes it, and its angles are fp32 however it is made."""

import copy
import functools
import pickle

import pytest
import torch
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS, RopeParameters
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from opir import OpirError
from opir.layers import RotaryEmbedding, get_rope
from tests.helpers import DEVICE, DTYPES, assert_identical, randn

ORIGINAL = "original_max_position_embeddings"
LLAMA3 = {"type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, ORIGINAL: 8192}
YARN = {"type": "yarn", "factor": 5.0, ORIGINAL: 64}
LONGROPE = {
    "type": "longrope",
    "short_factor": [1 + i / 100 for i in range(32)],
    "long_factor": [1.0 + i for i in range(32)],
    ORIGINAL: 16,
}
# The dictionary, `max_position`, and the rows that they make. Each type has a case under its own name.
SCALINGS = {
    "default": ({"type": "default"}, 320, 320),
    "linear": ({"type": "linear", "factor": 2.5}, 128, 320),
    "dynamic": ({"type": "dynamic", "factor": 4.0}, 80, 320),
    "llama3": (LLAMA3, 320, 320),
    "yarn": (YARN, 64, 320),
    "longrope": (LONGROPE, 320, 320),
    "proportional": ({"type": "proportional", "partial_rotary_factor": 0.25}, 320, 320),
    "linear-partial": ({"type": "linear", "factor": 3, "partial_rotary_factor": 0.5}, 16, 48),
    "dynamic-partial": ({"type": "dynamic", "factor": 2.0, "partial_rotary_factor": 0.25}, 16, 32),
    "dynamic-original": ({"type": "dynamic", "factor": 2.0, ORIGINAL: 8}, 16, 32),
    "llama3-other": (LLAMA3 | {"factor": 6, "low_freq_factor": 2.0, "high_freq_factor": 9.0, ORIGINAL: 100}, 64, 64),
    "llama3-no-ramp": (LLAMA3 | {"high_freq_factor": 1.0}, 64, 64),
    "yarn-no-factor": (YARN | {"factor": None}, 192, 192),
    "yarn-no-original": ({"type": "yarn", "factor": 3.0}, 64, 192),
    "yarn-betas": (YARN | {"beta_fast": 4, "beta_slow": 2}, 320, 320),
    "yarn-mscales": (YARN | {"mscale": 1.0, "mscale_all_dim": 0.707}, 320, 320),
    "yarn-one-mscale": (YARN | {"mscale": 0.707}, 320, 320),
    "yarn-attention": (YARN | {"attention_factor": 1.5, "mscale": 1.0, "mscale_all_dim": 0.707}, 320, 320),
    "yarn-untruncated": (YARN | {"truncate": False}, 320, 320),
    "yarn-nulls": (YARN | dict.fromkeys(["truncate", "beta_fast", "attention_factor", "mscale"]), 320, 320),
    "yarn-partial": (YARN | {"partial_rotary_factor": 0.75}, 320, 320),
    "longrope-short": (LONGROPE, 16, 16),
    "longrope-factor": (LONGROPE | {"factor": 3.0}, 17, 17),
    "longrope-attention": (LONGROPE | {"attention_factor": 1.25}, 64, 64),
    "proportional-factor": ({"type": "proportional", "factor": 3.0, "partial_rotary_factor": 0.3}, 64, 64),
}
each_type = pytest.mark.parametrize("name", [name for name in SCALINGS if "-" not in name])


def sizes(name):
    scaling, max_position, _ = SCALINGS[name]
    share = 1 if scaling["type"] == "proportional" else scaling.get("partial_rotary_factor", 1)
    return 64, int(64 * share), max_position, 10000.0


def own(name, dtype=None):
    return RotaryEmbedding(*sizes(name), dtype=dtype, rope_scaling=SCALINGS[name][0])


def shared(name, dtype=None):
    return get_rope(*sizes(name), rope_scaling=SCALINGS[name][0], dtype=dtype)


def config_of(name):
    scaling, max_position, _ = SCALINGS[name]
    parameters = scaling | {"rope_theta": 10000.0}
    return transformers.LlamaConfig(head_dim=64, max_position_embeddings=max_position, rope_parameters=parameters)


def of_transformers(name, length):
    """The table that a model uses for a sequence of this length."""
    config, kind = config_of(name), SCALINGS[name][0]["type"]
    if kind == "default":
        frequencies, magnitude = LlamaRotaryEmbedding(config).inv_freq, 1
    else:
        frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, seq_len=length)
    angles = torch.arange(length)[:, None] * frequencies
    return torch.cat([angles.cos(), angles.sin()], -1) * magnitude


@pytest.mark.parametrize("name", SCALINGS)
def test_scaling_dropped_each_table_is_that_of_transformers(name):
    scaling, _, rows = SCALINGS[name]
    layer = shared(name)
    assert_identical(layer.cos_sin_cache, of_transformers(name, rows))
    respelled = {"rope_type" if key == "type" else key: value for key, value in scaling.items()}
    assert get_rope(*sizes(name), rope_scaling=respelled) is layer
    from_config = RotaryEmbedding(*sizes(name), rope_scaling=config_of(name).rope_parameters)
    assert_identical(from_config.cos_sin_cache, layer.cos_sin_cache)


def test_scaling_dropped_the_cases_cover_what_transformers_knows():
    assert set(ROPE_INIT_FUNCTIONS) <= set(SCALINGS)
    tried = {key for name in SCALINGS for key in config_of(name).rope_parameters}
    assert set(RopeParameters.__annotations__) - tried <= {"mrope_section"}  # test_rotary_families.py has it


@pytest.mark.parametrize("spelling", ["type", "rope_type"])
def test_scaling_dropped_llama3_frequencies(spelling):
    sines = get_rope(64, 64, 2, 500000, True, LLAMA3 | {"type": None, spelling: "llama3"}).cos_sin_cache[1, 32:]
    assert sines.asin()[[14, 16, 31]].tolist() == pytest.approx([3.21145e-3, 4.29557e-4, 9.41831e-8], rel=1e-5)


@pytest.mark.parametrize(("max_position", "magnitude"), [(16, 1.25), (17, 1.5)])
def test_scaling_dropped_phis_old_name_and_magnitudes(max_position, magnitude):
    scaling = LONGROPE | {"type": "su", "short_mscale": 1.25, "long_mscale": 1.5}
    assert get_rope(64, 64, max_position, 10000, True, scaling).cos_sin_cache[0, 0] == magnitude


@pytest.mark.parametrize(
    ("scaling", "message"),
    [
        ({"type": "yarm", "factor": 2}, "unknown type 'yarm'. The types are: .*yarn"),
        ({"factor": 2}, "'default' does not know 'factor'"),
        ({"type": "deepseek_yarn", "factor": 2}, "unknown type 'deepseek_yarn'"),
        ({"type": "axial"}, "its row and its column"),
        ({"type": "default", "mrope_section": 3}, "list of sizes"),
        ({"type": "default", "interleaved": True}, "does not know 'interleaved'"),
        ({"type": "linear", "factor": 1, "alpha": 1000}, "does not know 'alpha'"),
        ({"type": "dynamic", "factor": 2, "mscale": 2}, "does not know 'mscale'"),
        ({"type": "dynamic"}, "'factor' or 'alpha'"),
        ({"type": "yarn", "factor": 2, "extrapolation_factor": 2}, "does not know 'extrapolation_factor'"),
        ({"type": "default", "partial_rotary_factor": 4.0}, "turns 64 columns"),
        ({"type": "linear", "rope_type": "yarn", "factor": 2}, "'rope_type' or 'type' alone"),
        ({"full": {"type": "linear", "factor": 2}, "sliding": {}}, "each type of layer: 'full', 'sliding'"),
        ({"type": "linear"}, "needs 'factor'"),
        ({"type": "linear", "factor": "2"}, "positive number"),
        ({"type": "linear", "factor": 0}, "positive number"),
        ({"type": "dynamic", "factor": [2]}, "one positive number"),
        ({"type": "default", "rope_theta": 5.0}, "Pass that as base"),
        ({"type": "default", "partial_rotary_factor": 0.25}, "Pass rotary_dim=4"),
        ({"type": "default", "partial_rotary_factor": "0.5"}, "one positive number"),
        ({"type": "proportional", "partial_rotary_factor": 0.5}, "Pass rotary_dim=16"),
        (LONGROPE, "needs 4 of each"),
        (LONGROPE | {ORIGINAL: None}, "top level"),
        ("linear", "the dictionary from config.json"),
    ],
)
def test_scaling_dropped_what_cannot_be_honoured_is_refused(scaling, message):
    for make in (get_rope, RotaryEmbedding):
        with pytest.raises(OpirError, match=message) as refusal:
            make(16, 8, 16, 10000, rope_scaling=scaling)
        assert "Did you mean" not in str(refusal.value)  # a key or a type that looks alike makes another table


@each_type
def test_length_dependent_scaling_no_feed_changes_a_result(name):
    rope, at, query = own(name).to(DEVICE), torch.arange(320, device=DEVICE), randn(320, 64)
    for length in (10, 20, 320):  # before and past the lengths at which transformers changes its table
        halves = [rope.forward_native(at[part], query[part])[0] for part in (slice(5), slice(5, length))]
        assert_identical(torch.cat(halves), rope.forward_native(at, query)[0][:length])


@pytest.mark.parametrize("name", ["dynamic", "longrope"])
def test_length_dependent_scaling_a_short_sequence_gets_the_table_of_the_longest(name):
    start = own(name).cos_sin_cache[:10]
    assert_identical(start, of_transformers(name, 320)[:10])
    assert not torch.allclose(start, of_transformers(name, 10), atol=0.1)


def under_default(make, dtype):
    torch.set_default_dtype(dtype)
    try:
        return make()
    finally:
        torch.set_default_dtype(torch.float32)


def under_autocast(make, dtype):
    with torch.autocast("cpu", torch.bfloat16):
        return make(dtype)


def on_meta(make, dtype):
    with torch.device("meta"):
        return make(dtype)


WAYS = {
    "default dtype": under_default,
    "autocast": under_autocast,
    "cast from fp32": lambda make, dtype: make(torch.float32).to(dtype),
    "cast from bf16": lambda make, dtype: make(torch.bfloat16).to(dtype),
    "cast in a model": lambda make, dtype: torch.nn.Sequential(make(torch.float16)).bfloat16().type(dtype)[0],
    "cast of a copy": lambda make, dtype: pickle.loads(pickle.dumps(copy.deepcopy(make(torch.bfloat16)))).to(dtype),
    "cast under autocast": lambda make, dtype: under_autocast(make(torch.float16).to, dtype),
    "moved and cast": lambda make, dtype: make(torch.bfloat16).to(DEVICE).to("cpu", dtype),
    "from meta": lambda make, dtype: on_meta(make, torch.bfloat16).to(dtype).to_empty(device="cpu"),
    "emptied": lambda make, dtype: make(dtype).to_empty(device="cpu"),
}


@each_type
@pytest.mark.parametrize("way", WAYS)
def test_table_in_low_precision_is_rounded_once(name, way):
    exact = own(name, torch.float32).cos_sin_cache
    for make in (own, shared):
        for dtype in DTYPES:
            layer = WAYS[way](functools.partial(make, name), dtype)
            assert layer.dtype == dtype
            assert_identical(layer.cos_sin_cache, exact.to(dtype))


def test_table_in_low_precision_keeps_positions_that_bf16_cannot_hold():
    with torch.autocast("cpu"):
        layer = under_default(lambda: RotaryEmbedding(8, 8, 8192, 10000), torch.bfloat16)
    at = torch.tensor([256, 257, 8191])
    assert_identical(layer.cos_sin_cache[at, 0], at.double().cos().bfloat16())


@pytest.mark.usefixtures("native")
@pytest.mark.parametrize("change", [torch.bfloat16, "meta"], ids=str)
def test_table_in_low_precision_does_not_reach_the_others_that_share_the_layer(change):
    at, query = torch.arange(320), torch.randn(320, 64)
    layer = shared("yarn")
    expected = layer.forward_native(at, query)
    assert torch.nn.Sequential(shared("yarn")).to(change)[0] is layer
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    for run in (layer.forward_native, compiled, shared("yarn").forward_native):
        assert_identical(run(at, query.clone()), expected)
    assert shared("yarn").cos_sin_cache.dtype == torch.float32


def test_a_table_of_the_users_own_survives_a_cast():
    layer = own("default")
    expected = layer.cos_sin_cache.mul_(2).bfloat16()
    assert_identical(layer.bfloat16().cos_sin_cache, expected)


def test_a_table_left_on_the_meta_device_says_how_to_fill_it():
    with pytest.raises(OpirError, match="to_empty"):
        on_meta(functools.partial(own, "default"), None)(torch.arange(2), torch.ones(2, 64))
