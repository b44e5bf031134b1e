"""A token of `generate`: opir beside stock transformers with its compiled static cache.

    python benchmarks/generate.py results.json [--shapes llama-8b:int4] [--prompt 512] [--skip-stock] [--dry-run]

The models are in bf16, with random weights. A token's time is the difference between replies of 130 and 2 tokens, after
the prompt. Each shape has a process and cold caches of its own. They compile at the same time. Then they are timed one
after another, with the rest idle.

`SHAPE:FORMAT` rounds the weights to a format first. Stock transformers cannot run those, so opir is timed alone. Such
models are built one at a time, the largest first, since each passes through bf16.
"""

import argparse
import collections
import contextlib
import copy
import functools
import gc
import json
import os
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "2"  # the cores go to the processes

import torch
import transformers
from timing import caches_in, kernel_profile, median_ms

import opir

LONG, SHORT, PROFILED = 130, 2, 10
BYTES_PER_MS = 3.02e9
"""What a copy moves on an H100. The floor is the time in which a token's weights are read once at that rate."""
TOP_KERNELS = 14


def shape(family, hidden, mlp, layers, heads, vocabulary, **more):
    """The arguments of `AutoConfig.for_model`. `heads` is (queries, keys, size). None leaves the family's default."""
    sizes = {"hidden_size": hidden, "intermediate_size": mlp, "num_hidden_layers": layers, "vocab_size": vocabulary}
    sizes |= zip(("num_attention_heads", "num_key_value_heads", "head_dim"), heads, strict=True)
    return {"model_type": family, **{name: size for name, size in sizes.items() if size is not None}, **more}


SHAPES = {
    "llama-1b": shape(
        "llama", 2048, 8192, 16, (32, 8, 64), 128256, max_position_embeddings=8192, tie_word_embeddings=True
    ),
    "llama-8b": shape("llama", 4096, 14336, 32, (32, 8, 128), 128256, max_position_embeddings=8192),
    "gemma3-1b": shape("gemma3_text", 1152, 6912, 26, (4, 1, 256), 262144, sliding_window=512),
    "qwen3.5-2b": shape(
        "qwen3_5_text", 2048, 6144, 24, (8, 2, 256), 248320, linear_num_value_heads=16, tie_word_embeddings=True
    ),
    "pythia-1.4b": shape("gpt_neox", 2048, 8192, 24, (16, None, None), 50304),
    "gpt2-xl": shape("gpt2", 1600, None, 48, (25, None, None), 50257),
    "qwen3-30b-a3b": shape(
        "qwen3_moe", 2048, None, 48, (32, 4, 128), 151936,
        moe_intermediate_size=768, num_experts=128, num_experts_per_tok=8, norm_topk_prob=True,
    ),
    "gpt-oss-20b": shape("gpt_oss", 2880, 2880, 24, (64, 8, 64), 201088, num_local_experts=32, num_experts_per_tok=4),
    "deepseek-v2-lite": shape(
        "deepseek_v2", 2048, 10944, 27, (16, 16, None), 102400,
        moe_intermediate_size=1408, n_routed_experts=64, num_experts_per_tok=6, n_shared_experts=2,
        first_k_dense_replace=1, q_lora_rank=None, n_group=1, topk_group=1,
    ),
}  # fmt: skip
# The same with so many layers.
SHAPES |= {
    f"{name}/{layers}": SHAPES[name] | {"num_hidden_layers": layers}
    for name, layers in (("qwen3-30b-a3b", 12), ("gpt-oss-20b", 8), ("deepseek-v2-lite", 7))
}
DEFAULT_SHAPES = "llama-1b", "gemma3-1b", "qwen3.5-2b", "pythia-1.4b", "gpt2-xl"
DEFAULT_SHAPES += "qwen3-30b-a3b/12", "gpt-oss-20b/8", "deepseek-v2-lite/7"
"""These fit on one 80 GB card together."""
EXPERTS_ONLY = ("gpt_oss",)
"""The families whose published checkpoints leave all else in bf16."""


