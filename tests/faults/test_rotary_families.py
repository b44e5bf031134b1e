"""The dictionary of each rotary family in the installed transformers gives that family's own table."""

import copy
import importlib
import inspect
import re
from pathlib import Path

import pytest
import torch
import transformers

from opir import OpirError
from opir.layers import RotaryEmbedding, get_rope, rope_parameters, rotary
from tests.helpers import assert_identical

ORIGINAL = "original_max_position_embeddings"
MODELS = Path(transformers.__file__).parent / "models"
ROWS = 48


@pytest.fixture(autouse=True)
def no_table_is_kept(monkeypatch):
    monkeypatch.setattr(rotary, "_SHARED", {})


def rotary_classes(family):
    """Those that read a rotary dictionary."""
    for path in sorted((MODELS / family).glob("modeling_*.py")):
        for name, body in re.findall(
            r"^class (\w*Rotary\w*)\((.*?)(?=^\S)", path.read_text(), re.MULTILINE | re.DOTALL
        ):
            if "rope_parameters[" in body:
                yield f"transformers.models.{family}.{path.stem}", name


FAMILIES = sorted(folder.name for folder in MODELS.iterdir() if any(rotary_classes(folder.name)))


def default_configs(module, rotary_class):
    """The config that the class names, or else all those of its family that have a dictionary."""

    def within(config):
        if getattr(config, "rope_parameters", None) is not None and not config.sub_configs:
            yield config
        for value in vars(config).values():
            if isinstance(value, transformers.PreTrainedConfig):
                yield from within(value)

    named = inspect.signature(rotary_class).parameters["config"].annotation
    named = getattr(module, named) if isinstance(named, str) else named
    try:
        config = named()
    except ImportError as error:
        pytest.skip(f"its config needs another library: {error}")
    has_own = getattr(config, "rope_parameters", None) is not None
    if has_own and (not config.sub_configs or "layer_type" in inspect.signature(rotary_class).parameters):
        return [config]
    found = [part for part in within(config) if part.rope_parameters.get("rope_type") != "axial"]
    return found + [config] * (has_own and (not found or hasattr(config, "num_attention_heads")))


