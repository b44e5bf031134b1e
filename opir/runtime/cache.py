"""Pointing PyTorch's compile caches at a folder, and surviving damage to them."""

import atexit
import contextlib
import functools
import hashlib
import json
import os
import pickle
import re
import shutil
import struct
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

from opir import _torch, errors

T = TypeVar("T")
_SIZES = "sizes.json"
_LOADED = (".so", ".py", ".cubin", ".json", ".h", ".gch", ".cpp")
_ELF_HEADER = struct.Struct("=4s36xQ10xHH2x")
_DAMAGE = (OSError, ImportError, SyntaxError, EOFError, pickle.UnpicklingError, json.JSONDecodeError)


def compile_in(folder: Path | None, compile: Callable[[], T]) -> T:
    """Run `compile` with the caches in `folder`; in PyTorch's usual one if None. If they fail, run it without them."""
    _torch.protect_cpp_builds(_drop_if_truncated)
    if folder is None:
        _mend_triton_cache(_torch.triton_cache_folder())
    try:
        with _using(folder) if folder else contextlib.nullcontext():
            return compile()
    except Exception as error:
        cause = _file_trouble(error)
        if cause is None:
            raise
    _torch.forget_cache_paths()
    with _using(_scratch()):
        compiled = compile()
    warnings.warn(
        f"The compile cache in {folder or 'TORCHINDUCTOR_CACHE_DIR'} is damaged or cannot be written ({cause}), so "
        "the model was compiled again without it. Delete the folder, or choose a writable one.",
        stacklevel=2,
    )
    return compiled


@functools.cache
def source_digest() -> str:
    """A digest of all of opir's source, which stands for its version in the keys of what it has compiled."""
    files = sorted(path for path in Path(errors.__file__).parent.rglob("*.*") if path.suffix != ".pyc")
    return hashlib.sha256(b"".join(path.read_bytes() for path in files if path.is_file())).hexdigest()[:20]


def _file_trouble(error: BaseException | None) -> str | None:
    while error is not None:
        if isinstance(error, _DAMAGE) or _torch.is_bad_generated_file(error) or "No space left" in str(error):
            return f"{type(error).__name__}: {error}".partition("\n")[0]
        error = getattr(error, "inner_exception", None) or error.__cause__ or error.__context__
    return None


def scratch_folder() -> Path:
    """A new folder that lasts until the process exits, since loaded kernels may refer to their files."""
    folder = tempfile.mkdtemp(prefix="opir-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)


_scratch = functools.cache(scratch_folder)


@contextlib.contextmanager
def environment(**folders: Path) -> Iterator[None]:
    """Set these environment variables within the block."""
    before = {name: os.environ.get(name) for name in folders}
    os.environ.update({name: str(folder) for name, folder in folders.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


def _plain_path(folder: Path) -> Path:
    """Inductor puts the path into command lines and source unquoted, so an odd one is reached through a link."""
    if not re.search(r"""[\s'"\\]""", folder.as_posix()):
        return folder
    link = _scratch() / f"link-{hashlib.sha256(os.fsencode(folder)).hexdigest()[:16]}"
    with contextlib.suppress(FileExistsError):
        link.symlink_to(folder, target_is_directory=True)
    return link


@contextlib.contextmanager
def _using(folder: Path) -> Iterator[None]:
    """PyTorch and Triton read these variables at each use. Dynamo compiles one frame at a time, so nothing races."""
    folder.mkdir(parents=True, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
    _drop_damaged(folder)
    with environment(TORCHINDUCTOR_CACHE_DIR=_plain_path(folder) / "inductor", TRITON_CACHE_DIR=folder / "triton"):
        yield
    _note_sizes(folder)


def _sizes(folder: Path) -> dict[str, int]:
    sizes = {}
    for path in folder.glob("*/**/*"):
        with contextlib.suppress(OSError):  # another process may be renaming it
            if path.suffix in _LOADED and not path.parent.name.startswith("tmp."):
                sizes[str(path.relative_to(folder))] = path.stat().st_size
    return sizes


def _note_sizes(folder: Path) -> None:
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir=folder) as scratch:
        Path(scratch, "new").write_text(json.dumps(_sizes(folder)))
        Path(scratch, "new").replace(folder / _SIZES)


@functools.cache
def _drop_damaged(folder: Path) -> None:
    """A truncated file may still load, so sizes are held against those that the last compile noted."""
    try:
        noted = {name: int(size) for name, size in json.loads((folder / _SIZES).read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        return
    found = _sizes(folder)
    damaged = [name for name, size in noted.items() if found.get(name, -1) < size]
    for name in found.keys() & damaged:
        (folder / name).unlink(missing_ok=True)
    # Triton trusts its index of a kernel's files.
    for parent in {(folder / name).parent for name in damaged}:
        for name in found:
            if (folder / name).parent == parent and is_triton_index(Path(name)):
                (folder / name).unlink(missing_ok=True)
    if damaged:
        warnings.warn(
            f"The compile cache in {folder} is damaged: {len(damaged)} files, such as {damaged[0]}, are truncated or "
            "missing. They will be built again.",
            stacklevel=2,
        )


def is_triton_index(path: Path) -> bool:
    """Is this Triton's list of a kernel's files? It holds their absolute paths."""
    return path.name.startswith("__grp__")


@functools.cache
def _mend_triton_cache(folder: Path) -> None:
    """Triton's driver and launchers are libraries too, and it builds again any that is missing."""
    for library in (*folder.glob("*/*.so"), *folder.glob("[0-9]/*/*.so")):
        with contextlib.suppress(OSError):
            _drop_if_truncated(str(library))


def _drop_if_truncated(name: str) -> None:
    """Loading such a library would kill the process. An ELF file ends in a table whose place its header gives."""
    path = Path(name)
    if path.suffix not in (".so", ".o") or sys.platform != "linux" or not path.exists():
        return
    with path.open("rb") as stream:
        magic, table, entry_size, entries = _ELF_HEADER.unpack(stream.read(_ELF_HEADER.size).ljust(_ELF_HEADER.size))
    if magic != b"\x7fELF" or path.stat().st_size < table + entry_size * entries:
        path.unlink()
        warnings.warn(f"The compile cache is damaged: {path} is truncated. It will be built again.", stacklevel=2)
