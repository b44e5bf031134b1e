"""Writing a lowered graph and its report to `dump_dir`."""

import itertools
import re
import warnings
from pathlib import Path

from opir.lowering import Report


def dump(folder: Path, code: str, report: Report) -> None:
    """Write `<tag>_<n>.py` and `<tag>_<n>.json`, with the first number that is free."""
    stem = re.sub(r"[^\w-]", "_", report.tag, flags=re.ASCII)[:100] or "graph"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path = next(path for number in itertools.count() if _claim(path := folder / f"{stem}_{number}.py"))
        path.write_text(code, encoding="utf-8")
        path.with_suffix(".json").write_text(report.to_json())
    except OSError as error:
        warnings.warn(f"Cannot write to dump_dir {folder} ({error.strerror}). Choose a writable folder.", stacklevel=2)


def _claim(path: Path) -> bool:
    """Create it, unless it exists: other processes may be dumping under the same tag."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True
