"""Finding a pattern in a graph, in two steps.

The first aligns the graph with an outline of the pattern, which has its calls but no casts, shapes or numbers, and so
finds the arguments. The second traces the pattern on those very arguments, and compares the two exactly.
"""

import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
import torch
from torch.fx import Graph, Node

from opir import _torch
from opir.dispatch.arguments import tensors_in
from opir.ir.dtypes import FLOATS
from opir.ir.patterns import Outline, Trace
from opir.lowering.canonical import COMMUTATIVE, canonical, dtype, holds, widened
from opir.lowering.effects import function_name, written
from opir.lowering.nodes import needs_gradient, same_shape, shape_text, tensor, value
from opir.lowering.views import RESHAPES, index_of, transposed

_CONTAINERS = (list, tuple, slice)
_MOST_CASTS = 8
"""A longer chain of casts and reshapes is not looked through, which keeps the cost of a node bounded."""


def term(node: Node) -> tuple[Any, ...]:
    """The canonical form, in which all reshapes are of one kind, and all transpositions.

    It leaves out the options that the shape and the dtype of the result show.
    """
    if order := transposed(node):
        return "permute", node.args[0], order
    if (name := function_name(node)) in RESHAPES and node.args and dtype(node) == dtype(node.args[0]):
        return "reshape", node.args[0]  # they are told apart by the shapes that they give
    is_indexing = name == "getitem" and tensor(node.args[0]) is not None
    if is_indexing and all(part is None or part is ... or part == slice(None) for part in index_of(node)):
        return "reshape", node.args[0]
    if name == "expand" and node.args:
        return "expand", node.args[0]
    found = canonical(node)
    return (*found[:3], None) if found[0] == "softmax" and holds(dtype(node), dtype(found[1])) else found


def _orders(kind: Any, operands: Sequence[Any]) -> list[Sequence[Any]]:
    return [operands, operands[::-1]] if kind in COMMUTATIVE and operands[0] is not operands[-1] else [operands]


def _sizes(views: Sequence[Node]) -> list[list[Any]]:
    """The arguments of each reshape from the last to the first, since the leading ones vary with the rank."""
    return [_torch.tree_leaves(view.args[1:])[::-1] for view in views if term(view)[0] == "reshape"]


def through_casts(node: Any) -> list[Any]:
    """The node, and what it is a cast or a reshape of, and so on."""
    chain = [node]
    while isinstance(chain[-1], Node) and (found := term(chain[-1]))[0] in ("cast", "reshape"):
        chain.append(found[1])
    return chain


def _items(container: Any) -> Sequence[Any]:
    return (container.start, container.stop, container.step) if isinstance(container, slice) else container


def _line_up(own: Any, given: Any) -> bool:
    """Are both slices, or both sequences of one length? As an index, `0:3:1` is not `[0, 3, 1]`."""
    both = isinstance(own, _CONTAINERS) and isinstance(given, _CONTAINERS)
    return both and isinstance(own, slice) == isinstance(given, slice) and len(_items(own)) == len(_items(given))


def _holds_tensors(operand: Any) -> bool:
    held = value(operand) if isinstance(operand, Node) else None
    return isinstance(held, torch.Tensor) or any(True for _ in tensors_in([held]))


def _tensor_operands(operands: Sequence[Any]) -> Iterator[Node]:
    for operand in operands:
        if isinstance(operand, _CONTAINERS):
            yield from _tensor_operands(_items(operand))
        elif _holds_tensors(operand):
            yield operand


# The first step


@attrs.frozen
class _Input:
    name: str
    casts: int
    """How many casts and reshapes lie between the argument and this use of it."""


@attrs.frozen
class _Marker:
    name: str


@attrs.frozen(eq=False)
class Step:
    """A call in an outline."""

    kind: Any
    operands: tuple[Any, ...]
    views: list[Any]
    """The sizes in the reshapes of its result, where a parameter may hide."""
    inner: list["Step"]
    """The steps among its operands."""

    @property
    def steps(self) -> set["Step"]:
        found, pending = set[Step](), [self]
        while pending:
            if (step := pending.pop()) not in found:
                found.add(step)
                pending += step.inner
        return found


