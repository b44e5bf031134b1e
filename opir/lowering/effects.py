"""What a node may change. Dynamo's graph is not functional, so a rewrite must not move a read across a write."""

import bisect
import contextlib
import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from opir import _torch
from opir.lowering.nodes import graph_modules, needs_gradient, subgraphs, value

RESHAPED = "one of its tensors is reshaped in place, or detached"
_WRITES_FIRST = re.compile(r".*[^_]_|(__)?(setitem|i(add|sub|mul|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))(__)?")
_RESHAPES = {
    *("unsqueeze_", "squeeze_", "t_", "transpose_", "swapaxes_", "swapdims_"),
    *("as_strided_", "resize_", "resize_as_", "set_"),
    "detach_",  # it changes the example value too, and refuses a view where a rewrite leaves one
}
_KEEPS_STATISTICS = ("batch_norm", "instance_norm")
KNOWN_NAMESPACES = ("aten", "prims", "opir", "_c10d_functional")
_KNOWN_PACKAGES = ("torch", "opir", "builtins", "math")
_GIVEN = ("placeholder", "get_attr")
_STAYS = "opir_stays"
_TARGETS_KEPT = 1024
signature_of = functools.lru_cache(_TARGETS_KEPT)(inspect.signature)
_SYMBOLS = (torch.SymInt, torch.SymFloat, torch.SymBool)


def storages(nodes: Iterable[Any]) -> set[int]:
    found = set()
    for held in map(value, nodes):
        if isinstance(held, torch.Tensor):
            found.add(_torch.storage_id(held))
        elif isinstance(held, list | tuple):
            found |= storages(held)
    return found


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
    if node.op == "call_function":
        return _name_of(node.target)
    return str(node.target) if node.op == "call_method" else None


@functools.lru_cache(_TARGETS_KEPT)
def _name_of(target: Any) -> str | None:
    if isinstance(target, _torch.OpOverload | _torch.OpOverloadPacket):
        packet = getattr(target, "overloadpacket", target)
        return packet.__name__ if str(packet).startswith("aten.") else None
    owner = _module_of(target)
    known = owner in (operator.add.__module__, "torch", "torch._C", "torch._C._nn", "torch.functional", "torch._tensor")
    known |= owner in ("torch.nn.functional", "torch._C._linalg", "torch._C._special", "torch._C._fft")
    return getattr(target, "__name__", None) if known else None


def _module_of(target: Any) -> str:
    """Where the code was written. A user's wrapper may have copied the `__module__` of a function of PyTorch's."""
    home = getattr(target, "__globals__", {}).get("__name__", "torch")
    if home.partition(".")[0] not in _KNOWN_PACKAGES:
        return home
    return getattr(target, "__module__", None) or getattr(getattr(target, "__objclass__", None), "__module__", "")


def is_unknown(node: Node) -> bool:
    """Does the node run code that is neither PyTorch's nor opir's? That may read or write any lasting tensor."""
    if node.op != "call_function":
        return node.op == "call_module"
    if _name_of(node.target) is not None:
        return False
    if name := _torch.op_name(_torch.called_op(node)):
        return name.partition("::")[0] not in KNOWN_NAMESPACES
    if _torch.runs_a_subgraph(node.target):
        # One with no graph to look into runs something else, such as a Triton kernel.
        graphs = subgraphs(node)
        return not graphs or any(is_unknown(inner) for graph in graphs for inner in graph.nodes)
    if _torch.converts_dtensor(node):
        return False
    module = _module_of(node.target)
    return module.partition(".")[0] not in _KNOWN_PACKAGES or _torch.calls_user_code(module)


def written(node: Node) -> set[int]:
    """The storages that the node may write. A function that we do not know may write all that it is given."""
    if not node.op.startswith("call_") or node.target is getattr:
        return set()
    target, name = node.target, function_name(node)
    if isinstance(target, _torch.OpOverload | _torch.OpOverloadPacket):
        return storages(
            node.args[place] if place < len(node.args) else node.kwargs.get(argument.name)
            for place, argument in _torch.written_arguments(target)
            if not (argument.kwarg_only and place < len(node.args))
        )
    if name is None or name in _KEEPS_STATISTICS or _option(node, "max_norm") is not None:
        return set() if _torch.converts_dtensor(node) else storages(node.all_input_nodes)
    if (_WRITES_FIRST.fullmatch(name) and target not in (operator.and_, operator.or_)) or _option(node, "inplace"):
        return storages(node.args[:1] or node.all_input_nodes)
    return storages([node.kwargs["out"]]) if "out" in node.kwargs else set()


def _option(node: Node, name: str) -> Any:
    if not inspect.isfunction(node.target) or name not in (signature := signature_of(node.target)).parameters:
        return None
    return signature.bind_partial(*node.args, **node.kwargs).arguments.get(name)


def switches_mode(node: Node) -> bool:
    """Does the node exist only for its effect on what follows: grad mode, autocast, the stream?"""
    if not node.op.startswith("call_") or isinstance(value(node), torch.Tensor) or "log_api_usage" in str(node.target):
        return False
    if any(isinstance(value(source), torch.Tensor) for source in node.all_input_nodes):
        return False
    values = _torch.tree_leaves([value(other) for other in (node, *node.all_input_nodes)])
    return not any(isinstance(v, (torch.Tensor, *_SYMBOLS)) for v in values)


