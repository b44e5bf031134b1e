"""The decoding skeleton in CUDA: launch geometry, and the kernels around `csrc/attention.cuh` and `csrc/latent.cuh`."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from opir import _torch
from opir.ir import Op
from opir.ir.operands import VECTOR
from opir.providers.cuda import launch, parts
from opir.providers.cuda.parts import TYPES, Geometry, PartWriter, Stages, StageSource
from opir.providers.skeletons import pdl
from opir.providers.skeletons.attention import DecodePlan, DecodeProgram, Heads
from opir.providers.skeletons.provider import Launch, architecture

PARTIAL_FLOATS = 12
MERGE_THREADS = 128
MOST_COLUMNS = 1152
"""Of all the heads that a block takes. Their partial results must fit in its shared memory."""


@attrs.frozen
class Tiling:
    """A block of `warps` takes `heads` query heads, `keys` at a time. A `cluster` of blocks merges its results."""

    heads: int
    keys: int
    warps: int
    cluster: int
    final: bool
    """Whether one cluster sees all of a head's keys."""
    ahead: int
    """How many of its chunks a warp reads the mask of at once."""
    fetched: int
    """How many of those it brings into L2 before the wait."""
    alone: bool = False
    """Whether a block may take so many registers that no second one fits on its multiprocessor."""


