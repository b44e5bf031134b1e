"""Sharing tables: where each layer prepares the same operand again, such as rotary's cos, the first one serves all."""

from typing import Any

import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import map_arg

from opir.dispatch.arguments import tensors_in
from opir.ir import Kind
from opir.lowering.canonical import canonical
from opir.lowering.effects import Effects, function_name, storages, switches_mode
from opir.lowering.nodes import Call, described, source_line, tensor, value
from opir.lowering.report import Note, Report
from opir.lowering.views import is_view

# Each gives the same values whenever its operands are the same and its result has the same dtype.
_PURE_KINDS = ("cast", "cat", "stack", "repeat_interleave", "add", "mul", "neg")
_PURE_NAMES = {"getitem", "expand", "repeat", "narrow", "chunk", "split", "unbind", "index_select", "cos", "sin"}
_PURE_NAMES |= {"view_as_real", "resolve_conj"}


def share_tables(graph: fx.Graph, report: Report) -> None:
    calls = [(call, call.op.rowwise.kinds) for call in map(Call.of, graph.nodes) if call and call.op.rowwise]
    operands = [call[name] for call, kinds in calls for name in kinds if kinds[name] is Kind.PER_ELEMENT]
    if not operands or report.at_limit:
        return
    tables = _computation(operands)
    returned = storages(graph.find_nodes(op="output")[0].all_input_nodes)
    effects = Effects(graph)
    first: dict[Any, Node] = {}
    dropped = []
    for node in list(graph.nodes):
        if node not in tables:
            if switches_mode(node):
                first.clear()
            continue
        own, read = storages([node]), storages(node.all_input_nodes)
        # A later write could make equal computations differ, and the caller could tell that two results became one.
        if any(memory in returned or memory in effects.lasting for memory in own - read):
            continue
        if any(effects.writes_after(node.prev, own | read)):
            continue
        earlier = first.setdefault(identity := _identity(node), node)
        if own - read and any(effects.barriers_after(earlier, read, node)):  # a view reads nothing
            first[identity] = node
        elif earlier is not node:
            node.replace_all_uses_with(earlier)
            dropped.append(source_line(node))
            graph.erase_node(node)
    if dropped:
        report.record(Note("share_tables", f"{len(dropped)} repeated steps dropped", dropped[0]))


def _computation(pending: list[Node]) -> set[Node]:
    """These nodes and all that they are computed from, as far as it is pure and needs no gradient."""
    found: set[Node] = set()
    while pending:
        node = pending.pop()
        if node in found or getattr(tensor(node), "requires_grad", False) or not storages([node]):
            continue
        if is_view(node) or canonical(node)[0] in _PURE_KINDS or function_name(node) in _PURE_NAMES:
            found.add(node)
            pending += node.all_input_nodes
    return found


def _identity(node: Node) -> Any:
    def name(operand: Node) -> Any:
        return value(operand) if isinstance(value(operand), torch.SymInt) else operand

    made = [(part.dtype, part.shape) for part in tensors_in([value(node)])]
    return described((node.target, map_arg((node.args, node.kwargs), name), made))
