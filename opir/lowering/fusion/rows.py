"""The rules that join rowwise ops to one another."""

import operator
from collections.abc import Callable

from torch.fx import Node

from opir import _torch
from opir.distributed import sharding
from opir.ir import Op, Product, Reject, formats
from opir.ir.roles import MAX_SHORT_K
from opir.lowering.canonical import only_reader, written_as
from opir.lowering.fusion.join import cannot_join, join, read_elsewhere, refusal, rowwise_producer, view_path
from opir.lowering.lift.patterns import Patterns, shapes_of
from opir.lowering.nodes import Call, described, needs_gradient, readers_around, tensor, value
from opir.lowering.rewrite import Replace
from opir.lowering.selection import Selector


def share_quantisation(node: Node) -> Replace | None:
    """Layers that each quantise one input alike take the first one's result. The producer then has one reader."""
    call = Call.of(node)
    if call is None or not call.op.rowwise or not call.op.rowwise.quantises:
        return None
    if needs_gradient(node):  # autograd would have to add two gradients in fp8
        return None
    earlier, key = map(Call.of, readers_around(call[call.op.rowwise.inputs[0]], node)[0]), described(call.args)
    first = next((other for other in earlier if other and other.op is call.op and described(other.args) == key), None)
    # An op neither changes nor returns its argument, so it cannot tell a shared one.
    if first is None or not all(
        Call.of(user) for own in (first, call) for _, out in own.outputs() for user in out.users
    ):
        return None
    kept, outputs = dict(first.outputs()), call.outputs()
    if not all(number in kept for number, _ in outputs):
        return None
    results, shared = [output for _, output in outputs], [kept[number] for number, _ in outputs]
    return Replace([first.node, node], results, lambda same, *_: same, (shared, *call.args))


def join_epilogue(node: Node, wants: Callable[[Op, Op], bool]) -> Replace | Reject | None:
    """An epilogue takes in each rowwise op that feeds it alone. That pays on every provider, so none is asked."""
    consumer = Call.of(node)
    if consumer is None or not consumer.op.rowwise or not consumer.op.rowwise.epilogue:
        return None
    found = [call for name in consumer.op.rowwise.inputs if (call := rowwise_producer(consumer[name]))]
    producers, reasons = list[Call](), list[str]()
    for producer in (call for call in found if wants(call.op, consumer.op)):
        twice = sum(call.node is producer.node for call in found) > 1
        if (miss := read_elsewhere(producer, []) if twice else cannot_join(producer, consumer)) is None:
            producers.append(producer)
        else:
            reasons.append(miss.reason)
    if not producers:
        return Reject("; ".join(dict.fromkeys(reasons))) if reasons else None
    joined = join([*producers, consumer])
    return joined if isinstance(joined, Reject) else joined.replace()


def is_short(call: Call) -> bool:
    role = call.op.role
    if type(role) is not Product or role.format != formats.DENSE or tensor(call[role.x]) is None:
        return False
    return _torch.certainly(value(call[role.x]).shape[-1] <= MAX_SHORT_K)


def short_products_into(call: Call) -> list[Call]:
    """The short products that only this call reads, each of the rows that another product makes."""
    products = (Call.of(arg) for arg in call.args if tensor(arg) is not None and len(arg.users) == 1)
    shorts = (product for product in products if product and is_short(product))
    sources = ((short, short[short.op.role.rows[0]]) for short in shorts)  # type: ignore[union-attr]
    return [short for short, rows in sources if len(rows.users) == 1 and _comes_from_a_product(rows)]


def _comes_from_a_product(node: Node) -> bool:
    call = Call.of(node.args[0] if node.target is operator.getitem else node)
    return call is not None and isinstance(call.op._members[-1].role, Product)


class CheapOps:
    """The ops that are lifted only where a kernel joins them to another, such as a residual add."""

    def __init__(self, selector: Selector) -> None:
        self._selector = selector
        self._patterns = Patterns(shapes_of(["in_launch"]))

    def at(self, node: Node, rows: Node | None = None) -> Call | None:
        """The call that `node` would be, with `rows` as its first rows if that can be."""
        if needs_gradient(node):
            return None
        calls = [lift.call for lift in self._patterns.lifts(node, []) if len(lift.results) == 1]
        return min(calls, key=lambda call: call[call.op.role.rows[0]] is not rows, default=None)  # type: ignore[union-attr]

    def ending_near(self, node: Node, rows: Node | None) -> Call | None:
        """The call that ends in a cast of `node`, or else the one that `node` would be."""
        cast = only_reader(node)
        call = self.at(cast, rows) if cast and written_as(cast) == "cast" else None
        return call if call and node in call.covers else self.at(node, rows)

    def join_before_reduction(self, node: Node) -> Replace | None:
        """One in front of a norm runs in the norm's launch, which also returns its result if others read that."""
        call = Call.of(node)
        if call is None or not call.op.rowwise or needs_gradient(node) or sharding.involved([value(node)]):
            return None
        first = call.op._members[0].rowwise
        if first.span is not None or first.epilogue or len(first.inputs) > 1:
            return None
        source = view_path(call[call.op.rowwise.inputs[0]])[0]
        if tensor(source) is not None and (before := self.at(source)) and not short_products_into(before):
            joined = join([before, call])
            if not isinstance(joined, Reject) and not refusal(joined, self._selector):
                return joined.replace()
        return None
