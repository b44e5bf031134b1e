"""What the fast loop can do. Each `against_` function gives the reason for the stock loop, or None."""

import functools
import itertools
import os
import types
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.hf import caches
from opir.hf.library import cache_keyword, folder, signature, text_config, transformers

_OLDEST_RELEASE = (5, 17)
_LOOP_METHODS = ("generate", "_sample", "_prefill")
_UPDATE = "_update_model_kwargs_for_generation"
_STOCK_ARGUMENTS = ("custom_generate", "synced_gpus")
_STOCK_SETTINGS = (
    "compile_config",
    "disable_compile",
    "is_assistant",
    "output_attentions",
    "output_hidden_states",
    "token_healing",
)
_INERT_PACKAGES = ("builtins", "collections", "queue", "asyncio", "numpy", "torch", "tokenizers")
"""Their objects run no code of the user's, unless they are callable."""
_NOT_PYTHON_CODE = (
    type,
    types.BuiltinFunctionType,
    types.MethodDescriptorType,
    types.WrapperDescriptorType,
    types.ClassMethodDescriptorType,
)
_TORCH_FOLDER = os.path.join(os.path.dirname(torch.__file__), "")
NO_LIMIT = 1 << 62
PLAIN = (bool, int, float, str, type(None))
"""The types of the inputs that a graph takes as constants."""


def setting(model: Any, arguments: Mapping[str, Any], name: str) -> Any:
    """A field of the generation config, as a call of `generate` with these arguments will have it."""
    given = (getattr(config, name, None) for config in (arguments.get("generation_config"), model.generation_config))
    return arguments.get(name, next((value for value in given if value is not None), None))


def against_static_cache(model: Any) -> str | None:
    name, release = type(model).__name__, transformers().__version__
    if tuple(map(int, release.split(".")[:2])) < _OLDEST_RELEASE:
        return f"transformers {release} is too old; run pip install --upgrade transformers"
    if model.config.is_encoder_decoder:
        return f"{name} is an encoder-decoder"
    if missing := {"attention_mask", cache_keyword(model)}.difference(signature(model.forward).parameters):
        return f"{name}.forward takes no {min(missing)}"
    if not model._supports_default_dynamic_cache():
        return f"{name} has a cache of its own kind"
    if layer := caches.foreign_layer(caches.dynamic(model)):
        return f"the cache of {name} has a {layer}"
    return None


def against_model(model: Any) -> str | None:
    if why := against_static_cache(model):
        return why
    if own := next((name for name in _LOOP_METHODS if overrides(model, name)), None):
        return f"{type(model).__name__} has its own {own}"
    if _UPDATE in vars(model) or not _is_stock_function(getattr(type(model), _UPDATE)):
        return f"{type(model).__name__} has its own {_UPDATE}"
    if len(_torch.devices(model)) > 1:
        return "the model lies on several devices"
    return None


def against_state(model: Any, cache: Any) -> str | None:
    """Why the loop cannot run the model as it is now, which the user's code may change between two tokens.

    `cache` is a dynamic one of the model's.
    """
    if (attention := text_config(model)._attn_implementation) not in ("sdpa", "eager"):
        return f"the model's attention is {attention!r}; load it with attn_implementation='sdpa'"
    if model.training:
        return "the model is in training mode; call model.eval()"
    # Dynamo would miss a hook that comes after the compile. transformers leaves idle ones of its own behind.
    if not all(map(_is_stock_function, _torch.hooks(model))):
        return "the model has forward hooks"
    # The steps run on other cache classes than the stock loop's.
    if method := _replaced_method(caches.classes(cache)):
        return f"{method} has been replaced"
    return None


def against_arguments(model: Any, arguments: Mapping[str, Any]) -> str | None:
    """Why the loop cannot take what `generate` was called with."""
    given = [name for name in _STOCK_ARGUMENTS if arguments.get(name) is not None and arguments[name] is not False]
    if given := given or [name for name in _STOCK_SETTINGS if setting(model, arguments, name)]:
        return f"{given[0]} is set"
    # `generate` would find these too, but only after it has encoded a prompt's pictures.
    if (setting(model, arguments, "num_beams") or 1) > 1:
        return "the call asks for beam search"
    if setting(model, arguments, "use_cache") is False:
        return "use_cache is False"
    if (kind := setting(model, arguments, "cache_implementation")) not in (None, "static", "dynamic", "hybrid"):
        return f"cache_implementation is {kind!r}"
    return None


def against_inputs(model: Any, ids: Tensor, inputs: Mapping[str, Any], config: Any, callers_cache: bool) -> str | None:
    """Why the loop cannot take what `generate` has prepared. With `callers_cache`, the cache was passed to that."""
    if not caches.is_usual(cache := inputs.get(cache_keyword(model))):
        return f"the call's cache is a {type(cache).__name__}"
    if callers_cache and (why := _against_callers_cache(model, cache)):
        return why
    if ids.device != model.device:
        return f"input_ids is on {ids.device} and the model on {model.device}"
    mask, positions = inputs.get("attention_mask"), inputs.get("position_ids")
    cached = caches.length(cache)
    shape = (len(ids), prompt_length(ids, inputs, cached, config)) if ids.dim() == 2 else (0, 0)
    if not all(shape) or (mask is not None and mask.shape != shape):
        return "the prompt and attention_mask are not both [batch, tokens]"
    if shape[1] <= cached:
        return "the prompt is no longer than what its cache holds already"
    shapes = itertools.product((shape[0], 1), (shape[1], shape[1] - cached))
    if positions is not None and positions.shape[-2:] not in shapes:
        return "position_ids is not [..., batch, tokens]"
    return None


