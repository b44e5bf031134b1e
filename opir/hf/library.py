"""Importing transformers, and what differs between its releases."""

import inspect
from typing import Any

from opir.errors import OpirError

CACHE_KEYWORDS = ("cache", "past_key_values")


def transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise OpirError("opir.hf needs transformers. Install it with: pip install transformers") from error
    return transformers


def cache_keyword(model: Any) -> str:
    """The name under which the model's `forward` takes its KV cache."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