def shape_and_format(name):
    shape_name, colon, format = name.partition(":")
    if shape_name not in SHAPES:
        raise argparse.ArgumentTypeError(f"There is no shape {shape_name!r}. Choose among {', '.join(SHAPES)}.")
    if colon and format != "fp8":
        try:
            opir.ir.formats.find(format)
        except opir.OpirError as error:
            raise argparse.ArgumentTypeError(str(error)) from error
    return name


def build(name, dry_run, device=None, quantized=False):
    settings = SHAPES[name] | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}  # no reply ends early
    if dry_run:
        small = {"hidden_size": 8 * settings["num_attention_heads"], "head_dim": 8, "intermediate_size": 64}
        small["moe_intermediate_size"] = 128 if quantized else 16  # a whole group
        settings |= {key: size for key, size in small.items() if key in settings}
        settings |= {"num_hidden_layers": 4, "vocab_size": 64}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device(device or ("cpu" if dry_run else "cuda")):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def quantize(model, format):
    linears = [name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)]
    opir.quantize(model, format, skip=linears if model.config.model_type in EXPERTS_ONLY else ["lm_head"])
    gc.collect()
    torch.cuda.empty_cache()


def floor_ms(model):
    """A token reads one row of an embedding table, unless the head shares that table, and only its own experts."""
    tables = {module.weight for module in model.modules() if isinstance(module, torch.nn.Embedding)}
    tables.discard(model.get_output_embeddings().weight)
    read = (
        held.nbytes * (model.config.num_experts_per_tok / len(held) if ".experts." in name else 1)
        for name, held in (*model.named_parameters(), *model.named_buffers())
        if held not in tables
    )
    return sum(read) / BYTES_PER_MS


def contenders(name, options, pipe):
    """The floor, and for each contender a function that makes a reply of so many tokens."""
    name, _, format = name.partition(":")
    if format:
        pipe.recv()  # its turn
    model = build(name, options.dry_run, quantized=bool(format))
    if format:
        quantize(model, format)
        pipe.send("built")
    mode = opir.CompilationMode.NONE if options.dry_run else opir.CompilationMode.COMPILE
    stock = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})  # on the same weights
    generates = {"opir": opir.hf.accelerate(model, opir.CompilationConfig(mode)).generate}
    if not options.skip_stock and not format:
        generates["stock"] = functools.partial(stock.generate, cache_implementation="static")
    prompt = torch.randint(3, model.config.vocab_size, (1, options.prompt), device=model.device)

    def reply(generate, tokens):
        generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=tokens, do_sample=False)

    return floor_ms(model), {who: functools.partial(reply, generate) for who, generate in generates.items()}


def allocated_mib(peak=False):
    return (torch.cuda.max_memory_allocated if peak else torch.cuda.memory_allocated)() / 2**20


def first_reply(reply):
    before = allocated_mib()
    seconds = median_ms(lambda: reply(LONG), 1, 1) / 1e3
    reply(SHORT + 1)  # a short reply may compile something more
    return {"first_reply_s": seconds, "kept_mib": allocated_mib() - before}


def reply_memory(reply):
    """What a reply allocates at its peak, beyond the weights and what the contender keeps between replies."""
    torch.cuda.reset_peak_memory_stats()
    before = allocated_mib()
    reply(PROFILED)
    return {"passing_mib": allocated_mib(peak=True) - before}


def token_time(reply):
    long = min(median_ms(lambda: reply(LONG), 1, 1) for _ in range(3))
    short = median_ms(lambda: reply(SHORT), 1, 3)
    return {"token_ms": (long - short) / (LONG - SHORT), "short_reply_ms": short}


