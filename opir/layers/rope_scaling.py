"""The tables that a `rope_scaling` dictionary asks for.

Each kind is a function whose keyword parameters are the keys that it knows, so that no other key can be ignored.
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

    def frequencies(self) -> Tensor:
        return 1.0 / self.base ** (torch.arange(0, self.rotary_dim, 2, dtype=torch.float32) / self.rotary_dim)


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
    plain = rope.frequencies()
    slowed = ((torch.arange(len(plain), dtype=torch.float32) - low) / ((high - low) or 0.001)).clamp(0, 1)
    magnitude = attention_factor or (gain(mscale) / gain(mscale_all_dim) if mscale and mscale_all_dim else gain(1))
    rows = max(rope.max_position, math.ceil(original * stretch))
    return [Table(rows, slowed * plain / stretch + (1 - slowed) * plain, magnitude)]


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
    magnitude = mscale or attention_factor or math.sqrt(1 + math.log(stretch) / math.log(original))
    return [Table(rope.max_position, rope.frequencies() / torch.tensor(divisors, dtype=torch.float32), magnitude)]


_KINDS: dict[str, Callable[..., list[Table]]] = {
    "default": _default,
    "linear": _linear,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
_OLD_NAMES = {"su": "longrope"}
# These stand in real files, and change no table of a kind that does not name them.
_INERT = ("original_max_position_embeddings", "finetuned")
_MAY_BE_ZERO = ("mscale", "mscale_all_dim", "truncate")

Scaling = tuple[str, tuple[tuple[str, Any], ...]]
"""A kind and its settings, equal for dictionaries that say the same."""


def parse(rope_scaling: Mapping[str, Any] | None, rope: Rope, head_size: int) -> Scaling:
    if not isinstance(rope_scaling, Mapping | None):
        raise ArgumentError(f"rope_scaling is {rope_scaling!r}. Pass the dictionary from config.json, or None.")
    given = {key: value for key, value in (rope_scaling or {}).items() if value is not None}
    names = {
        _OLD_NAMES.get(name, name) for name in (str(given.pop(key)) for key in ("rope_type", "type") if key in given)
    }
    if len(names) > 1:
        raise ArgumentError(f"rope_scaling has the types {sorted(names)}. Give 'rope_type' or 'type' alone.")
    kind = names.pop() if names else "default"
    if kind not in _KINDS:
        raise ArgumentError(f"rope_scaling has the unknown type {kind!r}. {choices(kind, _KINDS)}")
    if (theta := given.pop("rope_theta", rope.base)) != rope.base:
        raise ArgumentError(f"rope_scaling has rope_theta={theta}, but base is {rope.base}. Pass that as base.")
    if (share := given.pop("partial_rotary_factor", None)) is not None and int(head_size * share) != rope.rotary_dim:
        raise ArgumentError(
            f"rope_scaling has partial_rotary_factor={share}, but rotary_dim is {rope.rotary_dim}. "
            f"Pass rotary_dim={int(head_size * share)}."
        )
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
    return kind, tuple(sorted(settings.items()))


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
