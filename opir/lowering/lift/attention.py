"""Rules that lift attention, and let it read grouped keys and values without their repeat."""

import functools
from collections.abc import Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import fx
from torch.fx import Node
from torch.fx.node import map_arg

from opir import _torch
from opir.ir import Reject, ops
from opir.ir.dtypes import HALVES
from opir.ir.ops.attention import fused_kernels_take, takes_grouped_heads
from opir.lowering.canonical import canonical, dtype, written_as
from opir.lowering.effects import Effects, function_name
from opir.lowering.lift import masks
from opir.lowering.lift.patterns import obstacle
from opir.lowering.nodes import Call, number, same_shape, tensor, value
from opir.lowering.rewrite import Replace, Rule
from opir.lowering.views import is_reshape, is_slicing, permutation

_BROADCASTS = ("expand", "expand_as", "broadcast_to", "repeat", "tile")
_MOST_RESHAPES = 8


def attention_rules(graphs: Sequence[fx.Graph]) -> tuple[Rule, ...]:
    """The rules for these graphs. They decline where the user has picked PyTorch's kernel, in them or around them."""
    flags = torch.backends.cuda
    picked = not (flags.flash_sdp_enabled() and flags.mem_efficient_sdp_enabled() and flags.math_sdp_enabled())
    names = (getattr(node.target, "__name__", "") for graph in graphs for node in graph.nodes)
    picked = picked or any("sdpa_kernel" in name or "_set_sdp_" in name for name in names)

    def lift_attention(node: Node) -> Replace | Reject | None:
        kind, *operands = canonical(node) if written_as(node) == "attention" else (None,)
        if kind != "attention":
            return None
        return Reject("sdpa_kernel picks the kernel") if picked else _lifted(node, *operands[:-1])

    effects = functools.cache(Effects)
    is_causal = functools.cache(lambda mask: masks.is_causal(mask, effects(mask.graph)))

    def drop_causal_mask(node: Node) -> Replace | Reject | None:
        """It needs no op, so it also serves where a gradient is needed."""
        kind, *operands = canonical(node) if written_as(node) == "attention" else (None,)
        if kind != "attention" or picked:
            return None
        q, k, v, mask, dropout, causal, scale, grouped = operands
        if tensor(mask) is None or causal is not False or number(dropout) != 0:
            return None
        if any(value(heads).dim() != 4 for heads in (q, k, v)):
            return None
        tokens = value(q).shape[-2]
        square = same_shape((*value(mask).shape[-2:], value(k).shape[-2]), (tokens,) * 3) and value(mask).dim() <= 4
        if not square or not is_causal(mask):
            return None
        if scale is not None and not fused_kernels_take(number(scale) or 0.0):
            return Reject("the causal mask stays, since is_causal needs a scale above 0")
        return _causal(node, q, k, v, scale, grouped)

    return drop_causal_mask, lift_attention


def _causal(node: Node, q: Node, k: Node, v: Node, scale: Any, grouped: Any) -> Replace:
    keys, values, kind = _repeated(k), _repeated(v), dtype(node)
    if not (keys and values and _torch.certainly(keys.heads == values.heads) and _may_group(node, q, k, v)):
        keys, values = _Repeated(k, None, [], []), _Repeated(v, None, [], [])

    def build(query: Any, key: Any, value: Any, scale: Any) -> Any:
        heads = query, keys.unrepeated(key), values.unrepeated(value)
        options = {"is_causal": True, "scale": scale, "enable_gqa": grouped or keys.source is not k}
        # Under autocast they come in other dtypes.
        return F.scaled_dot_product_attention(*(h if dtype(h.node) == kind else h.to(kind) for h in heads), **options)

    return Replace(keys.nodes + values.nodes, [node], build, (q, keys.source, values.source, scale))


def _may_group(node: Node, q: Node, k: Node, v: Node) -> bool:
    """Would flash attention take the call with fewer heads for its keys and values? It broadcasts nothing."""
    query, keys, values, result = map(value, (q, k, v, node))
    # Some cards have no backward for larger heads.
    most = 192 if result.requires_grad else 256
    return (
        result.dtype in HALVES
        and same_shape((*keys.shape, *query.shape), (*values.shape, *result.shape))
        and same_shape(query.shape[:1], keys.shape[:1])
        and _torch.certainly(values.shape[-1] <= most)
        and takes_grouped_heads(query, values, result.dtype, masked=False, is_causal=True)
    )


