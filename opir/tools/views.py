"""What `explain`, `providers` and `tune` print."""

import collections
from collections.abc import Iterable, Sequence

from rich.console import Console

from opir.lowering.report import (
    Note,
    Report,
    coverage_line,
    plain_rows,
    provider_text,
    short_source,
)
from opir.tools.providers import Offer
from opir.tools.terminal import readable, shapes, table
from opir.tools.tune import Tuning


def print_report(console: Console, report: Report) -> None:
    """What did not go as it might have comes first. Layers that repeat are one row."""
    if report.tag:
        console.print(f"Model: {report.tag}\n")
    plain = [(count, call, *rest) for call, count, *rest in plain_rows(report.plain)]
    table(console, "Left in plain PyTorch", ("count", "call", "weights", "source", "why"), plain, "yellow")
    table(console, "Near misses", ("count", "rule", "source", "why"), _notes(report.near_misses), "yellow")
    table(console, "Fallbacks", ("count", "part", "source", "why"), _notes(report.fallbacks), "yellow")
    refusals = ((provider, why, s.op) for s in report.selections for provider, why in s.passed_over.items())
    table(console, "Providers passed over", ("nodes", "provider", "ops", "why"), _refusals(refusals), "yellow")

    nodes = collections.Counter(
        (readable(s.op), provider_text(s), short_source(s.source), shapes(s.shapes)) for s in report.selections
    )
    rows = [(str(count), *node) for node, count in nodes.items()]
    table(console, "Ops", ("count", "op", "provider", "source", "inputs"), rows)
    if not rows:
        console.print("The graph holds no opir op.\n")

    rewrites = collections.Counter((note.rule, readable(note.detail)) for note in report.rewrites)
    table(console, "Rewrites", ("count", "rule", "result"), [(str(n), *rewrite) for rewrite, n in rewrites.items()])
    console.print(coverage_line(report))
    console.print(f"{len(report.selections)} nodes, {len(report.rewrites)} rewrites.")


def _notes(notes: Iterable[Note]) -> list[tuple[str, ...]]:
    counted = collections.Counter(notes).most_common()
    return [(str(count), note.rule, short_source(note.source), readable(note.detail)) for note, count in counted]


def _refusals(refusals: Iterable[tuple[str, str, str]]) -> list[tuple[str, ...]]:
    """One row for each provider and reason, from `(provider, reason, op)`."""
    groups = collections.defaultdict(list)
    for provider, why, op in refusals:
        groups[provider, why].append(readable(op))
    return [(str(len(ops)), name, "\n".join(dict.fromkeys(ops)), readable(why)) for (name, why), ops in groups.items()]


def print_offers(console: Console, offers: Sequence[Offer]) -> None:
    rows = [(readable(offer.op), ", ".join(offer.available), ", ".join(offer.priority)) for offer in offers]
    table(console, "Providers", ("op", "available", "priority"), rows)
    missing = _refusals((name, why, offer.op) for offer in offers for name, why in offer.unavailable.items())
    table(console, "Not available", ("provider", "ops", "why"), [row[1:] for row in missing], "yellow")


def print_tuning(console: Console, tuning: Tuning) -> None:
    left_out = _refusals((name, why, t.op) for t in tuning.timings for name, why in t.left_out.items())
    table(console, "Left out", ("provider", "ops", "why"), [row[1:] for row in left_out], "yellow")
    timed = [
        (str(t.count), readable(t.op), shapes(t.shapes), _fastest_first(t.microseconds))
        for t in tuning.timings
        if t.microseconds
    ]
    table(console, "Each op alone", ("count", "op", "inputs", "microseconds"), timed)
    trials = [
        (
            "\n".join(f"{readable(op)}: {providers[0]}" for op, providers in trial.priority.items()),
            f"{trial.before_ms:.3f}",
            f"{trial.after_ms:.3f}",
            "yes" if trial.kept else "no",
        )
        for trial in tuning.trials
    ]
    table(console, "The compiled model", ("first choices", "ms before", "ms after", "faster"), trials)
    console.print(readable(str(tuning)))


def _fastest_first(times: dict[str, float]) -> str:
    return ", ".join(f"{name} {times[name]:.1f}" for name in sorted(times, key=times.__getitem__))
