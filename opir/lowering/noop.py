"""Removing views that change nothing."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from opir import _torch
from opir.lowering.canonical import canonical
from opir.lowering.edit import Editor
from opir.lowering.effects import function_name, is_input, reshaped_in_place, storages
from opir.lowering.nodes import evaluate, needs_gradient, value, value_key
from opir.lowering.report import Report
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
                # An idle dropout returns the very object that it was given.
                held = _caller_holds_both(node, source) and any(function_name(view) != "dropout" for view in chain)
                return None if held else Replace(chain, [node], lambda same: same, (source,))
        return None

    return drop_idle_views


def _caller_holds_both(view: Node, source: Node) -> bool:
    """The two must then stay two objects, since either can be reshaped in place."""
    output = next((reader for reader in view.users if reader.op == "output"), None)
    others = [node for node in output.all_input_nodes if node is not view] if output else []
    return output is not None and (is_input(source) or not storages(others).isdisjoint(storages([source])))


def see_through_dropout(graph: fx.Graph) -> None:
    """Outside training, dropout returns its input, though the example value is a copy. Make that a view again."""
    if not any(function_name(node) == "dropout" for node in graph.nodes):
        return
    reshaped, copies = reshaped_in_place(graph), set[int]()
    for node in graph.nodes:
        if is_idle_dropout(node):
            source = canonical(node)[1]
            if storages([node]).isdisjoint(reshaped) and _torch.is_plain_fake(value(node)):
                copies |= storages([node]) - storages([source])
                node.meta[value_key(node)] = value(source)
        elif copies & storages([node]):
            with torch.set_grad_enabled(needs_gradient(node)):
                node.meta[value_key(node)] = evaluate(node.target, node.args, node.kwargs)


class NoOpEliminationPass(RewritePass):
    """Removes views, casts and dropouts that give back the tensor they started from."""

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        for graph in graphs:
            read_sizes_from_inputs(graph)
            see_through_dropout(graph)
            rewrite(Editor(graph), (_idle_views(), *self.rules), report, firm=not self.rules)
