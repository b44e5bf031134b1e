"""Unmodified Hugging Face decoders: opir beside torch.compile, plain and tuned.

    python benchmarks/models.py results.json [--only 'llama-1b decode'] [--profile opir] [--peers FOLDER]

Each contender of each case has a process and cold caches of its own, and all share one copy of the weights. They
compile at the same time. Then they are timed one after another, with the rest idle.
"""

import argparse
import copy
import functools
import json
import os
import re
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # the cores go to the processes

import attrs
import torch
from plain_fp8 import in_plain_pytorch
from timing import caches_in, kernel_profile, median_ms

import opir
from opir import hf
from opir.tools import bench
from opir.tools.demo import relative_error

NEW_TOKENS = 256


@attrs.frozen
class Case:
    model: str
    kind: str
    batch: int = 1
    context: int = 512
    contenders: tuple[str, ...] = ("compile", "opir")

    def __str__(self):
        return f"{self.model} {self.kind} b{self.batch} c{self.context}"


# The slowest to compile come first.
CASES = [
    *(Case(model, "decode", contenders=("compile", "tuned", "opir")) for model in ("llama-8b", "llama-1b")),
    *(Case(model, "prefill", context=4096) for model in ("llama-8b-fp8", "llama-8b", "llama-1b")),
    Case("llama-8b", "decode", 16),
    Case("llama-8b-fp8", "decode", contenders=("opir",)),
    Case("qwen3-0.6b", "decode"),
    Case("llama-1b", "generate", contenders=("stock", "opir")),
    *(Case("llama-1b", "decode", batch) for batch in (2, 4, 16, 64)),
    Case("llama-1b", "decode", context=16384),
    Case("llama-1b", "train", context=4096, contenders=("compile", "liger", "opir")),
]


def forward_of(model, contender):
    if contender == "compile":
        in_plain_pytorch(model)
    if contender != "tuned":
        return bench.contender(model, contender)
    options = {"triton.cudagraphs": True, "coordinate_descent_tuning": True}
    return torch.compile(model.forward, options=options, fullgraph=True, dynamic=False)


