"""A function of a model, compiled for several states of that model."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.hf import longrope
from opir.hf.references import reference_functions
from opir.runtime.backend import Backend

_MOST_VERSIONS = 8
Compiled = Callable[..., Tensor]


class CompilerIsOff(Exception):
    """The process has turned Dynamo off."""


class Versions:
    """The last eight. Each is compiled once, so Dynamo's limit on recompiles never comes into it."""

    def __init__(self, function: Compiled, backend: Backend) -> None:
        self._function, self._backend = function, backend
        self._sources: collections.deque[Compiled] = collections.deque(maxlen=_MOST_VERSIONS)

    def find(self, arguments: Sequence[Any]) -> Compiled | None:
        """The one whose guards hold. Calling it checks none. This needs an `as_compiled` block."""
        return next(filter(None, (_torch.compiled_for(source, *arguments) for source in self._sources)), None)

    def compile(self, arguments: Sequence[Any], on_gpu: bool, check: Callable[[Compiled], None]) -> Compiled | None:
        """Compile and run a new one, and keep it unless `check` raises. None if that run has broken its guards."""
        source, graphs = _torch.with_own_code(self._function), len(self._backend.reports)
        mode = "reduce-overhead" if on_gpu else None
        compiled = torch.compile(source, backend=self._backend, mode=mode, fullgraph=True, dynamic=False)
        with _torch.settings_survive_interrupt():
            _torch.call_compiled(compiled, arguments, _torch.no_guard_shortcuts)
        if len(self._backend.reports) == graphs:
            raise CompilerIsOff
        if found := _torch.compiled_for(source, *arguments):
            check(found)
            self._sources.appendleft(source)
        return found


@contextlib.contextmanager
def as_compiled(model: Any) -> Iterator[None]:
    """Tensors made in inference mode could not be written outside it, and it would need a graph of its own."""
    with (
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext(),
        torch.no_grad(),
        reference_functions(),
        longrope.without_branch(model),
    ):
        yield
