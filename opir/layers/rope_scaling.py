"""The tables that a `rope_scaling` dictionary asks for.

Each kind is a function whose keyword parameters are the keys that it knows, so that no other key can be ignored.
The arithmetic is in transformers' order: a frequency's last bit, times a long position, shows in the table.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir.errors import ArgumentError, choices


@attrs.frozen
class Rope:
    rotary_dim: int
    max_position: int
    base: float

    def periods(self) -> Tensor:
        """For each pair of columns, the positions that turn it by one radian."""
        return self.base ** (torch.arange(0, self.rotary_dim, 2, dtype=torch.float32) / self.rotary_dim)

    def frequencies(self) -> Tensor:
        return 1.0 / self.periods()


@attrs.frozen
class Table:
    """Row `p` holds the cosines and sines of `p * frequencies`, times `magnitude`."""

    rows: int
    frequencies: Tensor
    magnitude: float = 1.0
    factor: float = 1.0

    def build(self) -> Tensor:
        # A product, not a matrix product, which autocast would round.
        angles = torch.arange(self.rows, dtype=torch.float32)[:, None] * self.frequencies
        return torch.cat([angles.cos(), angles.sin()], -1) * self.magnitude


def _default(rope: Rope) -> list[Table]:
    return [Table(rope.max_position, rope.frequencies())]


def _linear(rope: Rope, *, factor: float | Sequence[float]) -> list[Table]:
    factors = factor if isinstance(factor, Sequence) else [factor]
    return [Table(math.ceil(rope.max_position * f), rope.frequencies() / f, factor=f) for f in factors]


def _proportional(rope: Rope, *, partial_rotary_factor: float = 1.0, factor: float = 1.0) -> list[Table]:
    """The frequencies of a whole head, of which only the fastest turn."""
    frequencies = rope.frequencies() / factor
    frequencies[int(partial_rotary_factor * rope.rotary_dim // 2) :] = 0
    return [Table(rope.max_position, frequencies)]


def _dynamic(rope: Rope, *, factor: float) -> list[Table]:
    """NTK scaling at the longest length, `max_position * factor`."""
    stretch = (factor * max(factor, 1) - (factor - 1)) ** (rope.rotary_dim / max(rope.rotary_dim - 2, 1))
    return [
        Table(math.ceil(rope.max_position * max(factor, 1)), attrs.evolve(rope, base=rope.base * stretch).frequencies())
    ]


def _llama3(
    rope: Rope, *, factor: float, low_freq_factor: float, high_freq_factor: float, original_max_position_embeddings: int
) -> list[Table]:
    plain = rope.frequencies()
    turns = original_max_position_embeddings / (2 * math.pi / plain)
    kept = ((turns - low_freq_factor) / max(high_freq_factor - low_freq_factor, 1e-9)).clamp(0, 1)
    return [Table(rope.max_position, (1 - kept) * plain / factor + kept * plain)]


def _yarn(
    rope: Rope,
    *,
    factor: float | None = None,
    original_max_position_embeddings: int | None = None,
    attention_factor: float | None = None,
    beta_fast: float = 32,
    beta_slow: float = 1,
    mscale: float = 0,
    mscale_all_dim: float = 0,
    truncate: bool = True,
) -> list[Table]:
    if factor is None and original_max_position_embeddings is None:
        raise ArgumentError("rope_scaling of type 'yarn' needs 'factor' or 'original_max_position_embeddings'.")
    if rope.base == 1:
        raise ArgumentError("rope_scaling of type 'yarn' divides by the logarithm of base, which is 1. Pass another.")
    original = original_max_position_embeddings or rope.max_position
    stretch = factor or rope.max_position / original

    def pair_that_turns(times: float) -> float:
        return rope.rotary_dim * math.log(original / (2 * math.pi * times)) / (2 * math.log(rope.base))

    def gain(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(stretch, 1))

    low, high = pair_that_turns(beta_fast), pair_that_turns(beta_slow)
    if truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, rope.rotary_dim - 1)
    pairs = torch.arange(rope.rotary_dim // 2, dtype=torch.float32)
    kept = 1 - ((pairs - low) / ((high - low) or 0.001)).clamp(0, 1)
    frequencies = 1.0 / (stretch * rope.periods()) * (1 - kept) + rope.frequencies() * kept
    magnitude = attention_factor or (gain(mscale) / gain(mscale_all_dim) if mscale and mscale_all_dim else gain(1))
    rows = max(rope.max_position, math.ceil(original * stretch))
    return [Table(rows, frequencies, magnitude)]


def _longrope(
    rope: Rope,
    *,
    short_factor: Sequence[float],
    long_factor: Sequence[float],
    original_max_position_embeddings: int,
    factor: float | None = None,
    attention_factor: float | None = None,
    short_mscale: float | None = None,
    long_mscale: float | None = None,
) -> list[Table]:
    """The long factors if `max_position` is past the original length, else the short ones."""
    original = original_max_position_embeddings
    if not len(short_factor) == len(long_factor) == rope.rotary_dim // 2:
        raise ArgumentError(
            f"rope_scaling has {len(short_factor)} short and {len(long_factor)} long factors. "
            f"A rotary_dim of {rope.rotary_dim} needs {rope.rotary_dim // 2} of each."
        )
    divisors, mscale = (long_factor, long_mscale) if rope.max_position > original else (short_factor, short_mscale)
    stretch = max(factor or rope.max_position / original, 1)
    magnitude = mscale or attention_factor or math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
    return [Table(rope.max_position, 1.0 / (torch.tensor(divisors, dtype=torch.float32) * rope.periods()), magnitude)]


_KINDS: dict[str, Callable[..., list[Table]]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
_OLD_NAMES = {"su": "longrope"}
# These stand in real files, and change no table of a kind that does not name them.
_INERT = ("original_max_position_embeddings", "finetuned")
_MAY_BE_ZERO = ("mscale", "mscale_all_dim", "truncate", "partial_rotary_factor")

Scaling = tuple[str, tuple[tuple[str, Any], ...]]
"""A kind and its settings, equal for dictionaries that say the same."""


def parse(rope_scaling: Mapping[str, Any] | None, rope: Rope, head_size: int) -> Scaling:
    if not isinstance(rope_scaling, Mapping | None):
        raise ArgumentError(f"rope_scaling is {rope_scaling!r}. Pass the dictionary from config.json, or None.")
    given = {key: value for key, value in (rope_scaling or {}).items() if value is not None}
    kind = _take_kind(given)
    if kind == "yarn" and "truncate" in (rope_scaling or {}):
        given.setdefault("truncate", False)  # transformers reads this null as false, and any other as the default
    _take_repeated_arguments(kind, given, rope, head_size)
    return kind, _settings(kind, given)


def _take_kind(given: dict[str, Any]) -> str:
    if nested := [key for key, value in given.items() if isinstance(value, Mapping)]:
        raise ArgumentError(f"rope_scaling has settings for each type of layer. Pass one: rope_scaling[{nested[0]!r}].")
    spelled = (str(given.pop(key)) for key in ("rope_type", "type") if key in given)
    names = {_OLD_NAMES.get(name, name) for name in spelled}
    if len(names) > 1:
        raise ArgumentError(f"rope_scaling has the types {sorted(names)}. Give 'rope_type' or 'type' alone.")
    kind = names.pop() if names else "default"
    if kind not in _KINDS:
        raise ArgumentError(f"rope_scaling has the unknown type {kind!r}. {choices(kind, _KINDS)}")
    return kind


def _take_repeated_arguments(kind: str, given: dict[str, Any], rope: Rope, head_size: int) -> None:
    """Two keys say again what the layer's own arguments say, and must agree with them."""
    if (theta := given.pop("rope_theta", rope.base)) != rope.base:
        raise ArgumentError(f"rope_scaling has rope_theta={theta!r}, but base is {rope.base}. Pass that as base.")
    if kind == "proportional":
        width, cause = head_size, "the type 'proportional', whose table spans the head"
    elif (share := given.pop("partial_rotary_factor", None)) is not None:
        width = int(head_size * _checked("partial_rotary_factor", share, float))
        cause = f"partial_rotary_factor={share}"
    else:
        return
    if width != rope.rotary_dim:
        raise ArgumentError(f"rope_scaling has {cause}, but rotary_dim is {rope.rotary_dim}. Pass rotary_dim={width}.")


