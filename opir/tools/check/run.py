"""Choosing what to check."""

from collections.abc import Iterable

import torch

from opir import _torch
from opir.dispatch import plugins, priority
from opir.errors import ArgumentError, OpirError
from opir.ir import Op, compose, ops, registry
from opir.tools.check.cell import check_cell, device_works
from opir.tools.check.patterns import PREFIX, check_patterns
from opir.tools.check.result import Cell, CheckResult, Status
from opir.tools.providers import find_op, is_derived

_FUSED = (
    (ops.fused_add_rms_norm, ops.dynamic_quant),
    (ops.silu_and_mul, ops.static_quant),
    (ops.rms_norm, ops.apply_rotary),
    (ops.rms_norm, ops.linear),
    (ops.linear, ops.residual_add),
)
"""One for each way in which stages join. Any other is checked when it is named."""


def check(
    op: Op | str | None = None,
    provider: str | None = None,
    *,
    device: torch.device | str | None = None,
    case: str | None = None,
) -> CheckResult:
    """Test providers against native: one or all of them, for one op or all. Those ops' patterns are tested too.

    The result is true if something passed and nothing failed. `device` is by default the GPU if there is one, and the
    CPU for a provider that takes nothing there. `case` picks one case, by the name that a failure gives.
    """
    return check_pairs(pairs(op, provider), device, case, brief=op is None)


def pairs(op: Op | str | None, provider: str | None) -> list[tuple[Op, str]]:
    if not isinstance(op, Op | str | None):
        raise ArgumentError(f"check takes an op or its name, not {op!r}. Declare it with @ir.register_op.")
    if not isinstance(provider, str | None):
        raise ArgumentError(f"check takes the name of a provider, such as 'triton', not {provider!r}.")
    named = find_op(op) if isinstance(op, str) else op
    if provider is None:
        registry.load_plugins()
    else:
        priority.provider_list([provider], named.name if named else None)
    found = [(one, name) for one in ([named] if named else _every_op()) for name in one.impls]
    found = [(one, name) for one, name in found if provider in (None, name)]
    if not found:
        raise OpirError(f"Provider {provider!r} cannot be checked: {plugins.why_missing(str(provider))}.")
    return found


def check_pairs(
    wanted: Iterable[tuple[Op, str]],
    device: torch.device | str | None,
    case: str | None,
    brief: bool,
    with_patterns: bool = True,
) -> CheckResult:
    first, cells, patterns = _device(device), [], {}
    if of_a_pattern := str(case).startswith(PREFIX):
        plugins.load_installed()  # the line that reproduces it names no plugin
    _torch.import_compiler()  # a fake mode would import Dynamo first
    for op, provider in wanted:
        if not device_works(first):
            reason = "A kernel faulted on the GPU, so nothing more can run in this process."
            cells.append(Cell(op.name, provider, Status.UNAVAILABLE, reason=reason))
            continue
        if with_patterns and op not in patterns and (case is None or of_a_pattern):
            patterns[op] = check_patterns(op, first, case)
        if of_a_pattern and patterns.get(op):
            continue
        cell = check_cell(op, provider, first, case, brief)
        if cell.status is Status.DECLINED and device is None and first.type != "cpu":
            on_cpu = check_cell(op, provider, torch.device("cpu"), case, brief)
            cell = cell if on_cpu.status is Status.DECLINED else on_cpu
        cells.append(cell)
    return CheckResult(tuple(cells), tuple(filter(None, patterns.values())))


def _every_op() -> list[Op]:
    declared = [op for op in registry.all_ops() if op.has_input_generator or not is_derived(op)]
    return list(dict.fromkeys([*declared, *(compose(*members) for members in _FUSED)]))


def _device(asked: torch.device | str | None) -> torch.device:
    try:
        device = torch.device(asked or ("cuda" if torch.cuda.is_available() else "cpu"))
    except (RuntimeError, TypeError):
        raise ArgumentError(f"{asked!r} is not a device. Pass 'cuda' or 'cpu'.") from None
    if device.type != "cuda":
        try:
            torch.zeros(1, device=device).item()
        except Exception:  # each absent backend raises an error of its own
            raise ArgumentError(f"PyTorch cannot compute on {str(device)!r} here. Pass 'cuda' or 'cpu'.") from None
        return device
    if (device.index or 0) >= torch.cuda.device_count():
        raise ArgumentError(f"PyTorch sees no GPU {str(device)!r}. Check on the CPU instead.")
    current = torch.cuda.current_device()  # this also starts CUDA, which makes its generators
    return torch.device("cuda", current if device.index is None else device.index)
