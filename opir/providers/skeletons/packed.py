"""A packed weight in the matrix-vector skeletons: its view, what the kernels need of it, and its part of a plan."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch

from opir.ir import Product
from opir.ir.formats import PackedFormat
from opir.ir.operands import Decline, Memory, in_memory
from opir.providers.skeletons.plan import KernelArguments

_RUN_BYTES = 16


@attrs.frozen
class Packing:
    """What a kernel is specialised on. The weights of one launch agree in it."""

    bits: int
    group_size: int
    group_rows: int
    scale_dtype: torch.dtype
    zero_dtype: torch.dtype | None

    @property
    def run(self) -> int:
        """How many weights a thread loads at once. They share a scale."""
        return _RUN_BYTES * 8 // self.bits


@attrs.frozen(kw_only=True)
class PackedMemory(Memory):
    """Its shape counts weights, as (..., N, K). Its strides and offset count bytes."""

    scale: Memory
    zero: Memory | None
    packing: Packing


def weight_of(role: Product, given: Mapping[Any, Any]) -> Memory:
    """The weight among a product's arguments."""
    weight, format = in_memory(given[role.weight]), role.format
    if not isinstance(format, PackedFormat):
        return weight
    if format.is_replaced:
        raise Decline(f"decodes {format.name} as it was before it was replaced; declare the product again")
    scale, zero = (given[name] and in_memory(given[name]) for name in format.tensors)
    size, rows = (int(given[name] or 0) for name in format.sizes)
    _check_groups(format, weight, scale, zero, size, rows)
    k = format.inputs(weight)
    packing = Packing(format.bits, min(size, k), min(rows, 1 << 30), scale.dtype, zero.dtype if zero else None)
    view = weight.slot, weight.name, weight.dtype, (*weight.shape[:-1], k), weight.strides
    return PackedMemory(*view, scale=scale, zero=zero, packing=packing)


def _check_groups(
    format: PackedFormat, weight: Memory, scale: Memory | None, zero: Memory | None, size: int, rows: int
) -> None:
    """A user's product need not check its arguments, and the kernels read wherever these say."""
    if len(weight.shape) < 2 or 0 in weight.shape or scale is None or min(size, rows) < 1:
        raise Decline(f"needs {weight.name} to be a matrix with scales, in groups that are not empty")
    shape = format.scale_shape(weight.shape, size, rows)
    for view, dtypes in (scale, format.scale_dtypes), (zero, format.zero_dtypes):
        if view and view.dtype not in dtypes:
            dtype = str(view.dtype).removeprefix("torch.")
            raise Decline(f"needs {view.name} to have a dtype that {format.name} lists, and not to be {dtype}")
        if view and view.shape != shape:
            raise Decline(f"needs {view.name} to have one element for each group of {weight.name}")


def outputs_of(view: Memory, dim: int, first: int, count: int, step: int = 1) -> Memory:
    """Some of the outputs of a weight or of its biases, which lie along `dim`."""
    shape, strides = list(view.shape), list(view.strides)
    shape[dim], strides[dim] = count, strides[dim] * step
    part = attrs.evolve(
        view, shape=tuple(shape), strides=tuple(strides), offset=view.offset + first * view.strides[dim]
    )
    if not isinstance(part, PackedMemory) or part.scale.shape[dim] == 1:
        return part
    rows = part.packing.group_rows
    if step > 1 and first < step and rows % step == 0:  # every group keeps an equal share of its rows
        return attrs.evolve(part, packing=attrs.evolve(part.packing, group_rows=rows // step))
    if first % rows or (step > 1 and rows > 1):
        raise Decline(f"cannot part the outputs of {view.name} within a group of {rows} rows")
    groups = dim, first // rows, -(-count // rows), step
    return attrs.evolve(part, scale=outputs_of(part.scale, *groups), zero=part.zero and outputs_of(part.zero, *groups))


def packing_of(weight: Memory) -> Packing | None:
    return weight.packing if isinstance(weight, PackedMemory) else None


def check_packed(weights: Sequence[Any]) -> None:
    """Raise `Decline` unless one launch can stream these packed weights."""
    packing = weights[0].packing
    for weight in weights:
        scale, zero, k = weight.scale, weight.zero, weight.shape[-1]
        if weight.packing != packing:
            raise Decline("needs weights with groups of one size, and scales and zero points of one kind")
        if k % packing.run or packing.group_size % packing.run:
            raise Decline(f"needs the rows of {weight.name}, and their groups, to be a multiple of {packing.run} long")
        if weight.strides[-1] != 1 or any(step % _RUN_BYTES for step in (weight.offset, *weight.strides[:-1])):
            raise Decline(f"needs the rows of {weight.name} to be contiguous, and a multiple of 16 bytes apart")
        if scale.strides[-1] != 1 and scale.shape[-1] > 1:
            raise Decline(f"needs {scale.name} to have a contiguous last dimension")
        if scale.shape[-2] * scale.strides[-2] >= 1 << 32:
            raise Decline(f"needs each matrix of {scale.name} to span fewer than 2^32 elements")
        if zero and (zero.offset, _steps(zero)) != (scale.offset, _steps(scale)):
            raise Decline(f"needs {zero.name} to have the strides of {scale.name}")


def _steps(view: Memory) -> list[int]:
    return [stride for size, stride in zip(view.shape, view.strides, strict=True) if size > 1]


@attrs.frozen
class Scales:
    """A weight's scales and zero points among the kernel's pointers. The offset and strides are among its integers."""

    pointer: int
    zeros: int | None
    offset: int
    strides: tuple[int, ...]
    """Of all dimensions but the last."""

    @classmethod
    def of(cls, weight: Memory, plan: KernelArguments) -> "Scales | None":
        if not isinstance(weight, PackedMemory):
            return None
        scale, zeros = weight.scale, plan.pointer(weight.zero) if weight.zero else None
        return cls(plan.pointer(scale), zeros, plan.integer(scale.offset), tuple(map(plan.integer, scale.strides[:-1])))


def pointers_of(pointer: int, scales: Scales | None) -> list[int]:
    """All that a kernel reads of a weight, and may read before its wait."""
    others = (scales.pointer, scales.zeros) if scales else ()
    return [place for place in (pointer, *others) if place is not None]
