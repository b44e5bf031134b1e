"""The heavy work that a graph leaves in plain PyTorch, and the share of its weights that opir's ops read."""

import collections
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx
from torch.fx import Node

from opir import _torch
from opir.dispatch.arguments import tensors_in
from opir.ir import Op, registry
from opir.ir.fused import FusedOp
from opir.ir.roles import Attention, Composite, Kind, Product
from opir.lowering.canonical import only_reader, written_as
from opir.lowering.effects import is_unknown, storages, written
from opir.lowering.nodes import Call, source_line, subgraphs, tensor, value
from opir.lowering.report import PlainCall, Report
from opir.lowering.rewrite import LIFTING_FINISHED, MISSED
from opir.lowering.views import is_view, reads_only_shape

# What a function does, by whole words of its name. The first that fits decides.
_KINDS = {
    "attention": r"attention|attn|sdpa|transformer",
    "product": r"(bi)?linear|[ir]?matmul|b?mm|b?addb?mm|(add)?mv|einsum|tensordot|inner|(vec)?dot|lstm|gru|rnn",
    "convolution": r"conv(_transpose)?\dd|convolution|conv_tbc",
    "norm": r"(layer|rms|group|batch|instance|response)_?norm|normalize",
    "softmax": r"^(safe_)?softmax",
    "choice": r"^(topk|max|argmax|argsort|sort)$",
    "spread": r"^(std|norm$|linalg_(vector_)?norm)",
    "moment": r"^(mean|sum|var)",
    "lookup": r"^embedding",
    "indexing": r"^(getitem|index$|index_select|gather|take)",
}
_HEAVY = ("attention", "product", "convolution", "norm")
_MOST_STEPS = 12
"""How far apart the calls of a written-out norm or attention may lie."""
_TINY = 64
"""Elements. A product of such tensors, none of them a weight, is no heavy work."""
_NEVER_WEIGHTS = (torch.bool, torch.int64)
_TARGETS_KEPT = 1024


@attrs.frozen(cache_hash=True)
class _Part:
    """A weight, or a view of some of it."""

    memory: int
    offset: int
    nbytes: int

    @classmethod
    def of(cls, fake: Tensor) -> "_Part":
        local = _torch.local_part(fake)
        offset = _torch.hint(local.storage_offset()) if local.layout == torch.strided else 0
        return cls(_torch.storage_id(fake), offset, _size(local) * local.dtype.itemsize)


