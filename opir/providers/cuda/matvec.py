"""The matrix-vector skeleton in CUDA: launch geometry, and the kernel around `csrc/matvec.cuh`."""

import functools
import math
from collections.abc import Mapping
from pathlib import Path

import attrs
import torch

from opir.ir import Op
from opir.providers.cuda import launch, parts
from opir.providers.cuda.parts import TYPES, Geometry, PartWriter
from opir.providers.matvec import MatvecPlan, MatvecProgram
from opir.providers.rows.plan import VECTOR
from opir.providers.rows.provider import Launch, Stage, architecture


@attrs.frozen
class Tiling:
    """A block has `warps`, and takes `tiles` of 8 output columns. A thread has `loads` in flight for each."""

    warps: int
    loads: int
    tiles: int
    staged: bool
    early: bool = False
    ahead: int = 1 << 20
    hint: str = ".L2::128B"


def choose_tiling(program: MatvecProgram) -> Tiling:
    spans = math.ceil(program.depth / 32)
    loads = min(8 // len(program.epilogues[0].matrices), spans)
    return Tiling(min(8, math.ceil(spans / loads)), loads, 1, bool(program.prologue.calls))


def launcher(plan: MatvecPlan, stages: Mapping[Op, Stage], device: torch.device) -> Launch:
    program, tiling, arch = plan.program, choose_tiling(plan.program), architecture(device)
    code = tuple(dict.fromkeys(stages[op].code for op in plan.ops))
    return launch.bind(
        lambda aligned: launch.load(source(program, tiling, aligned, code), program.name, arch, device.index),
        device.index,
        blocks=sum(math.ceil(epilogue.width / VECTOR / tiling.tiles) for epilogue in program.epilogues),
        threads=32 * tiling.warps,
        pdl=arch >= 90,
        slots=tuple(plan.slots),
        ints=plan.ints,
        floats=plan.floats,
    )


@functools.cache
def source(program: MatvecProgram, tiling: Tiling, aligned: bool, stages: tuple[Path | str, ...]) -> str:
    """The whole translation unit."""
    threads, element = 32 * tiling.warps, TYPES[program.dtype]
    shape = {
        "DEPTH": program.depth,
        "ROWS": program.rows,
        "WARPS": tiling.warps,
        "LOADS": tiling.loads,
        "TILES": tiling.tiles,
        "MATRICES": len(program.epilogues[0].matrices),
        "VECTOR": VECTOR if aligned else 1,
        "X_VECTOR": program.prologue.loads[0].vector if aligned else 1,
        "STAGED": tiling.staged,
        "EARLY": tiling.early,
        "AHEAD": tiling.ahead,
    }
    prologue = PartWriter(program.prologue, Geometry(threads, math.ceil(program.depth / VECTOR / threads)), aligned)
    arguments = [prologue.closure(program.depth) if tiling.staged else prologue.row_pointer()]
    for epilogue in program.epilogues:
        writer = PartWriter(epilogue.part, Geometry(1, 1, math.ceil(epilogue.width / VECTOR)), aligned)
        matrices = ", ".join(
            f"Matrix<{element}>{{({element}*)a.p[{m.pointer}] + a.n[{m.offset}], a.n[{m.stride}]}}"
            for m in epilogue.matrices
        )
        arguments.append(f"epilogue<{epilogue.width}>({{{matrices}}}, {writer.closure(epilogue.width)})")
    lines = [
        f'#define HINT "{tiling.hint}"',
        '#define POLICY "' + ", 0x12F0000000000000" * ("cache_hint" in tiling.hint) + '"',
        *parts.preamble(stages, *program.counts, "mma.cuh", "matvec.cuh"),
        parts.shape(element, shape),
        parts.entry(program.name, threads),
        "matrix_vector<Shape>(" + ",\n".join(arguments) + ");",
    ]
    return "\n".join([*lines, "}", ""])
