"""The rules that join attention to the writes into its caches, and to the ops that make its heads."""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs
from torch.fx import Node

from opir import _torch
from opir.errors import OpirError
from opir.ir import Reject, library, ops
from opir.ir.composition import recipe_of
from opir.ir.ops.attention import cached_attention
from opir.lowering.effects import function_name, is_input, storages
from opir.lowering.launches.groups import joined, read_elsewhere, rowwise_producer
from opir.lowering.nodes import Call, readers_around, tensor, value
from opir.lowering.rewrite import Replace
from opir.lowering.selection import Selector
from opir.lowering.views import permutation

_ALL = slice(None)
_BROADCASTING = {ops.rms_norm, ops.apply_rotary}
"""The ops whose every tensor lines up with the rows from the last dimension on."""


@attrs.frozen
class _Write:
    """`cache[:, :, index] = rows`."""

    node: Node
    cache: Node
    index: Node
    rows: Node

    @classmethod
    def of(cls, node: Any) -> "_Write | None":
        name, args = function_name(node), node.args
        if name == "index_copy_" and len(args) == 4 and args[1] in (2, -2):
            index = args[2]
        elif name == "setitem" and isinstance(args[1], tuple) and len(args[1]) > 2:
            index = args[1][2]
            if (*args[1][:2], *args[1][3:]) not in ((_ALL, _ALL), (_ALL, _ALL, _ALL)):
                return None
        else:
            return None
        return None if tensor(index) is None or tensor(args[-1]) is None else cls(node, args[0], index, args[-1])

    @classmethod
    def behind(cls, heads: Node, reader: Node) -> "_Write | None":
        """The last write into `heads` before `reader`."""
        writes = map(cls.of, reversed(readers_around(heads, reader)[0]))
        return next((write for write in writes if write and write.cache is heads), None) or cls.of(heads)


@attrs.frozen
class AttentionRules:
    selector: Selector

    def join_cache_writes(self, node: Node) -> Replace | Reject | None:
        """Attention over caches that were just written becomes one op, where its provider also writes them."""
        call = self._on_kernel(node)
        if call is None or call.op is not ops.attention or call["is_causal"]:
            return None
        key, val = (_Write.behind(call[name], node) for name in ("key", "value"))
        if key is None or val is None:
            return None
        if key.index is not val.index or any(user is not node for w in (key, val) for user in w.node.users):
            return Reject("the caches are written at different indices, or the result of a write is read elsewhere")
        args = (call["query"], key.rows, val.rows, key.cache, val.cache, key.index, call["mask"], call["scale"])
        others = storages([*args[:3], *args[5:]])
        if not is_input(key.cache) or not is_input(val.cache) or others & storages([key.cache, val.cache]):
            return Reject("a cache is not an input of the graph, or shares memory with another argument")
        if not _apart(value(key.cache), value(val.cache)):
            return Reject("the caches may overlap")
        try:
            provider = self.selector.provider(cached_attention, Call(node, cached_attention, args).values())
        except OpirError as error:
            return Reject(f"the cache writes stay apart: {str(error).splitlines()[0]}")
        if provider != (wanted := self.selector.provider(call.op, call.values())):
            return Reject(f"the cache writes stay apart: {wanted} serves the attention, and does not make them")

        def build(*args: Any) -> Any:
            result = cached_attention.torch_op(*args)
            attended, keys, values = result[0], result[1], result[2]
            args[3].copy_(keys)
            args[4].copy_(values)
            return attended

        return Replace([key.node, val.node], [node], build, args)

    def transpose_first(self, node: Node) -> Replace | None:
        """A transposition between a norm or rotary and attention moves in front, so that the two can join."""
        order = permutation(node)
        if order is None or order[-1] != len(order) - 1 or not node.users or not all(map(self._on_kernel, node.users)):
            return None
        call = Call.of(node.args[0])
        if call is None or len(call.node.users) > 1 or not _BROADCASTING.issuperset(recipe_of(call.op).members):
            return None
        ranks = [0 if tensor(arg) is None else value(arg).dim() for arg in call.args]

        def build(*args: Any) -> Any:
            pairs = zip(args, ranks, strict=True)
            return library.call(
                call.op, *(a[(None,) * (len(order) - n)].permute(order) if n > 1 else a for a, n in pairs)
            )

        return Replace([call.node], [node], build, call.args)

    def join_attention(self, node: Node) -> Iterator[Replace | Reject] | None:
        """The stages that make the query, and a fresh key and value, run in attention's launch."""
        call = self._on_kernel(node)
        if call is None:
            return None
        names = ("query", "key", "value") if call.op.updates else ("query",)
        stages = [stage for name in names if (stage := rowwise_producer(call[name], [call]))]
        misses = [miss for name in names for miss in read_elsewhere(call[name], [call])]
        return itertools.chain(misses, joined([[*stages, call]], self.selector))

    def _on_kernel(self, node: Node) -> Call | None:
        """The node as a call of attention that is sure to run in a kernel."""
        call = Call.of(node)
        if call is None or call.op not in (ops.attention, cached_attention):
            return None
        args = call.values()
        if any(getattr(arg, "requires_grad", False) for arg in args) or not _torch.certainly(args[0].shape[2] == 1):
            return None
        return None if self.selector.is_native(call.op, args) else call


def _apart(a: Any, b: Any) -> bool:
    def ends_before(first: Any, second: Any) -> bool:
        reach = sum((size - 1) * step for size, step in zip(first.shape, first.stride(), strict=True))
        return _torch.certainly(first.storage_offset() + reach < second.storage_offset())

    return _torch.storage_id(a) != _torch.storage_id(b) or ends_before(a, b) or ends_before(b, a)
