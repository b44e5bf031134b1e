"""The C++ that loads a part's rows, calls its stages and stores its results, in any skeleton."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import attrs
import torch

from opir.ir import Op
from opir.ir.operands import VECTOR
from opir.providers.skeletons.plan import Access, Part, Ref

SOURCES = Path(__file__).parent / "csrc"
TYPES = {
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float32: "float",
    torch.float8_e4m3fn: "fp8",
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int32: "int",
    torch.int64: "long long",
}


@attrs.frozen
class StageSource:
    """C++ that goes into the namespace `stage`, and the name of an op's function there."""

    text: str
    function: str
    decoder: str = ""
    """For a product by a packed weight, its format's C++, which several stages may share."""


Stages = tuple[tuple[Op, StageSource], ...]


def stages_of(ops: Iterable[Op], registered: Mapping[Op, StageSource]) -> Stages:
    return tuple((op, registered[op]) for op in ops)


def preamble(stages: Stages, pointers: int, ints: int, floats: int, *headers: str) -> Iterator[str]:
    for header in ("values.cuh", "reduce.cuh", "memory.cuh", *headers):
        yield (SOURCES / header).read_text()
    texts = (text for _, source in stages for text in (source.decoder, source.text) if text)
    yield from ("namespace stage {", *dict.fromkeys(texts), "}")
    yield f"struct Parameters {{ void* p[{pointers}]; long long n[{ints}]; {f'float f[{floats}];' * bool(floats)} }};"


def shape(element: str, constants: Mapping[str, int], weight: str = "T") -> str:
    """What a skeleton written as a template is specialised on."""
    values = ", ".join(f"{name} = {int(value)}" for name, value in constants.items())
    types = f"using T = {element}; using W = {weight};"
    return f"using Index = unsigned; struct Shape {{ {types} static constexpr int {values}; }};"


def entry(name: str, threads: int, cluster: int = 1, resident: int | None = None) -> str:
    """`resident` limits the registers, so that a multiprocessor holds so many blocks."""
    bounds = f"{threads}, {resident}" if resident else threads
    attributes = f"__cluster_dims__({cluster})" * (cluster > 1)
    head = f'extern "C" __global__ __launch_bounds__({bounds}) {attributes}'
    return f"{head} void {name}(const __grid_constant__ Parameters a) {{"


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

    def layout(self, width: int) -> str:
        return f"Layout<{width}, {self.threads}, {self.chunks}, {self.tiles}>"