class _Weights:
    """Follows the inputs that may be weights through a graph, as long as no activation is mixed in.

    A parameter is a weight wherever it is read. A buffer is one only where heavy work reads it and nothing writes it.
    In a graph with neither, the other inputs are taken as buffers are.
    """

    def __init__(self, graph: fx.Graph) -> None:
        given = (*graph.find_nodes(op="placeholder"), *graph.find_nodes(op="get_attr"))
        inputs = {node: fake for node in given if (fake := tensor(node)) is not None and not fake.is_nested}
        lasting = {node: fake for node, fake in inputs.items() if node.op == "get_attr" or _torch.is_static_input(node)}
        self.are_arguments = not lasting
        self.parts: dict[Node, set[_Part]] = {}
        """For each node that is made of weights alone, those weights."""
        self.parameters: set[int] = set()
        for node, fake in (lasting or inputs).items():
            if (is_parameter := isinstance(fake, torch.nn.Parameter)) or fake.dtype not in _NEVER_WEIGHTS:
                self.parts[node] = {part := _Part.of(fake)}
                self.parameters.update([part.memory] * is_parameter)
        self._whole = _bytes_by_memory(self.within(self.parts))
        self._by_memory: dict[int, set[_Part]] = {}
        """The weights in each tensor that a subgraph is given. Its inputs are recognised by their memory."""
        self._changed: set[int] = set()
        self.copies: set[Node] = set()
        """Matrices that plain PyTorch computes from weights at each call, such as dequantised ones."""
        self.read: set[_Part] = set()
        """The weights that plain PyTorch reads."""

    def within(self, nodes: Iterable[Any]) -> set[_Part]:
        return {part for node in nodes if isinstance(node, Node) for part in self.parts.get(node, ())}

    def parameters_in(self, nodes: Iterable[Node]) -> set[_Part]:
        return {part for part in self.within(nodes) if part.memory in self.parameters}

    def nbytes(self, parts: Iterable[_Part]) -> int:
        """Ask once the whole graph has been followed. Parts that overlap never add up to more than their weight."""
        counts, states = _bytes_by_memory(parts), self._changed - self.parameters
        return sum(min(count, self._whole[memory]) for memory, count in counts.items() if memory not in states)

    def enter(self, placeholder: Node) -> None:
        if (fake := tensor(placeholder)) is not None and (parts := self._by_memory.get(_torch.storage_id(fake))):
            self.parts[placeholder] = _narrowed(parts, fake)

    def follow(self, node: Node, kind: str | None) -> None:
        """Take note of a call that is neither an op nor heavy work."""
        sources = node.all_input_nodes[: 1 if written_as(node) == "cast" else None]
        if not (parts := self.within(sources)):
            return
        if subgraphs(node):
            for source in self.parts.keys() & sources:
                for memory in storages([source]):
                    self._by_memory.setdefault(memory, set()).update(self.parts[source])
            return
        self._changed |= written(node)
        if kind == "lookup" or not _results(node) or reads_only_shape(node):
            return
        if kind == "indexing" and any(tensor(index) is not None for index in sources[1:]):
            # Rows of a table are an embedding lookup. Matrices of a stack, such as experts, are still weights.
            if sources[0] in self.parts and value(sources[0]).dim() > 2:
                self.parts[node] = self.parts[sources[0]]
        elif any(t.is_floating_point() for t in tensors_in([value(s) for s in sources if s not in self.parts])):
            self.read |= self.parameters_in(sources)
        else:
            is_new_matrix = (fake := tensor(node)) is not None and sum(_torch.hint(n) > 1 for n in fake.shape) > 1
            if not self.copies.isdisjoint(sources) or (
                is_new_matrix and storages([node]).isdisjoint(storages(sources))
            ):
                self.copies.add(node)
                self.read |= self.parameters_in(sources)
            self.parts[node] = parts if fake is None else _narrowed(parts, fake)


def _narrowed(parts: set[_Part], fake: Tensor) -> set[_Part]:
    """Where `fake` is a view of the weight, only as much as it shows."""
    if {part.memory for part in parts} != {_torch.storage_id(fake)}:
        return parts
    view = _Part.of(fake)
    return {view} if view.nbytes <= sum(part.nbytes for part in parts) else parts


def _bytes_by_memory(parts: Iterable[_Part]) -> collections.Counter[int]:
    counts = collections.Counter[int]()
    for part in parts:
        counts[part.memory] += part.nbytes
    return counts


def _size(fake: Tensor | None) -> int:
    """Its elements at the sizes of this trace, which adds no guard."""
    return 0 if fake is None or fake.is_nested else math.prod(map(_torch.hint, fake.shape))


@attrs.frozen
class _Work:
    call: str
    what: str
    weights: set[_Part]
    nodes: list[Node]
    """Those on which a rule may have left a near miss."""


def note_plain_work(graphs: Sequence[fx.Graph], report: Report) -> None:
    """Fill in `plain` and the bytes behind `coverage`, for a graph and then its subgraphs, before they are lowered."""
    weights, covered, kinds = _Weights(graphs[0]), set[_Part](), dict[Node, str]()
    nodes = [node for graph in graphs for node in graph.nodes]
    for node in nodes:
        if not node.op.startswith("call_"):
            if node.op == "placeholder" and node.graph is not graphs[0]:
                weights.enter(node)
        elif call := Call.of(node):
            covered |= weights.parameters_in(set(node.all_input_nodes) - weights.copies)
            given = itertools.compress(call.args, _takes_weights(call.op))
            covered |= weights.within(arg for arg in given if isinstance(arg, Node) and arg not in weights.copies)
        elif "lowered_from" not in node.meta:
            if (kind := _kind(_name(node.target))) and _results(node):
                kinds[node] = kind
            if kind not in _HEAVY:
                weights.follow(node, kind)

    found = _heavy_work(kinds, weights)
    for node in filter(found.__contains__, nodes):
        work = found[node]
        reason = _reason(work, node.graph, report)
        report.plain.append(PlainCall(work.call, weights.nbytes(work.weights), source_line(node), reason))
        weights.read |= work.weights
    report.weight_bytes += weights.nbytes(weights.read | covered)
    report.covered_bytes += weights.nbytes(covered)


