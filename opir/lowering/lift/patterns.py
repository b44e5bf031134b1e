"""The rule that lifts every op that has patterns."""

import collections
import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

import attrs
import torch
from torch.fx import Node

from opir import _torch
from opir.errors import OpirError
from opir.ir import Op, Product, Reject, library, registry
from opir.ir.dtypes import FLOATS
from opir.ir.patterns import Outline, Pattern, Trace, Where
from opir.lowering.canonical import dtype, only_reader
from opir.lowering.effects import storages, written
from opir.lowering.match import Aligner, Comparison, Sketch, Step, may_fit, same_part, steps_of, term, through_casts
from opir.lowering.nodes import Call, described, evaluate, needs_gradient, number, same_shape, tensor, value
from opir.lowering.rewrite import Named, Replace
from opir.lowering.stores import with_its_stores
from opir.lowering.views import memory_order, readers


@attrs.frozen
class _Shape:
    """An outline, ready to be aligned."""

    op: Op
    pattern: Pattern
    outline: Outline
    root: Step
    kinds: set[Any]
    size: int
    ends_in_cast: bool

    @property
    def calls_an_op(self) -> bool:
        return any(isinstance(kind, Op) for kind in self.kinds)

    @property
    def spare(self) -> int:
        """Users are told where a model differs from their pattern by one function, if it is not a tiny pattern."""
        return self.pattern.is_users and self.size >= 3


def _shape(op: Op, pattern: Pattern, outline: Outline) -> _Shape:
    root, ends_in_cast = steps_of(outline), len(through_casts(outline.trace.root)) > 1
    kinds = [step.kind for step in root.steps if step.kind is not None]
    return _Shape(op, pattern, outline, root, set(kinds), len(kinds), ends_in_cast)


@functools.cache
def _shapes(op: Op, pattern: Pattern) -> list[_Shape]:
    return [shape for outline in pattern.outlines if (shape := _shape(op, pattern, outline)).size]


@functools.cache
def _needed_kinds(op: Op, pattern: Pattern) -> set[Any]:
    """A graph without these cannot hold the pattern, which spares tracing all its outlines.

    The outlines of a built-in pattern differ only in adding or multiplying by an optional tensor, unless it has hints.
    """
    if pattern.is_users or pattern.hints.needs:
        return set(pattern.hints.needs)
    kinds = _shape(op, pattern, next(pattern.trace_outlines())).kinds
    return {kind for kind in kinds if isinstance(kind, str)} - {"add", "mul"}


def shapes_of(places: Collection[Where], present: set[Any] | None = None) -> list[_Shape]:
    """The outlines of the patterns for these places, but those that need other kinds of call than are `present`.

    The largest come first, and among equals those of users' ops, and then the one that was declared last.
    """
    pairs = [(op, pattern) for op in reversed(registry.all_ops()) for pattern in op.patterns if pattern.where in places]
    possible = (pair for pair in pairs if present is None or _needed_kinds(*pair) <= present)
    shapes = [shape for pair in possible for shape in _shapes(*pair)]
    theirs = [shape.kinds for shape in shapes if shape.pattern.is_users]
    kept = (shape for shape in shapes if not _gives_way(shape.pattern, theirs))
    return sorted(kept, key=lambda shape: (-shape.size, registry.is_built_in(shape.op)))


def _gives_way(pattern: Pattern, others: list[set[Any]]) -> bool:
    kinds = pattern.hints.gives_way_to
    return bool(kinds) and any(other.issuperset(kinds) for other in others)


@attrs.frozen
class Lift:
    """A call that the graph spells out. Its node is that of the result which is computed last."""

    call: Call
    results: dict[int, Node]
    becomes: Callable[..., Any] | None = None
    """If set, it takes the call's arguments in place of the op."""

    def replace(self) -> Replace:
        op, results = self.call.op, self.results

        def build(*args: Any) -> list[Any]:
            result = self.becomes(*args) if self.becomes else library.call(op, *args)
            return [result[number] if op.signature.returns_tuple else result for number in results]

        change = Replace(self.call.covers, list(results.values()), build, self.call.args)
        if not op.updates:
            return change
        change = with_its_stores(change)
        # A convolution's result may be a slice with gaps in it, which the op's is not.
        return attrs.evolve(change, keep_strides=not all(map(_may_be_contiguous, change.results)))


def _may_be_contiguous(result: Node) -> bool:
    """Is it read only by arithmetic, whose layout depends on the order of its dimensions alone?"""
    in_order = memory_order(value(result)) == list(range(value(result).dim()))
    return in_order and all(term(user)[0] in ("add", "sub", "mul") and not written(user) for user in result.users)


