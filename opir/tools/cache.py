"""What the cache folder holds, and clearing it."""

from pathlib import Path

import attrs

from opir import _disk
from opir.errors import OpirError
from opir.lowering.report import in_units

_CONTENTS = {"starts": "saved starts", "cuda": "kernels of the cuda provider", "kernels": "kernels from opir warm"}


@attrs.frozen
class Part:
    """The size of one subfolder."""

    files: int
    bytes: int


@attrs.frozen
class Usage:
    """The size of opir's own files in a cache folder."""

    folder: str
    bytes: int
    bound: int
    parts: dict[str, Part]

    def __str__(self) -> str:
        rows = [
            f"  {name:<8}{in_units(part.bytes):>11}{part.files:>6} {'file ' if part.files == 1 else 'files'}  "
            + _CONTENTS[name]
            for name, part in self.parts.items()
        ]
        return "\n".join([f"{self.folder} holds {in_units(self.bytes)} of at most {in_units(self.bound)}.", *rows])


def usage(root: Path) -> Usage:
    try:
        next(root.iterdir(), None)
    except FileNotFoundError:
        pass  # nothing has been cached yet
    except OSError as error:
        raise OpirError(
            f"Cannot read the cache in {root} ({error.strerror}). Give a folder, with --cache-dir or OPIR_CACHE_DIR."
        ) from error
    sizes = {name: [status.st_size for _, status in _disk.files(root, (name,))] for name in _disk.PARTS}
    parts = {name: Part(len(each), sum(each)) for name, each in sizes.items()}
    return Usage(str(root), sum(part.bytes for part in parts.values()), _disk.bound(), parts)


def clear(root: Path) -> int:
    """Delete opir's own files, and return the bytes that they took."""
    before = usage(root)
    if left := _disk.clear(root):
        raise OpirError(f"Cannot delete {len(left)} of the files, such as {left[0]}. Run this as the folder's owner.")
    return before.bytes