def _against_callers_cache(model: Any, cache: Any) -> str | None:
    """The layers of a cache that was passed to `generate` must be those that transformers makes for the model."""
    if cache.offloading:
        return "the call's cache is offloaded"
    if any(getattr(layer, "record_past", False) for layer in cache.layers):
        return "the call's cache records its past"
    library, usual = transformers(), caches.dynamic(model)
    windows, plain = caches.windows(usual), (library.DynamicLayer, library.cache_utils.DynamicSlidingWindowLayer)
    if caches.is_static(cache):
        usual = library.StaticCache(config=model.config, max_cache_len=1)
    # One that was made without a config gets plain layers from its first prompt, up to the last that is written.
    dummy = getattr(library.cache_utils, "DummyLayer", None)
    written = {count: type(layer) for count, layer in enumerate(usual.layers, 1) if type(layer) is not dummy}
    grows = cache.layer_class_to_replicate is library.DynamicLayer and set(written.values()).issubset(plain)
    if len(cache.layers) not in (len(usual.layers), *((0, max(written, default=0)) if grows else ())):
        return "the call's cache has other layers than the model's"
    for layer, expected, window in zip(cache.layers, usual.layers, windows, strict=False):
        if type(layer) is library.DynamicLayer and type(expected) in (*plain, dummy):
            continue
        if type(layer) is not type(expected):
            return f"the call's cache has a {type(layer).__name__} in place of a {type(expected).__name__}"
        if window and (layer.max_cache_len > window if caches.is_static(cache) else layer.sliding_window != window):
            return "the call's cache has another sliding window than the model"
    filled = (layer for layer in cache.layers if type(layer) in plain and layer.is_initialized)
    if len({layer.get_seq_length() for layer in filled}) > 1:
        return "the layers of the call's cache differ in length"
    return None


def prompt_length(ids: Tensor, inputs: Mapping[str, Any], cached: int = 0, config: Any = None) -> int:
    """The number of tokens in the prompt, with the `cached` ones.

    The ids include those if they are as long as the mask, and else come after them.
    """
    if (embeddings := inputs.get("inputs_embeds")) is not None:
        return embeddings.shape[1]
    # transformers 5.27 drops a mask that hides nothing, and notes its length.
    mask = inputs.get("attention_mask")
    masked = getattr(config, "_mask_length", None) if mask is None else mask.shape[-1]
    return ids.shape[1] + (0 if masked == ids.shape[1] else cached)


def position_limit(model: Any) -> int:
    """The first position that the model may have no embedding for."""
    return getattr(text_config(model), "max_position_embeddings", None) or NO_LIMIT


def vocabulary(model: Any) -> int:
    return getattr(text_config(model), "vocab_size", None) or NO_LIMIT


def same_vocabulary(model: Any, assistant: Any) -> bool:
    """Can the assistant draft in the model's own ids? transformers tells that by their number."""
    return model.config.get_text_config().vocab_size == assistant.config.get_text_config().vocab_size


def length_limit(criteria: Iterable[Any]) -> int:
    """The most ids that these `MaxLengthCriteria` allow."""
    return min((criterion.max_length for criterion in criteria), default=NO_LIMIT)


def runs_user_code(helper: Any) -> bool:
    """Could this processor, criterion or streamer run code that is not transformers' own?"""
    if helper is None:
        return False
    if not type(helper).__module__.startswith("transformers."):
        return True
    if _replaced_method(type(helper).__mro__[:-1]):
        return True
    if isinstance(helper, list) and any(map(runs_user_code, helper)):
        return True
    # A streamer's tokenizer only turns ids into text, whoever wrote it.
    trusted = ["tokenizer"] * isinstance(helper, transformers().TextStreamer)
    return not all(_is_inert(held) for name, held in vars(helper).items() if name not in trusted)


def _replaced_method(classes: Iterable[type]) -> str | None:
    """The name of a method or a property of these classes whose code is not transformers' own."""
    for kind in classes:
        for name, member in vars(kind).items():
            member = member.fget if isinstance(member, property) else getattr(member, "__func__", member)
            is_method = callable(member) or isinstance(member, functools.partialmethod)
            if is_method and not (_is_stock_function(member) or isinstance(member, _NOT_PYTHON_CODE)):
                return f"{kind.__name__}.{name}"
    return None


def _is_inert(held: Any) -> bool:
    package = type(held).__module__.partition(".")[0]
    if package == "transformers":
        return not isinstance(held, torch.nn.Module)
    return package in _INERT_PACKAGES and not callable(held)


def _is_stock_function(function: Any) -> bool:
    """By its file, since `functools.wraps` gives a replacement the module of the original."""
    file = getattr(getattr(function, "__code__", None), "co_filename", "")
    if file.startswith(_TORCH_FOLDER):  # such as `torch.no_grad`
        return _is_stock_function(getattr(function, "__wrapped__", None))
    return file.startswith(folder())


def overrides(model: Any, method: str) -> bool:
    if method != "generate" and method in vars(model):
        return True
    found = getattr(type(model), method, None)
    if found is not getattr(transformers().GenerationMixin, method, None):
        return True
    # The mixin's `generate` is called, whatever it is. The others are passed over.
    return method != "generate" and found is not None and not _is_stock_function(found)
