"""The row skeleton in CUDA: launch geometry, and the kernel that loads, calls the stages and stores."""

import functools
import math
from collections.abc import Iterator, Mapping
from pathlib import Path

import attrs
import torch

from opir.ir import Op
from opir.providers.cuda import launch
from opir.providers.rows.plan import VECTOR, Access, Part, Plan, Program, Ref
from opir.providers.rows.provider import Launch, Stage, architecture

_HEADERS = [Path(__file__).parent / "csrc" / name for name in ("values.cuh", "reduce.cuh", "memory.cuh")]
_TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "float",
    torch.float8_e4m3fn: "fp8",
    torch.int8: "signed char",
    torch.int32: "int",
    torch.int64: "long long",
}


@attrs.frozen
class Geometry:
    """A team of `threads` holds one tile of a row, each thread `chunks` runs of `VECTOR` columns of it."""

    threads: int
    chunks: int
    tiles: int = 1
    teams: int = 1
    """Teams in a block."""
    rows: int = 1
    """Neighbouring rows that a team takes in turn, loading once what they share."""
    long_index: bool = False


def choose_geometry(plan: Plan) -> Geometry:
    """The thresholds were measured on an H100. No choice here changes a result."""
    program = plan.program
    runs = math.ceil(program.width / VECTOR)
    if runs <= 32:
        threads = 1 << (runs - 1).bit_length()
        shared = math.gcd(2, *(sizes[-1] for sizes in plan.sizes)) if sum(plan.rows) * threads >= 1 << 19 else 1
        geometry = Geometry(threads, 1, teams=128 // threads, rows=shared)
    elif program.whole_rows:
        # Two runs a thread keep more bytes in flight. One is quicker while the call fits on the chip at once.
        chunks = max(1 if runs <= 128 or sum(plan.rows) * runs <= 1 << 18 else 2, math.ceil(runs / 1024))
        geometry = Geometry(32 * math.ceil(runs / chunks / 32), chunks)
    else:
        # Small blocks spread a small call over the chip. A large call could not start them fast enough.
        tiles = math.ceil(runs / (64 if sum(plan.rows) * runs < 1 << 16 else 128))
        geometry = Geometry(32 * math.ceil(runs / tiles / 32), 1, tiles)
    return attrs.evolve(geometry, long_index=max(plan.rows) * geometry.tiles >= 1 << 31)


def launcher(plan: Plan, stages: Mapping[Op, Stage], device: torch.device) -> Launch:
    program, geometry, arch = plan.program, choose_geometry(plan), architecture(device)
    teams = [rows // geometry.rows * geometry.tiles for rows in plan.rows]
    blocks = [math.ceil(count / geometry.teams) for count in teams]
    code = tuple(dict.fromkeys(stages[op].code for op in program.ops))
    return launch.bind(
        lambda aligned: launch.load(source(program, geometry, aligned, code), program.name, arch, device.index),
        device.index,
        blocks=sum(blocks),
        threads=geometry.threads * geometry.teams,
        pdl=arch >= 90,
        slots=tuple(plan.slots),
        ints=(*plan.ints, *teams, *blocks),
        floats=plan.floats,
    )


@functools.cache
def source(program: Program, geometry: Geometry, aligned: bool, stages: tuple[Path | str, ...]) -> str:
    """The whole translation unit."""
    count = len(program.parts)
    floats = f" float f[{program.float_count}];" if program.float_count else ""
    lines = [
        *(header.read_text() for header in _HEADERS),
        "namespace stage {",
        *(code.read_text() if isinstance(code, Path) else code for code in stages),
        "}",
        f"using L = Layout<{program.width}, {geometry.threads}, {geometry.chunks}, {geometry.tiles}>;",
        f"using Index = {'unsigned long long' if geometry.long_index else 'unsigned'};",
        f"struct Parameters {{ void* p[{len(program.pointers)}]; "
        f"long long n[{program.int_count}], teams[{count}], blocks[{count}];{floats} }};",
        f'extern "C" __global__ __launch_bounds__({geometry.threads * geometry.teams}) '
        f"void {program.name}(const __grid_constant__ Parameters a) {{",
        "let_next_kernel_start();",
        "Index block = blockIdx.x;",
    ]
    for number, part in enumerate(program.parts):
        body = list(_PartWriter(part, geometry, aligned).lines(f"(Index)a.teams[{number}]"))
        blocks = f"(Index)a.blocks[{number}]"
        lines += (
            body if number == count - 1 else [f"if (block < {blocks}) {{", *body, "return;", "}", f"block -= {blocks};"]
        )
    return "\n".join([*lines, "}", ""])


@attrs.frozen
class _PartWriter:
    part: Part
    geometry: Geometry
    aligned: bool

    def lines(self, teams: str) -> Iterator[str]:
        part, geometry = self.part, self.geometry
        if geometry.teams == 1:
            yield "Index team = block; constexpr bool live = true;"
        else:
            # Spare teams repeat the last row and store nothing: a shuffle needs the whole warp.
            yield f"Index team = block * {geometry.teams} + threadIdx.x / {geometry.threads};"
            yield f"const bool live = team < {teams}; if (!live) team = {teams} - 1;"
        yield f"const long long tile = (long long)(team % {geometry.tiles}) * L::TILE; team /= {geometry.tiles};"
        last = len(part.sizes) - 1
        for dim in range(last, -1, -1):
            step = geometry.rows if dim == last else 1
            size = f"((Index)a.n[{part.sizes[dim]}] / {step})"
            yield f"const long long i{dim} = " + (
                f"team % {size} * {step}; team /= {size};" if dim else f"team * {step};"
            )
        loads = [
            (f"{number}_{row}", load, row)
            for number, load in enumerate(part.loads)
            for row in range(geometry.rows if _varies(load) else 1)
        ]
        for name, load, row in loads:
            yield self._place(f"from{name}", load, row)
            if all(stride is None for stride in load.strides) and not load.period:
                yield f"if (block < L::TILES) from{name}.prefetch();"
        for number, access in part.stores:
            yield from (self._place(f"to{number}_{row}", access, row) for row in range(geometry.rows))
        indices = {name: self._address(load.lookup.index, row) for name, load, row in loads if load.lookup}
        addresses = [*(f"from{name}.at" for name, _, _ in loads), *indices.values()]
        yield f"wait_for_previous_kernel({', '.join(addresses)});"
        yield from (f"const auto index{name} = *{address};" for name, address in indices.items())
        yield from (f"const auto load{name} = from{name}.load();" for name, load, _ in loads if not load.lookup)
        yield "issue_loads();"
        for name, load, _ in loads:
            if lookup := load.lookup:
                table = f"a.n[{lookup.limit}], a.n[{lookup.stride}] * {load.vector}"
                yield f"const auto load{name} = from{name}.look_up(index{name}, {table});"
        for row in range(geometry.rows):
            yield from ("{", *self._stages(row), "}")

    def _stages(self, row: int) -> Iterator[str]:
        for place, call in enumerate(self.part.calls):
            if place and self.geometry.threads > 32 and self.geometry.tiles == 1:
                yield "__syncthreads();"  # the stage before may still be reading its reduction's shared memory
            names = ", ".join(f"exact{number}" for number, _ in call.results)
            operands = ", ".join(self._operand(ref, row) for ref in call.operands)
            yield f"const auto {f'[{names}]' if len(call.results) > 1 else names} = stage::{call.op.name}({operands});"
            for number, dtype in call.results:
                yield f"const auto result{number} = to<{_TYPES[dtype]}>(exact{number});"
                if number in dict(self.part.stores):
                    yield f"if (live) to{number}_{row}.store(result{number});"

    def _operand(self, ref: Ref, row: int) -> str:
        if ref.kind == "load":
            return f"load{ref.index}_{row if _varies(self.part.loads[ref.index]) else 0}"
        if ref.kind == "result":
            return f"result{ref.index}"
        if ref.kind == "float":
            return f"a.f[{ref.index}]"
        return "None{}" if ref.constant is None else f"Constant<{str(ref.constant).lower()}>{{}}"

    def _place(self, name: str, access: Access, row: int) -> str:
        options = f"{_TYPES[access.dtype]}, L, {access.vector if self.aligned else 1}, {access.period}, {access.repeat}"
        return f"const Place<{options}> {name}({self._address(access, row)}, tile);"

    def _address(self, access: Access, row: int) -> str:
        indices = [f"i{dim}" for dim in range(len(access.strides) - 1)] + [f"(i{len(access.strides) - 1} + {row})"]
        terms = [f"{i} * a.n[{step}]" for i, step in zip(indices, access.strides, strict=True) if step is not None]
        terms += [] if access.offset is None else [f"a.n[{access.offset}]"]
        return f"(({_TYPES[access.dtype]}*)a.p[{access.pointer}] + ({' + '.join(terms) or 0}) * {access.vector})"


def _varies(access: Access) -> bool:
    """Does it differ between the neighbouring rows that a team takes?"""
    return access.strides[-1] is not None or (access.lookup is not None and _varies(access.lookup.index))
