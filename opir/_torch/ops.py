"""Torch ops: their schemas and names, and the graph nodes that call them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import fx

OpOverload = torch._ops.OpOverload
OpOverloadPacket = torch._ops.OpOverloadPacket


def autograd_kernel(op: OpOverload, backward: Callable[..., Any], setup_context: Callable[..., Any]) -> Any:
    """What `torch.library.register_autograd` would register: a function of the dispatch keys and the arguments."""
    from torch._library import autograd

    return autograd.make_autograd_impl(op, autograd.Info(backward, setup_context))


def schemas_of(op: OpOverload | OpOverloadPacket) -> list[torch.FunctionSchema]:
    return [op._schema] if isinstance(op, OpOverload) else list(op._schemas.values())


def op_name(op: Any) -> str | None:
    """`namespace::name` of an overload, a packet or a `torch.library.custom_op`; None for anything else."""
    if isinstance(op, torch.library.CustomOpDef):
        op = op._opoverload
    if isinstance(op, OpOverload):
        op = op.overloadpacket
    return op._qualified_op_name if isinstance(op, OpOverloadPacket) else None


def runs_a_subgraph(target: Any) -> bool:
    """Is it a higher-order op, such as `cond`, a checkpoint, an autograd function or a user's Triton kernel?"""
    return isinstance(target, torch._ops.HigherOrderOperator)


def all_op_names() -> set[str]:
    return {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}


def argument(node: fx.Node, name: str) -> Any:
    """An argument of an ATen node, whether it came by position, by keyword or by default."""
    place, formal = next((n, a) for n, a in enumerate(node.target._schema.arguments) if a.name == name)  # type: ignore[union-attr]
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, formal.default_value)


def called_op(node: fx.Node) -> Any:
    """The node's target; or, for the wrapper that makes a mutating op functional, that op."""
    return node.args[0] if getattr(node.target, "__name__", "").startswith("auto_functionalized") else node.target


def calls(node: fx.Node, op: Any) -> bool:
    """Does the node call this overload or packet?"""
    target = called_op(node)
    if isinstance(target, OpOverload) and isinstance(op, OpOverload):
        return target is op
    return node.op == "call_function" and getattr(target, "overloadpacket", target) is getattr(op, "overloadpacket", op)
