"""Times opir's row kernels beside vLLM's, FlashInfer's, Liger's and Inductor's, in one run on one GPU."""

import argparse
import functools
import json
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peers
import torch
import torch.nn.functional as F
from row_cases import CASES, EPS, HIDDEN, Case, rows
from timing import copy_bytes_per_us, device_us, host_us

from opir import ir
from opir.ir import ops

TOKENS = (1, 16, 256, 4096, 32768)
OURS = ("cuda", "triton")
ROTATED_BYTES = 400e6  # eight times the H100's L2 cache


def first_output(result: Any) -> torch.Tensor:
    return (result[0] if isinstance(result, tuple) else result).float().flatten()


def measure(case: Case, tokens: int, libraries: Any) -> dict[str, float]:
    def on(provider: str, *inputs: torch.Tensor) -> Any:
        with ir.set_priority([provider], strict=True):
            return case.opir(*inputs)

    torch.compiler.reset()
    runs: dict[str, Callable[..., Any]] = {provider: functools.partial(on, provider) for provider in OURS}
    runs["inductor"] = torch.compile(case.plain, dynamic=False)
    runs |= {name: functools.partial(run, libraries) for name, run in case.peers.items()}
    copies = 1 if tokens <= 16 else min(max(2, round(ROTATED_BYTES / (tokens * case.bytes_per_token))), 100)
    sets = [case.inputs(tokens) for _ in range(copies)]
    count = 100 if tokens <= 256 else 20 if tokens <= 4096 else 6
    times = {}
    for name, run in runs.items():
        if tokens == 16:
            inputs = case.inputs(tokens)
            expected = first_output(case.plain(*inputs))
            if not (first_output(run(*inputs)) - expected).norm() < 0.05 * expected.norm():
                raise SystemExit(f"{name} does not compute what the plain formula does.")
        times[name] = device_us([functools.partial(run, *sets[call % copies]) for call in range(count)])
    return times


def host_times() -> dict[str, float]:
    x, weight = rows(1)
    return {
        "ops.rms_norm": host_us(lambda: ops.rms_norm(x, weight, EPS)),
        "F.rms_norm": host_us(lambda: F.rms_norm(x, (HIDDEN,), weight, EPS)),
        "ops.rms_norm.dispatch": host_us(lambda: ops.rms_norm.dispatch(x, weight, EPS)),
    }


def best_peer(times: dict[str, float]) -> tuple[float, str]:
    return min((time, name) for name, time in times.items() if name not in OURS)


def summary(results: dict[str, Any]) -> str:
    lines = [f"| op | {' | '.join(map(str, TOKENS))} | of copy |", "|---" * (len(TOKENS) + 2) + "|"]
    ratios: dict[str, list[float]] = {provider: [] for provider in OURS}
    for name, cells in results["times"].items():
        texts = []
        for times in cells.values():
            time, peer = best_peer(times)
            texts.append(f"**{times['cuda']:.4g}** / {times['triton']:.4g} / {time:.4g} {peer[0].upper()}")
            for provider in OURS if "gelu" not in name else ():
                ratios[provider].append(time / times[provider])
        floor = TOKENS[-1] * CASES[name].bytes_per_token / results["copy_bytes_per_us"]
        lines.append(f"| {name} | {' | '.join(texts)} | {floor / cells[str(TOKENS[-1])]['cuda']:.1%} |")
    lines += [f"\n{results['device']}, torch {results['torch']}; copy {results['copy_bytes_per_us'] / 1e6:.2f} TB/s"]
    for provider, found in ratios.items():
        mean = statistics.geometric_mean(found)
        lines.append(f"{provider} over the best peer, GELU aside: geometric mean {mean:.3f}, least {min(found):.3f}")
    return "\n".join([*lines, *(f"host time of {name}: {time:.2f} us" for name, time in results["host_us"].items())])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder that benchmarks/peers.py filled")
    parser.add_argument("output", type=Path, help="where to write every figure, as JSON")
    options = parser.parse_args()

    libraries = peers.load(options.peers)
    results: dict[str, Any] = {"device": torch.cuda.get_device_name(), "torch": torch.__version__}
    results |= {"host_us": host_times(), "copy_bytes_per_us": copy_bytes_per_us(), "times": {}}
    for name, case in CASES.items():
        results["times"][name] = {str(tokens): measure(case, tokens, libraries) for tokens in TOKENS}
        options.output.write_text(json.dumps(results, indent=1))
    print(summary(results))


if __name__ == "__main__":
    main()
