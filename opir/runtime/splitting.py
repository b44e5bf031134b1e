"""Cutting a graph at its splitting ops, and compiling each distinct piece once."""

import collections
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import map_arg
from torch.fx.passes.split_module import split_module

from opir import _torch
from opir.dispatch.arguments import tensors_in
from opir.errors import UnknownNameError, choices
from opir.ir import Op, registry
from opir.lowering import Report
from opir.lowering.effects import Effects, function_name, storages
from opir.lowering.nodes import attribute, described, source_line, subgraphs, value
from opir.lowering.report import Note
from opir.lowering.views import read_sizes_from_inputs, reads_addresses
from opir.runtime import recipes
from opir.runtime.listing import in_python

Function = Callable[..., Any]


def _name(target: Any) -> str | None:
    return _torch.op_name(registry.principal(target))


def op_names(splitting_ops: Iterable[Any]) -> frozenset[str]:
    """Each as `namespace::name`, which covers all its overloads."""
    names = set()
    for op in splitting_ops:
        given = op if isinstance(op, str) else _name(op.torch_op if isinstance(op, Op) else op) or repr(op)
        name = "::".join(given.replace("::", ".").removeprefix("torch.ops.").split(".")[:2])
        if name.startswith("opir::") and (own := registry.get(name.removeprefix("opir::"))):
            name = _name(own.torch_op) or name
        if name not in (known := _torch.all_op_names()):
            near = [other for other in known if other.split("::")[0] == name.split("::")[0] != "aten"]
            raise UnknownNameError(
                f"The splitting op {given!r} does not exist. Name a torch op as 'namespace::name', and import the "
                f"module that defines it first. {choices(name, near) if near else ''}".rstrip()
            )
        names.add(name)
    return frozenset(names)


def is_cut(node: Node, names: frozenset[str]) -> bool:
    """Is it a splitting op, or a higher-order op that holds one? A graph cannot be cut inside of that."""
    if not names:
        return False
    target = node.meta.get("lowered_from", node.target)
    own = (_name(target) or f"aten::{function_name(node)}") in names
    return own or any(is_cut(inner, names) for graph in subgraphs(node) for inner in graph.nodes)


@attrs.frozen
class Split:
    """A graph that has been compiled in pieces, with the counts for `compilation_counter`."""

    run: Function
    pieces: int
    capturable: int
    compiled: int


def compile_pieces(
    module: fx.GraphModule,
    cuts: Sequence[Node],
    compile: Callable[[fx.GraphModule, Sequence[Any]], Function],
    wrap: Callable[[Function, bool], Function],
    report: Report,
) -> Split:
    """`wrap` gets each piece's function, and whether it lies between the cuts."""
    read_sizes_from_inputs(module.graph)
    reshaped = Effects(module.graph).reshaped
    for node in filter(subgraphs, cuts):
        report.fallbacks.append(Note("split", f"{node.name} runs eagerly: it holds a splitting op", source_line(node)))
    whole, pieces = cut(module, _assign_parts(module.graph, set(cuts)))
    compiled: dict[Any, Function] = {}
    functions, capturable = {}, 0
    for name, piece in pieces.items():
        between = int(name.rpartition("_")[2]) % 2 == 0
        why = between and obstacle(piece, reshaped)
        if why:
            report.fallbacks.append(Note("split", f"{name} runs eagerly: {why}", ""))
        if between and not why and (key := key_of(piece)) not in compiled:
            compiled[key] = compile_piece(piece, compile)
        functions[name] = wrap(compiled[key] if between and not why else in_python(piece), between)
        capturable += between
    return Split(joined(whole, functions), len(pieces), capturable, len(compiled))


def cut(module: fx.GraphModule, parts: Mapping[Node, int]) -> tuple[fx.GraphModule, dict[str, Any]]:
    """A graph that calls a piece for each part, and those pieces by name."""
    whole = split_module(module, torch.nn.Module(), parts.__getitem__, keep_original_order=True)
    names = [str(call.target) for call in whole.graph.find_nodes(op="call_module")]
    return whole, {name: whole.get_submodule(name) for name in names}


