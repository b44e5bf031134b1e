"""What opir would do with a model, without the wait for Inductor."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from opir import _torch
from opir.lowering import Report
from opir.runtime.backend import Backend


class _Explainer(Backend):
    def _compile(
        self, graph: fx.GraphModule, example_inputs: Sequence[Any], patches: dict[str, Any], report: Report
    ) -> Callable[..., Any]:
        return graph.forward


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Call `model` once through the passes, and return one report for all of its graphs."""

    def call() -> Any:
        return model(*args, **kwargs)

    backend = _Explainer()
    compiled = torch.compile(_torch.with_own_code(call), backend=backend, dynamic=False)
    with _torch.no_recompile_limit():
        _torch.call_compiled(compiled, (), contextlib.nullcontext)
    return Report.merged(backend.reports)
