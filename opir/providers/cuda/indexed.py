"""The matrix-vector skeleton with an index, in CUDA: launch geometry, and the kernel around `csrc/indexed.cuh`."""

import functools
import math
from collections.abc import Mapping

import torch

from opir.ir import Op
from opir.ir.operands import VECTOR
from opir.providers.cuda import matvec, parts
from opir.providers.cuda.matvec import HEADERS, Tiling, bind_product, even_warps
from opir.providers.cuda.parts import TYPES, Geometry, PartWriter, Stages, StageSource
from opir.providers.skeletons.indexed import IndexedPlan, IndexedProgram, Strided
from opir.providers.skeletons.matvec import Matrix
from opir.providers.skeletons.packed import pointers_of
from opir.providers.skeletons.plan import Part
from opir.providers.skeletons.provider import Launch

_RESIDENT_WARPS = 132 * 16
"""What an H100 holds at once, at 128 registers a thread."""


def choose_tiling(program: IndexedProgram) -> Tiling:
    """A token's blocks all run at once if they can, since each that starts later must route and wait for memory anew.

    The tiling does not depend on the number of tokens, so neither do a token's results.
    """
    spans, tiles = (
        math.ceil(program.k / matvec.span(program.x.dtype, program.packing)),
        math.ceil(program.width / VECTOR),
    )
    together = program.slots if program.shares else 1
    clusters = math.ceil(tiles / (8 if program.k_outer else 1)) * program.slots // together
    if program.k_outer:
        cluster = next((n for n in (1, 2, 4) if n * clusters >= 256 or 8 * n > spans * together), 8)
        most = min(max(_RESIDENT_WARPS // (cluster * clusters), 2), 8)
        least = together // math.gcd(together, cluster)
        warps = even_warps(math.ceil(spans * together / cluster), 1, most)
        return Tiling(least * max(warps // least, 1), 1, 8, cluster)
    if program.packing and program.shares:
        return Tiling(together * (2 if spans > 4 and together <= 8 else 1), min(spans, 4), 2 // len(program.weights))
    if program.packing:
        loads = 1 if clusters * len(program.weights) > _RESIDENT_WARPS or spans <= 8 else 2
        return Tiling(even_warps(spans, loads, 4), loads, 4 // len(program.weights))
    # With half the loads for each matrix of a pair, half as many warps again fit.
    loads, resident = (4, _RESIDENT_WARPS * 3 // 2) if len(program.weights) == 2 else (8, _RESIDENT_WARPS)
    loads, most = min(loads, spans), min(max(resident // clusters, 2), 8)
    return Tiling(together * even_warps(spans, loads, max(most // together, 1)), loads, 1)


def launcher(plan: IndexedPlan, stages: Mapping[Op, StageSource], device: torch.device) -> Launch:
    program, tiling = plan.program, choose_tiling(plan.program)
    rows = plan.tokens * (1 if program.shares else program.slots)
    clusters = rows * math.ceil(program.width / VECTOR / tiling.tiles)
    code = functools.partial(source, program, tiling, stages=parts.stages_of(plan.ops, stages))
    return bind_product(
        plan, code, tiling, clusters, pointers_of(program.weights[0].pointer, program.scales[0]), device
    )


def _start(view: Strided) -> str:
    return f"({TYPES[view.dtype]}*)a.p[{view.pointer}] + a.n[{view.offset}]"


def _of_slot(view: Strided | None, read: str, otherwise: str = "") -> str:
    """A function of a token and a slot, which applies `read` to their address."""
    value = view and f"{read}({_start(view)} + token * a.n[{view.strides[0]}] + slot * a.n[{view.strides[1]}])"
    return f"[&](int token, int slot) {{ return {value or otherwise}; }}"


def _stacks(views: tuple[Strided, ...], along: int, paired: bool, halved: bool = False) -> str:
    """Paired ones both stand for the tensor that holds them, whose columns lie half as far apart."""
    stride = " / 2" * (paired and halved)
    stacks = [f"{{{{{_start(v)}, a.n[{v.strides[along]}]{stride}}}, a.n[{v.strides[0]}]}}" for v in views]
    return f"{{{', '.join(stacks[:1] * 2 if paired else stacks)}}}"


def _weight_stacks(program: IndexedProgram, paired: bool) -> str:
    if program.packing is None:
        return _stacks(program.weights, 1 + program.k_outer, paired)
    stacks = []
    for view, scales in zip(program.weights, filter(None, program.scales), strict=True):
        first = Matrix(view.pointer, view.offset, view.strides[1], scales)
        fields = matvec.matrix_fields(program.x.dtype, program.packing, first)
        stacks.append(f"{{{{{fields}}}, a.n[{view.strides[0]}], a.n[{scales.strides[0]}]}}")
    return f"{{{', '.join(stacks)}}}"


@functools.cache
def source(program: IndexedProgram, tiling: Tiling, aligned: bool, stages: Stages) -> str:
    """The whole translation unit. After the plan's integers comes whether to load the weights early."""
    element, (pointers, ints, floats) = TYPES[program.x.dtype], program.counts
    paired, index = program.k_outer and program.interleaved, program.index
    stored, together = (program.x.dtype, program.packing), program.slots if program.shares else 1
    shape = matvec.weight_shape(*stored, tiling, aligned) | {
        "K": program.k,
        "WIDTH": program.width,
        "K_OUTER": program.k_outer,
        "PAIRED": paired,
        "STEP": tiling.cluster * tiling.warps // together * tiling.loads * matvec.span(*stored),
        "ROWS": 1,
        "MATRICES": len(program.weights),
        "X_VECTOR": program.vector if aligned else 1,
        "SLOTS": program.slots,
        "COUNT": program.matrices,
        "SUMMED": program.shares is not None,
        "BIASED": bool(program.biases),
        "ROUTED": isinstance(index, Part),
    }
    if isinstance(index, Part):
        router = PartWriter(index, Geometry(32, math.ceil(program.matrices / VECTOR / 32)), aligned, stages)
    epilogue = PartWriter(program.epilogue, Geometry(1, 1, math.ceil(program.width / VECTOR)), aligned, stages)
    arguments = [
        f"a.n[{ints}], a.n[0]",
        _of_slot(program.x, ""),
        router.closure(program.matrices) if isinstance(index, Part) else _of_slot(index, "peek", "slot"),
        _of_slot(program.shares, "read_number", "1.f"),
        _weight_stacks(program, paired),
        _stacks(program.biases, 1, paired, halved=True),
        epilogue.closure(program.width),
    ]
    lines = [
        *parts.preamble(stages, pointers, ints + 1, floats, *HEADERS, "indexed.cuh"),
        parts.shape(element, shape, matvec.weight_type(*stored)),
        parts.entry(program.name, 32 * tiling.warps, tiling.cluster),
        f"indexed_matrix_vector<Shape, {matvec.decoder(program.format, program.x.dtype)}>("
        + ",\n".join(arguments)
        + ");",
    ]
    return "\n".join([*lines, "}", ""])
