"""The matrix-vector skeleton in CUDA: launch geometry, and the kernel around `csrc/matvec.cuh`."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping

import attrs
import torch

from opir.ir import Op
from opir.ir.operands import VECTOR
from opir.providers.cuda import launch, parts
from opir.providers.cuda.parts import TYPES, Geometry, PartWriter, Stages, StageSource
from opir.providers.skeletons import pdl
from opir.providers.skeletons.indexed import IndexedPlan
from opir.providers.skeletons.matvec import MatvecPlan, MatvecProgram
from opir.providers.skeletons.provider import Launch, architecture

HEADERS = "mma.cuh", "formats.cuh", "cluster.cuh", "matvec.cuh"


@attrs.frozen
class Tiling:
    """A `cluster` of blocks of `warps` takes `tiles` of 8 output columns. A thread has `loads` in flight for each."""

    warps: int
    loads: int
    tiles: int
    cluster: int = 1


def choose_tiling(program: MatvecProgram) -> Tiling:
    """Measured on an H100, in whole decode steps."""
    spans, gated = math.ceil(program.k * program.dtype.itemsize / 64), program.matrices == 2
    tiles = sum(math.ceil(epilogue.width / VECTOR) for epilogue in program.epilogues)
    if program.format.k_outer:
        return _split_k(program, spans, tiles)
    most = 8
    if program.rows > 8:
        # The rows take twice the registers, and two tiles share their loads.
        loads, paired = 4, not gated and tiles >= 384
    elif program.dtype.itemsize == 1:
        # Widening takes registers too, and two tiles share that of the rows.
        (most, loads), paired = (4, 8) if spans <= 64 else (8, 4), not gated and tiles >= 256
    elif gated:
        loads, paired = (4, tiles >= 256) if spans <= 32 else (8, False)
    else:
        loads, paired = 8, tiles >= 256 and 32 < spans <= 128
    loads = min(loads, spans)
    # Every block repeats the stages before the product, so fewer and wider blocks pay, as long as they fill the chip.
    wide = bool(program.prologue.calls) and not gated and 384 <= tiles < 4096 and program.dtype.itemsize == 2
    return Tiling(even_warps(spans, loads, most), loads, (1 + paired) * (1 + (paired and wide)))


def even_warps(spans: int, loads: int, most: int) -> int:
    """The fewest warps that take no more steps than `most` would, so that few idle in the last step."""
    return math.ceil(spans / loads / math.ceil(spans / loads / most))


def _split_k(program: MatvecProgram, spans: int, tiles: int) -> Tiling:
    matrices = program.matrices
    # The smallest cluster that gives about a block for each multiprocessor, and each block two steps at most.
    cluster = next((n for n in (1, 2, 4) if (n * tiles >= 768 and spans <= 32 * n) or 2 * n > spans), 8)
    share = math.ceil(spans / cluster)
    loads = 2 if share > 8 and matrices == 1 and program.rows <= 8 else 1
    # Each warp leaves 256 bytes in shared memory for each row and matrix, and each row of a tile needs a thread.
    most = min(8, (64 if program.prologue.calls else 128) // (program.rows * matrices))
    return Tiling(max(even_warps(share, loads, most), math.ceil(program.rows / cluster / 4)), loads, 8, cluster)


def launcher(plan: MatvecPlan, stages: Mapping[Op, StageSource], device: torch.device) -> Launch:
    program, tiling = plan.program, choose_tiling(plan.program)
    clusters = sum(math.ceil(epilogue.width / VECTOR / tiling.tiles) for epilogue in program.epilogues)
    weights = {matrix.pointer for epilogue in program.epilogues for matrix in epilogue.matrices}
    code = functools.partial(source, program, tiling, stages=parts.stages_of(plan.ops, stages))
    return bind_product(plan, code, tiling, clusters, weights, device)


def bind_product(
    plan: MatvecPlan | IndexedPlan,
    code: Callable[[bool], str],
    tiling: Tiling,
    clusters: int,
    weights: Iterable[int],
    device: torch.device,
) -> Launch:
    """Launches `code(aligned)`, and tells it whether it may load the pointers at `weights` before its wait."""
    arch, slots = architecture(device), tuple(plan.slots)
    early, waiting = [
        launch.bind(
            lambda aligned: launch.load(code(aligned), plan.program.name, arch, device.index),
            device.index,
            blocks=clusters * tiling.cluster,
            threads=32 * tiling.warps,
            pdl=pdl.enabled(arch),
            slots=slots,
            ints=(*plan.ints, loads_early),
            floats=plan.floats,
        )
        for loads_early in (True, False)
    ]
    return pdl.early_where_proven(early, waiting, {slots[pointer] for pointer in weights}, device.index)


@functools.cache
def source(program: MatvecProgram, tiling: Tiling, aligned: bool, stages: Stages) -> str:
    """The whole translation unit. After the plan's integers comes whether to load the weights early."""
    threads, element = 32 * tiling.warps, TYPES[program.dtype]
    staged, (pointers, ints, floats) = bool(program.prologue.calls), program.counts
    shape = {
        "K": program.k,
        "K_OUTER": program.format.k_outer,
        "PAIRED": False,
        "CLUSTER": tiling.cluster,
        "ROWS": program.rows,
        "WARPS": tiling.warps,
        "LOADS": tiling.loads,
        "TILES": tiling.tiles,
        "MATRICES": program.matrices,
        "VECTOR": 16 // program.dtype.itemsize if aligned else 1,
        "X_VECTOR": program.vector if aligned else 1,
        "STAGED": staged,
        "SCALED": len(program.prologue.taken) > 1,
    }
    prologue = PartWriter(program.prologue, Geometry(threads, math.ceil(program.k / VECTOR / threads)), aligned, stages)
    arguments = [f"a.n[{ints}]", prologue.closure(program.k) if staged else prologue.row_pointer()]
    for epilogue in program.epilogues:
        writer = PartWriter(epilogue.part, Geometry(1, 1, math.ceil(epilogue.width / VECTOR)), aligned, stages)
        matrices = ", ".join(
            f"Matrix<{element}>{{({element}*)a.p[{m.pointer}] + a.n[{m.offset}], a.n[{m.stride}]}}"
            for m in epilogue.matrices
        )
        arguments.append(f"epilogue<{epilogue.width}>({{{matrices}}}, {writer.closure(epilogue.width)})")
    lines = [
        *parts.preamble(stages, pointers, ints + 1, floats, *HEADERS),
        parts.shape(element, shape),
        parts.entry(program.name, threads, tiling.cluster),
        f"matrix_vector<Shape, {program.format.decoder}<{element}>>(" + ",\n".join(arguments) + ");",
    ]
    return "\n".join([*lines, "}", ""])
