"""Replaying the usual call in little host time: one graph, whose arguments are laid out as they were last time."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from opir import _torch
from opir.runtime.cudagraphs.pool import Pool


class Places(NamedTuple):
    """Where each kind of argument stands among a call's."""

    copied: list[int]
    large: list[int]
    """The caller's tensors that are used in place."""
    fixed: list[int]
    numbers: list[int]


def _picker(places: Sequence[int]) -> Callable[[Sequence[Any]], tuple[Any, ...]]:
    """`itemgetter`, which gives a tuple only for two places or more."""
    return operator.itemgetter(*places) if len(places) > 1 else lambda args: tuple([args[n] for n in places])


class Shortcut:
    """It asks what the key of the recording holds, but compares it in C++, and builds no key."""

    def __init__(
        self,
        pool: Pool,
        args: Sequence[Any],
        places: Places,
        buffers: list[Tensor],
        graph: torch.cuda.CUDAGraph,
        outputs: Sequence[Any],
        copied_out: list[bool],
    ) -> None:
        self._pool, self._buffers, self._graph = pool, buffers, graph
        self._outputs = list(zip(outputs, copied_out, strict=True))
        self._copied, self._numbers = _picker(places.copied), _picker(places.numbers)
        self._passed, self._in_place = _picker(places.copied + places.large), places.fixed + places.large
        self._laid_out_alike, self._same_numbers = _torch.layout_check(self._passed(args)), self._numbers(args)
        self._addresses: list[int | None] = [None] * len(args)
        for place in self._in_place:
            self._addresses[place] = args[place].data_ptr()

    def fits(self, args: Sequence[Any]) -> bool:
        return (
            self._laid_out_alike(*self._passed(args))
            and self._numbers(args) == self._same_numbers
            and _torch.addresses_are(list(args), self._addresses, self._in_place)
        )

    def replay(self, args: Sequence[Any]) -> list[Any]:
        with self._pool.lock:
            self._pool.follow_last_call()
            _torch.copy_all(self._buffers, self._copied(args))
            self._graph.replay()
            return [output.clone() if copied else output for output, copied in self._outputs]
