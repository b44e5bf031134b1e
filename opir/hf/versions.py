"""A function of a model, compiled for several states of that model."""

import contextlib
import logging
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.errors import NoProviderError, UnknownNameError
from opir.hf import longrope
from opir.hf.library import first_line
from opir.hf.references import reference_functions
from opir.lowering.report import Note
from opir.runtime import collector, progress
from opir.runtime.cudagraphs.replayer import Replayer
from opir.runtime.starts.backend import Reached, SavingBackend
from opir.runtime.starts.start import Start, Variant
from opir.runtime.starts.store import Store, remark

log = logging.getLogger(__name__)
_MOST_VERSIONS = 8
Forward = Callable[..., Tensor]
"""A step or a chunk, which takes the model and its inputs and returns logits."""
Dims = Sequence[tuple[Tensor, int]]


class CompilerIsOff(Exception):
    """The process has turned Dynamo off."""


class ModelBackend(SavingBackend):
    """The backend of steps and chunks. It compiles each kind of layer once, and a trace runs no graph."""

    _by_layer = stops = True


@attrs.frozen
class Version:
    """A function that is compiled for one state of its model, and has passed its trial."""

    run: Forward
    """It checks no guard."""
    found: Any
    """What its trial returned."""


@attrs.frozen
class Dynamic:
    """The sizes that a trace leaves open."""

    dims: Dims = ()
    oblivious: bool = False
    """Whether the trace is for size 1 too."""
    compiled_open: Dims | None = None
    """If given, only these stay open in the compiled graph. The others get a compile for each size, and no trace."""
    required: Dims = ()
    """More of them. A trace that fixes one of these fails."""


class Graphs:
    """One user's CUDA graphs of each version, which go when the user does."""

    def __init__(self) -> None:
        self._functions: weakref.WeakKeyDictionary[Variant, Forward] = weakref.WeakKeyDictionary()

    def function(self, start: Start, variant: Variant) -> Forward:
        """The variant must have been loaded."""
        if variant not in self._functions:
            graph: Any = variant.compiled
            run = graph.run.anew() if isinstance(graph.run, Replayer) else graph.run
            self._functions[variant] = start.code.calling(variant.taking_all(run))
        return self._functions[variant]


