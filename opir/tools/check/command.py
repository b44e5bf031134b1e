"""`opir check`."""

import argparse
import importlib
import runpy
import shlex
import sys
from pathlib import Path
from typing import Any

from opir.errors import OpirError
from opir.tools.check.result import Failure
from opir.tools.check.run import check_pairs, pairs


def add_command(commands: Any) -> None:
    command = commands.add_parser("check", help="test providers and patterns against native")
    command.add_argument("op", metavar="OP", nargs="?", help="an op's name (default: all)")
    command.add_argument("--provider", help="a provider's name (default: all)")
    command.add_argument("--device", help="cuda or cpu (default: cuda if there is a GPU)")
    command.add_argument("--case", help="one case, by the name that a failure gives")
    command.add_argument(
        "--import",
        dest="modules",
        metavar="MODULE",
        action="append",
        default=[],
        help="a module or .py file that registers ops, providers or patterns",
    )
    command.add_argument("--verbose", "-v", action="store_true", help="list each skipped case with its reason")
    command.set_defaults(run=_run)


def _import(module: str) -> None:
    is_file, fix = module.endswith(".py"), "Pass a module's name, or a .py file's path."
    if not is_file and not module.partition(".")[0]:
        raise OpirError(f"--import {module!r} names no module. {fix}")
    # As `python` would find it; a console script has neither folder on its path.
    sys.path.insert(0, str(Path(module).absolute().parent if is_file else Path.cwd()))
    try:
        runpy.run_path(module) if is_file else importlib.import_module(module)
    except (ImportError, OSError) as error:
        raise OpirError(f"--import {module} failed: {error}. {fix}") from error


def _run(options: argparse.Namespace) -> None:
    from rich import console, progress

    def line(failure: Failure) -> str:
        words = ["opir", "check", failure.op, "--provider", failure.provider, "--device", failure.device]
        words += ["--case", failure.case] if failure.case else []
        return shlex.join([*words, *(word for module in options.modules for word in ("--import", module))])

    for module in options.modules:
        _import(module)
    errors = console.Console(stderr=True)
    wanted = pairs(options.op, options.provider)
    shown = progress.track(wanted, "Checking", console=errors, transient=True, disable=not errors.is_terminal)
    result = check_pairs(shown, options.device, options.case, brief=options.op is None)
    for cell in result.cells + result.patterns if options.verbose else ():
        for case, reason in cell.skipped:
            print(f"{cell.op}, {cell.provider} skipped {case}: {reason}")
    print(result.text(line))
    if not result:
        raise OpirError("the check did not pass.")
