"""The `opir` command."""

import argparse
import json
import logging
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from opir import _disk
from opir.dispatch import priority_file
from opir.errors import OpirError
from opir.hf import accelerate, support
from opir.layers.quantize import check_arguments
from opir.lowering.report import in_units
from opir.runtime.config import CompilationConfig, PassConfig
from opir.tools import bench, cache, chat, terminal, views, warm
from opir.tools.check import command as check_command
from opir.tools.demo import demo
from opir.tools.explain import explain_under
from opir.tools.models import SHAPES, convert, load, load_decoder, split_format
from opir.tools.providers import offers
from opir.tools.single_step import DecodeStep
from opir.tools.tune import tune_call
from opir.tools.tune.ranking import only

log = logging.getLogger(__name__)
_BATCH, _CONTEXT = 1, 512


def _load(loader: Callable[..., Any], options: argparse.Namespace) -> Any:
    if options.device == "cuda" and not torch.cuda.is_available():
        raise OpirError("PyTorch sees no GPU. Pass --device cpu.")
    formats = list(filter(None, (split_format(options.model)[1], options.quantize)))
    if len(formats) > 1:
        raise OpirError(f"{options.model} names a format, and so does an option. Give only one of the two.")
    if formats:
        check_arguments(formats[0], options.group_size)  # before the model takes its time to load
    elif options.group_size is not None:
        raise OpirError("--group-size is for a conversion. Pass --quantize FORMAT too, or name the model MODEL:FORMAT.")
    torch.manual_seed(0)  # for the weights of a built-in shape
    return loader(options.model, getattr(torch, options.dtype), options.device, options.group_size)


def _converted(model: Any, options: argparse.Namespace) -> Any:
    if options.quantize:
        convert(model, options.quantize, options.group_size)
    return model


def _decode_step(options: argparse.Namespace) -> Callable[[], Any]:
    model = _converted(_load(load_decoder, options), options)
    inputs = DecodeStep(model, bench.random_tokens(model, options.batch, options.context)).inputs
    return lambda: model(**inputs).logits


def _prompt(options: argparse.Namespace) -> Callable[[], Any]:
    if (options.batch, options.context) != (_BATCH, _CONTEXT):
        log.warning("--batch and --context are ignored for a prompt. Pass --decode to explain such a decode step.")
    model, inputs = _load(load, options)
    _converted(model, options)
    return lambda: model(**inputs)


@torch.no_grad()
def _explain(options: argparse.Namespace) -> None:
    config = CompilationConfig(pass_config=PassConfig(max_rewrites=options.max_rewrites))
    report = explain_under(config, _decode_step(options) if options.decode else _prompt(options))
    if options.json:
        print(report.to_json())
    else:
        views.print_report(terminal.output(), report)


def _providers(options: argparse.Namespace) -> None:
    found = offers(options.ops)
    if options.json:
        print(json.dumps([attrs.asdict(offer) for offer in found], indent=2))
    else:
        views.print_offers(terminal.output(), found)


@torch.no_grad()
def _tune(options: argparse.Namespace) -> None:
    priority_file.writable(options.output)  # before the minutes that tuning takes
    # OPIR_PRIORITY may name the very file that is to be replaced, or is not there yet.
    with only({}), terminal.progress() as progress:
        progress("Loading the model", 0, None)
        tuning = tune_call(_decode_step(options), progress)
    # Neither a closed pipe nor a full disk may lose both records of the result.
    try:
        tuning.save(options.output)
    finally:
        if options.json:
            print(tuning.to_json())
        else:
            views.print_tuning(terminal.output(), tuning)
    print(f"Wrote {options.output}. To use it, set OPIR_PRIORITY to its path.", file=sys.stderr)


def _bench(options: argparse.Namespace) -> None:
    model = _load(load_decoder, options)
    sizes = options.batch, options.context, options.steps
    results = bench.bench(model, *sizes, options.only, options.quantize, options.group_size)
    device = torch.cuda.get_device_name() if options.device == "cuda" else "CPU"
    setting = {name: getattr(options, name) for name in ("model", "dtype", "batch", "context")} | {"device": device}
    if options.json:
        print(json.dumps(setting | {"results": [attrs.asdict(result) for result in results]}, indent=2))
    else:
        print("{model} in {dtype} on {device}: batch {batch}, {context} tokens of context\n".format(**setting))
        print(bench.table(results))


