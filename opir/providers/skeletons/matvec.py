"""The matrix-vector skeleton: which calls it takes, and their plan.

Stages before a product make its rows; the skeleton multiplies; stages after it work on the columns of the
sums. Products that read the same rows share the launch, and so may short ones that read other rows.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from opir.dispatch.arguments import Args
from opir.ir import Op, Product, formats
from opir.ir.dtypes import HALVES, has_fp8
from opir.ir.formats import Format
from opir.ir.operands import CallStage, Decline, Memory, Rows, Value, by_kind
from opir.ir.roles import IndexedProduct
from opir.providers.skeletons import short, thin
from opir.providers.skeletons.flow import Accumulator, Flow, Step
from opir.providers.skeletons.packed import Packing, Scales, check_packed, outputs_of, packing_of, weight_of
from opir.providers.skeletons.plan import KernelArguments, Part, connected
from opir.providers.skeletons.provider import RowKernels, architecture

MAX_ROWS = 16
MAX_STAGED_ROWS = 4
MAX_STAGED_SIZE = 8192
"""Every block runs the stages before the product, so for more elements a kernel of their own is quicker."""
_MOST_LONE_COLUMNS = 1024


def _product_form(op: Op, role: Product, stage: CallStage, *args: Any) -> Value:
    """The skeleton multiplies. The stage takes the sums, and then the op's arguments but for the two factors."""
    given = dict(zip(op.signature.names, args, strict=True))
    x, weight = given[role.x], weight_of(role, given)
    if len(weight.shape) != 2 or not x.shape:
        raise Decline(f"needs {weight.name} to be a matrix, and {x.name} to be rows")
    if role.format.k_outer:
        weight = attrs.evolve(weight, shape=weight.shape[::-1], strides=weight.strides[::-1])
    taken = (x,)
    if role.x_scale and isinstance(given[role.x_scale], Value):
        taken, given[role.x_scale] = (x, given[role.x_scale]), None  # type: ignore[assignment]
    factors = role.x, *role.weights, *role.format.sizes
    others = [parameter for parameter in op.signature.parameters if parameter.name not in factors]
    operands, dtype = by_kind(others, role, given, attrs.evolve(x, shape=(*x.shape[:-1], weight.shape[0])))

    def columns(start: int, count: int) -> Value:
        rows = outputs_of(weight, 0, start, count)
        sums = Accumulator(op.name, torch.float32, (*x.shape[:-1], count), (rows, *taken))
        own = [v.columns(start, count) if isinstance(v, Rows) and not getattr(v, "repeat", 0) else v for v in operands]
        return stage(sums, *own, results=[(dtype, 1)])[0]

    return attrs.evolve(columns(0, weight.shape[0]), narrower=columns)


def _formats(flow: Flow) -> list[Format]:
    roles = (step.op.role for step in flow.steps if not _is_aside(step, flow))
    return [role.format for role in roles if isinstance(role, Product)]


def _first_sums(flow: Flow) -> Accumulator:
    return next(sums for step in flow.steps for sums in step.accumulators)


def _is_aside(step: Step, flow: Flow) -> bool:
    """Is it a product of other rows than the first product reads?"""
    rows = list(map(id, _first_sums(flow).inputs[1:]))
    return any(list(map(id, sums.inputs[1:])) != rows for sums in step.accumulators)


@attrs.frozen
class Matrix:
    """Row `r` of a stored weight lies at `pointer + offset + r * stride`, the last two among the plan's integers."""

    pointer: int
    offset: int
    stride: int
    scales: Scales | None


@attrs.frozen
class Epilogue:
    """Some products of one width, and the stages that take their sums."""

    width: int
    matrices: tuple[Matrix, ...]
    part: Part
    shorts: tuple[short.Short, ...]


@attrs.frozen(cache_hash=True)
class MatvecProgram:
    """What a matrix-vector kernel is specialised on."""

    name: str
    dtype: torch.dtype
    format: Format
    packing: Packing | None
    k: int
    """The width of the rows, which the products sum over."""
    rows: int
    vector: int
    """How many elements of rows that lie in memory may move at once."""
    prologue: Part
    epilogues: tuple[Epilogue, ...]
    counts: tuple[int, int, int]
    """Of pointers, integers and floats."""

    @property
    def matrices(self) -> int:
        """How many a block multiplies by."""
        return max(len(epilogue.matrices) for epilogue in self.epilogues)


