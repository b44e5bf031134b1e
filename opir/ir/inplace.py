"""`op.inplace(...)`: the results land in the caller's tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opir.dispatch.arguments import Args
from opir.dispatch.selection import Route
from opir.errors import ArgumentError, _KernelUnavailableError
from opir.ir.definition import Definition
from opir.ir.overlap import is_expanded, may_overlap, share_an_element


def run(op: Definition, route: Route, args: Args) -> Any:
    """Write in one launch where a kernel can do so safely; else compute first and copy."""
    places = op._inplace_places
    targets = _targets(op, args)
    written = [(place, target) for place, target in zip(places, targets, strict=True) if target is not None]
    tensors = [(place, value) for place, value in enumerate(args) if isinstance(value, Tensor)]
    clashes = any(i != j and may_overlap(target, other) for i, target in written for j, other in tensors)
    if (kernels := route.impl.kernels) is not None and not clashes and route.run_inplace is None:
        _check_targets(op, targets, kernels.outputs(op.signature.numbers_as_tensors(args)))
        route.run_inplace = route.impl.runner(args, places)
    if clashes or route.run_inplace is None:
        return _copied(op, args, route.run(args))
    try:
        result = route.run_inplace(args)
    except _KernelUnavailableError as error:
        return run(op, route.instead(args, error), args)
    torch.autograd.graph.increment_version([target for _, target in written])
    return result


def compute_and_copy(op: Any, args: Args) -> Any:
    signature, given = op.signature, args
    if torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in args):
        # The backward needs the old values.
        given = tuple(
            value.clone() if name in op.inplace_names and value is not None else value
            for name, value in zip(signature.names, args, strict=True)
        )
    return _copied(op, args, signature.call(op, given))


def _targets(op: Definition, args: Args) -> list[Any]:
    """For each output, the argument that it is written over. None for a new tensor."""
    return [None if place is None else args[place] for place in op._inplace_places]


def _copied(op: Definition, args: Args, result: Any) -> Any:
    outputs = op.signature.unpack(result)
    targets = _targets(op, args)
    _check_targets(op, targets, outputs)
    for target, output in zip(targets, outputs, strict=True):
        if target is not None and output is not None:
            target.copy_(output)
    pairs = zip(targets, outputs, strict=True)
    return op.signature.pack([output if target is None or output is None else target for target, output in pairs])


def _check_targets(op: Definition, targets: Sequence[Tensor | None], outputs: Sequence[Any]) -> None:
    """Raise, before anything is written, unless each output fits its target and no element is written twice."""
    advice = f"Call {op.name}(...) for new tensors."
    if len(targets) != len(outputs):
        raise ArgumentError(f"{op.name} has no argument to write each of its {len(outputs)} outputs over. {advice}")
    seen: list[Tensor] = []
    for name, target, output in zip(op.inplace_names, targets, outputs, strict=True):
        if output is None or name is None:
            continue
        if target is None or target.shape != output.shape or target.dtype != output.dtype:
            raise ArgumentError(
                f"{op.name}.inplace cannot write a {output.dtype} result of shape {tuple(output.shape)} over {name}, "
                f"which differs in shape or dtype. {advice}"
            )
        if is_expanded(target) or any(target is other or share_an_element(target, other) for other in seen):
            raise ArgumentError(
                f"{op.name}.inplace would write some elements of {name} twice. Clone it first. {advice}"
            )
        seen.append(target)
