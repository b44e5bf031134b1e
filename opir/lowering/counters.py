"""Counters, such as the length that each layer's cache keeps. Left alone, they cost a kernel or two in every layer."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import fx
from torch.fx import Node

from opir import _torch
from opir.ir import library
from opir.lowering.canonical import canonical
from opir.lowering.edit import Applied, Editor
from opir.lowering.effects import Effects, function_name, storages
from opir.lowering.nodes import same_shape, source_line, tensor, value
from opir.lowering.report import Note, Report
from opir.lowering.rewrite import Pass, Replace, rewrite


def _advance(counters: list[torch.Tensor], steps: list[int]) -> None:
    _torch.add_to_all(counters, steps)


# Opaque, since Inductor would add in one launch and then copy each sum back in another.
_ADVANCE = library.define("advance_counters_", "(Tensor(a!)[] counters, int[] steps) -> ()", _advance, lambda *_: None)


def _next_positions(counters: list[torch.Tensor], count: int) -> torch.Tensor:
    starts = torch.cat([counter.view(1) for counter in counters])
    return starts[:, None] + torch.arange(count, dtype=starts.dtype, device=starts.device)


_NEXT_POSITIONS = library.define(
    "next_positions",
    "(Tensor[] counters, int count) -> Tensor",
    _next_positions,
    lambda counters, count: counters[0].new_empty(len(counters), count),
)


class CounterPass(Pass):
    """Advances all counters in one launch at the end, and indexes with a counter itself where a copy is made."""

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        for graph in graphs:
            if sum(map(_is_step, graph.nodes)) < 2:
                continue
            steps = _last_steps(graph, effects := Effects(graph))
            if len(steps) < 2 or report.at_limit:
                continue
            counters = [step.args[0] for step in steps]
            with graph.inserting_before(graph.output_node()):
                graph.call_function(_ADVANCE, (counters, [step.args[1] for step in steps]))
            report.record(Note("advance_counters", f"{len(steps)} in one launch", source_line(steps[0])))
            for step in steps:
                graph.erase_node(step)
            advanced = set(counters)
            indices = [found for node in graph.nodes if (found := _Index.of(node, advanced, effects))]
            _share(graph, [index for index in indices if index.count > 1], effects, report)
            rewrite(
                Editor(graph), [_indexing_with([index for index in indices if index.count == 1])], report, firm=True
            )


def _last_steps(graph: fx.Graph, effects: Effects) -> list[Node]:
    """Each `counter.add_(constant)` that is the only write to an integer input, and that nothing after it may see."""
    last_use = {memory: node for node in graph.nodes for memory in storages(node.all_input_nodes)}
    return [
        step
        for step in filter(_is_step, graph.nodes)
        if all(effects.writers[memory][0] is last_use[memory] is step for memory in effects.writes[step])
        and not (effects.switches and step < effects.switches[-1])
        and not any(effects.barriers_after(step, effects.writes[step]))
    ]


def _is_step(node: Node) -> bool:
    if function_name(node) not in ("add_", "iadd") or len(node.args) != 2 or node.kwargs or node.users:
        return False
    counter: Any = node.args[0]
    return (
        type(node.args[1]) is int
        and getattr(counter, "op", None) == "placeholder"
        and _torch.is_plain_fake(value(counter))
        and value(counter).dtype in (torch.int32, torch.int64)
        and _torch.certainly(value(counter).numel() == 1)
    )


@attrs.frozen
class _Index:
    """`arange(count) + counter`, which says where a cache is written. The counter keeps its value to the end."""

    node: Node
    counter: Node
    offsets: Node
    count: int

    @classmethod
    def of(cls, node: Node, counters: set[Any], effects: Effects) -> "_Index | None":
        kind, *terms = canonical(node) if counters.intersection(node.all_input_nodes) else (None,)
        if kind != "add":
            return None
        counter, offsets = terms if terms[0] in counters else terms[::-1]
        if tensor(offsets) is None or offsets.target is not torch.arange or len(offsets.users) > 1:
            return None
        if [type(arg) for arg in offsets.args] != [int] or not offsets.kwargs.keys() <= {"dtype", "device"}:
            return None
        if any(effects.barriers_after(node, storages([counter]), max(node.users, default=node))):
            return None
        alike = (value(node).dtype, value(node).device) == (value(counter).dtype, value(counter).device)
        only_an_index = all(
            function_name(user) in ("index_copy_", "setitem") and user.args[0] is not node for user in node.users
        )
        fits = alike and only_an_index and same_shape(value(node).shape, offsets.args)
        return cls(node, counter, offsets, offsets.args[0]) if fits else None


def _indexing_with(indices: list[_Index]) -> Any:
    by_node = {index.node: index for index in indices}

    def index_with_counter(node: Node) -> Replace | None:
        """`arange(1) + counter` is the counter."""
        index = by_node.get(node)
        return Replace([index.offsets], [node], lambda same: same.view(1), (index.counter,)) if index else None

    return index_with_counter


def _share(graph: fx.Graph, indices: list[_Index], effects: Effects, report: Report) -> None:
    """Work all the indices out at once. A barrier could change a counter between the first and the last."""
    kinds = {(index.count, value(index.node).dtype, value(index.node).device) for index in indices}
    if len(indices) < 2 or len(kinds) > 1 or effects.barriers or report.at_limit:
        return
    counters, first = [index.counter for index in indices], indices[0].node

    def build(*given: Any) -> list[Any]:
        rows = _NEXT_POSITIONS(list(given), indices[0].count)
        return [rows[number] for number in range(len(given))]

    source = source_line(first)
    change = Replace([index.offsets for index in indices], [index.node for index in indices], build, tuple(counters))
    if isinstance(Editor(graph).apply(change, first), Applied):
        report.record(Note("next_positions", f"{len(indices)} at once", source))
