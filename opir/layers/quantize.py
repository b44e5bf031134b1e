"""Converting a model's linear layers and experts to a format of fewer bits, in place."""

import collections
import contextlib
import functools
import logging
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor, nn

from opir.errors import ArgumentError, OpirError
from opir.ir import formats, ops
from opir.ir.dtypes import has_fp8
from opir.ir.formats import PackedFormat
from opir.layers import experts, lora, saving, survey
from opir.layers.fp8 import Fp8Linear, check_saved
from opir.layers.frozen import FrozenLayer
from opir.layers.packed import PackedLinear, PackedStack, PackedWeight
from opir.layers.rounding import WHOLE_ROW, Rounding

L = TypeVar("L", bound=FrozenLayer)
log = logging.getLogger(__name__)

_EXPECTED = {survey.SKIPPED, survey.ROUTER, survey.QUANTISED, lora.ADAPTER, lora.ADDED}
"""Reasons to leave a layer that deserve no warning."""


@attrs.frozen
class Conversion:
    """What `quantize` or `quantize_fp8` did."""

    converted: tuple[str, ...]
    skipped: dict[str, str]
    """Each linear layer or module of experts that stays as it was, and why."""
    format: str = formats.FP8.name
    """With the size of its groups, if it has any."""

    def __str__(self) -> str:
        left = (f"  {name} stays as it is: {why}" for name, why in self.skipped.items())
        return "\n".join([f"Linear layers converted to {self.format}: {len(self.converted)}", *left])


def quantize_fp8(
    model: nn.Module,
    skip: Iterable[str] = survey.USUAL_SKIP,
    *,
    calibration: Iterable[Any] | Callable[[nn.Module], Any] | None = None,
) -> Conversion:
    """Replace each `nn.Linear` in `model` with an `Fp8Linear`. If a layer cannot be made, nothing has changed.

    `skip` names layers, or modules that hold them, by consecutive parts of their dotted names. Activations get a
    scale for each token. With `calibration` they get a static one, from the largest input that each layer sees in it:
    it holds inputs of the model (a tensor, a tuple or a dictionary each), or is a function that runs the model.
    """
    return _convert("quantize_fp8", model, skip, None, None, calibration)


def quantize(
    model: nn.Module,
    format: str | PackedFormat,
    *,
    group_size: int | None = None,
    skip: Iterable[str] = survey.USUAL_SKIP,
) -> Conversion:
    """Round the linear layers and the experts in `model` to a format. If a layer cannot be made, nothing has changed.

    `format` is "int4", "mxfp4", "fp8_block", one from `ir.register_format`, or "fp8". The last makes `Fp8Linear`s, as
    `quantize_fp8` does, and stores experts as "fp8_block" with one scale for each row. Routers stay as they are.

    `group_size` inputs share a scale: a multiple of 32, or -1 for a whole row. It is 128 unless the format has a size
    of its own. `skip` names layers, or modules that hold them, by consecutive parts of their dotted names.
    """
    return _convert("quantize", model, skip, *check_arguments(format, group_size))


def check_arguments(format: str | PackedFormat, group_size: int | None) -> tuple[Rounding | None, Rounding]:
    """Returns how `quantize` packs linear layers, which is None for fp8, and how it packs experts."""
    if format not in (formats.FP8.name, formats.FP8):
        rounding = Rounding.checked(format, group_size)
        return rounding, rounding
    if group_size not in (None, WHOLE_ROW):
        raise ArgumentError(
            f"quantize: group_size is {group_size!r}, and fp8 has a scale for each row. Leave it out, or use fp8_block."
        )
    return None, Rounding(formats.find("fp8_block"), WHOLE_ROW, 1)


def _convert(
    caller: str,
    model: nn.Module,
    skip: Iterable[str],
    linears: Rounding | None,
    stacks: Rounding | None,
    calibration: Any = None,
) -> Conversion:
    """Linear layers become `Fp8Linear`s without `linears`, and experts stay without `stacks`."""
    if not isinstance(model, nn.Module) or isinstance(model, nn.Linear):
        raise ArgumentError(
            f"{caller} converts the layers within a module, not a {type(model).__name__}. "
            f"For one layer, use opir.layers.{'PackedLinear' if linears else 'Fp8Linear'}.from_linear."
        )
    places, skipped = survey.layers(model, skip, caller, linears, stacks)
    for names in places:
        for name, weight in _weights(model, names[0]).items():
            if not linears:
                check_device(weight.device)
            if not weight.is_meta and not all(extreme.isfinite() for extreme in weight.detach().aminmax()):
                raise ArgumentError(f"{caller}: {name} holds NaN or infinity. Repair it, or name it in skip.")
    scales = {} if calibration is None else _calibrate(model, [names[0] for names in places], calibration)
    steps: list[Callable[[], Any]] = []
    unread = (survey.READ, survey.EXTRA, lora.ADDED)
    read = () if linears else tuple(name for name, why in skipped.items() if why in unread)
    if places or read:
        steps += [functools.partial(_watch_loading, model, read)]
    for names in places:
        steps += [_prepared(model, names, linears, stacks, scales.get(names[0]))]
    steps += [functools.partial(share_equal_scales, model), functools.partial(lora.guard_tuners, FrozenLayer, model)]
    _to_the_end(steps)
    done = Conversion(tuple(name for names in places for name in names), skipped, str(linears or formats.FP8.name))
    if set(skipped.values()) - _EXPECTED or not places:
        log.warning("%s", done)
    return done


