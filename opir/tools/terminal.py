"""Tables, progress and log lines. This imports rich, so `import opir` must not reach it."""

import contextlib
import itertools
import logging
import os
import re
from collections.abc import Callable, Iterator, Sequence

from rich import box
from rich.console import Console
from rich.logging import RichHandler
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column, Table
from rich.text import Text

from opir.ir import registry

_UNLIMITED = 100_000
_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float64": "fp64", "float8_e4m3fn": "fp8"}


def output() -> Console:
    """The console for results. In a pipe nothing is wrapped, so that it can be searched, unless `COLUMNS` is set."""
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal and not os.environ.get("COLUMNS"):
        console.width = _UNLIMITED
    return console


def table(console: Console, title: str, header: Sequence[str], rows: Sequence[Sequence[str]], style: str = "") -> None:
    """Nothing is cut off. Where the columns would have to break words, each row becomes a paragraph."""
    if not rows:
        return
    console.print(Text(title, style=f"bold {style}"))
    columns = list(zip(header, *rows, strict=True))
    words = [max(len(word) for cell in column for word in cell.split()) for column in columns]
    widths = [max(len(line) for cell in column for line in cell.splitlines()) for column in columns]
    # Take from the column that has the most to spare. Rich would take from all alike, and break names.
    while sum(widths) + 3 * (len(widths) - 1) > console.width and widths != words:
        widths[max(range(len(widths)), key=lambda n: widths[n] - words[n])] -= 1
    if sum(widths) + 3 * (len(widths) - 1) > console.width:
        for row in rows:
            cells = [f"{name}: {', '.join(cell.splitlines())}" for name, cell in zip(header, row, strict=True) if cell]
            console.print(Text("\n".join(cells) + "\n"))
        return
    heads = (Column(name, width=width, overflow="fold") for name, width in zip(header, widths, strict=True))
    grid = Table(*heads, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        grid.add_row(*map(Text, row))
    console.print(grid, "")


def readable(text: str) -> str:
    """The text with each fused op as its members: `rms_norm + 3 linear`."""

    def members(match: re.Match[str]) -> str:
        op = registry.get(match[0])
        return " + ".join(_runs([member.name for member in op._members], "{1} {0}")) if op else match[0]

    return re.sub(r"\w+__\w+", members, text)


def shapes(inputs: Sequence[str]) -> str:
    """A dtype is named where it changes, and a repeated shape once: `bf16[1,64] [32,64]x2`."""
    parts, before = [], None
    for text in _runs(inputs, "{0}x{1}"):
        dtype, bracket, shape = text.replace(" ", "").partition("[")
        parts.append(("" if dtype == before else _DTYPES.get(dtype, dtype)) + bracket + shape)
        before = dtype
    return " ".join(parts)


def _runs(items: Sequence[str], form: str) -> list[str]:
    counted = ((item, len(list(run))) for item, run in itertools.groupby(items))
    return [form.format(item, count) if count > 1 else item for item, count in counted]


@contextlib.contextmanager
def progress() -> Iterator[Callable[[str, int, int | None], None]]:
    """A bar on standard error if that is a terminal, and a log line for each step."""
    console = Console(stderr=True)
    columns = BarColumn(20), TimeElapsedColumn(), TextColumn("{task.description}", markup=False)
    # No thread redraws it, since one would disturb the timings.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, redirect_stdout=False)
    with bar if console.is_terminal else contextlib.nullcontext():
        task = bar.add_task("", total=None)

        def show(doing: str, done: int, total: int | None) -> None:
            logging.getLogger("opir.tools").info("%s", readable(doing))
            bar.update(task, description=readable(doing), completed=done, total=total, refresh=True)

        yield show


@contextlib.contextmanager
def logging_at(level: int) -> Iterator[None]:
    console, logger = Console(stderr=True), logging.getLogger("opir")
    handler = RichHandler(console=console, show_path=False) if console.is_terminal else logging.StreamHandler()
    before = logger.level
    logger.addHandler(handler)
    logger.setLevel(level)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(before)
