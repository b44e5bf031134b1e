"""Whether Inductor may make the cuts itself.

Given a whole graph, Inductor orders the work by its data alone. It writes inputs at the end, and may repeat a cheap
read wherever the value is used. A splitting op can reach those inputs unseen, so the data must fix the order.
"""

from collections.abc import Sequence

import torch
from torch import fx
from torch.fx import Node

from opir import _torch
from opir.distributed import sharding
from opir.ir import Reject, library
from opir.lowering.effects import storages, written
from opir.lowering.nodes import needs_gradient, tensor, value
from opir.lowering.views import reads_only_shape

# Opaque, so that Inductor cannot compute the value again after a cut.
_SNAPSHOT = library.define("snapshot_before_cut", "(Tensor x) -> Tensor", torch.clone, torch.empty_like)


def pin_order(module: fx.GraphModule, cuts: Sequence[Node]) -> Reject | None:
    """Keep each cut, and each read of an input, in its place. Otherwise change nothing, and say what could move."""
    if odd := next((cut for cut in cuts if not _torch.op_name(cut.target)), None):
        return Reject(f"{odd.name} is not a torch op, and Inductor cuts only at those")
    graph = module.graph
    order = _Order(graph, set(cuts))
    inputs = graph.find_nodes(op="placeholder")
    lasting = storages(inputs)
    changing = storages(node for node in inputs if not isinstance(value(node), torch.nn.Parameter))
    for cut in cuts:
        if not order.follows_cut(cut) or cut not in order.used:
            return Reject(f"Inductor could move or drop {cut.name}, since no data ties it to its place")
    repeatable = []
    for node in graph.nodes:
        if node in order.cuts or not node.op.startswith("call_"):
            continue
        if _written(node) & lasting:
            return Reject(f"{node.name} writes to an input, which Inductor could do on another side of a cut")
        if not _reads(node, changing):
            continue
        pinned = order.follows_cut(node) and (node in order.feeding or order.section[node] == len(cuts))
        if not pinned or (node in order.outliving and not _can_be_copied(node)):
            return Reject(f"{node.name} reads an input, which Inductor could do on another side of a cut")
        repeatable += [node] * (node in order.outliving)
    for node in repeatable:
        with graph.inserting_after(node):
            copy = graph.call_function(_SNAPSHOT, (node,))
        copy.meta.update(node.meta)
        node.replace_all_uses_with(copy, lambda reader: reader.target is not _SNAPSHOT)
    module.recompile()
    return None


def _written(node: Node) -> set[int]:
    """Lowering's conversions of DTensors write nothing."""
    return set() if node.target in (sharding.to_shards, sharding.from_shards, sharding.call_native) else written(node)


def _operands(node: Node) -> list[Node]:
    """The nodes whose values it needs, and not only their shapes or placements."""
    if node.target is sharding.from_shards:
        return node.all_input_nodes[:1]
    return [] if reads_only_shape(node) else node.all_input_nodes


def _reads(node: Node, memory: set[int]) -> bool:
    """Does the node read values from this memory? Views, sizes and `empty_like` do not."""
    if not memory & storages(_operands(node)) or memory & storages([node]):
        return False
    found = value(node)
    return not _torch.has_value(found) if isinstance(found, torch.SymInt | torch.SymFloat) else bool(storages([node]))


def _can_be_copied(node: Node) -> bool:
    fake = tensor(node)
    if fake is None or not _torch.is_plain_fake(fake) or needs_gradient(node):
        return False
    return storages([node]).isdisjoint(storages(node.all_input_nodes))


class _Order:
    """What the flow of data says about each node's place among the cuts."""

    def __init__(self, graph: fx.Graph, cuts: set[Node]) -> None:
        self.cuts = cuts
        self.section: dict[Node, int] = {}
        """How many cuts come before each node."""
        self._awaited: dict[Node, int] = {}
        sources: dict[Node, list[Node]] = {}
        last_writer: dict[int, Node] = {}
        count = 0
        for node in graph.nodes:
            given = _operands(node)
            sources[node] = [*given, *(last_writer[memory] for memory in storages(given) if memory in last_writer)]
            self.section[node] = count
            self._awaited[node] = max((self._awaited[s] + (s in cuts) for s in sources[node]), default=0)
            last_writer.update(dict.fromkeys(_written(node), node))
            count += node in cuts

        inputs = storages(graph.find_nodes(op="placeholder"))
        self.used = {graph.output_node(), *(cut for cut in cuts if written(cut) & inputs)}
        """The nodes that a result, or a cut's write to an input, needs."""
        self.feeding = set(cuts)
        """The nodes that the next cut needs."""
        self.outliving: set[Node] = set()
        """The nodes whose values are also needed by work that may run after the next cut."""
        for node in reversed(graph.nodes):
            for source in sources[node]:
                near = self.section[source] == self.section[node]
                if node in self.used:
                    self.used.add(source)
                if near and node in self.feeding:
                    self.feeding.add(source)
                stays_before = near and (node in cuts or (node in self.feeding and node not in self.outliving))
                if self.section[source] < len(cuts) and not stays_before:
                    self.outliving.add(source)

    def follows_cut(self, node: Node) -> bool:
        """Does it need the cut before it, if there is one?"""
        return self._awaited[node] == self.section[node]
