"""How the benchmarks measure."""

import collections
import statistics
import time
from collections.abc import Callable, Sequence

import torch


def caches_in(folder: str) -> dict[str, str]:
    """The environment variables that put every compile cache in `folder`."""
    return {name: f"{folder}/{name}" for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "OPIR_CACHE_DIR")}


def synchronize() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def median_ms(call: Callable[[], object], count: int, rounds: int) -> float:
    """The time of one call by the clock, so with the host's share: the median of rounds of `count` calls."""
    times = []
    for _ in range(rounds):
        synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        synchronize()
        times.append((time.perf_counter() - start) * 1e3 / count)
    return statistics.median(times)


def kernel_profile(call: Callable[[], object]) -> dict[str, tuple[int, float]]:
    """Each kernel's launches and microseconds in one call.

    Launches overlap, so each is charged the time from the end of the one before it to its own end.
    """
    kinds = torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CUDA if torch.cuda.is_initialized() else kinds.CPU]) as profile:
        call()
        synchronize()
    kernels = sorted((e.time_range.end, e.time_range.start, e.name) for e in profile.events() if e.device_time)
    spent, previous = collections.defaultdict(list), 0
    for end, start, name in kernels:
        spent[name[:90]].append(end - max(start, previous))
        previous = end
    return {name: (len(times), round(sum(times), 1)) for name, times in spent.items()}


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
