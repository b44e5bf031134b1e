"""The `opir` command."""

import argparse
import json
import sys
from collections.abc import Sequence

import attrs
import torch

from opir import hf
from opir.errors import OpirError
from opir.tools import bench
from opir.tools.check import command as check_command
from opir.tools.demo import demo
from opir.tools.explain import explain


def _dtype_and_device(options: argparse.Namespace) -> tuple[torch.dtype, str]:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise OpirError("PyTorch sees no GPU. Pass --device cpu.")
    return getattr(torch, options.dtype), options.device


def _explain(options: argparse.Namespace) -> None:
    model, inputs = hf.load(options.model, *_dtype_and_device(options))
    with torch.no_grad():
        report = explain(model, **inputs)
    print(report.to_json() if options.json else report)


def _bench(options: argparse.Namespace) -> None:
    torch.manual_seed(0)  # for the weights of a built-in shape
    model = hf.load_decoder(options.model, *_dtype_and_device(options))
    results = bench.bench(model, options.batch, options.context, options.steps, options.only, options.fp8)
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    setting = {name: getattr(options, name) for name in ("model", "dtype", "batch", "context")} | {"device": device}
    if options.json:
        print(json.dumps(setting | {"results": [attrs.asdict(result) for result in results]}, indent=2))
    else:
        print("{model} in {dtype} on {device}: batch {batch}, {context} tokens of context\n".format(**setting))
        print(bench.table(results))


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _add_model_options(command: argparse.ArgumentParser) -> None:
    sources = f"a model's name on huggingface.co, its folder, or a shape with random weights: {', '.join(hf.SHAPES)}"
    command.add_argument("model", metavar="MODEL", help=sources)
    command.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    command.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    command.add_argument("--json", action="store_true", help="print JSON")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="opir", description="An operator IR for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("explain", help="print what opir would do with a Hugging Face model")
    _add_model_options(command)
    command.set_defaults(run=_explain)

    command = commands.add_parser("bench", help="time a model's decode step: eager, torch.compile and opir")
    _add_model_options(command)
    command.add_argument("--batch", type=_positive, default=1, help="sequences (default: 1)")
    command.add_argument("--context", type=_positive, default=512, help="tokens in the cache (default: 512)")
    command.add_argument("--steps", type=_positive, default=30, help="steps in each timed round (default: 30)")
    command.add_argument("--only", nargs="+", choices=bench.CONTENDERS, default=bench.CONTENDERS, help="what to run")
    command.add_argument("--fp8", action="store_true", help="then convert the model to fp8, and time that too")
    command.set_defaults(run=_bench)

    command = commands.add_parser("demo", help="compile a small built-in decoder and check it against eager")
    command.set_defaults(run=lambda _: demo())

    check_command.add_command(commands)

    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except OpirError as error:
        print(f"opir: {error}", file=sys.stderr)
        return 1
    return 0
