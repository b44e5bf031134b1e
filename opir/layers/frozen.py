"""What the layers with quantised weights have in common."""

from typing import Any

import torch
from torch import Tensor, nn

from opir import _torch
from opir.layers import lora


class FrozenLayer(_torch.ModuleWithFixedDtypes):
    """A module whose `weight` holds codes, which mean nothing without its other tensors."""

    weight: Tensor
    compute_dtype = None
    """peft casts a new adapter to this. Without the attribute, it would cast it to the dtype of the codes."""

    def __init__(self) -> None:
        nn.Module.__init__(self)
        lora.watch(FrozenLayer)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        lora.watch(FrozenLayer)

    def _keep_notes_of(self, old: nn.Module) -> None:
        """The model's code may have left attributes of its own on the layer that this one replaces."""
        vars(self).update({name: value for name, value in vars(old).items() if not hasattr(self, name)})

    def _admit_adapters(self) -> None:
        """peft is about to look for the layers to adapt."""


class FrozenLinear(FrozenLayer, nn.Linear):
    """A frozen layer that is an `nn.Linear` too, because peft puts adapters on no other class."""

    def reset_parameters(self) -> None:
        """Frozen weights stay as they are."""


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def product_dtype(x: Tensor) -> torch.dtype:
    """The dtype that `F.linear` would give for these rows."""
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if not x.is_meta and torch.is_autocast_enabled(kind) else x.dtype
