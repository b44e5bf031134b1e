"""What the passes did to one graph, and why."""

import collections
import contextlib
import json
import logging
import time
from collections.abc import Iterable, Iterator, Sequence

import attrs

log = logging.getLogger(__name__)

RUNTIME = "runtime"
"""Stands for the provider where the choice among `Selection.candidates` is left to each call."""


@attrs.frozen
class Selection:
    """The provider chosen for one node."""

    node: str
    op: str
    provider: str
    candidates: tuple[str, ...]
    passed_over: dict[str, str]
    shapes: tuple[str, ...]
    source: str


@attrs.frozen
class Note:
    """A rewrite that a rule made, or one that it nearly made, with the reason."""

    rule: str
    detail: str
    source: str


@attrs.frozen
class PlainCall:
    """A product, attention, convolution or norm that stays plain PyTorch, with the reason."""

    call: str
    weight_bytes: int
    source: str
    reason: str


@attrs.define
class Report:
    """What opir did to one graph: the providers that it chose, its rewrites, and what it left alone and why."""

    selections: list[Selection] = attrs.Factory(list)
    rewrites: list[Note] = attrs.Factory(list)
    near_misses: list[Note] = attrs.Factory(list)
    fallbacks: list[Note] = attrs.Factory(list)
    """What lowering or the runtime was asked for and could not do, and a limit on rewrites that was reached."""
    tag: str = ""
    seconds: dict[str, float] = attrs.field(factory=dict, eq=False)
    """The time spent in each phase of the compile."""
    max_rewrites: int | None = None
    plain: list[PlainCall] = attrs.Factory(list)
    weight_bytes: int = 0
    """The size of the weights that the graph reads, embedding lookups aside."""
    covered_bytes: int = 0
    """How much of that opir's ops read."""
    saved_start: str = attrs.field(default="", eq=False)
    """What differed from the start that was saved last, or why this one cannot be saved."""

    @property
    def coverage(self) -> float:
        """The share of the weight bytes that opir's ops read. With no weights it is 1, or 0 if any work is `plain`."""
        return self.covered_bytes / self.weight_bytes if self.weight_bytes else float(not self.plain)

    @property
    def at_limit(self) -> bool:
        """Whether the passes must leave the graph as it now is."""
        return self.max_rewrites is not None and len(self.rewrites) >= self.max_rewrites

    def record(self, rewrite: Note) -> None:
        self.rewrites.append(rewrite)
        log.debug("Rewrite %d: %s (%s) at %s", len(self.rewrites), rewrite.rule, rewrite.detail, rewrite.source)

    def note_limit(self) -> None:
        """After the passes: say so if the limit was reached, and name the rewrite that a bisection is after."""
        if not self.at_limit:
            return
        detail, source = f"The limit of {self.max_rewrites} rewrites was reached.", ""
        if self.rewrites:
            last = self.rewrites[-1]
            detail, source = f"{detail} The last was {last.rule} ({last.detail}).", last.source
        self.fallbacks.append(Note("max_rewrites", detail, source))
        log.warning("%s %s", detail, source)

    @contextlib.contextmanager
    def timing(self, phase: str) -> Iterator[None]:
        """Add the block's time to `phase`, less that of the phases within it."""
        start, others = time.perf_counter(), sum(self.seconds.values())
        self.seconds.setdefault(phase, 0.0)
        yield
        self.seconds[phase] += time.perf_counter() - start - (sum(self.seconds.values()) - others)

    @property
    def selected_impls(self) -> dict[str, dict[str, str]]:
        """For each op, the provider of each of its nodes."""
        chosen: dict[str, dict[str, str]] = {}
        for selection in self.selections:
            chosen.setdefault(selection.op, {})[selection.node] = selection.provider
        return chosen

    def select(self, selections: Iterable[Selection]) -> None:
        """Add selections, each named after its op and its place among that op's nodes."""
        counts = collections.Counter(selection.op for selection in self.selections)
        for selection in selections:
            ordinal = counts[selection.op]
            counts[selection.op] += 1
            self.selections.append(attrs.evolve(selection, node=selection.op + (f"_{ordinal}" if ordinal else "")))

    def note_decline(self, place: int, served: str, reasons: dict[str, str]) -> None:
        """At run time, the providers in `reasons` declined a call of the selection at `place`, and `served` took it."""
        old = self.selections[place]
        rest = tuple(dict.fromkeys([*(name for name in old.candidates if name not in reasons), served]))
        self.selections[place] = attrs.evolve(
            old, provider=rest[0] if len(rest) == 1 else RUNTIME, candidates=rest, passed_over=old.passed_over | reasons
        )
        why = reasons_text(reasons.items())
        note = Note("lower", f"{served} served a call of {old.op} that was declined at run time ({why})", old.source)
        if note not in self.fallbacks:
            self.fallbacks.append(note)

    @classmethod
    def merged(cls, reports: Iterable["Report"]) -> "Report":
        whole = cls()
        for report in reports:
            whole.select(report.selections)
            whole.rewrites += report.rewrites
            whole.near_misses += report.near_misses
            whole.fallbacks += report.fallbacks
            whole.plain += report.plain
            whole.weight_bytes += report.weight_bytes
            whole.covered_bytes += report.covered_bytes
            whole.max_rewrites = report.max_rewrites
            whole.saved_start = report.saved_start or whole.saved_start
            whole.seconds |= {phase: whole.seconds.get(phase, 0) + spent for phase, spent in report.seconds.items()}
        return whole

    def to_json(self) -> str:
        derived = {"selected_impls": self.selected_impls, "coverage": self.coverage}
        return json.dumps(attrs.asdict(self) | derived, indent=2)

    def __str__(self) -> str:
        nodes = [
            (
                s.node,
                provider_text(s),
                ", ".join(s.shapes),
                short_source(s.source),
                reasons_text(s.passed_over.items()),
            )
            for s in self.selections
        ]
        tables = [
            _table(("node", "provider", "inputs", "source", "passed over"), nodes) or "The graph holds no opir op."
        ]
        for heading, notes in (
            ("rewrite", self.rewrites),
            ("near miss", self.near_misses),
            ("fallback", self.fallbacks),
        ):
            rows = [
                (n.rule, str(count), short_source(n.source), n.detail)
                for n, count in collections.Counter(notes).items()
            ]
            tables.append(_table((heading, "count", "source", "detail"), rows))
        tables.append(_table(("plain", "count", "weights", "source", "reason"), plain_rows(self.plain)))
        tables += coverage_line(self), self.saved_start and f"Saved start: {self.saved_start}"
        times = ", ".join(f"{phase} {spent:.2f}" for phase, spent in self.seconds.items())
        return "\n\n".join(filter(None, [self.tag and f"Model: {self.tag}", *tables, times and f"Seconds: {times}"]))


