"""The skeleton of indexed products: which calls it takes, and their plan.

Each slot of each token multiplies one row by the matrix that its index names. Elementwise stages then work on the sums:
those of each slot, or each token's weighted sum of them. A router in front may make the indices.
"""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from opir import _torch
from opir.dispatch.arguments import Args
from opir.ir import Op
from opir.ir.dtypes import FLOATS, HALVES
from opir.ir.formats import Format
from opir.ir.operands import CallStage, Decline, Memory, Rows, Value, in_memory
from opir.ir.roles import IndexedProduct, Router
from opir.providers.skeletons.flow import Accumulator, Flow, Step
from opir.providers.skeletons.matvec import MAX_ROWS, check_device
from opir.providers.skeletons.packed import Packing, Scales, check_packed, outputs_of, packing_of, weight_of
from opir.providers.skeletons.plan import KernelArguments, Part, connected
from opir.providers.skeletons.provider import RowKernels
from opir.providers.skeletons.router import check_router

MAX_SLOTS = 16
_FEW_TOKENS = 4
_STREAMS_PER_UNPACKING = 8
"""A packed matrix is streamed so many times in the time that unpacking it for a grouped product takes on an H100."""


@attrs.frozen(eq=False)
class Factors:
    """What all the sums of one call share."""

    x: Memory
    """(tokens, slots, K). Where a token has one row for all its slots, their stride is 0."""
    index: Rows | None
    shares: Memory | None
    k_outer: bool
    interleaved: bool
    format: Format


def _by_token_and_slot(x: Memory, slots: int | None) -> Memory:
    if slots is not None and len(x.shape) == 2:
        return attrs.evolve(x, shape=(x.shape[0], slots, x.shape[1]), strides=(x.strides[0], 0, x.strides[1]))
    leading = [pair for pair in zip(x.shape[:-2], x.strides, strict=False) if not _torch.certainly(pair[0] == 1)]
    if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(leading)):
        raise Decline(f"needs the tokens of {x.name} to be evenly spaced")
    strides = leading[-1][1] if leading else 0, *x.strides[-2:]
    return attrs.evolve(x, shape=(math.prod(x.shape[:-2]), *x.shape[-2:]), strides=strides)


def _indexed_form(op: Op, role: IndexedProduct, stage: CallStage, *args: Any) -> Value:
    """An accumulator's inputs are its weights as (matrices, N, K), its biases, and the `Factors`."""
    given: dict[str | None, Any] = dict(zip(op.signature.names, args, strict=True))
    x, weight, index = in_memory(given[role.x]), weight_of(role, given), given.get(role.index)
    bias, shares = (given.get(name) and in_memory(given[name]) for name in (role.bias, role.shares))
    rows = _by_token_and_slot(x, index and index.shape[-1])
    k_outer, interleaved = bool(given.get(role.k_outer)), bool(given.get(role.interleaved))
    factors = Factors(rows, index, shares, k_outer, interleaved, role.format)
    if factors.k_outer:
        (count, k, n), (apart, k_stride, n_stride) = weight.shape, weight.strides
        weight = attrs.evolve(weight, shape=(count, n, k), strides=(apart, n_stride, k_stride))
    leading, width = x.shape[:-1] if index is None else index.shape[: 1 if shares else 2], weight.shape[1]

    def columns(start: int, count: int) -> Value:
        chosen = start, count, 1
        if factors.interleaved and count != width:
            if 2 * count != width or start not in (0, count):
                raise Decline("takes only the halves of an interleaved product")
            chosen = int(start > 0), count, 2
        inputs = outputs_of(weight, 1, *chosen), bias and outputs_of(bias, 1, *chosen), factors
        return stage(Accumulator(op.name, torch.float32, (*leading, count), inputs), results=[(x.dtype, 1)])[0]

    return attrs.evolve(columns(0, width), narrower=columns)


@attrs.frozen
class Strided:
    """A tensor among the kernel's pointers. Its offset and strides, in elements, are among the plan's integers."""

    pointer: int
    dtype: torch.dtype
    offset: int
    strides: tuple[int, ...]


@attrs.frozen(cache_hash=True)
class IndexedProgram:
    """The number of tokens is the first of the plan's integers, so that one kernel serves them all."""

    name: str
    k: int
    width: int
    slots: int
    matrices: int
    k_outer: bool
    interleaved: bool
    """Whether the two `weights` are the even and the odd outputs of one tensor."""
    x: Strided
    """(tokens, slots, K)."""
    vector: int
    """How many elements of `x` may move at once."""
    index: Strided | Part | None
    """(tokens, slots), or the router that makes it. Without one, slot `i` takes matrix `i`."""
    shares: Strided | None
    """(tokens, slots). With them the epilogue has a row for each token, and otherwise one for each slot."""
    weights: tuple[Strided, ...]
    """(matrices, width, K), for each accumulator of the epilogue."""
    format: Format
    packing: Packing | None
    scales: tuple[Scales | None, ...]
    """For each of `weights`."""
    biases: tuple[Strided, ...]
    """(matrices, width) for each of `weights`, or none."""
    epilogue: Part
    counts: tuple[int, int, int]
    """Of pointers, integers and floats."""


