"""The config of compressed-tensors: groups of layers, each with a layout."""

import collections
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from opir.hf.checkpoints.layouts import Fp8, Layout, Mxfp4, PackedInt4
from opir.hf.checkpoints.settings import Settings
from opir.hf.checkpoints.weights import Weight

_EVERY_LAYER = "Linear"
_FORMATS = {
    ("int", 4): ("pack-quantized",),
    ("float", 8): ("float-quantized", "naive-quantized"),
    ("float", 4): ("mxfp4-pack-quantized",),
}


def layouts(config: Settings) -> Callable[[Sequence[str]], Layout | None]:
    """The function that gives each layer's layout.

    `ignore` wins over any target. A layer's name wins over a pattern, and that over a class.
    """
    config.absent("transform_config")
    config.within("sparsity_config").choice("format", ("dense",), "dense")
    groups = config.within("config_groups")
    named: dict[str, Layout | None] = {}
    patterns: list[tuple[re.Pattern[str], Layout | None]] = []
    for group in map(groups.within, groups.values):
        layout = _layout(group, config) if group.get("weights") else None
        for target in group.names("targets"):
            if target.startswith("re:"):
                patterns.append((group.pattern("targets", target[3:]), layout))
            named[target] = layout
    patterns.sort(key=lambda pair: pair[0].pattern)
    ignored = set(config.names("ignore"))
    ignored_patterns = [config.pattern("ignore", text[3:]) for text in ignored if text.startswith("re:")]

    def of(names: Sequence[str]) -> Layout | None:
        if names[0] in ignored or any(pattern.match(names[0]) for pattern in ignored_patterns):
            return None
        found = [named[name] for name in names if name in named]
        found += [layout for pattern, layout in patterns if any(map(pattern.match, names))]
        return found[0] if found else named.get(_EVERY_LAYER)

    return of


def _layout(group: Settings, config: Settings) -> Layout:
    weights, inputs = group.within("weights"), group.within("input_activations")
    kind = weights.choice("type", ("int", "float"), "int")
    bits = weights.choice("num_bits", (4,) if kind == "int" else (8, 4), 8)
    (group if group.get("format") else config).choice("format", _FORMATS[kind, bits])
    group.absent("output_activations")
    weights.absent("dynamic")
    implied = {None: "tensor", -1: "channel"}.get(weights.get("group_size") and (weights.group_size() or -1), "group")
    strategies = ("tensor", "channel", "group", "block") if bits == 8 else ("channel", "group")
    strategy = weights.choice("strategy", strategies, implied)
    sizes: dict[str, Any] = {"group_rows": None if strategy == "tensor" else 1}
    if strategy == "group":
        sizes["group_size"] = weights.group_size()
    elif strategy == "block":
        sizes = weights.block("block_structure")
    if bits == 4:
        group.absent("input_activations")
    if kind == "int":
        order = weights.choice("actorder", ("group", "dynamic", True, "weight", "static", False), False)
        has_zeros = not weights.flag("symmetric", True)
        return PackedInt4(**sizes, has_zeros=has_zeros, has_order=order in ("group", "dynamic", True))
    weights.choice("symmetric", (True,), True)
    if bits == 4:
        weights.choice("group_size", (32,))
        return Mxfp4(in_blocks=False)
    if not inputs.values:
        return Fp8(**sizes)
    for key, supported in {"type": "float", "num_bits": 8}.items():
        inputs.choice(key, (supported,))
    inputs.choice("symmetric", (True,), True)
    if static := not inputs.flag("dynamic", False):
        inputs.choice("strategy", ("tensor",), "tensor")
    return Fp8(**sizes, rounds_inputs=strategy in ("tensor", "channel"), has_input_scale=static)


def describe(weights: Mapping[tuple[str, ...], Weight], plain: list[str]) -> dict[str, Any] | None:
    """The commonest kind of layer is the default, and the others are named."""
    whole_rows = all(weight.group_size >= weight.shape[-1] for weight in weights.values())
    rounding = any(weight.rounds_inputs for weight in weights.values())
    groups, targets = {}, collections.defaultdict[str, list[str]](list)
    for names, weight in weights.items():
        if (group := _group(weight, whole_rows, rounding)) is None:
            return None
        groups[repr(group)] = group
        targets[repr(group)] += names
    first, *others = sorted(groups, key=lambda key: -len(targets[key]))
    listed = [groups[first] | {"targets": [_EVERY_LAYER]}]
    listed += [groups[key] | {"targets": sorted(set(targets[key]))} for key in others]
    formats = {group["format"] for group in listed}
    return {
        "config_groups": {f"group_{index}": group for index, group in enumerate(listed)},
        "format": formats.pop() if len(formats) == 1 else "mixed-precision",
        "ignore": plain,
        "quantization_status": "compressed",
    }


def _group(weight: Weight, whole_rows: bool, others_round: bool) -> dict[str, Any] | None:
    kind, bits = {"int4": ("int", 4), "mxfp4": ("float", 4), "fp8_block": ("float", 8)}[weight.format]
    size, inputs = weight.group_size, weight.shape[-1]
    weights: dict[str, Any] = {"type": kind, "num_bits": bits, "symmetric": weight.zero is None, "dynamic": False}
    if weight.group_rows > 1 and bits == 8:
        weights |= {"strategy": "block", "block_structure": [weight.group_rows, size]}
    elif weight.format != "mxfp4" and (size > inputs or (size == inputs and (whole_rows or bits == 8))):
        weights |= {"strategy": "channel"}
    elif inputs % size:
        return None
    else:
        weights |= {"strategy": "group", "group_size": size}
    weights |= {"scale_dtype": "torch.uint8"} if weight.format == "mxfp4" else {}
    weights |= {} if weight.order is None else {"actorder": "group"}
    dynamic = weight.input_scale is None
    rounding = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": dynamic}
    rounding["strategy"] = "token" if dynamic else "tensor"
    # Experts are said to round their inputs where the other layers do, so that the model has one group.
    follows = weight.rounds_inputs is None and others_round and (bits, weights["strategy"]) == (8, "channel")
    activations = rounding if weight.rounds_inputs or follows else None
    return {"format": _FORMATS[kind, bits][0], "weights": weights, "input_activations": activations}
