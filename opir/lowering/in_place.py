"""Where an op's new states are only copied over the old ones, its provider writes them there itself."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node

from opir import _torch
from opir.lowering.effects import function_name, is_barrier, is_input, storages, view_chain
from opir.lowering.nodes import Call, needs_gradient, same_shape, value
from opir.lowering.views import same_view

_COPIES = re.compile("clone|contiguous|to|type|type_as|cat|concat|repeat|pad")
"""The functions that may do nothing but copy."""


def _states(call: Call) -> dict[int, Node]:
    """The arguments that the op updates, by the numbers of their outputs."""
    return {number: call[name] for number, name in enumerate(call.op.inplace_names) if name}


def stores_of(call: Call) -> list[Node]:
    """The `copy_` of each of the call's states, if the call may take their place. Otherwise none."""
    outputs, targets = dict(call.outputs()), _states(call)
    copies = [user for number in targets if number in outputs for user in outputs[number].users]
    state = storages(targets.values())
    others = (
        given
        for name, given in zip(call.op.signature.names, call.args, strict=True)
        if name not in call.op.inplace_names
    )
    if (
        len(outputs) != len(call.node.users)
        or not targets
        or [(copy.target, copy.args, copy.kwargs, len(copy.users)) for copy in copies]
        != [("copy_", (target, outputs.get(number)), {}, 0) for number, target in targets.items()]
        # Inductor may clone an intermediate first, and does that wrongly for some views.
        or not all(map(is_input, targets.values()))
        or state & storages(others)
        or any(itertools.starmap(same_view, itertools.combinations(targets.values(), 2)))
        or needs_gradient(call.node)
        or not _torch.has_value([value(target).storage_offset() for target in targets.values()])
        or any(clone > call.node for target in targets.values() for clone in _clones(view_chain(target)[-1]))
    ):
        return []
    node = call.node
    while node is not max(copies):
        node = node.next
        if node not in copies and (is_barrier(node) or state & storages(node.all_input_nodes)):
            return []
    return copies


def _clones(source: Node) -> Iterator[Node]:
    """What may be a copy of the tensor or of a view of it. After an op that writes, Inductor drops such a copy."""
    memory = storages([source])
    for user in source.users:
        if storages([user]) & memory:
            yield from _clones(user)
        elif _COPIES.fullmatch(function_name(user) or "") and _are_alike(value(source), value(user)):
            yield user


def _are_alike(old: Any, new: Any) -> bool:
    tensors = isinstance(old, Tensor) and isinstance(new, Tensor)
    return tensors and new.dtype == old.dtype and same_shape(new.shape, old.shape)


def fix_offsets(stores: list[Node]) -> None:
    """Inductor takes the offset of a view that an op writes for 0, if that offset is symbolic."""
    for store in stores:
        _torch.specialise_symbols(value(store.args[0]).storage_offset())


def absorb(call: Call, stores: list[Node], target: Any) -> None:
    """Make the node a call of `target`, which writes the states. It returns the new tensors, a single one as it is."""
    outputs, states = dict(call.outputs()), _states(call)
    call.node.target = target
    for spent in (*stores, *map(outputs.pop, states)):
        spent.graph.erase_node(spent)
    fresh = [number for number in range(len(call.op.inplace_names)) if number not in states]
    values = tuple(value(call.node)[number] for number in fresh)
    call.node.meta["example_value"] = values[0] if len(values) == 1 else values or None
    for number, output in outputs.items():
        output.update_arg(1, fresh.index(number))
        if len(fresh) == 1:
            output.replace_all_uses_with(call.node)
            output.graph.erase_node(output)