class IndexedPlan(KernelArguments):
    """The program of a product with a stack of matrices, with its numbers for one kind of call."""

    skeleton = "indexed"

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow)
        factors, sums, before, after = _divided(flow)
        x, (weights, biases) = factors.x, zip(*(each.inputs[:2] for each in sums), strict=True)
        self.tokens, slots, k = x.shape
        self.integer(self.tokens)
        self.ops = list(dict.fromkeys(step.op for step in flow.steps))
        index: Any = factors.index
        self.program = IndexedProgram(
            name=self.name,
            k=k,
            width=weights[0].shape[1],
            slots=slots,
            matrices=weights[0].shape[0],
            k_outer=factors.k_outer,
            interleaved=factors.interleaved,
            x=self._strided(x),
            vector=math.gcd(16 // x.dtype.itemsize, *x.strides[:2]),
            index=self.part(before, index) if before else index and self._strided(index),
            shares=self._strided(factors.shares) if factors.shares else None,
            weights=tuple(map(self._strided, weights)),
            format=factors.format,
            packing=packing_of(weights[0]),
            scales=tuple(Scales.of(weight, self) for weight in weights),
            biases=tuple(map(self._strided, filter(None, biases))),
            epilogue=self.part(after),
            counts=(len(self.slots), len(self.ints), len(self.floats)),
        )

    def _strided(self, view: Memory) -> Strided:
        return Strided(
            self.pointer(view), view.dtype, self.integer(view.offset), tuple(map(self.integer, view.strides))
        )


def _divided(flow: Flow) -> tuple[Factors, list[Accumulator], list[Step], list[Step]]:
    """The factors and the sums that are used, the steps that make the index, and those from the sums on."""
    needed = flow.steps_for(*flow.outputs)
    sums = [each for step in needed for each in step.accumulators]
    factors = sums[0].inputs[2]
    before = flow.steps_for(factors.index)
    after = [step for step in needed if all(step is not other for other in before)]
    late = {step.results[0].step for step in after}
    if len(sums) > 2 or any(each.inputs[2] is not factors for each in sums) or len(connected(after)) > 1:
        raise Decline("takes one indexed product, with one chain of stages after it")
    if any(isinstance(operand, Value) and operand.step not in late for step in after for operand in step.operands):
        raise Decline("cannot pass a value from before the product to a stage after it")
    return factors, sums, before, after


class GroupedKernels(RowKernels):
    """For any number of tokens, which a kernel sorts by their matrices. The indices lie in memory."""

    in_place = False

    def form_of(self, op: Op) -> Callable[..., Any]:
        if isinstance(op.role, IndexedProduct):
            return functools.partial(_indexed_form, op, op.role)
        return op.form if isinstance(op.role, Router) else super().form_of(op)

    def check(self, flow: Flow) -> None:
        factors, sums, before, after = _divided(flow)
        for given in filter(None, (factors.x, factors.shares)):
            if given.dtype not in FLOATS:
                raise Decline(f"takes float16, bfloat16 and float32, and {given.name} is {given.dtype}")
        if any(step.span != 1 and not step.accumulators for step in after):
            raise Decline("takes only elementwise stages after a product")
        if factors.interleaved and (len(sums) != 2 or sums[0].inputs[0].offset >= sums[1].inputs[0].offset):
            raise Decline("takes an interleaved product only with its gated activation")
        if 0 in factors.x.shape[1:]:
            raise Decline("needs at least one slot, and rows that are not empty")
        self.check_factors(flow, factors, [each.inputs[0] for each in sums], before)

    def check_factors(self, flow: Flow, factors: Factors, weights: list[Memory], before: list[Step]) -> None:
        if not isinstance(factors.index, Memory):
            raise Decline("needs indices in memory")

    def plan(self, args: Args, targets: Sequence[int | None] | None = None) -> IndexedPlan:
        return IndexedPlan(self.flow(args))


class IndexedMatvecKernels(GroupedKernels):
    """For few tokens. Each slot streams its matrix, and slots with the same one meet in L2."""

    title = "matrix-vector kernel"

    def check_factors(self, flow: Flow, factors: Factors, weights: list[Memory], before: list[Step]) -> None:
        x, (count, width, k) = factors.x, weights[0].shape
        tokens, slots = x.shape[:2]
        if x.dtype not in HALVES:
            raise Decline(f"takes float16 and bfloat16, and {x.name} is {x.dtype}")
        check_device(flow.device, weights[0], factors.k_outer)
        if x.strides[-1] != 1:
            raise Decline(f"needs a contiguous last dimension in {x.name}")
        if packing := packing_of(weights[0]):
            check_packed(weights)
        # With K outermost, interleaved outputs are read together.
        paired = factors.k_outer and factors.interleaved
        for weight in weights[:1] if paired else weights:
            inner, outer = weight.strides[1:] if factors.k_outer else weight.strides[:0:-1]
            steps = weight.offset, weight.strides[0], outer, k, width * factors.k_outer
            if inner != 1 + paired or any(step % 8 for step in steps) or width >= 1 << 22:
                raise Decline("needs weights whose rows are contiguous, and a multiple of 8 long and apart")
        if factors.shares and slots > MAX_SLOTS:
            raise Decline(f"sums over up to {MAX_SLOTS} slots")
        if before:
            check_router(before)
            if before[0].shape[-1] != count:
                raise Decline("needs the router to have one logit for each matrix")
            if factors.shares:
                raise Decline("runs a router only before a product that does not sum over its slots")
        if packing and not before:
            if tokens > MAX_ROWS and tokens * slots > count * _STREAMS_PER_UNPACKING:
                raise Decline("takes few tokens; unpacking the stack for a grouped product is faster for more")
        elif tokens > MAX_ROWS or (factors.index and tokens > _FEW_TOKENS and tokens * slots > count):
            raise Decline("takes few tokens; a grouped product is faster for more")
