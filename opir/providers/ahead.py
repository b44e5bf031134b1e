"""Building a graph's kernels side by side, before their first launch."""

import logging
from collections.abc import Sequence
from typing import Any

from opir import _torch
from opir.dispatch.arguments import Args, tensors_in
from opir.dispatch.impl import NATIVE
from opir.dispatch.state import STATE
from opir.ir import Op, registry
from opir.ir.fused import FusedOp
from opir.providers import background
from opir.providers.skeletons.provider import has_real_sizes

log = logging.getLogger(__name__)


def build_ahead(op: Op, providers: Sequence[str], args: Args, in_place: bool) -> None:
    """Start to compile the kernels that will serve this call on aligned tensors, and return without waiting.

    `args` are the op's complete arguments, with fake tensors. `providers` are the candidates in order. With
    `in_place`, the call is `op.inplace`. This never raises: what is wrong shows at the real launch.
    """
    try:
        # Planning a user's op would run the user's code.
        if has_real_sizes(args) and all(t.is_cuda for t in tensors_in(args)) and not registry.has_users_code(op):
            with _torch.unobserved(), _torch.quiet_fakes(), _torch.faking(args):
                _prepare(op, providers, args, in_place)
    except Exception:
        log.debug("The kernels of %s are left to their first launch.", op.name, exc_info=True)


def _prepare(op: Op, providers: Sequence[str], args: Args, in_place: bool) -> None:
    for name in providers:
        impl = op.impls[name]
        if impl.kernels is None:
            # Where native comes first, it is compiled into the graph, and its members launch nothing.
            if name == NATIVE != providers[0] and isinstance(op, FusedOp) and op.order(STATE.priorities).divisible:
                op.evaluate(args, _prepare_member)
            return
        if impl.accepts(args):
            targets = op._inplace_places if in_place else None
            before = background.AHEAD.set(True)
            try:
                if impl.runner(args, targets) is None:  # the results are then copied
                    impl.runner(args)
            finally:
                background.AHEAD.reset(before)
            return


def _prepare_member(member: Op, args: Args) -> Any:
    _prepare(member, [impl.provider for impl in member.order(STATE.priorities).impls], args, in_place=False)
    return member.fake(args)
