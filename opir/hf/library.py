"""Importing transformers, what differs between its releases, and its errors."""

import functools
import inspect
import os
import weakref
from typing import Any

from opir.errors import OpirError

CACHE_KEYWORDS = ("cache", "past_key_values", "cache_params")
_SIGNATURES: "weakref.WeakKeyDictionary[Any, inspect.Signature]" = weakref.WeakKeyDictionary()


def transformers() -> Any:
    try:
        import transformers
    except ImportError as error:
        raise OpirError("opir.hf needs transformers. Install it with: pip install transformers") from error
    return transformers


def signature(method: Any) -> inspect.Signature:
    """`inspect.signature`, which is too slow to call ten times for each prompt."""
    if not (inspect.ismethod(method) and inspect.isfunction(function := method.__func__)):
        return inspect.signature(method)
    return _SIGNATURES.get(function) or _SIGNATURES.setdefault(function, inspect.signature(method))


def cache_keyword(model: Any) -> str:
    """The name under which the model's `forward` takes its KV cache."""
    parameters = signature(model.forward).parameters
    return next((name for name in CACHE_KEYWORDS if name in parameters), "past_key_values")


def text_config(model: Any) -> Any:
    """The config of the model's language decoder, which in a model with pictures is only a part of its own."""
    return model.config.get_text_config(decoder=True)


def output_with_cache(kind: Any, cache: Any, **fields: Any) -> Any:
    """One of transformers' output classes, whose field for the cache has changed its name."""
    return kind(**fields, **{"cache" if "cache" in kind.__dataclass_fields__ else "past_key_values": cache})


@functools.cache
def folder() -> str:
    """Where transformers' source lies, with a separator at the end."""
    return os.path.join(os.path.dirname(transformers().__file__), "")


def first_line(error: Exception) -> str:
    """The errors of transformers and of Dynamo run to pages. A line that ends in a colon keeps the next one."""
    return str(error).strip().replace(":\n", ": ", 1).partition("\n")[0] or type(error).__name__
