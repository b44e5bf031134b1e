"""Layers whose weights are in a packed format, such as "int4", "mxfp4" or "fp8_block".

`PackedLinear` stands in for an `nn.Linear`. `PackedStack` holds a matrix for each expert of a mixture, and
`opir.layers.pack_experts` puts two of them into a transformers experts module. Each class is made in three ways:

    PackedLinear("int4", 4096, 1024, group_size=128, zero=True, device="meta")  # to be loaded into
    PackedLinear.from_tensors("int4", weight, scale, zero, group_size=128)  # around these tensors, with no copy
    PackedLinear.from_linear(linear, "int4", group_size=128)  # by rounding to nearest

For N outputs and K inputs, the frozen parameters are as below. In a stack, each has the experts as a first dimension.

    weight  (N, K * bits / 8)                              the codes
    scale   (ceil(N / group_rows), ceil(K / group_size))
    zero    as `scale`, or None
    order   (K,) int32 or int64, or None                   stored column `j` multiplies the input `order[j]`
    bias    (N,), or None                                  not in a stack

For GPTQ's act order, `order` is `g_idx.argsort(stable=True)`, and the columns of `weight` are stored in that order.
"""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from opir.errors import ArgumentError
from opir.ir import formats
from opir.ir.formats import Packed, PackedFormat
from opir.ir.ops.packed_checks import check_weight
from opir.layers.frozen import FrozenLayer, FrozenLinear, frozen, product_dtype

_PACKED_AT_ONCE = 1 << 22
"""Elements. Rounding goes through fp32 copies."""
_INDEX_DTYPES = (torch.int32, torch.int64)
_NOTE = "opir_format"


def as_format(format: str | PackedFormat) -> PackedFormat:
    return format if isinstance(format, PackedFormat) else formats.find(format)


