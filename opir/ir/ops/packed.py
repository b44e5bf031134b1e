"""Declaring a packed weight format, which gets a linear layer's op, the experts' two, and one that unpacks."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opir import _torch
from opir.dispatch import plugins, table
from opir.errors import RegistrationError
from opir.ir import formats, registry
from opir.ir.dtypes import FLOATS
from opir.ir.formats import Packed, PackedFormat
from opir.ir.op import register_op
from opir.ir.ops import packed_checks
from opir.ir.ops._common import allow_for_cancellation, empty
from opir.ir.ops.experts import each_by_its_expert, gate_first, weighted_sum
from opir.ir.roles import IndexedProduct, Kind, Product

_ENDINGS = ("linear", "experts_up", "experts_down", "unpack")
_STORED = {4: (torch.uint8,), 8: (torch.uint8, torch.int8, torch.float8_e4m3fn)}
Dequantise = Callable[[Tensor, Tensor, Any], Tensor]


def register_format(
    *,
    bits: int,
    name: str | None = None,
    dtype: torch.dtype = torch.uint8,
    scale_dtypes: Sequence[torch.dtype] = FLOATS,
    zero_dtypes: Sequence[torch.dtype] = (),
    quantise: Callable[[Tensor], Packed] | None = None,
    group_size: int | None = None,
    group_rows: int = 1,
    replace: bool = False,
) -> Callable[[Dequantise], PackedFormat]:
    """Decorate a function `(codes, scale, zero)` that gives the values of groups of weights, to declare their format.

    The function is the specification. `codes` holds a group along its last dimension, in `bits` for each weight, as
    `dtype`. `scale` has one element there, and so has `zero`, which is None for a weight with no zero points.

    `quantise` is its inverse: it takes groups of floats and returns those three. With it, `opir.quantize` converts
    models to the format, in groups of `group_rows` rows, and of `group_size` columns if that is set.

    The format's ops are named `<name>_linear`, `<name>_experts_up`, `<name>_experts_down` and `<name>_unpack`.
    """
    if bits not in _STORED or dtype not in _STORED[bits]:
        raise RegistrationError(f"A format cannot have {bits!r} bits in {dtype}. For each number of bits: {_STORED}.")
    if not scale_dtypes or not {*scale_dtypes, *zero_dtypes} <= {*FLOATS, torch.uint8}:
        raise RegistrationError("Scales and zero points are float16, bfloat16, float32 or uint8. List some of those.")

    def register(dequantise: Dequantise) -> PackedFormat:
        own = getattr(dequantise, "__name__", "") if name is None else name
        table.check_name(own, "a format")
        dtypes: dict[str, Any] = {"scale_dtypes": tuple(scale_dtypes), "zero_dtypes": tuple(zero_dtypes)}
        rounding: dict[str, Any] = {"quantise": quantise, "group_size": group_size, "group_rows": group_rows}
        format = PackedFormat(
            own, dequantise, f"stage::format_{own}::Format", dtype=dtype, bits=bits, **dtypes, **rounding
        )
        if registry.is_sealed():
            packed_checks.check_declaration(format)
        with table.LOCK:
            _check_free(own, replace)
            _declare_ops(format, replace)
            formats._PACKED[own] = format
        plugins.undo_on_failure(functools.partial(formats._PACKED.__delitem__, own))
        return format

    return register


def _check_free(name: str, replace: bool) -> None:
    holder = formats._PACKED.get(name)
    if name == formats.FP8.name or (holder and registry.is_built_in(holder.ops["linear"])):
        raise RegistrationError(f"{name!r} is one of opir's formats. Choose another with register_format(name=...).")
    if holder and not replace:
        raise RegistrationError(f"A format named {name!r} is already registered. To redefine it, pass replace=True.")
    for ending in () if holder else _ENDINGS:
        registry.check_free(f"{name}_{ending}")


def _declare_ops(format: PackedFormat, replace: bool) -> None:
    def declare(role: Product | None) -> Callable[[Callable[..., Tensor]], Any]:
        def add(native: Callable[..., Tensor]) -> Any:
            ending = native.__name__
            op = format.ops[ending] = register_op(name=f"{format.name}_{ending}", role=role, replace=replace)(native)
            op.register_check(functools.partial(getattr(packed_checks, ending), format, op.name))
            return op

        return add

    @declare(Product(format=format, kinds={"bias": Kind.PER_COLUMN}))
    def linear(
        x: Tensor,
        weight: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
        bias: Tensor | None = None,
        group_size: int = 128,
        group_rows: int = 1,
    ) -> Tensor:
        """`ops.linear` by the weight that the format's tensors stand for, rounded to the dtype of `x`."""
        return F.linear(x, format.unpack(weight, scale, zero, group_size, group_rows, x.dtype), bias)

    @declare(IndexedProduct(format=format, index="indices", bias="bias", interleaved="interleaved"))
    def experts_up(
        x: Tensor,
        indices: Tensor,
        weight: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
        bias: Tensor | None = None,
        group_size: int = 128,
        group_rows: int = 1,
        interleaved: bool = False,
    ) -> Tensor:
        """`ops.experts_up` by a stack of such weights. `x` may also hold a row for each slot: (tokens, k, inputs)."""
        rows = x.flatten(0, 1) if x.dim() == 3 else x.repeat_interleave(indices.shape[1], dim=0)
        sums = _by_experts(format, rows, indices.flatten(), (weight, scale, zero, bias), group_size, group_rows)
        return (gate_first(sums) if interleaved else sums).view(*indices.shape, sums.shape[1])

    @declare(IndexedProduct(format=format, index="indices", bias="bias", shares="routing_weights"))
    def experts_down(
        x: Tensor,
        indices: Tensor,
        routing_weights: Tensor,
        weight: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
        bias: Tensor | None = None,
        group_size: int = 128,
        group_rows: int = 1,
    ) -> Tensor:
        """`ops.experts_down` by a stack of such weights."""
        stacks = weight, scale, zero, bias
        sums = _by_experts(format, x.flatten(0, 1), indices.flatten(), stacks, group_size, group_rows)
        return weighted_sum(sums, indices, routing_weights, weight.shape[0])

    @declare(None)
    def unpack(
        weight: Tensor,
        scale: Tensor,
        zero: Tensor | None = None,
        group_size: int = 128,
        group_rows: int = 1,
        dtype: torch.dtype = torch.bfloat16,
    ) -> Tensor:
        """The matrix, or the stack of them, that the format's tensors stand for, rounded once to `dtype`."""
        return format.unpack(weight, scale, zero, group_size, group_rows, dtype)

    linear.register_fake(lambda x, weight, *_: empty(x, width=weight.shape[0]))
    experts_up.register_fake(lambda x, indices, weight, *_: _torch.empty_beside(x, (*indices.shape, weight.shape[1])))
    experts_down.register_fake(lambda x, _, __, weight, *___: _torch.empty_beside(x, (x.shape[0], weight.shape[1])))
    unpack.register_fake(lambda weight, *rest: empty(weight, rest[-1], format.inputs(weight)))
    allow_for_cancellation(linear, experts_up, experts_down)
    for ending, op in format.ops.items() if format.quantise else ():
        op.register_input_generator(functools.partial(_typical_arguments, format, ending))


