"""One trace of a function, with the graphs that have been compiled from it."""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from opir import _torch
from opir.runtime.sizes import OpenGraph, Sizes
from opir.runtime.starts import pickling
from opir.runtime.starts.backend import Compiled, Reached, stop_at_graph
from opir.runtime.starts.guards import Guards

_MOST_VARIANTS = 32


@attrs.define(eq=False)
class Variant:
    """A compiled graph, and the sizes that it is for."""

    compiled: Compiled | bytes
    """Pickled until it is first needed."""
    sizes: tuple[int, ...] = ()
    places: tuple[int, ...] | None = None
    """Of the trace's inputs, those that it takes. None for all."""
    size_guard: str = "True"

    def taking_all(self, run: Callable[..., Any]) -> Callable[..., Any]:
        if self.places is None:
            return run
        pick = operator.itemgetter(*self.places, self.places[0])
        return lambda *inputs: run(*pick(inputs)[:-1])


@attrs.define(eq=False)
class Start:
    """Dynamo's bytecode and guards for one trace, and its compiled graphs."""

    code: _torch.Rewritten
    guards: Guards | str
    """Or why it cannot be saved."""
    variants: list[Variant]
    sizes: Sizes | None = None
    graph: OpenGraph | bytes | None = None
    """Dynamo's graph, if more variants can be compiled from it. Pickled until it is first needed."""
    notes: dict[Any, Any] = attrs.Factory(dict)
    """What its user has found out about it."""
    conditions: dict[str, str] = attrs.Factory(dict)
    holds: Callable[[Sequence[Any]], bool] = lambda _: False
    """Do its guards hold for these arguments of the function?"""
    seconds: float = 0
    """Those of the trace that no report has counted yet."""

    def add(self, variant: Variant) -> None:
        self.variants[:] = *self.variants[1 - _MOST_VARIANTS :], variant

    def inputs(self, arguments: Sequence[Any]) -> Sequence[Any]:
        """Those of the graph. Nothing is run."""
        try:
            self.code.calling(stop_at_graph)(*arguments)
        except Reached as reached:
            return reached.args
        raise RuntimeError("Dynamo's bytecode does not call its graph.")

    def variants_for(self, arguments: Sequence[Any]) -> list[Variant]:
        """Those that may serve, the newest first."""
        found = [v for v in reversed(self.variants) if isinstance(v.compiled, bytes) or v.compiled.holds()]
        if self.sizes is None:
            return found
        inputs = self.inputs(arguments)
        sizes, size = self.sizes.of(inputs), inputs[self.sizes.open[1]] if self.sizes.open else 0
        return [v for v in found if v.sizes == sizes and _torch.size_allows(v.size_guard, size)]

    def open_graph(self) -> OpenGraph:
        if isinstance(self.graph, bytes):
            self.graph = pickling.loads(self.graph)
        return self.graph  # type: ignore[return-value]

    def pickled(self, variants: Sequence[Variant]) -> bytes:
        if isinstance(self.guards, str):
            raise _torch.CannotSave(self.guards)
        kept = [
            v if isinstance(v.compiled, bytes) else attrs.evolve(v, compiled=v.compiled.pickled()) for v in variants
        ]
        graph = pickling.dumps(self.graph) if isinstance(self.graph, OpenGraph) else self.graph
        return pickling.dumps((self.code, self.guards, kept, self.sizes, graph, self.notes))
