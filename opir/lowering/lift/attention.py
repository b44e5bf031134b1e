"""Rules that lift attention, and let it read keys and values without their repeat or their expansion."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
import torch.nn.functional as F
from torch import fx
from torch.fx import Node
from torch.fx.node import map_arg

from opir import _torch
from opir.distributed import sharding
from opir.errors import OpirError
from opir.ir import Reject, library, ops
from opir.ir.dtypes import HALVES
from opir.ir.ops.attention import fused_kernels_take, takes_grouped_heads
from opir.lowering.canonical import canonical, dtype, holds, operands_of
from opir.lowering.effects import Effects, function_name
from opir.lowering.lift import latent, masks
from opir.lowering.lift.patterns import obstacle, obstacle_for
from opir.lowering.lift.scores import AS_IT_IS, Written, attention_before
from opir.lowering.nodes import Call, needs_gradient, number, same_shape, tensor, value
from opir.lowering.rewrite import Replace, Rule
from opir.lowering.selection import Selector
from opir.lowering.views import for_each_dim, index_of, is_reshape, is_slicing, permutation

_BROADCASTS = ("expand", "expand_as", "broadcast_to", "repeat", "tile")
_MOST_RESHAPES = 8
_MOST_LATENT_TOKENS = 16


def attention_rules(graphs: Sequence[fx.Graph], selector: Selector) -> tuple[Rule, ...]:
    """The rules for these graphs. They decline where the user has picked PyTorch's kernel, in them or around them."""
    flags = torch.backends.cuda
    picked = not (flags.flash_sdp_enabled() and flags.mem_efficient_sdp_enabled() and flags.math_sdp_enabled())
    names = (getattr(node.target, "__name__", "") for graph in graphs for node in graph.nodes)
    picked = picked or any("sdpa_kernel" in name or "_set_sdp_" in name for name in names)

    def lift_attention(node: Node) -> Replace | Reject | None:
        if (operands := operands_of(node, "attention")) is None:
            return None
        return Reject("sdpa_kernel picks the kernel") if picked else _lifted(node, *operands[:-1])

    effects = functools.cache(Effects)
    is_causal = functools.cache(lambda mask: masks.is_causal(mask, effects(mask.graph)))

    def drop_causal_mask(node: Node) -> Replace | Reject | None:
        """It needs no op, so it also serves where a gradient is needed."""
        if (operands := operands_of(node, "attention")) is None or picked:
            return None
        q, k, v, mask, dropout, causal, scale, grouped = operands
        if tensor(mask) is None or causal is not False or number(dropout) != 0:
            return None
        if any(value(heads).dim() != 4 for heads in (q, k, v)):
            return None
        if not _is_square(mask, value(q).shape[-2], value(k).shape[-2]) or not is_causal(mask):
            return None
        if scale is not None and not fused_kernels_take(number(scale) or 0.0):
            return Reject("the causal mask stays, since is_causal needs a scale above 0")
        return _causal(node, q, k, v, scale, grouped)

    def lift_written_attention(node: Node) -> Replace | Reject | None:
        if not isinstance(found := attention_before(node), Written):
            return found
        return Reject("sdpa_kernel picks the kernel") if picked else _from_written(node, found, is_causal, selector)

    return drop_causal_mask, lift_attention, lift_written_attention


def _from_written(
    node: Node, found: Written, is_causal: Callable[[Node], bool], selector: Selector
) -> Replace | Reject:
    mask, kind, (*orders, result_order) = found.mask, dtype(node), found.orders
    if reason := obstacle_for(ops.attention, node):
        return Reject(reason)
    if other := next((dtype(heads) for heads in found.heads if dtype(heads) != kind), None):
        return Reject(f"an input is {other}, and the result {kind}")
    if mask and mask.fill is None and not holds(kind, dtype(mask.node)):
        return Reject(f"what is added to the scores is {dtype(mask.node)}, and the inputs are {kind}")
    if mask and mask.fill is not None and -math.inf < mask.fill < torch.finfo(value(node).dtype).min:
        return Reject(f"a masked score becomes {mask.fill:g}, which {kind} does not hold")
    tokens, keys = value(node).shape[result_order[2]], value(found.heads[2]).shape[orders[2][2]]
    causal, unlike_native = False, None
    if not _torch.certainly(tokens == 1):
        if found.softcap is not None or found.sinks:
            unlike_native = "PyTorch's kernels take no soft cap or sinks for more than one token"
        elif mask and (mask.fill is None or not mask.fills_where):
            causal = _is_square(mask.node, tokens, keys) and is_causal(mask.node) and (mask.fill or -math.inf) < -1e30
        if mask and not causal and mask.fill != -math.inf and not unlike_native:
            unlike_native = "a finite mask may hide all keys from a token, and PyTorch's kernels treat that differently"

    def build(heads: Any, chosen: Any, sinks: Any) -> Any:
        if mask is None or causal:
            chosen = None
        elif mask.fill is None:
            chosen = chosen if dtype(mask.node) == kind else chosen.to(kind)
        elif mask.fill == -math.inf:
            chosen = ~chosen if mask.fills_where else chosen
        else:
            # This swallows any score that it is added to, as a fill does. The lowest value would overflow on a GPU.
            hidden = chosen if mask.fills_where else ~chosen
            chosen = torch.zeros_like(chosen, dtype=kind).masked_fill(hidden, torch.finfo(value(node).dtype).min / 2)
        options = {"softcap": found.softcap, "sinks": None if sinks is None else sinks[0, :, 0, 0]}
        attended = ops.attention(*map(_permuted, heads, orders), chosen, causal, found.scale, **options)
        if unlike_native and (call := Call.of(attended.node)):
            if sharding.involved(args := call.values()):
                raise OpirError(unlike_native)
            if selector.is_native(call.op, args):
                reasons = selector.reasons(call.op, args)
                raise OpirError(f"{unlike_native} ({reasons})" if reasons else unlike_native)
        return _permuted(attended, tuple(map(result_order.index, range(4))))

    inputs = found.heads, mask and mask.node, found.sinks
    return Replace(found.nodes + found.shared, [node], build, inputs)


