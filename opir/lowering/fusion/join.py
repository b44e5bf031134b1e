"""The one way in which calls in a graph become a call of a fused op.

Views may lie between the calls. A consumer that needs no more than its rows takes them as they come, and the views
move behind the group. Otherwise they move in front of the producer.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import attrs
from torch.fx import Node

from opir import _torch
from opir.errors import ArgumentError, NoProviderError
from opir.ir import Kind, Product, Reject, library
from opir.ir.fused import op_of
from opir.ir.group import Builder, Input, Port
from opir.lowering.nodes import Call, same_shape, tensor, value
from opir.lowering.rewrite import Replace
from opir.lowering.selection import Selector
from opir.lowering.stores import with_its_stores
from opir.lowering.views import is_view, keeps_order, permutation, readers

Views = tuple[tuple[str, Any], ...]
"""Methods of a tensor, each with its argument."""


def view_path(node: Any, ends: Collection[Node] = ()) -> list[Any]:
    """What `node` is a view of, and then each view up to `node`. The walk stops at any of `ends`."""
    path = [node]
    while not (isinstance(path[0], Node) and path[0] in ends) and is_view(path[0]):
        path.insert(0, path[0].args[0])
    return path


def rowwise_producer(node: Any) -> Call | None:
    """The rowwise call whose first output `node` is, or is a view of."""
    call = Call.with_first_output(view_path(node)[0])
    return call if call and call.op.rowwise else None


def read_elsewhere(producer: Call, consumers: Iterable[Call]) -> Reject | None:
    """The near miss, if the producer's first output has other readers than these."""
    allowed = {call.node for call in consumers}
    if any(number == 0 and not allowed.issuperset(readers(out)) for number, out in producer.outputs()):
        return Reject(f"the output of {producer.op.name} is also read elsewhere")
    return None


@attrs.frozen
class Joined:
    """Calls as one. `views` says what each argument goes through first."""

    calls: Sequence[Call]
    whole: Call
    views: list[Views]
    results: dict[Node, int]
    covers: list[Node]

    def values(self) -> tuple[Any, ...]:
        args = self.whole.values()
        with _torch.faking(args):
            return tuple(map(_viewed, args, self.views))

    def replace(self) -> Replace:
        op = self.whole.op

        def build(*args: Any) -> list[Any]:
            result = library.call(op, *map(_viewed, args, self.views))
            outputs = [result[number] if op.signature.returns_tuple else result for number in self.results.values()]
            pairs = zip(outputs, (value(node).shape for node in self.results), strict=True)
            return [out if same_shape(value(out.node).shape, shape) else out.reshape(*shape) for out, shape in pairs]

        change = Replace(self.covers, list(self.results), build, self.whole.args)
        return with_its_stores(change) if op.updates else change


def _viewed(argument: Any, views: Views) -> Any:
    for method, given in views:
        argument = getattr(argument, method)(given)
    return argument


def join(calls: Sequence[Call]) -> Joined | Reject:
    """`calls`, producers first, as one. A value that passes between them is also returned if others read it."""
    arrangement = _Arrangement(calls)
    if arrangement.obstacle is not None:
        return arrangement.obstacle
    feeds = arrangement.feeds

    # A skeleton must know which products read the same rows. Among rowwise ops, sharing would only make more names.
    shares = not all(call.op.rowwise for call in calls)
    builder, ports, inputs = Builder(), dict[Node, Port](), dict[Any, Input]()
    for call in calls:
        args: list[Any] = []
        for place, arg in enumerate(call.args):
            own = Input((arg, views := arrangement.views.get((call.node, place), ())))
            if (call.node, place) in feeds:
                args.append(ports[feeds[call.node, place][0]])
            elif shares and not views and tensor(arg) is not None and not _is_state(call, place):
                args.append(inputs.setdefault(arg, own))
            else:
                args.append(own)
        outputs = builder.call(call.op, args)
        ports |= {node: outputs[number] for number, node in call.outputs() if tensor(node) is not None}

    inside = {node for call in calls for node in (call.node, *call.covers)}
    results = [node for node in ports if not inside.issuperset(readers(node))]
    paths = [view for path in feeds.values() for view in path[1:] if inside.issuperset(readers(view))]
    group, given = builder.finish(ports[node] for node in results)
    whole = Call(calls[-1].node, op_of(group), tuple(arg for arg, _ in given))
    places = {node: group.outputs.index(ports[node]) for node in results}
    return Joined(calls, whole, [views for _, views in given], places, [*inside, *arrangement.made, *paths])


