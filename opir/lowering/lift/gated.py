"""The rule that lifts gated activations."""

import functools
import math
from typing import Any

from torch.fx import Node

from opir.ir import Reject, ops
from opir.lowering.effects import function_name, written
from opir.lowering.nodes import same_shape, tensor, value
from opir.lowering.rewrite import Replace
from opir.lowering.spelling import LIFTED_DTYPES, Match, dtype, spell

_CUBIC = ("add", "gate", ("mul", 0.044715, ("pow", "gate", 3)))
_ONE_PLUS_TANH = ("add", 1, ("tanh", ("mul", math.sqrt(2 / math.pi), _CUBIC)))
_TANH_GELU = functools.partial(ops.gelu_and_mul, approximate="tanh")
_ACTIVATIONS: list[tuple[Any, Any]] = [
    (("silu", "gate"), ops.silu_and_mul),
    (("mul", "gate", ("sigmoid", "gate")), ops.silu_and_mul),
    (("gelu", "gate", "approximate"), ops.gelu_and_mul),
    (("mul", ("mul", 0.5, "gate"), _ONE_PLUS_TANH), _TANH_GELU),
]


def lift_gated_activation(node: Node) -> Replace | Reject | None:
    """`activation(gate) * up`, in either order."""
    if spell(node)[0] != "mul":
        return None
    for activation, op in _ACTIVATIONS:
        match, found = Match(), dict[str, Any]()
        if not match.fits(node, ("mul", activation, "up"), found) or tensor(found["up"]) is None:
            continue
        gate, up = found.pop("gate"), found.pop("up")
        if dtype(gate) != dtype(up) or not same_shape(value(gate).shape, value(up).shape):
            return Reject("the gate and the other factor differ in shape or dtype")
        if dtype(gate) not in LIFTED_DTYPES:
            return Reject(f"the gate is {dtype(gate)}")
        if any(len(taken.users) > 1 for taken in match.nodes if taken is not node):
            return Reject("the activation is also read elsewhere")
        return Replace(match.nodes, [node], functools.partial(op, **found), (gate, up))
    if any(function_name(factor) == "silu" and written(factor) for factor in node.all_input_nodes):
        return Reject("the activation is in place")
    return None
