"""Reading latent attention: keys and values that a product expands, head by head, from one narrow tensor."""

import operator
from typing import Any

import attrs
from torch.fx import Node

from opir import _torch
from opir.ir import Product, formats
from opir.lowering.canonical import dtype, operands_of
from opir.lowering.effects import function_name
from opir.lowering.lift.columns import width
from opir.lowering.nodes import Call, same_shape, tensor, value
from opir.lowering.views import is_slicing, path_to_base

_BUFFERS = ("new_empty", "new_zeros", "empty", "zeros")


@attrs.frozen
class Halves:
    """A tensor whose columns are those of `first` and then those of `second`, and the nodes that make it."""

    first: Node
    second: Node
    nodes: list[Node]


def halves(node: Node, reader: Node) -> Halves | None:
    """`node` as `reader` sees it, if it is a `cat` of two tensors, or a new tensor that two writes have filled."""
    operands = operands_of(node, "cat")
    if operands and isinstance(operands[0], list | tuple) and len(operands[0]) == 2 and operands[1] == -1:
        found = Halves(operands[0][0], operands[0][1], [node])
    elif function_name(node) in _BUFFERS:
        writes = sorted(filter(None, (_write(node, user) for user in node.users)), key=lambda write: write[0].start)
        if len(writes) != 2 or [*writes[0][0], *writes[1][0]] != list(range(width(value(node)) or 0)):
            return None
        found = Halves(writes[0][1], writes[1][1], [node, *writes[0][2], *writes[1][2]])
        if max(found.nodes) > reader or not all(width(value(source)) == len(picks) for picks, source, _ in writes):
            return None
    else:
        return None
    alike = all(dtype(part) == dtype(node) and value(part).dim() == 4 for part in (found.first, found.second))
    return found if alike and value(found.first).device == value(found.second).device == value(node).device else None


def _write(buffer: Node, user: Any) -> tuple[range, Any, list[Node]] | None:
    """The columns that `buffer[..., a:b] = source` or `buffer[..., a:b].copy_(source)` writes, and from what."""
    if function_name(user) == "setitem" and user.args[0] is buffer:
        index, source, nodes = user.args[1], user.args[2], [user]
    elif is_slicing(user) and len(user.users) == 1:
        (copy,) = user.users
        if function_name(copy) != "copy_" or len(copy.args) != 2 or copy.args[0] is not user:
            return None
        index, source, nodes = user.args[1], copy.args[1], [user, copy]
    else:
        return None
    *rows, last = index if isinstance(index, tuple) and index else (None,)
    if rows not in ([...], [slice(None)] * 3) or not isinstance(last, slice) or tensor(source) is None:
        return None
    if last.step not in (None, 1) or not all(isinstance(end, int | None) for end in (last.start, last.stop)):
        return None
    return range(width(value(buffer)) or 0)[last], source, nodes


@attrs.frozen
class Expansion:
    """Heads that are `latent @ weight.T`, where each takes the rows `picks` of its own equal share of the weight."""

    product: Call
    latent: Node
    weight: Node
    picks: range
    nodes: list[Node]

    def by_head(self, weight: Any, heads: int) -> Any:
        """The view (heads, outputs, latent size) of the weight."""
        outputs, inputs = value(self.weight).shape
        return weight.view(heads, outputs // heads, inputs)[:, self.picks.start : self.picks.stop]


def expansion(node: Node) -> Expansion | None:
    """How `node`, of shape (batch, heads, tokens, size), is a view of one product's result."""
    path = path_to_base(node)
    call = Call.of(path[-1])
    role = call and call.op.role
    if call is None or not isinstance(role, Product) or role.format is not formats.DENSE:
        return None
    latent, weight, part, whole = call[role.x], call[role.weight], value(node), value(path[-1])
    batch, heads, tokens, _ = part.shape
    size, outputs, start = width(part), width(whole), part.storage_offset()
    if not size or not outputs or not isinstance(heads, int) or not isinstance(start, int) or heads < 2:
        return None
    if not any(same_shape(value(latent).shape[:-1], rows) for rows in ((batch, 1, tokens), (batch, tokens))):
        return None
    share, rest = divmod(outputs, heads)
    steps = zip(part.shape, part.stride(), (tokens * outputs, share, outputs, 1), strict=True)
    if rest or start + size > share or not _torch.is_contiguous(whole):
        return None
    if not all(_torch.certainly(count == 1) or _torch.certainly(step == wanted) for count, step, wanted in steps):
        return None
    unused = [user for step in path for user in step.users if user.target is operator.getitem and not user.users]
    return Expansion(call, latent, weight, range(start, start + size), path + unused)
