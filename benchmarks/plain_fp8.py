"""The peer for fp8: `Fp8Linear` as one would write it in plain PyTorch."""

import torch

from opir.layers import Fp8Linear


class PlainFp8Linear(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.weight, self.weight_scale = layer.weight, layer.weight_scale

    def forward(self, x):
        rows = x.flatten(0, -2).float()
        scale = (rows.abs().amax(-1, keepdim=True) / 448).clamp(min=2.0**-60)
        rows = (rows / scale).clamp(-448, 448).to(self.weight.dtype)
        product = torch._scaled_mm(rows, self.weight.t(), scale, self.weight_scale.t(), out_dtype=x.dtype)
        return product.unflatten(0, x.shape[:-1])


def in_plain_pytorch(model):
    for name, layer in list(model.named_modules()):
        if isinstance(layer, Fp8Linear):
            model.set_submodule(name, PlainFp8Linear(layer))