def _is_square(mask: Node, tokens: Any, keys: Any) -> bool:
    """Are there as many keys as tokens, and has the mask an entry for each pair?"""
    return same_shape((*value(mask).shape[-2:], keys), (tokens,) * 3) and value(mask).dim() <= 4


def _permuted(heads: Any, order: tuple[int, ...]) -> Any:
    return heads if order == AS_IT_IS else heads.permute(order)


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
    given = q, k, v, mask, causal, number(scale)
    call = Call(node, ops.attention, (*given, None, None, None))
    return Reject(reason) if (reason := obstacle(call)) else Replace([], [node], call.op, given)


def attend_to_latent(node: Node) -> Iterator[Replace] | Reject | None:
    """A few tokens attend to a latent itself. Its expansion moves onto their query and their result."""
    call = Call.of(node)
    if call is None or call.op is not ops.attention or call["value_query"] is not None or needs_gradient(node):
        return None
    (batch, heads, tokens, _), context = value(node).shape, value(call["key"]).shape[2]
    if not _torch.certainly(tokens <= _MOST_LATENT_TOKENS) or _torch.certainly(tokens == context):
        return None
    if (joined := latent.halves(call["key"], node)) is None:
        return None
    keys, values = latent.expansion(joined.first), latent.expansion(call["value"])
    if keys is None or values is None or keys.latent is not values.latent:
        return None
    repeat = [joined.second] if _broadcasts(joined.second, 1) else []
    shared: Any = repeat[0].args[0] if repeat else joined.second
    rows = (value(part).shape[:3] for part in (shared, joined.first, call["value"]))
    if not all(map(same_shape, rows, [(batch, count, context) for count in (1, heads, heads)])):
        return None
    if any(found.product.op is not ops.linear or found.product["bias"] is not None for found in (keys, values)):
        return Reject("the latent's expansion has a bias, or is not a plain linear")
    covers = {*joined.nodes, *keys.nodes, *values.nodes}
    if any(user not in covers and user is not node for step in covers for user in step.users):
        return Reject("the expanded keys or values are also read elsewhere")
    if dtype(node) == torch.float16:
        return Reject("the query times the latent's expansion might overflow float16")
    size, names = len(keys.picks), call.op.signature.names

    def build(queries: Any, key: Any, source: Any, key_weight: Any, value_weight: Any, *args: Any) -> Any:
        first, second = queries if len(queries) == 2 else (queries[0][..., :size], queries[0][..., size:])
        absorbed = ops.head_linear(first.transpose(1, 2), keys.by_head(key_weight, heads), True).transpose(1, 2)
        source = source if value(keys.latent).dim() == 4 else source.unsqueeze(1)
        scale = value(call["key"]).shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
        given = dict(zip(names, (second, key, source, *args), strict=True)) | {"scale": scale, "value_query": absorbed}
        attended = library.call(ops.attention, *given.values())
        return ops.head_linear(attended.transpose(1, 2), values.by_head(value_weight, heads)).transpose(1, 2)

    choices = [(list[Node](), [call["query"]])]
    if (query := latent.halves(call["query"], node)) and _is_joined_at(query, size, node):
        choices.insert(0, (query.nodes, [query.first, query.second]))
    args = shared, keys.latent, keys.weight, values.weight, *call.args[3:]
    return (Replace([*covers, *repeat, *nodes], [node], build, (parts, *args)) for nodes, parts in choices)


def _is_joined_at(query: latent.Halves, size: int, reader: Node) -> bool:
    """Can the reader take the two parts in place of their join, the first with `size` columns?"""
    rows = value(reader).shape[:3]
    alone = all(user is reader or user in query.nodes for node in query.nodes for user in node.users)
    shapes = value(query.first).shape, value(query.second).shape[:3]
    return alone and all(map(same_shape, shapes, ((*rows, size), rows)))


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
        return library.call(ops.attention, query, keys.unrepeated(key), values.unrepeated(value), *rest)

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
        elif is_slicing(node) and len(old) == 4 and _keeps_whole(node, dim):
            views.append(node)
        elif not (is_reshape(node) and same_shape(new, old)):
            break
        nodes.append(node)
        node = node.args[0]
    return None


def _keeps_whole(slicing: Node, dim: int) -> bool:
    """Does this slicing of four dimensions take all of `dim`, however long that is?"""
    parts = for_each_dim(index_of(slicing), 4)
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
