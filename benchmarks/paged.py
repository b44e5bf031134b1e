"""Paged attention beside FlashAttention 3 and vLLM's Triton kernel, on one GPU. Run benchmarks/peers.py first."""

import argparse
import functools
import itertools
import math
import random
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import attrs
import peers
import torch
from timing import copy_bytes_per_us, device_us
from torch import Tensor

from opir.ir import ops

HEADS, KEY_HEADS, SIZE, PAGE = 32, 8, 128, 16
TOKEN_BYTES = 2 * KEY_HEADS * SIZE * 2
Lengths = list[tuple[int, int]]
"""Each sequence's new tokens, and its context."""

_random = random.Random(0)
DECODING = {f"{batch} x {keys}": [(1, keys)] * batch for batch in (1, 16, 128) for keys in (512, 4096, 32768)}
DECODING["64, ragged"] = [(1, int(2 ** _random.uniform(6, 15))) for _ in range(64)]
OTHERS = {
    "drafts of 5, 16 x 4096": [(5, 4096)] * 16,
    "a chunk of 512 in 4096": [(512, 4096)],
    "that chunk and 32 x 2048": [(1, 2048)] * 32 + [(512, 4096)],
}


@attrs.frozen
class Batch:
    query: Tensor
    keys: Tensor
    values: Tensor
    tables: Tensor
    lengths: Tensor
    starts: Tensor


def layers_of(lengths: Lengths) -> list[Batch]:
    """The batch for each of several layers, whose caches together do not fit in L2. The pages are shuffled."""
    counts = [-(-keys // PAGE) for _, keys in lengths]
    rows = torch.randperm(sum(counts), device="cuda", dtype=torch.int32).split(counts)
    tables = torch.nn.utils.rnn.pad_sequence(list(rows), batch_first=True)
    starts = [0, *itertools.accumulate(new for new, _ in lengths)]
    numbers = [torch.tensor(row, dtype=torch.int32, device="cuda") for row in ([n for _, n in lengths], starts)]
    new = functools.partial(torch.randn, dtype=torch.bfloat16, device="cuda")
    distinct = min(max(400_000_000 // (sum(counts) * PAGE * TOKEN_BYTES), 1) + 1, 100)
    # A large query sharpens the softmax, so that the check below can tell a wrong result from a mean of the values.
    return [
        Batch(4 * new(starts[-1], HEADS, SIZE), *new(2, sum(counts), PAGE, KEY_HEADS, SIZE), tables, *numbers)
        for _ in range(distinct)
    ]


def flash(library: Any, lengths: Lengths, first: Batch, splits: int) -> Callable[[Batch], Tensor]:
    """As vLLM calls it. Its schedule is worked out once for all layers, and that is not timed."""
    longest = tuple(map(max, zip(*lengths, strict=True)))
    sizes = len(lengths), *longest, HEADS, KEY_HEADS, SIZE, SIZE, torch.bfloat16, first.lengths, first.starts
    schedule = library.get_scheduler_metadata(*sizes, *[None] * 4, PAGE, 0, True, -1, -1, False, splits, None, 0)
    options = SIZE**-0.5, True, -1, -1, 0.0, True, schedule, splits, None, 0, None, 1, 0, None

    def attend(batch: Batch) -> Tensor:
        given = batch.query, batch.keys, batch.values, *[None] * 4, batch.starts, *[None] * 3, batch.lengths
        return library.fwd(*given, *longest, batch.tables, *[None] * 8, *options)[0]

    return attend


def unified(function: Any, lengths: Lengths) -> Callable[[Batch], Tensor]:
    """With the buffers for split-KV, and vLLM's threshold for using them."""
    most_new, longest = map(max, zip(*lengths, strict=True))
    threshold, segments = 128 // KEY_HEADS, 16
    buffers = [torch.empty(8 * threshold, HEADS, segments, *more, device="cuda") for more in ([SIZE], [], [])]

    def attend(batch: Batch) -> Tensor:
        out = torch.empty_like(batch.query)
        given = batch.query, batch.keys, batch.values, out, batch.starts, most_new, batch.lengths, longest
        function(*given, SIZE**-0.5, True, (-1, -1), batch.tables, 0.0, *[None] * 3, threshold, segments, *buffers)
        return out

    return attend


def ours(provider: str, first: Batch) -> Callable[[Batch], Tensor] | None:
    impl, bind = ops.paged_attention.impls[provider], ops.paged_attention.signature.bind
    if not impl.accepts(args := bind(*attrs.astuple(first, recurse=False))):
        return None
    run = impl.runner(args)
    return lambda batch: run(bind(*attrs.astuple(batch, recurse=False)))


def expected(batch: Batch) -> Tensor:
    """The result for the last sequence, from native in fp32."""
    start, pages = int(batch.starts[-2]), batch.tables[-1]
    table = torch.arange(len(pages), dtype=torch.int32, device="cuda")[None]
    heads = (part.float() for part in (batch.query[start:], batch.keys[pages], batch.values[pages]))
    return ops.paged_attention.native(*heads, table, batch.lengths[-1:], batch.starts[-2:] - start)


def timed(attend: Callable[[Batch], Tensor], layers: list[Batch], wanted: Tensor) -> float:
    if not (error := (attend(layers[0])[-len(wanted) :] - wanted).norm() / wanted.norm()) < 0.01:
        raise SystemExit(f"A result is off by {error:.1e}.")
    return device_us([functools.partial(attend, batch) for batch in layers * -(-6 // len(layers))], replays=5)


def measure(libraries: Any, lengths: Lengths) -> dict[str, float]:
    layers = layers_of(lengths)
    wanted = expected(layers[0])
    contenders = [(provider, ours(provider, layers[0])) for provider in ("cuda", "triton")]
    contenders.append(("vLLM", unified(libraries.unified, lengths)))
    # It chooses how to split for itself, or within the 32 that vLLM allows in a CUDA graph, or does not split.
    contenders += [("FA3", flash(libraries.flash, lengths, layers[0], splits)) for splits in (0, 32, 1)]
    # The clock follows the power that the last kernels drew, so each is timed in both orders, and its best counts.
    found: dict[str, float] = {}
    for name, attend in (*contenders, *reversed(contenders)):
        if attend:
            found[name] = min(timed(attend, layers, wanted), found.get(name, math.inf))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path)
    libraries, bandwidth, ratios = peers.load_attention(parser.parse_args().peers), copy_bytes_per_us(), []
    print(torch.cuda.get_device_name(), torch.__version__)
    for name, lengths in (DECODING | OTHERS).items():
        times = measure(libraries, lengths)
        ratio = min(times["FA3"], times["vLLM"]) / times.get("cuda", times["triton"])
        ratios += [ratio] * (name in DECODING)
        times["floor"] = sum(keys for _, keys in lengths) * TOKEN_BYTES / bandwidth
        print(f"{name:26}", *(f"{who} {us:7.1f}" for who, us in times.items()), f"{ratio:.2f}x", sep="  ", flush=True)
    print(f"Decoding: {statistics.geometric_mean(ratios):.2f}x the better peer, and {min(ratios):.2f}x at worst")


if __name__ == "__main__":
    main()
