"""Programmatic dependent launch: whether a kernel may start before the last has ended, and what it may read then."""

import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from opir import _torch
from opir.errors import OpirError
from opir.ir.read_only import CURRENT

Launch = Callable[[Sequence[Any]], None]
"""Runs a kernel on a call's arguments followed by its outputs."""


def enabled(architecture: int) -> bool:
    setting = os.environ.get("OPIR_PDL") or "1"
    if setting not in ("0", "1"):
        raise OpirError(f"OPIR_PDL is {setting!r}. Set it to 0 to keep launches from overlapping, or unset it.")
    return architecture >= 90 and setting == "1"


def early_where_proven(early: Launch, waiting: Launch, weights: Iterable[int], device: int) -> Launch:
    """Launch `early`, which loads the arguments at `weights` before its wait, only where nothing can be writing them.

    `waiting` must wait before it lets the next kernel start. That makes it a barrier: no later kernel on its stream
    overlaps with the work that was queued before the compiled graph began.
    """

    def launch(tensors: Sequence[Any]) -> None:
        run = CURRENT.run
        if run is None:
            return waiting(tensors)
        stream = device, _torch.current_stream(device)
        if stream in run.drained and run.only_reads(tensors[place] for place in weights):
            return early(tensors)
        waiting(tensors)
        return run.drained.add(stream)

    return launch
