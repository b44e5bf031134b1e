"""Times the router and the experts of one Qwen3-30B-A3B layer beside vLLM's and PyTorch's, in one run on one GPU.

Each figure is the mean over several layers' distinct weights, replayed as one CUDA graph.
"""

import argparse
import functools
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import peers
import torch
import torch.nn.functional as F
import triton.language as tl
from timing import copy_bytes_per_us, device_us, kernel_profile
from torch import Tensor

import opir
from opir import ir
from opir.ir import ops

EXPERTS, SLOTS, HIDDEN, INNER, LAYERS = 128, 8, 2048, 768, 8
TOKENS = (1, 4, 16, 64, 512, 4096)
FLOPS_PER_US = 650e6  # what an H100 sustains on large bf16 products
Layer = tuple[Tensor, Tensor, Tensor]


def new_layer() -> Layer:
    shapes = (EXPERTS, HIDDEN), (EXPERTS, 2 * INNER, HIDDEN), (EXPERTS, HIDDEN, INNER)
    return tuple(torch.randn(shape, dtype=torch.bfloat16, device="cuda").div_(shape[-1] ** 0.5) for shape in shapes)


def with_opir(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    weights, indices = ops.route(ops.linear(x, router), SLOTS, renormalise=True, dtype=x.dtype)
    return ops.experts(x, indices, weights, gate_up, down)


def with_triton(x: Tensor, *layer: Tensor) -> Tensor:
    """The same router, and the grouped product whatever the token count."""
    weights, indices = ops.route(ops.linear(x, layer[0]), SLOTS, renormalise=True, dtype=x.dtype)
    with ir.set_priority(["triton"], strict=True):
        return ops.experts(x, indices, weights, *layer[1:])


def with_vllm(vllm: Any, unsorted_rows: Tensor, x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """The launches of its `fused_topk` and `fused_experts`."""
    tokens, pairs = len(x), len(x) * SLOTS
    tile = vllm.tiles[min(vllm.tiles, key=lambda tuned: abs(tuned - tokens))]
    integers, height = functools.partial(x.new_empty, dtype=torch.int32), tile["BLOCK_SIZE_M"]
    weights, indices = x.new_empty(tokens, SLOTS, dtype=torch.float32), integers(tokens, SLOTS)
    vllm.routing.topk_softmax(weights, indices, integers(tokens, SLOTS), F.linear(x, router), True, None, None)
    if 4 * pairs <= EXPERTS:
        blocks = None, indices.flatten(), unsorted_rows
    else:
        padded = pairs + EXPERTS * (height - 1)
        blocks = integers(padded), integers(-(-padded // height)), integers(1)
        vllm.routing.moe_align_block_size(indices, EXPERTS, height, *blocks, None)

    def multiply(rows: Tensor, weight: Tensor, weighted: bool) -> Tensor:
        sums, unquantised = x.new_empty(tokens, SLOTS, weight.shape[1]), [False] * 5
        slots = 1 if weighted else SLOTS
        vllm.multiply(
            rows, weight, sums, None, None, weights, *blocks, weighted, slots, tile, tl.bfloat16, *unquantised
        )
        return sums

    hidden, result = x.new_empty(pairs, INNER), torch.empty_like(x)
    vllm.rows.silu_and_mul(hidden, multiply(x, gate_up, False).flatten(0, 1))
    vllm.routing.moe_sum(multiply(hidden, down, True), result)
    return result


def with_grouped_mm(x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    logits, indices = F.linear(x, router).topk(SLOTS)
    experts, order = indices.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(EXPERTS, device=x.device), right=True, out_int32=True)
    gate, up = F.grouped_mm(x[order // SLOTS], gate_up.mT, offs=ends).chunk(2, dim=-1)
    outputs = F.grouped_mm(F.silu(gate) * up, down.mT, offs=ends)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (outputs[places].view(-1, SLOTS, HIDDEN) * logits.float().softmax(-1)[..., None]).sum(1).to(x.dtype)


def check(name: str, result: Tensor, x: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> None:
    """Holds some tokens against fp32. Where the last chosen expert all but ties with the next, either is right."""
    logits, indices = F.linear(x, router).float().topk(SLOTS + 1)
    clear = (logits[:, -2] - logits[:, -1] > 0.02).nonzero()[:, 0].tolist()
    if not clear:
        raise SystemExit("No token has a clear choice of experts, so nothing can be checked. Try another count.")
    for token in clear[:: len(clear) // 8 + 1]:
        chosen = indices[token, :SLOTS]
        gate, up = (gate_up[chosen].float() @ x[token].float()).chunk(2, dim=-1)
        exact = logits[token, :SLOTS].softmax(-1) @ (down[chosen].float() @ (F.silu(gate) * up)[..., None])[..., 0]
        if not (result[token] - exact).norm() < 0.02 * exact.norm():
            raise SystemExit(f"{name} does not compute what the plain formula does, for token {token} of {len(x)}.")


def new_tokens(tokens: int, router: Tensor) -> Tensor:
    """Random rows, of which the first has the clearest choice of experts, so that one token can be checked."""
    x = torch.randn(tokens + 16, HIDDEN, dtype=torch.bfloat16, device="cuda")
    logits = F.linear(x, router).topk(SLOTS + 1).values
    x[0] = x[(logits[:, -2] - logits[:, -1]).argmax()].clone()
    return x[:tokens].clone()


def floor_us(x: Tensor, layers: list[Layer], bytes_per_us: float) -> float:
    """The longer of reading each chosen expert once, and the arithmetic."""
    used = sum(len(F.linear(x, router).topk(SLOTS).indices.unique()) for router, *_ in layers) / len(layers)
    size = 3 * HIDDEN * INNER
    return max(2 * (used * size + EXPERTS * HIDDEN) / bytes_per_us, 2 * len(x) * SLOTS * size / FLOPS_PER_US)


def measure(name: str, run: Callable[..., Tensor], x: Tensor, layers: list[Layer], profile: bool) -> float:
    def model(x: Tensor) -> list[Tensor]:
        return [run(x, *layer) for layer in layers]

    if name == "opir":  # one graph, as in a model
        model = torch.compile(model, backend=opir.Backend(), fullgraph=True, dynamic=False)
    elif name == "grouped_mm":
        run = torch.compile(run, fullgraph=True, dynamic=False)
    check(name, model(x)[-1], x, *layers[-1])
    if profile:
        for kernel, (launches, time) in kernel_profile(lambda: model(x)).items():
            print(f"  {name}, {len(x)} tokens: {time / len(layers):.1f} us in {launches // len(layers)} x {kernel}")
    return device_us([lambda: model(x)] * (4 if len(x) <= 4 else 1)) / len(layers)


@torch.no_grad()
def main() -> None:
    names = ("opir", "triton", "vllm", "grouped_mm")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder that benchmarks/peers.py filled")
    parser.add_argument("output", type=Path, nargs="?", help="where to write every figure, as JSON")
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    parser.add_argument("--profile", action="store_true", help="also print each kernel's time")
    options = parser.parse_args()

    torch.manual_seed(0)
    vllm, bytes_per_us = peers.load_experts(options.peers), copy_bytes_per_us()
    layers, results = [new_layer() for _ in range(LAYERS)], {}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; copy {bytes_per_us / 1e6:.2f} TB/s; us a layer")
    columns = ["tokens", "floor", *options.only, "vllm / opir", "floor / opir"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for tokens in options.tokens:
        torch.compiler.reset()
        x = new_tokens(tokens, layers[-1][0])
        unsorted_rows = x.new_full((1,), tokens * SLOTS * 16, dtype=torch.int32)  # a block of 16 for each pair
        runs = with_opir, with_triton, functools.partial(with_vllm, vllm, unsorted_rows), with_grouped_mm
        times = {"floor": floor_us(x, layers, bytes_per_us)}
        times |= {name: measure(name, runs[names.index(name)], x, layers, options.profile) for name in options.only}
        ratios = [f"{times[n] / times['opir']:.2f}" if {n, "opir"} <= times.keys() else "" for n in ("vllm", "floor")]
        print(f"| {' | '.join([str(tokens), *(f'{time:.1f}' for time in times.values()), *ratios])} |")
        results[tokens] = times
        if options.output:
            options.output.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
