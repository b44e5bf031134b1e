"""The rule that lifts linear layers."""

from typing import Any

from torch.fx import Node

from opir.ir import Reject, ops
from opir.lowering.effects import function_name
from opir.lowering.nodes import same_shape, tensor, value
from opir.lowering.rewrite import Replace
from opir.lowering.spelling import LIFTED_DTYPES, dtype, spell
from opir.lowering.views import permutation


def lift_linear(node: Node) -> Replace | Reject | None:
    """`F.linear(x, weight, bias)` and `x @ weight.T`."""
    kind, *operands = spell(node)
    if kind == "linear":
        covers, (x, weight, bias) = [], operands
    elif kind == "matmul" and _transposes_matrix(operands[1]):
        covers, x, weight, bias = operands[1:], operands[0], operands[1].args[0], None
    else:
        return None
    if reason := product_obstacle(node, x, weight, bias):
        return Reject(reason)
    if value(weight).dim() != 2:
        return Reject("the weight is not a matrix")
    if bias is not None and not same_shape(value(bias).shape, value(weight).shape[:1]):
        return Reject("the bias is not a vector with a value for each output")
    return Replace(covers, [node], ops.linear, (x, weight, bias))


def product_obstacle(node: Node, *operands: Node | None) -> str | None:
    """Why a call that multiplies matrices had better stay PyTorch's."""
    if value(node).requires_grad:
        return "a gradient is needed, and the op's backward would compute the products again"
    if any(operand is not None and dtype(operand) != dtype(node) for operand in operands):
        return f"autocast casts an input to {dtype(node)}"
    return None if dtype(node) in LIFTED_DTYPES else f"the inputs are {dtype(node)}"


def _transposes_matrix(node: Any) -> bool:
    if tensor(node) is None or value(node).dim() != 2 or not node.args:
        return False
    if node.target is getattr:
        return node.args[1] in ("T", "mT")
    return function_name(node) in ("t", "numpy_T", "mT") or permutation(node) == [1, 0]
