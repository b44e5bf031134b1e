"""The rule that lifts rotary position embeddings."""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch.fx import Node

from opir.ir import Reject, ops
from opir.ir.dtypes import FLOATS
from opir.lowering.canonical import Match, canonical, dtype, holds, only_reader, operands_of, widened, written_as
from opir.lowering.lift.columns import Columns, columns, width
from opir.lowering.nodes import same_shape, tensor, value
from opir.lowering.rewrite import Replace
from opir.lowering.views import RESHAPES, is_reshape, memory_order, path_to_base, same_view

_NO_ROTATION = Reject("its signs or its pairs of columns are not those of a rotation")


@attrs.frozen
class _Rotation:
    """Columns that turn, and all that the graph reads them through."""

    turning: Columns
    reads: list[Columns]
    cos: Node
    sin: Node
    is_neox: bool
    half_tables: bool
    """Whether the tables have one value for each pair of columns. `cos` and `sin` may then be one complex table."""
    sorts_pairs: bool = False
    """Whether neighbours are paired, but the result has the first of every pair and then the second."""


def lift_rotary(node: Node) -> Replace | Reject | None:
    """`x * cos + rotate_half(x) * sin`, also by halves or as a complex product; and the casts and columns around it."""
    if written_as(node) not in ("add", "sub", "cat", *RESHAPES):
        return None
    match = Match(node)
    if written_as(node) in ("add", "sub"):
        found = _whole(node, match)
    else:
        found = _as_complex(node, match) or _by_halves(node, match)
    if not isinstance(found, _Rotation):
        return found
    arithmetic = {value(step).dtype.to_real() for step in match.nodes if canonical(step)[0] in ("add", "sub", "mul")}
    if len(arithmetic) > 1 or not arithmetic <= set(FLOATS):
        return Reject(f"it computes in {' and '.join(sorted(map(str, arithmetic)))}")
    count = len(found.turning.picks) // (2 if found.half_tables else 1)
    if width(value(found.cos)) != count or not same_shape(value(found.cos).shape, value(found.sin).shape):
        return Reject("cos and sin differ in shape, or lack a value for each column")
    if not same_shape(value(node).shape[:-1], value(found.turning.root).shape[:-1]):
        return Reject("cos and sin broadcast the input")
    return _extended(node, match, found, arithmetic.pop())


# Finding the rotation


def _whole(node: Node, match: Match) -> _Rotation | Reject | None:
    """`x * cos + join(-second, first) * sin`"""
    verdict = None
    for (sign, x, cos), (turn, partner, sin) in _readings(node, match):
        trial = Match()
        parts, is_neox = _joined(trial.before_widening(partner), trial)
        if len(parts) != 2:
            continue
        (lead, second), (trail, first) = (_signed(part, trial) for part in parts)
        found = _rotation(first, second, cos, sin, is_neox, half_tables=False)
        own = columns(x)
        if found and own == found.turning and (sign, turn * lead, turn * trail) == (1, -1, 1):
            match.nodes += trial.nodes
            return attrs.evolve(found, reads=[*found.reads, own])
        if own and (other := columns(first)) and other.root is own.root:
            verdict = _NO_ROTATION
    return verdict


def _by_halves(node: Node, match: Match) -> _Rotation | Reject | None:
    """`join(first * cos - second * sin, second * cos + first * sin)`"""
    parts, is_neox = _joined(node, match)
    if len(parts) not in (2, 3):
        return None
    verdict = None
    for lead, trail in itertools.product(_readings(parts[0], match), _readings(parts[1], match)):
        signs, (first, second, *swapped), (cos, sin, *tables) = zip(*lead, *trail, strict=True)
        if not all(map(_same, (second, first, cos, sin), (*swapped, *tables))):
            continue
        found = _rotation(first, second, cos, sin, is_neox, half_tables=True)
        if not found and is_neox and len(parts) == 2 and (found := _rotation(first, second, cos, sin, False, True)):
            found = attrs.evolve(found, is_neox=True, sorts_pairs=True)
        verdict = _NO_ROTATION
        # The formula is symmetric in the input and the tables, which may be halves of one tensor as well.
        if found and signs == (1, -1, 1, 1) and same_shape(value(first).shape, value(parts[0]).shape):
            return found
    return verdict