def steps_of(outline: Outline) -> Any:
    """The outline's last call, which leads to all the others."""
    made: dict[Node, Any] = {}

    def convert(operand: Any) -> Any:
        if isinstance(operand, _CONTAINERS):
            return [convert(item) for item in _items(operand)]
        if not isinstance(operand, Node):
            is_marker = isinstance(operand, int | float | str) and operand in outline.markers
            return _Marker(outline.markers[operand]) if is_marker else None
        if operand not in made:
            *views, core = through_casts(operand)
            sizes = convert(_sizes(views))
            if core.op == "placeholder":
                made[operand] = Step(None, (_Input(core.target, len(views)),), sizes, [])
            else:
                kind, *operands = term(core)
                made[operand] = Step(
                    kind, tuple(map(convert, operands)), sizes, list(map(convert, _tensor_operands(operands)))
                )
        return made[operand]

    return convert(outline.trace.root)


@attrs.frozen
class _Found:
    uses: tuple[tuple[_Input, list[Node]], ...] = ()
    """Each use of a tensor argument, with the nodes that it could be."""
    numbers: tuple[tuple[str, Any], ...] = ()
    seen: frozenset[tuple[Step, Node]] = frozenset()
    spare: int = 0
    """How many more calls may be of another kind, for the report of a near miss."""

    def choices(self, name: str) -> list[Node]:
        """The nodes that fit every use of this argument, the earliest first."""
        uses = [(use, chain) for use, chain in self.uses if use.name == name]
        common = [node for node in uses[0][1] if all(node in chain for _, chain in uses)]
        count = 1 + max(use.casts for use, _ in uses)
        # The model may spell out a widening that the pattern leaves to its arithmetic.
        return common[: count + (len(common) > count and widened(common[count - 1]) is not None)][::-1]


def _as_if_functional(node: Node) -> tuple[Any, ...]:
    """A call in place lines up with the one that is not, so that the report can say what is in the way."""
    name = re.sub(r"^i(?=add|sub|mul|truediv)", "", (function_name(node) or "").strip("_"))
    return name.removeprefix("true"), *(arg for arg in node.args if not isinstance(arg, bool))


Sketch = tuple[Any, ...]
"""A node's kind and the sketches of its tensor operands, a few levels deep. Layers that repeat have equal ones."""


def may_fit(step: Step, sketch: Sketch, spare: int) -> bool:
    """A quick test, which every node passes that the step can be aligned with."""
    if step.kind is None or not sketch:
        return True
    kind, *operands = sketch
    if len(step.inner) != len(operands) or (spare := spare - (kind != step.kind)) < 0:
        return False
    return any(all(map(may_fit, step.inner, order, itertools.repeat(spare))) for order in _orders(kind, operands))


