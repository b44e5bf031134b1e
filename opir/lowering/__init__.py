"""Graph to graph: lift plain PyTorch to ops, fuse them, pick their providers, and record why."""

from opir.lowering.counters import CounterPass
from opir.lowering.extra import register_pass
from opir.lowering.fusion import ActivationQuantFusionPass, FusionPass, LaunchFusionPass
from opir.lowering.lift import LiftPass
from opir.lowering.lower import LoweringPass
from opir.lowering.noop import NoOpEliminationPass
from opir.lowering.report import Report
from opir.lowering.rewrite import Pass, Replace, RewritePass
from opir.lowering.splits import ScatterSplitReplacementPass, SplitCoalescingPass
from opir.lowering.writes import WriteForwardingPass

__all__ = [
    "ActivationQuantFusionPass",
    "CounterPass",
    "FusionPass",
    "LaunchFusionPass",
    "LiftPass",
    "LoweringPass",
    "NoOpEliminationPass",
    "Pass",
    "Replace",
    "Report",
    "RewritePass",
    "ScatterSplitReplacementPass",
    "SplitCoalescingPass",
    "WriteForwardingPass",
    "register_pass",
]
