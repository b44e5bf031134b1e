"""Cleaning up after writes to parts of a tensor.

Functionalisation turns each such write into a `slice_scatter` of the whole tensor, and each later read into a
new split of that. These rules run on the functional ATen graph.
"""

import operator
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import fx
from torch.fx import Node

from opir import _torch
from opir.ir import Reject
from opir.lowering.effects import storages, written
from opir.lowering.nodes import same_shape, value
from opir.lowering.report import Report
from opir.lowering.rewrite import Replace, RewritePass
from opir.lowering.views import reads_layout

aten = torch.ops.aten
_SPLITS = (aten.split_with_sizes.default, aten.split.Tensor)


@attrs.frozen
class _Region:
    """Indices `start` to `end` along one dimension of `whole`."""

    whole: Node
    dim: int
    start: Any
    end: Any


def _split_dim(split: Node) -> int:
    return _torch.argument(split, "dim") % value(split.args[0]).dim()


def _sizes(split: Node) -> list[Any]:
    return [part.shape[_split_dim(split)] for part in value(split)]


def _sliced(node: Node, part: Any) -> _Region | None:
    """The region that a `slice` reads or a `slice_scatter` writes, where `part` is that region's value."""
    whole: Any = node.args[0]
    dim = _torch.argument(node, "dim") % value(whole).dim()
    start, size = value(_torch.argument(node, "start")) or 0, value(whole).shape[dim]
    start = start + size if _torch.certainly(start < 0) else start
    if not _torch.certainly(value(_torch.argument(node, "step")) == 1) or not _torch.certainly(start >= 0):
        return None
    return _Region(whole, dim, start, start + part.shape[dim])


def _region_read(node: Node) -> _Region | None:
    if node.target is aten.slice.Tensor:
        return _sliced(node, value(node))
    split: Any = node.args[0] if node.target is operator.getitem else None
    if getattr(split, "target", None) not in _SPLITS:
        return None
    sizes, index = _sizes(split), range(len(value(split)))[node.args[1]]  # type: ignore[index]
    return _Region(split.args[0], _split_dim(split), sum(sizes[:index]), sum(sizes[: index + 1]))


def _layout_is_seen(node: Node) -> bool:
    """Does the node or a view of it leave the graph, get written, or get addressed by its strides?"""
    memory = storages([node])
    pending = [node]
    while pending:
        readers = pending.pop().users
        if any(reads_layout(reader) or written(reader) & memory for reader in readers):
            return True
        pending += [reader for reader in readers if storages([reader]) & memory]
    return False


def merge_equal_splits(node: Node) -> Replace | None:
    """A split that an earlier one has made already."""
    if node.target not in _SPLITS:
        return None
    for other in sorted(node.args[0].users):  # type: ignore[union-attr]
        alike = other < node and other.target in _SPLITS and other.args[0] is node.args[0]
        if alike and _split_dim(other) == _split_dim(node) and same_shape(_sizes(other), _sizes(node)):
            return Replace([], [node], lambda earlier: earlier, (other,))
    return None


def forward_written_region(node: Node) -> Replace | Reject | None:
    """A read of the region just written takes what was written; a read beside it takes the tensor before the write."""
    read = _region_read(node)
    if read is None or read.whole.target is not aten.slice_scatter.default:
        return None
    before, source = read.whole.args[:2]
    write = _sliced(read.whole, value(source))
    if write is None or write.dim != read.dim:
        return Reject("the write is strided, or along another dimension than the read")
    if _layout_is_seen(node):
        return Reject("the region is returned or written as a view of the whole tensor")
    if same_shape((read.start, read.end), (write.start, write.end)):
        return Replace([read.whole], [node], lambda written_part: written_part, (source,), keep_strides=False)
    if not (_torch.certainly(read.end <= write.start) or _torch.certainly(write.end <= read.start)):
        return Reject("the read overlaps the write in part")
    reader: Any = node if node.target is aten.slice.Tensor else node.args[0]

    def read_again(*args: Any) -> Any:
        again = reader.target(*args[:-1], **args[-1])
        return again if reader is node else again[node.args[1]]

    args = (before, *reader.args[1:], dict(reader.kwargs))
    return Replace([read.whole], [node], read_again, args, keep_strides=False)


class SplitCoalescingPass(RewritePass):
    """Merges equal splits of one tensor."""

    post_grad = True
    rules: Sequence[Any] = (merge_equal_splits,)


class ScatterSplitReplacementPass(SplitCoalescingPass):
    """Forwards a region just written to its readers. A write that nothing then reads is dropped."""

    rules = (merge_equal_splits, forward_written_region)

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        super().run(graphs, report)
        for graph in graphs:
            graph.eliminate_dead_code()
