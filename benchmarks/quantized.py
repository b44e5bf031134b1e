"""Times the four int4 products of a Llama 8B layer beside Marlin, Machete, tinygemm and cuBLAS, in one run on one GPU.

The groups have 128 weights, and the rows are in bf16. cuBLAS gets the weights in bf16. Each figure is the mean over
several layers' distinct weights, replayed as one CUDA graph.
"""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peers
import torch
import torch.nn.functional as F
from timing import copy_bytes_per_us, device_us, kernel_profile
from torch import Tensor

import opir
from opir.ir import ops

SHAPES = (6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)
GROUP, LAYERS, ROWS = 128, 8, (1, 16, 64, 512, 4096)
FLOPS_PER_US = 800e6  # more than cuBLAS reaches on an H100
MOST_TINYGEMM_ROWS = 64
INT4_PEERS = "marlin", "machete", "tinygemm"
UINT4B8 = 4 << 8 | 8 << 17 | 1 << 50
"""vLLM's number for a type of 4 bits, with a bias of 8 and no NaN."""
Weight = tuple[Tensor, ...]
Contender = tuple[Callable[[Tensor, Tensor], Weight], Callable[..., Tensor]]
"""How to store an (N, K) matrix of codes with its scales, and how to multiply by what is stored."""


def in_bytes(codes: Tensor) -> Tensor:
    return (codes[:, ::2] | codes[:, 1::2] << 4).contiguous()


def unpacked(codes: Tensor, scale: Tensor) -> Tensor:
    return ((codes.float() - 8) * scale.repeat_interleave(GROUP, dim=1)).bfloat16()


def for_marlin(codes: Tensor, scale: Tensor) -> Weight:
    """Its own repacking kernel has no code for sm_90. A word holds what one lane needs of 16 by 16 weights."""
    n, k = codes.shape
    # N is (64s, 16s, halves, quads), and K is (16s, halves, places in a quad, pairs).
    tiles = codes.view(n // 64, 4, 2, 8, k // 16, 2, 4, 2).permute(4, 0, 3, 6, 1, 7, 2, 5)
    scales = scale.view(n // 64, 8, 8, -1).permute(3, 0, 2, 1).reshape(-1, n).contiguous()
    return in_bytes(tiles.reshape(k // 16, -1)).view(torch.int32), scales


def contenders(vllm: Any) -> dict[str, Contender]:
    processors = torch.cuda.get_device_properties(0).multi_processor_count
    locks = torch.zeros(4 * processors, dtype=torch.int32, device="cuda")

    def marlin(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        sizes = len(x), scale.shape[1], x.shape[1]
        return vllm.marlin_gemm(x, None, weight, None, scale, None, None, locks, UINT4B8, *sizes, False, True, False)

    def for_machete(codes: Tensor, scale: Tensor) -> Weight:
        words = in_bytes(codes).view(torch.int32).t()
        return vllm.machete_prepack_B(words, scale.dtype, UINT4B8, scale.dtype), scale.t().contiguous()

    def machete(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
        return vllm.machete_mm(x, weight, UINT4B8, None, scale, None, GROUP, None, None, None)

    def for_tinygemm(codes: Tensor, scale: Tensor) -> Weight:
        weight = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        return weight, torch.stack([scale.t(), torch.zeros_like(scale).t()], dim=-1).contiguous()

    return {
        "opir": (lambda codes, scale: (in_bytes(codes), scale), lambda *a: ops.int4_linear(*a, group_size=GROUP)),
        "marlin": (for_marlin, marlin),
        "machete": (for_machete, machete),
        "tinygemm": (for_tinygemm, lambda x, weight, scale: torch._weight_int4pack_mm(x, weight, GROUP, scale)),
        "cublas": (lambda codes, scale: (unpacked(codes, scale),), F.linear),
    }


def new_weight(n: int, k: int) -> tuple[Tensor, Tensor]:
    scale = (0.5 + torch.rand(n, k // GROUP, device="cuda")) / 100
    return torch.randint(16, (n, k), dtype=torch.uint8, device="cuda"), scale.bfloat16()


def floor_us(rows: int, bytes_per_us: float) -> float:
    """The longer of reading the weights once, and the arithmetic."""
    size = sum(n * k for n, k in SHAPES)
    return max(size * (1 / 2 + 2 / GROUP) / bytes_per_us, 2 * rows * size / FLOPS_PER_US)


def measure(name: str, contender: Contender, rows: int, made: list[tuple[Tensor, Tensor]], profile: bool) -> float:
    store, multiply = contender
    stored = [store(*weight) for weight in made]
    layers = [[tuple(tensor.clone() for tensor in weight) for weight in stored] for _ in range(LAYERS)]
    # opir would join products of the same rows into one launch, which a model's are not.
    inputs = [[torch.randn(rows, k, dtype=torch.bfloat16, device="cuda") for _, k in SHAPES] for _ in layers]

    def model(inputs: list[list[Tensor]], layers: list[list[Weight]]) -> list[Tensor]:
        return [multiply(inputs[i][j], *layers[i][j]) for i in range(LAYERS) for j in range(len(SHAPES))]

    if name == "opir":  # one graph, as in a model
        model = torch.compile(model, backend=opir.Backend(), fullgraph=True, dynamic=False)
    some = slice(rows // 64, None, rows // 64 + 1)
    for result, x, weight in zip(model(inputs, layers)[-len(SHAPES) :], inputs[-1], made, strict=True):
        exact = x[some].float() @ unpacked(*weight).float().t()
        if not (result[some] - exact).norm() < 0.01 * exact.norm():
            raise SystemExit(f"{name} does not compute the product of {rows} rows by {tuple(weight[0].shape)}.")
    if profile:
        for kernel, (launches, time) in kernel_profile(lambda: model(inputs, layers)).items():
            print(f"  {name}, {rows} rows: {time / LAYERS:.1f} us in {launches // LAYERS} x {kernel}")
    return device_us([lambda: model(inputs, layers)] * (4 if rows <= 16 else 1)) / LAYERS


@torch.no_grad()
def main() -> None:
    names = "opir", *INT4_PEERS, "cublas"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder that benchmarks/peers.py filled")
    parser.add_argument("output", type=Path, nargs="?", help="where to write every figure, as JSON")
    parser.add_argument("--rows", type=int, nargs="+", default=ROWS)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    options = parser.parse_args()

    torch.manual_seed(0)
    known, bytes_per_us = contenders(peers.load_products(options.peers)), copy_bytes_per_us()
    made, results = [new_weight(*shape) for shape in SHAPES], {}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; copy {bytes_per_us / 1e6:.2f} TB/s; us a layer")
    columns = ["floor", *options.only, "best int4 peer / opir"]
    print(f"| rows | {' | '.join(columns)} |\n|---{'|---' * len(columns)}|")
    for rows in options.rows:
        torch.compiler.reset()
        times = {"floor": floor_us(rows, bytes_per_us)}
        for name in options.only:
            if name != "tinygemm" or rows <= MOST_TINYGEMM_ROWS:
                times[name] = measure(name, known[name], rows, made, options.profile)
        best = min((times[name] for name in INT4_PEERS if name in times), default=None)
        cells = [f"{times[name]:.1f}" if name in times else "" for name in columns[:-1]]
        ratio = f"{best / times['opir']:.2f}" if best and "opir" in times else ""
        print(f"| {rows} | {' | '.join(cells)} | {ratio} |", flush=True)
        results[rows] = times
        if options.output:
            options.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
