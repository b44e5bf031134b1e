"""Whether tensors, or the elements of one, lie in the same memory."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from opir import _torch


class Span(NamedTuple):
    """Where a tensor's elements lie. `start` counts bytes, and `strides` count elements."""

    start: int
    itemsize: int
    shape: Sequence[int]
    strides: Sequence[int]


def is_expanded(tensor: Tensor) -> bool:
    strides = tensor.stride()
    return 0 in strides and any(step == 0 and size > 1 for size, step in zip(tensor.shape, strides, strict=True))


def share_an_element(a: Tensor, b: Tensor) -> bool:
    """The exact answer, which is slow, so it is sought only where the quick one is in doubt."""
    if _torch.dynamo_tracing() or _torch.is_fake(a) or not may_overlap(a, b):
        return False

    def addresses(tensor: Tensor) -> Tensor:
        found = torch.tensor(tensor.data_ptr(), device="cpu")
        for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
            found = found[..., None] + torch.arange(size, device="cpu") * stride * tensor.itemsize
        return found

    return bool(torch.isin(addresses(a), addresses(b)).any())


def may_overlap(a: Tensor, b: Tensor) -> bool:
    """False if the two certainly share no byte."""
    return _torch.shares_storage(a, b) and spans_may_overlap(
        *(Span(tensor.data_ptr(), tensor.itemsize, tensor.shape, tensor.stride()) for tensor in (a, b))
    )


def spans_may_overlap(a: Span, b: Span) -> bool:
    """False if one is empty, if they lie apart, or if they are different columns of one matrix."""
    if 0 in a.shape or 0 in b.shape:
        return False
    if a.start > b.start:
        a, b = b, a
    gap = b.start - a.start
    steps_a, steps_b = (
        [(stride * t.itemsize, size) for size, stride in zip(t.shape, t.strides, strict=True) if size > 1]
        for t in (a, b)
    )
    if gap >= a.itemsize + sum(step * (size - 1) for step, size in steps_a):
        return False

    def reach(span: Span, steps: list[tuple[int, int]], period: int) -> int:
        return span.itemsize + sum(step * (size - 1) for step, size in steps if step % period)

    return not any(
        period and reach(a, steps_a, period) <= gap % period <= period - reach(b, steps_b, period)
        for period, _ in steps_a
    )