class PackedWeight(FrozenLayer):
    """The tensors of a packed matrix, or of a stack of them. `.to(dtype)` and `.half()` leave them as they are."""

    fixed_dtypes = ("weight", "scale", "zero", "order")
    rank: ClassVar[int]
    scale: nn.Parameter
    zero: nn.Parameter | None
    order: nn.Parameter | None

    def __init__(
        self,
        format: str | PackedFormat,
        shape: tuple[int, ...],
        group_size: int,
        group_rows: int,
        zero: bool,
        order: bool,
        scale_dtype: torch.dtype | None,
        device: Any,
    ) -> None:
        super().__init__()
        name, self.format = type(self).__name__, as_format(format)
        *stack, outputs, inputs = shape
        bits, scale_dtypes, zero_dtypes = self.format.bits, self.format.scale_dtypes, self.format.zero_dtypes
        if not all(type(n) is int and n > 0 for n in (*shape, group_size, group_rows)) or inputs * bits % 8:
            raise ArgumentError(
                f"{name}: the weight is {shape}, in groups of {group_rows} by {group_size}. "
                "Pass positive integers, such that a row fills whole bytes."
            )
        self.in_features, self.out_features, self.group_size, self.group_rows = inputs, outputs, group_size, group_rows
        stored = (*stack, outputs, inputs * bits // 8)
        groups = self.format.scale_shape(stored, group_size, group_rows)
        if scale_dtype is None:
            scale_dtype = torch.float32 if torch.float32 in scale_dtypes else scale_dtypes[0]
        self._hold(
            torch.zeros(stored, dtype=self.format.dtype, device=device),
            torch.zeros(groups, dtype=scale_dtype, device=device),
            torch.zeros(groups, dtype=(*zero_dtypes, torch.uint8)[0], device=device) if zero else None,
            torch.arange(inputs, dtype=torch.int32, device=device).repeat(*stack, 1) if order else None,
        )
        self.register_state_dict_post_hook(_after_saving)
        self.register_load_state_dict_pre_hook(_follow_saved)

    def _hold(self, weight: Tensor, scale: Tensor, zero: Tensor | None, order: Tensor | None) -> None:
        self._check(type(self).__name__, weight, scale, zero, order)
        for name, tensor in zip(self.fixed_dtypes, (weight, scale, zero, order), strict=True):
            self.register_parameter(name, None if tensor is None else frozen(tensor))

    def _check(self, who: str, weight: Tensor, scale: Tensor, zero: Tensor | None, order: Tensor | None) -> None:
        check_weight(self.format, who, self.rank, weight, scale, zero, self.group_size, self.group_rows)
        if order is None:
            return
        shape = (*weight.shape[:-2], self.in_features)
        fits = order.dtype in _INDEX_DTYPES and order.shape == shape and order.device == weight.device
        if not fits or not (order.is_meta or (order.sort().values == torch.arange(shape[-1]).to(order)).all()):
            raise ArgumentError(
                f"{who}: order is {order.dtype} of shape {tuple(order.shape)} on {order.device}. Pass int32 or int64 "
                f"of shape {shape} on {weight.device}, with each number from 0 to {shape[-1] - 1} once in a row."
            )

    @classmethod
    def _around(cls, format: str | PackedFormat, packed: Packed, order: Tensor | None, **sizes: int) -> Self:
        format, weight = as_format(format), packed[0]
        if weight.dim() != cls.rank:
            raise ArgumentError(f"{cls.__name__}: weight has shape {tuple(weight.shape)}. Pass {cls.rank} dimensions.")
        make: Callable[..., Self] = cls
        layer = make(format, *weight.shape[:-2], format.inputs(weight), weight.shape[-2], device="meta", **sizes)
        layer._hold(*packed, order)
        return layer

    def unpack(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The (..., N, K) weight that the tensors stand for, with its columns in the order of the inputs."""
        stored = self.format.ops["unpack"](self.weight, self.scale, self.zero, self.group_size, self.group_rows, dtype)
        if self.order is None:
            return stored
        return stored.take_along_dim(self.order.argsort().unsqueeze(-2), dim=-1)

    def describe(self) -> str:
        """The format and its groups, in words."""
        return f"{self.format.name} in groups of {f'{self.group_rows} by ' * (self.group_rows > 1)}{self.group_size}"

    def check_saved(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
        """Refuse saved tensors that are not a whole weight of this format and these sizes."""
        weight, scale, zero, order = saved = [state.get(prefix + name) for name in self.fixed_dtypes]
        fix = "Load unquantised weights before opir.quantize; load quantised ones after it, with the same arguments."
        if (own := prefix.removesuffix(".")) in state:
            raise ArgumentError(f"{own} is saved unquantised, and the layer is {self.describe()}. {fix}")
        if all(tensor is None for tensor in saved):
            return
        if (noted := metadata.get(_NOTE, self.describe())) != self.describe():
            raise ArgumentError(f"{prefix}weight is saved as {noted}, and the layer is {self.describe()}. {fix}")
        if weight is not None and (weight.dtype, weight.shape) != (self.weight.dtype, self.weight.shape):
            raise ArgumentError(
                f"{prefix}weight is saved in {weight.dtype} with the shape {tuple(weight.shape)}, and the layer, which "
                f"is {self.describe()}, needs {self.weight.dtype} with {tuple(self.weight.shape)}. {fix}"
            )
        if weight is None or scale is None:
            raise ArgumentError(f"{prefix}weight and {prefix}scale are not both saved. Load a whole state_dict. {fix}")
        self._check(f"The saved {prefix}weight does not fit {self.describe()}", weight, scale, zero, order)

    def extra_repr(self) -> str:
        held = "".join(f", {name}" for name in ("zero", "order", "bias") if getattr(self, name, None) is not None)
        sizes = (*self.weight.shape[:-2], self.in_features, self.out_features)
        return f"{', '.join(map(str, sizes))}, {self.describe()}{held}"


class PackedLinear(PackedWeight, FrozenLinear):  # type: ignore[misc]
    """As `nn.Linear`, with a frozen weight in a packed format. Inputs are not quantised, and gradients reach them.

    `bias`, `zero` and `order` say whether the layer has these. `dtype` is that of the bias.
    """

    rank = 2

    def __init__(
        self,
        format: str | PackedFormat,
        in_features: int,
        out_features: int,
        *,
        group_size: int,
        group_rows: int = 1,
        bias: bool = False,
        zero: bool = False,
        order: bool = False,
        scale_dtype: torch.dtype | None = None,
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(format, (out_features, in_features), group_size, group_rows, zero, order, scale_dtype, device)
        self.register_parameter("bias", frozen(torch.zeros(out_features, dtype=dtype, device=device)) if bias else None)

    @classmethod
    def from_tensors(
        cls,
        format: str | PackedFormat,
        weight: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
        bias: Tensor | None = None,
        *,
        group_size: int,
        group_rows: int = 1,
        order: Tensor | None = None,
    ) -> Self:
        """A layer around these tensors, which are checked and not copied."""
        layer = cls._around(format, (weight, scale, zero), order, group_size=group_size, group_rows=group_rows)
        if bias is not None:
            if bias.shape != weight.shape[:1] or bias.device != weight.device or not bias.is_floating_point():
                raise ArgumentError(
                    f"PackedLinear: bias is {bias.dtype} of shape {tuple(bias.shape)} on {bias.device}. "
                    f"Pass {layer.out_features} floats on {weight.device}, or None."
                )
            layer.bias = frozen(bias)
        return layer

    @classmethod
    @torch.inference_mode(False)  # inference tensors could not be loaded into, nor pass a gradient
    @torch.no_grad()
    def from_linear(
        cls, linear: nn.Linear, format: str | PackedFormat, *, group_size: int, group_rows: int = 1
    ) -> Self:
        """The nearest that the format has to `linear`."""
        packed = _rounded(as_format(format), linear.weight, group_size, group_rows)
        bias = None if linear.bias is None else linear.bias.detach().clone()
        layer = cls.from_tensors(format, *packed, bias, group_size=group_size, group_rows=group_rows)
        return layer.train(linear.training)

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(product_dtype(x))
        if self.order is not None:
            if x.shape[-1] != self.in_features:
                raise ArgumentError(f"PackedLinear: x has shape {tuple(x.shape)}. Pass rows of {self.in_features}.")
            x = x.index_select(-1, self.order)
        bias = None if self.bias is None else self.bias.to(x.dtype)
        return self.format.ops["linear"](x, self.weight, self.scale, self.zero, bias, self.group_size, self.group_rows)


class PackedStack(PackedWeight):
    """A packed (N, K) matrix for each of `count` experts. `order` has a row for each. Biases are not kept here."""

    rank = 3

    def __init__(
        self,
        format: str | PackedFormat,
        count: int,
        in_features: int,
        out_features: int,
        *,
        group_size: int,
        group_rows: int = 1,
        zero: bool = False,
        order: bool = False,
        scale_dtype: torch.dtype | None = None,
        device: Any = None,
    ) -> None:
        shape = count, out_features, in_features
        super().__init__(format, shape, group_size, group_rows, zero, order, scale_dtype, device)

    @classmethod
    def from_tensors(
        cls,
        format: str | PackedFormat,
        weight: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
        *,
        group_size: int,
        group_rows: int = 1,
        order: Tensor | None = None,
    ) -> Self:
        """A stack around these tensors, which are checked and not copied."""
        return cls._around(format, (weight, scale, zero), order, group_size=group_size, group_rows=group_rows)

    @classmethod
    @torch.inference_mode(False)  # as in from_linear
    @torch.no_grad()
    def from_matrices(
        cls, matrices: Tensor, format: str | PackedFormat, *, group_size: int, group_rows: int = 1
    ) -> Self:
        """The nearest that the format has to `matrices`, which is (count, N, K)."""
        packed = _rounded(as_format(format), matrices, group_size, group_rows)
        return cls.from_tensors(format, *packed, group_size=group_size, group_rows=group_rows)

    def up(self, x: Tensor, indices: Tensor, bias: Tensor | None) -> Tensor:
        """The format's `experts_up` of `x`, (tokens, inputs)."""
        if self.order is not None:
            x = self._in_order(x[:, None].expand(*indices.shape, -1), indices, self.order)
        return self.format.ops["experts_up"](x, indices, *self._operands(bias, x.dtype))

    def down(self, x: Tensor, indices: Tensor, routing_weights: Tensor, bias: Tensor | None) -> Tensor:
        """The format's `experts_down` of `x`, (tokens, k, inputs)."""
        if self.order is not None:
            x = self._in_order(x, indices, self.order)
        return self.format.ops["experts_down"](x, indices, routing_weights, *self._operands(bias, x.dtype))

    def _in_order(self, x: Tensor, indices: Tensor, order: Tensor) -> Tensor:
        if x.shape[-1] != self.in_features:
            raise ArgumentError(f"PackedStack: x has shape {tuple(x.shape)}. Pass rows of {self.in_features}.")
        # A slot that names no expert adds nothing, whatever its row holds.
        return x.gather(-1, order[indices.clamp(0, order.shape[0] - 1)].long())

    def _operands(self, bias: Tensor | None, dtype: torch.dtype) -> tuple[Any, ...]:
        bias = None if bias is None else bias.to(dtype)
        return self.weight, self.scale, self.zero, bias, self.group_size, self.group_rows


def _rounded(format: PackedFormat, weight: Tensor, group_size: int, group_rows: int) -> Packed:
    """`format.pack`, a few rows or a few matrices at a time."""
    if not weight.is_floating_point() or weight.element_size() == 1:
        raise ArgumentError(f"The weight is {weight.dtype}, so it is quantised already. Pass an unquantised one.")
    whole = group_rows if weight.dim() == 2 else 1
    if weight.is_meta or weight.numel() <= _PACKED_AT_ONCE or (weight.dim() == 2 and len(weight) <= whole) or whole < 1:
        return format.pack(weight.detach(), group_size, group_rows)
    if weight.dim() == 3 and len(weight) == 1:
        parts: Any = _rounded(format, weight[0], group_size, group_rows)
        return tuple(None if part is None else part[None] for part in parts)  # type: ignore[return-value]
    step = max(_PACKED_AT_ONCE // weight[0].numel() // whole, 1) * whole
    parts = zip(*(_rounded(format, chunk, group_size, group_rows) for chunk in weight.split(step)), strict=True)
    return tuple(None if part[0] is None else torch.cat(part) for part in parts)  # type: ignore[return-value]


def _after_saving(layer: PackedWeight, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    # Two formats can have tensors of the same shapes. `torch.save` keeps this note, and safetensors does not.
    metadata[_NOTE] = layer.describe()
    if (key := f"{prefix}order") in state:  # layers may share one, and safetensors refuses tensors that share memory
        state[key] = state[key].clone()


def _follow_saved(layer: PackedWeight, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *_: Any) -> None:
    """The saved layer says whether there are zero points and an order, and gives the scales their dtype."""
    layer.check_saved(state, prefix, metadata)
    for name in ("scale", "zero", "order") if f"{prefix}weight" in state else ():
        saved: Any = state.get(prefix + name)
        own = getattr(layer, name)
        fits = saved is not None and own is not None and saved.dtype == own.dtype
        # Another layer may share the order, and must keep it.
        if not fits or (name == "order" and (own.is_meta or not torch.equal(own, saved.to(own.device)))):
            setattr(layer, name, None if saved is None else frozen(torch.empty_like(saved, device=layer.weight.device)))