def plain_rows(plain: Iterable[PlainCall]) -> list[tuple[str, ...]]:
    """The call, count, weights, source and reason of each kind of entry. The one with the most weights comes first."""
    sizes = collections.defaultdict(list)
    for entry in plain:
        sizes[entry.call, short_source(entry.source), entry.reason].append(entry.weight_bytes)
    ranked = sorted(sizes.items(), key=lambda item: -sum(item[1]))
    return [(call, str(len(each)), in_units(sum(each)), source, reason) for (call, source, reason), each in ranked]


def coverage_line(report: Report) -> str:
    if not report.weight_bytes:
        return "Coverage: the graph reads no weights."
    # Rounded down, so that 100% means all.
    percent = 1000 * report.covered_bytes // report.weight_bytes / 10
    return f"Coverage: opir's ops read {percent:g}% of {in_units(report.weight_bytes)} of weights."


def provider_text(selection: Selection) -> str:
    """The provider, or the candidates where each call chooses among them."""
    return f"{RUNTIME}: {', '.join(selection.candidates)}" if selection.provider == RUNTIME else selection.provider


def reasons_text(passed_over: Iterable[tuple[str, str]]) -> str:
    """Providers, each with the reason why it was passed over."""
    return "; ".join(f"{provider}: {reason}" for provider, reason in passed_over)


def in_units(count: int) -> str:
    units = (("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10))
    return next((f"{count / size:.1f} {unit}" for unit, size in units if count >= size), f"{count} B")


def short_source(source: str) -> str:
    return source.rpartition("/")[2]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Never wrapped, so that it can be searched. Empty without rows."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    lines = [header, ["-" * len(name) for name in header], *rows] if rows else []
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
