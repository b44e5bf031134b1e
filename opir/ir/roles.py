"""What an op declares about its structure. Fusion, the skeletons and sharding ask for this, and never for an op."""

import enum
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, TypeVar

import attrs

from opir import _torch
from opir.errors import RegistrationError
from opir.ir.formats import DENSE, Format

MAX_SHORT_K = 64
"""A product that sums over no more columns than this is short. It may run beside another product's epilogue."""
Name = TypeVar("Name", str, str | None)


def as_names(names: str | Iterable[Name]) -> tuple[str | Name, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


class Kind(enum.Enum):
    """How a tensor argument lines up with the op's rows."""

    PER_ELEMENT = enum.auto()
    """It broadcasts against the rows, from the last dimension on."""
    PER_COLUMN = enum.auto()
    """It has one value for each column, which all rows share."""
    PER_ROW = enum.auto()
    """It has one value for each row. Its dimensions are those of the rows, from the first on."""
    NUMBER = enum.auto()
    """It has one element."""


@attrs.frozen
class Lookup:
    """The kind of a table, of which each row reads the row that the argument `index` names."""

    index: str


def _kinds(given: Mapping[str, Kind | Lookup]) -> dict[str, Kind | Lookup]:
    if not isinstance(given, Mapping) or not all(isinstance(kind, Kind | Lookup) for kind in given.values()):
        raise RegistrationError(f"kinds is {given!r}. Map parameters' names to members of ir.Kind, or to an ir.Lookup.")
    return {kind.index: Kind.PER_ROW for kind in given.values() if isinstance(kind, Lookup)} | dict(given)


@attrs.frozen
class Role:
    """What all roles declare."""

    kinds: Mapping[str, Kind | Lookup] = attrs.field(factory=dict, converter=_kinds, kw_only=True, hash=False)
    """The kinds of tensor arguments that are not rows. One that is left out is inferred from its shape."""
    result_dtype: str | None = attrs.field(default=None, kw_only=True)
    """The parameter that holds the dtype of the results. The stage does not take it."""
    traces_native: ClassVar[bool] = True
    """Whether Inductor compiles the op's function where `native` serves. If not, it runs as in eager."""
    updates: ClassVar[bool] = False
    """Whether all the op's outputs are new states of its arguments."""

    @property
    def rows(self) -> tuple[str, ...]:
        """The parameters that hold the op's rows."""
        raise NotImplementedError

    @property
    def tensors(self) -> tuple[str, ...]:
        """All the parameters that the role takes for tensors."""
        return (*self.rows, *self.kinds)

    def kind(self, name: str, operand: Any, rows: Sequence[int]) -> Kind | Lookup | None:
        """The kind of `operand`, which has a shape and a dtype, beside rows of this shape. None if nothing says it."""
        shape, declared = operand.shape, self.kinds.get(name)
        if isinstance(declared, Lookup) or (declared is None and len(shape) > len(rows)):
            return declared
        if _torch.certainly(math.prod(shape) == 1):
            return Kind.NUMBER
        # A vector of integers is as likely to hold a position for each row as a value for each column.
        if declared or not operand.dtype.is_floating_point:
            return declared
        if _same(shape, rows[-len(shape) :]):
            return Kind.PER_COLUMN if len(shape) == 1 else Kind.PER_ELEMENT
        # Beside square rows, a matrix of one column could as well hold a value for each column.
        is_plain = len(shape) > 2 or _torch.certainly(shape[0] != rows[-1])
        return Kind.PER_ROW if is_plain and _same(shape, (*rows[:-1], 1)) else None


def _same(a: Sequence[int], b: Sequence[int]) -> bool:
    return len(a) == len(b) and all(_torch.certainly(m == n) for m, n in zip(a, b, strict=True))


@attrs.frozen
class Rowwise(Role):
    """The op treats each row (last dimension) of `inputs` on its own."""

    inputs: tuple[str, ...] = attrs.field(converter=as_names)
    span: int | str | None = None
    """How many neighbouring columns a result depends on, or the parameter that says so. None is the whole row."""
    epilogue: bool = False
    """Whether `FusionPass` joins it to the rowwise ops that produce its rows."""
    halves: bool = attrs.field(default=False, kw_only=True)
    """Whether the second of two inputs may be None. The two are then the halves of the first."""
    splits_spans: bool = attrs.field(default=False, kw_only=True)
    """Whether each input may also come with one more dimension, a span to a row, as heads may."""
    quantises: bool = attrs.field(default=False, kw_only=True)
    """Whether it makes the rows of a quantised product. Equal calls are then shared, and join the product's launch."""

    def __attrs_post_init__(self) -> None:
        if self.halves and len(self.inputs) != 2:
            raise RegistrationError(f"halves=True needs two inputs, such as ('gate', 'up'), and not {self.inputs}.")

    @property
    def rows(self) -> tuple[str, ...]:
        return self.inputs


@attrs.frozen
class Product(Role):
    """The op multiplies the rows `x` by the matrix `weight`, and then treats each element of the sums on its own.

    `kinds` are relative to those sums.
    """

    x: str = "x"
    weight: str = "weight"
    format: Format = DENSE
    x_scale: str | None = attrs.field(default=None, kw_only=True)
    """The parameter that multiplies each row's sums. Where a stage in the launch makes it, the skeleton applies it."""

    def __attrs_post_init__(self) -> None:
        if not isinstance(self.format, Format):
            raise RegistrationError(f"format is {self.format!r}. Pass one of ir.formats, such as ir.formats.DENSE.")

    @property
    def rows(self) -> tuple[str, ...]:
        return (self.x,)

    @property
    def tensors(self) -> tuple[str, ...]:
        return (*super().tensors, *self.weights, *filter(None, [self.x_scale]))

    @property
    def weights(self) -> tuple[str, ...]:
        """The parameters that hold the weight, with any scales and zero points of its format."""
        return (self.weight, *self.format.tensors)


@attrs.frozen
class IndexedProduct(Product):
    """A product with a stack of matrices. Each token has some slots, and each slot multiplies by one of the matrices.

    `x` holds a row for each token, or one for each slot. The parameters that the fields name are all that the op
    takes: its stage gets the finished sums alone.
    """

    index: str | None = attrs.field(default=None, kw_only=True)
    """For each token and slot, the number of its matrix. Without it, slot `i` takes matrix `i`."""
    bias: str | None = attrs.field(default=None, kw_only=True)
    """A row for each matrix, which is added to its sums."""
    shares: str | None = attrs.field(default=None, kw_only=True)
    """A weight for each token and slot. With it, the op returns each token's weighted sum over its slots."""
    k_outer: str | None = attrs.field(default=None, kw_only=True)
    """The bool that says that each matrix is (K, N)."""
    interleaved: str | None = attrs.field(default=None, kw_only=True)
    """The bool that says to return the even columns of the sums first, and then the odd ones."""
    traces_native: ClassVar[bool] = False

    @property
    def tensors(self) -> tuple[str, ...]:
        return (*super().tensors, *filter(None, [self.index, self.bias, self.shares]))


@attrs.frozen
class Router(Role):
    """The op picks `count` columns from each row of `logits`. It returns a weight for each, and their numbers."""

    logits: str = "logits"
    count: str = "k"

    @property
    def rows(self) -> tuple[str, ...]:
        return (self.logits,)


@attrs.frozen
class Composite(Role):
    """The op is a chain of other ops, in several launches. `parts(call, *args)` computes it by `call(op, *args)`.

    A provider with stages for the parts serves the whole, and in a graph the parts then join the ops around them.
    """

    parts: Callable[..., Any]
    x: str = "x"
    weights: tuple[str, ...] = attrs.field(default=(), converter=as_names)
    traces_native: ClassVar[bool] = False

    @property
    def rows(self) -> tuple[str, ...]:
        return (self.x,)

    @property
    def tensors(self) -> tuple[str, ...]:
        return (*super().tensors, *self.weights)


@attrs.frozen
class Attention(Role):
    """The op attends from `query` over `key` and `value`, each of shape (batch, heads, tokens, size).

    One that updates state first writes `key` and `value` into its `key_cache` and `value_cache`, at `index`.
    """

    cached: Any = None
    """The op that does the same, and also those writes."""

    @property
    def rows(self) -> tuple[str, ...]:
        return ("query", "key", "value")


@attrs.frozen
class PagedAttention(Attention):
    """Attention over paged caches. No dimension of its arguments has independent parts, so it declares no rows."""

    check_indices: Callable[..., Any] = attrs.field(kw_only=True)
    """Takes the query, a cache, the three tensors of indices and the window. On the CPU, it raises for wrong ones."""
    traces_native: ClassVar[bool] = False

    @property
    def rows(self) -> tuple[str, ...]:
        return ()


@attrs.frozen
class PagedWrite(Role):
    """The op stores each token's `key` and `value` in one slot of its paged caches."""

    updates: ClassVar[bool] = True

    @property
    def rows(self) -> tuple[str, ...]:
        return ("key", "value", "key_cache", "value_cache")


@attrs.frozen
class Convolution(Role):
    """The op convolves each channel of one token `x` with the inputs before it, which `state` holds and it updates."""

    @property
    def rows(self) -> tuple[str, ...]:
        return ("x", "state")


@attrs.frozen
class Recurrence(Role):
    """The op updates a matrix `state` for each head with one token's `key` and `value`, and reads it with `query`."""

    @property
    def rows(self) -> tuple[str, ...]:
        return ("query", "key", "value", "g", "beta", "state")


@attrs.frozen
class Sampler(Role):
    """The op draws one column from each row of `logits`."""

    traces_native: ClassVar[bool] = False

    @property
    def rows(self) -> tuple[str, ...]:
        return ("logits", "noise", "seen")
