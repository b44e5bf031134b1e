"""Trying lists on the compiled model. Only what makes the whole faster is kept."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch

from opir.dispatch.impl import NATIVE
from opir.dispatch.priority_file import device_name
from opir.ir import registry
from opir.ir.fused import FusedOp
from opir.lowering import Report
from opir.runtime.backend import Backend
from opir.tools import terminal
from opir.tools.explain import check_callable, compile_apart, sparing_recompiles
from opir.tools.tune import clocks, ranking
from opir.tools.tune.result import Lists, Timing, Trial, Tuning
from opir.tools.tune.snapshot import Snapshot
from opir.tools.tune.survey import survey

log = logging.getLogger(__name__)
_WARM_UP_CALLS = 3

Progress = Callable[[str, int, int | None], None]
"""Takes what is being done, and how many steps of how many are behind."""


def tune(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Tuning:
    """The priority under which `model(*args, **kwargs)` runs fastest when compiled; the default, if in doubt.

    The model is called many times, in the grad mode in force. What a call writes to its arguments, buffers and caches
    is undone each time. Progress is shown where standard error is a terminal.
    """
    check_callable("tune", model)
    with terminal.progress() as progress:
        return tune_call(lambda: model(*args, **kwargs), progress)


def tune_call(call: Callable[[], Any], progress: Progress) -> Tuning:
    registry.load_plugins()
    snapshot = Snapshot(call)
    with sparing_recompiles(), ranking.only({}):
        try:
            device, timings, changes = _time_ops(call, snapshot, progress)
            tuning = Tuning(device_name(device) if device else None, {}, timings)
            return (
                _confirmed(tuning, changes, _Search(call, snapshot, device), progress) if device and changes else tuning
            )
        finally:
            snapshot.restore()


def _time_ops(
    call: Callable[[], Any], snapshot: Snapshot, progress: Progress
) -> tuple[torch.device | None, tuple[Timing, ...], Lists]:
    progress("Finding the model's ops", 0, None)
    workloads = survey(call)
    snapshot.keep_only_changed()
    # An op may have been given a counter or an index that the call then moved past the end.
    snapshot.restore()
    timings: list[Timing] = []
    timer = ranking.Timer(lambda doing: progress(doing, len(timings), len(workloads)))
    for workload in workloads:
        timings.append(timer(workload))
    device = max((workload.device for workload in workloads), key=lambda d: d.type != "cpu", default=None)
    return device, tuple(timings), ranking.proposals(workloads, timings)


def _confirmed(tuning: Tuning, changes: Lists, search: "_Search", progress: Progress) -> Tuning:
    steps = len(changes) + 1
    progress("Compiling the model with the default priority", 0, steps)
    default = best = search.compile({})
    for number, (name, providers) in enumerate(changes.items(), 1):
        progress(f"Trying {providers[0]} for {name} on the compiled model", number, steps)
        best = search.best_with(best, {name: providers})
    if len(left_over := {name: changes[name] for name in changes if name not in best.lists}) > 1:
        progress("Trying the changes that gain too little alone", len(changes), steps)
        best = search.best_with(best, left_over)
    # Measured afresh: of several trials, one may have won by luck.
    final = clocks.compare(default, best)
    lists, tuned_ms = (best.lists, final.after_ms) if best.lists and final.faster else ({}, final.before_ms)
    return attrs.evolve(
        tuning, priority=lists, trials=tuple(search.trials), default_ms=final.before_ms, tuned_ms=tuned_ms
    )


class _Contender:
    """The model, compiled under some lists. A call returns the seconds of one run."""

    def __init__(self, lists: Lists, run: Callable[[], float], backend: Backend) -> None:
        self.lists, self._run = lists, run
        for _ in range(_WARM_UP_CALLS):
            self()
        self.selected = Report.merged(backend.reports).selected_impls

    def __call__(self) -> float:
        with ranking.only(self.lists):
            return self._run()


class _Search:
    def __init__(self, call: Callable[[], Any], snapshot: Snapshot, device: torch.device) -> None:
        self._call, self._snapshot, self._device = call, snapshot, device
        self.trials: list[Trial] = []

    def compile(self, lists: Lists) -> _Contender:
        backend, mode = Backend(), "reduce-overhead" if self._device.type == "cuda" else None
        compiled = compile_apart(self._call, backend, mode)

        def run() -> float:
            self._snapshot.restore()
            torch.compiler.cudagraph_mark_step_begin()
            return clocks.seconds(compiled, self._device)

        return _Contender(lists, run, backend)

    def best_with(self, best: _Contender, change: Lists) -> _Contender:
        """`best`, or the model with the change too if that is measurably faster."""
        for lists in _variants(best, change):
            try:
                rival = self.compile(lists)
            except Exception as error:
                log.warning("The model does not run under %s, so that is left out: %s", lists, error)
                continue
            if rival.selected == best.selected:
                continue
            result = clocks.compare(best, rival)
            log.info("%.3f ms against %.3f ms, under %s", result.after_ms, result.before_ms, lists)
            self.trials.append(Trial(lists, result.before_ms, result.after_ms, result.faster))
            if result.faster:
                best = rival
        return best


def _variants(base: _Contender, change: Lists) -> Iterator[Lists]:
    """A list for a member breaks up the fused kernels that it is in, unless those have lists of their own."""
    holding = {}
    for name, nodes in base.selected.items():
        op = registry.get(name)
        kernels = [provider for provider in dict.fromkeys(nodes.values()) if provider in op.impls.keys() - {NATIVE}]
        if isinstance(op, FusedOp) and kernels and any(member.name in change for member in op._members):
            holding[name] = (*kernels, NATIVE)
    plain = {**base.lists, **change}
    if holding.keys() - plain.keys():
        yield holding | plain
    yield plain