def _settings(kind: str, given: dict[str, Any]) -> tuple[tuple[str, Any], ...]:
    _, *parameters = inspect.signature(_KINDS[kind]).parameters.values()
    known = {parameter.name: parameter for parameter in parameters}
    for parameter in parameters:
        if parameter.default is parameter.empty and parameter.name not in given:
            raise ArgumentError(
                f"rope_scaling of type {kind!r} needs {parameter.name!r}. "
                "If config.json has it at its top level, copy it in."
            )
    settings = {key: value for key, value in given.items() if key in known or key not in _INERT}
    for key, value in settings.items():
        if key not in known:
            raise ArgumentError(
                f"rope_scaling of type {kind!r} does not know {key!r}, which may change the table. "
                f"{choices(key, ['rope_type', *known])}"
            )
        settings[key] = _checked(key, value, known[key].annotation)
    return tuple(sorted(settings.items()))


def _checked(key: str, value: Any, annotation: Any) -> Any:
    is_list, takes_list = isinstance(value, list | tuple), "Sequence" in str(annotation)
    numbers = tuple(value) if is_list else (value,)
    positive = all(isinstance(n, int | float) and math.isfinite(n) and (n > 0 or key in _MAY_BE_ZERO) for n in numbers)
    if not (numbers and positive) or (not takes_list if is_list else annotation == Sequence[float]):
        wanted = "a list of positive numbers" if takes_list else "one positive number"
        raise ArgumentError(f"rope_scaling has {key}={value!r}. Pass {wanted}.")
    return numbers if is_list else value


def tables(scaling: Scaling, rope: Rope) -> list[Table]:
    kind, settings = scaling
    return _KINDS[kind](rope, **dict(settings))
