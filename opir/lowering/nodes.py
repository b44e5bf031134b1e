"""Reading a graph's nodes: their example values, their source lines, and the op calls among them."""

import bisect
import functools
import operator
import re
import struct
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg

from opir import _torch, errors
from opir.dispatch.arguments import Args, tensors_in
from opir.ir import Op, registry

_LIBRARIES = tuple(f"{Path(module.__file__ or '').parent}/" for module in (torch, errors))
_PLAIN = (type(None), bool, int, str, torch.dtype, torch.device, torch.layout, torch.memory_format)


def value(node: Any) -> Any:
    """The fake value of a node, in a Dynamo graph or an ATen one. Anything else is its own value."""
    if not isinstance(node, Node):
        return node
    return node.meta["example_value"] if "example_value" in node.meta else node.meta.get("val")


def value_key(node: Node) -> str:
    """Where in `meta` the nodes of its graph keep their values."""
    return "example_value" if "example_value" in node.meta else "val"


def attribute(node: Node) -> Any:
    """What a `get_attr` node fetches."""
    return operator.attrgetter(str(node.target))(node.graph.owning_module)


def subgraphs(node: Node) -> list[Graph]:
    """The graphs that a higher-order op, such as `cond` or a checkpoint, is given to run."""
    held = [attribute(source) for source in node.all_input_nodes if source.op == "get_attr"]
    return [module.graph for module in held if isinstance(module, GraphModule)]


def graph_modules(root: GraphModule) -> list[GraphModule]:
    """The module and those within it. Checkpointed regions and the branches of `cond` are graphs of their own."""
    return [module for module in root.modules() if isinstance(module, GraphModule)]


class Identity:
    """A key that equals another only for the very same object, which it keeps alive."""

    __slots__ = ("item",)

    def __init__(self, item: Any) -> None:
        self.item = item

    def __hash__(self) -> int:
        return id(self.item)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and other.item is self.item


def described(args: Any) -> Any:
    """A key that is equal only for arguments that traced code cannot tell apart.

    Fake tensors are compared by their layout and by which of them share memory, numbers by type and bits, and
    anything that the key cannot see into by identity.
    """
    memories: dict[int, int] = {}

    def key(arg: Any) -> Any:
        kind = type(arg)
        if kind in _PLAIN:
            return kind, arg
        if isinstance(arg, Tensor) and _torch.is_plain_fake(arg):
            memory = memories.setdefault(_torch.storage_id(arg), len(memories))
            sizes = (*arg.shape, *arg.stride(), arg.storage_offset())
            layout = tuple([n if type(n) is int else key(n)[1] for n in sizes]), key(_torch.known_values(arg))
            return Tensor, memory, layout, arg.dtype, arg.device, arg.requires_grad, arg.is_conj(), arg.is_neg()
        if kind is float:
            return kind, struct.pack("d", arg)
        if isinstance(arg, torch.SymInt | torch.SymFloat | torch.SymBool):
            term = _torch.expression(arg)
            return (int, int(term)) if kind is torch.SymInt and term.is_Integer else (kind, term)
        if isinstance(arg, list | tuple):
            return isinstance(arg, list), *map(key, arg)
        if isinstance(arg, dict):
            return dict, *map(key, arg.items())
        if kind is slice:
            return kind, key((arg.start, arg.stop, arg.step))
        return Identity(arg)

    return key(args)


def call_target(target: Any, args: Any, kwargs: Any) -> Any:
    """Call a node's target, which is a function or the name of a method of the first argument."""
    return target(*args, **kwargs) if callable(target) else getattr(args[0], target)(*args[1:], **kwargs)


def evaluate(target: Any, args: Any, kwargs: Any) -> Any:
    """The fake value of a call of this function or method."""
    values, keywords = map_arg((args, kwargs), value)
    with _torch.faking(values):
        return call_target(target, values, keywords)


def tensor(node: Any) -> Tensor | None:
    found = value(node)
    return found if isinstance(found, Tensor) else None


def readers_around(source: Node, node: Node) -> tuple[list[Node], list[Node]]:
    """The readers of `source` before `node`, and those from `node` on, in graph order."""
    readers = sorted(source.users)
    place = bisect.bisect_left(readers, node)
    return readers[:place], readers[place:]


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


def shape_text(held: Tensor) -> str:
    """A tensor's dtype and shape as reports give them, such as `bfloat16[1, 64]`."""
    return f"{str(held.dtype).removeprefix('torch.')}{list(held.shape)}"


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
    covers: tuple[Node, ...] = ()
    """For a call that the graph still spells out, the nodes that do so."""

    @classmethod
    def of(cls, node: Any) -> "Call | None":
        op = registry.op_of(node.target) if isinstance(node, Node) and node.op == "call_function" else None
        return cls(node, op, op.signature.complete(node.args, node.kwargs)) if op else None

    @classmethod
    def with_output(cls, node: Any) -> "Call | None":
        """The call that `node` is an output of."""
        picked = isinstance(node, Node) and node.target is operator.getitem
        call = cls.of(node.args[0] if picked else node)
        return call if call and call.op.signature.returns_tuple == picked else None

    @classmethod
    def with_first_output(cls, node: Any) -> "Call | None":
        call = cls.with_output(node)
        return call if call and (call.node is node or node.args[1] == 0) else None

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
