"""Archives of Inductor's and Triton's kernels in opir's cache folder, so that the folder alone can be moved."""

import contextlib
import hashlib
import io
import json
import logging
import zipfile
from collections.abc import Iterator
from pathlib import Path

import torch

from opir import _disk, _torch
from opir.errors import OpirError
from opir.runtime.cache import environment, is_triton_index, scratch_folder

log = logging.getLogger(__name__)
_UNPACKED = "opir-unpacked"
"""In Inductor's and Triton's folders, it has an empty file for each archive that was unpacked there."""
_NOT_KERNELS = {_UNPACKED, "locks", "__pycache__"}


@contextlib.contextmanager
def collecting(root: Path) -> Iterator[None]:
    """Store in `root` the kernels that the block needs and `root` lacks. Triton must not have loaded any of them yet.

    The block compiles into new folders, since nothing tells which files of the usual ones it reads.
    """
    scratch = scratch_folder()
    with environment(TORCHINDUCTOR_CACHE_DIR=scratch / "inductor", TRITON_CACHE_DIR=scratch / "triton"):
        _torch.forget_cache_paths()
        for archive in _archives(root):
            if _disk.read(archive) is None:
                with contextlib.suppress(OSError):
                    archive.unlink()
        unpack(root)
        shipped = _files(scratch)
        try:
            yield
        finally:
            _torch.forget_cache_paths()
    if new := _files(scratch) - shipped:
        data = _zipped(scratch, new)
        name = f"{torch.__version__}-{hashlib.sha256(data).hexdigest()[:32]}.kernels"
        if why := _disk.write(root, root / "kernels" / name, data):
            raise OpirError(f"Cannot store the kernels in {root}: {why}. Make room, or choose another folder.")


def unpack(root: Path) -> None:
    """Put the kernels of `root` where Inductor and Triton now look for theirs. A failure costs only a compile."""
    for archive in _archives(root):
        try:
            _torch.pin_triton_cache()
            folders = {"inductor": _torch.inductor_cache_folder(), "triton": _torch.triton_cache_folder().absolute()}
            marks = [folder / _UNPACKED / archive.name for folder in folders.values()]
            if all(mark.exists() for mark in marks):
                _disk.touch(archive)
            elif (data := _disk.read(archive)) is not None:
                _extract(data, folders)
                for mark in marks:
                    _disk.put(mark)
        except Exception as error:
            log.warning("The kernels in %s cannot be unpacked (%s), so they will be compiled again.", archive, error)


def _archives(root: Path) -> list[Path]:
    """Those of this PyTorch. The others are never used, so the bound evicts them first."""
    try:
        return sorted((root / "kernels").glob(f"{torch.__version__}-*.kernels"))
    except OSError:
        return []


def _files(folder: Path) -> set[Path]:
    found = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {path for path in found if _NOT_KERNELS.isdisjoint(path.parts)}


def _zipped(folder: Path, files: set[Path]) -> bytes:
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        # Triton's index of a kernel comes after the files that it lists, for a process that reads during an unpack.
        for path in sorted(files, key=lambda path: (is_triton_index(path), path)):
            archive.write(folder / path, path)
    return buffer.getvalue()


def _extract(data: bytes, folders: dict[str, Path]) -> None:
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in archive.namelist():
            owner, _, rest = name.partition("/")
            path = folders[owner] / rest
            if is_triton_index(path):
                index = json.loads(archive.read(name))
                index["child_paths"] = {child: str(path.with_name(child)) for child in index["child_paths"]}
                _disk.put(path, json.dumps(index).encode())
            elif not path.exists():
                _disk.put(path, archive.read(name))
