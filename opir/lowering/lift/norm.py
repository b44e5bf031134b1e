"""Rules that lift RMS norms."""

import functools
from typing import Any

import torch
from torch.fx import Node

from opir import _torch
from opir.ir import Reject, ops
from opir.ir.dtypes import FLOATS
from opir.lowering.canonical import Match, canonical, dtype, only_reader, operands_of, other_operand, written_as
from opir.lowering.nodes import number, same_shape, tensor, value
from opir.lowering.rewrite import Replace


def lift_written_norm(node: Node) -> Replace | Reject | None:
    """`x * rsqrt(mean(x ** 2) + eps)`, with the casts and the weight around it."""
    if written_as(node) not in ("mul", "div"):
        return None
    match = Match(node)
    found = _scaled_by_inverse_root(node, match)
    if found is None:
        return None
    scaled, radicand = found
    mean, epsilon = radicand, 0.0
    if terms := match.take(radicand, "add"):
        mean, epsilon = terms if canonical(terms[0])[0] in ("mean", "div") else terms[::-1]
    total, count = match.take(mean, "div") or (mean, None)
    reduced = match.take(total, "mean" if count is None else "sum")
    power = match.take(reduced[0], "pow") if reduced else None
    if reduced is None or power is None:
        return None
    (_, dims, keepdim), (base, exponent) = reduced, power
    x = match.before_widening(base)
    if match.before_widening(scaled) is not x:
        return None

    if number(exponent) != 2:
        return Reject(f"the exponent is {value(exponent)}, not 2")
    if dims != -1 or not keepdim:
        return Reject("the mean is not over the last dimension alone, with keepdim")
    if count is not None and (tensor(count) is not None or not _torch.certainly(value(count) == value(x).shape[-1])):
        return Reject("the sum is not divided by the width")
    if number(epsilon) is None:
        return Reject("epsilon is not a number")
    if dtype(base) != torch.float32:
        return Reject(f"the statistics are computed in {dtype(base)}, and rms_norm computes them in float32")
    statistics = [taken for taken in match.nodes[1:] if canonical(taken)[0] != "cast"]
    if any(len(taken.users) > 1 for taken in statistics):
        return Reject("the statistics are also read elsewhere")
    return _with_weight(match, node, x, base, number(epsilon))


def _scaled_by_inverse_root(node: Node, match: Match) -> tuple[Node, Node] | None:
    """`(x, v)`, if `node` is `x / sqrt(v)` in some spelling."""
    kind, *operands = canonical(node)
    for x, factor in (operands, operands[::-1]) if kind == "mul" else [operands] if kind == "div" else ():
        for steps in (("rsqrt",), ("reciprocal", "sqrt")) if kind == "mul" else (("sqrt",),):
            trial, inner = Match(), [factor]
            for step in steps:
                inner = inner and (trial.take(inner[0], step) or [])
            if inner and tensor(x) is not None:
                match.nodes += trial.nodes
                return x, inner[0]
    return None


def _with_weight(match: Match, normed: Node, x: Node, widened: Node, epsilon: float | None) -> Replace:
    """Extend the match over as much of what follows as one call of `rms_norm` rounds in the same way."""
    chain, weights = [normed], dict[int, Node]()
    while (reader := only_reader(chain[-1])) is not None:
        factor = other_operand(reader, "mul", chain[-1])
        if canonical(reader) != ("cast", chain[-1]):
            if weights or tensor(factor) is None or not _is_one_row(value(factor).shape, value(x).shape):
                break
            if dtype(factor) not in FLOATS:
                break
            weights[len(chain)] = factor
        chain.append(reader)

    # The longest start of the chain that stays in fp32 or x's dtype, and ends in x's dtype.
    fitting = next((n for n, link in enumerate(chain) if dtype(link) not in (torch.float32, dtype(x))), len(chain))
    ends = [n for n in range(fitting) if dtype(chain[n]) == dtype(x)]
    if not ends:
        x, ends = widened, [fitting - 1]
    end = ends[-1]
    match.nodes += chain[: end + 1]
    weight, options = None, dict[str, Any]()
    for place, factor in weights.items():
        if place <= end:
            in_fp32 = dtype(x) == torch.float32 or all(dtype(link) == torch.float32 for link in chain[:place])
            weight, options = _weight(match, factor, in_fp32, dtype(x))

    def build(x: Any, weight: Any) -> Any:
        vector = weight if weight is None or value(weight.node).dim() == 1 else weight.flatten()
        return ops.rms_norm(x, vector, epsilon, **options)

    return Replace(match.nodes, [chain[end]], build, (x, weight))


def _is_one_row(shape: torch.Size, rows: torch.Size) -> bool:
    return len(shape) <= len(rows) and same_shape(shape, (*[1] * (len(shape) - 1), rows[-1]))


def _weight(match: Match, weight: Node, in_fp32: bool, x_dtype: torch.dtype | None) -> tuple[Node, dict[str, Any]]:
    """The tensor behind `weight`, and the options that make `rms_norm` multiply by the same values."""
    offset = 0.0
    kind, *terms = canonical(weight)
    if kind == "add" and (dtype(weight) == torch.float32 or not in_fp32):
        for inner, added in (terms, terms[::-1]):
            if dtype(inner) == dtype(weight) and tensor(added) is None and (found := number(added)) is not None:
                match.nodes.append(weight)
                weight, offset = inner, float(found)
                break
    stored = match.before_widening(weight) if in_fp32 else weight
    # For fp32 rows the option changes only the dtype in which the offset is added.
    needed = in_fp32 and (x_dtype != torch.float32 or dtype(stored) != torch.float32)
    return stored, {"weight_offset": offset, "multiply_in_fp32": needed}


def lift_builtin_norm(node: Node) -> Replace | Reject | None:
    """`F.rms_norm` and `nn.RMSNorm`, which round once."""
    if (operands := operands_of(node, "rms_norm")) is None:
        return None
    x, shape, weight, epsilon = operands
    if not isinstance(shape, list | tuple) or len(shape) != 1:
        return Reject("it normalises over more than the last dimension")
    if dtype(x) not in FLOATS:
        return Reject(f"the input is {dtype(x)}")
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else number(epsilon)
    return Replace([], [node], functools.partial(ops.rms_norm, multiply_in_fp32=True), (x, weight, epsilon))