def token_kernels(reply):
    """A token's launches, and its microseconds in the kernels that take longest."""
    launches, spent = 0, collections.Counter()
    for tokens, sign in ((PROFILED, 1), (SHORT, -1)):
        for kernel, (count, microseconds) in kernel_profile(functools.partial(reply, tokens)).items():
            launches += sign * count / (PROFILED - SHORT)
            spent[kernel] += sign * microseconds / (PROFILED - SHORT)
    return {"launches": launches, "top_us": {kernel: round(us, 1) for kernel, us in spent.most_common(TOP_KERNELS)}}


def work(name, options, pipe):
    warnings.filterwarnings("ignore", "TensorFloat32|.*Profiler clears")
    warnings.filterwarnings("error", "opir leaves this call")
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(caches_in(caches))
        floor, replies = contenders(name, options, pipe)
        results, weights_mib = {who: {} for who in replies}, allocated_mib()

        def take(measure, who):
            """One contender's failure leaves the other's figures standing."""
            if "failure" not in results[who]:
                try:
                    results[who] |= measure(replies[who])
                except Exception:
                    results[who]["failure"] = traceback.format_exc()

        for who in replies:
            take(first_reply, who)
        pipe.send("compiled")
        pipe.recv()
        for who in replies:
            take(token_time, who)
            if not options.dry_run:
                take(reply_memory, who)
        take(token_kernels, "opir")  # last, since the profiler slows the launches that follow it
        pipe.send({"floor_ms": floor, "weights_mib": weights_mib, **results})


def answer(pipe, process, seconds=None):
    """What a shape's process says next, or why it says nothing."""
    if not pipe.poll(seconds):
        process.kill()
        return {"failure": "It was still compiling when --patience ran out."}
    try:
        return pipe.recv()
    except (EOFError, ConnectionResetError):
        process.join()
        return {"failure": f"Its process ended with status {process.exitcode}."}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("results", type=Path)
    parser.add_argument("--shapes", nargs="+", type=shape_and_format, default=DEFAULT_SHAPES, metavar="SHAPE[:FORMAT]")
    parser.add_argument("--prompt", type=int, default=512, help="its length in tokens")
    parser.add_argument("--skip-stock", action="store_true", help="time opir alone")
    parser.add_argument("--dry-run", action="store_true", help="try the script on the CPU: tiny models, not compiled")
    parser.add_argument("--patience", type=float, default=900, help="seconds to wait for the compiles")
    options = parser.parse_args()
    if not options.dry_run and not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU. Pass --dry-run to try the script on the CPU.")
    results, running = {"device": "CPU, dry run" if options.dry_run else torch.cuda.get_device_name()}, {}
    options.results.write_text(json.dumps(results))  # a bad path fails before the compiles
    start, context = time.monotonic(), torch.multiprocessing.get_context("spawn")
    for name in dict.fromkeys(options.shapes):
        ours, theirs = context.Pipe()
        process = context.Process(target=work, args=(name, options, theirs), daemon=True)
        process.start()
        theirs.close()
        running[name] = ours, process

    def patience():
        return max(start + options.patience - time.monotonic(), 0)

    sizes = {
        name: build(name.split(":")[0], options.dry_run, "meta").num_parameters() for name in running if ":" in name
    }
    for name in sorted(sizes, key=sizes.get, reverse=True):
        with contextlib.suppress(BrokenPipeError):  # the answer says that its process has ended
            running[name][0].send("build")
        results[name] = answer(*running[name], patience())
    for name, (pipe, process) in running.items():
        if results.get(name, "built") == "built":
            results[name] = answer(pipe, process, patience())
    print(f"Compiled in {time.monotonic() - start:.0f} seconds.", flush=True)
    for name, (pipe, process) in running.items():
        if results[name] == "compiled":
            pipe.send("time")
            results[name] = answer(pipe, process)
        process.join()  # freeing its memory would disturb the next
        print(name, json.dumps(results[name], indent=1), flush=True)
        options.results.write_text(json.dumps(results, indent=1))
    parts = [part for name in running for part in (results[name], *results[name].values()) if isinstance(part, dict)]
    sys.exit(any("failure" in part for part in parts))


if __name__ == "__main__":
    main()
