"""Lifting: finding ops in plain PyTorch, by structure."""

from collections.abc import Iterator, Sequence

from torch import fx
from torch.fx import Node

from opir.dispatch import plugins
from opir.ir.patterns import Where
from opir.lowering.edit import Editor
from opir.lowering.lift.attention import attend_to_latent, attention_rules, drop_repeated_heads
from opir.lowering.lift.norm import lift_builtin_norm, lift_written_norm
from opir.lowering.lift.patterns import Patterns, shapes_of
from opir.lowering.lift.rotary import lift_rotary
from opir.lowering.lift.tables import share_tables
from opir.lowering.match import Aligner
from opir.lowering.report import Report
from opir.lowering.rewrite import LIFTING_FINISHED, Named, RewritePass, rewrite
from opir.lowering.selection import PrioritySource
from opir.lowering.views import read_sizes_from_inputs

_PLACES: tuple[Where, ...] = ("anywhere", "after_product")


def lift_pattern(node: Node) -> Iterator[Named] | None:
    """Lifts any op that has a pattern. `LiftPass` runs it backwards, so that it meets the largest pattern first."""
    return Patterns(shapes_of(_PLACES)).lift_pattern(node)


class LiftPass(RewritePass):
    """Replaces plain PyTorch with ops: those that have patterns, and those that need a rule of their own."""

    rules = (lift_pattern, lift_written_norm, lift_builtin_norm, lift_rotary, drop_repeated_heads, attend_to_latent)

    _source: PrioritySource | None = None

    def __init__(self, *, _source: PrioritySource | None = None) -> None:
        self._source = _source

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        plugins.load_installed()  # nothing names a plugin that brings patterns
        # A strict list is about the ops that a model calls, and must not fail on its plain PyTorch.
        with (self._source or PrioritySource()).selecting(with_patterns=True) as selector:
            rules = [*(rule for rule in self.rules if rule is not lift_pattern), *attention_rules(graphs, selector)]
            for graph in graphs:
                read_sizes_from_inputs(graph)
                editor, aligner = Editor(graph, selector.require_provider), Aligner()
                shapes = shapes_of(_PLACES if lift_pattern in self.rules else (), aligner.kinds(graph))
                # A pattern that calls an op may need the rules to have lifted that one.
                plain, on_ops = (
                    Patterns([s for s in shapes if s.calls_an_op == late], aligner) for late in (False, True)
                )
                rewrite(editor, (plain.lift_pattern,), report, backwards=True, firm=True)
                rewrite(editor, rules, report, firm=self.rules is LiftPass.rules)
                rewrite(editor, (on_ops.lift_pattern,), report, backwards=True, firm=True)
                for output in graph.find_nodes(op="output"):
                    output.meta[LIFTING_FINISHED] = not report.at_limit
                share_tables(graph, report)
