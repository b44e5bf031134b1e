"""The rules that join linears to one another and to the ops around them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from torch.fx import Node

from opir import _torch
from opir.ir import Reject, compose, library, ops
from opir.ir.composition import recipe_of
from opir.lowering.effects import view_chain, written
from opir.lowering.launches.groups import joined, read_elsewhere, rowwise_producer
from opir.lowering.nodes import Call, readers_around, same_shape, tensor, value
from opir.lowering.rewrite import Replace
from opir.lowering.selection import Selector
from opir.lowering.spelling import dtype, spell

_MOST_SIBLINGS = 4
_MOST_STAGES_BEFORE = 2


@attrs.frozen
class LinearRules:
    selector: Selector

    def lift_add(self, node: Node) -> Replace | None:
        """An add after a linear becomes an op, so that it can join the launch."""
        kind, *terms = spell(node)
        if kind != "add" or terms[0] is terms[1] or any(tensor(term) is None for term in terms):
            return None
        if any(dtype(term) != dtype(node) or not same_shape(value(term).shape, value(node).shape) for term in terms):
            return None
        for x, residual in (terms, terms[::-1]):
            linear = self._on_kernel(x) if len(x.users) == 1 and not value(node).requires_grad else None
            if linear and self._takes_residual(linear, value(residual)):
                return Replace([], [node], ops.residual_add, (x, residual))
        return None

    def rejoin_halves(self, node: Node) -> Replace | None:
        """A gated activation of the two halves of one linear's output takes that output whole."""
        call = Call.of(node)
        gated = call and recipe_of(call.op).members[0] in (ops.silu_and_mul, ops.gelu_and_mul)
        if not call or not gated or not {"gate", "up"} <= set(call.op.signature.names) or call["up"] is None:
            return None
        gate, up = call["gate"], call["up"]
        (*path, whole), (*other_path, other) = view_chain(gate), view_chain(up)
        views = {*path, *other_path}
        if whole is not other or not views or any(map(written, views)) or not self._on_kernel(whole):
            return None
        if not all(user in views or user is node for view in (whole, *views) for user in view.users):
            return None
        rows = value(whole)
        width = rows.shape[-1] // 2
        halves = zip((gate, up), (rows[..., :width], rows[..., width:]), strict=True)
        if not all(same_shape(_layout(value(given)), _layout(half)) for given, half in halves):
            return None
        args = tuple(whole if arg is gate else None if arg is up else arg for arg in call.args)
        build = library.torch_op_for(call.op, call.values())
        return None if call.op.signature.returns_tuple else Replace(list(views), [node], build, args)

    def join_linears(self, node: Node) -> Iterator[Replace | Reject] | None:
        """Linears that read one input become one launch, with as much of what is around them as a kernel takes."""
        first = self._on_kernel(node)
        if first is None:
            return None
        calls = map(self._on_kernel, readers_around(first["x"], node)[1])
        siblings = list(itertools.islice((call for call in calls if call and call["x"] is first["x"]), _MOST_SIBLINGS))
        groups = joined(_candidates(siblings, [first]), self.selector)
        return itertools.chain(read_elsewhere(first["x"], siblings), groups)

    def _takes_residual(self, linear: Call, residual: Any) -> bool:
        both = compose(linear.op, ops.residual_add)
        given = dict(zip(linear.op.signature.names, linear.values(), strict=True))
        return not self.selector.is_native(both, both.signature.bind(**given, residual=residual))

    def _on_kernel(self, node: Any) -> Call | None:
        call = Call.of(node)
        on_kernel = (
            call and call.op in (ops.linear, ops.scaled_linear) and not self.selector.is_native(call.op, call.values())
        )
        return call if on_kernel and not value(node).requires_grad else None


def _layout(view: Any) -> tuple[Any, ...]:
    steps = [step for size, step in zip(view.shape, view.stride(), strict=True) if not _torch.certainly(size == 1)]
    return view.storage_offset(), *view.shape, *steps


def _candidates(*choices: Sequence[Call]) -> Iterator[list[Call]]:
    """Largest first."""
    for linears in choices:
        before = _stages_before(linears)
        for after in (_stages_after(linears), []):
            for count in reversed(range(len(before) + 1)):
                yield [*before[:count], *linears, *after]


def _stages_before(linears: Sequence[Call]) -> list[Call]:
    """Nearest first. Activations stay out: every block would repeat them, and they can follow a linear instead."""
    found: list[Call] = []
    readers, sources = linears, [linears[0]["x"]]
    while len(found) < _MOST_STAGES_BEFORE:
        producers = [call for source in sources if (call := rowwise_producer(source, readers))]
        call = next((call for call in producers if call.op is ops.static_quant or not _is_elementwise(call)), None)
        if call is None:
            break
        found.append(call)
        readers, sources = [call], [call[name] for name in call.op.rowwise.inputs]  # type: ignore[union-attr]
    return found


def _stages_after(linears: Sequence[Call]) -> list[Call]:
    found: dict[Node, Call] = {}
    pending = [call.node for call in linears]
    while pending:
        users = list(pending.pop().users)
        call = Call.of(users[0]) if len(users) == 1 else None
        if call and _is_elementwise(call) and call.node not in found:
            found[call.node] = call
            pending.append(call.node)
    return list(found.values())


def _is_elementwise(call: Call) -> bool:
    return all(member.rowwise and member.rowwise.span == 1 for member in recipe_of(call.op).members)
