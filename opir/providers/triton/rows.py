"""The row skeleton in Triton: launch geometry, and the kernel that loads, calls the stages and stores."""

import copy
import functools
import hashlib
import linecache
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import attrs
import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from opir.ir import Op
from opir.ir.operands import VECTOR
from opir.providers.skeletons import pdl
from opir.providers.skeletons.plan import Access, KernelArguments, Part, Plan, Program, Ref
from opir.providers.skeletons.provider import Launch, architecture
from opir.providers.triton import language, stages
from opir.providers.triton.launch import declining, over

_INTERPRETED = language.INTERPRETED.value
_FLOATS = {torch.float16: "tl.float16", torch.bfloat16: "tl.bfloat16", torch.float32: "tl.float32"}


@attrs.frozen
class Geometry:
    """A program takes a tile of `rows` by `columns`. A row has `tiles` of them."""

    rows: int
    columns: int
    tiles: int
    warps: int
    long_index: bool = False


def choose_geometry(plan: Plan) -> Geometry:
    width = plan.program.width
    columns = max(triton.next_power_of_2(width), VECTOR)
    if not plan.program.whole_rows:
        columns = min(columns, 1024)
    rows = max(1024 // columns, 1)
    if _INTERPRETED:
        # It costs milliseconds for each program, whatever the size of the tile.
        rows = min(max((1 << 16) // columns, 1), triton.next_power_of_2(max(plan.rows)))
    warps = min(max(rows * columns // 512, 4), 32)
    return Geometry(rows, columns, math.ceil(width / columns), warps, max(width, *plan.rows) >= 1 << 30)


def launch_options(geometry: Geometry, arch: int) -> dict[str, Any]:
    # No contraction: a product in one stage must not merge with a sum in the next, or fusing would change results.
    return {"num_warps": geometry.warps, "enable_fp_fusion": False, "launch_pdl": pdl.enabled(arch)}


def launcher(plan: Plan, registered: Mapping[Op, Any], device: torch.device) -> Launch:
    program, geometry = plan.program, choose_geometry(plan)
    arch = 0 if _INTERPRETED else architecture(device)
    blocks = [math.ceil(rows / geometry.rows) * geometry.tiles for rows in plan.rows]
    start = over(kernel(program, geometry, arch, tuple(registered[op] for op in program.ops)), sum(blocks))
    numbers = (*plan.ints, *plan.rows, *blocks, *plan.floats)
    options = launch_options(geometry, arch)
    return declining(lambda tensors: start(*pointers(plan, tensors), *numbers, **options))


def pointers(plan: KernelArguments, tensors: Sequence[Any]) -> list[Any]:
    # Triton refuses fp8 pointers before sm_89, so the kernel stores bytes.
    return [
        tensors[slot].view(torch.uint8) if dtype == torch.float8_e4m3fn else tensors[slot]
        for slot, dtype in plan.slots.items()
    ]


@functools.cache
def kernel(program: Program, geometry: Geometry, arch: int, code: tuple[Any, ...]) -> Any:
    """The Triton function. It takes pointers `p*`, integers `n*`, `rows*` and `blocks*`, and floats `f*`."""
    count = len(program.parts)
    ints = [f"n{i}" for i in range(program.int_count)] + [
        f"{kind}{i}" for kind in ("rows", "blocks") for i in range(count)
    ]
    parameters = [f"p{i}" for i in range(len(program.pointers))] + ints + [f"f{i}" for i in range(program.float_count)]
    lines = ["gdc_launch_dependents()"] if arch >= 90 else []
    for number, part in enumerate(program.parts):
        lines.append(f"block = tl.program_id(0){''.join(f' - blocks{earlier}' for earlier in range(number))}")
        writer = PartWriter(part, program.width, geometry, arch)
        body = [*writer.tile(f"rows{number}"), *["gdc_wait()"] * (arch >= 90), *writer.stages()]
        lines += body if count == 1 else [f"if (block >= 0) & (block < blocks{number}):", *(f"    {b}" for b in body)]
    return jit(program.name, parameters, ints, lines, dict(zip(program.ops, code, strict=True)))


def jit(
    name: str, parameters: list[str], ints: list[str], lines: list[str], code: Mapping[Op, Any], **helpers: Any
) -> Any:
    """A Triton function with these lines, which may call the stages in `code`. It is not specialised on `ints`."""
    text = f"def {name}({', '.join(parameters)}):\n" + "".join(f"    {line}\n" for line in lines)

    # Triton reads a function's source through `inspect`, which finds it in the line cache.
    filename = f"<{name}-{hashlib.sha256(text.encode()).hexdigest()[:12]}>"
    linecache.cache[filename] = (len(text), None, text.splitlines(keepends=True), filename)
    scope = {"__name__": __name__, "tl": tl, "gdc_launch_dependents": gdc_launch_dependents, "gdc_wait": gdc_wait}
    scope |= {helper: getattr(language, helper) for helper in ("narrow", "widen", "to_fp8", "to_int8")} | helpers
    for op, stage in code.items():
        scope[f"stage_{op.name}"] = getattr(stages, stage) if isinstance(stage, str) else _apart(stage, op)
    exec(compile(text, filename, "exec"), scope)
    return triton.jit(scope[name], do_not_specialize=ints)


def _apart(stage: Any, op: Op) -> Any:
    """Triton builds one function for each qualified name, so it would take two stages called `_` for the same."""
    own = copy.copy(stage)
    own.__qualname__ = f"stage_of_{op.name}"
    return own


@attrs.frozen
class PartWriter:
    """The source lines of one part, for rows of `width` columns."""

    part: Part
    width: int
    geometry: Geometry
    arch: int

    def tile(self, rows: str) -> Iterator[str]:
        """From `block`, the program's `row`s, which of them are `live`, and its `tile` of the columns."""
        geometry = self.geometry
        yield f"wide_block = block.to({'tl.int64' if geometry.long_index else 'tl.int32'})"
        yield f"tile = wide_block % {geometry.tiles}"
        yield f"row = wide_block // {geometry.tiles} * {geometry.rows} + tl.arange(0, {geometry.rows})[:, None]"
        yield f"live = row < {rows}"
        yield from self.coordinates()

    def coordinates(self) -> Iterator[str]:
        sizes, columns = self.part.sizes, self.geometry.columns
        yield f"column = tile * {columns} + tl.arange(0, {columns})[None, :]"
        yield "outer = row"
        for dim in range(len(sizes) - 1, 0, -1):
            yield f"i{dim} = (outer % n{sizes[dim]}).to(tl.int64)"
            yield f"outer = outer // n{sizes[dim]}"
        yield "i0 = outer.to(tl.int64)"

    def stages(self) -> Iterator[str]:
        """The loads, the calls and the stores."""
        part, geometry, width = self.part, self.geometry, self.width
        for number, load in enumerate(part.loads):
            yield from self._load(f"load{number}", load)
        for call in part.calls:
            operands = ", ".join(map(self._operand, call.operands))
            yield f"{', '.join(f'exact{n}' for n, _ in call.results)} = stage_{call.op.name}({operands}, {width})"
            for number, dtype in call.results:
                yield f"result{number} = {self._rounded(f'exact{number}', dtype)}"
        for number, access in part.stores:
            count = max(geometry.columns // access.repeat, 1) if access.repeat != width else 1
            column = "column" if access.repeat == 1 else f"(tile * {count} + tl.arange(0, {count})[None, :])"
            mask = self._mask(True, f"({column} < {width // access.repeat})")
            rows = "" if _by_row(access) else " + 0 * i0"
            if lookup := access.lookup:
                size = lookup.page_size
                yield f"slot = tl.load({self._address(lookup.index)} + 0 * i0, live, -1).to(tl.int64)"
                rows = (
                    f" + (slot // {size} * n{lookup.stride} + slot % {size} * n{lookup.row_stride}) * {access.vector}"
                )
                mask = f"(slot >= 0) & (slot < n{lookup.limit})" + f" & {mask}" * (mask != "None")
            yield f"tl.store({self._address(access)}{rows} + {column}, result{number}, {mask})"

    def _load(self, name: str, access: Access) -> Iterator[str]:
        address, by_row = self._address(access), _by_row(access)
        if access.period == 1 and not access.lookup and not by_row:
            yield f"{name} = tl.load({address})"
            return
        column = f"column // {access.repeat} % {access.period}" if access.period else "column"
        mask = self._mask(by_row, None if access.period else f"(column < {self.width})")
        if lookup := access.lookup:
            yield f"{name}_row = tl.load({self._address(lookup.index)} + 0 * i0, live, 0).to(tl.int64)"
            yield f"{name}_inside = ({name}_row >= 0) & ({name}_row < n{lookup.limit})"
            address += f" + tl.where({name}_inside, {name}_row, 0) * n{lookup.stride} * {access.vector}"
        yield f"{name} = tl.load({address} + {column}, {mask}, {None if mask == 'None' else 0})"
        if lookup:
            yield f"{name} = narrow(tl.where({name}_inside, widen({name}), float('nan')), {name}.dtype)"

    def _mask(self, by_row: bool, by_column: str | None) -> str:
        """Only the masks that can be false."""
        geometry = self.geometry
        ragged = geometry.columns * geometry.tiles != self.width
        masks = ["live" if by_row and geometry.rows > 1 else None, by_column if ragged else None]
        return " & ".join(filter(None, masks)) or "None"

    def _address(self, access: Access) -> str:
        terms = [f"i{dim} * n{stride}" for dim, stride in enumerate(access.strides) if stride is not None]
        terms += [] if access.offset is None else [f"n{access.offset}.to(tl.int64)"]
        # The constant factor tells Triton how rows are aligned.
        return f"p{access.pointer}" + (f" + ({' + '.join(terms)}) * {access.vector}" if terms else "")

    def _operand(self, ref: Ref) -> str:
        if ref.kind == "constant":
            return repr(ref.constant)
        return f"{'f' if ref.kind == 'float' else ref.kind}{ref.index}"

    def _rounded(self, value: str, dtype: torch.dtype) -> str:
        if dtype == torch.float8_e4m3fn:
            return f"to_fp8({value}, {self.arch >= 90})"
        return f"to_int8({value})" if dtype == torch.int8 else f"narrow({value}, {_FLOATS[dtype]})"


def _by_row(access: Access) -> bool:
    return any(stride is not None for stride in access.strides)
