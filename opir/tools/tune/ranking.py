"""Timing each op's providers alone, and the lists that those times suggest."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Callable, Sequence

import torch

from opir.dispatch.impl import NATIVE, Verdict
from opir.dispatch.state import STATE, Layer, layered
from opir.ir import Impl, Op, Reject, library, registry
from opir.runtime.backend import Backend
from opir.tools.check.run import check_pairs
from opir.tools.explain import compile_apart
from opir.tools.tune import clocks
from opir.tools.tune.result import Lists, Timing
from opir.tools.tune.survey import Workload

log = logging.getLogger(__name__)
_LEAST_GAIN = 0.03
_SEARCHED_PLACES = 3


def only(lists: Lists) -> contextlib.AbstractContextManager[None]:
    """These lists over the defaults, whatever blocks and environment are around: a file must stand on its own."""
    return layered(Layer(per_op=tuple(sorted(lists.items())), opaque=True))


class Timer:
    """Times the providers that take a call and pass `check`."""

    def __init__(self, announce: Callable[[str], None]) -> None:
        self._announce = announce
        self._verdicts: dict[tuple[Op, str], Verdict] = {}

    def __call__(self, workload: Workload) -> Timing:
        op, times, left_out = workload.op, dict[str, float](), dict[str, str]()
        # Native comes last, since it is worth compiling only if it has a rival.
        for name, impl in sorted(op.impls.items(), key=lambda item: item[0] == NATIVE):
            if name == NATIVE and not times and _default(workload) == NATIVE:
                break
            try:
                verdict = name == NATIVE or (impl.accepts(workload.examples[0]) and self._passes_check(workload, impl))
                if verdict:
                    self._announce(f"Timing {name} on {op.name}")
                    times[name] = _microseconds(workload, impl)
            except Exception as error:
                verdict = Reject(f"raised {type(error).__name__}: {error}")
                log.warning("%r is left out: it %s", impl, verdict.reason)
            if isinstance(verdict, Reject):
                left_out[name] = verdict.reason
        return Timing(op.name, workload.shapes, workload.count, times, left_out)

    def _passes_check(self, workload: Workload, impl: Impl) -> Verdict:
        # A fused kernel is made of its members' stages.
        for part in workload.op._members if impl.kernels else (workload.op,):
            if (part, impl.provider) not in self._verdicts:
                self._announce(f"Checking {impl.provider} on {part.name}")
                self._verdicts[part, impl.provider] = _checked(part, impl.provider, workload.device)
            if not (verdict := self._verdicts[part, impl.provider]):
                return verdict
        return True


def _checked(op: Op, provider: str, device: torch.device) -> Verdict:
    result = check_pairs([(op, provider)], device, None, brief=False, with_patterns=False)
    if result.failures:
        return Reject(f"fails opir.check ({result.failures[0].kind}); see {result.failures[0].reproduction}")
    return result.ok or Reject(f"opir.check could test nothing. {result.cells[0].reason}".strip())


def _default(workload: Workload) -> str:
    return workload.op.order(STATE.priorities).select(workload.examples[0]).candidates[0].provider


@torch.no_grad()
def _microseconds(workload: Workload, impl: Impl) -> float:
    op, device = workload.op, workload.device
    if impl.provider != NATIVE:
        calls = [functools.partial(impl.runner(args), args) for args in workload.examples]
        return clocks.kernel_us(calls, device, capture=True)
    # In the model, native is what Inductor makes of it.
    with only({op.name: (NATIVE,)}):
        compiled = compile_apart(library.torch_op_for(op, workload.examples[0]), Backend())
        calls = [functools.partial(compiled, *args) for args in workload.examples]
        return clocks.kernel_us(calls, device, capture=not any(map(_may_read_values, op._members)))


def _may_read_values(op: Op) -> bool:
    """Such a native cannot be captured, and needs a fake of its own. The built-in ops have theirs only for speed."""
    return op.has_own_fake and not registry.is_built_in(op)


def proposals(workloads: Sequence[Workload], timings: Sequence[Timing]) -> dict[str, tuple[str, ...]]:
    """For each op that another list would speed up, that list. The largest saving comes first."""
    found = []
    for op in dict.fromkeys(workload.op for workload in workloads):
        own = [(w, t) for w, t in zip(workloads, timings, strict=True) if w.op is op and t.microseconds]
        if not own:
            continue
        default = sum(t.count * t.microseconds.get(_default(w), math.inf) for w, t in own)
        cost, providers = _best_list([timing for _, timing in own])
        if cost < default * (1 - _LEAST_GAIN):
            found.append((cost - default, op.name, providers))
    return {name: providers for _, name, providers in sorted(found)}


def _best_list(timings: Sequence[Timing]) -> tuple[float, tuple[str, ...]]:
    """The order matters beyond the first place, since a provider may take only some of the calls."""

    def cost(order: Sequence[str]) -> float:
        def first(times: dict[str, float]) -> float:
            return next((times[name] for name in order if name in times), math.inf)

        return sum(timing.count * first(timing.microseconds) for timing in timings)

    names = dict.fromkeys([*(name for timing in timings for name in timing.microseconds), NATIVE])
    ranked = sorted(names, key=lambda name: cost((name, NATIVE)))
    heads = itertools.permutations(ranked, min(len(ranked), _SEARCHED_PLACES))
    best = min((tuple(dict.fromkeys((*head, *ranked))) for head in heads), key=cost)
    return cost(best), best[: best.index(NATIVE) + 1]
