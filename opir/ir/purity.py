"""Running an op's function again for its backward. That gives the right gradient only if the function is pure."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.dispatch.arguments import Args, tensors_in
from opir.errors import OpirError
from opir.ir import registry
from opir.ir.definition import Definition


def recompute(op: Definition, args: Args) -> Any:
    """Native's result. For a user's function that is not pure, an error, raised before it changes any tensor."""
    if not registry.has_users_code(op):
        return op.signature.call(op.native, args)
    first = _Run(op, args)
    try:
        result = first()
    except RuntimeError:
        # Autograd refuses a write to an argument that needs a gradient, and does not say whose it is.
        with torch.no_grad():
            _Run(op, args)()
        raise
    if first.draws or first.is_traced:
        second = _Run(op, args)
        second()
        # A function that seeds its own generator draws the same numbers again. A tracer cannot show that.
        if first.draws and (first.is_traced or second.draws != first.draws):
            raise first.error("draws random numbers", "Draw them outside the op, and pass them in")
        if len(first.numbers) == len(second.numbers) and first.numbers != second.numbers:
            raise first.error("uses numbers that change from call to call", "Pass them in")
    if any(_torch.storage_id(leaf) not in first.made for leaf in _other_leaves(result, args)):
        raise first.error("uses a tensor that needs a gradient and is no argument", "Pass it in, or detach it")
    return result


def _other_leaves(result: Any, args: Args) -> Iterator[Tensor]:
    """The tensors other than `args` to which autograd would carry the result's gradient."""
    seen = {tensor.grad_fn for tensor in tensors_in(args)} | {None}
    pending = [tensor.grad_fn for tensor in tensors_in([result])]
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += [source for source, _ in node.next_functions]  # type: ignore[union-attr]
            leaf = getattr(node, "variable", None)
            if leaf is not None and not any(leaf is tensor for tensor in tensors_in(args)):
                yield leaf


class _Run:
    """One call of an op's function, which sees each of PyTorch's ops before it runs."""

    def __init__(self, op: Definition, args: Args) -> None:
        self._op, self._args = op, args
        self.made: set[int] = set()
        """The storages that the call has created."""
        self.numbers: list[str] = []
        """The Python numbers that it has given to each op."""
        self.is_traced = any(map(_torch.is_fake, tensors_in(args)))
        self.draws: list[Any] = []
        """The state of the generator before each draw."""

    def __call__(self) -> Any:
        with _torch.intercepting(self._see):
            return self._op.signature.call(self._op.native, self._args)

    def error(self, fault: str, fix: str) -> OpirError:
        return OpirError(
            f"{self._op.name} has no gradient, because its function {fault}. The backward runs that function again, "
            f"so it must be pure. {fix}."
        )

    def _see(self, target: Any, args: Args, kwargs: dict[str, Any]) -> Any:
        named = _torch.named_arguments(target, args, kwargs)
        written = _torch.written_tensors(target, named)
        if torch.Tag.inplace_view in target.tags:  # it changes a tensor's shape, and no values
            written = [tensor for tensor in written if any(tensor is given for given in tensors_in(self._args))]
        if not self.made.issuperset(map(_torch.storage_id, written)):
            raise self.error("writes to an argument or to another lasting tensor", "Return the new value instead")
        self.numbers.append(repr([value for value in named.values() if type(value) in (int, float)]))
        if _torch.draws_random_numbers(target, named):
            self.draws.append(self.is_traced or _state_of(named.get("generator")))
        inner = registry.op_of(target)
        if inner and registry.has_users_code(inner) and not (self.is_traced and inner.has_own_fake):
            recompute(inner, inner.signature.complete(args, kwargs))
        result = target(*args, **kwargs)
        made = set(map(_torch.storage_id, tensors_in([result])))
        read = set(map(_torch.storage_id, tensors_in([*named.values()])))
        # `torch.tensor(...)` first shows its new tensor as the argument of this op.
        self.made |= made if target is torch.ops.aten.lift_fresh.default else made - read
        return result


def _state_of(generator: torch.Generator | None) -> list[list[int]]:
    generators = [generator] if generator else [torch.default_generator, *torch.cuda.default_generators]
    states: list[Tensor] = [each.get_state() for each in generators]
    return [state.tolist() for state in states]
