"""The dense products that finish a packed format's, once the weight is unpacked. They have the names of its ops."""

import functools
from typing import Any

from torch import Tensor

from opir.dispatch.impl import NATIVE
from opir.dispatch.selection import Order
from opir.ir import Op, ops
from opir.ir.ops.experts import gate_first


@functools.cache
def _order(op: Op) -> Order:
    """Priorities have chosen `cuda` for the whole call, so they have no say in its parts."""
    return Order(op, [op.impls[name] for name in ("triton", NATIVE) if name in op.impls])


def _call(op: Op, *given: Any) -> Tensor:
    args, key, _ = op.signature.describe_all(*given)
    return _order(op).route(args, key).run(args)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _call(ops.linear, x, weight, bias)


def experts_up(x: Tensor, indices: Tensor, weight: Tensor, bias: Tensor | None, interleaved: bool) -> Tensor:
    rows, chosen = (x.flatten(0, 1), indices.reshape(-1, 1)) if x.dim() == 3 else (x, indices)
    # The grouped product takes interleaved outputs only together with their activation.
    sums = _call(ops.experts_up, rows, chosen, weight, bias).flatten(0, 1)
    return (gate_first(sums) if interleaved else sums).view(*indices.shape, weight.shape[1])


def experts_down(x: Tensor, indices: Tensor, routing_weights: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _call(ops.experts_down, x, indices, routing_weights, weight, bias)
