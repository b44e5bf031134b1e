"""Starting Triton kernels. Triton builds and loads one at its first launch, so any launch can find that it cannot."""

import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

import torch
import triton
from triton.runtime.errors import InterpreterError

from opir.errors import _KernelUnavailableError
from opir.providers import background
from opir.providers.skeletons import pdl
from opir.providers.skeletons.provider import Launch, architecture
from opir.providers.triton.language import INTERPRETED

# The interpreter patches Triton's own modules while it runs.
LOCK = threading.Lock() if INTERPRETED.value else contextlib.nullcontext()
# These errors say nothing about the kernel: they pass, or come from an earlier kernel's fault.
_NOT_THE_KERNELS_FAULT = ("out of memory", "captur", "illegal memory", "misaligned address", "device-side assert")
_BUILDS: dict[Any, Any] = {}
"""For each Triton function, the `AsyncCompileMode` that holds the builds which were started ahead."""


class _Builder:
    """The executor that Triton hands its compiles to."""

    def submit(self, compile: Callable[[], Any]) -> Future[Any]:
        def build() -> Any:
            kernel = compile()
            # Triton 3.6 also runs a C compiler for each signature. This leaves the result in its cache.
            with contextlib.suppress(Exception):
                triton.runtime.driver.active.launcher_cls(kernel.src, kernel.metadata)
            return kernel

        return background.POOL.submit(build)


def over(kernel: Any, *grid: int) -> Callable[..., Any]:
    """`kernel[grid]`, after any builds of it that were started ahead. While building ahead, it only starts one."""
    if background.AHEAD.get():
        return functools.partial(_build_ahead, kernel)
    if _BUILDS and (mode := _BUILDS.pop(kernel, None)):
        contextvars.Context().run(mode.__exit__, None, None, None)
    return kernel[grid]


def _build_ahead(kernel: Any, *args: Any, **options: Any) -> None:
    mode = _BUILDS.setdefault(kernel, triton.AsyncCompileMode(_Builder(), ignore_errors=True))
    # Leaving the mode waits for its builds, so the launch does that. Until then it is active only in this context.
    context = contextvars.Context()
    context.run(mode.__enter__)
    context.run(kernel.warmup, *args, grid=None, **options)


def gpu_of(device: torch.device) -> tuple[int, int]:
    """Its architecture, and its number of multiprocessors. The interpreter counts as a small H100."""
    if INTERPRETED:
        return 90, 4
    return architecture(device), torch.cuda.get_device_properties(device).multi_processor_count


def overlap_options(device: torch.device) -> dict[str, bool]:
    """For a kernel that calls `overlap(pdl)`: that argument, and the launch option that goes with it."""
    overlaps = not INTERPRETED and pdl.enabled(architecture(device))
    return {"pdl": overlaps, "launch_pdl": overlaps}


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
