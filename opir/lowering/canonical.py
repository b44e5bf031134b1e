"""The canonical form, which reduces the many ways to write one operation to one.

A method and its function are the same, as are `x * x` and `x.pow(2)`, and all the ways to cast.
"""

import functools
import inspect
from typing import Any

import torch
from torch.fx import Node

from opir import _torch
from opir.ir.dtypes import HALVES
from opir.lowering.effects import function_name, is_unknown, signature_of
from opir.lowering.nodes import Call, number, tensor, value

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
    "clip": "clamp",
    "scaled_dot_product_attention": "attention",
    **dict.fromkeys(("to", "float", "half", "bfloat16", "type", "type_as", "to_copy"), "cast"),
}
_REQUIRED = object()
# The parameters after the first, with their defaults, where ATen's schema does not give them as they are written.
_PARAMETERS: dict[str, dict[str, Any]] = {
    **{kind: {"other": _REQUIRED} for kind in ("add", "sub", "mul", "div", "matmul")},
    **{kind: {"dim": None, "keepdim": False} for kind in ("mean", "sum", "amax")},
    **{kind: {"dim": None, "correction": 1, "keepdim": False} for kind in ("var", "std", "var_mean")},
    **{kind: {"dim": _REQUIRED, "dtype": None} for kind in ("softmax", "log_softmax")},
    "conv1d": {"weight": _REQUIRED, "bias": None, "stride": 1, "padding": 0, "dilation": 1, "groups": 1},
    "dropout": {"p": 0.5, "training": True},
    "masked_fill": {"mask": _REQUIRED, "value": _REQUIRED},
    "max": {"dim": None, "keepdim": False},
    "scatter": {"dim": _REQUIRED, "index": _REQUIRED, "src": _REQUIRED},
    "where": {"self": _REQUIRED, "other": _REQUIRED},
    "pow": {"exponent": _REQUIRED},
    "layer_norm": {"normalized_shape": _REQUIRED, "weight": None, "bias": None, "eps": 1e-5},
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
_KEYWORDS |= {"value": "src", "train": "training"}
COMMUTATIVE = ("add", "mul", "maximum", "minimum")


def canonical(node: Any) -> tuple[Any, ...]:
    """`(kind, *operands)`, which is equal only for calls that compute the same. `(None,)` for any other node.

    The kind is the name of a PyTorch function, or an op. A call with options that are not known here keeps its own
    target as its kind.
    """
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method"):
        return (None,)
    if (name := function_name(node)) is None and (call := Call.of(node)):
        return (call.op, *call.args)
    if (name is None and is_unknown(node)) or not isinstance(value(node), torch.Tensor | tuple | list):
        return (None,)
    kind = _kind(name)
    first, *rest = node.args or (None,)
    if kind == "cast":
        source, result = tensor(first), tensor(node)
        if source is not None and result is not None and source.device == result.device:
            return ("cast", first)
    operands = _operands(node, kind) if kind and kind != "cast" else None
    if kind is None or operands is None:
        if inspect.isfunction(node.target):
            (bound := signature_of(node.target).bind(*node.args, **node.kwargs)).apply_defaults()
            return ((node.target,), *bound.args, *sorted(bound.kwargs.items()))
        return (kind if kind == "getitem" else (node.target,), *node.args, *sorted(node.kwargs.items()))
    first, *rest = operands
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
    return (kind, *operands)


@functools.cache
def _kind(name: str | None) -> str | None:
    if name is None or (name.endswith("_") and not name.endswith("__")):
        return None
    return _SYNONYMS.get(name.strip("_"), name.strip("_"))


def written_as(node: Any) -> str | None:
    """The kind that the node's name gives. It is much quicker than `canonical`, which may find a simpler one."""
    return _kind(function_name(node)) if isinstance(node, Node) else None


def operands_of(node: Any, kind: str) -> list[Any] | None:
    """The canonical operands of a node that is written as a call of this kind. None for any other node."""
    found, *operands = canonical(node) if written_as(node) == kind else (None,)
    return operands if found == kind else None


def _operands(node: Node, kind: str) -> list[Any] | None:
    """A value for each of the kind's parameters. None if the call has others."""
    parameters, args, given = _parameters(kind), list(node.args), dict(node.kwargs)
    if parameters is None:
        return None
    if inspect.isfunction(node.target):  # its parameters may be in another order than ATen's
        named = list(signature_of(node.target).bind(*args, **given).arguments.items())
        args, given = [named[0][1]], {key: v for key, v in named[1:] if key != "_stacklevel"}
    if not given and len(args) == 1 + len(parameters) and "dim" not in parameters and kind != "where":
        return args
    given = {_KEYWORDS.get(key, key) if key not in parameters else key: operand for key, operand in given.items()}
    if given.pop("inplace", False):
        return None
    if kind == "where" and node.op == "call_method" and len(args) > 1:
        args[:2] = args[1], args[0]
    if "correction" in parameters and len(args) > 1 and isinstance(args[1], bool):
        args.insert(1, None)
    if "correction" in parameters and "unbiased" in given:
        given["correction"] = given.pop("unbiased")
    first, *rest = args or (given.pop("input", None),)
    if len(rest) > len(parameters) or not given.keys() <= set(list(parameters)[len(rest) :]):
        return None
    rest += [given.get(key, default) for key, default in list(parameters.items())[len(rest) :]]
    if any(operand is _REQUIRED for operand in rest):
        return None
    return [first, *(_from_the_end(v, node, first) if k == "dim" else v for k, v in zip(parameters, rest, strict=True))]


@functools.cache
def _parameters(kind: str) -> dict[str, Any] | None:
    return _PARAMETERS.get(kind) if kind in _PARAMETERS else _torch.aten_parameters(kind, _REQUIRED)


def _from_the_end(dims: Any, node: Node, first: Any) -> Any:
    """Dimensions as negative numbers, and one alone without its list."""
    listed = list(dims) if isinstance(dims, list | tuple) else [dims]
    ranks = [held.dim() for held in map(tensor, (node, first)) if held is not None]
    if not listed or not ranks or not all(type(dim) is int for dim in listed):
        return dims
    found = [dim - max(ranks) if 0 <= dim < max(ranks) else dim for dim in listed]
    return found if len(found) > 1 else found[0]


class Match:
    """Walks a candidate piece of graph, and remembers the nodes that it took."""

    def __init__(self, *nodes: Node) -> None:
        self.nodes = list(nodes)

    def take(self, node: Any, *kinds: str) -> list[Any] | None:
        """The operands of `node`, if it is of one of these kinds."""
        kind, *operands = canonical(node)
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


def dtype(node: Any) -> torch.dtype | None:
    found = tensor(node)
    return None if found is None else found.dtype


def holds(wide: torch.dtype | None, narrow: torch.dtype | None) -> bool:
    """Is every value of `narrow` one of `wide` too?"""
    return wide == narrow or (narrow in HALVES and wide == torch.float32)


def widened(node: Any) -> Node | None:
    """What `node` is a cast of, if the cast loses nothing."""
    operands = operands_of(node, "cast")
    return operands[0] if operands and holds(dtype(node), dtype(operands[0])) else None


def only_reader(node: Node) -> Node | None:
    return next(iter(node.users)) if len(node.users) == 1 else None


def other_operand(node: Node | None, kind: str, known: Node) -> Any:
    """What `node` adds to or multiplies `known` with; None if it does something else."""
    actual, *operands = canonical(node)
    return operands[operands[0] is known] if actual == kind and any(o is known for o in operands) else None