class MatvecPlan(KernelArguments):
    """The matrix-vector skeleton's program, with its numbers for one kind of call."""

    skeleton = "matvec"

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow)
        taken, before, groups = _divided(flow)
        x, format = taken[0], _formats(flow)[0]

        def matrix(weight: Memory) -> Matrix:
            place = self.pointer(weight), self.integer(weight.offset), self.integer(weight.strides[format.k_outer])
            return Matrix(*place, Scales.of(weight, self))

        def epilogue(steps: list[Step]) -> Epilogue:
            products = [(sums.inputs, _is_aside(step, flow)) for step in steps for sums in step.accumulators]
            matrices = tuple(matrix(weight) for (weight, *_), aside in products if not aside)
            shorts = (short.Short.of(own[0], own[1], n, self) for n, (own, aside) in enumerate(products) if aside)
            return Epilogue(steps[0].shape[-1], matrices, self.part(steps), tuple(shorts))

        prologue, epilogues = self.part(before, *taken), tuple(map(epilogue, groups))
        counts = len(self.slots), len(self.ints), len(self.floats)
        self.ops = list(dict.fromkeys(step.op for step in flow.steps))
        steps = (
            [step for n, step in zip(x.shape[:-1], x.strides, strict=False) if n > 1] if isinstance(x, Memory) else []
        )
        rows, vector = math.prod(x.shape[:-1]), math.gcd(16 // x.dtype.itemsize, *steps)
        packing = packing_of(_first_sums(flow).inputs[0])
        self.program = MatvecProgram(
            self.name, x.dtype, format, packing, x.shape[-1], rows, vector, prologue, epilogues, counts
        )


def _divided(flow: Flow) -> tuple[tuple[Rows, ...], list[Step], list[list[Step]]]:
    """What the products take, the steps that make that, and the groups of steps after the products."""
    taken = _first_sums(flow).inputs[1:]
    before = flow.steps_for(*taken)
    after = [step for step in flow.steps_for(*flow.outputs) if all(step is not other for other in before)]
    late = {step.results[0].step for step in after}
    short.check([step for step in flow.steps if _is_aside(step, flow)], taken[0])
    if any(isinstance(operand, Value) and operand.step not in late for step in after for operand in step.operands):
        raise Decline("cannot pass a value from before the products to a stage after them")
    return taken, before, connected(after)


def _is_thin(flow: Flow) -> bool:
    weight, x, *scale = _first_sums(flow).inputs
    alike = all(format == formats.DENSE for format in _formats(flow)) and not any(
        _is_aside(s, flow) for s in flow.steps
    )
    return alike and not scale and thin.is_thin(x, weight)


def check_device(device: torch.device, weight: Memory | torch.Tensor, k_outer: bool) -> None:
    if weight.dtype == torch.float8_e4m3fn and device.type == "cuda" and not has_fp8(device):
        raise Decline("needs sm_89 or later for fp8")
    if k_outer and device.type == "cuda" and architecture(device) < 90:
        raise Decline("needs sm_90 or later for a weight with K outermost")


def _check_unpacked(weights: Sequence[Memory], k_outer: bool) -> None:
    (inner, outer), k, run = (0, 1) if k_outer else (1, 0), weights[0].shape[1], 16 // weights[0].dtype.itemsize
    uneven = (
        w.strides[inner] != 1 or w.strides[outer] % run or w.shape[inner] % run or w.offset % run for w in weights
    )
    if k == 0 or k % run or any(uneven):
        raise Decline(f"needs weights whose rows are contiguous, and a multiple of {run} long and apart")


class MatvecKernels(RowKernels):
    """One provider's matrix-vector kernels for a product, or for a fused op that holds some."""

    title = "matrix-vector kernel"
    in_place = False

    def form_of(self, op: Op) -> Callable[..., Any]:
        if isinstance(op.role, Product) and not isinstance(op.role, IndexedProduct):
            return functools.partial(_product_form, op, op.role)
        return super().form_of(op)

    def check(self, flow: Flow) -> None:
        (x, *scale), before, groups = _divided(flow)
        if _is_thin(flow):
            self.check_width(before)
            thin.check(flow, x, groups)
            return
        own = ([step for step in steps if not _is_aside(step, flow)] for steps in groups)
        k, products = x.shape[-1], [[sums for step in steps for sums in step.accumulators] for steps in own]
        weights = [sums.inputs[0] for group in products for sums in group]
        (format, *other_formats), packed = _formats(flow), packing_of(weights[0])
        wanted = None if packed else format.dtype
        if x.dtype not in (HALVES if wanted is None else (wanted,)):
            raise Decline(f"takes {wanted or 'float16 and bfloat16'}, and {x.name} is {x.dtype}")
        if any(step.results[0].dtype == torch.float64 for step in flow.steps):
            raise Decline("gives float16, bfloat16 and float32, and not float64")
        if any(other != format for other in other_formats) or any(
            (w.dtype, w.shape[1]) != (format.dtype or x.dtype, k) for w in weights
        ):
            raise Decline("needs weights of one format, with the dtype and the width of the rows")
        check_device(flow.device, weights[0], format.k_outer)
        if packed:
            check_packed(weights)
        else:
            _check_unpacked(weights, format.k_outer)
        if any(not isinstance(x, Value) or (own.step, own.group) != (x.step, k) for own in scale):  # type: ignore[union-attr]
            raise Decline("needs a scale in memory, or one for each row from the stage that makes the rows")
        if isinstance(x, Memory) and x.strides[-1] != 1:
            raise Decline(f"needs a contiguous last dimension in {x.name}")
        if any(w.shape[0] == 0 or w.shape[0] >= 1 << 27 for w in weights):
            raise Decline("needs weights with at least one row, and fewer than 2^27")
        if any(step.span != 1 and not step.accumulators for steps in groups for step in steps):
            raise Decline("takes only elementwise stages after a product")
        # Beside pairs, a lone product is computed twice. That is cheaper than a launch only if it is narrow.
        lone = sum(group[0].shape[-1] for group in products if len(group) == 1)
        if (counts := set(map(len, products))) - {1, 2} or (len(counts) > 1 and lone > _MOST_LONE_COLUMNS):
            raise Decline("needs one product behind each output, or two behind each")
        self.check_width(before)
        flow.check_ungrouped(x)
        rows = math.prod(x.shape[:-1])
        if rows > MAX_ROWS:
            raise Decline(f"takes up to {MAX_ROWS} rows" + ("" if packed else "; cuBLAS is faster for more"))
        if before and (rows > MAX_STAGED_ROWS or rows * k > MAX_STAGED_SIZE):
            raise Decline(f"runs stages before a product on up to {MAX_STAGED_ROWS} rows and {MAX_STAGED_SIZE} values")

    def plan(self, args: Args, targets: Sequence[int | None] | None = None) -> MatvecPlan | thin.ThinPlan:
        if _is_thin(flow := self.flow(args)):
            (x,), before, groups = _divided(flow)
            return thin.ThinPlan(flow, x, before, groups)
        return MatvecPlan(flow)
