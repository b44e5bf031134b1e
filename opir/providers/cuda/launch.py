"""Loading and launching a kernel, in as little host time as Python allows.

Every kernel takes one struct: its pointers, then its 64-bit integers, then its floats.
"""

import ctypes
import functools
import math
import struct
import threading
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from opir import _torch
from opir.providers.cuda import compiler
from opir.providers.cuda.compiler import checked

# CUlaunchConfig: grid, block, shared memory, (padding), stream, attributes, their count, (padding).
_GEOMETRY = struct.Struct("7I4x")
_CONFIG = f"{_GEOMETRY.size}sQQI4x"
_MAX_PARAMETER_BYTES = 4096

_PDL = driver.CUlaunchAttribute()
_PDL.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
_PDL.value.programmaticStreamSerializationAllowed = 1


class _Scratch(threading.local):
    """A launch's configuration and parameters, side by side so that one `pack_into` writes both."""

    def __init__(self) -> None:
        config_size = struct.calcsize(_CONFIG)
        buffer = ctypes.create_string_buffer(config_size + _MAX_PARAMETER_BYTES)
        self.views = buffer, (ctypes.c_void_p * 1)(ctypes.addressof(buffer) + config_size)


_SCRATCH = _Scratch()


@functools.cache
def _context(device: int) -> Any:
    """The context that PyTorch uses on the device."""
    handle = checked(driver.cuDeviceGet(device), "Finding the GPU")
    return checked(driver.cuDevicePrimaryCtxRetain(handle), "Opening the GPU")


def _enter(device: int) -> None:
    """A thread that has not yet touched CUDA has no context. The caller's own, such as a green one, stays."""
    if not int(checked(driver.cuCtxGetCurrent(), "Opening the GPU")):
        checked(driver.cuCtxSetCurrent(_context(device)), "Opening the GPU")


@functools.cache
def load(source: str, name: str, architecture: int, device: int) -> ctypes.c_void_p:
    """The kernel, in the device's primary context. That outlives the caller's, and green contexts share its kernels."""
    image = compiler.build(source, architecture)
    checked(driver.cuCtxPushCurrent(_context(device)), "Opening the GPU")
    try:
        module = checked(driver.cuModuleLoadData(image), f"Loading {name}")
        return ctypes.c_void_p(int(checked(driver.cuModuleGetFunction(module, name.encode()), f"Loading {name}")))
    finally:
        driver.cuCtxPopCurrent()


@functools.cache
def _launch_kernel() -> Callable[..., int]:
    """`cuLaunchKernelEx` as a bare C function. The wrapper in `cuda-bindings` adds a microsecond."""
    address, _ = checked(driver.cuGetProcAddress(b"cuLaunchKernelEx", 12000, 0), "Finding cuLaunchKernelEx")
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


def bind(
    variant: Callable[[bool], ctypes.c_void_p],
    device: int,
    *,
    blocks: int,
    threads: int,
    pdl: bool,
    slots: Sequence[int],
    ints: Sequence[int],
    floats: Sequence[float],
    narrow: int = 0,
) -> Callable[[Sequence[Any]], None]:
    """A function that launches on the current stream, with the tensors at `slots` of its argument as pointers.

    `variant` loads the kernel, given whether the pointers are aligned to 16 bytes. The first `narrow` of them are
    read an element at a time, and do not count.
    """
    geometry = _GEOMETRY.pack(blocks, 1, 1, threads, 1, 1, 0)
    # ctypes turns a float that is too large into infinity, as PyTorch does, where `struct` raises.
    numbers = struct.pack(f"{len(ints)}q", *ints) + bytes((ctypes.c_float * len(floats))(*floats))
    pack = struct.Struct(f"{_CONFIG}{len(slots)}Q{len(numbers)}s").pack_into
    attributes, current_stream, launch_kernel = _PDL.getPtr(), _torch.current_stream, _launch_kernel()
    kernels: dict[int, ctypes.c_void_p] = {}

    def launch(tensors: Sequence[Any]) -> None:
        pointers = [tensors[slot].data_ptr() for slot in slots]
        alignment = math.gcd(16, *(pointers[narrow:] if narrow else pointers))
        kernel = kernels.get(alignment) or kernels.setdefault(alignment, variant(alignment == 16))
        config, parameters = _SCRATCH.views
        pack(config, 0, geometry, current_stream(device), attributes, pdl, *pointers, numbers)
        if launch_kernel(config, kernel, parameters, None):
            _enter(device)
            checked((driver.CUresult(launch_kernel(config, kernel, parameters, None)),), "Launching a kernel")

    return launch
