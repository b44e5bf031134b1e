"""The thin skeleton: products of 16-bit rows with small fp32 weights, which the tensor cores would have to round.

A router's weight may be such a one, and so may the first of a low-rank adapter's two.
"""

import math
from collections.abc import Sequence

import attrs
import torch

from opir.ir.dtypes import HALVES
from opir.ir.operands import VECTOR, Decline, Memory, Rows, Value
from opir.providers.skeletons.flow import Flow, Step
from opir.providers.skeletons.plan import KernelArguments, Part
from opir.providers.skeletons.provider import MAX_WIDTH

_MOST_RESULTS = 4096
"""Each takes a block."""


def is_thin(x: Rows, weight: Memory) -> bool:
    return x.dtype in HALVES and weight.dtype == torch.float32


def check(flow: Flow, x: Rows, groups: Sequence[Sequence[Step]]) -> None:
    """`groups` are the steps from the products on."""
    steps = [step for group in groups for step in group]
    if any(not step.accumulators or any(step.operands[1:]) or step.results[0].dtype != torch.float32 for step in steps):
        raise Decline("takes no bias and no stage after a product with a float32 weight, which must give float32")
    weights = [step.accumulators[0].inputs[0] for step in steps]
    k = x.shape[-1]
    if any((w.dtype, w.shape[1], w.strides[1]) != (torch.float32, k, 1) for w in weights):
        raise Decline("needs float32 weights whose rows are contiguous, and as wide as the rows")
    if not 0 < k <= MAX_WIDTH or k % VECTOR or any(step % VECTOR for w in weights for step in (w.offset, w.strides[0])):
        raise Decline(f"needs weights whose rows are a multiple of {VECTOR} long and apart, up to {MAX_WIDTH}")
    if isinstance(x, Memory) and x.strides[-1] != 1:
        raise Decline(f"needs a contiguous last dimension in {x.name}")
    if (
        any(w.shape[0] == 0 for w in weights)
        or math.prod(x.shape[:-1]) * sum(w.shape[0] for w in weights) > _MOST_RESULTS
    ):
        raise Decline(f"multiplies by float32 weights for 1 to {_MOST_RESULTS} results; cuBLAS is faster for more")
    flow.check_ungrouped(x)


@attrs.frozen
class ThinProduct:
    """The places of its pointers and integers, and how many outputs it has."""

    weight: int
    offset: int
    stride: int
    output: int
    width: int


@attrs.frozen(cache_hash=True)
class ThinProgram:
    """What a thin kernel is specialised on."""

    name: str
    dtype: torch.dtype
    k: int
    rows: int
    prologue: Part
    products: tuple[ThinProduct, ...]
    counts: tuple[int, int, int]
    """Of pointers, integers and floats."""


class ThinPlan(KernelArguments):
    """The thin skeleton's program, with its numbers for one kind of call."""

    skeleton = "thin"

    def __init__(self, flow: Flow, x: Rows, before: list[Step], groups: Sequence[Sequence[Step]]) -> None:
        super().__init__(flow)

        def product(weight: Memory, result: Value) -> ThinProduct:
            place = self.pointer(weight), self.integer(weight.offset), self.integer(weight.strides[0])
            return ThinProduct(*place, self.pointer(self.stores[result.step, result.index]), weight.shape[0])

        prologue = self.part(before, x)
        products = tuple(product(step.accumulators[0].inputs[0], step.results[0]) for (step,) in groups)
        counts = len(self.slots), len(self.ints), len(self.floats)
        self.ops = list(dict.fromkeys(step.op for step in before))
        rows = math.prod(x.shape[:-1])
        self.program = ThinProgram(self.name, torch.float32, x.shape[-1], rows, prologue, products, counts)
