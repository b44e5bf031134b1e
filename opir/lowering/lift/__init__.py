"""Lifting: finding ops in plain PyTorch, by structure."""

from collections.abc import Sequence

from torch import fx

from opir.lowering.lift.attention import attention_rules, drop_repeated_heads
from opir.lowering.lift.gated import lift_gated_activation
from opir.lowering.lift.linear import lift_linear
from opir.lowering.lift.norm import lift_builtin_norm, lift_residual_add, lift_written_norm
from opir.lowering.lift.rotary import lift_rotary
from opir.lowering.lift.tables import share_tables
from opir.lowering.report import Report
from opir.lowering.rewrite import RewritePass, rewrite
from opir.lowering.selection import PrioritySource
from opir.lowering.views import read_sizes_from_inputs


class LiftPass(RewritePass):
    """Replaces RMS norms, the residual add before them, gated activations, linears, rotary and attention with ops."""

    rules = (
        lift_written_norm,
        lift_builtin_norm,
        lift_residual_add,
        lift_gated_activation,
        lift_linear,
        lift_rotary,
        drop_repeated_heads,
    )

    _source: PrioritySource | None = None

    def __init__(self, *, _source: PrioritySource | None = None) -> None:
        self._source = _source

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        rules = [*self.rules, *attention_rules(graphs)]
        # A strict list is about the ops that a model calls, and must not fail on its plain PyTorch.
        with (self._source or PrioritySource()).selecting() as selector:
            for graph in graphs:
                read_sizes_from_inputs(graph)
                rewrite(graph, rules, report, selector.require_provider)
                share_tables(graph, report)
