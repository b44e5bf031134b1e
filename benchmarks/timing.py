"""How the benchmarks measure."""

import statistics
import time
from collections.abc import Callable, Sequence

import torch


def device_us(calls: Sequence[Callable[[], object]], replays: int = 9) -> float:
    """The median time of one call on the GPU, when all of `calls` are replayed as one CUDA graph."""
    for call in calls[:2]:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    times = []
    for _ in range(2 + replays):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / len(calls))
    return statistics.median(times[2:])


def host_us(call: Callable[[], object], count: int = 500, rounds: int = 9) -> float:
    """The median time that the host spends in one call. `count` calls must fit in the GPU's queue."""
    times = []
    for _ in range(1 + rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        times.append((time.perf_counter() - start) * 1e6 / count)
    return statistics.median(times[1:])


def copy_bytes_per_us() -> float:
    """What an elementwise copy of 1 GiB moves, reads and writes both counted."""
    source = torch.randn(2**29, dtype=torch.bfloat16, device="cuda")
    target = torch.empty_like(source)
    copies = (lambda: torch.neg(source, out=target), lambda: target.copy_(source))
    return 2 * source.nbytes / min(device_us([copy] * 4) for copy in copies)
