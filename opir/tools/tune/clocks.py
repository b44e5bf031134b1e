"""How tuning measures."""

import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from opir.runtime.cudagraphs.pool import Pool

_CALLS_IN_A_GRAPH = 16
_FEWEST_PAIRS, _MOST_PAIRS, _SECONDS_FOR_PAIRS = 15, 300, 1.0
_LEAST_GAIN = 0.01


def seconds(call: Callable[[], Any], device: torch.device, count: int = 1) -> float:
    """The mean time of `count` calls in a row, by the clock, until the device is idle again."""
    _wait(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    _wait(device)
    return (time.perf_counter() - start) / count


def _wait(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def kernel_us(calls: Sequence[Callable[[], Any]], device: torch.device, capture: bool) -> float:
    """The median time of one of `calls`. With `capture`, on a GPU, they run as a CUDA graph, so the host's is out."""
    for call in calls:
        call()
    if not capture or device.type != "cuda":
        times: list[float] = []
        while len(times) < 3 or (len(times) < 50 and sum(times) < 0.05):
            times.append(seconds(calls[len(times) % len(calls)], device))
        return statistics.median(times) * 1e6

    def all_calls() -> None:
        for number in range(_CALLS_IN_A_GRAPH):
            calls[number % len(calls)]()

    pool = Pool.of(device)
    with torch.cuda.device(device), pool.lock:
        graph, _ = pool.capture(all_calls, (), 0)
        pool.follow_last_call()
        return statistics.median([_replay_us(graph) for _ in range(11)][2:]) / _CALLS_IN_A_GRAPH


def _replay_us(graph: torch.cuda.CUDAGraph) -> float:
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # the timed replay is then queued before the GPU is ready for it
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3


@attrs.frozen
class Comparison:
    """The median times before and after a change, and whether it is surely faster."""

    before_ms: float
    after_ms: float
    faster: bool


def compare(before: Callable[[], float], after: Callable[[], float]) -> Comparison:
    """Compare two functions that return the seconds of one call. They take turns, so that a drift meets both."""
    pairs: list[tuple[float, float]] = []
    deadline = time.perf_counter() + _SECONDS_FOR_PAIRS
    while len(pairs) < _FEWEST_PAIRS or (len(pairs) < _MOST_PAIRS and time.perf_counter() < deadline):
        pairs.append((before(), after()) if len(pairs) % 2 else (after(), before())[::-1])
    old, new = (statistics.median(times) for times in zip(*pairs, strict=True))
    # A sign test: between equals, the wins lie within three standard deviations of a half.
    wins = sum(second < first for first, second in pairs)
    sure = wins > (len(pairs) + 3 * len(pairs) ** 0.5) / 2
    return Comparison(old * 1e3, new * 1e3, sure and new < old * (1 - _LEAST_GAIN))