def training_step(model, contender, tokens):
    """Forward and backward, with no optimiser."""
    forward = model.train().requires_grad_().forward
    if contender == "liger":
        from liger_kernel.transformers import apply_liger_kernel_to_llama

        apply_liger_kernel_to_llama(fused_linear_cross_entropy=False, model=model)
    else:
        forward = torch.compile(forward, backend=opir.Backend() if contender == "opir" else "inductor", fullgraph=True)

    @torch.enable_grad()
    def step():
        forward(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        gradient = model.model.layers[0].input_layernorm.weight.grad
        model.zero_grad()
        return gradient

    return step


def workload(case, model, contender):
    """A function that makes one call and returns its logits, if any; and one that measures milliseconds."""
    tokens = bench.random_tokens(model, case.batch, case.context)
    if case.kind == "generate":
        warnings.filterwarnings("error", "opir leaves this call")
        generate = (hf.accelerate(model) if contender == "opir" else model).generate
        lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

        def reply():
            generate(tokens[:, :-1], **lengths, do_sample=False, cache_implementation="static", pad_token_id=0)

        return reply, lambda: median_ms(reply, 1, 3) / NEW_TOKENS
    if case.kind == "train":
        step = training_step(model, contender, tokens[:, 1:].clone())
        return step, lambda: median_ms(step, 3, 3)
    forward = forward_of(model, contender)
    if case.kind == "prefill":
        prompt = tokens[:, 1:].clone()

        def prefill():
            torch.compiler.cudagraph_mark_step_begin()
            return forward(input_ids=prompt, use_cache=False, logits_to_keep=1).logits

        return prefill, lambda: median_ms(prefill, 3, 3)
    step = hf.DecodeStep(model, tokens)

    def first_step():
        step.rewind()
        return step(forward)

    return first_step, lambda: bench.step_ms(step, forward, rounds=3)


@torch.no_grad()
def work(case, contender, model, exact, pipe, profile):
    with tempfile.TemporaryDirectory() as caches:
        warnings.filterwarnings("ignore", "TensorFloat32|.*Profiler clears")
        os.environ.update(caches_in(caches))
        try:
            call, timed = workload(case, model, contender)
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
            result = {"first_call_s": median_ms(call, 1, 1) / 1e3}
            median_ms(call, 1 if case.kind == "generate" else 3, 1)
            torch.cuda.empty_cache()
            pipe.send("compiled")
            pipe.recv()
            call()
            result["ms"] = timed()
            result["peak_mib"] = mib(model) + torch.cuda.max_memory_allocated() / 2**20
            if exact is not None:
                result["error"] = relative_error(call(), exact)
            if profile and case.kind != "generate":
                result["kernels"] = kernel_profile(call)
            torch.cuda.empty_cache()
        except Exception:
            result = {"failure": traceback.format_exc()}
        pipe.send(result)


@torch.no_grad()
def references(case, model, unquantised):
    """The fp32 logits, and eager's error against them. For training, bf16 eager's gradient of the first norm."""
    if case.kind == "generate":
        return None, {}
    tokens = bench.random_tokens(model, case.batch, case.context)
    if case.kind == "train":
        own, ids = copy.deepcopy(model).train().requires_grad_(), tokens[:, 1:]
        with torch.enable_grad():
            own(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        return own.model.layers[0].input_layernorm.weight.grad, {}
    exact = hf.fp32_logits(unquantised, tokens if case.kind == "decode" else tokens[:, 1:])
    return exact, {"error": relative_error(workload(case, model, "eager")[0](), exact), "weights_mib": mib(model)}


def mib(model):
    return sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 2**20


@functools.cache
def load(name):
    if not name.endswith("-fp8"):
        return hf.load_decoder(name, torch.bfloat16, "cuda").requires_grad_(False)
    source = load(name.removesuffix("-fp8"))
    model = copy.deepcopy(source, {id(parameter): parameter for parameter in source.parameters()})
    opir.quantize_fp8(model)
    return model


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--only", default="", help="a regular expression for 'MODEL KIND bBATCH cCONTEXT CONTENDER'")
    parser.add_argument("--profile", default="^$", help="the same, for the runs whose kernels are to be listed")
    parser.add_argument("--peers", default="", help="the folder that holds liger_kernel")
    parser.add_argument("--patience", type=float, default=900, help="seconds to wait for the compiles")
    options = parser.parse_args()
    sys.path.append(options.peers)
    start = time.monotonic()
    context = torch.multiprocessing.get_context("spawn")
    torch.manual_seed(0)
    results, running = {"device": torch.cuda.get_device_name()}, []
    for case in CASES:
        if not (contenders := [name for name in case.contenders if re.search(options.only, f"{case} {name}")]):
            continue
        model = load(case.model)
        exact, results[f"{case} eager"] = references(case, model, load(case.model.removesuffix("-fp8")))
        torch.cuda.empty_cache()
        for contender in contenders:
            name, (ours, theirs) = f"{case} {contender}", context.Pipe()
            arguments = case, contender, model, exact, theirs, bool(re.search(options.profile, name))
            process = context.Process(target=work, args=arguments, daemon=True)
            process.start()
            theirs.close()
            running.append((name, ours, process, exact))
    for name, pipe, process, _ in running:
        if pipe.poll(max(start + options.patience - time.monotonic(), 0)):
            results[name] = pipe.recv()
        else:
            process.kill()
            results[name] = {"failure": f"still compiling after {options.patience} seconds"}
    print(f"Compiled in {time.monotonic() - start:.0f} seconds.", flush=True)
    for name, pipe, *_ in running:
        if results[name] == "compiled":
            pipe.send("time")
            results[name] = pipe.recv()
        print(name, {key: round(v, 4) if isinstance(v, float) else v for key, v in results[name].items()}, flush=True)
        options.results.write_text(json.dumps(results, indent=1))
    print({name: result for name, result in results.items() if name.endswith("eager")})


if __name__ == "__main__":
    main()
