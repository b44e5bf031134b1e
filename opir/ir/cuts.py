"""Which dimensions of a call can be cut into parts that are computed apart.

`Rowwise` says that rows are independent, but not what an op's other tensors belong to: a vector may hold a value for
each column or for each row, and a matrix may be a table. Equal sizes prove nothing. So the op's function is tried on
meta tensors with one dimension stretched, and what must stretch along with it is what must be cut along with it.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.ir.signature import Args, tensors_in, with_tensors

if TYPE_CHECKING:
    from opir.ir.op import Op

_STRETCH = 101
_BATCHED: dict["Op", tuple[tuple[str, ...], int]] = {}
_Step = tuple["Op", Args, list[Tensor]]
"""A call of one member, and its outputs."""


@attrs.frozen
class Cut:
    """The dimension to cut in each tensor argument, or None where every part needs it whole; and in each output."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    units: frozenset[int]
    """The numbers of rows, heads or spans that are shared out. Each part must get the same fraction of each."""


@attrs.frozen
class _Outline:
    shape: tuple[int, ...]
    dtype: torch.dtype


def batched(op: "Op", inputs: tuple[str, ...], dims: int) -> None:
    """Declare, for an op that is not rowwise, that the first `dims` dimensions of `inputs` are independent."""
    _BATCHED[op] = inputs, dims


def independent(op: "Op", args: Args) -> list[int]:
    """The places, among the call's tensors, of those that the op declares to have independent parts."""
    names = op.rowwise.inputs if op.rowwise else _BATCHED.get(op, ((), 0))[0]
    owners = [name for name, value in zip(op.signature.names, args, strict=True) for _ in tensors_in([value])]
    return [place for place, name in enumerate(owners) if name in names]


def along(op: "Op", args: Args, place: int, dim: int) -> Cut | None:
    """How to cut the call where its tensor number `place` is cut along `dim`. None if that would change the result."""
    if op in _BATCHED and dim >= _BATCHED[op][1]:
        return None

    def outline(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(map(outline, value))
        if isinstance(value, Tensor):
            return _Outline(tuple(map(_torch.hint, value.shape)), value.dtype)
        return _torch.specialise(value) if isinstance(value, torch.SymInt | torch.SymFloat) else value

    return _search(op, outline(args), place, dim)


@functools.lru_cache(maxsize=4096)
def _search(op: "Op", outlines: Args, place: int, dim: int) -> Cut | None:
    with _torch.unobserved(), torch.no_grad(), _torch.no_autocast():
        args = _torch.tree_map_only(_Outline, lambda o: torch.empty(o.shape, dtype=o.dtype, device="meta"), outlines)
        tensors, rows = list(tensors_in(args)), independent(op, args)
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
            return [None, *alike]

        for dims in itertools.product(*map(options, range(len(tensors)))):
            after = _try(op, with_tensors(args, map(_stretched, tensors, dims)), by_fake)
            if after is not None:
                return _compare(before, after, dims)
    return None


def _stretched(tensor: Tensor, dim: int | None) -> Tensor:
    return tensor.new_empty([size * _STRETCH if n == dim else size for n, size in enumerate(tensor.shape)])


def _try(op: "Op", args: Args, by_fake: bool) -> list[_Step] | None:
    """Each member's call, and last the whole's. None if the arguments do not fit together."""
    steps: list[_Step] = []

    def apply(member: "Op", given: Args) -> Any:
        member.check(given)
        result = member.fake(given) if by_fake else member.signature.call(member.native, given)
        steps.append((member, given, list(tensors_in([result]))))
        return result

    with contextlib.suppress(Exception):  # a user's function may refuse them in any way
        outputs = list(tensors_in([op.evaluate(args, apply)]))
        return [*steps, (op, args, outputs)]
    return None


def _compare(before: list[_Step], after: list[_Step], dims: Sequence[int | None]) -> Cut | None:
    units: set[int] = set()
    for (member, args, outputs), (_, stretched, grown) in zip(before[:-1], after, strict=False):
        pairs = list(zip(tensors_in(args), tensors_in(stretched), strict=True))
        rows = [pairs[number] for number in independent(member, args)]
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
    return Cut(tuple(dims), tuple(grown[0] for grown in found), frozenset(units))


def _grown(old: Tensor, new: Tensor) -> Iterator[int]:
    """The dimensions that stretched, unless any changed in another way."""
    changed = [n for n, (a, b) in enumerate(zip(old.shape, new.shape, strict=False)) if a != b]
    if old.dim() == new.dim() and all(new.shape[n] == old.shape[n] * _STRETCH for n in changed):
        yield from changed
