"""Converting a model's linear layers to fp8, in place."""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor, nn

from opir.errors import ArgumentError, OpirError
from opir.ir import ops
from opir.ir.dtypes import has_fp8
from opir.layers import lora, survey
from opir.layers.fp8 import Fp8Linear, check_saved

log = logging.getLogger(__name__)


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
    skip: Iterable[str] = survey.USUAL_SKIP,
    *,
    calibration: Iterable[Any] | Callable[[nn.Module], Any] | None = None,
) -> Conversion:
    """Replace each `nn.Linear` in `model` with an `Fp8Linear`. If a layer cannot be made, nothing has changed.

    `skip` names layers, or modules that hold them, by any run of the parts of their dotted names. Activations get a
    scale for each token. With `calibration` they get a static one, from the largest input that each layer sees in it:
    it holds inputs of the model (a tensor, a tuple or a dictionary each), or is a function that runs the model.
    """
    if not isinstance(model, nn.Module) or (isinstance(model, nn.Linear)):
        raise ArgumentError(
            f"quantize_fp8 converts the layers within a module, not a {type(model).__name__}. "
            "For one layer, use opir.layers.Fp8Linear.from_linear."
        )
    places, skipped = survey.layers(model, skip)
    for names in places:
        _check_weight(names[0], model.get_submodule(names[0]).weight)  # type: ignore[arg-type]
    scales = {} if calibration is None else _calibrate(model, [names[0] for names in places], calibration)
    made = [_parked(model.get_submodule(names[0]), scales.get(names[0])) for names in places]
    read = tuple(name for name, why in skipped.items() if why in (survey.READ, survey.EXTRA, lora.ADDED))
    steps: list[Callable[[], Any]] = []
    if places or read:
        steps += [functools.partial(_watch_loading, model, read)]
    steps += [functools.partial(_install, model, names, layer) for names, layer in zip(places, made, strict=True)]
    _to_the_end([*steps, functools.partial(_share_equal_scales, model)])
    done = Conversion(tuple(name for names in places for name in names), skipped)
    if set(skipped.values()) - {survey.SKIPPED, lora.ADAPTER, lora.ADDED} or not places:
        log.warning("%s", done)
    return done


def _parked(linear: Any, input_scale: Tensor | None) -> Fp8Linear:
    """The new layer, which waits in the host's memory so that a GPU never holds both copies of the model."""
    layer = Fp8Linear.from_linear(linear, input_scale)
    # The model's code may have left notes of its own on the layer.
    vars(layer).update({name: value for name, value in vars(linear).items() if not hasattr(layer, name)})
    return layer if layer.weight.is_meta else _moved(layer, torch.device("cpu"))


@torch.inference_mode(False)  # as in from_linear
def _moved(layer: Fp8Linear, device: torch.device) -> Fp8Linear:
    return layer.to(device)


def _install(model: nn.Module, names: list[str], layer: Fp8Linear) -> None:
    _moved(layer, model.get_submodule(names[0]).weight.device)  # type: ignore[arg-type]
    for name in names:
        model.set_submodule(name, layer)


def _watch_loading(model: nn.Module, read: tuple[str, ...]) -> None:
    model.register_load_state_dict_pre_hook(functools.partial(_before_loading, read))
    model.register_load_state_dict_post_hook(_share_equal_scales)


def _to_the_end(steps: list[Callable[[], Any]]) -> None:
    """Each step frees an old weight, so there is no way back: an interrupt is raised after the last. Any may repeat."""
    pending = collections.deque(steps)
    try:
        while pending:
            pending[0]()
            pending.popleft()
    finally:
        for step in pending:
            step()


def check_device(device: torch.device) -> None:
    if device.type == "cuda" and not has_fp8(device):
        major, minor = torch.cuda.get_device_capability(device)
        raise OpirError(
            f"{torch.cuda.get_device_name(device)} (sm_{major}{minor}) has no fp8 arithmetic, which needs an NVIDIA "
            "GPU of sm_89 or later. Keep the model in 16 bits here, or convert it on the CPU for another GPU."
        )


def _before_loading(read: tuple[str, ...], model: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """A state dict may hold in fp8 a layer that was left here for fear of a read. It is loaded as it was saved."""
    saved = [name for name in read if f"{prefix}{name}.weight_scale" in state]
    plain = {name: layer for name in saved if type(layer := model.get_submodule(name)) is nn.Linear}
    check_saved(model, state, prefix, replaced=list(plain.values()))
    for name, layer in plain.items():
        model.set_submodule(name, Fp8Linear.from_linear(layer))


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

    with contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        for name in names:
            undo.enter_context(watch(name))
        model.eval()  # so that running statistics stay as they are
        if callable(calibration):
            calibration(model)
        for inputs in () if callable(calibration) else calibration:
            model(**inputs) if isinstance(inputs, Mapping) else model(*inputs if type(inputs) is tuple else [inputs])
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
