"""The `opir` command."""

import argparse
import sys
from collections.abc import Sequence

import torch

from opir import hf
from opir.errors import OpirError
from opir.tools.demo import demo
from opir.tools.explain import explain


def _explain(options: argparse.Namespace) -> None:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise OpirError("PyTorch sees no GPU. Pass --device cpu.")
    model, inputs = hf.load(options.model, getattr(torch, options.dtype), options.device)
    with torch.no_grad():
        report = explain(model, **inputs)
    print(report.to_json() if options.json else report)


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="opir", description="An operator IR for PyTorch.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("explain", help="print what opir would do with a Hugging Face model")
    command.add_argument("model", metavar="MODEL", help="a model's name on huggingface.co, or its folder")
    command.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    command.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    command.add_argument("--json", action="store_true", help="print the report as JSON")
    command.set_defaults(run=_explain)

    command = commands.add_parser("demo", help="compile a small built-in decoder and check it against eager")
    command.set_defaults(run=lambda _: demo())

    options = parser.parse_args(arguments)
    try:
        options.run(options)
    except OpirError as error:
        print(f"opir: {error}", file=sys.stderr)
        return 1
    return 0
