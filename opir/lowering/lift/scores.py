"""Reading attention that a model writes out: a product, what is done to its scores, a softmax, and a second product."""

import math
import operator
import re
from typing import Any

import attrs
import torch
from torch.fx import Node

from opir import _torch
from opir.ir import Reject
from opir.lowering.canonical import Match, canonical, dtype, holds, widened, written_as
from opir.lowering.nodes import number, same_shape, tensor, value
from opir.lowering.views import is_idle_dropout, is_slicing, permutation

_HIDING = -1e9
"""A score this low has no weight beside one that is not masked."""
AS_IT_IS, _TRANSPOSED = (0, 1, 2, 3), (0, 1, 3, 2)
Permutation = tuple[int, ...]
"""The permutation that brings a tensor to (batch, heads, tokens, size)."""


@attrs.frozen
class Mask:
    """`node` is added to the scores. With a `fill`, it chooses the scores that become that number instead."""

    node: Node
    fill: float | None = None
    fills_where: bool = True


@attrs.frozen
class Written:
    """One attention, and the nodes that spell it out."""

    nodes: tuple[Node, ...]
    heads: tuple[Node, ...]
    """The query, the keys and the values."""
    orders: tuple[Permutation, ...]
    """Theirs, and then the result's."""
    scale: float
    softcap: float | None
    shared: tuple[Node, ...]
    """The casts and the transpose between the inputs and the first product. Others may read them too."""
    mask: Mask | None = None
    sinks: Node | None = None
    """The column that the softmax gets after the scores."""

    def covering(self, match: Match, **changes: Any) -> "Written":
        return attrs.evolve(self, nodes=(*self.nodes, *match.nodes), **changes)


def attention_before(node: Node) -> Written | Reject | None:
    """What the product `node` finishes, if its first factor is a softmax of another product's scores."""
    match = Match()
    if (product := _product(node, match, scores=0)) is None or value(node).dim() != 4:
        return None
    factors, (_, values_order, result_order) = product
    weights = _plainly(factors[0], match)
    sliced = weights if _drops_last_column(weights) else None
    if sliced:
        match.nodes.append(sliced)
        weights = _plainly(sliced.args[0], match)
    if (softmax := match.take(weights, "softmax")) is None or softmax[1] != -1:
        return None
    logits, sinks = _before_shift(_plainly(softmax[0], match), match), None
    if sliced:
        joined = match.take(logits, "cat")
        if joined is None or joined[1] != -1 or not isinstance(joined[0], list | tuple) or len(joined[0]) != 2:
            return None
        logits, sinks = joined[0]
    if (found := _masked(logits, dtype(node))) is None:
        return None
    orders = *found.orders, values_order, result_order
    found = found.covering(match, sinks=sinks, heads=(*found.heads, factors[1]), orders=orders)
    return Reject(reason) if (reason := _difference(found, node)) else found


def _product(node: Any, match: Match, scores: int) -> tuple[list[Node], list[Permutation]] | None:
    """The two factors, and the orders in which they and the result are those of `matmul`.

    `scores` says which of the three holds the scores. That one must be in order already.
    """
    if written_as(node) == "matmul":
        factors = match.take(node, "matmul")
        return None if factors is None else (factors, [AS_IT_IS] * 3)
    if written_as(node) != "einsum" or node.kwargs or not isinstance(node.args[0], str):
        return None
    factors, letters = _torch.tree_leaves(node.args[1:]), re.split(",|->", "".join(node.args[0].split()))
    letters = [own.replace("...", "0123"[len(own) - 3 :]) for own in letters]
    if len(factors) != 2 or len(letters) != 3 or any(len(own) != 4 or len(set(own)) != 4 for own in letters):
        return None
    batch, row, last = letters[scores][:2], letters[scores][2], letters[scores][3]
    if len(others := set("".join(letters)) - set(letters[scores])) != 1:
        return None
    inner, column = (others.pop(), last) if scores else (last, others.pop())
    wanted = batch + row + inner, batch + inner + column, batch + row + column
    if any(set(own) != set(order) for own, order in zip(letters, wanted, strict=True)):
        return None
    match.nodes.append(node)
    return factors, [tuple(map(own.index, order)) for own, order in zip(letters, wanted, strict=True)]


def _difference(found: Written, node: Node) -> str | None:
    """Why one op cannot stand for these nodes."""
    inside = set(found.nodes)
    if any(user not in inside for step in inside - {node} for user in step.users):
        return "its scores or weights are also read elsewhere"
    if any(value(heads).dim() != 4 for heads in found.heads):
        return "the inputs are not of shape (batch, heads, tokens, size)"
    steps = [step for step in found.nodes if tensor(step) is not None and step.users]
    if other := next((step for step in steps if not holds(dtype(step), dtype(node))), None):
        return f"it computes in {dtype(other)}, and its result is {dtype(node)}"
    if any(written_as(step) == "dropout" and not is_idle_dropout(step) for step in steps):
        return "it has dropout"
    if found.mask and found.mask.fill is not None and not found.mask.fill <= _HIDING:
        return f"a masked score becomes {found.mask.fill:g}, which may still have weight"
    if found.sinks and not _is_by_head(value(found.sinks)):
        return "the softmax gets other columns than one logit for each head"
    return None


