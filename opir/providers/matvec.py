"""The matrix-vector skeleton: which calls it takes, and their plan.

Stages before a `linear` make its rows; the skeleton multiplies; stages after it work on the columns of the
products. Linears that read the same rows share the launch.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from opir.ir import Op, ops
from opir.ir.impl import Runner
from opir.ir.signature import Args
from opir.providers.rows.flow import Decline, Flow, Given, Memory, Rows, Step, Value, in_memory
from opir.providers.rows.forms import Stage
from opir.providers.rows.plan import VECTOR, Binder, Part, connected
from opir.providers.rows.provider import RowKernels

MAX_ROWS = 16
MAX_STAGED_ROWS = 4
MAX_STAGED_SIZE = 8192
"""Every block runs the stages before the product, so for more elements a kernel of their own is quicker."""
HALVES = (torch.float16, torch.bfloat16)


def _linear(stage: Stage, x: Rows, weight: Memory, bias: Memory | None) -> Value:
    in_memory(weight)

    def columns(start: int, count: int) -> Value:
        rows = attrs.evolve(weight, shape=(count, weight.shape[1]), offset=weight.offset + start * weight.strides[0])
        sums = Given("linear", torch.float32, (*x.shape[:-1], count), (x, rows))
        return stage(sums, bias and bias.columns(start, count), results=[(x.dtype, 1)])[0]

    return attrs.evolve(columns(0, weight.shape[0]), narrower=columns)


@attrs.frozen
class Matrix:
    """Row `r` of a weight lies at `pointer + offset + r * stride`, the last two among the plan's integers."""

    pointer: int
    offset: int
    stride: int


@attrs.frozen
class Epilogue:
    width: int
    matrices: tuple[Matrix, ...]
    part: Part


@attrs.frozen(cache_hash=True)
class MatvecProgram:
    name: str
    dtype: torch.dtype
    depth: int
    """The width of the rows, which the products sum over."""
    rows: int
    prologue: Part
    epilogues: tuple[Epilogue, ...]
    counts: tuple[int, int, int]
    """Of pointers, integers and floats."""


class MatvecPlan(Binder):
    skeleton = "matvec"

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow)
        x, before, groups = _divided(flow)

        def epilogue(steps: list[Step]) -> Epilogue:
            weights = [given.inputs[1] for step in steps for given in step.given]
            matrices = [Matrix(self.pointer(w), self.integer(w.offset), self.integer(w.strides[0])) for w in weights]
            return Epilogue(steps[0].shape[-1], tuple(matrices), self.part(steps))

        prologue, epilogues = self.part(before, x), tuple(map(epilogue, groups))
        counts = len(self.slots), len(self.ints), len(self.floats)
        self.ops = list(dict.fromkeys(step.op for step in flow.steps))
        self.program = MatvecProgram(
            self.name, x.dtype, x.shape[-1], math.prod(x.shape[:-1]), prologue, epilogues, counts
        )


def _divided(flow: Flow) -> tuple[Rows, list[Step], list[list[Step]]]:
    """The rows that the linears read, the steps that make those, and the groups of steps after the products."""
    x = next(given for step in flow.steps for given in step.given).inputs[0]
    before = flow.steps_for(x)
    after = [step for step in flow.steps_for(*flow.outputs) if all(step is not other for other in before)]
    late = {step.results[0].step for step in after}
    if any(given.inputs[0] is not x for step in flow.steps for given in step.given):
        raise Decline("needs every linear to read the same rows")
    if any(isinstance(operand, Value) and operand.step not in late for step in after for operand in step.operands):
        raise Decline("cannot pass a value from before the products to a stage after them")
    return x, before, connected(after)


class MatvecKernels(RowKernels):
    def form_of(self, op: Op) -> Callable[..., Any]:
        if op is not ops.linear and op not in self.provider.stages:
            raise Decline(f"cannot run {op.name} beside a linear")
        return _linear if op is ops.linear else super().form_of(op)

    def check(self, flow: Flow) -> None:
        x, before, groups = _divided(flow)
        depth, products = x.shape[-1], [[given for step in steps for given in step.given] for steps in groups]
        weights = [given.inputs[1] for group in products for given in group]
        if x.dtype not in HALVES:
            raise Decline(f"takes float16 and bfloat16, and {x.name} is {x.dtype}")
        if depth == 0 or depth % VECTOR or any(w.strides[1] != 1 or w.strides[0] % VECTOR for w in weights):
            raise Decline(f"needs weights whose rows are contiguous, and a multiple of {VECTOR} long and apart")
        if isinstance(x, Memory) and x.strides[-1] != 1:
            raise Decline(f"needs a contiguous last dimension in {x.name}")
        if any(w.shape[0] == 0 or w.shape[0] >= 1 << 27 for w in weights):
            raise Decline("needs weights with at least one row, and fewer than 2^27")
        if any(step.span != 1 and not step.given for steps in groups for step in steps):
            raise Decline("takes only elementwise stages after a product")
        if len(set(map(len, products))) > 1 or not 1 <= len(products[0]) <= 2:
            raise Decline("needs one product behind each output, or two behind each")
        self.check_width(before)
        flow.check_ungrouped(x)
        rows = math.prod(x.shape[:-1])
        if rows > MAX_ROWS:
            raise Decline(f"takes up to {MAX_ROWS} rows; cuBLAS is faster for more")
        if before and (rows > MAX_STAGED_ROWS or rows * depth > MAX_STAGED_SIZE):
            raise Decline(f"runs stages before a product on up to {MAX_STAGED_ROWS} rows and {MAX_STAGED_SIZE} values")

    def plan(self, args: Args, targets: Sequence[int | None] | None = None) -> MatvecPlan:
        return MatvecPlan(self.flow(args))

    def prepare(self, args: Args, targets: Sequence[int | None] | None) -> Runner | None:
        # Not in place: every block reads the whole of the rows.
        return None if targets else super().prepare(args, None)
