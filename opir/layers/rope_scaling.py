"""The table of each type of rotary scaling.

Each kind is a function whose keyword parameters are the keys that it knows, so that no other key can be ignored.
The arithmetic is in transformers' order: a frequency's last bit, times a long position, shows in the table.
"""

import math
from collections.abc import Callable, Sequence

import attrs
import torch
from torch import Tensor

from opir.errors import ArgumentError


@attrs.frozen
class Rope:
    """The settings of a rotary table before any scaling."""

    rotary_dim: int
    """A share of a head may be odd. The frequencies follow that number, and one more column turns."""
    max_position: int
    base: float

    @property
    def pairs(self) -> int:
        return (self.rotary_dim + 1) // 2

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


def _dynamic(rope: Rope, *, factor: float | None = None, alpha: float | None = None) -> list[Table]:
    """NTK scaling: by `alpha` at every length, or else as at the longest length, `max_position * factor`."""
    rows = rope.max_position
    if alpha is None:
        if factor is None:
            raise ArgumentError("Rotary scaling of type 'dynamic' needs 'factor' or 'alpha'.")
        alpha, rows = factor * max(factor, 1) - (factor - 1), math.ceil(rows * max(factor, 1))
    stretch = alpha ** (rope.rotary_dim / max(rope.rotary_dim - 2, 1))
    return [Table(rows, attrs.evolve(rope, base=rope.base * stretch).frequencies())]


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
        raise ArgumentError("Rotary scaling of type 'yarn' needs 'factor' or 'original_max_position_embeddings'.")
    if rope.base == 1:
        raise ArgumentError("Rotary scaling of type 'yarn' divides by the logarithm of base, which is 1. Pass another.")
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
    pairs = torch.arange(rope.pairs, dtype=torch.float32)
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
    if not len(short_factor) == len(long_factor) == rope.pairs:
        raise ArgumentError(
            f"The rotary dictionary has {len(short_factor)} short and {len(long_factor)} long factors. "
            f"A rotary_dim of {rope.rotary_dim} needs {rope.pairs} of each."
        )
    divisors, mscale = (long_factor, long_mscale) if rope.max_position > original else (short_factor, short_mscale)
    stretch = max(factor or rope.max_position / original, 1)
    magnitude = mscale or attention_factor or math.sqrt(1 + math.log(stretch) / math.log(max(original, 2)))
    return [Table(rope.max_position, 1.0 / (torch.tensor(divisors, dtype=torch.float32) * rope.periods()), magnitude)]


KINDS: dict[str, Callable[..., list[Table]]] = {
    "default": _default,
    "linear": _linear,
    "proportional": _proportional,
    "dynamic": _dynamic,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
