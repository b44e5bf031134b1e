"""A call's arguments as one tuple, and the tensors in it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from torch import Tensor

Args = tuple[Any, ...]
"""The value of every parameter, in order, keyword-only ones and defaults included."""


class Convention(Protocol):
    """How an op takes its arguments and returns its outputs. `opir.ir.signature.Signature` has the details."""

    name: str
    names: tuple[str, ...]
    tensor_names: tuple[str, ...]
    outputs: tuple[Any, ...]
    returns_tuple: bool
    python: Any
    bind: Callable[..., Args]

    def call(self, function: Callable[..., Any], args: Args) -> Any: ...
    def complete(self, args: Sequence[Any]) -> Args: ...
    def pack(self, outputs: Sequence[Any]) -> Any: ...
    def numbers_as_tensors(self, args: Args) -> Args: ...


def tensors_in(values: Sequence[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def with_tensors(values: Sequence[Any], tensors: Iterator[Any]) -> Args:
    """`values` with each tensor, in the order of `tensors_in`, swapped for the next of `tensors`."""
    return tuple(
        next(tensors) if isinstance(v, Tensor) else list(with_tensors(v, tensors)) if isinstance(v, list | tuple) else v
        for v in values
    )
