"""What opir would do with a model, without the wait for Inductor."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from opir.lowering import Report
from opir.runtime.config import CompilationConfig
from opir.tools.trial import TrialBackend, compiled_for_now


class Explainer(TrialBackend):
    """Runs each graph as the passes leave it."""

    def _compile(
        self, graph: fx.GraphModule, example_inputs: Sequence[Any], patches: dict[str, Any], report: Report
    ) -> Callable[..., Any]:
        return graph.forward


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Call `model` once through the passes, and return one report for all of its graphs."""
    return explain_under(None, lambda: model(*args, **kwargs))


def explain_under(config: CompilationConfig | None, call: Callable[[], Any]) -> Report:
    backend = Explainer(config)
    with compiled_for_now(call, backend) as compiled:
        compiled()
    return Report.merged(backend.reports)