def own_table(layer, length=ROWS, **layer_type):
    """The family's cosines and sines for text, with one column for each pair."""
    positions = torch.arange(length)[None]
    if hasattr(layer, "mrope_section"):
        if hasattr(layer, "inv_freq") and sum(layer.mrope_section or ()) != (pairs := len(layer.inv_freq)):
            layer.mrope_section = [pairs - pairs // 3 * 2, pairs // 3, pairs // 3]  # the default fits another head
        sections = layer.mrope_section
        positions = positions.expand(len(sections) if isinstance(sections, list) else 3, 1, -1)
    try:
        result = layer(torch.zeros(1), positions, **layer_type)
    except IndexError:  # it takes a row and a column
        result = layer(torch.zeros(1), positions.expand(2, 1, -1), **layer_type)
    if isinstance(result, torch.Tensor):  # complex
        return torch.cat([result.real[0], result.imag[0]], -1)
    cos, sin = (half.reshape(length, -1) for half in result)
    half = sin.shape[1] // 2
    for first, second in ((slice(half), slice(half, None)), (slice(0, None, 2), slice(1, None, 2))):
        if torch.equal(sin[:, first], sin[:, second]):
            return torch.cat([cos[:, first], sin[:, first]], -1)
    return torch.cat([cos, sin], -1)


def head_size(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def test_the_families_are_found():
    assert len(FAMILIES) > 100 and {"llama", "ministral3", "gemma3", "qwen2_vl", "pixtral"} <= set(FAMILIES)


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_default_config(family):
    for path, name in rotary_classes(family):
        module = importlib.import_module(path)
        rotary_class = getattr(module, name)
        configs = default_configs(module, rotary_class)
        assert configs, name
        for config in configs:
            check(rotary_class, config)


def check(rotary_class, config):
    if config.rope_parameters.get("rope_type") == "axial":
        with pytest.raises(OpirError, match="its row and its column"):
            get_rope(64, max_position=ROWS, rope_parameters=config.rope_parameters)
        return
    takes = inspect.signature(rotary_class.forward).parameters
    if "position_ids" not in takes or "layer_type" in inspect.signature(rotary_class).parameters:
        # A table of patches or of times, whose layout the dictionary does not give. Its keys are still known.
        for given in [value for value in config.rope_parameters.values() if isinstance(value, dict)] or [
            config.rope_parameters
        ]:
            get_rope(64, max_position=ROWS, rope_parameters=given | {"partial_rotary_factor": None})
        return
    if made_up := not config.rope_parameters:  # the family ships no default
        config.rope_parameters = {name: {"rope_type": "default", "rope_theta": 5e4} for name in config.layer_types}
    layer = rotary_class(config)
    for layer_type in layer.rope_type if isinstance(layer.rope_type, dict) else [None]:
        given = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
        varies = layer_type and config.is_heterogeneous
        head = head_size(config.per_layer_config[config.layer_types.index(layer_type)] if varies else config)
        if head % 2:  # the family's own table is then wider than its head
            with pytest.raises(OpirError, match="can turn an even number"):
                get_rope(head, max_position=ROWS, rope_parameters=given)
            continue
        expected = own_table(layer, **({"layer_type": layer_type} if layer_type else {}))
        actual = get_rope(head, max_position=ROWS, rope_parameters=given).cos_sin_cache[:ROWS]
        if made_up:  # transformers 5.17 reorders such a family's pairs, and no dictionary says so
            actual, expected = actual.sort().values, expected.sort().values
        # A family may work in fp64 or through torch.polar. That differs by the rounding of an fp32 angle at most.
        torch.testing.assert_close(actual, expected, rtol=0, atol=ROWS * 2**-24)


LISTS = {"short_factor": [1 + i / 100 for i in range(32)], "long_factor": [1.0 + i for i in range(32)], ORIGINAL: 16}
ALPHA = {"alpha": 1000.0, "beta_fast": 32, "beta_slow": 1, "factor": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0}
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 16}
SECTIONS = {"mrope_section": [12, 10, 10]}
# Dictionaries with the keys and spellings of published checkpoints: the family, its config, and the dictionary.
CHECKPOINTS = [
    ("qwen3", "Qwen3Config", YARN | {"attn_factor": 0.8782488562869419}),
    ("ministral3", "Ministral3Config", YARN | {"max_position_embeddings": 64, "llama_4_scaling_beta": 0.1}),
    ("llama", "LlamaConfig", YARN | {"finetuned": True}),
    ("qwen2_vl", "Qwen2VLTextConfig", {"type": "mrope"} | SECTIONS),
    ("qwen2_5_vl", "Qwen2_5_VLTextConfig", YARN | {"type": "mrope", "rope_type": "yarn"} | SECTIONS),
    ("qwen3_vl", "Qwen3VLTextConfig", {"rope_type": "default", "mrope_interleaved": True} | SECTIONS),
    ("qwen3_omni_moe", "Qwen3OmniMoeTextConfig", {"type": "default", "interleaved": True} | SECTIONS),
    ("ernie4_5_vl_moe", "Ernie4_5_VLMoeTextConfig", {"type": "default", "mrope_section": [11, 11, 10]}),
    ("glm4v", "Glm4vTextConfig", {"type": "default", "mrope_section": [4, 6, 6], "partial_rotary_factor": 0.5}),
    ("hunyuan_v1_dense", "HunYuanDenseV1Config", {"type": "dynamic"} | ALPHA),
    ("hunyuan_vl", "HunYuanVLTextConfig", {"type": "xdrope", "xdrope_section": [8, 8, 8, 8]} | ALPHA),
    ("phi3", "Phi3Config", {"type": "su"} | LISTS),
    ("phi3", "Phi3Config", {"type": "yarn"} | LISTS),
    ("phimoe", "PhimoeConfig", {"type": "longrope", "short_mscale": 1.25, "long_mscale": 1.5} | LISTS),
    ("gpt_neox", "GPTNeoXConfig", {"type": "linear", "factor": 2.0, "partial_rotary_factor": 0.33}),
]


@pytest.mark.parametrize("length", [16, 64])
@pytest.mark.parametrize(("family", "config_name", "dictionary"), CHECKPOINTS, ids=[case[0] for case in CHECKPOINTS])
def test_a_checkpoints_dictionary_as_stored_and_as_transformers_reads_it(family, config_name, dictionary, length):
    stored = dictionary | {"rope_theta": 5e5}
    sizes = {"hidden_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2, "max_position_embeddings": length}
    sizes |= {ORIGINAL: 16} if family == "phi3" else {"head_dim": 64}
    path, name = next((path, name) for path, name in rotary_classes(family) if "Vision" not in name)
    config_class = getattr(importlib.import_module(path.replace("modeling_", "configuration_")), config_name)
    config = config_class(**sizes, rope_parameters=copy.deepcopy(stored))
    expected = own_table(getattr(importlib.import_module(path), name)(config), length)
    for given in (stored, config.rope_parameters):
        layer = get_rope(64, max_position=length, rope_parameters=given)
        assert_identical(layer.cos_sin_cache[:length], expected)
        assert get_rope(64, layer.rotary_dim, length, 5e5, rope_scaling=given) is layer
    assert stored == dictionary | {"rope_theta": 5e5}


def test_long_factors_that_transformers_leaves_out_are_named_and_can_be_had(caplog):
    rope_parameters._warn_of_short_factors.cache_clear()
    dictionary = {"type": "longrope", "short_mscale": 1.25, "long_mscale": 1.5} | LISTS
    get_rope(64, max_position=64, rope_parameters=dictionary)
    assert "set the type to 'su'" in caplog.text
    hinted = get_rope(64, max_position=64, rope_parameters=dictionary | {"type": "su"})
    long = get_rope(64, max_position=64, rope_parameters={"type": "longrope", "attention_factor": 1.5} | LISTS)
    assert_identical(hinted.cos_sin_cache, long.cos_sin_cache)


def test_a_share_of_a_larger_head_says_how_to_keep_the_table():
    dictionary = YARN | {"partial_rotary_factor": 0.5}
    with pytest.raises(OpirError, match="add 'rope_dim': 32"):
        RotaryEmbedding(32, 32, 64, 1e4, rope_scaling=dictionary)
    part = RotaryEmbedding(32, 32, 64, 1e4, rope_scaling=dictionary | {"rope_dim": 32})
    assert_identical(part.cos_sin_cache, get_rope(64, max_position=64, rope_parameters=dictionary).cos_sin_cache)


@pytest.mark.parametrize("tokens", [1, 5])
def test_a_position_for_each_axis_of_an_image_is_refused(tokens):
    layer, query = get_rope(64, max_position=16, rope_parameters=SECTIONS), torch.randn(tokens, 3, 64)
    with pytest.raises(OpirError, match="one position for each token"):
        layer(torch.ones(3, tokens, dtype=torch.int64), query)
    at, batch = torch.randint(16, (3, tokens)), torch.randn(3, tokens, 128)
    assert_identical(layer.forward_native(at, batch), get_rope(64, 64, 16, 10000).forward_native(at, batch))
