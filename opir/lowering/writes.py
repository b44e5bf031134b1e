"""Dropping the copy that `op.inplace` leaves, where only the written tensor itself is read afterwards.

The copy would cost a kernel, and would keep the op from fusing with the one before it.
"""

import operator
import re
from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.fx import Node

from opir import _torch
from opir.ir import sharding
from opir.lowering.effects import Effects, function_name, storages
from opir.lowering.nodes import Call, evaluate, same_shape, source_line, tensor, value
from opir.lowering.report import Note, Report
from opir.lowering.rewrite import Pass
from opir.lowering.views import is_view, read_sizes_from_inputs, reads_layout

_DIVISIONS = ("split", "split_with_sizes", "chunk", "unbind")


class WriteForwardingPass(Pass):
    """Drops the copy after `op.inplace` where nothing can tell."""

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        for graph in graphs:
            read_sizes_from_inputs(graph)
            _forward_writes(graph, report)


def _forward_writes(graph: fx.Graph, report: Report) -> None:
    """After `target.copy_(result)`, let the readers of `target` take the op's result."""
    copies = list(graph.find_nodes(op="call_method", target="copy_"))
    writes = Effects(graph).writes if copies else {}
    for write in copies:
        if report.at_limit or len(write.args) != 2 or write.kwargs or tensor(write.args[1]) is None:
            continue
        target: Any = write.args[0]
        result: Any = write.args[1]
        old, new = value(target), value(result)
        made = Call.of(result.args[0] if result.target is operator.getitem else result)
        if not made or len(result.users) > 1 or old.dtype != new.dtype or not same_shape(old.shape, new.shape):
            continue
        if sharding.involved([old]):  # the copy may redistribute
            continue
        # Whether a write passes gradients on depends on the grad mode that it is made in.
        if old.requires_grad or new.requires_grad or not _seen_through_target_alone(target, write):
            continue
        readers = [*(reader for reader in target.users if reader > write), *write.users]
        views = _views_among(readers, storages([target]))
        if not same_shape(old.stride(), new.stride()) and not _strides_are_free(
            target, [target, write, *views], write, writes
        ):
            continue
        for reader in readers:
            reader.replace_input_with(target, result)
            reader.replace_input_with(write, result)
        report.record(Note("forward_write", f"no copy after {made.op.name}", source_line(write)))
        graph.erase_node(write)
        for view in views:
            view.meta["example_value"] = evaluate(view.target, view.args, view.kwargs)


def _seen_through_target_alone(target: Node, write: Node) -> bool:
    """Is the memory an intermediate, and is no older view that overlaps `target` read after the write?"""
    memory = storages([target])
    apart: set[Node] = set()
    root: Any = target
    while root.op.startswith("call_") and root.args and storages(root.args[:1]) & memory:
        if root.target is operator.getitem and function_name(root.args[0]) in _DIVISIONS:
            apart |= {part for part in root.args[0].users if part.args[1:] != root.args[1:]}
        root = root.args[0]
    if not root.op.startswith("call_") or storages(root.all_input_nodes) & memory:
        return False
    pending = [root]
    while pending:
        view = pending.pop()
        if view is not target and any(reader > write for reader in view.users):
            return False
        pending += [r for r in view.users if r < write and r not in apart and storages([r]) & memory]
    return True


def _views_among(readers: list[Node], memory: set[int]) -> list[Node]:
    """The readers that are views, or would be of contiguous memory; and theirs in turn."""
    found: set[Node] = set()
    pending = list(readers)
    while pending:
        node = pending.pop()
        if node not in found and (is_view(node) or storages([node]) & memory):
            found.add(node)
            pending += node.users
    return sorted(found)


def _strides_are_free(target: Node, views: list[Node], write: Node, writes: dict[Node, set[int]]) -> bool:
    """May the target become contiguous unnoticed? A reader that copied may then alias, so none may be written."""
    strides = [
        _torch.hint(step)
        for size, step in zip(value(target).shape, value(target).stride(), strict=True)
        if _torch.hint(size) > 1
    ]
    later = [(view, reader) for view in views for reader in view.users if reader > write]
    may_alias = [reader for _, reader in later if not re.fullmatch(r"new_\w+|\w+_like", function_name(reader) or "")]
    exposed = storages([*views, *may_alias])
    # A write to a sibling is apart from the target, though the storage is the same.
    touched = {*views, *(reader for _, reader in later)}
    noticed = any(reads_layout(reader) for _, reader in later) or any(
        memory & (exposed if touched.intersection(node.all_input_nodes) else exposed - storages([target]))
        for node, memory in writes.items()
        if node > write
    )
    return strides == sorted(strides, reverse=True) and not noticed
