"""What a call should give, and whether a result is near enough.

Float64 alone is not the answer: it lacks the roundings that an op's definition has in its middle, which a sum that
cancels or a quantisation can magnify without bound. So an element is right if it lies within the op's tolerance of
native in float64, or of native in the call's own dtypes. A provider's results get no more room than that.
"""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opir.dispatch.arguments import Args, tensors_in, with_tensors
from opir.ir import Op, Tolerance
from opir.ir.fused import FusedOp
from opir.tools.check.cases import dense, dense_copies

log = logging.getLogger(__name__)
Outputs = Sequence[Tensor | None]


def is_wide_float(tensor: Tensor) -> bool:
    """Eight-bit floats are quantised data, which an op takes in that type alone."""
    return tensor.is_floating_point() and tensor.itemsize > 1


def native(op: Op, args: Args) -> Outputs:
    return op.signature.unpack(op.signature.call(op.native, args))


def in_both_precisions(compute: Callable[[Args], Outputs], args: Args) -> list[Outputs]:
    """What `compute` gives for copies of `args`: as they are, and then in float64 if it can."""
    found = [compute(dense_copies(args))]
    wide = (dense(tensor).double() if is_wide_float(tensor) else dense(tensor) for tensor in tensors_in(args))
    try:
        found.append(compute(with_tensors(args, wide)))
    except (RuntimeError, TypeError, ValueError) as error:
        log.info("Native does not run in float64, so its own dtypes alone are the reference: %s", error)
    return found


def references(op: Op, provider: str, args: Args) -> list[Outputs]:
    """The right results, native's first."""
    found = in_both_precisions(lambda given: native(op, given), args)
    if isinstance(op, FusedOp) and op.impls[provider].kernels:
        # A member's rounding may tip within its tolerance, and the next member then rightly goes on from there.
        copies = dense_copies(args)
        found.insert(1, op.signature.unpack(op.evaluate(copies, lambda member, given: _step(member, provider, given))))
    return found


def _step(op: Op, provider: str, args: Args) -> Any:
    """The provider's result for one member if that is right, else native's."""
    right, impl = references(op, provider, args), op.impls[provider]
    if impl.accepts(args):
        result = impl.runner(args)(args)
        if not wrong_values(op, op.signature.unpack(result), right):
            return result
    return op.signature.pack(right[0])


def wrong_values(op: Op, outputs: Outputs, right: Sequence[Outputs]) -> str | None:
    for number, (output, *wanted) in enumerate(zip(outputs, *right, strict=True)):
        if output is not None and (found := mismatch(output, wanted, op.tolerance(output.dtype))):
            return f"Output {number}: {found}"
    return None


def with_cancellation(tolerance: Tolerance, wanted: Tensor) -> Tolerance:
    """Where terms cancel, as in a gradient, an error is counted against a typical element too."""
    typical = wanted.double().nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt().item()
    return Tolerance(tolerance.atol + tolerance.rtol * typical, tolerance.rtol)


def mismatch(actual: Tensor, wanted: Sequence[Tensor], tolerance: Tolerance) -> str | None:
    """Describe the elements that are near none of `wanted`, if there are any."""
    wide = torch.complex128 if actual.is_complex() else torch.float64
    got, rounded = actual.to(wide), [one.to(actual.dtype).to(wide) for one in wanted]
    near = [torch.isclose(got, one, tolerance.rtol, tolerance.atol, equal_nan=True) for one in rounded]
    wrong = ~torch.stack(near).any(0)
    if not wrong.any():
        return None
    errors = torch.where(wrong, (got - rounded[-1]).abs().nan_to_num(torch.inf), -1.0)
    worst = tuple((errors == errors.max()).nonzero()[0].tolist())
    return (
        f"{int(wrong.sum())} of {wrong.numel()} elements are off by more than atol={tolerance.atol:.3g}, "
        f"rtol={tolerance.rtol:.3g}. At {worst} it is {got[worst].item():.7g}, not {rounded[-1][worst].item():.7g}."
    )
