"""What a packed format's declaration, and the arguments of its ops, must be. Each op's check is named after it."""

from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.errors import ArgumentError, RegistrationError
from opir.ir.dtypes import ALL_FLOATS
from opir.ir.formats import PackedFormat
from opir.ir.ops._common import check_one_device, check_rows
from opir.ir.ops.experts import check_pairs, check_routing


def check_declaration(format: PackedFormat) -> None:
    """Try the format's functions on two groups."""
    size = format.group_size or 32
    if not all(type(n) is int and n > 0 for n in (size, format.group_rows)) or size * format.bits % 8:
        raise RegistrationError(f"{format.name}: group_size and group_rows must be positive, and fill whole bytes.")
    with _torch.unobserved(), torch.device("cpu"):
        codes = torch.zeros(1, 2, size * format.bits // 8, dtype=format.dtype)
        scale = torch.ones(1, 2, 1, dtype=format.scale_dtypes[0])
        zeros = [None, *(torch.zeros(1, 2, 1, dtype=dtype) for dtype in format.zero_dtypes)]
        try:
            if format.quantise:
                packed = format.pack(torch.linspace(-1, 1, 2 * size)[None], size)
                check_weight(format, "the result of quantise", 2, *packed, size, 1)
            results = [format.dequantise(codes, scale, zero) for zero in zeros]
        except Exception as error:
            raise RegistrationError(f"The format {format.name} fails on two groups of {size}: {error}") from error
    if not all(isinstance(r, Tensor) and r.shape == (1, 2, size) and r.dtype in ALL_FLOATS for r in results):
        raise RegistrationError(
            f"The function of {format.name} must give a float for each code: from codes of shape "
            f"{tuple(codes.shape)}, a tensor of shape {(1, 2, size)}."
        )


def check_weight(
    format: PackedFormat, op: str, rank: int, weight: Tensor, scale: Tensor, zero: Tensor | None, size: int, rows: int
) -> None:
    """That the tensors are a matrix, or with a `rank` of 3 a stack of them, in groups of `rows` by `size`."""
    check_one_device(op, weight=weight, scale=scale, zero=zero)
    if weight.dtype != format.dtype or weight.dim() != rank or 0 in weight.shape:
        raise ArgumentError(
            f"{op}: weight is {weight.dtype} of shape {tuple(weight.shape)}. Pass {format.dtype} of shape "
            f"({'count, ' * (rank == 3)}outputs, inputs{' / 2' * (format.bits == 4)}), with no empty dimension."
        )
    if size < 1 or rows < 1 or size * format.bits % 8:
        raise ArgumentError(f"{op}: groups are {rows} by {size}. Pass positive sizes that fill whole bytes of a row.")
    shape = format.scale_shape(weight.shape, size, rows)
    for name, given, dtypes in (("scale", scale, format.scale_dtypes), ("zero", zero, format.zero_dtypes)):
        if given is None:
            continue
        if not dtypes:
            raise ArgumentError(f"{op}: {format.name} has no zero points. Pass zero=None.")
        if given.dtype not in dtypes and not (given.dtype == torch.float64 and torch.float32 in dtypes):
            raise ArgumentError(f"{op}: {name} is {given.dtype}. Pass {' or '.join(map(str, dtypes))}.")
        if given.shape != shape:
            raise ArgumentError(
                f"{op}: {name} has shape {tuple(given.shape)}. Pass one element for each group of {rows} by {size}, "
                f"in the shape {shape}, or the group_size and group_rows that it was made with."
            )


def _check_product(format: PackedFormat, op: str, rank: int, x: Tensor, *stored: Any) -> None:
    weight, scale, zero, bias, size, rows = stored
    check_one_device(op, x=x, weight=weight, bias=bias)
    check_rows(op, "x", x)
    check_weight(format, op, rank, weight, scale, zero, size, rows)
    if x.shape[-1] != format.inputs(weight):
        raise ArgumentError(
            f"{op}: weight has shape {tuple(weight.shape)}, which is {format.inputs(weight)} inputs, and x has shape "
            f"{tuple(x.shape)}. Pass rows of that many inputs."
        )
    if bias is not None and (bias.shape, bias.dtype) != (weight.shape[:-1], x.dtype):
        raise ArgumentError(
            f"{op}: bias is {bias.dtype} of shape {tuple(bias.shape)}. "
            f"Pass {x.dtype} of shape {tuple(weight.shape[:-1])}, or None."
        )


def linear(format: PackedFormat, op: str, x: Tensor, *stored: Any) -> None:
    _check_product(format, op, 2, x, *stored)


def experts_up(format: PackedFormat, op: str, x: Tensor, indices: Tensor, *rest: Any) -> None:
    *stored, interleaved = rest
    check_routing(op, x, "tokens, k, inputs" if x.dim() == 3 else "tokens, inputs", indices)
    _check_product(format, op, 3, x, *stored)
    if interleaved:
        check_pairs(op, "weight", stored[0].shape[1])


def experts_down(format: PackedFormat, op: str, x: Tensor, indices: Tensor, shares: Tensor, *stored: Any) -> None:
    check_routing(op, x, "tokens, k, inputs", indices, shares)
    _check_product(format, op, 3, x, *stored)


def unpack(format: PackedFormat, op: str, weight: Tensor, *rest: Any) -> None:
    *stored, dtype = rest
    check_weight(format, op, 3 if weight.dim() == 3 else 2, weight, *stored)
    if dtype not in ALL_FLOATS:
        raise ArgumentError(f"{op}: dtype is {dtype}. Pass float16, bfloat16 or float32.")
