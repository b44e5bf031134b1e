"""Any connected set of op calls as one call of a composed op."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from torch.fx import Node

from opir.errors import NoProviderError
from opir.ir import Reject, library
from opir.ir.composition import op_of, recipe_of
from opir.ir.recipe import Port, Recipe, Slot
from opir.lowering.nodes import Call, tensor
from opir.lowering.rewrite import Replace
from opir.lowering.selection import Selector


def rowwise_producer(node: Any, readers: Iterable[Call]) -> Call | None:
    """The rowwise call whose first output is `node`, if nothing but `readers` reads that."""
    call = Call.with_first_output(node)
    return call if call and call.op.rowwise and not read_elsewhere(node, readers) else None


def read_elsewhere(node: Any, readers: Iterable[Call]) -> list[Reject]:
    """The near miss, if `node` is the first output of a rowwise call and has other readers than these."""
    call, allowed = Call.with_first_output(node), {reader.node for reader in readers}
    if call and call.op.rowwise and any(n == 0 and not allowed.issuperset(out.users) for n, out in call.outputs()):
        return [Reject(f"the output of {call.op.name} is also read elsewhere")]
    return []


def joined(candidates: Iterable[Sequence[Call]], selector: Selector) -> Iterator[Replace | Reject]:
    """For each group of calls in turn, its replacement by one, or why no kernel takes that."""
    seen = set()
    for calls in candidates:
        nodes = frozenset(call.node for call in calls)
        if len(nodes) > 1 and nodes not in seen:
            seen.add(nodes)
            yield _as_one(sorted({call.node: call for call in calls}.values(), key=lambda call: call.node), selector)


def _as_one(calls: Sequence[Call], selector: Selector) -> Replace | Reject:
    recipe, given, ports = _recipe(calls)
    inside = {call.node for call in calls}
    results = [node for node in ports if not inside.issuperset(node.users)]
    names = ", ".join(call.op.name for call in calls)
    if any(ports[node] not in recipe.ports for node in results):
        return Reject(f"{names} are not one launch: a value between them is also read elsewhere")
    op = op_of(recipe)
    whole = Call(calls[-1].node, op, tuple(given[slot] for slot in recipe.slots))
    try:
        if selector.is_native(op, whole.values()):
            return Reject(f"{names} are not one launch ({selector.reasons(op, whole.values())})")
    except NoProviderError:
        return Reject(f"{names} are not one launch: no listed provider takes them")

    def build(*args: Any) -> list[Any]:
        result = library.call(op, *args)
        return [result[recipe.ports.index(ports[node])] if op.signature.returns_tuple else result for node in results]

    return Replace([*inside, *ports], results, build, whole.args)


def _recipe(calls: Sequence[Call]) -> tuple[Recipe, dict[Slot, Any], dict[Node, Port]]:
    """The recipe, the argument for each of its slots, and the port behind each node that holds an output."""
    parts = [recipe_of(call.op) for call in calls]
    links, shared, start = set(), set(), 0
    given: dict[Slot, Any] = {}
    ports: dict[Node, Port] = {}
    first_use: dict[Node, Slot] = {}
    for call, part in zip(calls, parts, strict=True):
        links |= {((n + start, name), (m + start, out)) for (n, name), (m, out) in part.links}
        for (number, name), argument in zip(part.slots, call.args, strict=True):
            slot = (number + start, name)
            if tensor(argument) is None:
                given[slot] = argument
            elif argument in ports:
                links.add((slot, ports[argument]))
            elif first_use.setdefault(argument, slot) != slot:
                shared.add((slot, first_use[argument]))
            else:
                given[slot] = argument
        for number, node in call.outputs():
            ports[node] = (part.ports[number][0] + start, part.ports[number][1])
        start += len(part.members)
    members = tuple(member for part in parts for member in part.members)
    return Recipe(members, frozenset(links), frozenset(shared)), given, ports
