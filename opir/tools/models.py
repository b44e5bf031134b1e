"""Models by name: from the hub, from a folder, or with random weights in a well-known shape."""

import os
from typing import Any

import torch

from opir.errors import OpirError
from opir.hf import from_pretrained
from opir.hf.library import first_line, transformers
from opir.layers import Fp8Linear
from opir.layers.quantize import check_arguments, check_device, quantize


def _shape(family: str, hidden: int, mlp: int, layers: int, heads: tuple[int, int, int], **more: Any) -> dict[str, Any]:
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers}
    attention = dict(zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True))
    return {"model_type": family, "max_position_embeddings": 32768, **sizes, **attention, **more}


SHAPES = {
    "llama-1b": _shape("llama", 2048, 8192, 16, (32, 8, 64), vocab_size=128256, tie_word_embeddings=True),
    "llama-8b": _shape("llama", 4096, 14336, 32, (32, 8, 128), vocab_size=128256),
    "qwen3-0.6b": _shape("qwen3", 1024, 3072, 28, (16, 8, 128), vocab_size=151936, tie_word_embeddings=True),
    "tiny": _shape("llama", 128, 256, 1, (2, 1, 64), vocab_size=256),
}
"""The arguments of `AutoConfig.for_model` for each built-in shape."""


def load(
    name: str, dtype: torch.dtype, device: str, group_size: int | None = None
) -> tuple[torch.nn.Module, dict[str, Any]]:
    """The language model with this name or in this folder, and keyword arguments for one short forward call.

    A name such as "llama-8b:int4" also converts the model to that format, in groups of `group_size`.
    """
    source, format = split_format(name)
    if format is not None:
        check_arguments(format, group_size)
    model = _random(source, dtype, device) if source in SHAPES else _pretrained(source, dtype).to(device)
    if any(isinstance(module, Fp8Linear) for module in model.modules()):
        check_device(model.device)
    if format is not None:
        convert(model, format, group_size)
    tokens = torch.arange(8, device=device)[None]
    inputs = {"input_ids": tokens, "use_cache": False}
    return model.eval(), inputs | ({"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {})


def load_decoder(name: str, dtype: torch.dtype, device: str, group_size: int | None = None) -> Any:
    """The model that `load` gives, which must be a decoder alone."""
    model, inputs = load(name, dtype, device, group_size)
    if "decoder_input_ids" in inputs:
        raise OpirError(f"{name!r} is an encoder-decoder. Give a decoder-only model, such as llama-1b.")
    return model


def split_format(name: str) -> tuple[str, str | None]:
    """The model's own name, and the format after a colon if there is one. A folder's name may hold a colon too."""
    source, _, format = name.rpartition(":")
    return (source, format) if source and format.isidentifier() and not os.path.exists(name) else (name, None)


def convert(model: Any, format: str, group_size: int | None) -> None:
    """A tool must not give a format's name to the figures of a model that has none of it."""
    if not (done := quantize(model, format, group_size=group_size)).converted:
        why = "".join(f" {name} stays, as {reason}." for name, reason in list(done.skipped.items())[:1])
        raise OpirError(f"No layer of the model can be converted to {done.format}.{why} Give another model or format.")


def _random(name: str, dtype: torch.dtype, device: str) -> Any:
    config = transformers().AutoConfig.for_model(**SHAPES[name])
    with torch.device(device):
        return transformers().AutoModelForCausalLM.from_config(config, dtype=dtype)


def _pretrained(name: str, dtype: torch.dtype) -> Any:
    library = transformers()
    try:
        config = library.AutoConfig.from_pretrained(name)
        if not config.is_encoder_decoder:
            return from_pretrained(name, dtype=dtype)
        model, loading = library.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=dtype, output_loading_info=True)
    except Exception as error:  # each format of weights has errors of its own
        raise OpirError(
            f"Cannot load {name!r}: {first_line(error)}\n"
            "Give the name of a language model on huggingface.co, a folder with its config.json and weights, "
            f"or a built-in shape: {', '.join(SHAPES)}."
        ) from error
    if any(key.endswith((".weight_scale", ".scale")) for key in loading["unexpected_keys"]):
        raise OpirError(
            f"Cannot load {name!r}: its weights are quantised, and transformers drops their scales. "
            "Give the unconverted model, with --quantize."
        )
    return model