def _results(node: Node) -> list[Tensor]:
    return list(tensors_in([value(node)]))


@functools.lru_cache(_TARGETS_KEPT)
def _name(target: Any) -> str:
    name = target if isinstance(target, str) else _torch.op_name(target) or getattr(target, "__name__", "")
    return name.removeprefix("aten::").strip("_")


@functools.lru_cache(_TARGETS_KEPT)
def _kind(name: str) -> str | None:
    return next((kind for kind, words in _KINDS.items() if re.search(rf"(^|[_:])({words})($|_)", name)), None)


@functools.lru_cache(_TARGETS_KEPT)
def _takes_weights(op: Op) -> list[bool]:
    """For each of the op's parameters: is a buffer that is passed there a weight?"""

    def is_weight(member: Op, name: str) -> bool:
        role = member.role
        if role is None:
            return name != member.signature.names[0]
        if isinstance(role, Product):
            return name not in (role.x, role.x_scale)
        by_column = role.kinds.get(name, Kind.PER_COLUMN) is Kind.PER_COLUMN
        return by_column and name not in role.rows and not isinstance(role, Attention)

    slots = op.group.inputs if isinstance(op, FusedOp) else [(0, name) for name in op.signature.names]
    return [is_weight(op._members[number], name) for number, name in slots]


def _heavy_work(kinds: dict[Node, str], weights: _Weights) -> dict[Node, _Work]:
    """Work that is written out is found under the node that finishes it."""
    found: dict[Node, _Work] = {}
    for node, kind in kinds.items():
        name = _name(node.target)
        if kind == "softmax" and (products := _products_around(node, kinds, weights)):
            calls = {node: f"attention's {name}"} | {product: _name(product.target) for product in products}
            found |= {n: _Work(call, "attention that is written out", set(), [n]) for n, call in calls.items()}
        elif kind == "choice" and _routes(node, kinds):
            found[node] = _Work(f"router's {name}", "this router", set(), _steps_after(node))
        elif kind in ("moment", "spread") and (normed := _normalised_by(node)):
            found[normed] = _norm("written-out norm", normed, set(), weights)
        elif kind in _HEAVY and node not in found:
            operands = [source for source in node.all_input_nodes if tensor(source) is not None]
            parts = weights.parameters_in(operands)
            if kind == "product" and not parts and _is_outer_product(node, operands):
                continue
            if kind != "attention" and operands:
                rows = operands[len(operands) > 2 and name.startswith(("add", "badd"))]
                parts |= weights.within(operands) - weights.within([rows] * weights.are_arguments)
            if kind == "norm":
                found[node] = _norm(name, node, parts, weights)
            elif kind != "product" or parts or max(_size(tensor(n)) for n in (node, *operands)) > _TINY:
                found[node] = _Work(name, f"this {kind}", parts, [node])
    return found


def _is_outer_product(node: Node, operands: list[Node]) -> bool:
    """It sums nothing, so it costs what an elementwise multiplication does."""
    if (name := _name(node.target)) == "einsum":
        factors, arrow, result = str(node.args[0]).partition("->")
        return bool(arrow) and set(filter(str.isalpha, factors)) <= set(result)
    return name in ("matmul", "mm", "bmm") and _torch.certainly(value(operands[0]).shape[-1] == 1)


def _nearest(start: Node, step: Callable[[Node], Iterable[Node]], ends: Callable[[Node], bool]) -> Node | None:
    """The first node that `ends` a walk of a few such steps. No walk passes through an op or heavy work."""
    front = [start]
    for _ in range(_MOST_STEPS):
        front = list(dict.fromkeys(reached for node in front for reached in step(node)))
        if end := next(filter(ends, front), None):
            return end
        front = [n for n in front if _kind(_name(n.target)) not in _HEAVY and not registry.op_of(n.target)]
    return None


