"""Reading a graph's nodes: their example values, their source lines, and the op calls among them."""

import functools
import operator
import re
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from opir import _torch, errors
from opir.ir import Op, registry
from opir.ir.signature import Args, tensors_in

_LIBRARIES = tuple(f"{Path(module.__file__ or '').parent}/" for module in (torch, errors))


def value(node: Any) -> Any:
    """The fake value of a node, in a Dynamo graph or an ATen one. Anything else is its own value."""
    return node.meta.get("example_value", node.meta.get("val")) if isinstance(node, Node) else node


def value_key(node: Node) -> str:
    """Where in `meta` the nodes of its graph keep their values."""
    return "example_value" if "example_value" in node.meta else "val"


def described(args: Any) -> str:
    """Equal for fake arguments that an op and its providers cannot tell apart."""

    def facts(arg: Any) -> Any:
        if isinstance(arg, Tensor):
            return arg.shape, arg.stride(), arg.storage_offset(), arg.dtype, arg.device, arg.requires_grad
        return [facts(item) for item in arg] if isinstance(arg, list | tuple) else arg

    return repr(facts(args))


def evaluate(target: Any, args: Any, kwargs: Any) -> Any:
    """The fake value of a call of this function or method."""
    values, keywords = map_arg((args, kwargs), value)
    with _torch.faking(values):
        return target(*values, **keywords) if callable(target) else getattr(values[0], target)(*values[1:], **keywords)


def tensor(node: Any) -> Tensor | None:
    found = value(node)
    return found if isinstance(found, Tensor) else None


def needs_gradient(node: Node) -> bool:
    return any(result.requires_grad for result in tensors_in([value(node)]))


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
    return _own_line(node.meta.get("stack_trace") or "")


@functools.lru_cache(1024)
def _own_line(stack_trace: str) -> str:
    frames = re.findall(r'File "([^"]+)", line (\d+)', stack_trace)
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

    @classmethod
    def with_first_output(cls, node: Any) -> "Call | None":
        """The call whose first output `node` is."""
        picked = isinstance(node, Node) and node.target is operator.getitem and node.args[1] == 0
        call = cls.of(node.args[0] if picked else node)
        return call if call and call.op.signature.returns_tuple == picked else None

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
