"""Lifting: finding ops in plain PyTorch, by structure."""

from opir.lowering.lift.gated import lift_gated_activation
from opir.lowering.lift.norm import lift_builtin_norm, lift_residual_add, lift_written_norm
from opir.lowering.rewrite import RewritePass


class LiftPass(RewritePass):
    """Replaces RMS norms, the residual add before them, and gated activations with ops."""

    rules = (lift_written_norm, lift_builtin_norm, lift_residual_add, lift_gated_activation)