class Aligner:
    """Lines outlines up with a graph."""

    def __init__(self) -> None:
        self._terms: dict[Node, tuple[Any, Any, tuple[Any, ...], list[Node]]] = {}

    def _term(self, node: Node) -> tuple[tuple[Any, ...], list[Node]]:
        """With its tensor operands. A rewrite gives the nodes that it changes new `args`."""
        known = self._terms.get(node)
        if known is None or known[0] is not node.args or known[1] is not node.kwargs:
            found = _as_if_functional(node) if written(node) else term(node)
            known = self._terms[node] = node.args, node.kwargs, found, list(_tensor_operands(found[1:]))
        return known[2:]

    def read(self, node: Node) -> tuple[list[Node], tuple[Any, ...]]:
        """`through_casts(node)`, and the term of the last of those."""
        chain = [node]
        while (found := self._term(chain[-1])[0])[0] in ("cast", "reshape") and len(chain) <= _MOST_CASTS:
            chain.append(found[1])
        return chain, found

    def kinds(self, graph: Graph) -> set[Any]:
        """The kinds of call in the graph, and `(kind, "cast")` where one has a cast as an operand."""
        calls = {node: self._term(node) for node in graph.nodes if node.op.startswith("call_")}
        casts = {node for node, (found, _) in calls.items() if found[0] == "cast"}
        readers = {(calls[user][0][0], "cast") for cast in casts for user in cast.users if user in calls}
        return {found[0] for found, _ in calls.values()} | readers

    def sketch(self, node: Node, depth: int = 3) -> Sketch:
        if depth == 0:
            return ()
        found, operands = self._term(self.read(node)[0][-1])
        return found[0], *(self.sketch(operand, depth - 1) for operand in operands)

    def arguments(self, root: Step, node: Node, spare: int) -> Iterator[dict[str, Any]]:
        """Each set of arguments with which the outline may be `node`."""
        for found in self._align(root, node, _Found(spare=spare)):
            names = list(dict.fromkeys(use.name for use, _ in found.uses))
            for nodes in itertools.product(*map(found.choices, names)):
                yield dict(reversed(found.numbers)) | dict(zip(names, nodes, strict=True))

    def _align(self, part: Any, operand: Any, found: _Found) -> Iterator[_Found]:
        if isinstance(part, list):
            if isinstance(operand, _CONTAINERS) and len(_items(operand)) == len(part):
                yield from self._align_all(part, _items(operand), found)
            elif not any(_torch.tree_leaves(part)):
                yield found
        elif isinstance(part, Step):
            if _holds_tensors(operand):
                yield from self._align_step(part, operand, found)
        elif not _holds_tensors(operand):
            yield attrs.evolve(found, numbers=(*found.numbers, (part.name, operand))) if part else found

    def _align_step(self, step: Step, node: Node, found: _Found) -> Iterator[_Found]:
        if (step, node) in found.seen:
            yield found
            return
        chain, (kind, *operands) = self.read(node)
        if step.kind is not None and (len(operands) != len(step.operands) or (kind != step.kind and not found.spare)):
            return
        for parts, sizes in zip(step.views, _sizes(chain[:-1]) if step.views else (), strict=False):
            named = ((part.name, size) for part, size in zip(parts, sizes, strict=False) if isinstance(part, _Marker))
            found = attrs.evolve(found, numbers=(*found.numbers, *named))
        if step.kind is None:
            found = attrs.evolve(found, uses=(*found.uses, (step.operands[0], chain)))
            if found.choices(step.operands[0].name):
                yield found
            return
        found = attrs.evolve(found, seen=found.seen | {(step, node)}, spare=found.spare - (kind != step.kind))
        for order in _orders(kind, operands):
            yield from self._align_all(step.operands, order, found)

    def _align_all(self, parts: Sequence[Any], operands: Sequence[Any], found: _Found) -> Iterator[_Found]:
        if not parts:
            yield found
            return
        for further in self._align(parts[0], operands[0], found):
            yield from self._align_all(parts[1:], operands[1:], further)


# The second step


@attrs.define
class Comparison:
    """The graph up to `node`, held against a pattern's trace. They are the same unless there is a `difference`."""

    trace: Trace
    arguments: dict[str, Any]
    node: Node
    pairs: list[tuple[Node, Node]] = attrs.field(init=False, factory=list)
    """The pattern's nodes, each with a node of the graph that is the same."""
    views: list[Node] = attrs.field(init=False, factory=list)
    """The graph's casts and reshapes that change nothing."""
    numbers: list[Node] = attrs.field(init=False, factory=list)
    """The graph's symbolic numbers that were taken at their present values. A lift must guard them."""
    difference: str | None = attrs.field(init=False)

    def __attrs_post_init__(self) -> None:
        self.difference = self._differs(self.trace.root, self.node, None)

    def _differs(self, own: Any, given: Any, place: Any) -> str | None:
        if _line_up(own, given):
            differences = map(self._differs, _items(own), _items(given), itertools.repeat(place))
            return next(filter(None, differences), None)
        if isinstance(own, Node) and _holds_tensors(given):
            return self._nodes_differ(own, given, place)
        exact = dtype(self.trace.root) not in FLOATS
        if isinstance(value(given), torch.SymFloat) and _torch.has_value(value(given)):
            self.numbers.append(given)
            given = _torch.float_hint(value(given))
        return None if _same_constant(own, given, exact) else _difference(own, given, place)

    def _nodes_differ(self, own: Any, given: Any, place: Any) -> str | None:
        """`place` is the kind of the call that reads them, or None for the result."""
        while _is_idle(own, place):
            own = term(own)[1]
        argument = self.arguments[own.target] if own.op == "placeholder" else None
        while given is not argument and _is_idle(given, place):
            self.views.append(given)
            given = term(given)[1]
        if given is argument or (own, given) in self.pairs:
            return None
        (kind, *operands), (other_kind, *others) = term(own), term(given)
        if argument is not None or kind != other_kind or len(operands) != len(others):
            return _difference(own, given, place)
        if kind == "topk" and operands[-1] is True:
            others[-1] = True  # a model that asks for no order takes any
        start, attempts = len(self.pairs), []
        for order in _orders(kind, others):
            del self.pairs[start:]
            if not (difference := self._differs(operands, order, kind)):
                break
            alike = sum(_kind_of(a) == _kind_of(b) for a, b in zip(operands, order, strict=True))
            attempts.append((self.pairs[start:], alike, difference))
        else:
            self.pairs[start:], _, difference = max(attempts, key=lambda attempt: (len(attempt[0]), attempt[1]))
            return difference
        with_gradient = needs_gradient(self.node)
        if not _same_constant(_layout(value(own), with_gradient), _layout(value(given), with_gradient), exact=True):
            return f"the model's {_name(kind)} gives {_describe(given)}, and the pattern's gives {_describe(own)}"
        self.pairs.append((own, given))
        return None


