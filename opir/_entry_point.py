"""What PyTorch loads for `torch.compile(..., backend="opir")`."""

from typing import Any

from opir import _import, _torch


def __getattr__(name: str) -> Any:
    """Not a plain attribute, since each thread that loads the backend goes on to register it."""
    if name != "shared_backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    backend = _import("runtime.backend").shared_backend
    _torch.excuse_next_registration()
    return backend
