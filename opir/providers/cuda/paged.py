"""Paged attention in CUDA: launch geometry, and the kernels around `csrc/paged.cuh`."""

import functools
import math
from collections.abc import Mapping

import attrs
import torch

from opir.ir import Op
from opir.ir.operands import VECTOR
from opir.providers.cuda import launch, parts
from opir.providers.cuda.attention import MERGE_THREADS, MOST_COLUMNS, PARTIAL_FLOATS, with_merge
from opir.providers.cuda.parts import TYPES, StageSource
from opir.providers.skeletons import pdl
from opir.providers.skeletons.paged import PagedPlan, PagedProgram
from opir.providers.skeletons.provider import Launch, architecture

_WARPS = 4
_ROWS = 8
"""The pairs of a head and a token that one block has room for."""


@attrs.frozen
class Tiling:
    """A block takes `heads` query heads of `queries` tokens, `keys` at a time."""

    heads: int
    queries: int
    keys: int
    cluster: int
    final: bool
    """Whether one cluster sees all of a sequence's keys, however long it is."""
    guesses: bool
    """Whether a block finds its job before the wait, and fetches its first keys into L2. That takes a small batch."""


def _most_tiles(plan: PagedPlan, queries: int) -> int:
    """Each sequence may end in a tile that is not full, and so may the padding on either side of them."""
    return min(plan.tokens, plan.tokens // queries + plan.sequences + 2)


def choose_tiling(plan: PagedPlan, arch: int) -> tuple[Tiling, int]:
    """And into about how many pieces the keys of the whole batch are cut. Measured on an H100."""
    program = plan.program
    size = max(program.size, program.value_size)
    rows = min(_ROWS, MOST_COLUMNS // size)
    heads = max(n for n in range(1, rows + 1) if program.group % n == 0)
    queries = rows // heads if plan.tokens > plan.sequences else 1
    keys, clusters = 32 if size <= 64 else 16, plan.heads // heads
    teams, chunks = math.ceil(plan.tokens / queries) * clusters, math.ceil(plan.window / keys)
    cluster = min(max(256 // teams, 1), math.ceil(chunks / 4), 8 if arch >= 90 else 1)
    cluster = 1 << (cluster.bit_length() - 1)
    # Over a short context, a second launch would cost more than it saves.
    final = chunks <= 32 * cluster
    if final:
        blocks = 0
    elif teams >= 256 and queries == 1:
        blocks = 2112  # several waves, so that the last one is short
    elif teams * chunks <= 8192:
        blocks = 384
    else:
        blocks, cluster = 512, min(cluster, 2 if teams < 128 else 1)  # one full wave
    tiling = Tiling(heads, queries, keys, cluster, final, guesses=plan.sequences + 2 <= 32)
    return tiling, max(blocks // (clusters * cluster), 1)


def launcher(plan: PagedPlan, _: Mapping[Op, StageSource], device: torch.device) -> Launch:
    program, call, arch = plan.program, plan.call, architecture(device)
    tiling, pieces = choose_tiling(plan, arch)
    jobs = _most_tiles(plan, tiling.queries) + pieces - 1
    indices, heads = (call.starts, call.lengths, call.tables), (call.query, call.keys, call.values)
    narrow = [*indices, call.sinks or call.starts]
    ints = [*(view.strides[-1] for view in narrow), call.tables.strides[0]]
    ints += [plan.tokens, plan.heads, plan.sequences, plan.pages, plan.capacity, plan.window, pieces, jobs]
    ints += [step for view in heads for step in (view.strides[0], view.strides[-2])]

    def bind(name: str, blocks: int, threads: int) -> Launch:
        return launch.bind(
            lambda aligned: source(program, tiling, aligned),
            name,
            arch,
            device.index,
            blocks=blocks,
            threads=threads,
            pdl=pdl.enabled(arch),
            slots=(*(view.slot for view in (*narrow, *heads)), -1 if tiling.final else -2, -1),
            ints=ints,
            floats=(plan.scale, plan.softcap or 0.0),
            narrow=len(narrow),
        )

    attend = bind(program.name, jobs * plan.heads // tiling.heads * tiling.cluster, 32 * _WARPS)
    if tiling.final:
        return attend
    columns = plan.heads * program.value_size
    merge = bind(f"{program.name}_merge", math.ceil(plan.tokens * columns / MERGE_THREADS), MERGE_THREADS)
    floats = 4 * plan.tokens + jobs * tiling.queries * columns // VECTOR * PARTIAL_FLOATS
    return with_merge(attend, merge, floats, device)


@functools.cache
def source(program: PagedProgram, tiling: Tiling, aligned: bool) -> str:
    """The whole translation unit. Its parameters are in the order that `launcher` gives them."""
    element = TYPES[program.dtype]
    shape = {
        "SIZE": program.size,
        "VALUE_SIZE": program.value_size,
        "GROUP": program.group,
        "PAGE": program.page_size,
        "QUERIES": tiling.queries,
        "HEADS": tiling.heads * tiling.queries,
        "KEYS": tiling.keys,
        "WARPS": _WARPS,
        "CLUSTER": tiling.cluster,
        "VECTOR": VECTOR if aligned else 1,
        "FINAL": tiling.final,
        "GUESSES": tiling.guesses,
    }
    indices = (f"{{(const int*)a.p[{n}], a.n[{n}]}}" for n in range(3))
    batch = f"Batch{{{', '.join([*indices, 'a.n[4]', *(f'(int)a.n[{n}]' for n in range(5, 13))])}}}"
    heads = [
        f"Heads<{element}, {stride}>{{({element}*)a.p[{4 + n}], a.n[{13 + 2 * n}], a.n[{14 + 2 * n}]}}"
        for n, stride in enumerate((0, *program.slot_strides))
    ]
    sink = program.sink_dtype and TYPES[program.sink_dtype]
    sinks = f"Heads<{sink}, 0>{{({sink}*)a.p[3], 0, a.n[3]}}" if sink else "Heads<None, 0>{}"
    results = f"({element}*)a.p[7], (Pieces*)a.p[8]"
    call = [batch, "a.f[0]", "SoftCap{a.f[1]}" if program.capped else "None{}", *heads, sinks, results]
    # With 128 registers, a multiprocessor holds 16 warps. Larger heads need more.
    resident = 16 // _WARPS if max(program.size, program.value_size) <= 128 and aligned else None
    lines = [
        *parts.preamble((), 9, 19, 2, "mma.cuh", "cluster.cuh", "attention.cuh", "paged.cuh"),
        parts.shape(element, shape),
        parts.entry(program.name, 32 * _WARPS, tiling.cluster, resident),
        "decode_paged<Shape>(" + ",\n".join(call) + ");",
        "}",
    ]
    if not tiling.final:
        lines += [parts.entry(f"{program.name}_merge", MERGE_THREADS), f"merge_pieces<Shape>({batch}, {results});", "}"]
    return "\n".join([*lines, ""])