def _as_complex(node: Node, match: Match) -> _Rotation | None:
    """`view_as_real(view_as_complex(pairs) * table)`, with the pairs of columns flattened again."""
    trial, turned = Match(), node.args[0] if node.args else None
    if written_as(turned) != "view_as_real" or not is_reshape(node):
        return None
    product = trial.take(turned, "view_as_real")
    factors = product and trial.take(product[0], "mul")
    if not factors or not same_shape(value(node).shape[:-1], value(turned).shape[:-2]):
        return None
    for factor, table in (factors, factors[::-1]):
        steps = Match()
        (x,) = steps.take(factor, "view_as_complex") or (None,)
        if x is None or dtype(table) != dtype(factor) or not same_shape(value(x).shape, value(turned).shape):
            continue
        while not same_shape(value(x).shape, value(node).shape) and (is_reshape(x) or widened(x)):
            steps.nodes.append(x)
            x = x.args[0]
        if same_shape(value(x).shape, value(node).shape) and (own := columns(x)) and own.picks and own.picks.step == 1:
            match.nodes += trial.nodes + steps.nodes
            return _Rotation(own, [own], table, table, is_neox=False, half_tables=True)
    return None


def _readings(node: Node, match: Match) -> Iterator[tuple[Any, ...]]:
    """A sum of two products as `(sign, factor, factor)` twice, in every order of the terms and of their factors."""
    kind, *terms = canonical(node)
    if kind not in ("add", "sub"):
        return
    trial, products = Match(node), []
    for term, side in zip(terms, (1, 1 if kind == "add" else -1), strict=True):
        sign, product = _signed(term, trial)
        factors = trial.take(product, "mul")
        if factors is None or any(tensor(factor) is None for factor in factors):
            return
        (left, a), (right, b) = (_signed(factor, trial) for factor in factors)
        sign *= side * left * right
        products.append([(sign, a, b), (sign, b, a)])
    match.nodes += trial.nodes
    yield from itertools.product(*products)
    yield from itertools.product(*reversed(products))


def _signed(node: Any, match: Match) -> tuple[int, Any]:
    # Negating an integer can wrap around.
    negated = match.take(node, "neg") if tensor(node) is not None and value(node).is_floating_point() else None
    return (-1, negated[0]) if negated else (1, node)


def _same(a: Node, b: Node) -> bool:
    return a is b or (path_to_base(a)[-1] is path_to_base(b)[-1] and same_view(a, b))


def _joined(node: Any, match: Match) -> tuple[list[Node], bool]:
    """The tensors whose columns `node` joins, and whether they follow one another. If not, two alternate."""
    stacked = is_reshape(node)
    joint = node.args[0] if stacked else node
    operands = operands_of(joint, "stack" if stacked else "cat")
    if not operands or not isinstance(operands[0], list | tuple):
        return [], False
    (parts, dim), shape = operands, value(joint).shape
    if stacked and (len(parts) != 2 or len(shape) < 2 or not same_shape(value(node).shape[:-1], shape[:-2])):
        return [], False
    if dim != -1 or value(node).dim() != len(shape) - stacked:
        return [], False
    match.nodes += [node, joint]
    return list(parts), not stacked


def _rotation(first: Node, second: Node, cos: Node, sin: Node, is_neox: bool, half_tables: bool) -> _Rotation | None:
    """None unless `first` and `second` are the halves, or the even and the odd columns, of one tensor."""
    a, b = columns(first), columns(second)
    if a is None or b is None or a.root is not b.root or not (half := len(a.picks)):
        return None
    picks = range(a.picks.start, a.picks.start + 2 * half)
    if (a.picks, b.picks) != ((picks[:half], picks[half:]) if is_neox else (picks[::2], picks[1::2])):
        return None
    return _Rotation(Columns(a.root, picks), [a, b], cos, sin, is_neox, half_tables)


# Replacing it