def same_part(own: Node, whole: Node) -> Node | None:
    """The reader of the graph's node `whole` that picks from it what `own` picks in a pattern."""
    picks = ((part, term(part)) for part in whole.users)
    indices = ((part, found[2]) for part, found in picks if found[:2] == ("getitem", whole))
    return next((part for part, index in indices if _same_constant(term(own)[2], index, exact=True)), None)


def _kind_of(operand: Any) -> Any:
    return term(through_casts(operand)[-1])[0] if _holds_tensors(operand) else None


def _is_idle(node: Node, reader: Any) -> bool:
    """Arithmetic widens its operands by itself. That it works in the same dtype is seen from its result."""
    if reader in ("add", "sub", "mul", "div", "softmax") and widened(node) is not None and value(node).dim() > 0:
        return True
    kind, *operands = term(node)
    if kind not in ("cast", "reshape"):
        return False
    new, old = value(node), value(operands[0])
    return new.dtype == old.dtype and same_shape(new.shape, old.shape)


def _layout(held: Any, with_gradient: bool) -> Any:
    parts = held if isinstance(held, tuple | list) else [held]
    return [(t.dtype, t.device, list(t.shape), with_gradient and t.requires_grad) for t in parts]


def _same_constant(own: Any, given: Any, exact: bool) -> bool:
    """Numbers that differ in their eighth digit, as spellings of pi do, are the same in float32."""
    if isinstance(own, _CONTAINERS):
        return _line_up(own, given) and all(map(_same_constant, _items(own), _items(given), itertools.repeat(exact)))
    if isinstance(own, Node) or _holds_tensors(given):
        return False
    a, b = own, value(given)
    if isinstance(a, int | torch.SymInt) and isinstance(b, int | torch.SymInt):
        return _torch.certainly(a == b)
    if isinstance(a, int | float) and isinstance(b, int | float):
        return math.copysign(1, a) == math.copysign(1, b) and math.isclose(a, b, rel_tol=0 if exact else 1e-7)
    return type(a) is type(b) and not isinstance(a, torch.SymFloat | torch.SymBool) and bool(a == b)


def _name(kind: Any) -> str:
    kind = kind[0] if isinstance(kind, tuple) else kind
    return str(getattr(kind, "name", None) or getattr(kind, "__name__", kind))


def _describe(node: Node) -> str:
    held = tensor(node)
    if held is None:
        return "several tensors"
    return shape_text(held) + " with a gradient" * held.requires_grad


def _difference(own: Any, given: Any, reader: Any) -> str:
    def what(operand: Any, is_own: bool) -> str:
        if not _holds_tensors(operand):
            return repr(value(operand))
        if written(operand):
            return f"{function_name(operand) or operand.name} in place"
        kind = term(operand)[0]
        if kind is None:
            return f"its argument {operand.target}" if is_own else operand.name
        return f"a cast to {str(dtype(operand)).removeprefix('torch.')}" if kind == "cast" else _name(kind)

    place = "the result" if reader is None else f"an operand of {_name(reader)}"
    return f"as {place}, the model has {what(given, False)} where the pattern has {what(own, True)}"
