"""Converting a model's linear layers to fp8, in place."""

import collections
import inspect
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from opir import _torch
from opir.errors import ArgumentError, OpirError, UnknownNameError, choices
from opir.ir import ops
from opir.ir.ops.linear import has_fp8
from opir.layers.fp8 import Fp8Linear, check_saved

log = logging.getLogger(__name__)
_USUAL_SKIP = ("lm_head",)
_SKIPPED = "named in skip"


@attrs.frozen
class Conversion:
    """What `quantize_fp8` did."""

    converted: tuple[str, ...]
    skipped: dict[str, str]
    """Each linear layer that stays as it was, and why."""

    def __str__(self) -> str:
        left = (f"  {name} stays as it is: {why}" for name, why in self.skipped.items())
        return "\n".join([f"Linear layers converted to fp8: {len(self.converted)}", *left])


def quantize_fp8(
    model: nn.Module,
    skip: Iterable[str] = _USUAL_SKIP,
    *,
    calibration: Iterable[Any] | Callable[[nn.Module], Any] | None = None,
) -> Conversion:
    """Replace each `nn.Linear` in `model` with an `Fp8Linear`, one at a time. If it refuses, nothing has changed.

    `skip` names layers, or modules that hold them, by any run of the parts of their dotted names. Activations get a
    scale for each token. With `calibration` they get a static one, from the largest input that each layer sees in it:
    it holds inputs of the model (a tensor, a tuple or a dictionary each), or is a function that runs the model.
    """
    if not isinstance(model, nn.Module) or isinstance(model, nn.Linear):
        raise ArgumentError(
            f"quantize_fp8 converts the layers within a module, not a {type(model).__name__}. "
            "For one layer, use opir.layers.Fp8Linear.from_linear."
        )
    places, skipped = _survey(model, _checked_skip(model, skip))
    for names in places:
        _check_weight(names[0], model.get_submodule(names[0]).weight)  # type: ignore[arg-type]
    scales = {} if calibration is None else _calibrate(model, [names[0] for names in places], calibration)
    for names in places:
        layer = Fp8Linear.from_linear(model.get_submodule(names[0]), scales.get(names[0]))  # type: ignore[arg-type]
        for name in names:
            model.set_submodule(name, layer)
    if places:
        _share_equal_scales(model)
        model.register_load_state_dict_pre_hook(check_saved)
        model.register_load_state_dict_post_hook(_share_equal_scales)
    done = Conversion(tuple(name for names in places for name in names), skipped)
    if set(skipped.values()) - {_SKIPPED} or not places:
        log.warning("%s", done)
    return done


def check_device(device: torch.device) -> None:
    if device.type == "cuda" and not has_fp8(device):
        major, minor = torch.cuda.get_device_capability(device)
        raise OpirError(
            f"{torch.cuda.get_device_name(device)} (sm_{major}{minor}) has no fp8 arithmetic, which needs an NVIDIA "
            "GPU of sm_89 or later. Keep the model in 16 bits here, or convert it on the CPU for another GPU."
        )


def _covers(pattern: str, name: str) -> bool:
    return f".{pattern}." in f".{name}."


def _checked_skip(model: nn.Module, skip: Iterable[str]) -> tuple[str, ...]:
    patterns = tuple(skip) if isinstance(skip, Iterable) and not isinstance(skip, str) else (None,)
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise ArgumentError(f"quantize_fp8: skip is {skip!r}. Pass a list of names, such as ['lm_head', 'layers.0'].")
    names = [name for name, _ in model.named_modules(remove_duplicate=False)]
    for pattern in set(patterns) - set(_USUAL_SKIP):
        if not any(_covers(str(pattern), name) for name in names):
            parts = {part for name in names for part in name.split(".") if part and not part.isdigit()}
            raise UnknownNameError(f"quantize_fp8: no module matches {pattern!r} in skip. {choices(pattern, parts)}")
    return patterns  # type: ignore[return-value]


