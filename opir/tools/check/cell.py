"""Checking one provider of one op."""

import contextlib
import os
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import attrs
import torch

from opir import _torch, errors
from opir.dispatch.arguments import Args
from opir.dispatch.impl import NATIVE, KernelFailure
from opir.ir import Op, Reject
from opir.ir.fused import FusedOp
from opir.tools.check import cases, probes, reference
from opir.tools.check.cases import Case
from opir.tools.check.result import Cell, Failure, Status

Probe = Callable[[probes.Trial], None]
_SKELETON_FORMS = ("uneven", "expanded", "batched", "permuted")
"""Each costs a compile, and tries the loads of a skeleton rather than anything in one op's stage."""
_OWN_CODE = tuple(f"{Path(path).parent}{os.sep}" for path in (errors.__file__, torch.__file__))


def check_cell(op: Op, provider: str, device: torch.device, only: str | None, brief: bool) -> Cell:
    """Try the provider on every case, or on the one named `only`. `brief` spares generated kernels some compiles."""
    impl = op.impls[provider]
    try:
        available = impl.availability
    except Exception as error:
        failure = Failure(op.name, provider, "error", described(error), device.type)
        return Cell(op.name, provider, Status.FAILED, failures=(failure,))
    if isinstance(available, Reject):
        return Cell(op.name, provider, Status.UNAVAILABLE, reason=f"{provider} is unavailable: {available.reason}.")
    with undisturbed(device):
        return _Checker(op, provider, device).run(only, brief)


def device_works(device: torch.device) -> bool:
    """Can the device still compute? After a kernel faults, every CUDA call of the process fails."""
    try:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
    except RuntimeError:
        return False
    return True


@contextlib.contextmanager
def undisturbed(device: torch.device) -> Iterator[None]:
    """Keep the caller's modes from the check, and the check's seeds from the caller."""
    on_gpu = device.type == "cuda"
    generators = [torch.default_generator, *([torch.cuda.default_generators[device.index]] if on_gpu else [])]
    states = [generator.get_state() for generator in generators]
    current = torch.cuda.device(device) if on_gpu else contextlib.nullcontext()
    try:
        with current, torch.inference_mode(False), torch.no_grad(), _torch.no_autocast():
            yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)


def described(error: BaseException) -> str:
    """The error, and the last line on its way that is neither opir's nor PyTorch's."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_OWN_CODE)]
    where = [f"at {frame.filename}:{frame.lineno}" for frame in frames[-1:]]
    return "\n".join([*f"{type(error).__name__}: {error}".strip().splitlines()[:12], *where])


class _Checker:
    def __init__(self, op: Op, provider: str, device: torch.device) -> None:
        self.op, self.provider, self.device = op, provider, device
        self.impl = op.impls[provider]
        self.why_no_call = ""

    def run(self, only: str | None, brief: bool) -> Cell:
        passed, skipped, failures = [], [], []
        for case, asked in self._plan(brief and self.impl.kernels is not None).items():
            if only not in (None, case.name) or (args := self._call(case)) is None:
                continue
            if reason := self._declines(args):
                skipped.append((case.name, reason))
            elif failure := self._first_failure(case, asked):
                failures.append(failure)
                if not device_works(self.device):
                    break
            else:
                passed.append(case.name)
        name, reason = self.op.name, ""
        if failures or passed:
            status = Status.FAILED if failures else Status.PASSED
        elif skipped:
            status = Status.DECLINED
            whys = dict.fromkeys(why for _, why in skipped)
            reason = f"{self.provider} declined every call of {name}: {'; '.join(whys)}."
            # The built-in providers decline some ops by design, and whole devices.
            if self.impl.kernels is None and only is None:
                failures.append(Failure(name, self.provider, "declined", reason, self.device.type))
        else:
            status = Status.NO_INPUTS
            reason = f"{name} has no case {only!r}." if only else f"No inputs for {name}. {self.why_no_call}"
        return Cell(name, self.provider, status, tuple(passed), tuple(skipped), tuple(failures), reason)

    def _plan(self, brief: bool) -> dict[Case, list[Probe]]:
        """Each option, dtype, size and form is tried once, as a change to a call that the provider takes.

        Their product would cost a compile for each of hundreds of kernels.
        """
        generated = (self._call(Case(dtype)) for dtype in cases.DTYPES)
        if (args := next(filter(None, generated), None)) is None:
            return {}
        options = cases.option_sets(self.op, args)
        bases = [base for dtype in cases.DTYPES if (base := self._first_taken(dtype, options))]
        if not bases:
            return {Case(dtype, chosen): [probes.forward] for dtype in cases.DTYPES for chosen in options}
        base = bases[0]
        varied = [attrs.evolve(base, options=chosen) for chosen in options]
        varied += [*bases, *(attrs.evolve(base, dtype=dtype) for dtype in cases.DTYPES)]
        varied += cases.other_sizes(self.op, base)
        # Layouts are PyTorch's affair where native serves.
        if self.provider != NATIVE:
            varied += cases.other_forms(self.op, base, base.build(self.op, self.device))
        if isinstance(self.op, FusedOp) and self.impl.kernels:
            # Its members have been through the rest, in the same skeletons.
            varied = [case for case in varied if case.dtype == base.dtype and not case.targets and not case.options]
        if brief:
            varied = [case for case in varied if case.form not in _SKELETON_FORMS and case.tokens != 1]
        each: list[Probe] = [probes.forward, *([probes.gradients] if self.impl.backward and not brief else [])]
        once: list[Probe] = [probes.forward, probes.repeat, probes.inplace, probes.gradients, probes.opcheck]
        if self.device.type == "cuda" and self.provider != NATIVE:
            once.append(probes.capture)
        return {base: once} | {case: each for case in varied if case != base}

    def _first_taken(self, dtype: torch.dtype, options: list[tuple[tuple[str, object], ...]]) -> Case | None:
        for chosen in options:
            for case in (Case(dtype, chosen), Case(dtype, chosen, "dense")):
                if (args := self._call(case)) is not None and not self._declines(args):
                    return case
        return None

    def _call(self, case: Case) -> Args | None:
        """The case's arguments, unless the generator, the op's check or native says that there is no such call."""
        try:
            args = case.build(self.op, self.device)
            reference.native(self.op, cases.dense_copies(args))
        except Exception as error:
            self.why_no_call = self.why_no_call or described(error)
            return None
        return args

    def _declines(self, args: Args) -> str | None:
        try:
            verdict = self.impl.accepts(args)
        except Exception:
            return None  # it raises again in the call, which reports it
        # A kernel that does not build is a fault too, and the call reports it.
        return verdict.reason if isinstance(verdict, Reject) and not isinstance(verdict, KernelFailure) else None

    def _first_failure(self, case: Case, asked: list[Probe]) -> Failure | None:
        trial = probes.Trial(self.op, self.provider, case, self.device)
        for probe in asked:
            try:
                probe(trial)
            except probes.Fault as fault:
                kind, message = fault.args
            except Exception as error:
                kind, message = "error" if probe is probes.forward else probe.__name__, described(error)
            else:
                continue
            return Failure(self.op.name, self.provider, kind, message, self.device.type, case.name)
        return None
