"""Where an op's new states are only copied over the old ones, its provider writes them there itself."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import Node

from opir import _torch
from opir.dispatch.arguments import tensors_in
from opir.ir import library, registry
from opir.ir.overlap import Span, spans_may_overlap
from opir.lowering.canonical import canonical
from opir.lowering.effects import function_name, is_barrier, is_input, is_unknown, storages, view_chain, written
from opir.lowering.nodes import Call, needs_gradient, same_shape, subgraphs, value


def _states(call: Call) -> dict[int, Node]:
    """The arguments that the op updates, by the numbers of their outputs."""
    return {number: call[name] for number, name in enumerate(call.op.inplace_names) if name}


def stores_of(call: Call) -> list[Node]:
    """The `copy_` of each of the call's states, if the call may take their place, clones aside. Otherwise none."""
    outputs, targets = dict(call.outputs()), _states(call)
    copies = [user for number in targets if number in outputs for user in outputs[number].users]
    state = storages(targets.values())
    others = (given for place, given in enumerate(call.args) if place not in call.op._inplace_places)
    if (
        len(outputs) != len(call.node.users)
        or not targets
        or [(copy.target, copy.args, copy.kwargs, len(copy.users)) for copy in copies]
        != [("copy_", (target, outputs.get(number)), {}, 0) for number, target in targets.items()]
        # Inductor may clone an intermediate first, and does that wrongly for some views.
        or not all(map(is_input, targets.values()))
        or state & storages(others)
        or not all(_fits(value(outputs[number]), value(target)) for number, target in targets.items())
        or needs_gradient(call.node)
        or not _torch.has_value([value(target).storage_offset() for target in targets.values()])
        or any(itertools.starmap(_may_overlap, itertools.combinations(map(value, targets.values()), 2)))
    ):
        return []
    node = call.node
    while node is not max(copies):
        node = node.next
        if node not in copies and (is_barrier(node) or state & storages(node.all_input_nodes)):
            return []
    return copies


def _fits(new: Tensor, old: Tensor) -> bool:
    """`copy_` can also cast and broadcast, which a provider does not."""
    return new.dtype == old.dtype and same_shape(new.shape, old.shape)


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    """At the sizes of the trace. At any others, the call itself still checks before it writes."""

    def span(x: Tensor) -> Span:
        shape, strides = (tuple(map(_torch.hint, sizes)) for sizes in (x.shape, x.stride()))
        return Span(_torch.hint(x.storage_offset()) * x.itemsize, x.itemsize, shape, strides)

    return _torch.storage_id(a) == _torch.storage_id(b) and spans_may_overlap(span(a), span(b))


def endangered_clone(call: Call, stores: list[Node]) -> Node | None:
    """Inductor takes a clone for the state itself, if it follows an op that writes or is later copied back."""
    for store in stores:
        state = view_chain(store.all_input_nodes[0])[-1]
        if clone := max(_clones(state), default=None):
            later = (node for node in call.node.graph.nodes if node > call.node and node not in stores)
            if clone > call.node or any(written(node) & storages([state]) for node in later):
                return clone
    return None


def _clones(source: Node) -> Iterator[Node]:
    """What may copy the tensor or a view of it. Inductor reduces many functions to a clone, so names do not tell."""
    for user in source.users:
        if storages([user]) & storages([source]):
            yield from _clones(user)
        if _may_copy(user, source):
            yield user


def _may_copy(reader: Node, source: Node) -> bool:
    """Does it write elsewhere, copy a view, or return as many elements? Arithmetic with a constant is no copy."""
    if subgraphs(reader):
        return True
    if is_unknown(reader):
        return _is_traced_later(reader)
    if registry.op_of(reader.target) or library.lowered_as(reader.target):
        return False
    kind, *operands = canonical(reader)
    constants = {operand for operand in operands if isinstance(operand, int | float)}
    if kind in ("add", "sub", "mul", "div") and constants - {0, 1}:
        return False
    memory = storages([source])
    if (name := function_name(reader)) and (name.endswith("_copy") or written(reader) - memory):
        return True
    read = [x.numel() for x in tensors_in([value(source)])]
    returned = [x.numel() for x in tensors_in([value(reader)]) if _torch.storage_id(x) not in memory]
    return any(_torch.certainly(a == b) for a in read for b in (*returned, sum(returned)))


def _is_traced_later(node: Node) -> bool:
    """Will AOTAutograd look into this code of a user's? It does look into what an op saves for its backward."""
    if name := _torch.op_name(_torch.called_op(node)):
        return needs_gradient(node) or any(map(_torch.is_traced_through, _torch.overloads_of(name)))
    return not _torch.runs_a_subgraph(node.target)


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
