"""What the adapters ask of a machine and of a call. The libraries check little: they read past a tensor, or fault."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opir.dispatch.impl import Verdict
from opir.ir import Op, Reject
from opir.providers.skeletons.provider import gpu_availability

DEVICE_TYPE = "cuda"
has_gpu = gpu_availability
"""Asked before a library is imported, which takes seconds."""


def imports(module: str, package: str) -> Verdict:
    try:
        importlib.import_module(module)
    except Exception as error:  # a build for another torch or CUDA raises all sorts
        return Reject(f"{module} does not import ({error}); install {package}")
    return True


def tensors(dtypes: Sequence[torch.dtype], **named: Tensor | None) -> Verdict:
    """Those that are given are on a GPU, of one of `dtypes` and all alike, and neither empty nor huge."""
    given = {name: tensor for name, tensor in named.items() if tensor is not None}
    for name, tensor in given.items():
        if tensor.device.type != DEVICE_TYPE:
            return Reject(f"needs CUDA tensors, and {name} is on {tensor.device.type}")
        if tensor.dtype not in dtypes:
            return Reject(f"does not take {name} in {tensor.dtype}")
        if tensor.numel() == 0:
            return Reject(f"does not take an empty {name}")
        if tensor.numel() >= 2**31:
            return Reject(f"needs fewer than 2^31 elements in {name}")
    return len({tensor.dtype for tensor in given.values()}) == 1 or Reject(f"needs {' and '.join(given)} of one dtype")


def contiguous(**named: Tensor | None) -> Verdict:
    for name, tensor in named.items():
        if tensor is not None and not tensor.is_contiguous():
            return Reject(f"needs a contiguous {name}")
    return True


def even_rows(name: str, x: Tensor, alignment: int = 1) -> Verdict:
    """`x.view(-1, width)` works, and gives contiguous rows. Any gaps keep them `alignment` bytes apart."""
    if x.is_contiguous():
        return True
    if x.dim() != 2 or x.stride(1) != 1:
        return Reject(f"needs {name} contiguous, or a matrix with contiguous rows")
    return x.stride(0) * x.itemsize % alignment == 0 or Reject(f"needs the rows of {name} aligned to {alignment} bytes")


def aligned(alignment: int, **named: Tensor | None) -> Verdict:
    """Ask this last: while compiling there are no addresses, so it leaves the choice to run time."""
    for name, tensor in named.items():
        if tensor is not None and tensor.data_ptr() % alignment:
            return Reject(f"needs {name} aligned to {alignment} bytes")
    return True


def whole_row_norm(weight: Tensor | None, variance_size: int | None, *, needs_weight: bool = True) -> Verdict:
    if variance_size is not None:
        return Reject("does not take variance_size")
    return weight is not None or not needs_weight or Reject("needs a weight")


def rounds_once(x: Tensor, multiply_in_fp32: bool) -> Verdict:
    """For a norm that multiplies by the weight before it rounds. In float32 the two orders are one."""
    if multiply_in_fp32 or x.dtype == torch.float32:
        return True
    return Reject("rounds only after the weight, so it needs multiply_in_fp32=True")


def looked_up(positions: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
    """Positions and a table with one row for each token, which is NaN where the position is outside `table`.

    The libraries' rotary kernels would read outside it, and to refuse such a call would mean waiting for the GPU.
    """
    positions = positions.flatten()
    inside = positions.clamp(0, len(table) - 1)
    rows = table.index_select(0, inside).masked_fill_((inside != positions)[:, None], torch.nan)
    return torch.arange(len(rows), device=rows.device), rows.contiguous()


def as_matrix(x: Tensor, rows: int = -1) -> Tensor:
    """A contiguous matrix for a kernel to write over: by default the rows of `x`, else that many."""
    return x.contiguous().view(rows, x.shape[-1] if rows < 0 else -1)


def provide(
    provider: str,
    available: Callable[[], Verdict],
    op: Op,
    function: Callable[..., Any],
    takes: Callable[..., Verdict],
    overwrites: Sequence[str] = (),
) -> None:
    op.register_impl(provider, supported=available, supports_args=takes, overwrites=overwrites)(function)
