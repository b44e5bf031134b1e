"""DTensors in a graph: which rewrites may touch them, and turning their ops into ops on this rank's shards."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from opir import _torch
from opir.distributed import sharding
from opir.errors import OpirError
from opir.lowering.effects import written
from opir.lowering.nodes import Call, evaluate, needs_gradient, tensor, value, value_key


def is_ordinary(node: Node) -> bool:
    """Do rewrites know how this node's value behaves?"""
    found = tensor(node)
    return found is None or _torch.is_plain_fake(_torch.local_part(found))


def check_rewrite(created: Sequence[Node], fresh: Sequence[Node], results: Sequence[Node]) -> None:
    """Raise unless nodes made from DTensors can stand for `results`."""
    calls = [call for call in map(Call.of, created) if call]
    if not calls or not all(call.op.rowwise for call in calls) or any(map(written, created)):
        raise OpirError("on DTensors only rowwise ops are used, and the rest is left to PyTorch")
    for new, old in zip(fresh, results, strict=True):
        # A later `to_local` shows the placement.
        made, wanted = (getattr(value(node), "placements", None) for node in (new, old))
        if made != wanted:
            raise OpirError(f"the result would be placed as {made}, where PyTorch places it as {wanted}")


def localise(call: Call) -> None:
    """If the call is on DTensors, leave one on plain tensors, for which a provider can be chosen."""
    node, op, graph = call.node, call.op, call.node.graph
    if not sharding.involved(call.values()):
        return
    if op._is_sharded_by_pytorch():
        node.target, node.args, node.kwargs = sharding.call_native, (op.name, *call.args), {}
        return

    def emit(target: Any, *args: Any) -> Node:
        made = graph.call_function(target, args)
        made.meta.update(node.meta, **{value_key(node): evaluate(target, args, {})})
        return made

    with graph.inserting_before(node), torch.set_grad_enabled(needs_gradient(node)):
        shards = emit(sharding.to_shards, op.name, *call.args)
        picked = iter([emit(operator.getitem, shards, number) for number in range(len(value(shards)))])
        local = emit(node.target, *fx.node.map_arg(call.args, lambda a: a if tensor(a) is None else next(picked)))
    node.target, node.args, node.kwargs = sharding.from_shards, (op.name, local, *call.args), {}
