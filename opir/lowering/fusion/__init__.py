"""Fusion: ops become groups, as their roles allow. Each pass here is the one driver with some of the rules."""

import itertools
from collections.abc import Iterator, Sequence

from torch import fx
from torch.fx import Node

from opir.ir import Op, Reject
from opir.lowering.edit import Editor
from opir.lowering.fusion.attention import AttentionRules
from opir.lowering.fusion.mixtures import MixtureRules
from opir.lowering.fusion.products import ProductRules
from opir.lowering.fusion.recurrence import RecurrenceRules
from opir.lowering.fusion.rows import CheapOps, join_epilogue, share_quantisation
from opir.lowering.report import Report
from opir.lowering.rewrite import Replace, RewritePass, Rule, rewrite
from opir.lowering.selection import PrioritySource, Selector
from opir.lowering.writes import WriteForwardingPass


class _Driver(RewritePass):
    """Applies each round of rules until it has nothing left to do, and then the next."""

    _source: PrioritySource | None = None

    def _rounds(self, selector: Selector) -> Iterator[Sequence[Rule]]:
        yield self.rules

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        with (self._source or PrioritySource()).selecting() as selector:
            for editor, rules in itertools.product(map(Editor, graphs), self._rounds(selector)):
                rewrite(editor, rules, report, firm=rules is not self.rules)


class FusionPass(_Driver):
    """Joins each quantisation, rotary or other epilogue to the rowwise ops that feed it."""

    def __init__(self) -> None:
        self.rules = (self.fuse_epilogue,)

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        WriteForwardingPass().run(graphs, report)
        super().run(graphs, report)

    def _rounds(self, selector: Selector) -> Iterator[Sequence[Rule]]:
        yield from ((share_quantisation,), self.rules)

    def wants(self, producer: Op, epilogue: Op) -> bool:
        """Override this to fuse only some pairs."""
        return True

    def fuse_epilogue(self, node: Node) -> Replace | Reject | None:
        return join_epilogue(node, self.wants)


class ActivationQuantFusionPass(FusionPass):
    """`FusionPass` for an elementwise op, such as a gated activation, and a quantisation alone."""

    def wants(self, producer: Op, epilogue: Op) -> bool:
        return bool(producer.rowwise and producer.rowwise.span == 1 and epilogue.rowwise and epilogue.rowwise.quantises)


class LaunchFusionPass(_Driver):
    """Joins sibling products, attention and recurrences with the ops and the cache writes around them.

    Whether that pays depends on the sizes, so it asks the providers, and joins only what a kernel takes whole.
    """

    def __init__(self, *, _source: PrioritySource | None = None) -> None:
        self._source = _source or PrioritySource()

    def _rounds(self, selector: Selector) -> Iterator[Sequence[Rule]]:
        cheap = CheapOps(selector)
        products, attention = ProductRules(selector, cheap), AttentionRules(selector)
        mixtures = MixtureRules(selector)
        yield cheap.join_before_reduction, products.rejoin_halves, mixtures.take_apart, attention.join_cache_writes
        yield (products.join_inner_products,)
        yield products.join_products, attention.join_attention, RecurrenceRules(selector).join_recurrence
        yield mixtures.join_router, attention.join_paged_write
