"""The op calls that a model makes once it is lifted and fused, with their real arguments."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx

from opir import _torch
from opir.dispatch.arguments import Args, tensors_in
from opir.ir import Op, library
from opir.ir.fused import FusedOp
from opir.lowering import Pass, Report
from opir.lowering.nodes import Call, shape_text
from opir.tools.explain import Explainer, compile_apart

# With several layers' weights in turn, a timed kernel does not find them in the GPU's cache, as in the model.
_MOST_EXAMPLES, _MOST_BYTES = 16, 128 << 20


@attrs.define
class Workload:
    """Calls of one op with the same shapes, strides and options."""

    op: Op
    examples: list[Args] = attrs.Factory(list)
    count: int = 0

    @property
    def device(self) -> torch.device:
        return next(tensors_in(self.examples[0])).device

    @property
    def shapes(self) -> tuple[str, ...]:
        return tuple(map(shape_text, tensors_in(self.examples[0])))


def survey(call: Callable[[], Any]) -> list[Workload]:
    """Make the call once. A fused op counts for itself and for its members, which may run in its place."""
    backend = _Surveyor()
    compile_apart(call, backend)()
    return list(backend.recorder.workloads.values())


class _Surveyor(Explainer):
    def __init__(self) -> None:
        super().__init__()
        self.recorder = _Recorder()

    def _passes(self) -> dict[str, Pass]:
        # Which launches are joined follows from the priority, so only a trial of the whole model can weigh them.
        passes = {phase: step for phase, step in super()._passes().items() if phase not in ("launches", "lower")}
        return passes | {"record": self.recorder}


class _Recorder(Pass):
    def __init__(self) -> None:
        self.workloads: dict[tuple[Op, str], Workload] = {}

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        for call in filter(None, (Call.of(node) for graph in graphs for node in graph.nodes)):
            call.node.target, call.node.args, call.node.kwargs = self._stand_in(call.op), call.args, {}

    def _stand_in(self, op: Op) -> Callable[..., Any]:
        def recorded(*args: Any) -> Any:
            if isinstance(op, FusedOp):
                self._record(op, args)
            return op.evaluate(args, self._run_member)

        return recorded

    def _run_member(self, op: Op, args: Args) -> Any:
        self._record(op, args)
        return library.call(op, *args)

    def _record(self, op: Op, args: Args) -> None:
        kind = repr(_torch.tree_map_only(Tensor, lambda t: (t.shape, t.stride(), t.dtype, t.device), args))
        workload = self.workloads.setdefault((op, kind), Workload(op))
        workload.count += 1
        held = len(workload.examples)
        if held < _MOST_EXAMPLES and held * sum(tensor.nbytes for tensor in tensors_in(args)) < _MOST_BYTES:
            workload.examples.append(_torch.tree_map_only(Tensor, lambda t: t if t.is_leaf else t.detach(), args))
