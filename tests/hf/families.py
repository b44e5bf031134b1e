"""Tiny models of the architectures that people use most, with random weights.

`NAMES` lists them all, and `INSTALLED` those that this release of transformers has. Every window and chunk is `WINDOW`
tokens long, so a `prompt` is already past it.
"""

import copy

import attrs
import pytest
import torch
import transformers

from tests.helpers import DEVICE

WINDOW = 8
PROMPT_LENGTH = 12
_VOCABULARY, _WIDTH = 320, 128
_PICTURE, _VIDEO, _PICTURE_START, _PICTURE_END = 300, 301, 302, 303
_PATCH = 14


@attrs.frozen
class Family:
    """An architecture: transformers' `model_type`, and the settings that make it tiny."""

    model_type: str
    settings: dict

    @property
    def takes_pictures(self):
        return "vision_config" in self.settings


def _without(settings, name):
    return {key: value for key, value in settings.items() if key != name}


_TOKENS = {"vocab_size": _VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_LAYERS = _TOKENS | {"hidden_size": _WIDTH, "num_hidden_layers": 2, "num_attention_heads": 4}
_DENSE = _LAYERS | {"intermediate_size": 256, "num_key_value_heads": 2, "max_position_embeddings": 4096}
_HEADS = _DENSE | {"head_dim": 32}
_SLIDING = {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
_SHARED_KEYS = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "sliding_window": WINDOW,
    "layer_types": _SLIDING["layer_types"] * 2,
    "vocab_size_per_layer_input": _VOCABULARY,
    "hidden_size_per_layer_input": 16,
}
_TOP_TWO = {"num_experts_per_tok": 2}
_NARROW_EXPERTS = _TOP_TWO | {"moe_intermediate_size": 64}
_GROUPED_EXPERTS = _NARROW_EXPERTS | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
_LATENT = {
    "num_key_value_heads": 4,
    "kv_lora_rank": 32,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 16,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
_RECURRENT = {"layer_types": ["linear_attention", "full_attention"]}
_DELTA_NET = _RECURRENT | {
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
_MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 8}
_NEMOTRON = {
    "ssm_state_size": 16,
    "mamba_num_heads": 8,
    "mamba_head_dim": 32,
    "n_groups": 1,
    "chunk_size": 8,
    "moe_intermediate_size": 64,
    "moe_shared_expert_intermediate_size": 64,
}
_LLAMA4 = {
    "intermediate_size_mlp": 256,
    "num_local_experts": 4,
    "attention_chunk_size": WINDOW,
    "no_rope_layer_interval": 2,
    "floor_scale": 4,
}

_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 1024,
}
_PARTIAL_ROPE = {"original_max_position_embeddings": 4096, "partial_rotary_factor": 0.75}
_LONG_ROPE = _PARTIAL_ROPE | {
    "max_position_embeddings": 131072,
    "rope_parameters": _PARTIAL_ROPE
    | {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 12, "long_factor": [2.0] * 12},
}
_THREE_AXES = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}

_TOWER = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 2 * _PATCH,
    "patch_size": _PATCH,
}


def _with_tower(model_type, text, tower, **settings):
    parts = {"text_config": text, "vision_config": _TOWER | tower, "image_token_index": _PICTURE}
    return Family(model_type, parts | settings)


def _with_qwen_tower(model_type, text, **tower):
    sizes = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": _WIDTH}
    settings = {
        "text_config": text | _THREE_AXES,
        "vision_config": sizes | {"patch_size": _PATCH} | tower,
        "image_token_id": _PICTURE,
        "video_token_id": _VIDEO,
        "vision_start_token_id": _PICTURE_START,
        "vision_end_token_id": _PICTURE_END,
    }
    return Family(model_type, settings)


