"""What a node may change. Dynamo's graph is not functional, so a rewrite must not move a read across a write."""

import contextlib
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from opir import _torch
from opir.ir.signature import tensors_in
from opir.lowering.nodes import value

_WRITES_FIRST = re.compile(r".*[^_]_|(__)?(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))(__)?")
_RESHAPES = re.compile(r"(unsqueeze|squeeze|t|transpose|swapaxes|swapdims|as_strided|resize|resize_as|set)_")
_KEEPS_STATISTICS = ("batch_norm", "instance_norm")
_STAYS = "opir_stays"
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def storages(nodes: Iterable[Any]) -> set[int]:
    values = [value(node) for node in _torch.tree_leaves(list(nodes))]
    return {_torch.storage_id(tensor) for tensor in tensors_in(values)}


def view_chain(node: Node) -> list[Node]:
    """The node, what it is a view of, and so on to the one that owns the memory."""
    chain, memory = [node], storages([node])
    while chain[-1].args and isinstance(source := chain[-1].args[0], Node) and memory & storages([source]):
        chain.append(source)
    return chain


def is_input(node: Node) -> bool:
    """Is it one of the graph's inputs, or a view of one?"""
    return view_chain(node)[-1].op == "placeholder"


def function_name(node: Node) -> str | None:
    """The name of the tensor method, operator or PyTorch function that the node calls; None for anything else."""
    target = node.target
    if node.op == "call_method":
        return str(target)
    if node.op != "call_function":
        return None
    if isinstance(target, _torch.OpOverload | _torch.OpOverloadPacket):
        packet = getattr(target, "overloadpacket", target)
        return packet.__name__ if str(packet).startswith("aten.") else None
    owner = getattr(target, "__module__", None) or getattr(getattr(target, "__objclass__", None), "__module__", "")
    known = owner in (operator.add.__module__, "torch", "torch._C", "torch._C._nn", "torch.functional", "torch._tensor")
    return getattr(target, "__name__", None) if known or owner == "torch.nn.functional" else None


def written(node: Node) -> set[int]:
    """The storages that the node may write. A function that we do not know may write all that it is given."""
    target, name = node.target, function_name(node)
    if node.op not in ("call_function", "call_method", "call_module") or _torch.converts_dtensor(node):
        return set()
    if isinstance(target, _torch.OpOverload | _torch.OpOverloadPacket):
        return storages(
            node.args[place] if place < len(node.args) else node.kwargs.get(argument.name)
            for schema in _torch.schemas_of(target)
            for place, argument in enumerate(schema.arguments)
            if argument.alias_info
            and argument.alias_info.is_write
            and not (argument.kwarg_only and place < len(node.args))
        )
    if name is None or name in _KEEPS_STATISTICS or _option(node, "max_norm"):
        return storages(node.all_input_nodes)
    if (_WRITES_FIRST.fullmatch(name) and target not in (operator.and_, operator.or_)) or _option(node, "inplace"):
        return storages(node.args[:1] or node.all_input_nodes)
    return storages([node.kwargs.get("out")])


def _option(node: Node, name: str) -> bool:
    if not inspect.isfunction(node.target):
        return False
    return bool(inspect.signature(node.target).bind_partial(*node.args, **node.kwargs).arguments.get(name))


def switches_mode(node: Node) -> bool:
    """Does the node exist only for its effect on what follows: grad mode, autocast, the stream?"""
    if not node.op.startswith("call_") or isinstance(value(node), torch.Tensor) or "log_api_usage" in str(node.target):
        return False
    values = _torch.tree_leaves([value(other) for other in (node, *node.all_input_nodes)])
    return not any(isinstance(v, (torch.Tensor, *_SYMBOLS)) for v in values)


@contextlib.contextmanager
def keeping(module: GraphModule, stays: Callable[[Node], bool]) -> Iterator[None]:
    """Within the block, no rewrite takes away a node that `stays`."""
    module.meta[_STAYS] = stays
    try:
        yield
    finally:
        del module.meta[_STAYS]


class Effects:
    """The effects in one graph."""

    def __init__(self, graph: Graph) -> None:
        self.writes = {node: found for node in graph.nodes if (found := written(node))}
        # The example values of these show their last shape, not the one that an earlier node saw.
        self.reshaped = set().union(*(s for n, s in self.writes.items() if _RESHAPES.fullmatch(function_name(n) or "")))
        self._stays = graph.owning_module and graph.owning_module.meta.get(_STAYS)
        self._has_tangents = any("_dual" in str(node.target) for node in graph.nodes if node.op == "call_function")

    def follow(self, created: Iterable[Node], erased: Iterable[Node]) -> None:
        """Keep up with a rewrite."""
        self.writes |= {node: found for node in created if (found := written(node))}
        for node in erased:
            self.writes.pop(node, None)

    def obstacle(self, covered: list[Node], inputs: list[Node]) -> str | None:
        """Why the `covered` nodes, in graph order, cannot be computed at one point from `inputs`."""
        if self._has_tangents:
            return "the graph uses forward-mode AD, for which only plain PyTorch has rules"
        if self._stays and any(map(self._stays, covered)):
            return "one of its nodes is a splitting op"
        touched = storages([*covered, *inputs])
        if touched & self.reshaped:
            return "one of its tensors is reshaped in place"
        node, changed = covered[0], set().union(*(self.writes.get(own, ()) for own in covered))
        while node is not covered[-1]:
            node = node.next
            if node in covered:
                continue
            if changed and changed & storages(node.all_input_nodes) and not storages([node]) & changed:
                return f"{node.name} reads a tensor that it writes, part-way"
            if switches_mode(node):
                return "grad mode, autocast or the stream changes part-way"
            if touched & self.writes.get(node, set()):
                return f"{node.name} writes to one of its tensors part-way"
        needs_gradient = any(tensor.requires_grad for tensor in tensors_in([value(covered[-1])]))
        if needs_gradient and storages(inputs) & set().union(*(s for n, s in self.writes.items() if n > covered[-1])):
            return "an input is overwritten later, and the backward would need it"
        return None