class Versions:
    """The last eight traces for each `case`, which stands for the arguments that one trial of a graph speaks for.

    Each trace has a function of its own, so Dynamo's limit on recompiles never comes into it. All methods need an
    `as_compiled` block.
    """

    def __init__(self, function: Forward, backend: ModelBackend, model: Any) -> None:
        self._function, self._backend = function, backend
        self._store = Store(function, backend, model)
        self._starts: list[Start] = []
        self._own_traces = ""
        """Why each size needs a trace, if it does."""

    def find(self, arguments: Sequence[Any], case: Any, graphs: Graphs) -> Version | None:
        """One of this process whose guards hold, and which has passed a trial of this case."""
        return next(filter(None, (self._version(start, arguments, case, graphs) for start in self._starts)), None)

    def saved_trials(self) -> list[Any]:
        """What the trials of the saved versions have returned."""
        self._store.look()
        return [found for start in self._store.candidates for found in start.notes.values()]

    @collector.paused()
    def load(self, arguments: Sequence[Any], case: Any, graphs: Graphs) -> Version | None:
        """The same as `find`, from the disk."""
        self._store.look()
        for start in self._store.candidates:
            if start not in self._starts and (version := self._version(start, arguments, case, graphs)):
                self._keep(start, case)
                return version
        return None

    def _version(self, start: Start, arguments: Sequence[Any], case: Any, graphs: Graphs) -> Version | None:
        for variant in start.variants_for(arguments) if _was_tried(start, case) and start.holds(arguments) else ():
            if (key := _trial_key(case, variant)) in start.notes and self._store.load(start, variant):
                return Version(graphs.function(start, variant), start.notes[key])
        return None

    def _keep(self, start: Start, case: Any) -> None:
        if start not in self._starts:
            self._starts.insert(0, start)
            for oldest in [kept for kept in self._starts if _was_tried(kept, case)][_MOST_VERSIONS:]:
                self._starts.remove(oldest)

    def compile(
        self, arguments: Sequence[Any], case: Any, graphs: Graphs, dynamic: Dynamic, trial: Callable[[Forward], Any]
    ) -> Version | None:
        """Trace and compile as far as is needed, run it, and keep it unless `trial` raises.

        None if that run has broken its guards.
        """
        with progress.showing(f"opir is compiling {self._backend.tag}"), _torch.settings_survive_interrupt():
            self._store.look()
            reports, differed = len(self._backend.reports), self._store.difference(arguments)
            start, variant = self._prepared(arguments, dynamic)
            run, key = graphs.function(start, variant), _trial_key(case, variant)
            start.notes.pop(key, None)  # it may be of a graph with other providers
            progress.phase("kernels")
            run(*arguments)
            if not start.holds(arguments):
                return None
            start.notes[key] = trial(run)
            self._keep(start, case)
            said = remark(differed, self._store.save(start))
        for report in self._backend.reports[reports:]:
            report.saved_start = "" if "load" in report.seconds else said
        return Version(run, start.notes[key])

    @collector.paused()
    def _prepared(self, arguments: Sequence[Any], dynamic: Dynamic) -> tuple[Start, Variant]:
        known = [start for start in (*self._starts, *self._store.candidates) if start.holds(arguments)]
        for start in known:
            for variant in start.variants_for(arguments):
                if self._store.load(start, variant):
                    return start, variant
        why = self._own_traces
        if dynamic.compiled_open is not None and not why:
            try:
                start = next((start for start in known if start.graph), None) or self._trace(arguments, dynamic)
                return start, self._for_sizes(start, arguments)
            except (CompilerIsOff, NoProviderError, UnknownNameError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # a fault that has nothing to do with sizes raises again below
                log.debug("One trace cannot serve all sizes.", exc_info=True)
                why = first_line(getattr(error, "inner_exception", error))
        start = self._trace(arguments, Dynamic() if why else dynamic)
        graph: Any = start.variants[0].compiled
        if why:
            self._own_traces = why
            graph.report.fallbacks.append(Note("trace", f"each batch size and cache length is traced anew: {why}", ""))
        return start, start.variants[0]

    def _mode(self, arguments: Sequence[Any]) -> str | None:
        return "reduce-overhead" if arguments[0].device.type == "cuda" else None

    def _trace(self, arguments: Sequence[Any], dynamic: Dynamic) -> Start:
        @contextlib.contextmanager
        def setting() -> Iterator[None]:
            with (
                _torch.no_guard_shortcuts(),
                _torch.thorough_guards(),
                _torch.varying(dynamic.dims, dynamic.oblivious, dynamic.required),
                contextlib.nullcontext() if dynamic.compiled_open is None else _torch.unguarded_ops(),
            ):
                yield

        progress.phase("tracing")
        source, backend = _torch.with_own_code(self._function), self._backend
        compiled = torch.compile(source, backend=backend, mode=self._mode(arguments), fullgraph=True, dynamic=False)
        try:
            backend.stays_open, backend.trace = dynamic.compiled_open, None
            with contextlib.suppress(Reached):
                _torch.call_compiled(compiled, arguments, setting)
        finally:
            backend.stays_open = None
        if (start := self._store.traced(source)) is None:
            raise CompilerIsOff
        return start

    def _for_sizes(self, start: Start, arguments: Sequence[Any]) -> Variant:
        inputs, traced = start.inputs(arguments), start.open_graph()
        graph, places, guard = self._backend.for_sizes(traced, inputs, self._mode(arguments))
        graph.report.seconds["trace"] += start.seconds
        start.seconds = 0
        start.add(variant := Variant(graph, traced.sizes.of(inputs), places, guard))
        return variant


def _trial_key(case: Any, variant: Variant) -> Any:
    """A graph that does not hold for a size says nothing of the one that is compiled for it."""
    return case, variant.sizes, variant.size_guard


def _was_tried(start: Start, case: Any) -> bool:
    return any(tried == case for tried, *_ in start.notes)


@contextlib.contextmanager
def as_compiled(model: Any) -> Iterator[None]:
    """Tensors made in inference mode could not be written outside it, and it would need a graph of its own."""
    with (
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext(),
        torch.no_grad(),
        reference_functions(),
        longrope.without_branch(model),
    ):
        yield
