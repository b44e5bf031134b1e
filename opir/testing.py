"""A backend for testing passes."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from opir import _torch
from opir.errors import ArgumentError, OpirError
from opir.ir import Op
from opir.lowering import Pass, Report


class TestBackend:
    """Runs only the given passes, then Inductor, with the compile caches off.

    `graph_pre_pass` and `graph_post_pass` are copies of the latest graph before and after the passes: of the
    functional ATen graph if any pass runs on that, else of Dynamo's.
    """

    __test__ = False  # not a test, whatever pytest makes of the name
    __name__ = "opir_test"

    def __init__(self, *passes: Pass) -> None:
        for given in passes:
            if not isinstance(given, Pass):
                raise ArgumentError(
                    f"TestBackend takes instances of opir.lowering.Pass, such as LiftPass(), not {given!r}."
                )
        self.passes = passes
        self.report = Report()
        self.graph_pre_pass: fx.Graph | None = None
        self.graph_post_pass: fx.Graph | None = None

    def __call__(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        self.report = Report()
        self._run(graph.graph, post_grad=False)
        patches: dict[str, Any] = {}
        if any(graph_pass.post_grad for graph_pass in self.passes):
            patches = _torch.with_post_grad({}, lambda aten: self._run(aten, post_grad=True), key=None)
        with _torch.no_graph_caches():
            return _torch.inductor_compile(graph, example_inputs, patches)

    def op_count(self, op: Op | _torch.OpOverload, before: bool = False) -> int:
        """How many nodes call an opir op or an ATen overload, after the passes or `before` them."""
        graph = self.graph_pre_pass if before else self.graph_post_pass
        if graph is None:
            raise OpirError("This TestBackend has compiled nothing yet. Call the compiled function first.")
        targets = op._torch_ops.values() if isinstance(op, Op) else [op]
        return sum(_torch.calls(node, target) for node in graph.nodes for target in targets)

    def _run(self, graph: fx.Graph, post_grad: bool) -> None:
        self.graph_pre_pass = copy.deepcopy(graph)
        for graph_pass in self.passes:
            if graph_pass.post_grad == post_grad:
                graph_pass(graph, self.report)
        self.graph_post_pass = copy.deepcopy(graph)
