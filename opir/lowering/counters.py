"""Counters, such as the length that each layer's cache keeps. Left alone, they cost a kernel or two in every layer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node

from opir import _torch
from opir.ir import library
from opir.lowering.canonical import canonical
from opir.lowering.edit import Editor
from opir.lowering.effects import Effects, function_name, storages
from opir.lowering.nodes import same_shape, source_line, tensor, value
from opir.lowering.report import Note, Report
from opir.lowering.rewrite import Pass, Replace, rewrite


def _advance(counters: list[torch.Tensor], steps: list[int]) -> None:
    _torch.add_to_all(counters, steps)


# Opaque, since Inductor would add in one launch and then copy each sum back in another.
_ADVANCE = library.define("advance_counters_", "(Tensor(a!)[] counters, int[] steps) -> ()", _advance, lambda *_: None)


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
            rewrite(Editor(graph), [_indexing_with(set(counters), effects)], report, firm=True)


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


def _indexing_with(counters: set[Any], effects: Effects) -> Any:
    def index_with_counter(node: Node) -> Replace | None:
        """`arange(1) + counter` is the counter, now that it keeps its value to the end."""
        kind, *terms = canonical(node)
        if kind != "add" or not any(term in counters for term in terms):
            return None
        counter, zero = terms if terms[0] in counters else terms[::-1]
        if tensor(zero) is None or zero.target is not torch.arange or zero.args != (1,) or len(zero.users) > 1:
            return None
        if not zero.kwargs.keys() <= {"dtype", "device"}:
            return None
        if any(effects.barriers_after(node, storages([counter]), max(node.users, default=node))):
            return None
        alike = (value(node).dtype, value(node).device) == (value(counter).dtype, value(counter).device)
        only_an_index = all(
            function_name(user) in ("index_copy_", "setitem") and user.args[0] is not node for user in node.users
        )
        if not alike or not only_an_index or not same_shape(value(node).shape, (1,)):
            return None
        return Replace([zero], [node], lambda same: same.view(1), (counter,))

    return index_with_counter