class Patterns:
    """Finds some outlines in graphs."""

    def __init__(self, shapes: Iterable[_Shape], aligner: Aligner | None = None) -> None:
        self._by_kind: dict[Any, list[_Shape]] = collections.defaultdict(list)
        self._by_sketch: dict[Sketch, list[_Shape]] = {}
        self._aligner = aligner or Aligner()
        self._traces: dict[Any, Trace | None] = {}
        for shape in shapes:
            self._by_kind[shape.root.kind].append(shape)
        self._end_in_ops = all(
            isinstance(kind, Op) and not shape.ends_in_cast for kind, same in self._by_kind.items() for shape in same
        )

    def lift_pattern(self, node: Node) -> Iterator[Named] | None:
        """Every way to lift `node`, largest first. Where there is none, the nearest miss."""
        return self._answers(node) if self._candidates(node) else None

    def _answers(self, node: Node) -> Iterator[Named]:
        misses: list[tuple[int, Named]] = []
        for lift in self.lifts(node, misses):
            misses.clear()
            yield Named(f"lift_{lift.call.op.name}", lift.replace())
        if misses:
            yield max(misses, key=lambda miss: miss[0])[1]

    def _candidates(self, node: Node) -> list[_Shape]:
        if (
            not (registry.op_of(node.target) if self._end_in_ops else node.op.startswith("call_"))
            or tensor(node) is None
        ):
            return []
        chain, (kind, *_) = self._aligner.read(node)
        if kind not in self._by_kind:
            return []
        if (sketch := self._aligner.sketch(node)) not in self._by_sketch:
            self._by_sketch[sketch] = [each for each in self._by_kind[kind] if may_fit(each.root, sketch, each.spare)]
        return [shape for shape in self._by_sketch[sketch] if len(chain) == 1 or shape.ends_in_cast]

    def lifts(self, node: Node, misses: list[tuple[int, Named]]) -> Iterator[Lift]:
        """Each way to lift `node`. Near misses are added to `misses`, with the number of nodes that did match."""
        for shape in self._candidates(node):
            # The cast that follows has had its turn, and its report.
            reader = only_reader(node) if shape.ends_in_cast else None
            quiet = reader is not None and term(reader)[0] == "cast"
            found = self._aligner.arguments(shape.root, node, shape.spare)
            for arguments in sorted(found, key=lambda given: not _has_rows_like(shape.op, given, node)):
                verdict, matched = self._verdict(shape, arguments, node)
                if isinstance(verdict, Lift):
                    yield verdict
                elif verdict and not quiet:
                    misses.append((matched, Named(f"lift_{shape.op.name}", Reject(f"not {shape.op.name}: {verdict}"))))

    def _verdict(self, shape: _Shape, found: dict[str, Any], node: Node) -> tuple[Lift | str | None, int]:
        op, signature, becomes = shape.op, shape.pattern.signature, shape.pattern.becomes
        if len(given := shape.outline.fixed | found) < len(signature.names):
            return None, 0
        named = {name: _present_value(given[name]) for name in signature.names}
        call = Call(node, op, tuple(named.values()))
        if any(p.annotation is float and isinstance(named[p.name], Node) for p in signature.parameters):
            return None, 0  # a dynamic size: the op would need a compile for each of its values
        if shape.pattern.where == "after_product" and not _lies_between_ops(call):
            return None, 0
        if (trace := self._trace(shape.pattern, call)) is None:
            return _under_autocast(call), 0
        comparison = Comparison(trace, named, node)
        if comparison.difference:
            return _under_autocast(call) or comparison.difference, len(comparison.pairs)
        same = dict(comparison.pairs)
        if not same:
            return None, 0
        held = (node if out is trace.root else _counterpart(out, same) for out in trace.outputs)
        results = {place: result for place, result in enumerate(held) if result is not None}
        covers = [*(given for _, given in comparison.pairs), *comparison.views, *results.values()]
        covers += [user for step in covers if tensor(step) is None for user in step.users if not user.users]
        why = obstacle_for(op, node) if becomes else obstacle(call)
        if why := why or _read_elsewhere(covers, [*results.values(), *call.args]) or _aliased(results, call):
            return why, len(covers) + 1
        for symbolic in (*comparison.numbers, *found.values()):
            if isinstance(value(symbolic), torch.SymFloat):
                number(symbolic)
        if becomes:  # it may branch on a number, such as a `k` that is dynamic
            sizes = [arg for arg in call.args if isinstance(value(arg), torch.SymInt)]
            if any(number(size) is None for size in sizes):
                return "one of its numbers depends on the values in a tensor", len(covers) + 1
            call = attrs.evolve(call, args=tuple(number(arg) if arg in sizes else arg for arg in call.args))
        return Lift(attrs.evolve(call, covers=tuple(covers)), results, becomes), 0

    def _trace(self, pattern: Pattern, call: Call) -> Trace | None:
        """None if the pattern does not take these arguments. Layers repeat, so each kind of call is traced once."""
        values, differentiated = call.values(), needs_gradient(call.node)
        if (key := (pattern, differentiated, described(values))) not in self._traces:
            self._traces[key] = None
            with contextlib.suppress(Exception):  # a user's function may refuse them in any way
                pattern.signature.check_types(values)
                with torch.set_grad_enabled(differentiated), _torch.no_autocast(), _torch.quiet_fakes():
                    self._traces[key] = pattern.trace(dict(zip(pattern.signature.names, values, strict=True)), evaluate)
        return self._traces[key]


