"""Sparing the copies that Inductor would make around opaque ops. These run on the functional ATen graph."""

import collections
import operator
from typing import Any

import torch
from torch import fx

from opir import _torch
from opir.lowering.effects import is_input, is_unknown, storages, written
from opir.lowering.nodes import same_shape, tensor, value

aten = torch.ops.aten


def compute_shared_inputs_once(graph: fx.Graph) -> None:
    """Inductor would compute a cheap value afresh for each op that reads it: the mask, cos and sin in every layer."""
    uses = collections.Counter[Any]()
    for node in filter(_is_opaque, graph.nodes):
        for source in _torch.tree_leaves((node.args, node.kwargs)):
            while getattr(getattr(source, "target", None), "is_view", False):
                source = source.args[0]
            if isinstance(source, fx.Node) and tensor(source) is not None:
                uses[source] += 1
    for source, count in uses.items():
        computed = source.op == "call_function" and source.target is not operator.getitem and not _is_opaque(source)
        if count > 1 and computed and _torch.is_contiguous(value(source)) and _torch.has_value(value(source)):
            _store(source)


def _store(node: fx.Node) -> None:
    """Inductor writes the input of `as_strided` to memory, and then views that."""
    graph, fake, readers = node.graph, value(node), list(node.users)

    def call(target: Any, args: tuple[Any, ...], result: Any) -> fx.Node:
        made = graph.call_function(target, args)
        made.meta["val"] = result
        return made

    def numbers(ask: Any, known: Any) -> list[Any]:
        return [call(ask, (node, dim), n) if _torch.symbols(n) else int(n) for dim, n in enumerate(known)]

    with graph.inserting_before(node.next):
        layout = numbers(aten.sym_size.int, fake.shape), numbers(aten.sym_stride.int, fake.stride())
        stored = call(aten.as_strided.default, (node, *layout), fake)
    for reader in readers:
        reader.replace_input_with(node, stored)


def _is_opaque(node: fx.Node) -> bool:
    return (_torch.op_name(_torch.called_op(node)) or "").startswith("opir::")


def drop_round_trips(graph: fx.Graph) -> None:
    """Drop a copy into another layout that is copied straight back.

    An op's output is contiguous, and a rewrite gives it the strides of the value that it replaced. Where native made
    those strides in the first place, as PyTorch's attention does, the two copies cancel.
    """
    for back in graph.find_nodes(op="call_function", target=aten.clone.default):
        turned: Any = back.args[0]
        if turned.target is not aten.permute.default or turned.args[0].target is not aten.clone.default:
            continue
        there, order = turned.args
        source = there.args[0]
        if any(len(node.users) > 1 for node in (turned, there, source)) or not _has_own_memory(source):
            continue
        direct = value(source).permute(order)
        if same_shape(direct.stride(), value(back).stride()) and not any(map(written, back.users)):
            turned.replace_input_with(there, source)
            turned.meta["val"] = direct
            back.replace_all_uses_with(turned)
            graph.erase_node(back)
            graph.erase_node(there)


def _has_own_memory(node: Any) -> bool:
    """Is it a new tensor, or one of the new tensors that a call returns? An unknown op may return one that it keeps."""
    call = node.args[0] if node.args and isinstance(value(node.args[0]), list | tuple) else node
    return not is_input(call) and not is_unknown(call) and not storages([node]) & storages(call.all_input_nodes)
