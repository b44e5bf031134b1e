"""The rewrite driver. A rule only decides; the driver has each safe change made, and records it."""

import abc
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from torch import fx
from torch.fx import Node

from opir.errors import OpirError
from opir.ir import Reject
from opir.lowering.edit import Applied, Editor, Replace
from opir.lowering.effects import RESHAPED
from opir.lowering.nodes import graph_modules, source_line
from opir.lowering.report import Note, Report

MISSED = "opir_near_miss"
"""Where in its `meta` a node keeps the reason why a rule left it alone."""
LIFTING_FINISHED = "opir_lifting_finished"
"""Where in its `meta` a graph's output says that lifting ran: True, or False if the limit on rewrites stopped it."""
_MAX_SWEEPS = 50
_MAX_GROWTH, _SPARE_NODES = 4, 1000


class Named(NamedTuple):
    """An answer of a rule that stands for many, with the name under which the report lists it."""

    name: str
    answer: Replace | Reject


Rule = Callable[[Node], Replace | Reject | Iterator[Replace | Reject | Named] | None]
"""Looks at one node. None is "not mine"; a `Reject` is a near miss, for the report.

A rule may also yield several answers, best first. The first change that is safe is made.
"""


class Pass(abc.ABC):
    """Changes a graph in place."""

    post_grad: ClassVar[bool] = False
    """Whether it runs on the functional ATen graph, and not on Dynamo's."""

    def __call__(self, graph: fx.Graph | fx.GraphModule, report: Report | None = None) -> None:
        module = graph if isinstance(graph, fx.GraphModule) else graph.owning_module
        self.report = Report() if report is None else report
        modules = graph_modules(module) if module else []
        self.run([inner.graph for inner in modules] or [graph], self.report)  # type: ignore[list-item]
        for inner in modules:
            inner.recompile()

    @abc.abstractmethod
    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None: ...


class RewritePass(Pass):
    """Applies `rules` until none has anything left to do."""

    rules: Sequence[Rule] = ()

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        for graph in graphs:
            rewrite(Editor(graph), self.rules, report)


def rewrite(editor: Editor, rules: Sequence[Rule], report: Report, backwards: bool = False, firm: bool = False) -> None:
    """Sweep the graph until no rule changes it. Rounds of rules that follow one another may share an editor.

    With `firm`, a node that no rule had an answer for is not offered again.
    """
    passed: set[Node] = set()
    graph, most_nodes = editor.graph, math.inf
    active: list[set[str]] = []
    while len(active) < _MAX_SWEEPS and len(graph.nodes) <= most_nodes:
        if report.at_limit:
            return
        before, nodes = len(report.rewrites), [node for node in graph.nodes if node not in passed]
        missed = _sweep(
            editor, nodes[::-1] if backwards else nodes, rules, report, most_nodes, passed if firm else set()
        )
        if len(report.rewrites) == before:
            report.near_misses += missed[::-1] if backwards else missed
            return
        active.append({note.rule for note in report.rewrites[before:]})
        # A rule that doubles its work in each sweep would run out of memory long before the last.
        most_nodes = min(most_nodes, _MAX_GROWTH * len(graph.nodes) + _SPARE_NODES)
    # Rules that undo each other take turns, and those that settled early are not to blame.
    names = ", ".join(sorted(set().union(*active[len(active) // 2 :])))
    raise OpirError(
        f"These rules still rewrite after {len(active)} sweeps, at {len(graph.nodes)} nodes: {names}. "
        "Make each decline its own result, and those of the others."
    )


def _sweep(
    editor: Editor, nodes: list[Node], rules: Sequence[Rule], report: Report, most_nodes: float, passed: set[Node]
) -> list[Note]:
    """Offer each node to the rules once. Returns the near misses, which a later sweep may yet turn into rewrites."""
    erased, missed = set[Node](), []
    for node in nodes:
        if node in erased:
            continue
        passed.add(node)
        for rule in rules:
            try:
                if (verdict := rule(node)) is None:
                    continue
                passed.discard(node)
                name, applied, reasons = _first_safe(rule.__name__, verdict, editor, node)
            except (OpirError, IndexError, RuntimeError):
                # The shapes that the rule saw need not fit together.
                if not editor.effects.reshaped:
                    raise
                name, applied, reasons = rule.__name__, None, [(rule.__name__, RESHAPED)]
            notes = [Note(*reason, source_line(node)) for reason in reasons]
            if applied is None:
                if notes:
                    node.meta[MISSED] = notes[0].detail
                missed += notes
                continue
            report.near_misses += notes
            report.record(Note(name, applied.summary, source_line(node)))
            erased.update(applied.erased)
            if report.at_limit or len(editor.graph.nodes) > most_nodes:
                return []
            break
    return missed


def _first_safe(
    rule: str, verdict: Any, editor: Editor, node: Node
) -> tuple[str, Applied | None, list[tuple[str, str]]]:
    """The change that was made, and why those before it were not, each with its name."""
    reasons: list[tuple[str, str]] = []
    for option in verdict if isinstance(verdict, Iterator) else [verdict]:
        name, answer = option if isinstance(option, Named) else (rule, option)
        outcome = answer if isinstance(answer, Reject) else editor.apply(answer, node)
        if not isinstance(outcome, Reject):
            return name, outcome, reasons
        reasons += [(name, outcome.reason)] * ((name, outcome.reason) not in reasons)
    return rule, None, reasons
