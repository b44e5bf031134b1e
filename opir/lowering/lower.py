"""Lowering: each op node is pointed at the provider that will serve it."""

import functools
import itertools
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

from torch import fx

from opir import _torch
from opir.dispatch.arguments import Args, tensors_in
from opir.dispatch.impl import NATIVE
from opir.errors import OpirError
from opir.ir import Op, Reject, library
from opir.ir.fused import FusedOp
from opir.ir.group import Part
from opir.lowering import in_place
from opir.lowering.edit import Editor, Replace
from opir.lowering.effects import is_barrier, reshaped_in_place, storages
from opir.lowering.nodes import Call, shape_text, source_line, tensor
from opir.lowering.plain import note_plain_work
from opir.lowering.report import RUNTIME, Note, Report, Selection
from opir.lowering.rewrite import Pass
from opir.lowering.selection import PrioritySource, Selector
from opir.lowering.shards import localise

SELECTION = "opir_selection"
"""Where in its `meta` a lowered node keeps its place among the report's selections."""


class LoweringPass(Pass):
    """Selects a provider for each op node, as an eager call with those arguments would.

    It keeps the priority in force at its first run, for calls made outside any `set_priority` block. Where
    another priority would choose differently, Dynamo recompiles.
    """

    def __init__(self, *, _source: PrioritySource | None = None) -> None:
        self.report = Report()
        self._source = _source or PrioritySource()

    @property
    def selected_impls(self) -> dict[str, dict[str, str]]:
        """For the latest graph: each op's nodes and their providers."""
        return self.report.selected_impls

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        note_plain_work(graphs, report)
        editors = {graph: Editor(graph) for graph in graphs}
        reshaped = {memory: node for graph in graphs for memory, node in reshaped_in_place(graph).items()}

        def is_stale(call: Call) -> bool:
            return any(reshaped[memory] > call.node for memory in storages(call.args) & reshaped.keys())

        # Each call is read when its turn comes, since lowering one may replace the arguments of the next.
        def calls() -> Iterator[Call]:
            return filter(None, map(Call.of, [node for graph in graphs for node in graph.nodes]))

        for call in itertools.filterfalse(is_stale, calls()):
            localise(call)
        with self._source.selecting() as selector:
            for call in itertools.filterfalse(is_stale, calls()):
                if storages([out for _, out in call.outputs()]).isdisjoint(reshaped):
                    _divide(call, selector, editors[call.node.graph], report)
            first = len(report.selections)
            chosen = {
                call.node: _leave(call, report) if is_stale(call) else _lower(call, selector, report)
                for call in calls()
            }
            report.select(chosen.values())
        for place, node in enumerate(chosen, first):
            node.meta[SELECTION] = place
            watch(node.target, report, place)


def watch(target: Any, report: Report, place: int) -> None:
    """Have the selection at `place` follow what serves this lowered op at run time."""
    library.watch(target, functools.partial(_declined, weakref.ref(report), place))


def _declined(held: "weakref.ref[Report]", place: int, served: str, reasons: dict[str, str]) -> None:
    if (report := held()) is not None:
        report.note_decline(place, served, reasons)


def _leave(call: Call, report: Report) -> Selection:
    """With its arguments' shapes unknown, the node stays the op itself, which selects as an eager call does."""
    name, source = call.op.name, source_line(call.node)
    why = f"An argument of {name} is later reshaped in place, or detached, so each call selects as in eager."
    report.fallbacks.append(Note("lower", why, source))
    return Selection(name, name, RUNTIME, tuple(call.op.supported_providers()), {}, (), source)


def _divide(call: Call, selector: Selector, editor: Editor, report: Report) -> None:
    """Replace a fused op that no kernel takes whole with the largest parts of it that kernels take."""
    op, args = call.op, call.values()
    if not isinstance(op, FusedOp) or is_barrier(call.node) or not op.order(selector.priorities).divisible:
        return
    splits = op.group.splits() if selector.is_native(op, args) else iter(())
    parts = next((parts for parts in splits if _kernels_take(op, parts, args, selector)), None)
    if parts is None:
        return

    def emit(part: Op, part_args: Args) -> Any:
        result = library.call(part, *part_args)
        return result if part.signature.returns_tuple else [result]

    outputs = [(number, node) for number, node in call.outputs() if node.users and tensor(node) is not None]

    def build(*given: Any) -> list[Any]:
        made = op.run_in_parts(parts, given, emit)
        return [made[number] for number, _ in outputs]

    source, covers = source_line(call.node), [call.node, *(node for _, node in call.outputs())]
    done = editor.force(Replace(covers, [node for _, node in outputs], build, call.args), call.node)
    if isinstance(done, Reject):
        raise OpirError(f"No provider takes {op.name} whole, and it cannot be divided: {done.reason}.")
    detail = f"{op.name} runs as {done.summary} ({selector.reasons(op, args)})"
    report.near_misses.append(Note("lower", detail, source))


def _kernels_take(whole: FusedOp, parts: Sequence[Part], args: Args, selector: Selector) -> bool:
    """Does a provider other than native take each part of several members, and at least one part?"""
    taken: list[tuple[bool, bool]] = []

    def try_part(op: Op, part_args: Args) -> Sequence[Any]:
        taken.append((not selector.is_native(op, part_args), len(op._members) == 1))
        with _torch.faking(part_args):
            return op.signature.unpack(op.fake(part_args))

    whole.run_in_parts(parts, args, try_part)
    return any(kernel for kernel, _ in taken) and all(kernel or alone for kernel, alone in taken)


def _lower(call: Call, selector: Selector, report: Report) -> Selection:
    args = call.values()
    stores = in_place.stores_of(call) if call.op.updates and not selector.is_native(call.op, args) else []
    if clone := in_place.endangered_clone(call, stores):
        why = (
            f"{call.op.name} copies its state instead of writing it in place, since {clone.name} may clone that state."
        )
        report.fallbacks.append(Note("lower", why, source_line(clone)))
        stores = []
    in_place.fix_offsets(stores)  # first, since that may change the choice
    call.node.meta["lowered_from"] = call.op.torch_op
    choice, call.node.target = selector.choice(call.op, args), selector.target(call)
    call.node.args, call.node.kwargs = call.args, {}
    candidates = tuple(impl.provider for impl in choice.candidates)
    if stores and candidates[0] != NATIVE:
        in_place.absorb(call, stores, selector.target(call, in_place=True))
    # A provider may try several kernels of its own in turn.
    within = getattr(choice.candidates[0].kernels, "passed_over", None)
    return Selection(
        node=call.op.name,
        op=call.op.name,
        provider=candidates[0] if len(candidates) == 1 else RUNTIME,
        candidates=candidates,
        passed_over=dict(choice.passed_over) | (within(args) if within else {}),
        shapes=tuple(map(shape_text, tensors_in(args))),
        source=source_line(call.node),
    )
