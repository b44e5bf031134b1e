"""The tiled product by a packed weight, in CUDA: launch geometry, and the kernel around `csrc/tiled.cuh`."""

import functools
import math
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir.ir import Op
from opir.providers.cuda import launch, parts, unpack
from opir.providers.cuda.parts import TYPES, Stages, StageSource
from opir.providers.skeletons import pdl
from opir.providers.skeletons.many import Decoding, ManyRowsPlan
from opir.providers.skeletons.provider import Launch

ARCHITECTURE = "90a"
_THREADS, _STEP, _MOST_BUFFERS = 384, 128, 8
_SHARED_BYTES = 228 * 1024
"""Of a multiprocessor."""
_BLOCKS = (32, 1, 2), (64, 1, 2), (64, 2, 1), (128, 1, 1), (128, 2, 1), (256, 1, 1)
"""The `rows`, `tiles` and `resident` to choose among."""


@attrs.frozen
class Tiling:
    """A `cluster` of blocks takes `rows` by `tiles` of 128 outputs. A multiprocessor holds `resident` blocks."""

    rows: int
    tiles: int
    resident: int
    cluster: int

    @property
    def columns(self) -> int:
        return 128 * self.tiles

    def blocks(self, rows: int, n: int) -> int:
        return math.ceil(rows / self.rows) * math.ceil(n / self.columns) * self.cluster