FAMILIES = {
    "llama3": Family("llama", _HEADS | {"rope_parameters": _LLAMA3_ROPE}),
    "mistral": Family("mistral", _HEADS | {"sliding_window": WINDOW}),
    "ministral3": Family("ministral3", _HEADS | {"max_position_embeddings": 262144}),
    "qwen2": Family("qwen2", _DENSE),
    "qwen3": Family("qwen3", _HEADS),
    "smollm3": Family("smollm3", _DENSE | {"no_rope_layer_interval": 2}),
    "granite": Family(
        "granite", _DENSE | {"residual_multiplier": 0.22, "embedding_multiplier": 12.0, "logits_scaling": 8.0}
    ),
    "olmo3": Family("olmo3", _DENSE | _SLIDING),
    "glm4": Family("glm4", _HEADS),
    "phi4": Family("phi3", _DENSE | {"original_max_position_embeddings": 4096}),
    "phi4_mini": Family("phi3", _DENSE | _LONG_ROPE),
    "gemma2": Family("gemma2", _HEADS | _SLIDING),
    "gemma3": Family("gemma3_text", _HEADS | _SLIDING),
    "gemma3n": Family(
        "gemma3n_text",
        _HEADS | _SHARED_KEYS | {"laurel_rank": 16, "activation_sparsity_pattern": [0.95, 0.0, 0.0, 0.0]},
    ),
    "gemma4_shared": Family("gemma4_text", _HEADS | _SHARED_KEYS | {"global_head_dim": 64}),
    "gemma4": Family(
        "gemma4_text",
        _HEADS
        | _SLIDING
        | {"global_head_dim": 64, "hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": _VOCABULARY},
    ),
    "mixtral": Family("mixtral", _HEADS | {"num_local_experts": 8}),
    "qwen3_moe": Family("qwen3_moe", _HEADS | _NARROW_EXPERTS | {"num_experts": 8}),
    "olmoe": Family("olmoe", _DENSE | _TOP_TWO | {"num_experts": 8}),
    "glm4_moe": Family("glm4_moe", _HEADS | _GROUPED_EXPERTS),
    "gpt_oss": Family(
        "gpt_oss", _HEADS | _SLIDING | _TOP_TWO | {"num_local_experts": 8, "max_position_embeddings": 131072}
    ),
    "deepseek_v3": Family("deepseek_v3", _DENSE | _GROUPED_EXPERTS | _LATENT),
    "deepseek_v32": Family(
        "deepseek_v32",
        _DENSE | _GROUPED_EXPERTS | _LATENT | {"index_topk": 8, "index_head_dim": 32, "index_n_heads": 16},
    ),
    "minimax_m2": Family("minimax_m2", _HEADS | _TOP_TWO | {"num_local_experts": 8}),
    "llama4": Family("llama4_text", _HEADS | _LLAMA4),
    "qwen3_next": Family(
        "qwen3_next", _HEADS | _DELTA_NET | _NARROW_EXPERTS | {"num_experts": 8, "shared_expert_intermediate_size": 64}
    ),
    "qwen3_5": Family("qwen3_5_text", _HEADS | _DELTA_NET),
    "lfm2": Family("lfm2", _DENSE | {"layer_types": ["conv", "full_attention"]}),
    "granite_hybrid": Family(
        "granitemoehybrid", _DENSE | _RECURRENT | _MAMBA | {"mamba_d_head": 32, "shared_intermediate_size": 64}
    ),
    "falcon_h1": Family("falcon_h1", _DENSE | _MAMBA | {"mamba_d_ssm": 64, "mamba_d_head": 8}),
    "nemotron_h": Family("nemotron_h", _without(_HEADS, "num_hidden_layers") | _NEMOTRON),
    "gpt2": Family("gpt2", _TOKENS | {"n_embd": _WIDTH, "n_layer": 2, "n_head": 4}),
    "falcon": Family("falcon", _LAYERS),
    "opt": Family("opt", _LAYERS | {"ffn_dim": 256, "word_embed_proj_dim": _WIDTH}),
    "starcoder2": Family("starcoder2", _DENSE | {"sliding_window": WINDOW}),
    "cohere2": Family("cohere2", _DENSE | _SLIDING),
    "gpt_neox": Family("gpt_neox", _without(_DENSE, "num_key_value_heads")),
    "qwen2_5_vl": _with_qwen_tower("qwen2_5_vl", _DENSE, fullatt_block_indexes=[1]),
    "qwen3_vl": _with_qwen_tower("qwen3_vl", _HEADS, deepstack_visual_indexes=[0], num_position_embeddings=16),
    "gemma3_vlm": _with_tower(
        "gemma3",
        _HEADS | _SLIDING,
        {},
        mm_tokens_per_image=4,
        boi_token_index=_PICTURE_START,
        eoi_token_index=_PICTURE_END,
    ),
    "llava": _with_tower(
        "llava", _HEADS | {"model_type": "llama"}, {"model_type": "clip_vision_model"}, image_seq_length=4
    ),
    "mistral3": _with_tower(
        "mistral3",
        _HEADS | {"model_type": "mistral", "sliding_window": None},
        {"model_type": "pixtral", "head_dim": 16},
        spatial_merge_size=1,
    ),
    "t5": Family(
        "t5",
        {"vocab_size": _VOCABULARY, "d_model": _WIDTH, "d_kv": 32, "d_ff": 256}
        | {"num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0},
    ),
}


def is_installed(name):
    return FAMILIES[name].model_type in transformers.CONFIG_MAPPING


NAMES = tuple(FAMILIES)
INSTALLED = tuple(filter(is_installed, NAMES))
ENCODER_DECODERS = ("t5",)
DECODERS = tuple(name for name in NAMES if name not in ENCODER_DECODERS)
WITH_PICTURES = tuple(name for name in NAMES if FAMILIES[name].takes_pictures)


def build(name, dtype=torch.float32, **settings):
    """The same model at each call, on the tests' device. It skips a test if transformers lacks the architecture."""
    family = FAMILIES[name]
    if not is_installed(name):
        pytest.skip(f"transformers {transformers.__version__} has no {family.model_type}")
    if family.takes_pictures:
        maker = transformers.AutoModelForImageTextToText
    else:
        maker = transformers.AutoModelForSeq2SeqLM if name in ENCODER_DECODERS else transformers.AutoModelForCausalLM
    torch.manual_seed(0)
    # A config keeps, and may change, the lists and dicts that it is given.
    config = transformers.AutoConfig.for_model(family.model_type, **copy.deepcopy(family.settings | settings))
    model = maker.from_config(config, dtype=dtype)
    _spread_weights(model)
    model.generation_config.eos_token_id = None  # so that a test gets as many tokens as it asks for
    return model.to(DEVICE).eval()


@torch.no_grad()
def _spread_weights(model):
    """With the usual weights every norm is 1 and attention is uniform, which would hide most mistakes."""
    for path, weight in model.named_parameters():
        if weight.dim() == 1 and any(word in path for word in ("norm", "ln_", "sinks")):
            weight += 0.2 * torch.randn_like(weight)
        elif weight.dim() > 1 and not any(word in path for word in ("embed", "wte", "conv")):
            weight.normal_(std=0.08)


def prompt(batch=2):
    """Arguments for `generate`. The second row has three tokens of padding on the left."""
    mask = torch.ones(batch, PROMPT_LENGTH, dtype=torch.long)
    mask[1:2, :3] = 0
    ids = torch.randint(5, 290, mask.shape, generator=torch.Generator().manual_seed(1)) * mask
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.to(DEVICE)}


def image(name, dtype=torch.float32):
    """Arguments for `generate`: one prompt, in which four tokens stand for a picture."""
    inputs, generator = prompt(1), torch.Generator().manual_seed(2)
    ids = inputs["input_ids"]
    ids[0, 3:7] = _PICTURE
    if "vision_start_token_id" in FAMILIES[name].settings:
        ids[0, 2], ids[0, 7] = _PICTURE_START, _PICTURE_END
        # 4 x 4 patches, each of three colours and two frames.
        pixels = torch.randn(16, 3 * 2 * _PATCH**2, generator=generator)
        inputs |= {"image_grid_thw": torch.tensor([[1, 4, 4]]), "mm_token_type_ids": (ids == _PICTURE).int()}
    else:
        pixels = torch.randn(1, 3, 2 * _PATCH, 2 * _PATCH, generator=generator)
    if name == "gemma3_vlm":
        inputs["token_type_ids"] = (ids == _PICTURE).long()
    if name == "mistral3":
        inputs["image_sizes"] = torch.tensor([pixels.shape[2:]])
    return {key: value.to(DEVICE) for key, value in (inputs | {"pixel_values": pixels.to(dtype)}).items()}
