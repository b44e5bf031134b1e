"""Dropping a copy into another layout that is copied straight back. It runs on the functional ATen graph.

An op's output is contiguous, and a rewrite gives it the strides of the value that it replaced. Where native made
those strides in the first place, as PyTorch's attention does, the two copies cancel.
"""

from typing import Any

import torch
from torch import fx

from opir.lowering.effects import is_input, storages, written
from opir.lowering.nodes import same_shape, value

aten = torch.ops.aten


def drop_round_trips(graph: fx.Graph) -> None:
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
    """Is it a new tensor, or one of the new tensors that a call returns?"""
    call = node.args[0] if node.args and isinstance(value(node.args[0]), list | tuple) else node
    return not is_input(call) and not storages([node]) & storages(call.all_input_nodes)
