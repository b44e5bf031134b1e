"""The rules that join products to one another and to the ops around them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import attrs
from torch.fx import Node

from opir import _torch
from opir.ir import Product, Reject, library
from opir.ir.fused import op_of
from opir.ir.group import Builder
from opir.ir.roles import Composite, IndexedProduct
from opir.lowering.canonical import only_reader
from opir.lowering.effects import view_chain, written
from opir.lowering.fusion.join import Joined, launches, read_elsewhere, refusal, rowwise_producer, view_path
from opir.lowering.fusion.rows import CheapOps, is_short, short_products_into
from opir.lowering.nodes import Call, readers_around, same_shape, tensor, value
from opir.lowering.rewrite import Replace
from opir.lowering.selection import Selector
from opir.lowering.views import readers

_MOST_SIBLINGS = 4
_MOST_STAGES_BEFORE = 2


@attrs.frozen
class ProductRules:
    """The rules for matrix products. Each joins only what the selector finds a kernel for."""

    selector: Selector
    cheap: CheapOps

    def rejoin_halves(self, node: Node) -> Replace | Reject | None:
        """A gated activation of the two halves of one product takes that product whole."""
        call = Call.of(node)
        role = call and call.op._members[0].rowwise
        if not call or not role or not role.halves or not set(role.inputs) <= set(call.op.signature.names):
            return None
        gate, up = (call[name] for name in role.inputs)
        if up is None or call.op.signature.returns_tuple:
            return None
        (*path, whole), (*other_path, other) = view_chain(gate), view_chain(up)
        views, product = {*path, *other_path}, self._on_kernel(whole)
        if whole is not other or not views or any(map(written, views)) or not product:
            return None
        if not all(user in views or user is node for view in (whole, *views) for user in view.users):
            return None
        args = tuple(whole if arg is gate else None if arg is up else arg for arg in call.args)
        if _are_parts((gate, up), value(whole), alternate=False):
            return Replace(list(views), [node], library.torch_op_for(call.op, call.values()), args)
        if not _takes_stack(product):
            return None
        return self._join_halves_of_stack(product, attrs.evolve(call, args=args), (gate, up), list(views))

    def _join_halves_of_stack(
        self, product: Call, activation: Call, parts: Sequence[Node], views: list[Node]
    ) -> Replace | Reject | None:
        """The activation may see a row for each token and slot, and gate and up may alternate.

        Only the launch of both takes alternating ones, so they become one op at once.
        """
        role: Any = product.op.role
        whole, node = product.node, activation.node
        if any(tensor(arg) is not None for arg in activation.args if arg is not whole):
            return None
        rows = value(whole).flatten(0, -2) if value(parts[0]).dim() == 2 else value(whole)
        given = dict(zip(product.op.signature.names, product.args, strict=True))
        if not _are_parts(parts, rows, alternate=False):
            if given.get(role.interleaved) is not False or not _are_parts(parts, rows, alternate=True):
                return None
            given[role.interleaved] = True
        builder = Builder()
        (sums,) = builder.call(product.op, given.values())
        builder.call(activation.op, (sums if arg is whole else arg for arg in activation.args))
        group, args = builder.finish()
        covers = [whole, *views, node]
        joined = Joined([product, activation], Call(node, op_of(group), args), [()] * len(args), {node: 0}, covers)
        why = refusal(joined, self.selector)
        return (
            Reject(f"{product.op.name}, {activation.op.name} are not one launch ({why})") if why else joined.replace()
        )

    def join_inner_products(self, node: Node) -> Iterator[Replace | Reject] | None:
        """Products that only make the rows of short ones share a launch, which comes before their other siblings'.

        The short ones can then run in those siblings' launch. A low-rank adapter's two products are such a pair.
        """
        first = self._on_kernel(node) if _is_inner(Call.of(node)) else None
        if first is None or len((rows := _rows(first)).users) > 2 * _MOST_SIBLINGS:
            return None
        products = [call for call in map(Call.of, sorted(rows.users)) if call and isinstance(call.op.role, Product)]
        inner = [call for call in products if call.node >= node and _is_inner(call) and _rows(call) is rows]
        before = _stages_before(products)
        candidates = ([*before[:count], *inner] for count in reversed(range(len(before) + 1)))
        return launches(candidates, self.selector)

    def join_products(self, node: Node) -> Iterator[Replace | Reject] | None:
        """Products that read one input become one launch, with as much of what is around them as a kernel takes."""
        first = self._on_kernel(node)
        if first is None or _is_inner(first):
            return None
        if _takes_stack(first):  # it takes its rows from memory, and has no siblings
            return launches(([first, *self._stages_after([first], cheap)] for cheap in (True, False)), self.selector)
        calls = map(self._on_kernel, readers_around(rows := _rows(first), node)[1][1:])
        dense = (call for call in calls if call and not _takes_stack(call) and not _is_inner(call))
        alike = (call for call in dense if _rows(call) is rows and _partners(call) == _partners(first))
        siblings = [first, *itertools.islice(alike, _MOST_SIBLINGS - 1)]
        producer = rowwise_producer(rows)
        miss = read_elsewhere(producer, _served_by(producer, siblings)) if producer else None
        groups = launches(self._candidates(*self._beside_experts(first), siblings, [first]), self.selector)
        return groups if miss is None else itertools.chain([miss], groups)

    def _beside_experts(self, first: Call) -> list[list[Call]]:
        """Where experts read the same rows: all their dense products, such as a router's and a shared expert's."""
        source, *views = view_path(_rows(first))
        if any(len(node.users) > 2 * _MOST_SIBLINGS for node in (source, *views)):
            return []
        users = sorted(readers(source))
        if not any(call and _takes_stack(call) for call in map(Call.of, users)):
            return []
        calls = (call for call in map(self._on_kernel, users) if call and call.node >= first.node)
        dense = [call for call in calls if not _takes_stack(call) and view_path(_rows(call))[0] is source]
        return [dense] if len(dense) <= _MOST_SIBLINGS else []

    def _on_kernel(self, node: Any) -> Call | None:
        call = Call.of(node)
        if call is None or not isinstance(call.op.role, Product) or tensor(node) is None or value(node).requires_grad:
            return None
        return None if self.selector.is_native(call.op, call.values()) else call

    def _candidates(self, *choices: Sequence[Call]) -> Iterator[list[Call]]:
        """Largest first."""
        for products in choices:
            before = _stages_before(products)
            for after in (self._stages_after(products, True), self._stages_after(products, False), []):
                for count in reversed(range(len(before) + 1)):
                    yield [*before[:count], *products, *after]

    def _stages_after(self, products: Sequence[Call], with_cheap: bool) -> list[Call]:
        found: dict[Node, Call] = {}
        pending = [call.node for call in products]
        while pending:
            users = readers(source := pending.pop())
            if len(users) != 1 or users[0] in found:
                continue
            rows = next((arg for arg in users[0].all_input_nodes if view_path(arg)[0] is source), None)
            call = Call.of(users[0]) or (self.cheap.ending_near(users[0], rows) if with_cheap else None)
            if call and _is_elementwise(call):
                found[call.node] = call
                # Without the cheap ops is the second try, which also goes without these.
                found |= {short.node: short for short in short_products_into(call) if with_cheap}
                pending.append(call.node)
        return list(found.values())


def _rows(product: Call) -> Node:
    return product[product.op.role.rows[0]]  # type: ignore[union-attr]


def _is_inner(call: Call | None) -> bool:
    """Is it a dense product whose result is only the rows of a short product?"""
    if call is None or not isinstance(call.op.role, Product) or _takes_stack(call):
        return False
    reader = Call.of(only_reader(call.node))
    return reader is not None and is_short(reader) and _rows(reader) is call.node


def _takes_stack(call: Call) -> bool:
    """Does it begin with a product whose matrices are chosen from a stack?"""
    return isinstance(call.op._members[0].role, IndexedProduct | Composite)


def _partners(product: Call) -> int:
    """How many other products of the same rows meet it in an elementwise op. Siblings have one such number."""
    users = readers(product.node)
    if len(users) != 1 or not (call := Call.of(users[0])) or not _is_elementwise(call):
        return 0
    others = (Call.of(view_path(arg)[0]) for arg in users[0].all_input_nodes)
    return sum(isinstance(c.op.role, Product) and _rows(c) is _rows(product) for c in others if c) - 1


def _are_parts(parts: Sequence[Node], rows: Any, alternate: bool) -> bool:
    """Are the two nodes the halves of `rows`, or with `alternate` its even and its odd columns?"""
    width = rows.shape[-1] // 2
    wanted = (rows[..., ::2], rows[..., 1::2]) if alternate else (rows[..., :width], rows[..., width:])
    return all(same_shape(_layout(value(part)), _layout(view)) for part, view in zip(parts, wanted, strict=True))


def _layout(view: Any) -> tuple[Any, ...]:
    steps = [step for size, step in zip(view.shape, view.stride(), strict=True) if not _torch.certainly(size == 1)]
    return view.storage_offset(), *view.shape, *steps


def _served_by(producer: Call, consumers: Sequence[Call]) -> list[Call]:
    """The consumers, and the products after them that could read the producer's rows once their launch stores those."""
    others = (Call.of(reader) for number, out in producer.outputs() if number == 0 for reader in readers(out))
    later = (call for call in others if call and call.node > consumers[0].node)
    return [*consumers, *(call for call in later if isinstance(call.op._members[0].role, Product | Composite))]


def _stages_before(products: Sequence[Call]) -> list[Call]:
    """Nearest first. An activation of a product stays out: every block would repeat it, and it can follow that one."""
    found: list[Call] = []
    consumers, sources = products, [_rows(products[0])]
    while len(found) < _MOST_STAGES_BEFORE:
        producers = (call for call in map(rowwise_producer, sources) if call)
        alone = (call for call in producers if read_elsewhere(call, _served_by(call, consumers)) is None)
        call = next((call for call in alone if not _is_activation(call)), None)
        if call is None:
            break
        found.append(call)
        consumers, sources = [call], [call[name] for name in call.op.rowwise.inputs]  # type: ignore[union-attr]
    return found


def _is_activation(call: Call) -> bool:
    role: Any = call.op.rowwise
    if not _is_elementwise(call) or role.quantises:
        return False
    sources = (Call.of(view_chain(call[name])[-1]) for name in role.inputs if tensor(call[name]) is not None)
    return (
        len(role.inputs) > 1 or len(call.op._members) > 1 or any(c and isinstance(c.op.role, Product) for c in sources)
    )


def _is_elementwise(call: Call) -> bool:
    return all(member.rowwise and member.rowwise.span == 1 for member in call.op._members)
