"""`op.inplace(...)`: the results land in the caller's tensors."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from opir import _torch
from opir.errors import ArgumentError
from opir.ir.dispatch import Route
from opir.ir.signature import Args

if TYPE_CHECKING:
    from opir.ir.op import Op


def run(op: "Op", route: Route, args: Args) -> Any:
    """Write in one launch where a kernel can do so safely; else compute first and copy."""
    places = [name and op.signature.names.index(name) for name in op.inplace_names]
    targets = [None if place is None else args[place] for place in places]  # type: ignore[index]
    written = [(place, target) for place, target in zip(places, targets, strict=True) if target is not None]
    tensors = [(place, value) for place, value in enumerate(args) if isinstance(value, Tensor)]
    clashes = any(i != j and _may_overlap(target, other) for i, target in written for j, other in tensors)
    if (kernels := route.impl.kernels) is not None and not clashes and route.run_inplace is None:
        _check_targets(op, targets, kernels.outputs(args))
        route.run_inplace = kernels.prepare(args, places)  # type: ignore[arg-type]
    if clashes or route.run_inplace is None:
        return _copied(op, args, route.run(args))
    result = route.run_inplace(args)
    torch.autograd.graph.increment_version([target for _, target in written])
    return result


def compute_and_copy(op: "Op", args: Args) -> Any:
    signature, given = op.signature, args
    if torch.is_grad_enabled() and any(isinstance(value, Tensor) and value.requires_grad for value in args):
        # The backward needs the old values.
        given = tuple(
            value.clone() if name in op.inplace_names and value is not None else value
            for name, value in zip(signature.names, args, strict=True)
        )
    return _copied(op, args, signature.call(op, given))


def _copied(op: "Op", args: Args, result: Any) -> Any:
    outputs = op.signature.unpack(result)
    targets: list[Any] = [name and args[op.signature.names.index(name)] for name in op.inplace_names]
    _check_targets(op, targets, outputs)
    for target, output in zip(targets, outputs, strict=True):
        if target is not None and output is not None:
            target.copy_(output)
    pairs = zip(targets, outputs, strict=True)
    return op.signature.pack([output if target is None or output is None else target for target, output in pairs])


def _check_targets(op: "Op", targets: Sequence[Tensor | None], outputs: Sequence[Any]) -> None:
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
        expanded = any(stride == 0 and size > 1 for size, stride in zip(target.shape, target.stride(), strict=True))
        if expanded or any(target is other or _share_an_element(target, other) for other in seen):
            raise ArgumentError(
                f"{op.name}.inplace would write some elements of {name} twice. Clone it first. {advice}"
            )
        seen.append(target)


def _share_an_element(a: Tensor, b: Tensor) -> bool:
    """The exact answer, which is slow, so it is sought only where the quick one is in doubt."""
    if torch.compiler.is_compiling() or _torch.is_fake(a) or not _may_overlap(a, b):
        return False

    def addresses(tensor: Tensor) -> Tensor:
        found = torch.tensor(tensor.data_ptr(), device="cpu")
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            found = found[..., None] + torch.arange(size, device="cpu") * stride * tensor.itemsize
        return found

    return bool(torch.isin(addresses(a), addresses(b)).any())


def _may_overlap(a: Tensor, b: Tensor) -> bool:
    """False if the two certainly share no byte: they lie apart, or are different columns of one matrix."""
    if not _torch.shares_storage(a, b) or a.numel() == 0 or b.numel() == 0:
        return False
    if a.data_ptr() > b.data_ptr():
        a, b = b, a
    gap = b.data_ptr() - a.data_ptr()
    steps_a, steps_b = (
        [(stride * t.itemsize, size) for size, stride in zip(t.shape, t.stride(), strict=True) if size > 1]
        for t in (a, b)
    )
    if gap >= a.itemsize + sum(step * (size - 1) for step, size in steps_a):
        return False

    def reach(tensor: Tensor, steps: list[tuple[int, int]], period: int) -> int:
        return tensor.itemsize + sum(step * (size - 1) for step, size in steps if step % period)

    return not any(
        period and reach(a, steps_a, period) <= gap % period <= period - reach(b, steps_b, period)
        for period, _ in steps_a
    )
