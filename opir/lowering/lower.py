"""Lowering: each op node is pointed at the provider that will serve it."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from opir import _torch
from opir.ir import Op, library
from opir.ir.dispatch import Choice, Order
from opir.ir.signature import tensors_in
from opir.ir.state import STATE, UNSET, Priorities, stack
from opir.lowering.nodes import Call, source_line
from opir.lowering.report import RUNTIME, Report, Selection
from opir.lowering.rewrite import Pass


class LoweringPass(Pass):
    """Selects a provider for each op node, as an eager call with those arguments would.

    It keeps the priority in force at its first run, for calls made outside any `set_priority` block. Where
    another priority would choose differently, Dynamo recompiles.
    """

    def __init__(self, *, _base: Priorities = UNSET, _keep: bool = True) -> None:
        self.report = Report()
        self._base = _base
        self._kept: Priorities | None = None if _keep else UNSET

    @property
    def selected_impls(self) -> dict[str, dict[str, str]]:
        """For the latest graph: each op's nodes and their providers."""
        return self.report.selected_impls

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        if self._kept is None:
            self._kept = STATE.priorities
        priorities = self._priorities()
        calls = [call for graph in graphs for call in map(Call.of, graph.nodes) if call]
        self._guard(call.op for call in calls)
        lowered: dict[Any, tuple[Choice, Any]] = {}
        report.select([_lower(call, call.op.order(priorities), lowered) for call in calls])

    def _priorities(self) -> Priorities:
        ambient = self._kept if STATE.priorities is UNSET and self._kept else STATE.priorities
        return ambient if self._base is UNSET else stack(*self._base.layers, *ambient.layers)

    def _guard(self, ops: Iterable[Op]) -> None:
        compiled = [(op, op.order(self._priorities())) for op in dict.fromkeys(ops)]

        def unchanged() -> bool:
            priorities = self._priorities()
            return all(order.same_as(op.order(priorities)) for op, order in compiled)

        if compiled:
            _torch.add_guard(unchanged, "opir: the priority of an op changed")


def _lower(call: Call, order: Order, lowered: dict[Any, tuple[Choice, Any]]) -> Selection:
    args = call.values()
    # Layers repeat, and so does the answer.
    key = (call.op, repr(_torch.tree_map_only(Tensor, _facts, args)))
    if key not in lowered:
        choice = library.select_while_tracing(order, args)
        lowered[key] = choice, library.lowered_op(order, choice, args)
    choice, call.node.target = lowered[key]
    call.node.args, call.node.kwargs = call.args, {}
    candidates = tuple(impl.provider for impl in choice.candidates)
    return Selection(
        node=call.op.name,
        op=call.op.name,
        provider=candidates[0] if len(candidates) == 1 else RUNTIME,
        candidates=candidates,
        passed_over=dict(choice.passed_over),
        shapes=tuple(f"{str(t.dtype).removeprefix('torch.')}{list(t.shape)}" for t in tensors_in(args)),
        source=source_line(call.node),
    )


def _facts(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype, tensor.device, tensor.requires_grad
