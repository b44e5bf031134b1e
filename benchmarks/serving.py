"""Compile time, step time, host time and memory of examples/decoder.py, beside torch.compile, on one GPU."""

import argparse
import gc
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from timing import caches_in, host_us

import opir
from opir import CompilationConfig, CompilationMode, CUDAGraphMode

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import decoder

SIZES = [1, 2, 4, *range(8, 104, 8), 128]
SHAPE = decoder.Shape(sequences=SIZES[-1])


def make(mode: CUDAGraphMode = CUDAGraphMode.FULL, sizes: list[int] = SIZES, **settings: Any) -> Any:
    config = CompilationConfig(
        splitting_ops=["decoder::attention"], cudagraph_mode=mode, cudagraph_capture_sizes=sizes, **settings
    )
    return decoder.make(SHAPE, config, "cuda")


def stepper(model: Any, tokens: int = 1) -> Callable[[], Any]:
    inputs = torch.randint(SHAPE.vocabulary, (tokens,), device="cuda"), torch.full((tokens,), 512, device="cuda")
    return lambda: model(*inputs)


def first_call(step: Callable[[], Any]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def step_ms(step: Callable[[], Any], count: int = 30) -> float:
    return (
        statistics.median(first_call(lambda: [step() for _ in range(count)] and None) for _ in range(6)) * 1e3 / count
    )


def baseline() -> dict[str, Any]:
    model = decoder.make(SHAPE, CompilationConfig(CompilationMode.NONE), "cuda")
    step = stepper(torch.compile(model, mode="reduce-overhead", fullgraph=True))
    first = first_call(step)
    return {"first call, s": first, "step, ms": step_ms(step), "host, us": host_us(step, 4)}


def cold() -> dict[str, Any]:
    model = make()
    return {"first call, s": first_call(stepper(model)), "phases, s": opir.reports(model)[0].seconds}


def warm() -> dict[str, Any]:
    found = cold()
    for guards in (True, False):
        model = step = None
        torch.compiler.reset()
        reserved()  # so that each model gets the memory that the one before had
        model, name = make(check_guards=guards), "guards" if guards else "no guards"
        step = stepper(model)
        found |= {f"FULL step, {name}, ms": step_ms(step), f"FULL host, {name}, us": host_us(step, 4, 50)}
        with opir.set_forward_context(cudagraph_runtime_mode=CUDAGraphMode.PIECEWISE):
            found[f"PIECEWISE step, {name}, ms"] = step_ms(step)
            found[f"PIECEWISE host a piece, {name}, us"] = host_us_outside_attention(step) / (SHAPE.layers + 1)
    before = reserved()
    for _ in range(10_000):
        step()
    found["growth over 10,000 replays, MiB"] = reserved() - before
    del model, step
    for name, sizes in {"largest alone": SIZES[-1:], "16 falling": SIZES[::-1], "16 rising": SIZES}.items():
        found[f"graph memory, {name}, MiB"] = graph_memory(sizes)
    return found


def host_us_outside_attention(step: Callable[[], Any]) -> float:
    """The whole call, less the calls of the splitting op, which are the engine's own cost."""
    op, inside = torch.ops.decoder.attention.default, [0.0]
    call = op._op

    def timed(*args: Any) -> None:
        start = time.perf_counter()
        call(*args)
        inside[0] += time.perf_counter() - start

    op._op, times = timed, []
    for _ in range(50):
        torch.cuda.synchronize()
        inside[0], start = 0.0, time.perf_counter()
        step()
        times.append((time.perf_counter() - start - inside[0]) * 1e6)
    op._op = call
    return statistics.median(times)


def reserved() -> float:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / 2**20


def graph_memory(sizes: list[int]) -> float:
    torch.compiler.reset()
    reserved()  # frees the pool of the model before
    model = make(CUDAGraphMode.PIECEWISE, sizes)
    with opir.set_forward_context(cudagraph_runtime_mode=CUDAGraphMode.NONE):
        stepper(model, 2)()
    before = reserved()
    for tokens in sizes:
        stepper(model, tokens)()
    return reserved() - before


def main() -> None:
    runs = {"baseline": baseline, "cold": cold, "warm": warm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", choices=runs, help="make one measurement in this process")
    if run := parser.parse_args().run:
        with torch.inference_mode():
            print(json.dumps(runs[run](), indent=1))
        return
    print(torch.cuda.get_device_name(), torch.__version__, flush=True)
    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
        for name, folder in {"baseline": theirs, "cold": ours, "warm": ours}.items():
            print(name, flush=True)
            subprocess.run([sys.executable, __file__, "--run", name], env=os.environ | caches_in(folder), check=True)


if __name__ == "__main__":
    main()
