"""Holding the patterns of an op against native. A wrong one would change every model that it is found in."""

import collections
import functools
import inspect
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from opir.dispatch.arguments import Args
from opir.dispatch.impl import NATIVE
from opir.ir import Op, Reject, Tolerance, set_priority
from opir.ir.dtypes import HALVES
from opir.ir.patterns import Outline, Pattern
from opir.tools.check import cases, guesses, reference
from opir.tools.check.cases import Case
from opir.tools.check.cell import described, undisturbed
from opir.tools.check.guesses import Guess
from opir.tools.check.probes import layout_of
from opir.tools.check.result import Cell, Failure, Status

PREFIX = "pattern:"
"""The name of each of these cases begins so."""

_BASE = Case(torch.float32, tokens=12)
_GUESSES_TRIED = 2
_ROUNDINGS = 4
"""A formula that is written out rounds after each call. This many more, of half a unit each, are allowed in 16 bits."""


def check_patterns(op: Op, device: torch.device, only: str | None) -> Cell | None:
    """Try each pattern until it fails: on every case, or on those that `only` names. None if there is none to try."""
    passed, skipped, failures = list[str](), list[tuple[str, str]](), []
    # A pattern may call other ops, whose providers are not on trial here.
    with undisturbed(device), set_priority([NATIVE]):
        for label, title, pattern in _labelled(op):
            if only is not None and only.partition(",")[0] != label:
                continue
            reached, whys = len(passed), []
            for name, args in _calls(op, pattern, label, device):
                if only not in (None, label, name):
                    continue
                outcome = args if isinstance(args, Reject) else _difference(op, pattern, args)
                if isinstance(outcome, Reject):
                    skipped.append((name, outcome.reason))
                    whys.append(outcome.reason)
                elif outcome:
                    message = f"{title} is not {op.name}. {outcome}"
                    failures.append(Failure(op.name, NATIVE, "pattern", message, device.type, name))
                    break
                else:
                    passed.append(name)
            else:
                if whys and len(passed) == reached:
                    message = (
                        f"No case reaches {title[0].lower()}{title[1:]}, so it is unchecked: {whys[0]}\n"
                        f"Give {op.name} an input generator whose arguments the pattern takes."
                    )
                    failures.append(Failure(op.name, NATIVE, "pattern", message, device.type, label))
    if not (passed or failures):
        return None
    status = Status.FAILED if failures else Status.PASSED
    return Cell(op.name, "(patterns)", status, tuple(passed), tuple(skipped), tuple(failures))


def _labelled(op: Op) -> Iterator[tuple[str, str, Pattern]]:
    """Each pattern but native itself, after its name in cases and in messages. An edit leaves the first as it is."""
    seen: collections.Counter[str] = collections.Counter()
    for pattern in op.patterns:
        if (function := pattern.function) is op.native or pattern.becomes:
            continue
        while isinstance(function, functools.partial):
            function = function.func
        function = inspect.unwrap(function)
        name = getattr(function, "__name__", type(function).__name__)
        code = getattr(function if inspect.isroutine(function) else type(function).__call__, "__code__", None)
        file, line = (code.co_filename, code.co_firstlineno) if code else ("unknown", 0)
        seen[label := f"{PREFIX}{Path(file).stem}.{name}".replace(",", "")] += 1
        yield label + f"#{seen[label]}" * (seen[label] > 1), f"The pattern {name!r} at {file}:{line}", pattern


def _calls(op: Op, pattern: Pattern, label: str, device: torch.device) -> Iterator[tuple[str, Args | Reject]]:
    """Named calls for each outline. Where the op takes none of an outline's, the reason stands in for them."""

    def build(case: Case, guess: Guess) -> Args | Reject:
        def generate(*given: Any) -> Args:
            named = dict(zip(op.signature.names, guesses.generate(guess, *given), strict=True))
            return tuple(pattern.hints.fitted(named | dict(case.options)).values())

        try:
            args = case.build(op, device, generate=generate)
            reference.native(op, args)
        except Exception as error:
            return Reject(f"{op.name} has no such call ({described(error).splitlines()[0]})")
        return args

    def named(case: Case, guess: Guess) -> str:
        return ",".join([label, case.name, *(f"{name}:{shape}" for name, shape in guess.items())])

    try:
        generated = dict(
            zip(op.signature.names, guesses.generate({}, op, 12, 64, _BASE.dtype, str(device)), strict=True)
        )
    except Exception:
        generated = {}  # it raises again in each case, which reports it
    for outline in pattern.outlines:
        choices = [attrs.evolve(_BASE, options=options) for options in _option_sets(outline, generated)]
        # An op may refuse fp32, or the first of the numbers.
        starts = [attrs.evolve(case, dtype=dtype) for dtype in reversed(cases.DTYPES) for case in choices]
        shapes = list(guesses.guesses(op, outline.trace.inputs, generated))
        taken = (next(((c, g) for c in starts if not isinstance(build(c, g), Reject)), None) for g in shapes)
        bases = list(itertools.islice(filter(None, taken), _GUESSES_TRIED))
        if not bases:
            yield named(starts[0], shapes[0]), build(starts[0], shapes[0])
        for base, guess in bases:
            for case in dict.fromkeys(_varied(op, base, choices, build(base, guess))):  # type: ignore[arg-type]
                if not isinstance(args := build(case, guess), Reject):
                    yield named(case, guess), args


