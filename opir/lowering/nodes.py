"""Reading a graph's nodes: their example values, their source lines, and the op calls among them."""

import operator
import re
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from opir import _torch
from opir.ir import Op, registry
from opir.ir.signature import Args

_LIBRARIES = tuple(f"{Path(module.__file__ or '').parent}/" for module in (torch, _torch))


def value(node: Any) -> Any:
    """The fake value of a node, in a Dynamo graph or an ATen one. Anything else is its own value."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else node


def evaluate(target: Any, args: Any, kwargs: Any) -> Any:
    """The fake value of a call of this function or method."""
    values, keywords = map_arg((args, kwargs), value)
    with _torch.faking(values):
        return target(*values, **keywords) if callable(target) else getattr(values[0], target)(*values[1:], **keywords)


def tensor(node: Any) -> Tensor | None:
    found = value(node)
    return found if isinstance(found, Tensor) else None


def number(node: Any) -> float | None:
    """The number that an operand stands for. A symbolic one, as `eps` becomes under `dynamic=True`, gets guarded."""
    found = value(node)
    if isinstance(found, torch.SymFloat | torch.SymInt) and _torch.has_value(found):
        return _torch.specialise(found)
    return found if isinstance(found, int | float) else None


def same_shape(a: Any, b: Any) -> bool:
    """Are two shapes equal for every value of their symbolic sizes?"""
    return len(a) == len(b) and all(_torch.certainly(m == n) for m, n in zip(a, b, strict=True))


def source_line(node: Node) -> str:
    """`file:line` of the innermost frame that belongs to neither PyTorch nor opir."""
    frames = re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or "")
    own = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return ":".join(own[-1]) if own else "unknown"


@attrs.frozen
class Call:
    """A node that calls an opir op, with every argument in place."""

    node: Node
    op: Op
    args: Args

    @classmethod
    def of(cls, node: Any) -> "Call | None":
        op = registry.op_of(node.target) if isinstance(node, Node) and node.op == "call_function" else None
        return cls(node, op, op.signature.complete(node.args, node.kwargs)) if op else None

    def __getitem__(self, name: str) -> Any:
        return self.args[self.op.signature.names.index(name)]

    def values(self) -> Args:
        """The arguments as fake tensors and numbers."""

        def of(node: Node) -> Any:
            return number(node) if isinstance(value(node), torch.SymFloat) else _torch.awaited(value(node))

        return tuple(map_arg(self.args, of))

    def outputs(self) -> list[tuple[int, Node]]:
        """The nodes that hold the op's outputs, each with the output's number."""
        if not self.op.signature.returns_tuple:
            return [(0, self.node)]
        return [(user.args[1], user) for user in self.node.users if user.target is operator.getitem]  # type: ignore[misc]
