"""What quantised layers need to know of peft's modules. These are told by their names, so peft is not imported."""

import contextlib
import functools
import inspect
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
    vars(parent)["update_layer"] = _Around(parent, "update_layer", _add_adapter)


def guard_tuners(quantised: type, model: nn.Module) -> None:
    """Guard the tuners that held `model`'s layers before they were quantised. A tuner may also lie outside `model`."""
    if any(map(is_wrapper, model.modules())):
        _admit_adapters(quantised, model)
    for tuner in filter(_is_tuner, model.modules()):
        _guard_tuner(quantised, tuner, tuner)


def _is_tuner(module: nn.Module) -> bool:
    return hasattr(type(module), "_prepare_model") and _is_from_peft(module)


def _admit_adapters(quantised: type, model: nn.Module) -> None:
    for layer in model.modules():
        if isinstance(layer, quantised):
            layer._admit_adapters()  # type: ignore[operator]


def _guard_tuner(quantised: type, tuner: nn.Module, model: nn.Module) -> None:
    _admit_adapters(quantised, model)
    # Packed experts hold modules where peft expects parameters, so it would match its targets wrongly.
    if any(_is_stack(quantised, module) for module in model.modules()):
        for method, function in (("_prepare_model", _prepare), ("_check_target_module_exists", _is_target)):
            vars(tuner)[method] = _Around(tuner, method, functools.partial(function, quantised))


def _is_stack(quantised: type, module: nn.Module) -> bool:
    return isinstance(module, quantised) and not isinstance(module, nn.Linear)


class _Around:
    """Stands in for a method of one of peft's objects, which it does not keep alive.

    `function` gets the object, its own method, and then the arguments.
    """

    def __init__(self, owner: nn.Module, method: str, function: Callable[..., Any]) -> None:
        self.owner, self.method, self.function = weakref.ref(owner), method, function

    def __reduce__(self) -> tuple[Any, ...]:
        return _Around, (self.owner(), self.method, self.function)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        owner = self.owner()
        return self.function(owner, inspect.getattr_static(type(owner), self.method).__get__(owner), *args, **kwargs)


def _add_adapter(wrapper: Any, stock: Callable[..., Any], /, *args: Any, config: Any = None, **kwargs: Any) -> Any:
    """Only one that merely calls the base layer."""
    if config is None:
        _refuse("use this release of peft to add an adapter to")
    if wrapper.resolve_lora_variant(config=config) is not None:
        _refuse("add an adapter that is not a plain LoRA to")
    if config.init_lora_weights not in _BLIND_STARTS:
        _refuse(f"add an adapter with init_lora_weights={config.init_lora_weights!r} to")
    return stock(*args, config=config, **kwargs)


def _prepare(quantised: type, _: Any, stock: Callable[..., Any], peft_config: Any, model: nn.Module) -> Any:
    """peft would pass over a stack that `target_parameters` names, and drop that part of the adapter."""
    targets = tuple(f".{target}" for target in getattr(peft_config, "target_parameters", None) or ())
    for name, module in model.named_modules():
        if _is_stack(quantised, module) and f".{name}".endswith(targets):
            _refuse(f"add an adapter to {name},")
    return stock(peft_config, model)


def _is_target(quantised: type, tuner: Any, stock: Callable[..., Any], config: Any, key: str) -> Any:
    """A name in `target_modules`, such as "down_proj", does not match a stack, as it did not match the parameter."""
    with contextlib.suppress(AttributeError):
        if _is_stack(quantised, tuner.model.get_submodule(key)):
            return False
    return stock(config, key)


def _refuse(action: str, /, *_: Any, **__: Any) -> NoReturn:
    raise OpirError(f"Cannot {action} a layer whose weight is quantised. Do that before quantize_fp8 or quantize.")
