"""Starting Triton kernels. Triton builds and loads one at its first launch, so any launch can find that it cannot."""

import contextlib
import threading
from collections.abc import Sequence
from typing import Any

from triton.runtime.errors import InterpreterError

from opir.errors import _KernelUnavailableError
from opir.providers.skeletons.provider import Launch
from opir.providers.triton.language import INTERPRETED

# The interpreter patches Triton's own modules while it runs.
LOCK = threading.Lock() if INTERPRETED.value else contextlib.nullcontext()
# These errors say nothing about the kernel: they pass, or come from an earlier kernel's fault.
_NOT_THE_KERNELS_FAULT = ("out of memory", "captur", "illegal memory", "misaligned address", "device-side assert")


def declining(start: Launch) -> Launch:
    """`start`, with an error that lets the next provider serve. Triton's own are of many unrelated classes."""

    def launch(tensors: Sequence[Any]) -> None:
        try:
            with LOCK:
                start(tensors)
        except InterpreterError:  # the kernel ran in part
            raise
        except Exception as error:
            if any(words in str(error) for words in _NOT_THE_KERNELS_FAULT):
                raise
            raise _KernelUnavailableError(f"Triton failed with {type(error).__name__}: {error}") from error

    return launch
