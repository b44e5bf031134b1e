"""Graph to graph: lift plain PyTorch to ops, pick their providers, and record why."""

from opir.lowering.lift import LiftPass
from opir.lowering.lower import LoweringPass
from opir.lowering.report import Report
from opir.lowering.rewrite import Pass, Replace, RewritePass

__all__ = ["LiftPass", "LoweringPass", "Pass", "Replace", "Report", "RewritePass"]
