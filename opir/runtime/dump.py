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
        path = next(path for number in itertools.count() if not (path := folder / f"{stem}_{number}.py").exists())
        path.write_text(code)
        path.with_suffix(".json").write_text(report.to_json())
    except OSError as error:
        warnings.warn(f"Cannot write to dump_dir {folder} ({error.strerror}). Choose a writable folder.", stacklevel=2)
