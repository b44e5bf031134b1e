"""Counts of what the runtime has done, for tests. They are the same on a warm cache."""

import contextlib
import threading
from collections.abc import Iterator

import attrs

from opir.errors import UnknownNameError, choices

_LOCK = threading.Lock()


@attrs.define
class CompilationCounter:
    """How much this process has compiled and captured."""

    num_graphs_seen: int = 0
    num_piecewise_graphs_seen: int = 0
    """Compiled pieces, and the runs of splitting ops between them."""
    num_piecewise_capturable_graphs_seen: int = 0
    num_backend_compilations: int = 0
    """Distinct pieces given to Inductor, whether or not it had them cached."""
    num_cudagraph_captured: int = 0

    def add(self, **deltas: int) -> None:
        with _LOCK:
            for name, delta in deltas.items():
                setattr(self, name, getattr(self, name) + delta)

    @contextlib.contextmanager
    def expect(self, **deltas: int) -> Iterator[None]:
        """Raise an `AssertionError` unless the block raises each named count by so much."""
        before = attrs.asdict(self)
        for name in deltas.keys() - before.keys():
            raise UnknownNameError(f"There is no counter {name!r}. {choices(name, before)}")
        yield
        seen = {name: getattr(self, name) - before[name] for name in deltas}
        if seen != deltas:
            raise AssertionError(
                "; ".join(
                    f"{name} rose by {seen[name]}, not {delta}" for name, delta in deltas.items() if seen[name] != delta
                )
            )


compilation_counter = CompilationCounter()