def _products_around(softmax: Node, kinds: dict[Node, str], weights: _Weights) -> list[Node]:
    """The product that makes attention's scores, and the one that reads their softmax. Empty for any other softmax."""

    def is_product(node: Node) -> bool:
        return kinds.get(node) == "product" and not weights.parameters_in(node.all_input_nodes)

    before = _nearest(softmax, lambda node: node.all_input_nodes, is_product)
    after = before and _nearest(softmax, lambda node: node.users, is_product)
    return [before, after] if before and after else []


def _routes(choice: Node, kinds: dict[Node, str]) -> bool:
    """Does it choose for a product? One that picks groups of experts leads to another `topk` first."""

    # The other functions have many uses, and count only where their indices go straight to an op.
    is_topk = _name(choice.target) == "topk"

    def is_product(node: Node) -> bool:
        members = call.op._members if (call := Call.of(node)) else ()
        return (is_topk and kinds.get(node) == "product") or any(
            isinstance(op.role, Product | Composite) for op in members
        )

    def onwards(node: Node) -> Iterable[Node]:
        if not is_topk and all(result.is_floating_point() for result in _results(node)):
            return ()
        # Tokens that were chosen go on to an embedding lookup.
        return [user for user in node.users if kinds.get(user) != "lookup" and _name(user.target) != "topk"]

    return _nearest(choice, onwards, is_product) is not None


def _steps_after(start: Node) -> list[Node]:
    """The node and the plain calls that soon follow it, nearest first."""
    nodes = [start]
    for node in nodes:
        if len(nodes) < _MOST_STEPS:
            nodes += [user for user in node.users if not Call.of(user) and _kind(_name(user.target)) not in _HEAVY]
    return nodes


def _normalised_by(statistic: Node) -> Node | None:
    """The node that scales a tensor by the root of this statistic of it, if there is one."""
    size = _size(next(map(tensor, statistic.all_input_nodes), None))

    def is_whole(node: Node) -> bool:
        return _size(tensor(node)) >= size and not _name(node.target).startswith("expand")

    def onwards(node: Node) -> Iterable[Node]:
        return () if is_whole(node) else node.users

    def is_root(node: Node) -> bool:
        # A symbolic exponent is taken on trust, since reading it would add a guard.
        name, power = _name(node.target), node.args[-1] if node.args else None
        return name in ("sqrt", "rsqrt") or (name == "pow" and (isinstance(power, Node) or power in (0.5, -0.5)))

    def scales(node: Node) -> bool:
        return _size(tensor(node)) == size and re.fullmatch(r"i?(mul|(true)?div).*", _name(node.target)) is not None

    root = statistic if _kind(_name(statistic.target)) == "spread" else _nearest(statistic, onwards, is_root)
    return root and _nearest(root, onwards, scales)


def _norm(call: str, normed: Node, parts: set[_Part], weights: _Weights) -> _Work:
    """The norm with the casts, gain and bias that follow it."""
    nodes = [normed]
    while len(nodes) < _MOST_STEPS and (reader := only_reader(nodes[-1])) is not None:
        if _name(reader.target) in ("mul", "add", "imul", "iadd"):
            others = [other for other in reader.all_input_nodes if other is not nodes[-1] and tensor(other) is not None]
            # An argument that is shaped like the rows is a residual or a gate.
            if not all(n in weights.parts and not (weights.are_arguments and value(n).dim() > 1) for n in others):
                break
            parts = parts | weights.within(others)
        elif written_as(reader) != "cast" and not is_view(reader):
            break
        nodes.append(reader)
    return _Work(call, "this norm", parts, nodes)


def _reason(work: _Work, graph: fx.Graph, report: Report) -> str:
    if misses := [node.meta[MISSED] for node in work.nodes if MISSED in node.meta]:
        return misses[0]
    if is_unknown(work.nodes[0]):
        return "it is a custom op, which opir does not look into"
    finished = [node.meta.get(LIFTING_FINISHED) for node in graph.find_nodes(op="output")]
    if True in finished:
        return f"opir has no op for {work.what}"
    if False in finished:
        return f"the limit of {report.max_rewrites} rewrites was reached"
    return next((note.detail for note in report.fallbacks if note.rule == "lift"), "lifting is off")
