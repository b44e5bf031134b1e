"""The rules that join attention to the writes into its caches, and to the ops that make its heads."""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs
from torch.fx import Node

from opir import _torch
from opir.errors import OpirError
from opir.ir import Attention, Reject, library
from opir.ir.roles import PagedWrite
from opir.lowering.canonical import only_reader
from opir.lowering.effects import function_name, is_input, storages
from opir.lowering.fusion.join import cannot_join, launches, rowwise_producer, view_path
from opir.lowering.nodes import Call, needs_gradient, readers_around, same_shape, tensor, value
from opir.lowering.rewrite import Replace
from opir.lowering.selection import Selector
from opir.lowering.views import is_reshape, keeps_order, permutation, readers

_ALL = slice(None)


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
    """The rules for attention. Each joins only what the selector finds a kernel for."""

    selector: Selector

    def join_cache_writes(self, node: Node) -> Replace | Reject | None:
        """Attention over caches that were just written becomes one op, where its provider also writes them."""
        call = self._on_kernel(node)
        cached: Any = call and call.op.role.cached  # type: ignore[union-attr]
        if call is None or not cached or ("is_causal" in call.op.signature.names and call["is_causal"]):
            return None
        key, val = (_Write.behind(call[name], node) for name in ("key", "value"))
        if key is None or val is None:
            return None
        if key.index is not val.index:
            return Reject("the caches are written at different indices")
        if any(user < node for write in (key, val) for user in write.node.users):
            return Reject("the result of a write is read before the attention")
        given = dict(zip(call.op.signature.names, call.args, strict=True))
        writes = {"key_cache": key, "value_cache": val}
        caches = {name: write.cache for name, write in writes.items()}
        given |= {"key": key.rows, "value": val.rows, "index": key.index, **caches}
        regrouping = _regrouping(node) if "tokens_first" in cached.signature.names else []
        given |= {"tokens_first": bool(regrouping)}
        whole = Call(node, cached, tuple(given[name] for name in cached.signature.names))
        others = storages(whole[name] for name in cached.signature.names if name not in caches)
        if not is_input(key.cache) or not is_input(val.cache) or others & storages([key.cache, val.cache]):
            return Reject("a cache is not an input of the graph, or shares memory with another argument")
        if not _apart(value(key.cache), value(val.cache)):
            return Reject("the caches may overlap")
        try:
            provider = self.selector.provider(cached, whole.values())
        except OpirError as error:
            return Reject(f"the cache writes stay apart: {str(error).splitlines()[0]}")
        if provider != (wanted := self.selector.provider(call.op, call.values())):
            return Reject(f"the cache writes stay apart: {wanted} serves the attention, and does not make them")
        # A write returns its cache, so later readers, such as layers that share keys and values, take that instead.
        read_later = {name: write.node for name, write in writes.items() if write.node.users.keys() - {node}}

        def build(*args: Any) -> Any:
            result = library.call(cached, *args)
            outputs = [result[number] for number in range(len(cached.inplace_names))]
            for name, output in zip(cached.inplace_names, outputs, strict=True):
                if name:
                    args[cached.signature.names.index(name)].copy_(output)
            written = (args[cached.signature.names.index(name)] for name in read_later)
            attended = outputs[cached.inplace_names.index(None)]
            return [attended.reshape(*value(last).shape) if regrouping else attended, *written]

        last = (node, *regrouping)[-1]
        return Replace([key.node, val.node, node, *regrouping], [last, *read_later.values()], build, whole.args)

    def join_attention(self, node: Node) -> Iterator[Replace | Reject] | None:
        """The stages that make the query, and a fresh key and value, run in attention's launch."""
        call = self._on_kernel(node)
        if call is None:
            return None
        names = ("query", "key", "value") if call.op.updates else ("query",)
        stages, misses = [], []
        for producer in filter(None, (rowwise_producer(call[name]) for name in names)):
            if (miss := cannot_join(producer, call)) is None:
                stages.append(producer)
            else:
                misses.append(miss)
        return itertools.chain(misses, launches([[*stages, call]], self.selector))

    def join_paged_write(self, node: Node) -> Iterator[Replace | Reject] | None:
        """The write into a paged cache runs in the launch that makes its keys, which is usually the rotary's."""
        call = Call.of(node)
        if call is None or not isinstance(call.op.role, PagedWrite) or needs_gradient(node):
            return None
        if self.selector.is_native(call.op, call.values()):
            return None
        given, covers, producers = dict(zip(call.op.signature.names, call.args, strict=True)), list[Node](), []
        for name in ("key", "value"):
            made, *views = view_path(given[name])
            if (producer := Call.with_output(made)) and producer.op.rowwise:
                producers.append(producer)
                # The op takes a token's heads side by side too, so it needs no view that only parts them.
                by_token = same_shape(value(made).shape[:-1], value(given[name]).shape[:1])
                if by_token and all(map(keeps_order, views)):
                    given[name] = made
                    covers += [view for view in views if set(readers(view)) == {node}]
        write = Call(node, call.op, tuple(given.values()), tuple(covers))
        return launches([[*producers, write]], self.selector)

    def _on_kernel(self, node: Node) -> Call | None:
        """The node as a call of attention that is sure to run in a kernel."""
        call = Call.of(node)
        if call is None or not isinstance(call.op.role, Attention):
            return None
        args = call.values()
        is_fixed = value(call["query"]).dim() == 4 and isinstance(value(call["query"]).shape[2], int)
        if not is_fixed or needs_gradient(node):
            return None
        return None if self.selector.is_native(call.op, args) else call


def _regrouping(attended: Node) -> list[Node]:
    """The transposition and the copy that bring each token's heads together. One token needs no copy."""
    turned = only_reader(attended)
    copy = only_reader(turned) if turned and permutation(turned) == [0, 2, 1, 3] else None
    if turned is None or copy is None or not is_reshape(copy) or storages([copy]) == storages([turned]):
        return []
    return [turned, copy]


def _apart(a: Any, b: Any) -> bool:
    def ends_before(first: Any, second: Any) -> bool:
        reach = sum((size - 1) * step for size, step in zip(first.shape, first.stride(), strict=True))
        return _torch.certainly(first.storage_offset() + reach < second.storage_offset())

    return _torch.storage_id(a) != _torch.storage_id(b) or ends_before(a, b) or ends_before(b, a)
