"""Compile time, step time, host time and memory of the model in examples/engine.py, beside torch.compile."""

import argparse
import functools
import gc
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import attrs
import torch
import transformers
from timing import caches_in, host_us, kernel_profile, median_ms

import opir
from opir import CompilationConfig, CompilationMode, CUDAGraphMode
from opir.ir import ops
from opir.tools.models import SHAPES

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import engine

SIZES = [1, 2, 4, *range(8, 104, 8), 128]
Figures = Iterator[tuple[str, Any]]
POSITION, PAGES = 512, 1024
PIECEWISE = {"cudagraph_mode": CUDAGraphMode.PIECEWISE, "splitting_ops": [ops.paged_attention.torch_op]}


def make(config: CompilationConfig | None = None, **changes: Any) -> Any:
    """With the example's own config, unless another is given."""
    torch.manual_seed(0)
    config = attrs.evolve(config or engine.compilation_config("cuda"), **changes)
    with opir.set_current_config(config), torch.device("cuda"):
        model = engine.Model(transformers.AutoConfig.for_model(**SHAPES["llama-1b"]), PAGES, torch.bfloat16)
    for layer in model.layers:
        layer.key_cache.normal_(), layer.value_cache.normal_()
    return model


def inputs(model: Any, requests: int = 1) -> list[torch.Tensor]:
    """What the engine passes to decode one token of each request. Beyond the cache's size, requests share pages."""
    count = POSITION // engine.PAGE_SIZE + 1
    pages = [[(count * number + page) % PAGES for page in range(count)] for number in range(requests)]
    batch = [(engine.Request([], 1, pages=own, cached=POSITION), [7]) for own in pages]
    return engine.Engine(model, max_requests=SIZES[-1], step_sizes=SIZES).inputs(batch)


def stepper(model: Any, requests: int = 1) -> Callable[[], Any]:
    return functools.partial(model, *inputs(model, requests))


def first_call(step: Callable[[], Any]) -> float:
    return median_ms(step, 1, 1) / 1e3


def timings(step: Callable[[], Any]) -> dict[str, float]:
    median_ms(step, 3, 1)
    return {"step, ms": median_ms(step, 30, 7), "host, us": host_us(step, 4, 100)}


def baseline() -> Figures:
    model = make(CompilationConfig(CompilationMode.NONE))
    step = functools.partial(torch.compile(model, mode="reduce-overhead", fullgraph=True), *inputs(model))
    yield "first call, s", first_call(step)
    yield "reduce-overhead", timings(step)


def cold() -> Figures:
    model = make()
    yield "first call, s", first_call(stepper(model))
    yield "phases, s", opir.reports(model)[0].seconds


def bare_replay(model: Any) -> Callable[[], Any]:
    """The model's kernels in a CUDA graph of PyTorch's, with the copies that opir makes and nothing else."""
    given, graph = inputs(model), torch.cuda.CUDAGraph()
    buffers = [tensor.clone() for tensor in given]
    with torch.cuda.graph(graph):
        logits = model(*buffers)

    def replay() -> torch.Tensor:
        torch._foreach_copy_(buffers, given)
        graph.replay()
        return logits.clone()

    return replay


def warm() -> Figures:
    model = make()
    step = stepper(model)
    yield "first call, s", first_call(step)
    yield "FULL", timings(step)
    yield "bare replay", timings(bare_replay(model))
    before = reserved()
    for _ in range(1000):
        step()
    yield "growth over 1000 replays, MiB", reserved() - before
    for requests in SIZES:
        stepper(model, requests)()
    yield f"memory of {len(SIZES) - 1} more graphs, MiB", reserved() - before
    yield "FULL, 16 requests", timings(stepper(model, 16))
    yield "FULL with guards", timings(stepper(make(check_guards=True)))
    yield "PIECEWISE", timings(stepper(make(**PIECEWISE)))
    yield "launches, us", kernel_profile(step)  # last, since the profiler slows the launches that follow it


def reserved() -> float:
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved() / 2**20


def main() -> None:
    runs = {"baseline": baseline, "cold": cold, "warm": warm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", choices=runs, help="make one measurement in this process")
    if run := parser.parse_args().run:
        with torch.inference_mode():
            for name, found in runs[run]():
                print(f"{name}: {json.dumps(found)}", flush=True)
        return
    print(torch.cuda.get_device_name(), torch.__version__, flush=True)
    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
        for name, folder in {"baseline": theirs, "cold": ours, "warm": ours}.items():
            print(name, flush=True)
            subprocess.run([sys.executable, __file__, "--run", name], env=os.environ | caches_in(folder), check=True)


if __name__ == "__main__":
    main()
