"""What a check found, and how it reads."""

import enum
import textwrap
from collections.abc import Callable

import attrs

from opir.dispatch.impl import NATIVE

_SHOWN = 3
"""Failures described for each cell. One fault tends to fail many cases, so the rest get their line alone."""


class Status(enum.Enum):
    """How the check of one cell ended."""

    PASSED = "ok"
    FAILED = "FAILED"
    DECLINED = "declined all"
    UNAVAILABLE = "unavailable"
    NO_INPUTS = "no inputs"


@attrs.frozen
class Failure:
    """One fault that the check found."""

    op: str
    provider: str
    kind: str
    """One of: values, outputs, inputs, error, repeat, inplace, gradients, opcheck, capture, declined, pattern."""
    message: str
    device: str
    case: str | None = None

    @property
    def reproduction(self) -> str:
        case = f", case={self.case!r}" if self.case else ""
        return f"opir.check({self.op!r}, {self.provider!r}, device={self.device!r}{case})"


@attrs.frozen
class Cell:
    """One provider of one op, or the patterns of one op."""

    op: str
    provider: str
    status: Status
    passed: tuple[str, ...] = ()
    skipped: tuple[tuple[str, str], ...] = ()
    """The cases that the provider declined, each with its reason."""
    failures: tuple[Failure, ...] = ()
    reason: str = ""
    """Why nothing ran."""

    def __str__(self) -> str:
        if self.status not in (Status.PASSED, Status.FAILED):
            return self.status.value
        count = len(self.failures) or len(self.passed)
        return f"{self.status.value} {count}" + (f", skipped {len(self.skipped)}" if self.skipped else "")


@attrs.frozen(repr=False)
class CheckResult:
    """True if something passed and nothing failed."""

    cells: tuple[Cell, ...]
    patterns: tuple[Cell, ...] = ()
    """One more cell for each op that has patterns."""

    @property
    def _all_cells(self) -> tuple[Cell, ...]:
        return self.cells + self.patterns

    @property
    def failures(self) -> list[Failure]:
        return [failure for cell in self._all_cells for failure in cell.failures]

    @property
    def ok(self) -> bool:
        # Patterns say nothing of a provider, so they cannot make up for one that was asked for and never ran.
        others = [cell.status for cell in self.cells if cell.provider != NATIVE]
        patterns_count = not others or (len(others) < len(self.cells) and Status.NO_INPUTS not in others)
        counted = self._all_cells if patterns_count else self.cells
        return not self.failures and any(cell.status is Status.PASSED for cell in counted)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        # One line, since that is what pytest shows of a failed `assert`.
        if self.failures:
            first = self.failures[0]
            cause = f"{first.kind}: {first.message.splitlines()[0]}"
            return f"<{self._verdict()} {first.op}, {first.provider}: {cause} Reproduce: {first.reproduction}>"
        return f"<{' '.join([self._verdict(), *([] if self.ok else self._reasons())])}>"

    def __str__(self) -> str:
        return self.text()

    def text(self, reproduction: Callable[[Failure], str] = lambda failure: failure.reproduction) -> str:
        """The matrix, why some cells did not run, and each failure with the line that reproduces it."""
        parts = [self._matrix(), "\n".join(self._reasons())]
        for cell in self._all_cells:
            for failure in cell.failures[:_SHOWN]:
                body = textwrap.indent(f"{failure.message}\n{reproduction(failure)}", "  ")
                parts.append(f"{cell.op}, {cell.provider}: {failure.kind}\n{body}")
            if rest := cell.failures[_SHOWN:]:
                lines = (f"  {reproduction(failure)}  # {failure.kind}" for failure in rest)
                parts.append("\n".join([f"{cell.op}, {cell.provider}: {len(rest)} more", *lines]))
        return "\n\n".join(filter(None, [*parts, self._verdict()]))

    def _matrix(self) -> str:
        texts = {(cell.op, cell.provider): str(cell) for cell in self._all_cells}
        providers = list(dict.fromkeys(provider for _, provider in texts))
        rows = [["op", *providers]]
        for op in dict.fromkeys(op for op, _ in texts):
            rows.append([op, *(texts.get((op, provider), "-") for provider in providers)])
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)

    def _reasons(self) -> list[str]:
        return list(dict.fromkeys(cell.reason for cell in self.cells if cell.reason and not cell.failures))

    def _verdict(self) -> str:
        cells = self._all_cells
        passed, skipped = sum(len(cell.passed) for cell in cells), sum(len(cell.skipped) for cell in cells)
        word = "OK" if self.ok else "FAILED" if self.failures else "NOTHING CHECKED"
        return f"{word}: {passed} passed, {len(self.failures)} failed, {skipped} skipped."
