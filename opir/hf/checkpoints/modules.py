"""Putting quantised weights into a model's modules."""

import logging
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import nn

from opir.hf.checkpoints.reading import Source, is_transposed
from opir.hf.checkpoints.weights import Weight
from opir.layers import experts, quantize, survey, weight_reads
from opir.layers.fp8 import Fp8Linear
from opir.layers.frozen import FrozenLayer, frozen
from opir.layers.packed import PackedLinear, PackedStack

log = logging.getLogger(__name__)


def obstacles(model: nn.Module, parameters: Mapping[str, Source], trusted: bool) -> dict[str, str]:
    """The parameters that cannot stay packed, each with the reason. `trusted` linear layers have run in this form."""
    keeps_shape = all(source.layout.format == "fp8_block" for source in parameters.values())
    suspects = set() if trusted else weight_reads.suspects(model, (), keeps_shape)
    found = {}
    for name in parameters:
        owner, _, leaf = name.rpartition(".")
        module, why = model.get_submodule(owner), None
        if experts.is_experts(module):
            whole = all(f"{owner}.{stack}" in parameters for stack in experts.stack_names(module))
            why = experts.against(module) if whole else "the experts' other weight is not quantised"
        elif leaf != "weight" or not (type(module) is nn.Linear or is_transposed(module)):
            why = f"a {type(module).__name__} is not a plain linear layer"
        elif type(module) is nn.Linear and not trusted and survey.is_read(model, owner, suspects):
            why = survey.READ
        if why:
            found[name] = why
    return found


def withhold(model: nn.Module, name: str) -> None:
    """Keep transformers from loading or allocating a weight. It becomes a plain attribute on the meta device."""
    owner, _, leaf = name.rpartition(".")
    module = model.get_submodule(owner)
    blank = getattr(module, leaf).detach()
    delattr(module, leaf)
    setattr(module, leaf, blank)


@torch.inference_mode(False)  # inference tensors could not be loaded into, nor pass a gradient
def install(
    model: nn.Module, parameters: Collection[str], unpacked: dict[str, str], read: Callable[[str], Weight]
) -> None:
    for name in parameters:
        owner, _, leaf = name.rpartition(".")
        module: Any = model.get_submodule(owner)
        if name in unpacked:
            matrix = read(name).unpacked(getattr(module, leaf).dtype)
            setattr(module, leaf, frozen((matrix.mT if is_transposed(module) else matrix).contiguous()))
        elif not experts.is_experts(module):
            layer = _linear(read(name), None if module.bias is None else module.bias.detach())
            layer._keep_notes_of(module)
            model.set_submodule(owner, layer.eval())
        elif not isinstance(module, experts.PackedExperts):
            stacks = (_packed(PackedStack, read(f"{owner}.{stack}")) for stack in experts.stack_names(module))
            experts.pack_experts(module, *stacks)
    _share_equal_orders(model)
    quantize.share_equal_scales(model)
    if unpacked:
        name, why = next(iter(unpacked.items()))
        log.warning("Weights unpacked to the model's dtype: %d. The first is %s, as %s.", len(unpacked), name, why)


def _packed(kind: Any, weight: Weight, *bias: Any) -> Any:
    sizes = {"group_size": weight.group_size, "group_rows": weight.group_rows}
    order = None if weight.order is None else weight.order.int()
    return kind.from_tensors(weight.format, weight.codes, weight.scale, weight.zero, *bias, order=order, **sizes)


def _linear(weight: Weight, bias: Any) -> FrozenLayer:
    outputs, inputs = weight.shape
    if not weight.rounds_inputs or outputs % 16 or inputs % 16:
        return _packed(PackedLinear, weight, bias)
    quantize.check_device(weight.codes.device)
    layer = Fp8Linear(inputs, outputs, False, "meta")
    held = {"weight": weight.codes, "weight_scale": weight.scale, "input_scale": weight.input_scale, "bias": bias}
    for name, tensor in held.items():
        setattr(layer, name, None if tensor is None else frozen(tensor))
    return layer


def _share_equal_orders(model: nn.Module) -> None:
    """Siblings that read one input have equal orders. As one tensor, they let the compiler reorder that input once."""
    for parent in model.modules():
        known: list[Any] = []
        for layer in parent.children():
            if isinstance(layer, PackedLinear) and layer.order is not None:
                known.append(layer.order)
                layer.order = next(order for order in known if torch.equal(order, layer.order))