def _by_experts(format: PackedFormat, rows: Tensor, indices: Tensor, stacks: Sequence[Any], *sizes: int) -> Tensor:
    """`stacks` is the weight's three tensors and the bias. For few rows, only the chosen experts are unpacked."""
    pairs, count = rows.shape[0], stacks[0].shape[0]
    if _torch.certainly(pairs < count) and _torch.certainly(pairs > 0):
        found = (indices >= 0) & (indices < count)
        stacks = [None if stack is None else stack[torch.where(found, indices, 0)] for stack in stacks]
        indices = torch.where(found, torch.arange(pairs, device=rows.device), -1)
    (weight, scale, zero, bias), (group_size, group_rows) = stacks, sizes
    matrices = format.unpack(weight, scale, zero, group_size, group_rows, rows.dtype)
    return each_by_its_expert(rows, indices, matrices, bias)


def _typical_arguments(
    format: PackedFormat, ending: str, tokens: int, width: int, dtype: torch.dtype, device: str = "cpu"
) -> tuple[Any, ...]:
    inputs, randn = max(width + width % 2, 2), functools.partial(torch.randn, device=device)
    sizes, stack = (format.group_size or 32, format.group_rows), (6,) * ending.startswith("experts")
    weight, scale, zero = format.pack((randn(*stack, 48, inputs) / inputs**0.5).to(dtype), *sizes)
    if zero is None and torch.uint8 in format.zero_dtypes:
        zero = torch.randint(1 << format.bits, scale.shape, dtype=torch.uint8, device=device)
    packed = weight, scale, zero
    x, bias = randn(tokens, 2, inputs).to(dtype), randn(*stack, 48).to(dtype)
    routing_weights, indices = randn(tokens, 6).softmax(-1).topk(2)
    before = {
        "linear": (x[:, 0].contiguous(),),
        "experts_up": (x[:, 0].contiguous(), indices),
        "experts_down": (x, indices, routing_weights.to(dtype)),
    }
    return (*before[ending], *packed, bias, *sizes) if ending in before else (*packed, *sizes, dtype)
