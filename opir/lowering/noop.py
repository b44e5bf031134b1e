"""Removing views that change nothing."""

from collections.abc import Sequence

from torch import fx
from torch.fx import Node

from opir.lowering.effects import is_input, storages
from opir.lowering.report import Report
from opir.lowering.rewrite import Replace, RewritePass
from opir.lowering.views import is_view, read_sizes_from_inputs, same_view


def drop_idle_views(node: Node) -> Replace | None:
    """A chain of reshapes, whole slices, transpositions and casts that ends where it began is its own input."""
    chain, source = [], node
    while is_view(source):
        chain.append(source)
        source = source.args[0]  # type: ignore[assignment]
        if same_view(node, source):
            return None if _caller_holds_both(node, source) else Replace(chain, [node], lambda same: same, (source,))
    return None


def _caller_holds_both(view: Node, source: Node) -> bool:
    """The two must then stay two objects, since either can be reshaped in place."""
    output = next((reader for reader in view.users if reader.op == "output"), None)
    others = [node for node in output.all_input_nodes if node is not view] if output else []
    return output is not None and (is_input(source) or not storages(others).isdisjoint(storages([source])))


class NoOpEliminationPass(RewritePass):
    """Removes views and casts that give back the tensor they started from."""

    rules = (drop_idle_views,)

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        for graph in graphs:
            read_sizes_from_inputs(graph)
        super().run(graphs, report)
