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
from opir.ir.ops.linear import has_fp8
from opir.ir.ops.quant import FP8
from opir.ir.signature import Args
from opir.providers.rows.flow import HALVES, Decline, Flow, Given, Memory, Rows, Step, Value, in_memory
from opir.providers.rows.forms import Stage
from opir.providers.rows.plan import VECTOR, Binder, Part, connected
from opir.providers.rows.provider import RowKernels

MAX_ROWS = 16
MAX_STAGED_ROWS = 4
MAX_STAGED_SIZE = 8192
"""Every block runs the stages before the product, so for more elements a kernel of their own is quicker."""


def _product(stage: Stage, taken: tuple[Rows, ...], weight: Memory, dtype: torch.dtype, *operands: Any) -> Value:
    """The skeleton multiplies the first of `taken` by `weight`, and scales each row's sums by any second."""

    def columns(start: int, count: int) -> Value:
        rows = attrs.evolve(weight, shape=(count, weight.shape[1]), offset=weight.offset + start * weight.strides[0])
        sums = Given("linear", torch.float32, (*taken[0].shape[:-1], count), (rows, *taken))
        own = [view if view is None or view.repeat else view.columns(start, count) for view in operands]
        return stage(sums, *own, results=[(dtype, 1)])[0]

    return attrs.evolve(columns(0, weight.shape[0]), narrower=columns)


def _linear(stage: Stage, x: Rows, weight: Rows, bias: Rows | None) -> Value:
    return _product(stage, (x,), in_memory(weight), x.dtype, bias and in_memory(bias))


def _scaled_linear(stage: Stage, x: Rows, x_scale: Rows, weight: Rows, scale: Rows, bias: Any, dtype: Any) -> Value:
    scale = in_memory(scale)
    by_column = attrs.evolve(scale, shape=scale.shape[:1], strides=scale.strides[:1])
    rest = by_column if scale.shape == (weight.shape[0], 1) else scale.scalar(), bias and in_memory(bias)
    if isinstance(x_scale, Value):
        return _product(stage, (x, x_scale), in_memory(weight), dtype, None, *rest)
    by_row = attrs.evolve(x_scale, repeat=VECTOR) if len(x_scale.shape) == len(x.shape) else x_scale.scalar()
    return _product(stage, (x,), in_memory(weight), dtype, by_row, *rest)


_FORMS: dict[Op, Callable[..., Value]] = {ops.linear: _linear, ops.scaled_linear: _scaled_linear}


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
    vector: int
    """How many elements of rows that lie in memory may move at once."""
    prologue: Part
    epilogues: tuple[Epilogue, ...]
    counts: tuple[int, int, int]
    """Of pointers, integers and floats."""


class MatvecPlan(Binder):
    skeleton = "matvec"

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow)
        taken, before, groups = _divided(flow)
        x = taken[0]

        def epilogue(steps: list[Step]) -> Epilogue:
            weights = [given.inputs[0] for step in steps for given in step.given]
            matrices = [Matrix(self.pointer(w), self.integer(w.offset), self.integer(w.strides[0])) for w in weights]
            return Epilogue(steps[0].shape[-1], tuple(matrices), self.part(steps))

        prologue, epilogues = self.part(before, *taken), tuple(map(epilogue, groups))
        counts = len(self.slots), len(self.ints), len(self.floats)
        self.ops = list(dict.fromkeys(step.op for step in flow.steps))
        steps = (
            [step for n, step in zip(x.shape[:-1], x.strides, strict=False) if n > 1] if isinstance(x, Memory) else []
        )
        rows, vector = math.prod(x.shape[:-1]), math.gcd(16 // x.dtype.itemsize, *steps)
        self.program = MatvecProgram(self.name, x.dtype, x.shape[-1], rows, vector, prologue, epilogues, counts)


def _divided(flow: Flow) -> tuple[tuple[Rows, ...], list[Step], list[list[Step]]]:
    """What the products take, the steps that make that, and the groups of steps after the products."""
    taken = next(given for step in flow.steps for given in step.given).inputs[1:]
    before = flow.steps_for(*taken)
    after = [step for step in flow.steps_for(*flow.outputs) if all(step is not other for other in before)]
    late = {step.results[0].step for step in after}
    if any(list(map(id, given.inputs[1:])) != list(map(id, taken)) for step in flow.steps for given in step.given):
        raise Decline("needs every linear to read the same rows")
    if any(isinstance(operand, Value) and operand.step not in late for step in after for operand in step.operands):
        raise Decline("cannot pass a value from before the products to a stage after them")
    return taken, before, connected(after)


class MatvecKernels(RowKernels):
    def form_of(self, op: Op) -> Callable[..., Any]:
        if op not in self.provider.stages:
            raise Decline(f"cannot run {op.name} beside a linear")
        return _FORMS.get(op) or super().form_of(op)

    def check(self, flow: Flow) -> None:
        (x, *scale), before, groups = _divided(flow)
        depth, products = x.shape[-1], [[given for step in steps for given in step.given] for steps in groups]
        weights = [given.inputs[0] for group in products for given in group]
        run = 16 // x.dtype.itemsize
        if x.dtype not in (*HALVES, FP8) or any(step.results[0].dtype == torch.float64 for step in flow.steps):
            raise Decline(f"takes float16 and bfloat16, or fp8, and {x.name} is {x.dtype}")
        if x.dtype == FP8 and flow.device.type == "cuda" and not has_fp8(flow.device):
            raise Decline("needs sm_89 or later for fp8")
        if depth == 0 or depth % run or any(w.strides[1] != 1 or w.strides[0] % run for w in weights):
            raise Decline(f"needs weights whose rows are contiguous, and a multiple of {run} long and apart")
        if any(not isinstance(x, Value) or (own.step, own.group) != (x.step, depth) for own in scale):  # type: ignore[union-attr]
            raise Decline("needs a scale in memory, or one for each row from the stage that makes the rows")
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