def joined(whole: fx.GraphModule, functions: Mapping[str, Function]) -> Function:
    """`whole`, with these in place of its pieces."""
    for name, function in functions.items():
        # A plain attribute, so that the call skips `nn.Module`'s machinery.
        delattr(whole, name)
        setattr(whole, name, function)
    return in_python(whole)


def picked_from(node: Node) -> Node | None:
    """The call whose several results this node picks from. They share a piece, since no tuple may leave one."""
    source = node.args[0] if node.target is operator.getitem else None
    return source if isinstance(source, Node) and isinstance(value(source), tuple | list) else None


def _assign_parts(graph: fx.Graph, cuts: set[Node]) -> dict[Node, int]:
    """Even numbers for compiled pieces, odd ones for runs of splitting ops."""
    parts: dict[Node, int] = {}
    part = 0
    for node in graph.nodes:
        if source := picked_from(node):
            parts[node] = parts[source]
            continue
        if node.op.startswith("call_") and (node in cuts) != part % 2:
            part += 1
        parts[node] = part
    for node in graph.find_nodes(op="get_attr"):
        parts[node] = parts[min(node.users, default=node)]
    return parts


def obstacle(piece: fx.GraphModule, reshaped: set[int]) -> str | None:
    """Why the example values would not tell Inductor the truth about the piece's inputs."""
    given = [value(node) for node in piece.graph.find_nodes(op="placeholder")]
    if any(_torch.local_part(tensor) is not tensor for tensor in tensors_in(given)):
        return "an input is distributed, which needs use_inductor_graph_partition=True"
    inputs = collections.Counter(s for node in piece.graph.find_nodes(op="placeholder") for s in storages([node]))
    if reshaped & inputs.keys():
        return "an input is reshaped in place"
    if any(inputs[storage] > 1 for written in Effects(piece.graph).writes.values() for storage in written):
        return "it writes to inputs that overlap"
    if any(inputs.keys() & storages(node.all_input_nodes) for node in filter(reads_addresses, piece.graph.nodes)):
        return "it reaches an input's memory by strides or addresses"
    return None


def _inputs(piece: fx.GraphModule) -> list[Any]:
    """The stand-ins have no offset and share no memory: see `obstacle`."""
    return _torch.backend_inputs([value(node) for node in piece.graph.find_nodes(op="placeholder")])


def key_of(piece: fx.GraphModule) -> Any:
    """All that Inductor is shown of a piece."""
    inputs = _inputs(piece)
    return _structure(piece.graph), described(inputs), tuple(given.is_leaf for given in tensors_in(inputs))


def compile_piece(piece: fx.GraphModule, compile: Callable[[fx.GraphModule, Sequence[Any]], Function]) -> Function:
    # Inductor needs a tuple of outputs, where the caller expects a lone one as it is.
    (output,) = piece.graph.find_nodes(op="output")
    if isinstance(output.args[0], tuple | list):
        return compile(piece, _inputs(piece))
    output.args = (() if output.args[0] is None else (output.args[0],),)
    piece.recompile()
    return recipes.make(_with_lone_output, compile(piece, _inputs(piece)))


def _with_lone_output(function: Function) -> Function:
    return lambda *args: next(iter(function(*args)), None)


def _structure(graph: fx.Graph) -> Any:
    """Equal for graphs that differ in their names alone."""
    # No argument is a dictionary with this key, so a node is never taken for a constant.
    numbers: dict[Node, Any] = {node: {Node: number} for number, node in enumerate(graph.nodes)}

    def step(node: Node) -> Any:
        if node.op == "placeholder":
            return None
        if node.op == "get_attr":
            held = attribute(node)
            return _structure(held.graph) if isinstance(held, fx.GraphModule) else (node.op, id(held))
        target = id(attribute(node)) if node.op == "call_module" else node.target
        return node.op, described((target, map_arg((node.args, node.kwargs), numbers.get)))

    return tuple(map(step, graph.nodes))
