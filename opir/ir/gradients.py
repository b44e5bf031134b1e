"""Gradients of opaque ops: a provider's own, the op's on the built-in kernels, or else derived from native."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.dispatch.arguments import Args, tensors_in, with_tensors, without_keywords
from opir.dispatch.impl import Impl, own_outputs
from opir.distributed import sharding
from opir.errors import OpirError
from opir.ir import purity, registry
from opir.ir.definition import Definition

Backward = Callable[..., Sequence[Tensor]]
"""Takes the outputs' gradients and then `Args`; returns a gradient for each tensor in them."""

_SAVED = torch.empty(0, device="meta")  # marks a tensor's place among the arguments


def register(
    torch_op: _torch.OpOverload,
    op: Definition,
    own_backward: Callable[[Args], Backward | None],
    kernel_runner: Callable[[Args], Callable[..., Any] | None],
    library: torch.library.Library,
) -> None:
    def forward(ctx: Any, keys: Any, given: Args, *tensors: Tensor) -> Any:
        with _torch.below_autograd():
            output, args = _torch.redispatch(torch_op, keys, given), op.signature.complete(given)
            ctx.run = op.derivative and kernel_runner(args)
            keeps = op.derivative.keeps if op.derivative and ctx.run and _torch.is_fake(tensors[0]) else None
            ctx.save_for_backward(*tensors, None if keeps is None else output[keeps].clone())
            ctx.wanted = [tensor.requires_grad for tensor in tensors]
            ctx.args = with_tensors(args, (_SAVED for _ in tensors))
            ctx.own_backward, ctx.revision = own_backward(args), registry.revision()
        return output

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        if ctx.revision != registry.revision() and registry.has_users_code(op):
            raise OpirError(f"An op was replaced after the forward pass of {op.name}. Run the forward pass again.")
        *saved, output = ctx.saved_tensors
        args = with_tensors(ctx.args, iter(saved))
        # Grad mode is on here only for a second derivative, which native alone can give.
        if ctx.own_backward is not None and not torch.is_grad_enabled():
            found = _from_own_backward(op, ctx.own_backward, grads, args)
        else:
            found = _from_derivative(op, ctx, grads, args, output) or _from_native(op, grads, args, ctx.wanted)
        return None, None, *(grad if wanted else None for grad, wanted in zip(found, ctx.wanted, strict=True))

    # Not `torch.library.register_autograd`: it loses the tensors of a list that also holds None.
    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    differentiable: Any = type(f"opir_{op.name}", (torch.autograd.Function,), methods)

    def kernel(keys: Any, *given: Any) -> Any:
        if sharding.involved(given):
            return sharding.call_torch_op(op.name, torch_op, given)
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors_in(given)):
            return differentiable.apply(keys, given, *tensors_in(given))
        with _torch.below_autograd():
            return _torch.redispatch(torch_op, keys, given)

    library.impl(torch_op, kernel, "Autograd", with_keyset=True)


def _from_own_backward(op: Definition, backward: Backward, grads: Sequence[Tensor | None], args: Args) -> list[Any]:
    """It gets numbers as tensors, and their gradients are dropped."""
    given, real = op.signature.numbers_as_tensors(args), set(map(id, tensors_in(args)))
    found = zip(tensors_in(given), backward(list(grads), *given), strict=True)
    return [grad for tensor, grad in found if id(tensor) in real]


def _from_derivative(op: Definition, ctx: Any, grads: Sequence[Tensor | None], args: Args, output: Any) -> Any:
    if op.derivative is None or not ctx.run or torch.is_grad_enabled() or any(grad is None for grad in grads):
        return None
    wanted = [
        isinstance(arg, Tensor) and want for arg, want in zip(args, with_tensors(args, iter(ctx.wanted)), strict=True)
    ]
    with _torch.no_autocast():
        found = op.derivative.function(ctx.run, grads, args, wanted, output)
    return found and [grad for arg, grad in itertools.zip_longest(args, found) if isinstance(arg, Tensor)]


def _from_native(op: Definition, grads: Sequence[Tensor | None], args: Args, wanted: list[bool]) -> list[Tensor | None]:
    differentiable = torch.is_grad_enabled()
    with torch.enable_grad(), _torch.no_autocast():
        # Fresh nodes, so that a tensor passed twice gets each of its two gradients once.
        tensors = [
            tensor.view_as(tensor) if differentiable and tensor.requires_grad else tensor.detach().requires_grad_(want)
            for tensor, want in zip(tensors_in(args), wanted, strict=True)
        ]
        outputs = op.signature.unpack(purity.recompute(op, with_tensors(args, iter(tensors))))
        live = [
            (output, grad)
            for output, grad in zip(outputs, grads, strict=True)
            if output is not None and grad is not None and output.requires_grad
        ]
        if not live:
            return [None] * len(tensors)
        found = iter(
            torch.autograd.grad(
                [output for output, _ in live],
                [tensor for tensor, want in zip(tensors, wanted, strict=True) if want],
                [grad for _, grad in live],
                allow_unused=True,
                create_graph=differentiable,
            )
        )
    return [next(found) if want else None for want in wanted]


def from_provider(impl: Impl, grads: Sequence[Tensor | None], args: Args) -> list[Tensor | None]:
    """Run a provider's own backward, and hold its result to what the fake promised."""
    signature = impl.signature
    backward = functools.partial(impl.backward, signature.pack(grads))  # type: ignore[arg-type, misc]
    found = signature.call(without_keywords(backward, impl.left_out), args)
    found = list(found) if isinstance(found, tuple | list) else [found]
    names = [name for name in signature.tensor_names if name not in impl.left_out]
    slots = [value for name, value in zip(signature.names, args, strict=True) if name in names]
    fits = len(found) == len(slots) == len(list(tensors_in(args))) + sum(slot is None for slot in slots)
    pairs = [(slot, grad) for slot, grad in zip(slots, found, strict=False) if slot is not None]
    if not fits or any(grad is not None and grad.shape != slot.shape for slot, grad in pairs):
        raise OpirError(
            f"The backward of {impl!r} must return None or a gradient of the argument's shape for each of: "
            f"{', '.join(names)}."
        )
    filled = [torch.zeros_like(slot) if grad is None else grad.to(slot.dtype) for slot, grad in pairs]
    return own_outputs(filled, (*grads, *args))
