"""Fusion: an epilogue and the ops that produce its rows become one composed op. No op is named in the rule."""

from collections.abc import Sequence
from typing import Any

import attrs
from torch import fx
from torch.fx import Node

from opir import _torch
from opir.ir import Op, Reject, library, ops
from opir.ir.composition import op_of, recipe_of
from opir.ir.recipe import Port, Recipe, Slot
from opir.ir.signature import tensors_in
from opir.lowering.nodes import Call, described, needs_gradient, readers_around, same_shape, tensor, value
from opir.lowering.report import Report
from opir.lowering.rewrite import Replace, RewritePass, rewrite
from opir.lowering.views import is_view, permutation
from opir.lowering.writes import WriteForwardingPass


@attrs.frozen
class _Feed:
    """A producer, and the way that its first output takes to the consumer."""

    producer: Call
    path: list[Node]
    """The output's node, then each view of it."""

    @property
    def width(self) -> Any:
        return value(self.path[0]).shape[-1]

    @property
    def transposed(self) -> bool:
        return any(permutation(view) for view in self.path[1:])

    def regroup(self, rows: Any) -> Any:
        """One of the producer's inputs with the path's views applied, as far as whole rows allow."""
        for view in self.path[1:]:
            order = permutation(view)
            *leading, last = value(view).shape
            if order:
                rows = rows.permute(order)
            else:
                parts = [] if _torch.certainly(last == self.width) else [last // self.width]
                rows = rows.reshape(*leading, *parts, value(rows.node).shape[-1])
        return rows


def _feed(node: Any) -> _Feed | None:
    path = [node]
    while is_view(path[0]):
        path.insert(0, path[0].args[0])
    producer = Call.with_first_output(path[0])
    return _Feed(producer, path) if producer and producer.op.rowwise else None


def _others(call: Call) -> list[Any]:
    """The values of a call's tensor arguments that are not its rows."""
    rows = call.op.rowwise.inputs if call.op.rowwise else ()
    return [*tensors_in([value(call[name]) for name in call.op.signature.tensor_names if name not in rows])]


def _obstacle(feed: _Feed, consumer: Call, regroups: bool) -> str | None:
    name = feed.producer.op.name
    aliases = [node for number, node in feed.producer.outputs() if number == 0 and node.users]
    inputs = [argument for argument in consumer.args if argument is feed.path[-1]]
    if len(aliases) > 1 or len(inputs) > 1 or any(len(node.users) > 1 for node in feed.path):
        return f"the output of {name} is also read elsewhere"
    span, seen = consumer.op.span(consumer.values()), value(feed.path[-1])
    if seen.dim() == 0 or not _torch.certainly(
        seen.shape[-1] == feed.width if span is None else feed.width % span == 0
    ):
        return f"{consumer.op.name} works on rows of another width than {name} does"
    if not regroups or len(feed.path) == 1:
        return None
    for view in feed.path[1:]:
        order, shape = permutation(view), value(view).shape
        whole = bool(shape) and _torch.certainly(
            shape[-1] == feed.width if feed.transposed else shape[-1] % feed.width == 0
        )
        if not whole or (order and order[-1] != len(order) - 1):
            return f"a view between {name} and {consumer.op.name} breaks up the rows"
    if any(t.dim() > 1 or not t.is_floating_point() for t in _others(feed.producer)):
        return f"an argument of {name} depends on how the rows are arranged, and a view follows it"
    if feed.transposed and any(number and node.users for number, node in feed.producer.outputs()):
        return f"{name} has other outputs, and a transposition follows it"
    return None


def share_quantisation(node: Node) -> Replace | None:
    """Layers that each quantise one input alike take the first one's result. The producer then has one reader."""
    call = Call.of(node)
    if call is None or call.op not in (ops.static_quant, ops.dynamic_quant):
        return None
    if needs_gradient(node):  # autograd would have to add two gradients in fp8
        return None
    earlier, key = map(Call.of, readers_around(call["x"], node)[0]), described(call.args)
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


class FusionPass(RewritePass):
    """Joins each quantisation, rotary or other epilogue to the rowwise ops that feed it."""

    def __init__(self) -> None:
        self.rules = (self.fuse_epilogue,)

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        WriteForwardingPass().run(graphs, report)
        for graph in graphs:
            rewrite(graph, (share_quantisation,), report)
        super().run(graphs, report)

    def wants(self, producer: Op, epilogue: Op) -> bool:
        """Override this to fuse only some pairs."""
        return True

    def fuse_epilogue(self, node: Node) -> Replace | Reject | None:
        consumer = Call.of(node)
        rowwise = consumer and consumer.op.rowwise
        if not consumer or not rowwise or not rowwise.epilogue:
            return None
        found = {name: _feed(consumer[name]) for name in rowwise.inputs}
        feeds = {name: feed for name, feed in found.items() if feed and self.wants(feed.producer.op, consumer.op)}
        # A consumer that needs no more than the rows can take them as they come, and the views move behind it.
        # Otherwise the views move in front of the producer.
        shape_matters = len(rowwise.inputs) > 1 or not all(_torch.certainly(t.numel() == 1) for t in _others(consumer))
        regroups = shape_matters or any(feed.transposed for feed in feeds.values())
        obstacles = {name: _obstacle(feed, consumer, regroups) for name, feed in feeds.items()}
        feeds = {name: feed for name, feed in feeds.items() if not obstacles[name]}
        if not feeds:
            return Reject("; ".join(dict.fromkeys(map(str, obstacles.values())))) if obstacles else None
        return _fused(consumer, feeds, regroups)


def _fused(consumer: Call, feeds: dict[str, _Feed], regroups: bool) -> Replace:
    whole = Recipe((consumer.op,)).fed_by({(0, name): recipe_of(feed.producer.op) for name, feed in feeds.items()})
    given: dict[Slot, Any] = {}
    moved: dict[Slot, _Feed] = {}
    old: dict[Node, Port] = {}
    start = 0
    for call, feed in (*((feed.producer, feed) for feed in feeds.values()), (consumer, None)):
        part = recipe_of(call.op)
        for (number, name), parameter, argument in zip(part.slots, call.op.signature.names, call.args, strict=True):
            given[start + number, name] = argument
            if feed and regroups and parameter in call.op.rowwise.inputs and tensor(argument) is not None:  # type: ignore[union-attr]
                moved[start + number, name] = feed
        for out, node in call.outputs():
            if (out or not feed) and tensor(node) is not None:
                old[node] = (start + part.ports[out][0], part.ports[out][1])
        start += len(part.members)
    results = [node for node in old if node.users]

    def build(*args: Any) -> list[Any]:
        op = op_of(whole)
        result = library.call(
            op, *(moved[s].regroup(a) if s in moved else a for s, a in zip(whole.slots, args, strict=True))
        )
        outputs = [result[whole.ports.index(old[node])] if op.signature.returns_tuple else result for node in results]
        return [_shaped(output, value(node).shape) for output, node in zip(outputs, results, strict=True)]

    calls = [consumer, *(feed.producer for feed in feeds.values())]
    covers = [node for call in calls for node in (call.node, *(out for _, out in call.outputs()))]
    return Replace(
        [*covers, *(n for feed in feeds.values() for n in feed.path)],
        results,
        build,
        tuple(map(given.get, whole.slots)),
    )


def _shaped(output: Any, shape: Any) -> Any:
    return output if same_shape(value(output.node).shape, shape) else output.reshape(*shape)


class ActivationQuantFusionPass(FusionPass):
    """`FusionPass` for an elementwise op, such as a gated activation, and a quantisation alone."""

    def wants(self, producer: Op, epilogue: Op) -> bool:
        elementwise = producer.rowwise is not None and producer.rowwise.span == 1
        return elementwise and epilogue in (ops.static_quant, ops.dynamic_quant)
