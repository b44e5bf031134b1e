"""What tuning found."""

import json
from collections.abc import Mapping

import attrs

from opir.dispatch.priority_file import PriorityFile

Lists = Mapping[str, tuple[str, ...]]


@attrs.frozen
class Timing:
    """One kind of call, alone."""

    op: str
    shapes: tuple[str, ...]
    count: int
    """How often one run of the model makes it."""
    microseconds: dict[str, float]
    """For each provider that was timed."""
    left_out: dict[str, str]
    """For each of the others, the reason."""


@attrs.frozen
class Trial:
    """The compiled model under a priority, against the best one before it."""

    priority: Lists
    before_ms: float
    after_ms: float
    kept: bool


@attrs.frozen
class Tuning(PriorityFile):
    """Pass it as `CompilationConfig(priority=...)`, or `save` it. `priority` is empty where the default is best."""

    timings: tuple[Timing, ...] = ()
    trials: tuple[Trial, ...] = ()
    default_ms: float | None = None
    """One call of the compiled model. None if nothing was worth a trial."""
    tuned_ms: float | None = None

    def to_json(self) -> str:
        return json.dumps(attrs.asdict(self), indent=2)

    def __str__(self) -> str:
        if not self.priority:
            return "Nothing is measurably faster than the default priority."
        lists = [f"{op}: {', '.join(providers)}" for op, providers in self.priority.items()]
        gain = f"A call on {self.device} takes {self.tuned_ms:.3f} ms, against {self.default_ms:.3f} ms by default."
        return "\n".join([*lists, gain])