def _is_state(call: Call, place: int) -> bool:
    """Each state has an output of its own, even where one tensor is given for two."""
    return call.op.updates and place in call.op._inplace_places


def cannot_join(producer: Call, consumer: Call) -> Reject | None:
    """Why the producer cannot run in the consumer's launch. Unlike `join`, it makes no op."""
    miss = read_elsewhere(producer, [consumer])
    return _Arrangement([producer, consumer]).obstacle if miss is None else miss


def _feed(arg: Any, made: Collection[Node]) -> list[Node] | None:
    path = view_path(arg, made) if tensor(arg) is not None else None
    return path if path and path[0] in made else None


def launches(candidates: Iterable[Sequence[Call]], selector: Selector) -> Iterator[Replace | Reject]:
    """For each set of calls in turn, its replacement by one, or why no kernel takes that."""
    seen = set()
    for calls in candidates:
        nodes = frozenset(call.node for call in calls)
        if len(nodes) > 1 and nodes not in seen:
            seen.add(nodes)
            ordered = sorted({call.node: call for call in calls}.values(), key=lambda call: call.node)
            joined = join(ordered)
            if why := joined.reason if isinstance(joined, Reject) else refusal(joined, selector):
                yield Reject(f"{', '.join(call.op.name for call in ordered)} are not one launch ({why})")
            else:
                yield joined.replace()  # type: ignore[union-attr]


def refusal(joined: Joined, selector: Selector) -> str | None:
    """Why no kernel takes the fused call."""
    op, args = joined.whole.op, joined.values()
    try:
        return selector.reasons(op, args) or "native is listed first" if selector.is_native(op, args) else None
    except NoProviderError:
        return "no listed provider takes them"
    except ArgumentError as error:
        return str(error)