def _team(program: DecodeProgram) -> int:
    """The threads that take one head through the stages."""
    size = program.size if program.value_query else max(program.size, program.value_size)
    return min(1 << (size // VECTOR - 1).bit_length(), 32)


def _latent_tiling(plan: DecodePlan, arch: int) -> tuple[Tiling, int]:
    """A block's scores, and the results that a cluster sends it, must fit in its shared memory."""
    all_heads, clustered = plan.batch * plan.heads, arch >= 90
    short = clustered and plan.tokens <= 1024 and all_heads <= 32
    most = 4 if short else 8 if clustered and all_heads <= 128 else 16
    heads = max(n for n in range(1, most + 1) if plan.program.group % n == 0)
    keys, cluster = 128 if short else 64, 8 if most < 16 else 1
    # A block fills a multiprocessor, and clusters cannot use all of those. A second wave costs half as much again.
    blocks = 112 if cluster > 1 else 128
    splits = cluster if short else min(max(blocks * heads // all_heads, 1), math.ceil(plan.tokens / keys))
    cluster = min(cluster, 1 << (splits.bit_length() - 1))
    splits -= splits % cluster
    ahead = min(math.ceil(plan.tokens / (splits * keys)), 4)
    return Tiling(heads, keys, 8, cluster, splits == cluster, ahead, ahead), splits


def choose_tiling(plan: DecodePlan, arch: int) -> tuple[Tiling, int]:
    """And the number of blocks that share a head's keys. Measured on an H100."""
    program = plan.program
    if program.value_query:
        return _latent_tiling(plan, arch)
    size, most = max(program.size, program.value_size), min(128 // _team(program), 8)
    if size > 128 and plan.batch * plan.heads <= 16 and plan.tokens <= 2048:
        most = min(most, 2)  # a few wide heads would leave most multiprocessors idle
    # Each new token's key needs a team of threads. Twice the warps leave room for half the columns.
    crowded = program.queries * _team(program) > 128
    columns = MOST_COLUMNS // (1 + crowded)
    heads = max(n for n in range(1, most + 1) if program.group % n == 0 and n * size <= columns)
    keys, teams, largest = 32 if size <= 64 else 16, plan.batch * plan.heads // heads, 8 if arch >= 90 else 1
    chunks = math.ceil(plan.tokens / keys)
    # Over a short context, a second launch would cost more than it saves.
    short = chunks <= 16 * largest
    splits = min(max((128 if short else 256) // teams, 1), math.ceil(chunks / 4), largest if short else chunks)
    cluster = 1 << (splits.bit_length() - 1) if splits <= largest else min(largest, 4)
    if splits > 128 and size > 128:
        splits, cluster = 128, largest  # the second launch has fewer results to merge
    splits -= splits % cluster
    few_warps = teams * splits <= 128 and (splits <= 2 or heads == 1 or (teams <= 8 and heads >= 4))
    warps = 8 if crowded or (few_warps and heads * size <= 512 and chunks >= 4 * splits) else 4
    ahead = min(1 << (math.ceil(chunks / (warps * splits)) - 1).bit_length(), 8)
    fits_in_l2 = teams * plan.tokens * size <= 1 << 21
    # Blocks start on the first multiprocessors that the kernel before leaves, and would share those while others idle.
    alone = warps == 8 and teams * splits <= 64
    return Tiling(heads, keys, warps, cluster, splits == cluster, ahead, ahead if fits_in_l2 else 1, alone), splits


def launcher(plan: DecodePlan, stages: Mapping[Op, StageSource], device: torch.device) -> Launch:
    program, arch = plan.program, architecture(device)
    tiling, splits = choose_tiling(plan, arch)
    code = parts.stages_of(plan.ops, stages)
    columns, clusters = plan.batch * plan.heads * program.value_size, splits // tiling.cluster

    def bind(name: str, blocks: int, threads: int) -> Launch:
        return launch.bind(
            lambda aligned: source(program, tiling, aligned, code),
            name,
            arch,
            device.index,
            blocks=blocks,
            threads=threads,
            pdl=pdl.enabled(arch),
            slots=(*plan.slots, -1),
            ints=(*plan.ints, splits, columns),
            floats=plan.floats,
            narrow=plan.narrow,
        )

    attend = bind(program.name, plan.batch * plan.heads // tiling.heads * splits, 32 * tiling.warps)
    if tiling.final:
        return attend
    merge = bind(f"{program.name}_merge", math.ceil(columns / MERGE_THREADS), MERGE_THREADS)
    return with_merge(attend, merge, columns // VECTOR * clusters * PARTIAL_FLOATS, device)


def with_merge(attend: Launch, merge: Launch, floats: int, device: torch.device) -> Launch:
    """One launch after the other. Their last argument is a new workspace of so many floats."""
    empty = _torch.allocator(device)

    def both(tensors: Sequence[Any]) -> None:
        tensors = (*tensors, empty((floats,), (1,), torch.float32))
        attend(tensors)
        merge(tensors)

    return both


@functools.cache
def source(program: DecodeProgram, tiling: Tiling, aligned: bool, stages: Stages) -> str:
    """The whole translation unit. After the plan's parameters come the partials, the splits and the output's size."""
    pointers, ints, floats = program.counts
    element, team = TYPES[program.keys.dtype], _team(program)
    shape = {
        "SIZE": program.size,
        "VALUE_SIZE": program.value_size,
        "GROUP": program.group,
        "QUERIES": program.queries,
        "TOKENS_FIRST": program.tokens_first,
        "HEADS": tiling.heads,
        "KEYS": tiling.keys,
        "WARPS": tiling.warps,
        "CLUSTER": tiling.cluster,
        "TEAM": team,
        "VECTOR": VECTOR if aligned else 1,
        "BY_HEAD": program.mask_by_head,
        "FINAL": tiling.final,
        "AHEAD": tiling.ahead,
        "FETCHED": tiling.fetched,
    }

    def heads(tensor: Heads | None) -> str:
        if tensor is None:
            return "Heads<None, 0>{}"
        kind, strides = TYPES[tensor.dtype], f"a.n[{tensor.strides}], a.n[{tensor.strides + 1}]"
        return f"Heads<{kind}, {tensor.token_stride}>{{({kind}*)a.p[{tensor.pointer}], {strides}}}"

    output, partials = f"({element}*)a.p[{program.output}]", f"(Partial*)a.p[{pointers}]"
    call = [
        f"Decode<{element}>{{(int)a.n[0], (int)a.n[1], (int)a.n[{ints}], a.f[0], {output}, {partials}, "
        f"a.n[{program.mask_by_query}]}}",
        "None{}" if program.softcap is None else f"SoftCap{{a.f[{program.softcap}]}}",
        *map(heads, (program.keys, program.values, program.mask, program.sinks)),
        f"({TYPES[program.index[1]]}*)a.p[{program.index[0]}]" if program.index else "(None*)0",
    ]
    value_team = 32 * tiling.warps if program.value_query else team
    shares = (program.size, team), (program.size, team), (program.value_size, value_team)
    makers = [
        PartWriter(part, Geometry(threads, math.ceil(size / VECTOR / threads)), aligned, stages).closure(size)
        for part, (size, threads) in zip(program.parts, shares, strict=False)
    ]
    makers += ["Part{[](auto...) { return NOTHING; }}"] * (3 - len(makers))
    headers, function = ["mma.cuh", "cluster.cuh", "attention.cuh"], "decode"
    if program.value_query:
        headers, function, makers = [*headers, "latent.cuh"], "decode_latent", [*makers, heads(program.value_query)]
    lines = [
        *parts.preamble(stages, pointers + 1, ints + 2, floats, *headers),
        parts.shape(element, shape),
        parts.entry(program.name, 32 * tiling.warps, tiling.cluster, 1 if tiling.alone else None),
        f"{function}<Shape>(" + ",\n".join([*call, *makers]) + ");",
        "}",
    ]
    if not tiling.final:
        result = f"Output<Shape>{{{output}, 0, (int)a.n[0]}}"
        merge = f"merge_splits({result}, {partials}, a.n[{ints + 1}], a.n[{ints}] / {tiling.cluster});"
        lines += [parts.entry(f"{program.name}_merge", MERGE_THREADS), merge, "}"]
    return "\n".join([*lines, ""])
