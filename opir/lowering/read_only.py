"""The proof of which inputs a lowered graph writes. Its kernels may load the others early."""

from torch import fx

from opir.ir import Reject
from opir.lowering.effects import is_unknown, storages, written
from opir.lowering.nodes import tensor


def written_inputs(graph: fx.Graph) -> tuple[int, ...] | Reject:
    """The places of the inputs that the graph may write, or why it could write any tensor."""
    if unknown := next(filter(is_unknown, graph.nodes), None):
        return Reject(f"{unknown.name} is unknown to opir, and may write any tensor")
    memory = set().union(*map(written, graph.nodes))
    inputs = list(graph.find_nodes(op="placeholder"))
    places = tuple(place for place, node in enumerate(inputs) if memory & storages([node]))
    if any(tensor(inputs[place]) is None for place in places):
        return Reject("it writes to an input that is not one tensor")
    return places