def _option_sets(outline: Outline, generated: dict[str, Any]) -> list[tuple[tuple[str, Any], ...]]:
    """The outline's fixed values, with numbers and strings for its other parameters. Each is then changed in turn."""
    values: dict[str, list[Any]] = {}
    for place, (marker, name) in enumerate(outline.markers.items()):
        usual = [generated[name]] if isinstance(generated.get(name), int | float | str) else []
        # No two parameters get the same number, so that a pattern cannot swap them unseen.
        others: dict[type, list[Any]] = {
            float: [0.7 + place / 8, 0.3 + place / 16, 1.9 + place],
            int: [2 + place, 1, -1, 16],
            str: [],
        }
        known = [options[name] for options in cases.OPTIONS if name in options]
        values[name] = [*usual, *others[type(marker)], *known] or [marker]
    first = outline.fixed | {name: choices[0] for name, choices in values.items()}
    return [tuple((first | change).items()) for change in [{}, *({n: v} for n in values for v in values[n][1:])]]


def _varied(op: Op, base: Case, choices: list[Case], args: Args) -> Iterator[Case]:
    """The call `base`, whose arguments are `args`, with other numbers, dtypes, sizes, ranks and magnitudes."""
    yield from (attrs.evolve(base, options=case.options) for case in choices)
    yield from (attrs.evolve(base, dtype=dtype) for dtype in cases.DTYPES)
    yield attrs.evolve(base, tokens=3, width=45)
    tensors = {name: arg for name, arg in zip(op.signature.names, args, strict=True) if isinstance(arg, Tensor)}
    rows = tuple(name for name, tensor in tensors.items() if tensor.shape[:1] == (base.tokens,))
    yield from (attrs.evolve(base, form=form, targets=rows) for form in ("batched", "rank4", "rank1") if rows)
    first = tuple(name for name, tensor in tensors.items() if reference.is_wide_float(tensor))[:1]
    yield from (attrs.evolve(base, form=form, targets=first) for form in ("wide", "small") if first)


def _difference(op: Op, pattern: Pattern, args: Args) -> str | Reject | None:
    """How the pattern's result differs from native's. A `Reject` says that the call shows nothing."""
    right = reference.in_both_precisions(functools.partial(reference.native, op), args)
    if not any(output is not None and output.double().isfinite().any() for output in right[0]):
        return Reject("native gives no finite value")
    try:
        result = pattern(dict(zip(op.signature.names, args, strict=True)))
    except Exception as error:  # lifting passes over such a call too
        return Reject(f"it raises {described(error).splitlines()[0]}")
    if result is None:
        return Reject("it returns None")
    outputs = tuple(result) if isinstance(result, tuple | list) else (result,)
    if len(outputs) != len(right[0]) or not all(isinstance(output, Tensor | None) for output in outputs):
        return f"It does not return {op.signature.python.return_annotation}."
    for number, (output, *wanted) in enumerate(zip(outputs, *right, strict=True)):
        if (got := layout_of(output, False)) != (expected := layout_of(wanted[0], False)):
            return f"Output {number} is {got}, but native's is {expected}."
        if output is not None and (found := reference.mismatch(output, wanted, _tolerance(op, args, wanted[0]))):
            return f"Output {number}: {found}"
    return None


def _tolerance(op: Op, args: Args, wanted: Tensor) -> Tolerance:
    own = op.tolerance(wanted.dtype)
    dtypes = {tensor.dtype for tensor in (*args, wanted) if isinstance(tensor, Tensor) and tensor.dtype in HALVES}
    if not dtypes or not reference.is_wide_float(wanted):
        return own
    coarsest = max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
    rtol = op.tolerance(coarsest).rtol + _ROUNDINGS * torch.finfo(coarsest).eps / 2
    return reference.with_cancellation(Tolerance(own.atol, rtol), wanted)
