"""Dropping writes where only the written tensor itself is read afterwards.

The copy that `op.inplace` leaves would cost a kernel, and would keep the op from fusing with the one before it.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

from torch import fx
from torch.fx import Node

from opir import _torch
from opir.distributed import sharding
from opir.lowering.effects import Effects, function_name, storages, view_chain
from opir.lowering.nodes import Call, evaluate, same_shape, source_line, tensor, value
from opir.lowering.noop import see_through_dropout
from opir.lowering.report import Note, Report
from opir.lowering.rewrite import Pass
from opir.lowering.temporaries import drop_fills, take_out_of_place
from opir.lowering.views import (
    is_view,
    read_sizes_from_inputs,
    reads_addresses,
    reads_layout,
    reads_only_shape,
    repeats_elements,
)

_DIVISIONS = ("split", "split_with_sizes", "chunk", "unbind")


class WriteForwardingPass(Pass):
    """Drops the copy after `op.inplace`, and takes steps on temporaries out of place, where nothing can tell."""

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        for graph in graphs:
            read_sizes_from_inputs(graph)
            see_through_dropout(graph, nested=graph is not graphs[0])
            take_out_of_place(graph, report)
            drop_fills(graph, report)
            copies = [copy for copy in graph.find_nodes(op="call_method", target="copy_") if _source_call(copy)]
            if not copies:
                continue
            forwarder = _Forwarder(graph)
            # Last first: where every layer writes to one residual, each reader then moves once.
            for write in reversed(copies):
                if not report.at_limit:
                    forwarder.forward(write, report)


def _source_call(write: Node) -> Call | None:
    """The op call whose result `target.copy_(result)` stores as it is."""
    if len(write.args) != 2 or write.kwargs or tensor(write.args[1]) is None:
        return None
    result: Any = write.args[1]
    old, new = value(write.args[0]), value(result)
    if (old.dtype, old.device) != (new.dtype, new.device) or not same_shape(old.shape, new.shape):
        return None
    # A copy of DTensors may redistribute, and whether one passes gradients on depends on the grad mode.
    if sharding.involved([old]) or old.requires_grad or new.requires_grad:
        return None
    return Call.of(result.args[0] if result.target is operator.getitem else result)


class _Forwarder:
    def __init__(self, graph: fx.Graph) -> None:
        self.effects = Effects(graph)
        self.addressed = storages(
            source for node in filter(reads_addresses, graph.nodes) for source in node.all_input_nodes
        )
        # Only views made before the write in hand are asked about, and no later forwarding has moved those.
        self.views_of = functools.cache(_used_views)

    def forward(self, write: Node, report: Report) -> None:
        """After `target.copy_(result)`, let the readers of `target` take the op's result."""
        target: Any = write.args[0]
        result: Any = write.args[1]
        made, memory = _source_call(write), storages([target])
        if not made or len(result.users) > 1 or memory & self.addressed or memory & self.effects.reshaped:
            return
        if any(self.effects.lasting.get(storage, write) < write for storage in memory):
            return
        if not self._seen_through_target_alone(target, write):
            return
        readers = [*(reader for reader in target.users if reader > write), *write.users]
        views = _views_among(readers, memory)
        same_strides = same_shape(value(target).stride(), value(result).stride())
        if not same_strides and not _strides_are_free(target, [target, write, *views], write, self.effects):
            return
        for reader in readers:
            reader.replace_input_with(target, result)
            reader.replace_input_with(write, result)
        report.record(Note("forward_write", f"no copy after {made.op.name}", source_line(write)))
        write.graph.erase_node(write)
        for view in views:
            view.meta["example_value"] = evaluate(view.target, view.args, view.kwargs)
        moved = {*readers, *(reader for view in views for reader in view.users)}
        self.effects.follow(moved, [write, *moved])

    def _seen_through_target_alone(self, target: Node, write: Node) -> bool:
        """Is the memory an intermediate, and is no older view that overlaps `target` read after the write?"""
        *path, root = view_chain(target)
        if not root.op.startswith("call_") or storages(root.all_input_nodes) & storages([target]):
            return False
        apart = {sibling for view in path for sibling in _siblings(view)}
        pending = [root]
        while pending:
            view = pending.pop()
            if view is not target and any(reader > write for reader in view.users):
                return False
            pending += [made for made in self.views_of(view) if made < write and made not in apart]
        return True


def _used_views(node: Node) -> list[Node]:
    memory = storages([node])
    return [reader for reader in node.users if reader.users and storages([reader]) & memory]


def _siblings(part: Any) -> list[Node]:
    """The other parts of the split that `part` is one of, if they share no element with it."""
    division = part.args[0]
    if part.target is not operator.getitem or function_name(division) not in _DIVISIONS or not division.args:
        return []
    others = [other for other in division.users if other.target is operator.getitem and other.args != part.args]
    return [] if repeats_elements(value(division.args[0])) else others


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


def _strides_are_free(target: Node, views: list[Node], write: Node, effects: Effects) -> bool:
    """May the target become contiguous unnoticed? A reader that copied may then alias, so none may be written."""
    strides = [
        _torch.hint(step)
        for size, step in zip(value(target).shape, value(target).stride(), strict=True)
        if _torch.hint(size) > 1
    ]
    later = [(view, reader) for view in views for reader in view.users if reader > write]
    may_alias = [reader for _, reader in later if not reads_only_shape(reader)]
    exposed = storages([*views, *may_alias])
    # A write to a sibling is apart from the target, though the storage is the same.
    touched = {*views, *(reader for _, reader in later)}
    own = storages([target])
    noticed = (
        any(reads_layout(reader) for _, reader in later)
        or any(effects.writes_after(write, exposed - own))
        or any(touched.intersection(node.all_input_nodes) for node in effects.writes_after(write, own))
    )
    return strides == sorted(strides, reverse=True) and not noticed
