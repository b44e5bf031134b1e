"""Hugging Face models. This is the only module that imports transformers."""

from typing import Any

import torch

from opir.errors import OpirError


def load(name: str, dtype: torch.dtype, device: str) -> tuple[torch.nn.Module, dict[str, Any]]:
    """The language model with this name or in this folder, and keyword arguments for one short forward call."""
    try:
        import transformers
    except ImportError as error:
        raise OpirError("Loading a model needs transformers. Install it with: pip install transformers") from error
    try:
        config = transformers.AutoConfig.from_pretrained(name)
        loader = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        model = loader.from_pretrained(name, dtype=dtype)
    except (OSError, ValueError) as error:
        raise OpirError(
            f"Cannot load {name!r}: {str(error).splitlines()[0]}\n"
            "Give the name of a language model on huggingface.co, or a folder with its config.json and weights."
        ) from error
    tokens = torch.arange(8, device=device)[None]
    inputs = {"input_ids": tokens, "use_cache": False}
    return model.to(device).eval(), inputs | ({"decoder_input_ids": tokens} if config.is_encoder_decoder else {})
