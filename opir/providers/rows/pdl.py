"""Programmatic dependent launch: whether a kernel may start before the last has ended, and what it may read then."""

import os
import weakref

import torch
from torch import Tensor

from opir import _torch
from opir.errors import OpirError

_VERSIONS: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, int]] = weakref.WeakKeyDictionary()
"""The version that an earlier launch saw of each weight in a storage, by its address."""


def enabled(architecture: int) -> bool:
    setting = os.environ.get("OPIR_PDL") or "1"
    if setting not in ("0", "1"):
        raise OpirError(f"OPIR_PDL is {setting!r}. Set it to 0 to keep launches from overlapping, or unset it.")
    return architecture >= 90 and setting == "1"


def settled(weight: Tensor) -> bool:
    """Is it a parameter that has not changed since an earlier launch, which waited for whatever wrote it?"""
    if not isinstance(weight, torch.nn.Parameter):
        return False
    seen, address = _VERSIONS.setdefault(weight.untyped_storage(), {}), weight.data_ptr()
    before, seen[address] = seen.get(address), 0 if weight.is_inference() else _torch.version(weight)
    return before == seen[address]


def unsettle(written: Tensor) -> None:
    """Version counters miss a write through `.data` or in inference mode, so a kernel reports its own."""
    _VERSIONS.pop(written.untyped_storage(), None)
