"""The time in each of opir's passes beside the cold first call, for one decode step of a shallow and a deep Llama."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import transformers
from timing import caches_in

import opir
from opir.hf import DecodeStep
from opir.providers import cuda
from opir.providers.skeletons.provider import RowKernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The passes see only shapes, so narrow layers cost them what wide ones do.
SHAPE = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2}
NOT_PASSES = ("trace", "split", "inductor")


@contextlib.contextmanager
def as_on_a_gpu() -> Iterator[None]:
    """`cuda` takes and declines calls on the CPU, so that launches are joined, and native computes them."""

    def prepare(kernels: RowKernels, args: Any, targets: Any) -> Any:
        return None if targets else kernels.op.impls["native"].runner(args)

    with (
        mock.patch.object(cuda, "gpu_availability", lambda: True),
        mock.patch.object(cuda.PROVIDER, "runs_on", lambda device: True),
        mock.patch.object(RowKernels, "prepare", prepare),
        mock.patch.object(cuda.DecodeKernels, "prepare", prepare),
    ):
        yield


@torch.no_grad()
def measure(layers: int) -> dict[str, float]:
    config = transformers.LlamaConfig(num_hidden_layers=layers, vocab_size=1000, **SHAPE)
    model = transformers.LlamaForCausalLM(config).to(DEVICE, torch.bfloat16).eval()
    step = DecodeStep(model, torch.randint(1000, (1, 9), device=DEVICE), room=56)
    compiled = opir.compile(model.forward, fullgraph=True, dynamic=False)
    start = time.perf_counter()
    step(compiled).cpu()
    first = time.perf_counter() - start
    (report,) = opir.reports(compiled)
    passes = {phase: spent for phase, spent in report.seconds.items() if phase not in NOT_PASSES}
    total = sum(passes.values())
    counts = {"rewrites": len(report.rewrites), "ops": len(report.selections)}
    return {**passes, "all passes": total, "first call": first, "passes, %": 100 * total / first, **counts}


def in_a_fresh_process(layers: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        # Inductor keeps its precompiled C++ headers in the temporary folder.
        environment = os.environ | caches_in(folder) | {"TMPDIR": folder}
        printed = subprocess.check_output([sys.executable, __file__, "--run", str(layers)], env=environment, text=True)
    return json.loads(printed.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, nargs="+", default=[8, 80])
    parser.add_argument("--run", type=int, metavar="LAYERS", help="make one measurement in this process")
    options = parser.parse_args()
    if options.run:
        with as_on_a_gpu() if DEVICE == "cpu" else contextlib.nullcontext():
            print(json.dumps(measure(options.run)))
        return
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else "CPU", torch.__version__, flush=True)
    columns = [in_a_fresh_process(layers) for layers in options.layers]
    print(f"{'seconds':12}", *(f"{layers:>3} layers" for layers in options.layers))
    for row, first in columns[0].items():
        print(f"{row:12}", *(f"{column[row]:10.{0 if isinstance(first, int) else 3}f}" for column in columns))


if __name__ == "__main__":
    main()