@attrs.frozen
class TiledProgram:
    """What the tiled product's kernel is specialised on."""

    decoding: Decoding
    tiling: Tiling
    biased: bool
    ragged: bool
    """Whether K ends within a step."""
    vector: int
    """How many results are stored at once."""

    @property
    def name(self) -> str:
        return f"opir_{self.decoding.op.name}_tiled"

    @property
    def memory(self) -> tuple[int, int]:
        """The number of buffers, and the bytes of dynamic shared memory. 1 KiB of those goes to aligning the rest."""
        own, tiling = self.decoding, self.tiling
        group = own.scale_dtype.itemsize + (own.zero_dtype or torch.uint8).itemsize
        buffer = 2 * _STEP * tiling.rows + tiling.columns * (_STEP * own.format.bits // 8 + _scales(own) * group)
        buffer, sums = (math.ceil(size / 1024) * 1024 for size in (buffer, 4 * tiling.rows * (tiling.columns + 4)))
        # The barriers and the driver also take up to 1 KiB each.
        buffers = min((_SHARED_BYTES // tiling.resident - 3072) // buffer, _MOST_BUFFERS)
        return buffers, max(buffers * buffer, sums) + 1024


def _scales(decoding: Decoding) -> int:
    """How many an output needs in a step."""
    return _STEP // math.gcd(_STEP, decoding.group_size)


def choose_tiling(decoding: Decoding, rows: int, n: int, k: int, processors: int) -> Tiling:
    """The quickest by a rough count of cycles, fitted to timings on an H100."""
    steps = math.ceil(k / _STEP)

    def cycles(tiling: Tiling) -> float:
        # Larger clusters do not fit evenly into the groups that the multiprocessors come in.
        each = math.ceil(tiling.blocks(rows, n) / (processors if tiling.cluster <= 2 else 0.91 * processors))
        step, waves = tiling.columns * (tiling.rows / 16 + 3), math.ceil(each / tiling.resident)
        ends = tiling.rows * tiling.columns / 8 * min(tiling.cluster, 2)
        # A small block that is alone on its multiprocessor cannot hide the latency of its steps.
        busy = max(each * step, waves * (800 + step / 2))
        return math.ceil(steps / tiling.cluster) * busy + each * ends + 4000 * waves

    # A loader holds a step's scales and zero points in its few registers.
    blocks = [block for block in _BLOCKS if block[1] == 1 or decoding.zero_dtype is None or _scales(decoding) < 4]
    clusters = [cluster for cluster in (1, 2, 3, 4, 6, 8) if cluster <= steps]
    return min((Tiling(*block, cluster) for block in blocks for cluster in clusters), key=cycles)


def program_of(plan: ManyRowsPlan, processors: int) -> TiledProgram:
    (*leading, n), k = plan.shape, plan.given["x"].shape[-1]
    tiling = choose_tiling(plan.decoding, math.prod(leading), n, k, processors)
    return TiledProgram(plan.decoding, tiling, plan.given["bias"] is not None, k % _STEP > 0, 1 if n % 4 else 4)


def launcher(plan: ManyRowsPlan, stages: Mapping[Op, StageSource], device: torch.device) -> Launch:
    program = program_of(plan, torch.cuda.get_device_properties(device).multi_processor_count)
    tiling, shared, code_bytes = program.tiling, program.memory[1], _STEP * plan.decoding.format.bits // 8
    rows, n, k = math.prod(plan.shape[:-1]), plan.shape[-1], plan.given["x"].shape[-1]
    start = launch.bind_bytes(
        source(program, parts.stages_of([plan.decoding.op], stages)),
        program.name,
        ARCHITECTURE,
        device.index,
        blocks=tiling.blocks(rows, n),
        threads=_THREADS,
        shared=shared,
        pdl=pdl.enabled(90),
    )
    grids, x_slot, weight_slot = ("scale", "zero", "bias"), plan.slot("x"), plan.slot("weight")
    slots = *map(plan.slot, grids), len(plan.given)
    ints = struct.pack("12q", *unpack.strides(*(plan.given[name] for name in grids)), rows, n, k)

    def run(tensors: Sequence[Any]) -> None:
        x, codes = _copyable(tensors[x_slot].reshape(rows, k)), _copyable(tensors[weight_slot])
        maps = launch.tensor_map(x, tiling.rows, 64) + launch.tensor_map(codes, tiling.columns, code_bytes)
        pointers = (0 if tensors[slot] is None else tensors[slot].data_ptr() for slot in slots)
        start(maps + struct.pack("4Q", *pointers) + ints)

    return run


def _copyable(matrix: Tensor) -> Tensor:
    """The copy engine needs rows that are contiguous, apart, and aligned to 16 bytes."""
    apart, step = matrix.stride()
    fits = step == 1 and apart >= matrix.shape[1] and (matrix.data_ptr() | apart * matrix.itemsize) % 16 == 0
    return matrix if fits else matrix.clone(memory_format=torch.contiguous_format)


def _warpgroup_mma(element: str, rows: int) -> str:
    """As `mma`, for 64 rows of A and all the rows of B. The instruction lists each of its sums."""
    count = rows // 2
    sums, a = (", ".join(f"%{i}" for i in places) for places in (range(count), range(count, count + 4)))
    return f"""INLINE void warpgroup_mma(float* sums, const unsigned* a, const unsigned* low, unsigned long long b) {{
  asm volatile("wgmma.mma_async.sync.aligned.m64n{rows}k16.f32.{element}.{element} "
               "{{{sums}}}, {{{a}}}, %{count + 4}, 1, 1, 1, 0;"
               : {", ".join(f'"+f"(sums[{i}])' for i in range(count))}
               : "r"(a[0]), "r"(low[0]), "r"(a[1]), "r"(low[1]), "l"(b));
}}"""


@functools.cache
def source(program: TiledProgram, stages: Stages) -> str:
    """The whole translation unit."""
    own, tiling, element = program.decoding, program.tiling, TYPES[program.decoding.dtype]
    shape = {
        "ROWS": tiling.rows,
        "TILES": tiling.tiles,
        "RESIDENT": tiling.resident,
        "CLUSTER": tiling.cluster,
        "BUFFERS": program.memory[0],
        "SHARED_BYTES": program.memory[1],
        "GROUP": own.group_size,
        "GROUP_ROWS": own.group_rows,
        "SCALES": _scales(own),
        "RAGGED": program.ragged,
        "VECTOR": program.vector,
    }
    dtypes = own.scale_dtype, own.zero_dtype, own.dtype if program.biased else None
    types = ", ".join("None" if dtype is None else TYPES[dtype] for dtype in dtypes)
    grids = ", ".join(unpack.grid(dtype, number) for number, dtype in enumerate(dtypes))
    cluster = f"__cluster_dims__({tiling.cluster})" * (tiling.cluster > 1)
    lines = [
        *parts.preamble(stages, 4, 12, 0, *unpack.HEADERS, "pipeline.cuh"),
        _warpgroup_mma(element, tiling.rows),
        (parts.SOURCES / "tiled.cuh").read_text(),
        parts.shape(element, shape),
        "struct Given { TensorMap x, codes; Parameters a; };",
        f'extern "C" __global__ __launch_bounds__({_THREADS}, {tiling.resident}) {cluster}',
        f"void {program.name}(const __grid_constant__ Given given) {{ const Parameters& a = given.a;",
        f"TiledProduct<Shape, {own.format.decoder}, {types}>{{given.x, given.codes, {grids}, ({element}*)a.p[3],",
        "(int)a.n[9], (int)a.n[10], (int)a.n[11]}.run();",
    ]
    return "\n".join([*lines, "}", ""])
