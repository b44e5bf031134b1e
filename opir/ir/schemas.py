"""The torch schemas of an op.

One schema cannot carry every call. It has no union of a tensor and a number, and PyTorch drops an argument that
equals its default, which turns -0.0 into 0.0. AOTInductor cannot read a dtype among the defaults, and in torch 2.11 it
passes the wrong dtype. So an op has its ordinary schema, and variants with no defaults.
"""

import functools
import inspect
import itertools
import math
import operator
import re
import types
import typing
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from opir.errors import RegistrationError

Parameter = inspect.Parameter
Variant = tuple[int, ...] | None
"""None for the ordinary schema. Any other has no defaults, and takes a number or a dtype's name at these places."""


def options_of(annotation: Any) -> tuple[Any, ...]:
    """The members of a union, or else the annotation alone."""
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    return typing.get_args(annotation) if is_union else (annotation,)


def is_tuple(parameter: Parameter) -> bool:
    origins: list[Any] = [typing.get_origin(option) for option in options_of(parameter.annotation)]
    return tuple in origins or isinstance(parameter.default, tuple)


def _as_torch_knows_it(annotation: Any) -> Any:
    """The nearest type that a schema has, for a tuple of one type, a `Literal`, or a union of numbers."""
    origin, held = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is tuple and len(items := set(held) - {...}) == 1:
        return types.GenericAlias(Sequence, (items.pop(),))
    if origin is not typing.Literal and len(options_of(annotation)) == 1:
        return annotation
    options = dict.fromkeys(map(type, held) if origin is typing.Literal else map(_as_torch_knows_it, held))
    if {int, float} <= options.keys() <= {int, float, bool, types.NoneType}:
        return torch.types.Number | None if types.NoneType in options else torch.types.Number
    return functools.reduce(operator.or_, options)


def _can_spell(default: Any) -> bool:
    """A default that a schema cannot spell is left out of it, and `Signature.bind` fills it in."""
    if type(default) is str:
        return default.isascii() and default.isprintable() and not {'"', "\\"} & set(default)
    if type(default) in (int, bool, float):
        return math.isfinite(default) if type(default) is float else abs(default) < 2**63
    return default is None or isinstance(default, torch.dtype | torch.device)


class Schemas:
    """Writes an op's schemas, and says which calls need a variant."""

    def __init__(
        self, name: str, parameters: Sequence[Parameter], number_or_tensor: Sequence[int], outputs: Sequence[Any]
    ) -> None:
        self._name, self._parameters, self._number_or_tensor = name, parameters, number_or_tensor
        results = ", ".join("Tensor" if output is Tensor else "Tensor?" for output in outputs)
        self._results = f"({results})" if len(outputs) > 1 else results
        unspelled = [
            place
            for place, p in enumerate(parameters)
            if not _can_spell(p.default) or (place in number_or_tensor and p.default is not None)
        ]
        self._defaults = {place: p.default for place, p in enumerate(parameters) if place > max(unspelled, default=-1)}
        self._zeros = tuple(
            (place, math.copysign(1, default))
            for place, default in self._defaults.items()
            if isinstance(default, int | float) and default == 0 and "float" in str(parameters[place].annotation)
        )
        self.dtypes = tuple(place for place, p in enumerate(parameters) if torch.dtype in options_of(p.annotation))
        """The places of the dtypes, which an exported program passes by name."""
        self._written: dict[Variant, str] = {}
        if not re.search(r"(^|, )Tensor", self.parameters(None)):
            raise RegistrationError(f"{name} has no Tensor parameter. An op needs one, to know its device.")

    @property
    def variants(self) -> list[Variant]:
        """All that a call can need, the ordinary schema first."""
        counts = range(len(self._number_or_tensor) + 1)
        numbers = [places for n in counts for places in itertools.combinations(self._number_or_tensor, n)]
        exported = [places + self.dtypes for places in numbers if self.dtypes]
        return [None, *(places for places in numbers if places or self._zeros), *exported]

    def loses_a_sign(self, args: Sequence[Any]) -> bool:
        """Would the ordinary schema take a zero for its default, which has the other sign?"""
        for place, sign in self._zeros:
            if type(value := args[place]) is float and value == 0 and math.copysign(1, value) != sign:
                return True
        return False

    def whole(self, variant: Variant) -> str:
        return f"({self.parameters(variant)}) -> {self._results}"

    def parameters(self, variant: Variant) -> str:
        if variant not in self._written:
            self._written[variant] = self._write(variant)
        return self._written[variant]

    def _write(self, variant: Variant) -> str:
        kinds: dict[int, Any] = dict.fromkeys(self._number_or_tensor, Tensor | None)
        kinds |= {place: str | None if place in self.dtypes else torch.types.Number for place in variant or ()}
        defaults = self._defaults if variant is None else {}
        # Every parameter is positional in the schema, since autograd cannot see keyword-only tensors.
        parameters = [
            Parameter(
                p.name,
                Parameter.POSITIONAL_OR_KEYWORD,
                annotation=kinds.get(place) or _as_torch_knows_it(p.annotation),
                default=defaults.get(place, Parameter.empty),
            )
            for place, p in enumerate(self._parameters)
        ]

        def prototype() -> None: ...

        prototype.__signature__ = inspect.Signature(parameters, return_annotation=None)  # type: ignore[attr-defined]
        try:
            schema = torch.library.infer_schema(prototype, mutates_args=())
        except ValueError as error:
            raise RegistrationError(f"{self._name} has a parameter that a torch op cannot take. {error}") from error
        return schema.rpartition(" -> ")[0][1:-1]
