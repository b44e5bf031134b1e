"""Lowering: each op node is pointed at the provider that will serve it."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor, fx

from opir import _torch
from opir.errors import OpirError
from opir.ir import Op, Reject, library
from opir.ir.composition import op_of, recipe_of
from opir.ir.dispatch import Choice
from opir.ir.impl import NATIVE
from opir.ir.recipe import Recipe
from opir.ir.signature import Args, tensors_in
from opir.ir.state import STATE, UNSET, Priorities, stack
from opir.lowering.nodes import Call, source_line, tensor
from opir.lowering.report import RUNTIME, Note, Report, Selection
from opir.lowering.rewrite import Pass, Replace, apply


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
        selector = _Selector(priorities)
        parts = [part for call in calls for part in _divided(call, selector, report)]
        self._guard(call.op for call in (*calls, *parts))
        report.select([_lower(call, selector) for call in parts])

    def _priorities(self) -> Priorities:
        ambient = self._kept if STATE.priorities is UNSET and self._kept else STATE.priorities
        return ambient if self._base is UNSET else stack(*self._base.layers, *ambient.layers)

    def _guard(self, ops: Iterable[Op]) -> None:
        compiled = [(op, op.order(self._priorities())) for op in dict.fromkeys(ops)]

        def unchanged() -> bool:
            priorities = self._priorities()
            return all(order.text == op.order(priorities).text for op, order in compiled)

        if compiled:
            _torch.add_guard(unchanged, "opir: the priority of an op changed")


class _Selector:
    """Selects once for each kind of call: layers repeat, and so does the answer."""

    def __init__(self, priorities: Priorities) -> None:
        self.priorities = priorities
        self._choices: dict[Any, Choice] = {}
        self._targets: dict[Any, Any] = {}

    def choice(self, op: Op, args: Args) -> Choice:
        if (kind := _kind(op, args)) not in self._choices:
            self._choices[kind] = library.select_while_tracing(op.order(self.priorities), args)
        return self._choices[kind]

    def is_native(self, op: Op, args: Args) -> bool:
        return self.choice(op, args).candidates[0].provider == NATIVE

    def target(self, op: Op, args: Args) -> Any:
        if (kind := _kind(op, args)) not in self._targets:
            self._targets[kind] = library.lowered_op(op.order(self.priorities), self.choice(op, args), args)
        return self._targets[kind]


def _divided(call: Call, selector: _Selector, report: Report) -> list[Call]:
    """`call`, or the largest parts of it that kernels take, if it is a fused op that none takes whole."""
    op, args = call.op, call.values()
    if not op.order(selector.priorities).divisible or not selector.is_native(op, args):
        return [call]
    recipe = recipe_of(op)
    groups = next((groups for groups in recipe.groupings() if _kernels_take(recipe, groups, args, selector)), None)
    if groups is None:
        return [call]

    def emit(part: Recipe, part_args: Args) -> Any:
        result = op_of(part).torch_op(*part_args)
        return result if op_of(part).signature.returns_tuple else [result]

    outputs = [(number, node) for number, node in call.outputs() if node.users and tensor(node) is not None]

    def build(*given: Any) -> list[Any]:
        made = recipe.run(given, emit, groups)
        return [made[number] for number, _ in outputs]

    source, covers = source_line(call.node), [call.node, *(node for _, node in call.outputs())]
    done = apply(Replace(covers, [node for _, node in outputs], build, call.args), None, call.node)
    if isinstance(done, Reject):
        raise OpirError(f"No provider takes {op.name} whole, and it cannot be divided: {done.reason}.")
    reasons = "; ".join(f"{provider}: {reason}" for provider, reason in selector.choice(op, args).passed_over)
    report.near_misses.append(Note("lower", f"{op.name} runs as {done.summary} ({reasons})", source))
    return [part for part in map(Call.of, done.created) if part]


def _kernels_take(recipe: Recipe, groups: Sequence[tuple[int, ...]], args: Args, selector: _Selector) -> bool:
    """Does a provider other than native take each group of several members, and at least one group?"""
    taken: list[tuple[bool, bool]] = []

    def try_part(part: Recipe, part_args: Args) -> Sequence[Any]:
        op = op_of(part)
        taken.append((not selector.is_native(op, part_args), len(part.members) == 1))
        with _torch.faking(part_args):
            return op.signature.unpack(op.fake(part_args))

    recipe.run(args, try_part, groups)
    return any(kernel for kernel, _ in taken) and all(kernel or alone for kernel, alone in taken)


def _lower(call: Call, selector: _Selector) -> Selection:
    args = call.values()
    call.node.meta["lowered_from"] = call.op.torch_op
    choice, call.node.target = selector.choice(call.op, args), selector.target(call.op, args)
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


def _kind(op: Op, args: Args) -> tuple[Op, str]:
    def facts(t: Tensor) -> tuple[Any, ...]:
        return t.shape, t.stride(), t.storage_offset(), t.dtype, t.device, t.requires_grad

    return op, repr(_torch.tree_map_only(Tensor, facts, args))
