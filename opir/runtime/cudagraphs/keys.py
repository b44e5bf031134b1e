"""What a CUDA graph has baked in of a Python object: the addresses of its GPU tensors, and all its other values."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from opir.runtime.fingerprint import Fingerprint, contents, fingerprint

_MOST_HELD_BYTES = 1 << 14


def describe(arg: Any) -> Any:
    """The key of an argument. A GPU tensor is copied to a fixed place, so its address is no part of it."""
    if isinstance(arg, Tensor):
        return (arg.shape, arg.stride(), arg.dtype) if arg.is_cuda else contents(arg)
    return arg if type(arg) is int else baked_in(fingerprint(arg))


def baked_in(found: Fingerprint) -> tuple[Any, ...]:
    return found.values, *map(_baked_array, found.arrays)


def held_array(array: Any) -> Any:
    """The key of an array that a function holds. A large one on the host is not read, since it may be a data set."""
    if not isinstance(array, Tensor):
        return contents(array) if array.nbytes <= _MOST_HELD_BYTES else (array.ctypes.data, array.shape, array.dtype)
    # A graph reads pinned memory anew at each replay.
    in_place = array.is_cuda or array.is_meta or array.nbytes > _MOST_HELD_BYTES or array.is_pinned()
    return _place(array) if in_place else contents(array)


def addresses(arrays: Iterable[Any]) -> set[int]:
    """Those of the storages of the GPU tensors among these."""
    tensors = (array for array in arrays if isinstance(array, Tensor) and array.is_cuda)
    plain = (tensor for tensor in tensors if type(tensor) in (Tensor, torch.nn.Parameter) and not tensor.is_sparse)
    return {tensor.untyped_storage().data_ptr() for tensor in plain} - {0}


def _baked_array(array: Any) -> Any:
    if isinstance(array, Tensor) and array.is_cuda:
        return _place(array)
    return contents(array), isinstance(array, Tensor) and array.is_pinned() and array.data_ptr()


def _place(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
