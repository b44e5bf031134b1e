"""Which part of the package may import which."""

import ast
import re

import pytest

from tests.helpers import ROOT

BASE = {"errors", "_torch"}
MAY_IMPORT = {
    "errors": set(),
    "_torch": {"errors"},
    "_entry_point": {"_import", "_torch"},
    "ir": BASE,
    "providers": BASE | {"ir"},
    "layers": BASE | {"ir"},
    "lowering": BASE | {"ir"},
    "runtime": BASE | {"ir", "lowering"},
    "testing": BASE | {"ir", "lowering"},
    "hf": BASE | {"lowering", "runtime"},
    "tools": BASE | {"ir", "layers", "lowering", "runtime", "hf"},
}
FILES = [path for path in sorted(ROOT.glob("opir/**/*.py")) if path.parent.name != "opir" or path.stem[:2] != "__"]


def part_of(path):
    return path.relative_to(ROOT).with_suffix("").parts[1]


def imported(path):
    """Dotted names, from inside functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", sorted({part_of(path) for path in FILES}))
def test_imports_run_one_way(part):
    allowed = {part, *MAY_IMPORT[part]}
    found = [(path, name) for path in FILES if part_of(path) == part for name in imported(path)]
    assert not [(path, name) for path, name in found if re.match(rf"opir\b(?!\.({'|'.join(allowed)})\b)", name)]


def test_only_hf_knows_transformers():
    assert {part_of(path) for path in FILES for name in imported(path) if name.startswith("transformers")} == {"hf"}


def test_private_pytorch_names_live_in_one_package():
    def names(path):
        dotted = (
            ast.unparse(node) for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)
        )
        return [*imported(path), *dotted]

    private = re.compile(r"torch(?!\.ops\b)(\.\w+)*\._[^_]")
    assert {part_of(path) for path in FILES if any(map(private.match, names(path)))} == {"_torch"}
