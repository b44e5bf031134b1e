"""A call's arguments as one tuple, and the tensors in it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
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


def without_keywords(function: Callable[..., Any], names: Collection[str]) -> Callable[..., Any]:
    """`function`, called with all that it is given but these keywords."""
    if not names:
        return function
    return lambda *args, **kwargs: function(*args, **{key: kwargs[key] for key in kwargs if key not in names})


def option_set(defaults: Mapping[str, Any], names: Sequence[str], args: Args) -> str | None:
    """One of these options that the call does not leave at its default."""
    for name, default in defaults.items():
        given = args[names.index(name)]
        # By `repr`, since Python calls 0.0 equal to -0.0.
        if given is not default and (isinstance(given, Tensor) or repr(given) != repr(default)):
            return name
    return None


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
