"""Short products, which sum over a few columns of other rows, and run beside the matrix-vector skeleton's own."""

from collections.abc import Sequence

import attrs
import torch

from opir.ir import formats
from opir.ir.dtypes import FLOATS
from opir.ir.operands import Decline, Memory, Rows
from opir.ir.roles import MAX_SHORT_K, Product
from opir.providers.skeletons.flow import Step
from opir.providers.skeletons.plan import KernelArguments, contiguous_strides


def check(steps: Sequence[Step], x: Rows) -> None:
    """Each of the steps is a product that does not read the launch's rows `x`."""
    kinds = set()
    for step in steps:
        weight, rows, *scale = step.accumulators[0].inputs
        dense = isinstance(step.op.role, Product) and step.op.role.format == formats.DENSE
        if scale or not dense or not isinstance(rows, Memory) or not 0 < rows.shape[-1] <= MAX_SHORT_K:
            raise Decline(f"needs every product to read the same rows, or else up to {MAX_SHORT_K} columns in memory")
        steps_apart = zip(rows.shape, rows.strides, contiguous_strides(rows.shape), strict=True)
        if rows.shape[:-1] != x.shape[:-1] or any(size != 1 and own != dense for size, own, dense in steps_apart):
            raise Decline(f"needs {rows.name} to be contiguous, with as many rows as {x.name}")
        if weight.strides[1] != 1 or any(
            n % 4 for n in (weight.shape[1], weight.strides[0], weight.offset, rows.offset)
        ):
            raise Decline(f"needs the rows of {weight.name} to be contiguous, and a multiple of 4 long and apart")
        kinds |= {(rows.dtype, rows.shape[-1]), (weight.dtype, weight.shape[1])}
    if len(kinds) > 1 or any(dtype not in FLOATS for dtype, _ in kinds):
        raise Decline("needs short products of one width and one dtype, of up to 32 bits")


@attrs.frozen
class Short:
    """The places of its pointers and integers, and of its sums among the accumulators of its epilogue."""

    dtype: torch.dtype
    k: int
    rows: int
    rows_offset: int
    weight: int
    weight_offset: int
    stride: int
    accumulator: int

    @classmethod
    def of(cls, weight: Memory, rows: Memory, accumulator: int, plan: KernelArguments) -> "Short":
        places = (number for view in (rows, weight) for number in (plan.pointer(view), plan.integer(view.offset)))
        return cls(rows.dtype, rows.shape[-1], *places, plan.integer(weight.strides[0]), accumulator)  # type: ignore[call-arg]