def _chat(options: argparse.Namespace) -> None:
    if (name := split_format(options.model)[0]) in SHAPES:
        raise OpirError(f"{name} has random weights and no tokenizer. Give a model that was tuned for chat.")
    tokenizer = chat.load_tokenizer(name, options.adapter)  # before the model takes its time to load
    model, settings = _load(load_decoder, options), {}
    if options.adapter:
        chat.add_adapter(model, options.adapter)
    if options.draft:
        draft = load_decoder(options.draft, getattr(torch, options.dtype), options.device)
        if not support.same_vocabulary(model, draft):
            raise OpirError(f"{options.draft} has another vocabulary than {name}. Give a draft model of its family.")
        settings["assistant_model"] = accelerate(draft)
    if options.lookup:
        settings["prompt_lookup_num_tokens"] = options.lookup
    torch.seed() if options.seed is None else torch.manual_seed(options.seed)
    chat.converse(chat.Chat(accelerate(model), tokenizer, options.max_new_tokens, options.system, **settings))


def _warm(options: argparse.Namespace) -> None:
    # Loading is inside, since a conversion may compile kernels too.
    with warm.filling(root := _disk.root(options.cache_dir).absolute()):
        model = _converted(_load(load_decoder, options), options)
        sizes, fallbacks = warm.warm(model, options.batch or [_BATCH], options.length)
    usage = cache.usage(root)
    if options.json:
        setting = {name: getattr(options, name) for name in ("model", "dtype", "device")}
        done = {"sizes": list(map(attrs.asdict, sizes)), "fallbacks": fallbacks, "cache": attrs.asdict(usage)}
        print(json.dumps(setting | done, indent=2))
    else:
        print(f"Warmed {options.model} in {options.dtype} on {options.device}.")
        for size in sizes:
            print(f"  batch {size.batch}, up to {size.length} tokens: {size.seconds:.1f} s")
        print("\n  ".join(["Fallbacks:", *fallbacks]) if fallbacks else "Nothing fell back.")
        print(usage)
    if root != _disk.root().absolute():
        print(f"To use it, set OPIR_CACHE_DIR to {root}.", file=sys.stderr)


def _cache(options: argparse.Namespace) -> None:
    root = _disk.root(options.cache_dir).absolute()
    if options.action == "clear":
        print(f"Freed {in_units(cache.clear(root))}.", file=sys.stderr)
    usage = cache.usage(root)
    print(json.dumps(attrs.asdict(usage), indent=2) if options.json else usage)


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 0 up")
    return int(text)


def _folder(text: str) -> Path:
    if not text:  # as from a variable that is not set
        raise argparse.ArgumentTypeError("the path is empty. Give a folder, or leave the option out")
    return Path(text)


def _add_cache_option(command: argparse.ArgumentParser) -> None:
    command.add_argument("--cache-dir", type=_folder, metavar="FOLDER", help="default: that of `opir cache`")


def _add_step_options(command: argparse.ArgumentParser, quantize: str = "convert the model first") -> None:
    command.add_argument("--batch", type=_positive, default=_BATCH, help="sequences in the step (default: %(default)s)")
    command.add_argument(
        "--context", type=_positive, default=_CONTEXT, help="tokens in its cache (default: %(default)s)"
    )
    _add_format_options(command, quantize)


def _add_format_options(command: argparse.ArgumentParser, quantize: str) -> None:
    either = command.add_mutually_exclusive_group()
    either.add_argument("--quantize", metavar="FORMAT", help=f"{quantize}: int4, mxfp4, fp8_block or fp8")
    either.add_argument("--fp8", dest="quantize", action="store_const", const="fp8", help="short for --quantize fp8")
    command.add_argument("--group-size", type=int, metavar="N", help="inputs that share a scale (default: 128)")


