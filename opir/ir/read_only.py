"""The tensors that a running compiled graph only reads. A kernel may load those before earlier kernels have ended.

Lowering proves which inputs a graph writes. Once one of its kernels has waited for all that was queued before it,
nothing can still be writing to the other inputs.
"""

import functools
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor

from opir import _torch


class Run:
    """One call of a compiled graph."""

    def __init__(self, inputs: Sequence[Any], written: Sequence[int]) -> None:
        self._inputs, self._written = inputs, written
        self.drained: set[tuple[int, int]] = set()
        """The devices and streams on which a launch of this call waits for all earlier work before the next starts."""

    @functools.cached_property
    def _input_ids(self) -> set[int]:
        return set(map(id, self._inputs))

    @functools.cached_property
    def _written_memory(self) -> set[int]:
        return {_torch.storage_id(self._inputs[place]) for place in self._written}

    @functools.cached_property
    def _input_memory(self) -> set[int]:
        return {_torch.storage_id(given) for given in self._inputs if isinstance(given, Tensor)}

    def only_reads(self, tensors: Iterable[Tensor]) -> bool:
        """Is each an input of this call, or a view of one, that shares no memory with one that the graph writes?"""
        pairs = ((id(tensor), _torch.storage_id(tensor)) for tensor in tensors)
        return all(
            memory not in self._written_memory and (own in self._input_ids or memory in self._input_memory)
            for own, memory in pairs
        )


class _Current(threading.local):
    run: Run | None = None


CURRENT = _Current()


def announcing(function: Callable[..., Any], written: Sequence[int] | None) -> Callable[..., Any]:
    """`function`, telling its kernels that it writes only the inputs at these places. None promises nothing."""

    def run(*inputs: Any) -> Any:
        outer = CURRENT.run
        try:
            CURRENT.run = None if written is None else Run(inputs, written)
            return function(*inputs)
        finally:
            CURRENT.run = outer

    return run