def _counterpart(output: Node | None, same: dict[Node, Node]) -> Node | None:
    """The graph's node for an output of the pattern: a step, or a part of one that the pattern picks."""
    if output is None or output in same:
        return same.get(output)  # type: ignore[arg-type]
    if (source := output.all_input_nodes[0]) in same and term(output)[0] == "getitem":
        return same_part(output, same[source])
    return _counterpart(source, same) if len(through_casts(output)) > 1 and _is_same(output, source) else None


def _is_same(view: Node, source: Node) -> bool:
    return dtype(view) == dtype(source) and same_shape(value(view).shape, value(source).shape)


def _present_value(operand: Any) -> Any:
    """A symbolic float as the number that it is now. Only a lift that is made guards it."""
    held = value(operand)
    return _torch.float_hint(held) if isinstance(held, torch.SymFloat) and _torch.has_value(held) else operand


def _has_rows_like(op: Op, given: dict[str, Any], node: Node) -> bool:
    """Where two arguments could change places, as in `x * weight`, the rows are those shaped like the result."""
    rows = tensor(given.get(op.role.rows[0])) if op.role else None
    return rows is None or same_shape(rows.shape[:-1], value(node).shape[:-1])


def _lies_between_ops(call: Call) -> bool:
    """Does it follow a product, with no plain PyTorch after it that Inductor would fuse it with?"""
    if not all(reader.op == "output" or Call.of(reader) for reader in readers(call.node)):
        return False
    producer = Call.of(through_casts(call[call.op.rowwise.inputs[0]])[-1])  # type: ignore[union-attr]
    return producer is not None and isinstance(producer.op.role, Product)


def _read_elsewhere(covers: list[Node], kept: list[Any]) -> str | None:
    """The graph would have to compute such a value anyway. A cast or a view of an argument costs little."""
    inside = set(covers)
    for node in covers:
        if not inside.issuperset(node.users) and not any(node is other for other in kept):
            source = through_casts(node.args[0] if term(node)[0] == "permute" else node)[-1]
            if source in inside and not any(source is other for other in kept):
                return f"{node.name}, a step within it, is also read elsewhere"
    return None


def _aliased(results: dict[int, Node], call: Call) -> str | None:
    """An op's outputs are new tensors, so a write to one would no longer show in another, or in an argument."""
    taken = storages(call.args)
    for result in dict.fromkeys(results.values()):
        if not taken.isdisjoint(memory := storages([result])):
            return f"{result.name} shares its memory with an argument or with another result"
        taken |= memory
    return None


def _under_autocast(call: Call) -> str | None:
    """The plain reason why a product differs from its pattern, if that is it."""
    role, result = call.op.role, dtype(call.node)
    if not isinstance(role, Product) or role.result_dtype:
        return None
    factors = [value(call[name]) for name in (role.x, role.weight)]
    if factors[1].dim() == 2 and any(factor.dtype != result for factor in factors):
        return f"autocast casts an input to {result}"
    return None


def obstacle_for(op: Op, result: Node) -> str | None:
    """Why no call of the op had better compute this result."""
    if op.role and not op.rowwise and needs_gradient(result):
        return "a gradient is needed, and the op's backward would compute the products again"
    if registry.is_built_in(op) and dtype(result) not in FLOATS:
        return f"the inputs are {dtype(result)}"
    return None


def obstacle(call: Call) -> str | None:
    """Why the graph had better keep its own spelling of this call."""
    op = call.op
    if reason := obstacle_for(op, call.node):
        return reason
    # The result may be narrower. The op would round at another step than the model does.
    if registry.is_built_in(op) and any(dtype(arg) == torch.float64 for arg in call.args):
        return f"an input is {torch.float64}"
    try:
        op.check(call.values())
    except OpirError as error:
        return str(error).removeprefix(f"{op.name}: ").partition(". ")[0]
    return None
