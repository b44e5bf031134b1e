"""Removing views that change nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from opir import _torch
from opir.dispatch.arguments import tensors_in
from opir.lowering.canonical import canonical
from opir.lowering.edit import Editor
from opir.lowering.effects import Effects, is_barrier, is_input, is_unknown, storages
from opir.lowering.nodes import evaluate, needs_gradient, same_shape, source_line, subgraphs, value, value_key
from opir.lowering.report import Note, Report
from opir.lowering.rewrite import Replace, RewritePass, Rule, rewrite
from opir.lowering.views import is_idle_dropout, is_view, read_sizes_from_inputs, same_view


def _idle_views() -> Rule:
    earliest: dict[Any, Node] = {}

    def first_alike(node: Node) -> Node:
        """The first node seen with this memory and layout. Only where that is another can a chain be idle."""
        fake = value(node)
        layout = map(_torch.hint, (*fake.shape, *fake.stride(), fake.storage_offset()))
        key = _torch.storage_id(fake), *layout
        earliest[key] = min(node, earliest.get(key, node))
        return earliest[key]

    def drop_idle_views(node: Node) -> Replace | None:
        """A chain of reshapes, whole slices, transpositions and casts that ends where it began is its own input."""
        if not is_view(node) or value(node).layout != torch.strided:
            return None
        first_alike(node.args[0])  # type: ignore[arg-type]
        chain, source, limit = [], node, first_alike(node)
        while source > limit and is_view(source):
            chain.append(source)
            source = source.args[0]  # type: ignore[assignment]
            if same_view(node, source):
                held = _caller_holds_both(node, source)
                return None if held else Replace(chain, [node], lambda same: same, (source,))
        return None

    return drop_idle_views


def _caller_holds_both(view: Node, source: Node) -> bool:
    """The two must then stay two objects, since either can be reshaped in place."""
    output = next((reader for reader in view.users if reader.op == "output"), None)
    others = [node for node in output.all_input_nodes if node is not view] if output else []
    return output is not None and (is_input(source) or not storages(others).isdisjoint(storages([source])))


def see_through_dropout(graph: fx.Graph, nested: bool) -> list[Node]:
    """An idle dropout returns its input, though the example value is a copy. Make that the input's own value.

    Returns the dropouts for which that was possible.
    """
    if not (idle := set(filter(is_idle_dropout, graph.nodes))):
        return []
    fixed, effects, copies, seen = _fixed_values(graph, nested), Effects(graph), set[int](), []
    for node in graph.nodes:
        if node in idle and _torch.is_plain_fake(value(node)):
            source = canonical(node)[1]
            own, both = storages([node]) - storages([source]), storages([node, source])
            if not own.isdisjoint(fixed) or not both.isdisjoint(effects.reshaped):
                continue
            # The trace may have relied on the copy's layout, so only a write is worth a change of that.
            may_be_written = not both.isdisjoint(effects.writers) or [user.op for user in node.users] == ["output"]
            if may_be_written or _laid_out_alike(value(node), value(source)):
                copies |= own
                node.meta[value_key(node)] = value(source)
                seen.append(node)
        elif copies & storages([node]):
            with torch.set_grad_enabled(needs_gradient(node)):
                node.meta[value_key(node)] = evaluate(node.target, node.args, node.kwargs)
    return seen


def _fixed_values(graph: fx.Graph, nested: bool) -> set[int]:
    """The storages whose example values cannot be worked out again, or are shared with another graph."""
    nodes = graph.output_node().all_input_nodes if nested else []
    for node in graph.nodes:
        if subgraphs(node):
            nodes += [node, *node.all_input_nodes]
        elif is_unknown(node) or not _torch.has_value([*tensors_in([value(node)])]):
            nodes.append(node)
    return storages(nodes)


def _laid_out_alike(a: torch.Tensor, b: torch.Tensor) -> bool:
    moving = [dim for dim, size in enumerate(a.shape) if not _torch.certainly(size == 1)]
    return same_shape(*([x.storage_offset(), *map(x.stride, moving)] for x in (a, b)))


def _drop_dropout(node: Node, report: Report) -> None:
    """It returns the very object that it was given, so no write and no backward can tell that it is gone."""
    if not report.at_limit and not is_barrier(node):
        report.record(Note("drop_idle_views", "simplified", source_line(node)))
        node.replace_all_uses_with(canonical(node)[1])
        node.graph.erase_node(node)


class NoOpEliminationPass(RewritePass):
    """Removes views, casts and dropouts that give back the tensor they started from."""

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        for graph in graphs:
            read_sizes_from_inputs(graph)
            for dropout in see_through_dropout(graph, nested=graph is not graphs[0]):
                _drop_dropout(dropout, report)
            rewrite(Editor(graph), (_idle_views(), *self.rules), report, firm=not self.rules)
