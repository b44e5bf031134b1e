"""Each `quant_method`: what its config says of a layer, and the config that it would give to a model."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from opir.hf.checkpoints import compressed
from opir.hf.checkpoints.layouts import Awq, Fp8, Gptq, Layout, Mxfp4
from opir.hf.checkpoints.settings import Settings
from opir.hf.checkpoints.weights import Weight

Layouts = Callable[[Sequence[str]], Layout | None]
"""From a layer's names, in the checkpoint and in the model, to its layout. None if the config leaves it out."""
Weights = Mapping[tuple[str, ...], Weight]


@attrs.frozen
class Scheme:
    """A kind of checkpoint."""

    marks: tuple[str, ...]
    """The ends of keys that show a weight to be quantised. Writers differ in how they match names to their lists."""
    layouts: Callable[[Settings], Layouts]
    describe: Callable[[Weights, list[str]], dict[str, Any] | None] = lambda *_: None
    """A config that may hold these weights, given the names of the unquantised layers. Saving checks that it does."""


def _awq(config: Settings) -> Layouts:
    config.choice("bits", (4,), 4)
    for key in ("version", "format", "checkpoint_format"):
        config.choice(key, ("gemm",), "gemm")
    if config.get("backend") == "llm-awq":
        raise config.refusal("backend", "AutoAWQ's layout")
    config.flag("zero_point", True)
    config.absent("dynamic")
    layout = Awq(group_size=config.group_size())
    return lambda _: layout


def _gptq(config: Settings) -> Layouts:
    """The first pattern of `dynamic` that matches a layer leaves it out, or overrides its settings."""
    for key in ("is_marlin_format", "rotation", "adapter"):
        config.absent(key)
    config.choice("pack_dtype", ("int32", "torch.int32"), "int32")
    said = {config.choice(key, ("gptq", "gptq_v2")) for key in ("checkpoint_format", "format") if config.get(key)}
    if len(said) > 1:
        raise config.refusal("format", "it only where it agrees with checkpoint_format")
    borrows = "gptqmodel" in str(config.within("meta").get("quantizer")).lower()

    def layout(own: Settings) -> Layout:
        own.choice("bits", (4,))
        flags = {"symmetric": own.flag("sym", True), "has_order": own.flag("desc_act", False)}
        return Gptq(group_size=own.group_size(), stores_one_less="gptq_v2" not in said, borrows=borrows, **flags)

    usual, dynamic, rules = layout(config), config.within("dynamic"), []
    for text in dynamic.values:
        own = dynamic.within(text)
        found = None if text[:2] == "-:" else layout(Settings({**config.values, **own.values}, own.file, own.path))
        rules.append((config.pattern("dynamic", text.removeprefix("-:").removeprefix("+:")), found))
    return lambda names: next((found for pattern, found in rules if pattern.match(names[0])), usual)


def _describe_gptq(weights: Weights, plain: list[str]) -> dict[str, Any]:
    """It holds what compressed-tensors cannot: a last group that is short."""
    return {
        "bits": 4,
        "group_size": next(iter(weights.values())).group_size,
        "sym": (symmetric := all(weight.zero is None for weight in weights.values())),
        "desc_act": any(weight.order is not None for weight in weights.values()),
        "checkpoint_format": "gptq" if symmetric else "gptq_v2",
        "lm_head": any("lm_head" in layer for layer in weights),
        "dynamic": {f"-:{name.replace('.', '[.]')}$": {} for name in plain},
    }


def _block_fp8(config: Settings) -> Layouts:
    config.choice("fmt", ("e4m3",), "e4m3")
    config.choice("activation_scheme", ("dynamic",), "dynamic")
    layout = Fp8(**config.block("weight_block_size"), scale="weight_scale_inv")
    return lambda _: layout


def _describe_block_fp8(weights: Weights, plain: list[str]) -> dict[str, Any] | None:
    block = max([weight.group_rows, weight.group_size] for weight in weights.values())
    config = {"fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}
    return config | {"modules_to_not_convert": plain} if block[0] > 1 else None


def _mxfp4(_config: Settings) -> Layouts:
    return lambda _: Mxfp4(in_blocks=True)


def _describe_mxfp4(weights: Weights, plain: list[str]) -> dict[str, Any] | None:
    """Its readers expect stacks of experts, and nothing else."""
    return {"modules_to_not_convert": plain} if all(len(weight.shape) == 3 for weight in weights.values()) else None


SCHEMES = {
    "mxfp4": Scheme(("weight_blocks", "weight_scales"), _mxfp4, _describe_mxfp4),
    "fp8": Scheme(("weight_scale_inv",), _block_fp8, _describe_block_fp8),
    "compressed-tensors": Scheme(("weight_packed", "weight_scale"), compressed.layouts, compressed.describe),
    "gptq": Scheme(("qweight", "qzeros", "scales"), _gptq, _describe_gptq),
    "awq": Scheme(("qweight", "qzeros", "scales"), _awq),
}
"""Saving tries them in this order."""


def find(config: Settings) -> Scheme:
    return SCHEMES[config.choice("quant_method", tuple(sorted(SCHEMES)))]
