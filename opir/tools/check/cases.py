"""The calls that a provider is tried on: an op's generated inputs, and awkward forms of them."""

import zlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from opir.dispatch.arguments import Args, tensors_in, with_tensors
from opir.ir import Op
from opir.ir.formats import PackedFormat
from opir.ir.fused import FusedOp
from opir.ir.group import Port

DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_SIZES = ((1, 64), (0, 64), (33, 64), (3, 45), (2, 8200))
_PACKED_SIZES = ((2, 4128), (70, 1152))
"""Long rows that a kernel for packed weights takes: it needs a multiple of 32."""
OPTIONS: tuple[dict[str, Any], ...] = (
    {"weight_offset": 1.0, "multiply_in_fp32": True},
    {"variance_size": 16},
    {"approximate": "tanh"},
    {"dtype": torch.int8},
    {"group_size": 32},
)
"""For any op with such parameters: the values that cannot be told from a parameter's type."""


def dense(x: Tensor) -> Tensor:
    return x.detach().clone(memory_format=torch.contiguous_format)


def dense_copies(args: Args) -> Args:
    """The arguments, with a contiguous copy in place of each tensor."""
    return with_tensors(args, map(dense, tensors_in(args)))


def memory_of(tensor: Tensor) -> Tensor:
    """All the bytes of a tensor's storage, also those around and between its elements."""
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _poisoned(like: Tensor, *shape: int) -> Tensor:
    """Memory to surround a tensor with, so that a read outside it shows in the result."""
    return like.new_full(shape, torch.nan if like.is_floating_point() else 0)


def _padded(x: Tensor, columns: int) -> Tensor:
    return _poisoned(x, *x.shape[:-1], x.shape[-1] + columns)[..., : x.shape[-1]].copy_(x)


_FORMS: dict[str, Callable[[Tensor], Tensor]] = {
    "dense": lambda x: x,
    "strided": lambda x: _poisoned(x, *x.shape, 2)[..., 0].copy_(x),
    "offset": lambda x: _poisoned(x, x.numel() + 16)[1:-15].view(x.shape).copy_(x),
    "padded": lambda x: _padded(x, 16),
    "uneven": lambda x: _padded(x, 3),
    "expanded": lambda x: x[:1].expand(x.shape),
    "batched": lambda x: x.unflatten(0, (2, -1)),
    "permuted": lambda x: x.unflatten(0, (2, -1)).transpose(0, 1),
    "zeros": lambda x: torch.cat([torch.zeros_like(x[:1]), x[1:]]),
    "large": lambda x: x * 256,  # its squares overflow float16
    "wide": lambda x: x * 8,
    "small": lambda x: x / 256,
    "rank1": lambda x: x[0],
    "rank4": lambda x: x.unflatten(0, (2, 3, -1)),
}


@attrs.frozen
class Case:
    """A call. Its name seeds its values, so that it is the same whatever else is run."""

    dtype: torch.dtype
    options: tuple[tuple[str, Any], ...] = ()
    form: str | None = None
    """What is done to the arguments in `targets`. With a form, the other tensors are contiguous."""
    targets: tuple[str, ...] = ()
    tokens: int = 4
    width: int = 64

    @property
    def name(self) -> str:
        parts = [str(self.dtype), f"{self.tokens}x{self.width}", *(f"{name}={value}" for name, value in self.options)]
        form = [":".join([self.form, *self.targets])] if self.form else []
        return ",".join([*parts, *form]).replace("torch.", "")

    def build(self, op: Op, device: torch.device, draw: int = 0, generate: Callable[..., Args] | None = None) -> Args:
        """Raises if the op has no such call. Each `draw` has other values."""
        seed = zlib.crc32(self.name.encode()) + draw
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        args = (generate or _generate)(op, self.tokens, self.width, self.dtype, str(device))
        if self.form:
            args = dense_copies(args)
        named = dict(zip(op.signature.names, args, strict=True)) | dict(self.options)
        if self.form:
            named |= {name: _FORMS[self.form](named[name]) for name in self.targets}
        args = tuple(named.values())
        op.check(args)
        return args


def _generate(op: Op, tokens: int, width: int, dtype: torch.dtype, device: str) -> Args:
    if op.has_input_generator or not isinstance(op, FusedOp):
        return op.signature.complete(op.generate_inputs(tokens, width, dtype, device))
    # Each member brings its own inputs, as wide as the rows that reach it.
    group, given = op.group, dict[Any, Any]()
    for number, member in enumerate(group.ops):
        sources = group.arguments(number)
        own_width = next((given[source].shape[-1] for source in sources if isinstance(source, Port)), width)
        given = dict(zip(sources, _generate(member, tokens, own_width, dtype, device), strict=True)) | given
        member.check(args := tuple(given[source] for source in sources))
        outputs = member.signature.unpack(member.signature.call(member.native, args))
        given |= {Port(number, place): output for place, output in enumerate(outputs)}
    return tuple(given[slot] for slot in group.inputs)


def option_sets(op: Op, args: Args) -> list[tuple[tuple[str, Any], ...]]:
    """Changes to the generated `args`, each of which a provider might overlook. The first is no change."""
    found: list[dict[str, Any]] = [{}]
    for parameter, value in zip(op.signature.parameters, args, strict=True):
        if parameter.annotation is bool:
            found.append({parameter.name: not value})
        elif parameter.annotation in (float, float | None):
            found.append({parameter.name: 0.5 if value == 0.25 else 0.25})
        elif parameter.annotation in (int, int | None) and value is not None:
            found.append({parameter.name: value + 1})
        elif parameter.annotation == Tensor | None and value is not None:
            found.append({parameter.name: None})
    found += [options for options in OPTIONS if set(options) <= set(op.signature.names)]
    return [tuple(options.items()) for options in found]


def other_sizes(op: Op, base: Case) -> Iterator[Case]:
    packed = isinstance(getattr(op.role, "format", None), PackedFormat)
    sizes = (*_SIZES, *(_PACKED_SIZES if packed else ()))
    return (attrs.evolve(base, tokens=tokens, width=width) for tokens, width in sizes)


def other_forms(op: Op, base: Case, args: Args) -> Iterator[Case]:
    """The call `base`, whose arguments are `args`, in other layouts and with extreme values."""
    tensors = {
        name: value
        for name, value in zip(op.signature.names, args, strict=True)
        if isinstance(value, Tensor) and value.numel() > 1
    }
    matrices = tuple(name for name, value in tensors.items() if value.dim() > 1)
    rows = tuple(name for name in (op.rowwise.inputs if op.rowwise else ()) if name in matrices)

    def formed(form: str, *targets: str) -> Case:
        return attrs.evolve(base, form=form, targets=targets)

    yield formed("dense")
    # One tensor at a time: a predicate that looks at the first alone would decline them all together.
    yield from (formed("strided", name) for name in tensors)
    yield from (formed("offset", name) for name in tensors)
    yield from (formed("padded", name) for name in matrices)
    if matrices:
        yield formed("uneven", *matrices)
    if rows:
        yield from (formed(form, *rows) for form in ("batched", "permuted", "zeros"))
        yield formed("expanded", rows[0])
        yield attrs.evolve(formed("large", rows[0]), dtype=torch.float16)