class _Arrangement:
    """The shapes that the rows have within a group, where no view is left between its members."""

    def __init__(self, calls: Sequence[Call]) -> None:
        self.made = {node: call for call in calls for _, node in call.outputs()}
        paths = (((call.node, n), _feed(arg, self.made)) for call in calls for n, arg in enumerate(call.args))
        self.feeds = {place: path for place, path in paths if path}
        """For each call and place among its arguments, the output that it takes, and then the views in between."""
        self._leading: dict[Node, Any] = {}
        """For each call whose rows are now arranged otherwise, their leading dimensions."""
        self.views: dict[tuple[Node, int], Views] = {}
        """For each call and place among its arguments, the views that the argument now goes through."""
        why = next(filter(None, map(self._add, calls)), None)
        self.obstacle = Reject(why) if why else None

    def _add(self, call: Call) -> str | None:
        """Fit the call to its producers, or them to it. Or say why that cannot be done."""
        feeds = {place: path for (node, place), path in self.feeds.items() if node is call.node}
        transposed = any(permutation(view) for path in feeds.values() for view in path[1:])
        changed = [n for n, path in feeds.items() if not same_shape(self._shape(path), value(path[-1]).shape)]
        if not changed and all(keeps_order(view) for path in feeds.values() for view in path[1:]):
            return None
        span = call.op.span(call.values())
        for path in feeds.values():
            width, seen = value(path[0]).shape[-1], value(path[-1])
            if seen.dim() == 0 or not _torch.certainly(seen.shape[-1] == width if span is None else width % span == 0):
                return f"{call.op.name} works on rows of another width than {self.made[path[0]].op.name} does"
        if not transposed and self._follow(call, feeds):
            return None
        moves = (self._move_in_front(path, call) for n, path in feeds.items() if n in changed or len(path) > 1)
        return next(filter(None, moves), None)

    def _shape(self, path: list[Node]) -> tuple[Any, ...]:
        shape = value(path[0]).shape
        return *self._leading.get(self.made[path[0]].node, shape[:-1]), *shape[-1:]

    def _follow(self, call: Call, feeds: dict[int, list[Node]]) -> bool:
        """Have the call take its rows as they come, if nothing else that it takes depends on their arrangement."""
        role, names = call.op.role, call.op.signature.names
        if not (call.op.rowwise or isinstance(role, Product)):
            return False
        shapes = {place: self._shape(path) for place, path in feeds.items()}
        rows, leading = _rows(call), next(iter(shapes.values()))[:-1]
        regroups = not all(same_shape(shape[-1:], value(call.args[n]).shape[-1:]) for n, shape in shapes.items())
        free = (Kind.NUMBER,) if regroups else (Kind.NUMBER, Kind.PER_COLUMN)
        if regroups and (len(rows) > 1 or len(role.rows) > 1):  # type: ignore[union-attr]
            return False
        if any(kind not in free for place, kind in _kinds(call).items() if place not in feeds):
            return False
        if not all(same_shape(shape[:-1], leading) for shape in shapes.values()) or not _alike(call, rows):
            return False
        if not any(names[place] in role.rows for place in feeds):  # type: ignore[union-attr]
            return False
        self._leading[call.node] = leading
        for place in set(rows) - set(feeds):
            self.views[call.node, place] = (("reshape", (*leading, value(call.args[place]).shape[-1])),)
        return True

    def _move_in_front(self, path: list[Node], consumer: Call) -> str | None:
        producer, width = self.made[path[0]], value(path[0]).shape[-1]
        name, orders = producer.op.name, [permutation(view) for view in path[1:]]
        if not producer.op.rowwise or any(node is producer.node for node, _ in self.feeds):
            return f"a view lies between {name} and {consumer.op.name}"
        if sum(self.made[other[0]] is producer for other in self.feeds.values()) > 1:
            return f"the output of {name} is read twice, through a view"
        steps = []
        for view, order in zip(path[1:], orders, strict=True):
            *leading, last = value(view).shape or [None]
            whole = last is not None and _torch.certainly(last == width if any(orders) else last % width == 0)
            if not whole or (order and order[-1] != len(order) - 1):
                return f"a view between {name} and {consumer.op.name} breaks up the rows"
            steps.append(order or (*leading, *([] if _torch.certainly(last == width) else [last // width])))
        keeps_width = same_shape(value(path[-1]).shape[-1:], [width])
        if not keeps_width and not (consumer.op.rowwise and consumer.op.rowwise.splits_spans):
            return f"a view merges the rows of {name}, and {consumer.op.name} depends on how its own are arranged"
        kinds, rows = _kinds(producer), _rows(producer)
        movable = (Kind.NUMBER, Kind.PER_COLUMN, *[Kind.PER_ELEMENT] * all(orders))
        if any(kind not in movable for kind in kinds.values()) or not _alike(producer, rows):
            return f"an argument of {name} depends on how the rows are arranged, and a view follows it"
        if any(orders) and any(readers(out) != [consumer.node] for _, out in producer.outputs() if out.users):
            return f"{name} has other outputs, and a transposition follows it"
        for place in (*rows, *(place for place, kind in kinds.items() if kind is Kind.PER_ELEMENT)):
            shape = value(producer.args[place]).shape
            missing = value(path[0]).dim() - len(shape)
            self.views[producer.node, place] = (("__getitem__", (None,) * missing),) * bool(missing) + tuple(
                ("permute", step) if order else ("reshape", (*step, shape[-1]))
                for step, order in zip(steps, orders, strict=True)
            )
        return None


def _rows(call: Call) -> list[int]:
    names = call.op.role.rows if call.op.role else ()
    return [n for n, name in enumerate(call.op.signature.names) if name in names and tensor(call.args[n]) is not None]


def _alike(call: Call, rows: list[int]) -> bool:
    """Do all its rows have the same leading dimensions as its results?"""
    shapes = [value(node).shape for node in (*map(call.args.__getitem__, rows), *_outputs(call))]
    return all(shape and same_shape(shape[:-1], shapes[0][:-1]) for shape in shapes)


def _outputs(call: Call) -> list[Node]:
    return [node for _, node in call.outputs() if tensor(node) is not None]


def _kinds(call: Call) -> dict[int, Any]:
    """The kind of each tensor argument but the rows and a product's weight. None where it is unknown."""
    role: Any = call.op.role
    rows = value(call.node if isinstance(role, Product) else call.args[_rows(call)[0]]).shape
    apart = (*role.rows, *(role.weights if isinstance(role, Product) else ()))
    named = enumerate(zip(call.op.signature.names, call.args, strict=True))
    return {
        place: role.kind(name, value(arg), rows) if tensor(arg) is not None else None
        for place, (name, arg) in named
        if name not in apart and any(tensor(leaf) is not None for leaf in _torch.tree_leaves(arg))
    }