def _is_by_head(column: torch.Tensor) -> bool:
    if column.dim() != 4 or not _torch.certainly(column.shape[-1] == 1) or _torch.certainly(column.numel() == 0):
        return False
    return all(_torch.certainly(column.shape[dim] == 1) or _torch.certainly(column.stride(dim) == 0) for dim in (0, 2))


def _plainly(node: Any, match: Match) -> Any:
    """`node` before any casts and dropouts, which `_difference` judges."""
    while (operands := match.take(node, "cast", "dropout")) is not None:
        node = operands[0]
    return node


def _drops_last_column(node: Any) -> bool:
    if not is_slicing(node):
        return False
    part, whole = value(node), value(node.args[0])
    shorter = (*whole.shape[:-1], whole.shape[-1] - 1, whole.storage_offset()) if whole.dim() else ()
    return same_shape((*part.shape, part.storage_offset()), shorter) and same_shape(part.stride(), whole.stride())


def _before_shift(node: Any, match: Match) -> Any:
    """`x`, if `node` is `x` less the largest of each row. A softmax does that anyway."""
    trial = Match()
    x, largest = trial.take(node, "sub") or (None, None)
    if isinstance(largest, Node) and largest.target in (getattr, operator.getitem) and largest.args[1] in ("values", 0):
        pair: Any = largest.args[0]
        if not isinstance(value(pair), tuple) or written_as(pair) != "max":
            return node
        # Dynamo takes the indices out of the pair too, even if nothing reads them.
        trial.nodes += [pair, largest, *(user for user in pair.users if not user.users and user.op != "output")]
        given = dict(zip(("input", "dim", "keepdim"), pair.args, strict=False)) | dict(pair.kwargs)
        reduced = [given.get("input"), -1 if given.get("dim") == 3 else given.get("dim"), given.get("keepdim")]
    else:
        reduced = trial.take(largest, "amax") or []
    if reduced != [x, -1, True]:
        return node
    match.nodes += trial.nodes
    return _plainly(x, match)


def _masked(node: Any, result: torch.dtype | None) -> Written | None:
    match = Match()
    node = _plainly(node, match)
    kind, *operands = canonical(node)
    readings: list[tuple[Any, Mask]] = []
    if kind == "add" and all(tensor(operand) is not None for operand in operands):
        readings = [(scores, Mask(added)) for scores, added in (operands, operands[::-1])]
    elif kind == "masked_fill" and (fill := number(operands[2])) is not None:
        readings = [(operands[0], Mask(operands[1], fill))]
    elif kind == "where" and len(operands) == 3:
        chosen, *sides = operands
        fills = [(sides[side], number(sides[1 - side]), bool(side)) for side in (0, 1)]
        readings = [(scores, Mask(chosen, fill, where)) for scores, fill, where in fills if fill is not None]
    else:
        return (found := _capped(node, result)) and found.covering(match)
    match.nodes.append(node)
    candidates = ((_capped(scores, result), mask) for scores, mask in readings)
    return next((found.covering(match, mask=mask) for found, mask in candidates if found), None)


def _capped(node: Any, result: torch.dtype | None) -> Written | None:
    """`scale * (query @ key.mT)`, perhaps within `softcap * tanh(... / softcap)`."""
    match, softcap = Match(), None
    node, scale = _scaled(node, match)
    if (inner := match.take(node, "tanh")) is not None:
        node, factor = _scaled(inner[0], match)
        softcap, scale = scale, scale * factor
    if (product := _product(node, match, scores=2)) is None or not math.isfinite(scale):
        return None
    factors, (query_order, transposed_order, _) = product
    key_order = tuple(transposed_order[dim] for dim in _TRANSPOSED)

    shared: list[Node] = []

    def narrowest(heads: Node) -> Node:
        if dtype(heads) == result or not (source := widened(heads)):
            return heads
        shared.append(heads)
        return source

    query, key = map(narrowest, factors)
    if key_order == _TRANSPOSED and permutation(key) == list(_TRANSPOSED):
        shared.append(key)
        key, key_order = narrowest(key.args[0]), AS_IT_IS  # type: ignore[arg-type]
    return Written(tuple(match.nodes), (query, key), (query_order, key_order), scale, softcap, tuple(shared))


def _scaled(node: Any, match: Match) -> tuple[Any, float]:
    """`node` as a number times another node."""
    scale = 1.0
    while True:
        node = _plainly(node, match)
        kind, *operands = canonical(node)
        if kind == "mul" and tensor(operands[0]) is None:
            operands.reverse()
        if kind not in ("mul", "div") or not (factor := number(operands[1])):
            return node, scale
        match.nodes.append(node)
        node, scale = operands[0], scale * factor if kind == "mul" else scale / factor
