"""What a conversion needs to know of peft's modules. They are told by their names, so peft is not imported."""

import functools
from collections.abc import Collection
from typing import Any, NoReturn

from torch import nn

from opir.errors import OpirError

ADAPTER = "it belongs to an adapter"
ADDED = "peft added it to the model"
_HOLD_THE_MODEL = ("model", "base_model", "lora_model", "base_layer")
_USE_THE_WEIGHT = {"merge": "merge an adapter into", "update_layer": "add an adapter to"}


def is_wrapper(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def _is_from_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def own_modules(model: nn.Module) -> set[nn.Module]:
    """The wrappers and peft's modules within them. `against` answers for the weights that their code reads."""
    wrappers = set(filter(is_wrapper, model.modules()))
    within = (module for wrapper in wrappers for module in wrapper.modules())
    # This tuner's forward lists all parameters, and reads only those of its adapters.
    tuners = {module for module in model.modules() if type(module).__module__ == "peft.tuners.adalora.model"}
    return wrappers | tuners | set(filter(_is_from_peft, within))


def against(layer: nn.Module, holders: Collection[Any]) -> str | None:
    """Why `layer` must stay. Of all that a wrapper holds, only the base layer of a plain LoRA is merely called."""
    for wrapper in filter(is_wrapper, holders):
        if dict(wrapper.named_children()).get("base_layer") is not layer:
            return ADAPTER
        kind = type(wrapper)
        if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear") or wrapper.lora_variant:
            return "its adapter is not a plain LoRA, and may read its weight; call merge_and_unload() first"
        if wrapper.merged:
            return "an adapter is merged into it, and could not be taken out again; call merge_and_unload() first"
    for holder in filter(_is_from_peft, holders):
        bases = (child for name, child in holder.named_children() if name in _HOLD_THE_MODEL)
        if not any(base is layer or base in holders for base in bases):
            return ADDED
    return None


def protect(parent: nn.Module) -> None:
    """Make the wrapper of a converted layer refuse what would treat the fp8 values as the weight."""
    for method, action in _USE_THE_WEIGHT.items() if is_wrapper(parent) else ():
        setattr(parent, method, functools.partial(_refuse, action))


def _refuse(action: str, /, *_: Any, **__: Any) -> NoReturn:
    raise OpirError(f"Cannot {action} a layer whose weight is in fp8. Do that before quantize_fp8.")
