"""Checks and casts that the built-in ops share."""

import torch
from torch import Tensor

from opir import _torch
from opir.errors import ArgumentError
from opir.ir.dtypes import ALL_FLOATS
from opir.ir.op import Op


def widen(x: Tensor) -> Tensor:
    """`x` in fp32. Float64 stays as it is, so that an op can be its own reference."""
    return x if x.dtype == torch.float64 else x.float()


def empty(like: Tensor, dtype: torch.dtype | None = None, width: int | None = None) -> Tensor:
    """For fakes. Running native on symbolic sizes would take a third of Dynamo's time."""
    return _torch.empty_beside(like, (*like.shape[:-1], like.shape[-1] if width is None else width), dtype)


def aligned(x: Tensor) -> Tensor:
    """`x`, or a copy if it starts off a 16-byte boundary. Some of PyTorch's CUDA kernels fault on such a tensor."""
    if x.is_cuda and _torch.certainly(x.storage_offset() * x.itemsize % 16 != 0):
        return x.clone(memory_format=torch.contiguous_format)
    return x


def check_rows(op: str, name: str, x: Tensor) -> None:
    if x.dtype not in ALL_FLOATS:
        raise ArgumentError(f"{op}: {name} is {x.dtype}. Cast it to float16, bfloat16 or float32.")
    if x.dim() == 0:
        raise ArgumentError(f"{op}: {name} has no dimensions. Pass rows, of shape (..., width).")


def check_alike(op: str, **pair: Tensor) -> None:
    (a_name, a), (b_name, b) = pair.items()
    if a.shape != b.shape or a.dtype != b.dtype:
        raise ArgumentError(
            f"{op}: {a_name} is {a.dtype} of shape {tuple(a.shape)}, but {b_name} is {b.dtype} of shape "
            f"{tuple(b.shape)}. Give both one shape and dtype; nothing is broadcast."
        )


def check_one_device(op: str, **tensors: Tensor | None) -> None:
    devices = {name: tensor.device for name, tensor in tensors.items() if tensor is not None}
    if len(set(devices.values())) > 1:
        where = ", ".join(f"{name} on {device}" for name, device in devices.items())
        raise ArgumentError(f"{op}: the tensors are on different devices ({where}). Move them to one device.")


def allow_for_cancellation(*summing: Op) -> None:
    """Terms of about 1 can sum to nearly 0, so such a sum's error is counted in units of the last place of 1."""
    for op in summing:
        for dtype in (torch.float16, torch.bfloat16):
            op.override_tolerance(dtype, atol=torch.finfo(dtype).eps, rtol=op.tolerance(dtype).rtol)