@contextlib.contextmanager
def keeping(module: GraphModule, stays: Callable[[Node], bool]) -> Iterator[None]:
    """Within the block, a node that `stays` is a barrier, and no rewrite takes it away."""
    modules = graph_modules(module)
    for inner in modules:
        inner.meta[_STAYS] = stays
    try:
        yield
    finally:
        for inner in modules:
            del inner.meta[_STAYS]


def _stays(node: Node) -> bool:
    module = node.graph.owning_module
    return module is not None and _STAYS in module.meta and module.meta[_STAYS](node)


def is_barrier(node: Node) -> bool:
    """Is it an unknown op or a splitting op? Work on a lasting tensor must stay on its own side of those."""
    return is_unknown(node) or _stays(node)


class Effects:
    """The effects in one graph, kept by storage, so that the cost of a question does not grow with the graph."""

    def __init__(self, graph: Graph) -> None:
        self.writes: dict[Node, set[int]] = {}
        self.writers: dict[int, list[Node]] = {}
        """For each storage that is written, the nodes that do so, in order."""
        self.barriers: list[Node] = []
        self.lasting = {m: node for node in graph.nodes if node.op in _GIVEN for m in storages([node])}
        """The storages that a barrier can reach without being given them, each with the node from which on it can.

        They are the graph's inputs, and whatever a barrier took or returned, since it may have kept that.
        """
        self.follow(graph.nodes, ())
        self.reshaped = set(reshaped_in_place(graph))
        self.switches = list(filter(switches_mode, graph.nodes))
        functions = {node.target for node in graph.nodes if node.op == "call_function"}
        # After a graph break, the tangents come in with the inputs.
        self._has_tangents = _torch.transformed() or any("_dual" in str(function) for function in functions)

    def follow(self, created: Iterable[Node], erased: Iterable[Node]) -> None:
        """Keep up with a rewrite. A node whose operands have changed is both erased and created."""
        for node in erased:
            for memory in self.writes.pop(node, ()):
                self.writers[memory].remove(node)
            place = bisect.bisect_left(self.barriers, node)
            if self.barriers[place : place + 1] == [node]:
                del self.barriers[place]
        for node in created:
            if is_barrier(node):
                bisect.insort(self.barriers, node)
                for memory in storages([node, *node.all_input_nodes]):
                    self.lasting[memory] = min(node, self.lasting.get(memory, node))
            if found := written(node):
                self.writes[node] = found
                for memory in found:
                    bisect.insort(self.writers.setdefault(memory, []), node)

    def writes_after(self, start: Node, memory: Iterable[int], end: Node | None = None) -> Iterator[Node]:
        """The nodes that write to any of these storages after `start`, and before `end`."""
        return (node for storage in memory for node in _between(self.writers.get(storage, []), start, end))

    def barriers_after(self, start: Node, memory: Iterable[int], end: Node | None = None) -> Iterator[Node]:
        """The barriers after `start`, and before `end`, that may read or write any of these storages."""
        since = min((self.lasting[storage] for storage in memory if storage in self.lasting), default=None)
        return iter(()) if since is None else (node for node in _between(self.barriers, start, end) if node >= since)

    def obstacle(self, covered: list[Node], inputs: list[Node]) -> str | None:
        """Why the `covered` nodes, in graph order, cannot be computed at one point from `inputs`."""
        if self._has_tangents:
            return "the graph runs under forward-mode AD or a transform, for which only plain PyTorch has rules"
        if any(map(_stays, covered)):
            return "one of its nodes is a splitting op"
        first, last, touched = covered[0], covered[-1], storages([*covered, *inputs])
        inside = set(covered)
        if not touched.isdisjoint(self.reshaped):
            return RESHAPED
        if not inside.issuperset(_between(self.switches, first, last)):
            return "grad mode, autocast or the stream changes part-way"
        if writers := [node for node in self.writes_after(first, touched, last) if node not in inside]:
            return f"{min(writers).name} writes to one of its tensors part-way"
        if barrier := next((node for node in self.barriers_after(first, touched, last) if node not in inside), None):
            return f"{barrier.name} runs part-way, and may read or write any tensor that outlives the call"
        node, changed = first, set().union(*(self.writes.get(own, ()) for own in covered))
        while changed and node is not last:
            node = node.next
            if node not in inside and changed & storages(node.all_input_nodes) and not storages([node]) & changed:
                return f"{node.name} reads a tensor that it writes, part-way"
        if not needs_gradient(last):
            return None
        if any(self.writes_after(last, storages(inputs))):
            return "an input is overwritten later, and the backward would need it"
        # PyTorch's own backward counts on the model's weights staying as they are, too.
        arguments = storages(inputs) - storages(filter(_torch.is_static_input, inputs))
        if barrier := next(self.barriers_after(last, arguments), None):
            return f"{barrier.name} may overwrite an input later, and the backward would need it"
        return None


def _between(nodes: list[Node], start: Node, end: Node | None) -> Iterator[Node]:
    places = range(bisect.bisect_right(nodes, start), len(nodes) if end is None else bisect.bisect_left(nodes, end))
    return map(nodes.__getitem__, places)


def reshaped_in_place(graph: Graph) -> dict[int, Node]:
    """The last node that reshapes each storage in place. Example values show only the shape after that."""
    return {memory: node for node in graph.nodes if function_name(node) in _RESHAPES for memory in written(node)}