def _extended(node: Node, match: Match, found: _Rotation, computed: torch.dtype | None) -> Replace | Reject:
    """Take in as many of the casts and joins that follow as one call of `apply_rotary` gives the result of."""
    best: Replace | Reject = Reject(f"the result stays in {computed}, and the input is narrower")
    head, reads, roundings = found.turning, list(found.reads), {computed}
    link: Node | None = node
    passing = _joined(node, Match())[0][2:]
    while link is not None:
        for other in map(columns, passing):
            stop = head.picks.stop
            if other is None or other != Columns(head.root, range(stop, stop + len(other.picks))):
                return best if link is not node else Reject("it is joined with columns other than the input's next")
            head = Columns(head.root, range(head.picks.start, stop + len(other.picks)))
            reads.append(other)
        match.nodes.append(link)
        roundings.add(dtype(link))
        if roundings <= {computed, dtype(link)} and holds(computed, dtype(link)):
            best = _replacement(link, match, attrs.evolve(found, reads=list(reads)), head, computed) or best
        link, passing = _continuation(link)
        if passing and found.sorts_pairs:
            break
    return best


def _continuation(node: Node) -> tuple[Node | None, list[Node]]:
    """The only reader of `node`, if it casts it or puts more columns behind it; and those columns."""
    reader = only_reader(node)
    if canonical(reader) == ("cast", node):
        return reader, []
    parts, in_sequence = _joined(reader, Match())
    return (reader, parts[1:]) if in_sequence and parts[0] is node else (None, [])


def _replacement(result: Node, match: Match, found: _Rotation, head: Columns, computed: Any) -> Replace | None:
    """`result` as one op on the columns `head`. None if the graph does not have them in the result's dtype."""
    holders = [
        (node, held.picks)
        for node in reversed(found.reads[0].path)
        if dtype(node) == dtype(result) and (held := columns(node)) and held.root is head.root
        if held.picks.step == 1 and head.picks[0] in held.picks and head.picks[-1] in held.picks
    ]
    if not holders:
        return None
    x, picks = min(holders, key=lambda holder: len(holder[1]))
    paths = [set(read.path) for read in found.reads]
    # What every read goes through stays as it is, so a write in that part of the graph is no obstacle.
    shared = {node for node in set.intersection(*paths) if node <= x}
    covers = [*match.nodes, *(set.union(*paths) - shared)]

    # The op's result is contiguous. In the old result's memory order, it has the old strides without a copy.
    rank, order = value(result).dim(), memory_order(value(result))
    back = [order.index(dim) for dim in range(rank)]
    reorders = order != sorted(order) and order[-1] == rank - 1

    def build(rows: Any, cos: Any, sin: Any, _root: Any) -> Any:
        if picks != head.picks:
            rows = rows.narrow(-1, head.picks.start - picks.start, len(head.picks))
        if found.sorts_pairs:
            rows = rows.unflatten(-1, (len(head.picks) // 2, 2)).transpose(-1, -2).flatten(-2)
        if value(found.cos).is_complex():
            parts = torch.view_as_real(cos.resolve_conj() if value(found.cos).is_conj() else cos)
            cos, sin = parts[..., 0], parts[..., 1]
        tables = [_full_table(table, found, computed) for table in (cos, sin)]
        if not reorders:
            return ops.apply_rotary(rows, *tables, found.is_neox)
        missing = rank - value(found.cos).dim()
        tables = [(table[(None,) * missing] if missing else table).permute(order) for table in tables]
        return ops.apply_rotary(rows.permute(order), *tables, found.is_neox).permute(back)

    # The root is passed so that the driver looks for writes to it between two casts of it.
    return Replace(covers, [result], build, (x, found.cos, found.sin, head.root))


def _full_table(table: Any, found: _Rotation, computed: torch.dtype) -> Any:
    """With a value for each column, in the dtype of the arithmetic. `share_tables` leaves one for all layers."""
    if dtype(table.node) != computed:
        table = table.to(computed)
    if not found.half_tables:
        return table
    kept = [-1] * (value(table.node).dim() - 1)
    doubled = table.unsqueeze(-2).expand(*kept, 2, -1) if found.is_neox else table.unsqueeze(-1).expand(*kept, -1, 2)
    return doubled.flatten(-2)