def _weights(model: nn.Module, name: str) -> dict[str, Tensor]:
    layer = model.get_submodule(name)
    own = ("weight",) if isinstance(layer, nn.Linear) else experts.stack_names(layer)
    return {f"{name}.{last}": getattr(layer, last) for last in own}


def _prepared(
    model: nn.Module, names: list[str], linears: Rounding | None, stacks: Rounding | None, input_scale: Tensor | None
) -> Callable[[], None]:
    """Round one layer, and return the step that installs the result. The step keeps no old weight alive."""
    old = model.get_submodule(names[0])
    if stacks and experts.is_experts(old):
        return functools.partial(_install_experts, old, _new_stacks(old, stacks))
    return functools.partial(_install, model, names, _new_linear(old, linears, input_scale))


def _new_linear(old: Any, rounding: Rounding | None, input_scale: Tensor | None) -> FrozenLayer:
    layer: FrozenLayer
    if rounding:
        layer = PackedLinear.from_linear(old, rounding.format, **rounding.sizes(old.weight.shape[1]))
    else:
        layer = Fp8Linear.from_linear(old, input_scale)
    layer._keep_notes_of(old)
    return _parked(layer)


def _new_stacks(module: nn.Module, rounding: Rounding) -> list[tuple[PackedStack, torch.device]]:
    return [
        (_parked(PackedStack.from_matrices(own, rounding.format, **rounding.sizes(own.shape[2]))), own.device)
        for own in (experts.matrices(module, name) for name in experts.stack_names(module))
    ]


def _parked(layer: L) -> L:
    """A new layer waits in the host's memory, so that a GPU never holds both copies of the model."""
    return layer if layer.weight.is_meta else _moved(layer, torch.device("cpu"))


@torch.inference_mode(False)  # as in from_linear
def _moved(layer: L, device: torch.device) -> L:
    return layer.to(device)


def _install(model: nn.Module, names: list[str], layer: FrozenLayer) -> None:
    _moved(layer, model.get_submodule(names[0]).weight.device)  # type: ignore[arg-type]
    for name in names:
        model.set_submodule(name, layer)


def _install_experts(module: nn.Module, stacks: list[tuple[PackedStack, torch.device]]) -> None:
    experts.pack_experts(module, *(_moved(stack, device) for stack, device in stacks))


def _watch_loading(model: nn.Module, read: tuple[str, ...]) -> None:
    model.register_load_state_dict_pre_hook(functools.partial(_before_loading, read))
    model.register_load_state_dict_post_hook(share_equal_scales)
    saving.watch(model)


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
    _check_packed(model, state, prefix)
    check_saved(model, state, prefix, replaced=list(plain.values()))
    for name, layer in plain.items():
        model.set_submodule(name, Fp8Linear.from_linear(layer))


def _check_packed(model: nn.Module, state: dict[str, Any], prefix: str) -> None:
    """Each packed layer would check its own tensors only after those before it had been loaded."""
    for name, layer in model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        if isinstance(layer, PackedWeight):
            layer.check_saved(state, f"{name}.", getattr(state, "_metadata", {}).get(name, {}))
            continue
        plain = [name] if type(layer) is nn.Linear else []
        if experts.is_experts(layer) and not isinstance(layer, experts.PackedExperts):
            plain = [f"{name}.{own}" for own in experts.stack_names(layer)]
        if packed := next((own for own in plain if f"{own}.scale" in state and "scale" not in dir(layer)), None):
            raise ArgumentError(
                f"{packed} is saved in a packed format, and is not quantised here. Call opir.quantize with the "
                "arguments that made the saved model."
            )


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


def share_equal_scales(model: nn.Module, *_: Any) -> None:
    """Siblings that read one input get equal scales. As one tensor, they let the compiler quantise that input once."""
    for parent in model.modules():
        known: dict[Any, nn.Parameter] = {}
        for layer in parent.children():
            if isinstance(layer, Fp8Linear) and (scale := layer.input_scale) is not None and not scale.is_meta:
                layer.input_scale = known.setdefault((scale.device, scale.item()), scale)


_share_equal_scales = share_equal_scales
"""Pickled models may name their hook so."""
