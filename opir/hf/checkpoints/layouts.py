"""The ways in which checkpoints store one weight: its tensors, and their conversion to and from opir's layout."""

import math
import warnings
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor

from opir.hf.checkpoints.weights import SYMMETRIC_ZERO, Weight, from_words, to_bytes, to_nibbles, to_words
from opir.ir.dtypes import FLOATS
from opir.ir.ops.quant import E4M3

Tensors = dict[str, Tensor]
"""By the ends of their keys."""
Shape = tuple[int, ...]

_WORDS, _BYTES, _INDICES = (torch.int32,), (torch.uint8,), (torch.int32, torch.int64)
_ONE_IN_EACH_NIBBLE = 0x11111111


class BadTensorError(Exception):
    """A tensor's values are impossible. The arguments are the end of its key, and what is wrong."""


@attrs.frozen
class Stored:
    """What one tensor must be."""

    dtypes: tuple[torch.dtype, ...]
    shape: Shape
    optional: bool = False


@attrs.frozen(kw_only=True)
class Layout:
    """What a config says of one weight. A `shape` is the (..., N, K) of the matrix that the tensors stand for."""

    format: ClassVar[str]
    group_size: int | None = None
    """None for a whole row."""
    group_rows: int | None = 1
    """None for all rows."""
    has_zeros: bool = False
    has_order: bool = False
    rounds_inputs: bool = False
    has_input_scale: bool = False

    def tensors(self, shape: Shape) -> dict[str, Stored]:
        raise NotImplementedError

    def read(self, tensors: Tensors, shape: Shape) -> Weight:
        raise NotImplementedError

    def write(self, weight: Weight) -> Tensors:
        """The tensors that store a weight from `fitted`. They may include some that this layout does not list."""
        raise NotImplementedError

    def fitted(self, weight: Weight) -> Weight | None:
        """The weight in this layout's groups. None unless the layout holds it exactly."""
        *_, rows, inputs = weight.shape
        fits = (
            (weight.format, min(weight.group_size, inputs)) == (self.format, min(self.group_size or inputs, inputs))
            and (self.has_zeros or weight.zero is None)
            and (self.has_order or weight.order is None)
            and weight.rounds_inputs in (None, self.rounds_inputs)
            and self.has_input_scale == (weight.input_scale is not None)
        )
        return weight.regrouped(self.group_rows or rows) if fits else None

    def _grid(self, shape: Shape) -> Shape:
        *stack, rows, inputs = shape
        return *stack, math.ceil(rows / (self.group_rows or rows)), math.ceil(inputs / (self.group_size or inputs))

    def _weight(self, shape: Shape, codes: Tensor, scale: Tensor, **rest: Any) -> Weight:
        sizes = self.group_size or shape[-1], self.group_rows or shape[-2]
        codes = codes if self.format == "fp8_block" else codes[..., : shape[-1] // 2]
        return Weight(self.format, codes.contiguous(), scale.contiguous(), *sizes, **rest)


def _in_words(shape: Shape) -> Shape:
    return *shape[:-1], math.ceil(shape[-1] / 8)


def _swapped(shape: Shape) -> Shape:
    return *shape[:-2], shape[-1], shape[-2]


def _unless_symmetric(zero: Tensor) -> Tensor | None:
    return None if (zero == SYMMETRIC_ZERO).all() else zero.contiguous()


def _sorted_by_group(weight: Weight, tensors: Tensors, ending: str) -> Weight:
    """Act order gives each column's group. opir stores the columns of a group together, and reorders the inputs."""
    if ending not in tensors:
        return weight
    groups = tensors[ending].long()
    usual = (torch.arange(groups.shape[-1], device=groups.device) // weight.group_size).expand_as(groups)
    if torch.equal(groups, usual):
        return weight
    found, order = groups.sort(stable=True)
    if not torch.equal(found, usual):
        raise BadTensorError(ending, f"does not put {weight.group_size} columns in each group, as the config says")
    codes = to_bytes(to_nibbles(weight.codes).take_along_dim(order[..., None, :], -1))
    return attrs.evolve(weight, codes=codes, order=order)


def _in_input_order(weight: Weight) -> tuple[Tensor, Tensor]:
    """The inverse: the words of each row, and each column's group."""
    place, codes = weight.columns().argsort(), weight.codes
    if weight.order is not None:
        codes = to_bytes(to_nibbles(codes).take_along_dim(place[..., None, :], -1))
    return to_words(codes), (place // weight.group_size).int()


@attrs.frozen(kw_only=True)
class Awq(Layout):
    """AWQ's `gemm`: transposed, with eight outputs in a word, the even ones first."""

    format = "int4"
    has_zeros: bool = True

    def tensors(self, shape: Shape) -> dict[str, Stored]:
        grid = _swapped(self._grid(shape))
        words = {"qweight": _in_words(_swapped(shape)), "qzeros": _in_words(grid)}
        return {name: Stored(_WORDS, size) for name, size in words.items()} | {"scales": Stored(FLOATS, grid)}

    def read(self, tensors: Tensors, shape: Shape) -> Weight:
        def by_output(words: Tensor) -> Tensor:
            return to_nibbles(words).unflatten(-1, (-1, 2, 4)).mT.flatten(-3)[..., : shape[-2]].mT

        zero = _unless_symmetric(by_output(tensors["qzeros"]))
        return self._weight(shape, to_bytes(by_output(tensors["qweight"])), tensors["scales"].mT, zero=zero)

    def write(self, weight: Weight) -> Tensors:
        def words(nibbles: Tensor) -> Tensor:
            filled = to_nibbles(to_words(to_bytes(nibbles.mT)))
            return to_words(to_bytes(filled.unflatten(-1, (-1, 4, 2)).mT.flatten(-3)))

        return {"qweight": words(to_nibbles(weight.codes)), "qzeros": words(weight.zeros()), "scales": weight.scale.mT}


@attrs.frozen(kw_only=True)
class Gptq(Layout):
    """Transposed, with eight inputs in a word of the weight, and eight outputs in a word of the zero points."""

    format = "int4"
    has_zeros: bool = True
    symmetric: bool
    stores_one_less: bool
    """Version 1 subtracts from the whole word, so a zero point of 0 borrows from the next."""
    borrows: bool
    """Whether the writer is known to do that. Others overwrite the next ones."""

    def tensors(self, shape: Shape) -> dict[str, Stored]:
        grid = _swapped(self._grid(shape))
        return {
            "qweight": Stored(_WORDS, _swapped(_in_words(shape))),
            "qzeros": Stored(_WORDS, _in_words(grid)),
            "scales": Stored(FLOATS, grid),
            "g_idx": Stored(_INDICES, (*shape[:-2], shape[-1]), optional=not self.has_order),
        }

    def read(self, tensors: Tensors, shape: Shape) -> Weight:
        zero = to_nibbles(tensors["qzeros"] + self.stores_one_less * _ONE_IN_EACH_NIBBLE)[..., : shape[-2]].mT
        if self.symmetric and (zero == (other := SYMMETRIC_ZERO + (1 if self.stores_one_less else -1))).all():
            actual = "gptq_v2" if self.stores_one_less else "gptq"
            raise BadTensorError("qzeros", f"gives zero points of {other}, not 8. Set checkpoint_format to {actual!r}")
        if self.stores_one_less and not self.borrows and (zero == 0).any():
            warnings.warn(
                "This GPTQ checkpoint has zero points of 0 in version 1 of the format. If AutoGPTQ wrote it, their "
                "neighbours were lost then, and those weights are wrong. Prefer a symmetric or gptq_v2 checkpoint.",
                stacklevel=1,
            )
        codes, scale = from_words(tensors["qweight"].mT), tensors["scales"].mT
        return _sorted_by_group(self._weight(shape, codes, scale, zero=_unless_symmetric(zero)), tensors, "g_idx")

    def write(self, weight: Weight) -> Tensors:
        words, groups = _in_input_order(weight)
        zeros = to_words(to_bytes(weight.zeros().mT)) - self.stores_one_less * _ONE_IN_EACH_NIBBLE
        return {"qweight": words.mT, "qzeros": zeros, "scales": weight.scale.mT, "g_idx": groups}


@attrs.frozen(kw_only=True)
class PackedInt4(Layout):
    """compressed-tensors' `pack-quantized`: opir's own bytes, as words. Zero points have eight outputs in a word."""

    format = "int4"

    def tensors(self, shape: Shape) -> dict[str, Stored]:
        grid = self._grid(shape)
        return {
            "weight_packed": Stored(_WORDS, _in_words(shape)),
            "weight_scale": Stored(FLOATS, grid),
            "weight_shape": Stored(_INDICES, (len(shape),)),
            **({"weight_zero_point": Stored(_WORDS, _swapped(_in_words(_swapped(grid))))} if self.has_zeros else {}),
            **({"weight_g_idx": Stored(_INDICES, (*shape[:-2], shape[-1]))} if self.has_order else {}),
        }

    def read(self, tensors: Tensors, shape: Shape) -> Weight:
        if (said := tuple(tensors["weight_shape"].tolist())) != shape:
            raise BadTensorError("weight_shape", f"says {said}, and the config's model needs {shape}")
        zero = to_nibbles(tensors["weight_zero_point"].mT)[..., : shape[-2]].mT.contiguous() if self.has_zeros else None
        weight = self._weight(shape, from_words(tensors["weight_packed"]), tensors["weight_scale"], zero=zero)
        return _sorted_by_group(weight, tensors, "weight_g_idx")

    def write(self, weight: Weight) -> Tensors:
        words, groups = _in_input_order(weight)
        return {
            "weight_packed": words,
            "weight_scale": weight.scale,
            "weight_shape": torch.tensor(weight.shape),
            "weight_zero_point": to_words(to_bytes(weight.zeros().mT)).mT,
            "weight_g_idx": groups,
        }


@attrs.frozen(kw_only=True)
class Fp8(Layout):
    """An e4m3 matrix, with a scale for each block, each row or the whole."""

    format = "fp8_block"
    scale: str = "weight_scale"
    """The end of the scales' key."""

    def tensors(self, shape: Shape) -> dict[str, Stored]:
        one = (*shape[:-2], 1)
        return {
            "weight": Stored((E4M3,), shape),
            self.scale: Stored(
                (*FLOATS, torch.float8_e8m0fnu, torch.uint8), self._grid(shape) if self.group_rows else one
            ),
            **({"input_scale": Stored(FLOATS, one)} if self.has_input_scale else {}),
        }

    def read(self, tensors: Tensors, shape: Shape) -> Weight:
        scale, input_scale = tensors[self.scale], tensors.get("input_scale")
        if input_scale is not None and not (input_scale.isfinite() & (input_scale > 0)).all():
            raise BadTensorError("input_scale", "is not a positive number")
        scale = (scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale).float()
        inputs = {
            "rounds_inputs": self.rounds_inputs,
            "input_scale": None if input_scale is None else input_scale.float(),
        }
        weight = self._weight(shape, tensors["weight"], scale.view(self._grid(shape)), **inputs)
        # Two matrices of a stack can differ in their one scale, and the fp8 product takes a scale for each row.
        return weight.regrouped(self.group_rows or 1) or weight

    def write(self, weight: Weight) -> Tensors:
        inputs = {} if weight.input_scale is None else {"input_scale": weight.input_scale}
        return {"weight": weight.codes, self.scale: weight.scale if self.group_rows else weight.scale[..., 0], **inputs}


@attrs.frozen(kw_only=True)
class Mxfp4(Layout):
    """opir's own bytes and scales. With `in_blocks`, the 16 bytes of a group have a dimension to themselves."""

    format = "mxfp4"
    group_size: int | None = 32
    in_blocks: bool

    @property
    def _endings(self) -> tuple[str, str]:
        return ("weight_blocks", "weight_scales") if self.in_blocks else ("weight_packed", "weight_scale")

    def tensors(self, shape: Shape) -> dict[str, Stored]:
        grid, (codes, scale) = self._grid(shape), self._endings
        stored = (*grid, 16) if self.in_blocks else (*shape[:-1], shape[-1] // 2)
        return {codes: Stored(_BYTES, stored), scale: Stored(_BYTES, grid)}

    def read(self, tensors: Tensors, shape: Shape) -> Weight:
        codes, scale = (tensors[ending] for ending in self._endings)
        return self._weight(shape, codes.view(*shape[:-1], -1), scale)

    def fitted(self, weight: Weight) -> Weight | None:
        return None if weight.shape[-1] % 32 else super().fitted(weight)

    def write(self, weight: Weight) -> Tensors:
        codes, scale = self._endings
        return {codes: weight.codes.unflatten(-1, (-1, 16)) if self.in_blocks else weight.codes, scale: weight.scale}
