"""Closing the gaps in Dynamo's guards, through which a graph could serve a call that it was not compiled for."""

import contextlib
import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.node import map_aggregate, map_arg

from opir import _torch
from opir.lowering.effects import Effects, function_name, storages
from opir.lowering.nodes import described, graph_modules, value
from opir.runtime.cudagraphs.layout import needs_gradient


def guarding(
    graph: fx.GraphModule, mode: str | None, options: Mapping[str, Any] | None
) -> contextlib.AbstractContextManager[Any]:
    """What is compiled in the block follows replaced code, a zero's sign, sizes 0 and 1, and weights' alignment."""
    _torch.add_missing_guards()
    if _torch.sizes_are_oblivious():
        _guard_small_sizes(graph)
    # Inductor's own CUDA graphs would copy each weight that is not marked as static, at every call.
    keeps_marks = _torch.has_own_cudagraphs(mode, options) and needs_gradient(graph.graph)
    return contextlib.nullcontext() if keeps_marks else _torch.alignment_checked(graph.graph)


def _guard_small_sizes(module: fx.GraphModule) -> None:
    """Keep size 0 out of the graph, and size 1 too where an op would act differently at it, as `squeeze` does.

    With those sizes left open, PyTorch answers "is this size 0?" and many an "is it 1?" with no, and adds no guard.
    If the trace itself had such a size, this raises, so that the caller traces again with the sizes fixed.
    """
    for size in _dynamic_sizes(module.graph.find_nodes(op="placeholder")).values():
        if _torch.hint(size) == 0:
            raise RuntimeError("a dynamic size is 0")
        _torch.rule_out_empty(size)
    graphs = [part.graph for part in graph_modules(module)]
    written = {memory for graph in graphs for memory in Effects(graph).writers}
    # The layers of a model repeat, so few of its calls are distinct.
    calls = {
        (node.target, described(map_arg([*node.args, *node.kwargs.items()], value)), _is_written(node, written)): node
        for graph in graphs
        for node in graph.nodes
        if function_name(node) or _torch.op_name(node.target)
    }
    by_size: dict[str, tuple[torch.SymInt, list[tuple[fx.Node, bool]]]] = {}
    for (*_, is_written), node in calls.items():
        for name, size in _dynamic_sizes(node.all_input_nodes).items() if _can_be_checked(node) else ():
            by_size.setdefault(name, (size, []))[1].append((node, is_written))
    for (size, users), number in itertools.product(by_size.values(), (0, 1)):
        value_of, traced_so = _torch.where_size_is(size, number), _torch.hint(size) == number
        for node, is_written in users if value_of else ():
            try:
                agrees = _agrees(node, value_of, is_written)
            except Exception:  # the op refuses this size, or needs real values
                agrees = traced_so
            if not agrees and traced_so:
                raise RuntimeError(f"{node.name} acts differently at size {number}")
            if not agrees:
                _torch.rule_out(size, number)
                break


def _dynamic_sizes(nodes: Iterable[fx.Node]) -> dict[str, torch.SymInt]:
    held = _torch.tree_leaves([value(node) for node in nodes])
    sizes: list[Any] = [size for tensor in held if isinstance(tensor, Tensor) for size in tensor.shape]
    return {str(size): size for size in sizes if _torch.symbols(size) and _torch.has_value(size)}


def _is_written(node: fx.Node, written: set[int]) -> bool:
    return not written.isdisjoint(storages([node, *node.all_input_nodes]))


def _can_be_checked(node: fx.Node) -> bool:
    """Does it take and return plain tensors, and no size that depends on data?"""
    held = _torch.tree_leaves([value(other) for other in (node, *node.all_input_nodes)])
    tensors = [tensor for tensor in held if isinstance(tensor, Tensor)]
    numbers = [number for number in held if isinstance(number, torch.SymInt | torch.SymFloat)]
    return all(map(_torch.is_plain_fake, tensors)) and _torch.has_value([*tensors, *numbers])


def _agrees(node: fx.Node, value_of: Any, is_written: bool) -> bool:
    """At these sizes, does the call return the traced shapes and, where a write would show it, the traced views?"""

    def fixed(held: Any) -> Any:
        if not isinstance(held, Tensor):
            return value_of(held)
        shape, strides = ([*map(fixed, sizes)] for sizes in (held.shape, held.stride()))
        return torch.empty_strided(shape, strides, dtype=held.dtype, device=held.device)

    def outcome(result: Any, given: Any) -> list[Any]:
        memory = {_torch.storage_id(held) for held in _torch.tree_leaves(given) if isinstance(held, Tensor)}
        tensors = [held for held in _torch.tree_leaves(result) if isinstance(held, Tensor)]
        return [([*map(fixed, held.shape)], is_written and _torch.storage_id(held) in memory) for held in tensors]

    traced = map_arg((node.args, node.kwargs), value)
    with _torch.separate_fake_mode():
        args, kwargs = map_aggregate(traced, fixed)  # type: ignore[misc]
        function = node.target if callable(node.target) else getattr(Tensor, node.target)
        return outcome(function(*args, **kwargs), (args, kwargs)) == outcome(value(node), traced)
