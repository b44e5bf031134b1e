"""A quantised weight in opir's layout, apart from any layer, and how matrices of a checkpoint make up a stack."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import Tensor

from opir.ir import formats

SYMMETRIC_ZERO = 8


@attrs.frozen(eq=False)
class Weight:
    """The tensors of an (N, K) matrix in a packed format, or of a stack of such matrices."""

    format: str
    codes: Tensor
    scale: Tensor
    group_size: int
    group_rows: int = 1
    zero: Tensor | None = None
    order: Tensor | None = None
    """The input that each stored column multiplies."""
    rounds_inputs: bool | None = False
    """Whether the inputs are in fp8 too. None where a config may say either."""
    input_scale: Tensor | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], formats.find(self.format).inputs(self.codes))

    def unpacked(self, dtype: torch.dtype) -> Tensor:
        stored = self.codes, self.scale, self.zero, self.group_size, self.group_rows
        matrix = formats.find(self.format).unpack(*stored, dtype)
        return matrix if self.order is None else matrix.take_along_dim(self.order.argsort()[..., None, :], -1)

    def zeros(self) -> Tensor:
        """The zero points of int4, whether or not they are stored."""
        return torch.full_like(self.scale, SYMMETRIC_ZERO, dtype=torch.uint8) if self.zero is None else self.zero & 15

    def columns(self) -> Tensor:
        """The order, whether or not it is stored."""
        *stack, _, inputs = self.shape
        return torch.arange(inputs, device=self.codes.device).expand(*stack, -1) if self.order is None else self.order

    def regrouped(self, rows: int) -> "Weight | None":
        """The same numbers in groups of `rows` rows. None if the rows of such a group differ in their scales."""
        if rows == self.group_rows:
            return self
        changed: dict[str, Any] = {}
        for name, given in (("scale", self.scale), ("zero", self.zero)):
            if given is not None:
                each = self._by_row(given, self.group_rows)
                changed[name] = each[..., ::rows, :].contiguous()
                if not torch.equal(self._by_row(changed[name], rows), each):
                    return None
        return attrs.evolve(self, group_rows=rows, **changed)

    def _by_row(self, given: Tensor, rows: int) -> Tensor:
        return given.repeat_interleave(rows, dim=-2)[..., : self.codes.shape[-2], :]


def stacked(pieces: Sequence[Weight], count: int) -> Weight:
    """Matrices alike in format and sizes, as a stack of `count`. Those of one expert follow each other, row by row."""
    parts, rows, height = len(pieces) // count, pieces[0].group_rows, pieces[0].shape[0]
    fine: list[Any] = [piece.regrouped(rows if parts == 1 else math.gcd(rows, height)) for piece in pieces]

    def joined(tensors: list[Tensor]) -> Tensor:
        return torch.cat(tensors).unflatten(0, (count, -1))

    whole = attrs.evolve(
        fine[0],
        codes=joined([piece.codes for piece in fine]),
        scale=joined([piece.scale for piece in fine]),
        zero=joined([piece.zeros() for piece in fine]) if any(piece.zero is not None for piece in fine) else None,
        order=joined([p.columns() for p in fine[::parts]]) if any(p.order is not None for p in fine) else None,
    )
    # A block of the stack may lie across two matrices, which then have smaller ones.
    usual = formats.find(whole.format).group_rows if parts > 1 and rows > 1 else rows
    return whole.regrouped(max(rows, usual)) or whole.regrouped(rows) or whole


def unstacked(whole: Weight, parts: int) -> list[Weight]:
    """The inverse of `stacked`."""
    count, height = whole.shape[0], whole.shape[1] // parts
    fine: Any = whole if parts == 1 else whole.regrouped(math.gcd(whole.group_rows, height))
    pieces = [
        attrs.evolve(
            fine,
            codes=fine.codes[expert].chunk(parts)[part],
            scale=fine.scale[expert].chunk(parts)[part],
            zero=None if fine.zero is None else fine.zero[expert].chunk(parts)[part],
            order=None if fine.order is None else fine.order[expert],
        )
        for expert in range(count)
        for part in range(parts)
    ]
    coarse: list[Any] = [piece.regrouped(whole.group_rows) for piece in pieces]
    return coarse if all(coarse) else pieces


def to_nibbles(packed: Tensor) -> Tensor:
    """Bytes or words along the last dimension, as a uint8 for each four bits, the lowest first."""
    data = packed.flatten().contiguous().view(torch.uint8)
    return torch.stack([data & 15, data >> 4], dim=-1).view(*packed.shape[:-1], -1)


def to_bytes(nibbles: Tensor) -> Tensor:
    nibbles = F.pad(nibbles, (0, nibbles.shape[-1] % 2))
    return (nibbles[..., ::2] | nibbles[..., 1::2] << 4).contiguous()


def to_words(data: Tensor) -> Tensor:
    """Bytes along the last dimension as int32, with zeros to fill the last word."""
    return F.pad(data, (0, -data.shape[-1] % 4)).flatten().view(torch.int32).view(*data.shape[:-1], -1)


def from_words(words: Tensor) -> Tensor:
    return words.flatten().contiguous().view(torch.uint8).view(*words.shape[:-1], -1)
