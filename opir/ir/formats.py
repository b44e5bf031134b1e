"""Weight formats: the ways in which the weight of a product can be stored."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from opir.dispatch import plugins
from opir.errors import ArgumentError, UnknownNameError, choices

__all__ = ["DENSE", "FP8", "K_OUTER", "PackedFormat", "find", "names"]

Packed = tuple[Tensor, Tensor, Tensor | None]
"""A weight's codes, its scales, and any zero points."""


@attrs.frozen
class Format:
    """How a weight of N outputs by K inputs lies in memory."""

    name: str
    dequantise: Callable[..., Tensor] = attrs.field(repr=False)
    """The specification: the stored weight as an (N, K) matrix of numbers that PyTorch can multiply."""
    decoder: str
    """The CUDA stage that decodes the weight in registers."""
    dtype: torch.dtype | None = None
    """The dtype of the stored numbers. None for an ordinary float, which is that of the rows."""
    k_outer: bool = False
    """Whether the stored matrix is (K, N)."""
    tensors: ClassVar[tuple[str, ...]] = ()
    """The parameters of a product that hold the rest of its weight."""
    sizes: ClassVar[tuple[str, ...]] = ()
    """Those that say how these line up with it."""


DENSE = Format("dense", lambda weight: weight, "Dense")
"""The weight of `nn.Linear`."""
K_OUTER = Format("k_outer", lambda weight: weight.mT, "Dense", k_outer=True)
"""The `w` of `x @ w` and of `addmm`."""
FP8 = Format("fp8", lambda weight: weight.float(), "Fp8", torch.float8_e4m3fn)
"""The rows are in fp8 too. The scales are operands of the product, which applies them to the finished sums."""


@attrs.frozen(kw_only=True, repr=False)
class PackedFormat(Format):
    """Codes of a few bits with a scale for each group, beside rows of ordinary floats. `ir.register_format` makes one.

    A `weight` is (..., N, K * bits / 8). A group is `group_size` columns of `group_rows` rows, and the last ones along
    either dimension may be short. `scale` has an element for each group, and so has `zero` unless it is None.
    `dequantise` and `quantise` work on whole groups, each along the last dimension.
    """

    dtype: torch.dtype
    bits: int
    scale_dtypes: tuple[torch.dtype, ...]
    zero_dtypes: tuple[torch.dtype, ...]
    quantise: Callable[[Tensor], Packed] | None
    group_size: int | None
    """The one size that `opir.quantize` may use, if the format has one."""
    group_rows: int
    """What `opir.quantize` uses."""
    ops: dict[str, Any] = attrs.field(factory=dict, init=False, eq=False)
    """Its ops, by the ends of their names: "linear", "experts_up", "experts_down" and "unpack"."""
    tensors: ClassVar[tuple[str, ...]] = ("scale", "zero")
    sizes: ClassVar[tuple[str, ...]] = ("group_size", "group_rows")

    def __repr__(self) -> str:
        return f"<format {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return find, (self.name,)

    @property
    def is_replaced(self) -> bool:
        """Has `register_format(replace=True)` given its name and its ops to another format?"""
        return self.ops["linear"].role.format is not self

    def inputs(self, weight: Any) -> int:
        """The K of a stored weight."""
        return weight.shape[-1] * 8 // self.bits

    def scale_shape(self, stored: Sequence[int], group_size: int, group_rows: int) -> tuple[int, ...]:
        """The shape of the scales and of the zero points, for codes of the shape `stored`."""
        *stack, rows, width = stored
        return *stack, (rows + group_rows - 1) // group_rows, (width * 8 // self.bits + group_size - 1) // group_size

    def unpack(
        self, weight: Tensor, scale: Tensor, zero: Tensor | None, group_size: int, group_rows: int, dtype: torch.dtype
    ) -> Tensor:
        """The (..., N, K) matrix that the tensors stand for, rounded once to `dtype`."""
        *leading, rows, stored = weight.shape
        groups = scale.shape[-1]
        size = stored if groups == 1 else group_size * self.bits // 8
        if groups * size != stored:
            weight = torch.cat([weight, weight.new_zeros(*leading, rows, groups * size - stored)], dim=-1)

        def by_row(given: Tensor) -> Tensor:
            if given.shape[-2] == 1:  # `group_rows` may be far more than there are
                return given.expand(*leading, rows, groups)[..., None]
            return (given if group_rows == 1 else given.repeat_interleave(group_rows, dim=-2))[..., :rows, :, None]

        codes = weight.reshape(*leading, rows, groups, size)
        values = self.dequantise(codes, by_row(scale), None if zero is None else by_row(zero))
        return values.to(dtype).flatten(-2)[..., : stored * 8 // self.bits]

    def pack(self, matrix: Tensor, group_size: int, group_rows: int = 1) -> Packed:
        """The nearest that the format has to a (..., N, K) matrix."""
        if self.quantise is None:
            raise ArgumentError(f"Nothing says how to round a weight to {self.name}. Give register_format a quantise=.")
        *_, rows, inputs = matrix.shape
        if min(group_size, group_rows) < 1 or group_size * self.bits % 8 or inputs * self.bits % 8:
            raise ArgumentError(
                f"{self.name} cannot pack rows of {inputs} in groups of {group_rows} by {group_size}. "
                "Pass positive sizes, such that a row and a group each fill whole bytes."
            )
        size, height = min(group_size, inputs), min(group_rows, rows)
        padded = F.pad(matrix, (0, -inputs % size, 0, -rows % height))
        groups = padded.unflatten(-1, (-1, size)).unflatten(-3, (-1, height)).transpose(-2, -3).flatten(-2)
        codes, scale, zero = self.quantise(groups)
        codes = codes.unflatten(-1, (height, -1)).transpose(-2, -3).flatten(-2).flatten(-3, -2)
        weight = codes[..., :rows, : inputs * self.bits // 8].contiguous()
        return weight, scale[..., 0].contiguous(), None if zero is None else zero[..., 0].contiguous()


_PACKED: dict[str, PackedFormat] = {}


def names() -> list[str]:
    """The names of the packed formats."""
    return list(_PACKED)


def find(name: str) -> PackedFormat:
    """The packed format of this name: "int4", "mxfp4", "fp8_block", or one that `ir.register_format` added."""
    if isinstance(name, str) and name not in _PACKED:
        plugins.load_installed()
    if not isinstance(name, str) or name not in _PACKED:
        raise UnknownNameError(f"There is no packed weight format named {name!r}. {choices(str(name), _PACKED)}")
    return _PACKED[name]
