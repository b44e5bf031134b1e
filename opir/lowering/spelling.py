"""The many ways to write one operation, reduced to one: method or function, `x * x` or `x.pow(2)`, any cast."""

import functools
from typing import Any

import torch
from torch.fx import Node

from opir.lowering.effects import function_name
from opir.lowering.nodes import number, tensor

_SYNONYMS = {
    "multiply": "mul",
    "rmul": "mul",
    "radd": "add",
    "truediv": "div",
    "divide": "div",
    "true_divide": "div",
    "subtract": "sub",
    "negative": "neg",
    "concat": "cat",
    "concatenate": "cat",
    "mm": "matmul",
    "scaled_dot_product_attention": "attention",
    **dict.fromkeys(("to", "float", "half", "bfloat16", "type", "type_as", "to_copy"), "cast"),
}
_REQUIRED = object()
# For each kind, the parameters after the first, with their defaults. A call with any other is something else.
_PARAMETERS: dict[str, dict[str, Any]] = {
    **{kind: {} for kind in ("rsqrt", "sqrt", "reciprocal", "square", "sigmoid", "tanh", "neg")},
    **{kind: {"other": _REQUIRED} for kind in ("add", "sub", "mul", "div", "matmul")},
    **{kind: {"dim": 0} for kind in ("cat", "stack")},
    **{kind: {"dim": None, "keepdim": False} for kind in ("mean", "sum")},
    "pow": {"exponent": _REQUIRED},
    "silu": {"inplace": False},
    "gelu": {"approximate": "none"},
    "rms_norm": {"normalized_shape": _REQUIRED, "weight": None, "eps": None},
    "linear": {"weight": _REQUIRED, "bias": None},
    "repeat_interleave": {"repeats": _REQUIRED, "dim": None, "output_size": None},
    "attention": {
        "key": _REQUIRED,
        "value": _REQUIRED,
        "attn_mask": None,
        "dropout_p": 0.0,
        "is_causal": False,
        "scale": None,
        "enable_gqa": False,
    },
}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "mat2": "other", "tensors": "input", "query": "input"}
_COMMUTATIVE = ("add", "mul")


def spell(node: Any) -> tuple[Any, ...]:
    """`(kind, *operands)`, or `(None,)` for a node of no known kind."""
    kind = _kind(function_name(node)) if isinstance(node, Node) else None
    if kind is None or tensor(node) is None:
        return (None,)
    given = {_KEYWORDS.get(key, key): operand for key, operand in node.kwargs.items()}
    first, *rest = node.args or (given.pop("input", None),)
    if kind == "cast":
        source, result = tensor(first), tensor(node)
        return (
            ("cast", first) if source is not None and result is not None and source.device == result.device else (None,)
        )
    parameters = _PARAMETERS[kind]
    if len(rest) > len(parameters) or not given.keys() <= parameters.keys():
        return (None,)
    rest += [given.get(key, default) for key, default in list(parameters.items())[len(rest) :]]
    if kind == "square" or (kind == "mul" and rest[0] is first):
        return ("pow", first, 2)
    if kind == "mul":
        for factor, other in ((first, rest[0]), (rest[0], first)):
            if isinstance(factor, int | float) and factor == -1 and dtype(other) == dtype(node):
                return ("neg", other)
    if kind == "pow" and (root := {-0.5: "rsqrt", 0.5: "sqrt"}.get(number(rest[0]) or 0)):
        return (root, first)
    if kind == "div" and tensor(first) is None and number(first) == 1:
        return ("reciprocal", rest[0])
    if kind == "silu":
        return (None,) if rest[0] else ("silu", first)
    return (kind, first, *rest)


@functools.cache
def _kind(name: str | None) -> str | None:
    if name is None or (name.endswith("_") and not name.endswith("__")):
        return None
    kind = _SYNONYMS.get(name.strip("_"), name.strip("_"))
    return kind if kind == "cast" or kind in _PARAMETERS else None


class Match:
    """Walks a candidate piece of graph, and remembers the nodes that it took."""

    def __init__(self, *nodes: Node) -> None:
        self.nodes = list(nodes)

    def take(self, node: Any, *kinds: str) -> list[Any] | None:
        """The operands of `node`, if it is of one of these kinds."""
        kind, *operands = spell(node)
        if kind not in kinds:
            return None
        self.nodes.append(node)
        return operands

    def before_widening(self, node: Node) -> Node:
        """`node`, or what it was cast from without loss."""
        while (source := widened(node)) is not None:
            self.nodes.append(node)
            node = source
        return node

    def fits(self, node: Any, pattern: Any, found: dict[str, Any]) -> bool:
        """Match `(kind, *patterns)`, a number, or a name that `found` binds to one operand throughout."""
        if isinstance(pattern, str):
            return found.setdefault(pattern, node) is node
        if not isinstance(pattern, tuple):
            actual = number(node)
            return actual is not None and abs(actual - pattern) <= 1e-7 * abs(pattern)
        kind, *operands = spell(node)
        if kind != pattern[0]:
            return False
        for order in (operands, operands[::-1]) if kind in _COMMUTATIVE else (operands,):
            trial, bound = Match(node), dict(found)
            if all(trial.fits(operand, part, bound) for operand, part in zip(order, pattern[1:], strict=True)):
                self.nodes += trial.nodes
                found.update(bound)
                return True
        return False


HALVES = (torch.float16, torch.bfloat16)
LIFTED_DTYPES = (*HALVES, torch.float32)


def dtype(node: Any) -> torch.dtype | None:
    found = tensor(node)
    return None if found is None else found.dtype


def holds(wide: torch.dtype | None, narrow: torch.dtype | None) -> bool:
    """Is every value of `narrow` one of `wide` too?"""
    return wide == narrow or (narrow in HALVES and wide == torch.float32)


def widened(node: Any) -> Node | None:
    """What `node` is a cast of, if the cast loses nothing."""
    kind, *operands = spell(node)
    return operands[0] if kind == "cast" and holds(dtype(node), dtype(operands[0])) else None


def only_reader(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def other_operand(node: Node | None, kind: str, known: Node) -> Any:
    """What `node` adds to or multiplies `known` with; None if it does something else."""
    actual, *operands = spell(node)
    return operands[operands[0] is known] if actual == kind and any(o is known for o in operands) else None
