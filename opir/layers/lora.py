"""What quantised layers need to know of peft's modules. These are told by their names, so peft is not imported."""

import functools
import weakref
from collections.abc import Callable, Collection
from typing import Any, NoReturn

from torch import nn

from opir.errors import OpirError

ADAPTER = "it belongs to an adapter"
ADDED = "peft added it to the model"
_HOLD_THE_MODEL = ("model", "base_model", "lora_model", "base_layer")
_BLIND_STARTS = (True, False, "gaussian", "eva")
"""The values of `init_lora_weights` that neither read nor change the base layer's weight."""


def is_wrapper(module: nn.Module) -> bool:
    return hasattr(type(module), "adapter_layer_names")


def _is_from_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _is_lora(module: nn.Module) -> bool:
    return (type(module).__module__, type(module).__name__) == ("peft.tuners.lora.layer", "Linear")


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
        if not _is_lora(wrapper) or wrapper.lora_variant:
            return "its adapter is not a plain LoRA, and may read its weight; call merge_and_unload() first"
        if wrapper.merged:
            return "an adapter is merged into it, and could not be taken out again; call merge_and_unload() first"
    for holder in filter(_is_from_peft, holders):
        bases = (child for name, child in holder.named_children() if name in _HOLD_THE_MODEL)
        if not any(base is layer or base in holders for base in bases):
            return ADDED
    return None


@functools.cache
def watch(quantised: type) -> None:
    """From now on, see each module of this class that peft wraps, before the wrapper can read its weight."""
    nn.modules.module.register_module_module_registration_hook(functools.partial(_on_registration, quantised))


def _on_registration(quantised: type, parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if name == "model" and child is not None and _is_tuner(parent):
        _guard_tuner(quantised, parent, child)
    if not isinstance(child, quantised) or not (is_wrapper(parent) and _is_from_peft(parent)):
        return
    if name != "base_layer" or not _is_lora(parent):
        raise OpirError(
            f"{type(parent).__module__}.{type(parent).__name__} would take the codes of a quantised layer for its "
            "weight. Use a plain LoRA, or add this adapter before the model is quantised, or leave the layer "
            "unquantised with skip=."
        )
    vars(parent)["merge"] = functools.partial(_refuse, "merge an adapter into")
    vars(parent)["update_layer"] = _Checked(parent, "update_layer", _check_adapter)


def guard_tuners(quantised: type, model: nn.Module) -> None:
    """For those that held `model`'s layers before they were quantised."""
    for tuner in filter(_is_tuner, model.modules()):
        _guard_tuner(quantised, tuner, tuner)


def _is_tuner(module: nn.Module) -> bool:
    return hasattr(type(module), "_prepare_model") and _is_from_peft(module)


def _guard_tuner(quantised: type, tuner: nn.Module, model: nn.Module) -> None:
    if any(isinstance(module, quantised) for module in model.modules()):
        vars(tuner)["_prepare_model"] = _Checked(tuner, "_prepare_model", functools.partial(_check_targets, quantised))


class _Checked:
    """A method of one of peft's objects, with a check before it. It does not keep the object alive."""

    def __init__(self, owner: nn.Module, method: str, check: Callable[..., None]) -> None:
        self.owner, self.method, self.check = weakref.ref(owner), method, check

    def __reduce__(self) -> tuple[Any, ...]:
        return _Checked, (self.owner(), self.method, self.check)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        self.check(owner := self.owner(), *args, **kwargs)
        return getattr(type(owner), self.method)(owner, *args, **kwargs)


def _check_adapter(wrapper: Any, /, *_: Any, config: Any = None, **__: Any) -> None:
    """That a new adapter only calls the base layer."""
    if config is None:
        _refuse("use this release of peft to add an adapter to")
    if wrapper.resolve_lora_variant(config=config) is not None:
        _refuse("add an adapter that is not a plain LoRA to")
    if config.init_lora_weights not in _BLIND_STARTS:
        _refuse(f"add an adapter with init_lora_weights={config.init_lora_weights!r} to")


def _check_targets(quantised: type, _: Any, peft_config: Any, model: nn.Module) -> None:
    """A packed stack is no parameter, so peft would pass over it and drop that part of the adapter."""
    targets = tuple(f".{target}" for target in getattr(peft_config, "target_parameters", None) or ())
    for name, module in model.named_modules():
        if isinstance(module, quantised) and f".{name}".endswith(targets):
            _refuse(f"add an adapter to {name},")


def _refuse(action: str, /, *_: Any, **__: Any) -> NoReturn:
    raise OpirError(f"Cannot {action} a layer whose weight is quantised. Do that before quantize_fp8 or quantize.")
