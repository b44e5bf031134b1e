"""The thin skeleton in CUDA: launch geometry, and the kernel around `csrc/thin.cuh`."""

import functools
import math
from collections.abc import Mapping

import torch

from opir.ir import Op
from opir.ir.operands import VECTOR
from opir.providers.cuda import parts
from opir.providers.cuda.matvec import Tiling, bind_product
from opir.providers.cuda.parts import TYPES, Geometry, PartWriter, Stages, StageSource
from opir.providers.skeletons.provider import Launch
from opir.providers.skeletons.thin import ThinPlan, ThinProgram

_MOST_WARPS = 16


def _geometry(program: ThinProgram) -> Geometry:
    runs = math.ceil(program.k / VECTOR)
    chunks = math.ceil(runs / 32 / _MOST_WARPS)
    return Geometry(32 * math.ceil(runs / chunks / 32), chunks)


def launcher(plan: ThinPlan, stages: Mapping[Op, StageSource], device: torch.device) -> Launch:
    program = plan.program
    code = functools.partial(source, program, stages=parts.stages_of(plan.ops, stages))
    blocks = program.rows * sum(product.width for product in program.products)
    tiling = Tiling(_geometry(program).threads // 32, 1, 1)
    return bind_product(plan, code, tiling, blocks, {product.weight for product in program.products}, device)


@functools.cache
def source(program: ThinProgram, aligned: bool, stages: Stages) -> str:
    """The whole translation unit. After the plan's integers comes whether to load the weights early."""
    geometry, kind, (pointers, ints, floats) = _geometry(program), TYPES[program.dtype], program.counts
    shape = {"K": program.k, "ROWS": program.rows, "THREADS": geometry.threads, "CHUNKS": geometry.chunks}
    products = ", ".join(
        f"Thin<{kind}>{{({kind}*)a.p[{p.weight}] + a.n[{p.offset}], a.n[{p.stride}], "
        f"(float*)a.p[{p.output}], {p.width}}}"
        for p in program.products
    )
    prologue = PartWriter(program.prologue, geometry, aligned, stages).closure(program.k)
    lines = [
        *parts.preamble(stages, pointers, ints + 1, floats, "thin.cuh"),
        parts.shape("float", shape | {"VECTOR": VECTOR if aligned else 1}, kind),
        parts.entry(program.name, geometry.threads),
        f"thin_products<Shape>(a.n[{ints}], {prologue}, {{{products}}});",
    ]
    return "\n".join([*lines, "}", ""])
