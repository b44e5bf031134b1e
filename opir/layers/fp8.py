"""A linear layer with fp8 weights and activations, and how it is saved and loaded."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from opir.errors import ArgumentError
from opir.ir import ops
from opir.ir.ops.quant import E4M3
from opir.layers.frozen import FrozenLayer, FrozenLinear, frozen, product_dtype

_QUANTISED_AT_ONCE = 1 << 22
"""Elements. Native quantises through fp32 copies."""


class Fp8Linear(FrozenLayer):
    """As `nn.Linear`, with e4m3 weights that have a scale for each output. Make one with `from_linear`.

    Inputs are quantised with a scale for each token, or with `input_scale` if that is set. The weights are frozen.
    A gradient passes to the input as if it had not been quantised.
    """

    fixed_dtypes = ("weight", "weight_scale", "input_scale")
    bias: nn.Parameter | None
    input_scale: nn.Parameter | None

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, device: Any = None, dtype: Any = None
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = frozen(torch.zeros(out_features, in_features, dtype=E4M3, device=device))
        self.weight_scale = frozen(torch.ones(out_features, 1, dtype=torch.float32, device=device))
        self.register_parameter("bias", frozen(torch.zeros(out_features, dtype=dtype, device=device)) if bias else None)
        self.register_parameter("input_scale", None)
        self.register_state_dict_post_hook(_save_own_scale)
        self.register_load_state_dict_pre_hook(check_saved)
        self.register_load_state_dict_pre_hook(_follow_saved_scale)

    @classmethod
    @torch.inference_mode(False)  # inference tensors could not be loaded into, nor pass a gradient
    @torch.no_grad()
    def from_linear(cls, linear: nn.Linear, input_scale: Tensor | float | None = None) -> "Fp8Linear":
        """The nearest fp8 layer to `linear`.

        `input_scale` is the largest magnitude expected of an input, over 448. Larger inputs saturate.
        """
        weight = linear.weight
        layer = cls(weight.shape[1], weight.shape[0], False, weight.device).train(linear.training)
        if input_scale is not None:
            scale = torch.as_tensor(input_scale, dtype=torch.float32).to(weight.device, copy=True)
            if scale.numel() != 1 or not 0 < scale.item() < float("inf"):
                raise ArgumentError(f"Fp8Linear: input_scale is {input_scale}. Pass one positive number, or None.")
            layer.input_scale = frozen(scale.reshape(1))
        rows = max(_QUANTISED_AT_ONCE // max(layer.in_features, 1), 1)
        for source, *targets in zip(*(t.split(rows) for t in (weight, layer.weight, layer.weight_scale)), strict=True):
            for target, result in zip(targets, ops.dynamic_quant(source), strict=True):
                target.copy_(result)
        layer.bias = None if linear.bias is None else frozen(linear.bias.detach().clone())
        return layer

    def forward(self, x: Tensor) -> Tensor:
        dtype = product_dtype(x)
        bias = None if self.bias is None else self.bias.to(dtype)
        multiply = _StraightThrough.apply if torch.is_grad_enabled() and x.requires_grad else _multiply
        return multiply(x, self.input_scale, self.weight, self.weight_scale, bias, dtype)

    def extra_repr(self) -> str:
        scale = "per token" if self.input_scale is None else "static"
        return f"{self.in_features}, {self.out_features}, bias={self.bias is not None}, input scale {scale}"

    def _admit_adapters(self) -> None:
        if type(self) is Fp8Linear:
            self.__class__ = _AdaptableFp8Linear


class _AdaptableFp8Linear(Fp8Linear, FrozenLinear):  # type: ignore[misc]
    """An `Fp8Linear` that is an `nn.Linear` too, for peft alone. Other code tells unconverted layers by that class."""

    def _get_name(self) -> str:
        return Fp8Linear.__name__


def _multiply(x: Tensor, input_scale: Tensor | None, *rest: Any) -> Tensor:
    quantised = ops.dynamic_quant(x) if input_scale is None else (ops.static_quant(x, input_scale), input_scale)
    return ops.scaled_linear(*quantised, *rest)


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, input_scale: Any, weight: Tensor, scale: Tensor, bias: Any, dtype: Any) -> Tensor:
        ctx.save_for_backward(weight, scale)
        return _multiply(x.detach(), input_scale, weight, scale, bias, dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:  # type: ignore[override]
        weight, scale = ctx.saved_tensors
        by_bias = grad.reshape(-1, grad.shape[-1]).sum(0) if ctx.needs_input_grad[4] else None
        return grad @ (weight.float() * scale).to(grad.dtype), None, None, None, by_bias, None


def _save_own_scale(layer: Fp8Linear, state: dict[str, Any], prefix: str, _: Any) -> None:
    """Layers may share an input scale, and safetensors refuses tensors that share memory."""
    if (key := f"{prefix}input_scale") in state:
        state[key] = state[key].clone()


def check_saved(
    module: nn.Module, state: dict[str, Any], prefix: str, *_: Any, replaced: Collection[nn.Module] = ()
) -> None:
    """Loading would cast 16-bit weights to fp8 with no scale. Refuse before anything under `module` has changed.

    The layers in `replaced` are about to become `Fp8Linear`s.
    """
    for name, layer in module.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        if not isinstance(layer, Fp8Linear) and (isinstance(layer, FrozenLayer) or not isinstance(layer, nn.Linear)):
            continue
        stem, in_fp8 = f"{name}." if name else "", isinstance(layer, Fp8Linear) or layer in replaced
        saved = state.get(f"{stem}weight")
        if saved is not None and (saved.dtype == E4M3) != in_fp8:
            raise ArgumentError(
                f"{stem}weight is saved in {saved.dtype}, and the layer is {type(layer).__name__}. Load unquantised "
                "weights before quantize_fp8; load quantised ones after it, with the same skip."
            )
        if not in_fp8:
            continue
        if saved is not None and f"{stem}weight_scale" not in state:
            raise ArgumentError(f"{stem}weight is saved without {stem}weight_scale. Load a whole state_dict.")
        outputs = layer.out_features
        shapes = {"weight": (outputs, layer.in_features), "weight_scale": (outputs, 1), "input_scale": (1,)}
        for key, shape in shapes.items():
            if (found := state.get(stem + key)) is not None and found.shape != shape:
                raise ArgumentError(
                    f"{stem}{key} is saved with the shape {tuple(found.shape)}, and the layer needs {shape}. "
                    "Load a state_dict that quantize_fp8 made for a model of these sizes."
                )


def _follow_saved_scale(layer: Fp8Linear, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """The saved layer says whether the input scale is static. It is loaded into a tensor that no other shares."""
    if f"{prefix}input_scale" in state:
        layer.input_scale = frozen(layer.weight_scale.new_ones(1))
    elif f"{prefix}weight" in state:
        layer.input_scale = None
