"""The calls that cannot go straight to a provider, since autograd, a tracer or a tensor subclass must see them."""

from typing import Any

import torch

from opir import _torch
from opir.dispatch import table
from opir.dispatch.arguments import Args, tensors_in
from opir.dispatch.impl import NATIVE
from opir.dispatch.state import STATE
from opir.distributed import sharding
from opir.ir import library, registry
from opir.ir.definition import Definition


def must_wrap(key: Any, requires_grad: bool) -> bool:
    """Must a call described so go through `call_wrapped`?"""
    return (
        key is None
        or STATE.always_wrap
        or (requires_grad and torch.is_grad_enabled())
        or _torch.observed()
        or _torch.tracing_before_dispatch()
    )


def call_wrapped(op: Definition, args: Args) -> Any:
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
    if STATE.never_wrap:
        return _call_provider(op.name, "", *args)
    if _is_left_to_autograd(op, args):
        # Copies, so that the caller may overwrite a result that the backward needs.
        outputs = op.signature.unpack(op.impls[NATIVE].runner(args)(args))
        return op.signature.pack([out.clone() if out is not None and out.requires_grad else out for out in outputs])
    return library.call(op, *args)


def _is_left_to_autograd(op: Definition, args: Args) -> bool:
    """Is this an eager call of a user's own function? Autograd then has its true gradient, even if it is not pure."""
    if registry.is_built_in(op) or STATE.always_wrap or _torch.observed() or _torch.tracing_before_dispatch():
        return False
    if not torch.is_grad_enabled() or any(type(t) not in (torch.Tensor, torch.nn.Parameter) for t in tensors_in(args)):
        return False
    if not any(tensor.requires_grad for tensor in tensors_in(args)):
        return False
    order = op.order(STATE.priorities)
    # With another provider in the list, the torch op selects, so that a predicate is asked only once.
    usable = [impl.provider for impl in order.impls if impl.supported]
    return usable[:1] == [NATIVE] and order.select(args).candidates[0].provider == NATIVE


def call_under_dynamo(op: Definition, args: Args) -> Any:
    _follow_replacements(op.name)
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

    def call(member: Definition, args: Args) -> Any:
        sharding.teach_dtensor(member.name)
        return _call_provider(member.name, "", *args) if STATE.never_wrap else library.call_for_export(member, *args)

    return registry.get(op_name).evaluate(args, call)


def _call_provider(op_name: str, _priorities: str, *args: Any) -> Any:
    """Select now, and show a tracer the provider in place of the op. `_priorities` is there for Dynamo to guard."""
    op = registry.get(op_name)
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
def _follow_replacements(op_name: str) -> None:
    """A user's op may call another, whose backward is then compiled in and cached under the outer op's name."""
    op, revision = registry.get(op_name), registry.revision()
    if registry.has_users_code(op):
        with table.LOCK:
            if op._revision != revision:
                library.issue_torch_ops(op, replacing=True)
        _torch.add_guard(lambda: registry.revision() == revision, "opir: an op was replaced")


@_torch.constant_while_tracing
def _traced_under_transform() -> bool:
    return _torch.transformed()


@_torch.constant_while_tracing
def _allow_in_graph() -> bool:
    # Done on first need, since it imports Dynamo.
    torch.compiler.allow_in_graph([_call_provider, _call_members])
    return True
