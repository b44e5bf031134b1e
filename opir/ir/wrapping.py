"""The calls that cannot go straight to a provider, since autograd, a tracer or a tensor subclass must see them."""

from typing import TYPE_CHECKING, Any

import torch

from opir import _torch
from opir.ir import library, registry, sharding
from opir.ir.impl import NATIVE
from opir.ir.signature import Args, tensors_in
from opir.ir.state import STATE

if TYPE_CHECKING:
    from opir.ir.op import Op


def must_wrap(key: Any, requires_grad: bool) -> bool:
    """Must a call described so go through `call_wrapped`?"""
    return (
        key is None
        or STATE.always_wrap
        or (requires_grad and torch.is_grad_enabled())
        or _torch.observed()
        or _torch.tracing_before_dispatch()
    )


def call_wrapped(op: "Op", args: Args) -> Any:
    """Call `op` so that autograd, tracers and tensor subclasses all see it."""
    if any(isinstance(value, torch.fx.Proxy) for value in args):
        return library.call(op, *args)
    if _torch.transformed():
        op.check(args)
        return op.signature.call(op.native, args)
    op.signature.check_types(args)
    if _torch.exporting():
        return _call_members(op.name, *args)
    sharding.teach_dtensor(op.name)
    return _call_provider(op.name, "", *args) if STATE.never_wrap else library.call(op, *args)


def call_under_dynamo(op: "Op", args: Args) -> Any:
    if _traced_under_transform():
        return op.signature.call(op.native, args)
    if _torch.exporting() and _allow_in_graph():
        return _call_members(op.name, *args)
    if STATE.never_wrap and _allow_in_graph():
        return _call_provider(op.name, STATE.priorities.text, *args)
    sharding.teach_dtensor(op.name)
    return library.call(op, *args)


def _call_members(op_name: str, *args: Any) -> Any:
    """An exported program holds a composed op's members, since the process that loads it has composed nothing."""

    def call(member: "Op", args: Args) -> Any:
        sharding.teach_dtensor(member.name)
        return _call_provider(member.name, "", *args) if STATE.never_wrap else library.call(member, *args)

    return registry.find(op_name).evaluate(args, call)


def _call_provider(op_name: str, _priorities: str, *args: Any) -> Any:
    """Select now, and show a tracer the provider in place of the op. `_priorities` is there for Dynamo to guard."""
    op = registry.find(op_name)
    if sharding.involved(args):
        return sharding.call(op, args, lambda *shards: _call_provider(op_name, "", *shards))
    order = op.order(STATE.priorities)
    choice = library.select_while_tracing(order, args)
    first = choice.candidates[0]
    if first.provider == NATIVE:
        return first.runner(args)(args)
    if any(map(_torch.is_fake, tensors_in(args))):
        return library.lowered_op(order, choice, args)(*args)
    return library.fixed_op(f"{op.name}__{first.provider}_direct", op, [first], first, args)(*args)


@_torch.constant_while_tracing
def _traced_under_transform() -> bool:
    return _torch.transformed()


@_torch.constant_while_tracing
def _allow_in_graph() -> bool:
    # Done on first need, since it imports Dynamo.
    torch.compiler.allow_in_graph([_call_provider, _call_members])
    return True
