"""What opir would do with a model, without the wait for Inductor."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx

from opir import _torch
from opir.errors import ArgumentError
from opir.lowering import Report
from opir.runtime.backend import Backend
from opir.runtime.config import CompilationConfig

_TURN = threading.RLock()


class Explainer(Backend):
    """Runs each graph as the passes leave it."""

    def _compile(
        self, graph: fx.GraphModule, example_inputs: Sequence[Any], patches: dict[str, Any], report: Report
    ) -> Callable[..., Any]:
        return graph.forward


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Call `model` once through the passes, and return one report for all of its graphs."""
    check_callable("explain", model)
    return explain_under(None, lambda: model(*args, **kwargs))


def explain_under(config: CompilationConfig | None, call: Callable[[], Any]) -> Report:
    backend = Explainer(config)
    with sparing_recompiles():
        compile_apart(call, backend)()
    return Report.merged(backend.reports)


def check_callable(tool: str, model: Any) -> None:
    if not callable(model):
        raise ArgumentError(f"opir.{tool} takes a model or a function and then its arguments, not {model!r}.")


@contextlib.contextmanager
def sparing_recompiles() -> Iterator[None]:
    """Keep a tool from using up the recompiles of the model's own functions, which Dynamo compiles after a break.

    Tools take turns, since one would drop the graphs that another is running.
    """
    _torch.import_compiler()
    with _TURN, _torch.no_recompile_limit(), _torch.forgetting_compiles(), _torch.following_graph_breaks():
        yield


def compile_apart(function: Callable[..., Any], backend: Backend, mode: str | None = None) -> Callable[..., Any]:
    """Compile the function for fixed shapes, and apart from any other compile of it."""

    def call(*args: Any) -> Any:
        return function(*args)

    compiled = torch.compile(_torch.with_own_code(call), backend=backend, mode=mode, dynamic=False)
    return lambda *args: _torch.call_compiled(compiled, args, contextlib.nullcontext)