@attrs.frozen
class PartWriter:
    """Its code sees the parameters `a`, the layout `L`, the number `team`, and whether that team is `live`."""

    part: Part
    geometry: Geometry
    aligned: bool
    sources: Stages

    def closure(self, width: int, found: Mapping[int, str] | None = None) -> str:
        """The part in its three phases: `part.prefetch(team, live, wanted).load().compute(accumulators...)`.

        `found` has the C++ of the accumulators that the skeleton does not pass, by their numbers.
        """
        count, found = sum(ref.kind == "accumulator" for call in self.part.calls for ref in call.operands), found or {}
        given = (number for number in range(count) if number not in found)
        taken = ", ".join(self._operand(ref, 0) for ref in self.part.taken)
        lines = [
            f"Part{{[&](Index team, bool live, bool prefetch) {{ using L = {self.geometry.layout(width)};",
            *self.places("prefetch"),
            "return Placed{[=, &a] {",
            *self.loads(pinned=False),
            f"return Loaded{{[=, &a]({', '.join(f'const auto& accumulator{number}' for number in given)}) {{",
            *(f"const auto accumulator{number} = {code};" for number, code in found.items()),
            *self.stages(0),
            f"return {f'results({taken})' if len(self.part.taken) > 1 else taken}; }}}}; }}}}; }}}}",
        ]
        return "\n".join(lines)

    def row_pointer(self) -> str:
        """For a part with no stages: a function from a row's number to its address."""
        return f"[&](Index team) {{ {' '.join(self._indices())} return {self._address(self.part.loads[0], 0)}; }}"

    def places(self, prefetch: str) -> Iterator[str]:
        yield from self._indices()
        for name, load, row in self._loads():
            yield self._place(f"from{name}", load, row)
            if all(stride is None for stride in load.strides) and not load.period:
                yield f"if ({prefetch}) from{name}.prefetch();"
        for number, access in self.part.stores:
            yield from (self._place(f"to{number}_{row}", access, row) for row in range(self.geometry.rows))

    def addresses(self) -> list[str]:
        indices = [self._address(load.lookup.index, row) for _, load, row in self._loads() if load.lookup]
        return [*(f"from{name}.at" for name, _, _ in self._loads()), *indices]

    def loads(self, pinned: bool) -> Iterator[str]:
        lookups = [(name, load, load.lookup, row) for name, load, row in self._loads() if load.lookup]
        for name, _, lookup, row in lookups:
            yield f"const auto index{name} = *{self._address(lookup.index, row)};"
        for (number, access), row in itertools.product(self.part.stores, range(self.geometry.rows)):
            if access.lookup:
                yield f"const long long slot{number}_{row} = *{self._address(access.lookup.index, row)};"
        yield from (f"const auto load{name} = from{name}.load();" for name, load, _ in self._loads() if not load.lookup)
        if pinned:
            yield "issue_loads();"
        for name, load, lookup, _ in lookups:
            table = f"a.n[{lookup.limit}], a.n[{lookup.stride}] * {load.vector}"
            yield f"const auto load{name} = from{name}.look_up(index{name}, {table});"

    def stages(self, row: int) -> Iterator[str]:
        for place, call in enumerate(self.part.calls):
            if place and self.geometry.threads > 32 and self.geometry.tiles == 1:
                yield "__syncthreads();"  # the stage before may still be reading its reduction's shared memory
            names = ", ".join(f"exact{number}" for number, _ in call.results)
            operands = ", ".join(self._operand(ref, row) for ref in call.operands)
            stage = f"stage::{dict(self.sources)[call.op].function}({operands})"
            yield f"const auto {f'[{names}]' if len(call.results) > 1 else names} = {stage};"
            for number, dtype in call.results:
                yield f"const auto result{number} = to<{TYPES[dtype]}>(exact{number});"
                if access := dict(self.part.stores).get(number):
                    yield self._store(number, access, row)

    def _store(self, number: int, access: Access, row: int) -> str:
        if (lookup := access.lookup) is None:
            return f"if (live) to{number}_{row}.store(result{number});"
        slot, size = f"(unsigned long long)slot{number}_{row}", lookup.page_size
        shift = f"({slot} / {size} * a.n[{lookup.stride}] + {slot} % {size} * a.n[{lookup.row_stride}])"
        store = f"to{number}_{row}.store(result{number}, {shift} * {access.vector});"
        return f"if (live && {slot} < a.n[{lookup.limit}]) {store}"

    def _indices(self) -> Iterator[str]:
        tiles, last = self.geometry.tiles, len(self.part.sizes) - 1
        columns = VECTOR * self.geometry.chunks * self.geometry.threads
        yield f"const long long tile = (long long)(team % {tiles}) * {columns}; team /= {tiles};"
        for dim in range(last, -1, -1):
            step = self.geometry.rows if dim == last else 1
            size = f"((Index)a.n[{self.part.sizes[dim]}] / {step})"
            yield f"const long long i{dim} = " + (
                f"team % {size} * {step}; team /= {size};" if dim else f"team * {step};"
            )

    def _loads(self) -> list[tuple[str, Access, int]]:
        return [
            (f"{number}_{row}", load, row)
            for number, load in enumerate(self.part.loads)
            for row in range(self.geometry.rows if _varies(load) else 1)
        ]

    def _operand(self, ref: Ref, row: int) -> str:
        if ref.kind == "load":
            return f"load{ref.index}_{row if _varies(self.part.loads[ref.index]) else 0}"
        if ref.kind in ("result", "accumulator"):
            return f"{ref.kind}{ref.index}"
        if ref.kind == "float":
            return f"a.f[{ref.index}]"
        return "None{}" if ref.constant is None else f"Constant<{str(ref.constant).lower()}>{{}}"

    def _place(self, name: str, access: Access, row: int) -> str:
        options = f"{TYPES[access.dtype]}, L, {access.vector if self.aligned else 1}, {access.period}, {access.repeat}"
        return f"const Place<{options}> {name}({self._address(access, row)}, tile);"

    def _address(self, access: Access, row: int) -> str:
        indices = [f"i{dim}" for dim in range(len(access.strides) - 1)] + [f"(i{len(access.strides) - 1} + {row})"]
        terms = [f"{i} * a.n[{step}]" for i, step in zip(indices, access.strides, strict=True) if step is not None]
        terms += [] if access.offset is None else [f"a.n[{access.offset}]"]
        return f"(({TYPES[access.dtype]}*)a.p[{access.pointer}] + ({' + '.join(terms) or 0}) * {access.vector})"


def _varies(access: Access) -> bool:
    """Does it differ between the neighbouring rows that a team takes?"""
    return access.strides[-1] is not None or (access.lookup is not None and _varies(access.lookup.index))
