"""Which dimensions of a call can be split into parts that are computed apart, as its op's role says.

The role says which dimension of each tensor goes with one of the rows. For a tensor of no declared kind, equal sizes
prove nothing: a vector may hold a value for each column or for each row, and a matrix may be a table. So each
candidate is tried on meta tensors, with that dimension stretched. The same trial shows how the outputs are split.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.dispatch.arguments import Args, tensors_in, with_tensors
from opir.distributed.sharding import Partition
from opir.ir.definition import Definition
from opir.ir.roles import Attention, IndexedProduct, Kind, Product

_STRETCH = 101
_Step = tuple[Definition, Args, list[Tensor]]
"""A call of one member, and its outputs."""


@attrs.frozen
class _Outline:
    shape: tuple[int, ...]
    dtype: torch.dtype


def is_left_to_pytorch(op: Definition) -> bool:
    """For a product of ordinary matrices, PyTorch's rules are the better ones: they can split K too."""
    return _has_one_matrix(op) and op.role.format.dtype is None  # type: ignore[union-attr]


def _has_one_matrix(op: Definition) -> bool:
    return isinstance(op.role, Product) and not isinstance(op.role, IndexedProduct)


def row_places(op: Definition, args: Args) -> list[int]:
    """The places, among the call's tensors, of those that the op declares to have independent parts."""
    rows = op.role.rows if op.role and not _has_one_matrix(op) and not op.updates else ()
    rows = op.rowwise.inputs if op.rowwise else rows
    return [place for place, name in enumerate(_owners(op, args)) if name in rows]


def _owners(op: Definition, args: Args) -> list[str]:
    return [name for name, value in zip(op.signature.names, args, strict=True) for _ in tensors_in([value])]


def along(op: Definition, args: Args, place: int, dim: int) -> Partition | None:
    """How to split the call where its tensor number `place` is split along `dim`. None if that changes the result."""
    if isinstance(op.role, Attention) and dim >= 2:
        return None

    def outline(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(outline, value))
        if isinstance(value, Tensor):
            return _Outline(tuple(map(_torch.hint, value.shape)), value.dtype)
        return _torch.specialise(value) if isinstance(value, torch.SymInt | torch.SymFloat) else value

    return _search(op, outline(args), place, dim)


@functools.lru_cache(maxsize=4096)
def _search(op: Definition, outlines: Args, place: int, dim: int) -> Partition | None:
    with _torch.unobserved(), torch.no_grad(), _torch.no_autocast():
        args = _torch.tree_map_only(_Outline, lambda o: torch.empty(o.shape, dtype=o.dtype, device="meta"), outlines)
        tensors, rows = list(tensors_in(args)), row_places(op, args)
        size, before = tensors[place].shape[dim], _try(op, args, by_fake=False)
        # A fake need not notice arguments that do not line up, so it stands in only where all of them must.
        lined_up = (t.shape == tensors[place].shape if n in rows else t.numel() == 1 for n, t in enumerate(tensors))
        if by_fake := before is None and op.has_own_fake and all(lined_up):
            before = _try(op, args, by_fake)
        if before is None or size < 2:
            return None
        sizes = {size, *(size // span for member, given, _ in before[:-1] if (span := member.span(given)))} - {0, 1}

        def options(number: int) -> list[int | None]:
            shape = tensors[number].shape
            alike = [other for other, length in enumerate(shape) if length in sizes]
            if number in rows and dim < len(shape) and shape[dim] > 1:
                return [dim] if number == place else list(dict.fromkeys([dim, *alike, None]))
            kind = op.role and op.role.kinds.get(_owners(op, args)[number])
            return [_lined_up(kind, shape, tensors[place].dim(), dim)] if kind else [None, *alike]

        for dims in itertools.product(*map(options, range(len(tensors)))):
            after = _try(op, with_tensors(args, map(_stretched, tensors, dims)), by_fake)
            if after is not None:
                return _compare(before, after, dims)
    return None


def _lined_up(kind: Any, shape: Sequence[int], rank: int, dim: int) -> int | None:
    """The dimension of an operand of this kind that goes with `dim` of the rows. None if every part needs it whole."""
    own = {Kind.PER_ROW: dim, Kind.PER_ELEMENT: dim - rank + len(shape), Kind.PER_COLUMN: dim - rank + 1}.get(kind, -1)
    return own if 0 <= own < len(shape) and shape[own] > 1 else None


def _stretched(tensor: Tensor, dim: int | None) -> Tensor:
    return tensor.new_empty([size * _STRETCH if n == dim else size for n, size in enumerate(tensor.shape)])


def _try(op: Definition, args: Args, by_fake: bool) -> list[_Step] | None:
    """Each member's call, and last the whole's. None if the arguments do not fit together."""
    steps: list[_Step] = []

    def apply(member: Definition, given: Args) -> Any:
        member.check(given)
        result = member.fake(given) if by_fake else member.signature.call(member.native, given)
        steps.append((member, given, list(tensors_in([result]))))
        return result

    with contextlib.suppress(Exception):  # a user's function may refuse them in any way
        outputs = list(tensors_in([op.evaluate(args, apply)]))
        return [*steps, (op, args, outputs)]
    return None


def _compare(before: list[_Step], after: list[_Step], dims: Sequence[int | None]) -> Partition | None:
    units: set[int] = set()
    for (member, args, outputs), (_, stretched, grown) in zip(before[:-1], after, strict=False):
        pairs = list(zip(tensors_in(args), tensors_in(stretched), strict=True))
        rows = [pairs[number] for number in row_places(member, args)]
        widths = {old.shape[-1] for old, new in rows if old.shape[-1:] != new.shape[-1:]}
        span = member.span(args) if widths else 1
        if span is None or any(width % span for width in widths):
            return None
        # Of any other width, as from `silu_and_mul` on halves, an output's columns do not follow the input's.
        if widths and not {output.shape[-1] for output in outputs} <= widths | {width // span for width in widths}:
            return None
        units |= {width // span for width in widths}
        units |= {old.shape[n] for old, new in (*pairs, *zip(outputs, grown, strict=True)) for n in _grown(old, new)}
    # An output that every part computed whole would have its gradient counted once for each.
    found = [list(_grown(old, new)) for old, new in zip(before[-1][2], after[-1][2], strict=True)]
    if any(len(grown) != 1 for grown in found):
        return None
    return Partition(tuple(dims), tuple(grown[0] for grown in found), frozenset(units))


def _grown(old: Tensor, new: Tensor) -> Iterator[int]:
    """The dimensions that stretched, unless any changed in another way."""
    changed = [n for n, (a, b) in enumerate(zip(old.shape, new.shape, strict=False)) if a != b]
    if old.dim() == new.dim() and all(new.shape[n] == old.shape[n] * _STRETCH for n in changed):
        yield from changed