def _survey(model: nn.Module, skip: tuple[str, ...]) -> tuple[list[list[str]], dict[str, str]]:
    """The names of each layer to convert, and why not for the rest. It keeps no layer alive."""
    names_of = collections.defaultdict(list)
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, nn.Linear):
            names_of[module].append(name)
    owners = collections.Counter(id(own) for module in model.modules() for own in module.parameters(recurse=False))
    places, skipped = [], dict[str, str]()
    for layer, names in names_of.items():
        wanted = not any(_covers(pattern, name) for pattern in skip for name in names)
        if why := _against(model, layer, names, owners) if wanted else _SKIPPED:
            skipped |= dict.fromkeys(names, why)
        else:
            places.append(names)
    return places, skipped


def _against(model: nn.Module, layer: nn.Linear, names: list[str], owners: Mapping[int, int]) -> str | None:
    if type(layer) is not nn.Linear:
        return f"it is a {type(layer).__name__}, which may do more than nn.Linear"
    if _torch.has_hooks(layer) or "forward" in vars(layer):
        return "it has hooks, which would be lost"
    if type(layer.weight) is not nn.Parameter or layer.weight.dtype not in (
        torch.float16,
        torch.bfloat16,
        torch.float32,
    ):
        return "its weight is not a plain parameter in float16, bfloat16 or float32"
    if any(owners[id(own)] > 1 for own in layer.parameters()):
        return "its weight is tied to another module's"
    if any(size == 0 or size % 16 for size in layer.weight.shape):
        return f"fp8 products need multiples of 16, and it is {layer.out_features} by {layer.in_features}"
    for parent, _, child in (name.rpartition(".") for name in names):
        code = getattr(inspect.unwrap(type(model.get_submodule(parent)).forward), "__code__", None)
        if code and {child, "weight"} <= set(code.co_names):
            return "the module that holds it may read its weight directly"
    return None


def _check_weight(name: str, weight: Tensor) -> None:
    check_device(weight.device)
    if not weight.is_meta and not all(extreme.isfinite() for extreme in weight.detach().aminmax()):
        raise ArgumentError(f"quantize_fp8: {name}.weight holds NaN or infinity. Repair it, or name it in skip.")


@torch.no_grad()
def _calibrate(model: nn.Module, names: list[str], calibration: Any) -> dict[str, Tensor]:
    """A static scale for each layer that the calibration reaches."""
    if isinstance(calibration, Tensor | Mapping):
        calibration = [calibration]
    if not (callable(calibration) or isinstance(calibration, Iterable)) or isinstance(calibration, str):
        raise ArgumentError(f"quantize_fp8: calibration is {calibration!r}. Pass a list of inputs, or a function.")
    largest: dict[str, Tensor] = {}

    def watch(name: str) -> Any:
        def record(_: Any, args: Any, kwargs: Any) -> None:
            if (x := (*args, *kwargs.values())[0]).numel():
                seen = x.abs().amax().float()
                largest[name] = torch.maximum(largest.get(name, seen), seen)

        return model.get_submodule(name).register_forward_pre_hook(record, with_kwargs=True)

    hooks, training = list(map(watch, names)), {module: module.training for module in model.modules()}
    try:
        model.eval()  # so that running statistics stay as they are
        if callable(calibration):
            calibration(model)
        for inputs in () if callable(calibration) else calibration:
            model(**inputs) if isinstance(inputs, Mapping) else model(*inputs if type(inputs) is tuple else [inputs])
    finally:
        for hook in hooks:
            hook.remove()
        for module, was in training.items():
            module.training = was
    if names and not largest:
        raise ArgumentError("quantize_fp8: the calibration reached no layer. Pass at least one input.")
    for name, seen in largest.items():
        if not seen.isfinite():
            raise ArgumentError(f"quantize_fp8: calibration gave {name} NaN or infinity. Use other inputs, or skip it.")
    # A layer that saw only zeros keeps a scale for each token.
    return {name: ops.dynamic_quant.native(seen.view(1))[1] for name, seen in largest.items() if seen > 0}


def _share_equal_scales(model: nn.Module, *_: Any) -> None:
    """Siblings that read one input get equal scales. As one tensor, they let the compiler quantise that input once."""
    for parent in model.modules():
        known: dict[Any, nn.Parameter] = {}
        for layer in parent.children():
            if isinstance(layer, Fp8Linear) and (scale := layer.input_scale) is not None and not scale.is_meta:
                layer.input_scale = known.setdefault((scale.device, scale.item()), scale)
