"""Joining ops into launches around a `linear` or an `attention`.

Whether that pays depends on the sizes, so these rules ask the providers, and join only what a kernel takes whole.
"""

from collections.abc import Sequence

from torch import fx

from opir.lowering.launches.attention import AttentionRules
from opir.lowering.launches.linear import LinearRules
from opir.lowering.report import Report
from opir.lowering.rewrite import Pass, rewrite
from opir.lowering.selection import PrioritySource


class LaunchFusionPass(Pass):
    """Joins sibling linears with the norm before and the stages after; and attention with rotary and cache writes."""

    def __init__(self, *, _source: PrioritySource | None = None) -> None:
        self._source = _source or PrioritySource()

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        with self._source.selecting() as selector:
            linear, attention = LinearRules(selector), AttentionRules(selector)
            for graph in graphs:
                rewrite(graph, (linear.lift_add, linear.rejoin_halves, attention.join_cache_writes), report)
                rewrite(graph, (attention.transpose_first,), report)
                rewrite(graph, (linear.join_linears, attention.join_attention), report)
