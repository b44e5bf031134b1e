"""The table in docs/models.md. `python -m tests.hf.table` rewrites it."""

import ast
import functools
import pathlib
import re
import warnings
from unittest import mock

import attrs
import torch
import transformers

import opir
from opir.runtime.backend import Backend
from tests.helpers import ROOT
from tests.hf import families

PAGE = ROOT / "docs" / "models.md"
_TABLE = re.compile(r"^With transformers (?P<release>\S+):\n\n\|.*\n\|.*\n(?P<rows>(\|.*\n)*)", re.MULTILINE)
_HEADER = "| Architecture | `model_type` | Fast loop | Coverage | What stays plain |\n|---|---|---|---|---|\n"
_REFUSAL = re.compile(r"opir leaves this call of generate to [^:]*: (?P<why>.*?)\.( |$)")


@attrs.frozen
class Row:
    name: str
    model_type: str
    fast_loop: str
    coverage: str = ""
    plain: str = ""

    def __str__(self):
        return " ".join(f"| {cell}".strip() for cell in attrs.astuple(self)) + " |\n"


def release():
    return ".".join(transformers.__version__.split(".")[:2])


def documented():
    """The release of transformers that the page states, and its rows by name."""
    table = _TABLE.search(PAGE.read_text())
    rows = (Row(*map(str.strip, line.split("|")[1:-1])) for line in table["rows"].splitlines())
    return table["release"], {row.name: row for row in rows}


def measured(name):
    """The row that real calls of `generate` give."""
    refusals, reports = _generate(name)
    row = functools.partial(Row, name, f"`{families.FAMILIES[name].model_type}`")
    if refusals:
        return row(f"No: {refusals[0]}")
    assert reports, f"{name} compiled no step, and gave no warning"
    # Rounded down, so that 100% means all.
    percent = min(1000 * report.covered_bytes // report.weight_bytes for report in reports) / 10
    plain = dict.fromkeys(_described(call) for report in reports for call in report.plain)
    fast_loop = "Yes, with pictures too" if name in families.WITH_PICTURES else "Yes"
    return row(fast_loop, f"{percent:g}%", "; ".join(plain) or "Nothing")


def _generate(name):
    """Why calls went to the stock loop, and the reports. It runs on the CPU, so that every machine gives the same."""
    torch.compiler.reset()
    model = opir.hf.accelerate(families.build(name, torch.bfloat16).cpu())
    prompts = [families.prompt(1)]
    if name in families.WITH_PICTURES:
        prompts.append(families.image(name, torch.bfloat16))
    with (
        # A report is complete before Inductor starts.
        mock.patch.object(Backend, "_compile", lambda self, graph, *_: graph.forward),
        opir.ir.set_priority(["native"]),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        for prompt in prompts:
            model.generate(**{key: value.cpu() for key, value in prompt.items()}, max_new_tokens=3)
    refusals = filter(None, (_REFUSAL.match(str(warning.message)) for warning in caught))
    return [refusal["why"] for refusal in refusals], opir.hf.reports(model)


def _described(call):
    """A function's name says more than a line's number, and outlasts it."""
    file, _, line = call.source.rpartition(":")
    scopes = [scope.name for scope in _definitions(file) if scope.lineno <= int(line) <= scope.end_lineno]
    return f"{call.call} in `{scopes[0]}`" if scopes else call.call


@functools.cache
def _definitions(file):
    body = ast.parse(pathlib.Path(file).read_text()).body
    return [node for node in body if isinstance(node, ast.FunctionDef | ast.ClassDef)]


def main():
    transformers.logging.set_verbosity_error()
    table = f"With transformers {release()}:\n\n{_HEADER}" + "".join(str(measured(name)) for name in families.INSTALLED)
    PAGE.write_text(_TABLE.sub(lambda _: table, PAGE.read_text()))


if __name__ == "__main__":
    main()
