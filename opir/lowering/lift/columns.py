"""Which columns of which tensor a node holds. Strides tell, so slices, splits and regroupings need no case each."""

from typing import Any

import attrs
from torch import Tensor
from torch.fx import Node

from opir import _torch
from opir.lowering.canonical import widened
from opir.lowering.nodes import same_shape, value
from opir.lowering.views import viewed

_MOST_VIEWS = 32


@attrs.frozen
class Columns:
    """The values `root[..., picks]`, perhaps in a wider dtype."""

    root: Node
    picks: range
    path: list[Node] = attrs.field(eq=False, factory=list)
    """The views and casts from the node up to `root`, both included."""


def columns(node: Node) -> Columns | None:
    """`node` as columns of the earliest tensor with its rows. None unless it has a fixed number of columns."""
    if (count := width(value(node))) is None:
        return None
    found, path = Columns(node, range(count), [node]), [node]
    while len(path) < _MOST_VIEWS:
        if path[-1] is found.root and (source := widened(found.root)) is not None:
            path.append(source)
            found = Columns(source, found.picks, list(path))
        elif above := viewed(path[-1]):
            path += above
            if (picks := _picks(value(found.root), value(path[-1]))) is not None:
                found = Columns(path[-1], picks[found.picks.start : found.picks.stop : found.picks.step], list(path))
        else:
            break
    return found


def width(x: Any) -> int | None:
    """The size of a tensor's last dimension, if it is the same in every call."""
    if not isinstance(x, Tensor) or x.dim() == 0:
        return None
    size = _torch.hint(x.shape[-1])
    return size if _torch.certainly(x.shape[-1] == size) else None


def _picks(part: Tensor, whole: Tensor) -> range | None:
    """The columns of `whole` that `part`, a view of the same memory, is."""
    count, total = width(part), width(whole)
    if count is None or total is None or not same_shape(part.shape[:-1], whole.shape[:-1]):
        return None
    if count == 0:
        return range(total, total)
    rows = zip(part.shape[:-1], part.stride(), whole.stride(), strict=False)
    unit, offset = whole.stride(-1), part.storage_offset() - whole.storage_offset()
    if _torch.hint(unit) == 0 or not all(
        _torch.certainly(size == 1) or _torch.certainly(a == b) for size, a, b in rows
    ):
        return None
    start, step = (_torch.hint(distance) // _torch.hint(unit) for distance in (offset, part.stride(-1)))
    if start < 0 or step < 1 or not same_shape((offset, part.stride(-1)), (start * unit, step * unit)):
        return None
    picks = range(total)[start::step][:count]
    return picks if len(picks) == count else None
