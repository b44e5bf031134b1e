"""Compiles that a tool makes and throws away. They must not use up the recompiles that Dynamo allows the user."""

import contextlib
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from opir import _torch
from opir.runtime.backend import Backend
from opir.runtime.config import CompilationConfig


class TrialBackend(Backend):
    def __init__(self, config: CompilationConfig | None = None) -> None:
        super().__init__(config)
        self.frames: list[types.CodeType] = []
        """After a graph break, Dynamo compiles the model's own functions."""

    def __call__(self, graph: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[..., Any]:
        self.frames += _torch.traced_code()[:1]
        return super().__call__(graph, example_inputs, **options)


@contextlib.contextmanager
def compiled_for_now(
    function: Callable[..., Any], backend: TrialBackend, mode: str | None = None
) -> Iterator[Callable[..., Any]]:
    def call(*args: Any) -> Any:
        return function(*args)

    compiled = torch.compile(_torch.with_own_code(call), backend=backend, mode=mode, dynamic=False)
    try:
        with _torch.no_recompile_limit():
            yield lambda *args: _torch.call_compiled(compiled, args, contextlib.nullcontext)
    finally:
        for code in backend.frames:
            _torch.forget_compiled(code)
