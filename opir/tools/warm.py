"""Filling the cache folder ahead of time, with plain calls of an accelerated model's `generate`."""

import contextlib
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import attrs
import torch

from opir import _disk, hf
from opir.errors import ArgumentError, OpirError
from opir.hf import support
from opir.runtime import shipped
from opir.runtime.cache import environment
from opir.tools.bench import random_tokens

_USUAL_LENGTH, _SHORTEST = 1024, 16
_NEW_TOKENS = 2
"""The first token is the prompt's, and the second is a step's."""


@attrs.frozen
class Warmed:
    """One size that was run."""

    batch: int
    length: int
    seconds: float


@contextlib.contextmanager
def filling(root: Path) -> Iterator[None]:
    """Put all that the block compiles in `root`. A folder that cannot take it is an error before the block starts."""
    if not _disk.bound():
        raise OpirError("OPIR_CACHE_SIZE is 0, so nothing would be saved. Unset it, or set a size such as 2G.")
    try:
        for part in _disk.PARTS:
            _disk.make_folder(root / part)
            tempfile.TemporaryFile(dir=root / part).close()
    except OSError as error:
        raise OpirError(
            f"Cannot write the cache in {root} ({error.strerror}). Give a writable folder, with --cache-dir or "
            "OPIR_CACHE_DIR."
        ) from error
    # A config's `cache_dir` would not take the `cuda` provider's kernels, and would gain a second copy of Inductor's.
    with environment(OPIR_CACHE_DIR=root), shipped.collecting(root):
        yield


def warm(model: Any, batches: Sequence[int], lengths: Sequence[int] | None) -> tuple[list[Warmed], list[str]]:
    """Compile the prompt and the step for each batch size and total length. Returns the sizes, and the fallbacks."""
    most = support.position_limit(model)
    lengths = sorted(set(lengths or [min(_USUAL_LENGTH, most)]))
    if lengths[-1] > most:
        raise ArgumentError(f"The model has {most} positions, too few for --length {lengths[-1]}. Give at most {most}.")
    hf.accelerate(model)
    done, fallbacks = [], []
    for batch in sorted(set(batches)):
        for shorter, length in zip([0, *lengths], lengths, strict=False):
            start = time.perf_counter()
            # Shorter prompts take other kernels, and a reply passes through the smaller caches.
            doubling = (1 << power for power in range(length.bit_length()))
            for total in sorted({length, *(each for each in doubling if each > shorter and each >= _SHORTEST)}):
                fallbacks += _generate(model, batch, total)
            done.append(Warmed(batch, length, time.perf_counter() - start))
    reports = *hf.prompt_reports(model), *hf.reports(model)
    fallbacks = list(dict.fromkeys([*fallbacks, *(note.detail for report in reports for note in report.fallbacks)]))
    if not hf.reports(model):
        why = " ".join(fallbacks) or "PyTorch's compiler is turned off. Unset TORCHDYNAMO_DISABLE and the like."
        raise OpirError(f"No decode step was compiled, so there is nothing to save. {why}")
    return done, fallbacks


def _generate(model: Any, batch: int, total: int) -> list[str]:
    """Returns the warnings in which opir says that it falls back."""
    ids = random_tokens(model, batch, max(total - _NEW_TOKENS, 2) - 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "opir ")
        model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=_NEW_TOKENS)
    for other in caught:
        if not str(other.message).startswith("opir "):
            warnings.showwarning(other.message, other.category, other.filename, other.lineno)
    return [text for warning in caught if (text := str(warning.message)).startswith("opir ")]
