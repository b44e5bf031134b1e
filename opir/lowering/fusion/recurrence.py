"""The rule that joins a recurrence to the convolution before it, and to the rowwise ops after it."""

from collections.abc import Iterator

import attrs
from torch.fx import Node

from opir.ir import Reject
from opir.ir.roles import Convolution, Recurrence
from opir.lowering.effects import storages
from opir.lowering.fusion.join import launches, read_elsewhere, view_path
from opir.lowering.nodes import Call, needs_gradient
from opir.lowering.rewrite import Replace
from opir.lowering.selection import Selector
from opir.lowering.views import readers


@attrs.frozen
class RecurrenceRules:
    """The rule for a recurrent layer."""

    selector: Selector

    def join_recurrence(self, node: Node) -> Iterator[Replace | Reject] | None:
        """The three become one launch, or else as many of them as a kernel takes."""
        call = Call.of(node)
        if call is None or not isinstance(call.op.role, Recurrence) or needs_gradient(node):
            return None
        if self.selector.is_native(call.op, call.values()):
            return None
        before, after = _convolution_before(call), _stage_after(call)
        return launches(([*before, call, *after], [call, *after], [*before, call]), self.selector)


def _convolution_before(recurrence: Call) -> list[Call]:
    call = Call.with_first_output(view_path(recurrence["query"])[0])
    if call is None or not isinstance(call.op.role, Convolution) or read_elsewhere(call, [recurrence]) is not None:
        return []
    return [] if storages([call["state"]]) & storages(recurrence.args) else [call]


def _stage_after(recurrence: Call) -> list[Call]:
    users = [reader for number, output in recurrence.outputs() if number == 0 for reader in readers(output)]
    call = Call.of(users[0]) if len(users) == 1 else None
    return [call] if call and call.op.rowwise else []