def _add_model_options(command: argparse.ArgumentParser, for_chat: bool = False) -> None:
    sources = "a model's name on huggingface.co, or its folder"
    sources += "" if for_chat else f", or a shape with random weights: {', '.join(SHAPES)}"
    command.add_argument("model", metavar="MODEL", help=f"{sources}. MODEL:FORMAT converts it as it loads")
    command.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    command.add_argument("--device", choices=("cuda", "cpu"), default="cuda" if torch.cuda.is_available() else "cpu")
    if not for_chat:
        command.add_argument("--json", action="store_true", help="print JSON")
    command.add_argument(
        "-v", "--verbose", dest="logged", action="count", default=0, help="log each step; twice, each rewrite"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="opir", description="An operator IR for PyTorch.")
    parser.set_defaults(logged=0)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    command = commands.add_parser("explain", help="print what opir would do with a Hugging Face model")
    _add_model_options(command)
    command.add_argument("--decode", action="store_true", help="explain a decode step, in place of a short prompt")
    _add_step_options(command)
    command.add_argument("--max-rewrites", type=_whole, metavar="N", help="stop rewriting after N, to find a bad one")
    command.set_defaults(run=_explain)

    command = commands.add_parser("providers", help="list each op's providers, and why any cannot run here")
    command.add_argument("ops", nargs="*", metavar="OP", help="default: all")
    command.add_argument("--json", action="store_true", help="print JSON")
    command.set_defaults(run=_providers)

    command = commands.add_parser("tune", help="find the fastest providers for a model's decode step")
    _add_model_options(command)
    _add_step_options(command)
    command.add_argument("-o", "--output", metavar="FILE", required=True, help="the priority file to write")
    command.set_defaults(run=_tune)

    command = commands.add_parser("bench", help="time a model's decode step: eager, torch.compile and opir")
    _add_model_options(command)
    _add_step_options(command, quantize="then convert the model, and time that too")
    command.add_argument("--steps", type=_positive, default=30, help="steps in each timed round (default: 30)")
    command.add_argument("--only", nargs="+", choices=bench.CONTENDERS, default=bench.CONTENDERS, help="what to run")
    command.set_defaults(run=_bench)

    command = commands.add_parser("chat", help="chat with a model, and see how fast it answers")
    _add_model_options(command, for_chat=True)
    command.add_argument("--adapter", help="a peft adapter's name on huggingface.co, or its folder")
    either = command.add_mutually_exclusive_group()
    either.add_argument("--draft", metavar="MODEL", help="a smaller model that drafts tokens")
    either.add_argument("--lookup", type=_positive, metavar="N", help="draft up to N tokens from the text so far")
    command.add_argument("--system", metavar="TEXT", help="the system message")
    command.add_argument("--max-new-tokens", type=_positive, default=1024, metavar="N", help="default: %(default)s")
    command.add_argument("--seed", type=_whole, metavar="N", help="for sampling (default: a new one in each run)")
    command.set_defaults(run=_chat, quantize=None, group_size=None)

    command = commands.add_parser("warm", help="compile a model ahead of time, into a folder that can be moved")
    _add_model_options(command)
    several: dict[str, Any] = {"type": _positive, "nargs": "+", "action": "extend", "metavar": "N"}
    command.add_argument("--batch", **several, help=f"batch sizes (default: {_BATCH})")
    command.add_argument("--length", **several, help="tokens of prompt and reply together (default: 1024)")
    _add_format_options(command, "convert the model first")
    _add_cache_option(command)
    command.set_defaults(run=_warm)

    command = commands.add_parser("cache", help="show the size of the cache folder, or clear it")
    command.add_argument("action", nargs="?", choices=("clear",), help="delete opir's own files")
    _add_cache_option(command)
    command.add_argument("--json", action="store_true", help="print JSON")
    command.set_defaults(run=_cache)

    command = commands.add_parser("demo", help="compile a small built-in decoder and check it against eager")
    command.set_defaults(run=lambda _: demo())

    check_command.add_command(commands)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        with terminal.logging_at(max(logging.WARNING - 10 * options.logged, logging.DEBUG)):
            options.run(options)
    except OpirError as error:
        print(f"opir: {error}", file=sys.stderr)
        return 1
    except torch.OutOfMemoryError:
        tokens = "--length" if options.run is _warm else "--context"
        print(f"opir: the GPU is out of memory. Give a smaller model, --batch or {tokens}.", file=sys.stderr)
        return 1
    return 0