def _lifted(
    node: Node, q: Node, k: Node, v: Node, mask: Any, dropout: Any, causal: Any, scale: Any
) -> Replace | Reject:
    if number(dropout) != 0:
        return Reject("it has dropout")
    if any(dtype(heads) != dtype(node) for heads in (q, k, v)):
        return Reject(f"autocast casts an input to {dtype(node)}")
    query, keys, values = (value(operand).shape for operand in (q, k, v))
    if not len(query) == len(keys) == len(values) == 4:
        return Reject("the inputs are not of shape (batch, heads, tokens, size)")
    if not same_shape((query[0], *keys[:2], *query[:3]), (keys[0], *values[:2], *value(node).shape[:3])):
        return Reject("the inputs differ in their batch or heads, and are broadcast")
    if not isinstance(causal, bool) or (scale is not None and number(scale) is None):
        return Reject("is_causal or the scale is not a constant")
    if mask is not None and (causal or value(mask).dim() < 2 or dtype(mask) not in (torch.bool, dtype(q))):
        return Reject("the mask has another dtype or under two dimensions, or comes with is_causal")
    call = Call(node, ops.attention, (q, k, v, mask, causal, number(scale)))
    return Reject(reason) if (reason := obstacle(call)) else Replace([], [node], call.op, call.args)


@attrs.frozen
class _Repeated:
    """A tensor whose heads are those of `source`, each several times in a row."""

    source: Node
    heads: Any
    nodes: list[Node]
    views: list[Node]
    """The transpositions and slicings that follow the repeat, the last one first."""

    def unrepeated(self, source: Any) -> Any:
        for view in reversed(self.views):
            order = permutation(view)
            source = source.permute(order) if order else source[map_arg(view.args[1], source.tracer.proxy)]
        return source


def drop_repeated_heads(node: Node) -> Replace | Reject | None:
    """Attention reads the keys and values that were repeated for it."""
    call = Call.of(node)
    if call is None or call.op is not ops.attention or value(node).requires_grad:
        return None
    keys, values = _repeated(call["key"]), _repeated(call["value"])
    if keys is None and values is None:
        return None
    if keys is None or values is None or not _torch.certainly(keys.heads == values.heads):
        return Reject("the keys and the values are not repeated alike")

    def build(query: Any, key: Any, value: Any, *rest: Any) -> Any:
        return ops.attention(query, keys.unrepeated(key), values.unrepeated(value), *rest)

    return Replace(
        keys.nodes + values.nodes, [node], build, (call["query"], keys.source, values.source, *call.args[3:])
    )


def _repeated(node: Any) -> _Repeated | None:
    """Follow the heads' dimension up through views, as far as a repeat of it."""
    dim, nodes, views = 1, list[Node](), list[Node]()
    while node.args and tensor(node.args[0]) is not None:
        if path := _repeat(node, dim):
            return _Repeated(path[-1], value(path[-1]).shape[dim], nodes + path[:-1], views)
        new, old = value(node).shape, value(node.args[0]).shape
        if order := permutation(node):
            dim = order[dim]
            views.append(node)
        elif is_slicing(node) and len(old) == 4 and _keeps_whole(node.args[1], dim):
            views.append(node)
        elif not (is_reshape(node) and same_shape(new, old)):
            break
        nodes.append(node)
        node = node.args[0]
    return None


def _keeps_whole(index: Any, dim: int) -> bool:
    """Does this slicing of four dimensions take all of `dim`, however long that is?"""
    parts = list(index) if isinstance(index, tuple) else [index]
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (4 - len(parts) + (... in parts))
    return len(parts) == 4 and parts[dim] == slice(None)


def _repeat(node: Any, dim: int) -> list[Node] | None:
    """The nodes from `node` up to its source, if it has each of the source's entries along `dim` several times."""
    kind, *operands = canonical(node)
    if kind == "repeat_interleave":
        source, times, along, _ = operands
        return [node, source] if tensor(times) is None and along == dim - 4 else None
    if _broadcasts(node, dim):
        return [node, node.args[0]]
    # A new dimension behind `dim` is broadcast, and then merged with it.
    path = _reshapes(node)
    if not _broadcasts(path[-1], dim + 1):
        return None
    shape = list(value(path[-1]).shape)
    times = shape.pop(dim + 1)
    if not same_shape(value(node).shape, [*shape[:dim], shape[dim] * times, *shape[dim + 1 :]]):
        return None
    for source in _reshapes(path[-1].args[0]):
        path.append(source)
        if same_shape(value(source).shape, shape):
            return path
    return None


def _reshapes(node: Any) -> list[Any]:
    path = [node]
    while len(path) <= _MOST_RESHAPES and is_reshape(path[-1]):
        path.append(path[-1].args[0])
    return path


def _broadcasts(node: Any, dim: int) -> bool:
    """Does it stretch dimension `dim` from size 1, and change nothing else?"""
    if function_name(node) not in _BROADCASTS or not node.args:
        return False
    new, old = list(value(node).shape), value(node.args[0]).shape
    return dim < len(new) and same_shape([*new[:dim], 1, *new[dim + 1 :]], old)
