"""The rewrite driver. A rule only decides; the driver checks that the change is safe, makes it and records it."""

import abc
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_arg

from opir import _torch
from opir.errors import OpirError
from opir.ir import Reject, sharding
from opir.lowering import shards
from opir.lowering.effects import Effects, written
from opir.lowering.nodes import Call, evaluate, same_shape, source_line, value
from opir.lowering.report import Note, Report
from opir.lowering.views import size_node

_MAX_SWEEPS = 50
_KEPT_META = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")


@attrs.frozen
class Replace:
    """`build(*args)` computes the values of `results`, which makes `covers` needless.

    `build` is plain PyTorch and ops; each node in `args` reaches it as a stand-in for that node's value. It returns
    one value, or a sequence with one for each of several results.
    """

    covers: Sequence[Node]
    results: Sequence[Node]
    build: Callable[..., Any]
    args: tuple[Any, ...]
    keep_strides: bool = True
    """False only where the rule has made sure that nothing relies on the results' strides."""


Rule = Callable[[Node], Replace | Reject | Iterator[Replace | Reject] | None]
"""Looks at one node. None is "not mine"; a `Reject` is a near miss, for the report.

A rule may also yield several answers, best first. The first change that is safe is made.
"""


class Pass(abc.ABC):
    """Changes a graph in place."""

    post_grad: ClassVar[bool] = False
    """Whether it runs on the functional ATen graph, and not on Dynamo's."""

    def __call__(self, graph: fx.Graph | fx.GraphModule, report: Report | None = None) -> None:
        module = graph if isinstance(graph, fx.GraphModule) else graph.owning_module
        self.report = Report() if report is None else report
        # Checkpointed regions and the branches of `cond` are graphs of their own.
        modules = [inner for inner in module.modules() if isinstance(inner, fx.GraphModule)] if module else []
        self.run([inner.graph for inner in modules] or [graph], self.report)  # type: ignore[list-item]
        for inner in modules:
            inner.recompile()

    @abc.abstractmethod
    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None: ...


class RewritePass(Pass):
    """Applies `rules` until none has anything left to do."""

    rules: Sequence[Rule] = ()

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        for graph in graphs:
            rewrite(graph, self.rules, report)


def rewrite(graph: fx.Graph, rules: Sequence[Rule], report: Report) -> None:
    for _ in range(_MAX_SWEEPS):
        effects, erased = Effects(graph), set[Node]()
        before, missed = len(report.rewrites), []
        for node in list(graph.nodes):
            if report.at_limit:
                return
            for rule in rules:
                verdict = None if node in erased else rule(node)
                if verdict is None:
                    continue
                applied, reasons = _first_safe(verdict, effects, node)
                notes = [Note(rule.__name__, reason, source_line(node)) for reason in reasons]
                if applied is None:
                    missed += notes
                    continue
                report.near_misses += notes
                report.record(Note(rule.__name__, applied.summary, source_line(node)))
                erased.update(applied.erased)
                effects.follow(applied.created, applied.erased)
                break
        made = report.rewrites[before:]
        if not made:
            report.near_misses += missed
            return
    names = ", ".join(sorted({note.rule for note in made}))
    raise OpirError(f"These rules still rewrite after {_MAX_SWEEPS} sweeps: {names}. Make each decline its own result.")


def _first_safe(verdict: Any, effects: Effects, node: Node) -> tuple["Applied | None", list[str]]:
    """The change that was made, and why those before it were not."""
    reasons: list[str] = []
    for option in verdict if isinstance(verdict, Iterator) else [verdict]:
        outcome = option if isinstance(option, Reject) else apply(option, effects, source_of=node)
        if not isinstance(outcome, Reject):
            return outcome, reasons
        reasons += [outcome.reason] * (outcome.reason not in reasons)
    return None, reasons


@attrs.frozen
class Applied:
    created: list[Node]
    erased: list[Node]

    @property
    def summary(self) -> str:
        return ", ".join(call.op.name for call in map(Call.of, self.created) if call) or "simplified"


def apply(change: Replace, effects: Effects | None, source_of: Node) -> Applied | Reject:
    """Make the change, or leave the graph as it was and say why."""
    graph = source_of.graph
    covered = sorted({*change.covers, *change.results})
    inputs: list[Node] = []
    map_arg(change.args, inputs.append)
    if not all(map(shards.is_ordinary, inputs)):
        return Reject("an input is a tensor subclass or is not strided")
    if obstacle := effects and effects.obstacle(covered, inputs):
        return Reject(obstacle)
    readers = [reader for result in change.results for reader in result.users if reader not in covered]
    place = min([covered[-1].next, *readers])
    if any(node >= place for node in inputs):
        return Reject("one result is read before all inputs are ready")

    emitter = _Emitter(graph, source_of)
    distributed = sharding.involved([value(node) for node in inputs])
    refusals = (OpirError, RuntimeError) if distributed else (OpirError,)  # DTensor refuses some views
    needs_gradient = any(getattr(value(result), "requires_grad", False) for result in change.results)
    try:
        with graph.inserting_before(place), torch.set_grad_enabled(needs_gradient):
            built = change.build(*_torch.tree_map_only(Node, emitter.proxy, change.args))
            built = list(built) if isinstance(built, tuple | list) else [built]
            pairs = zip(built, change.results, strict=True)
            fresh = [_like(new, value(old), change.keep_strides).node for new, old in pairs]
        if distributed:
            shards.check_rewrite(emitter.created, fresh, change.results)
    except refusals as error:
        for node in reversed(emitter.created):
            graph.erase_node(node)
        return Reject(str(error))

    for new, old in zip(fresh, change.results, strict=True):
        old.replace_all_uses_with(new, lambda reader: reader not in emitter.created)
        if new in emitter.created and change.keep_strides:
            new.meta[emitter.key] = value(old)  # later views of it share this storage
    erased = []
    for node in sorted({*covered, *emitter.created}, reverse=True):
        if not node.users and not (node in emitter.created and written(node)):
            graph.erase_node(node)
            erased.append(node)
    return Applied([node for node in emitter.created if node not in erased], erased)


def _like(new: Any, old: Any, keep_strides: bool) -> Any:
    """`new`, checked against `old` and given its strides, which later views may rely on."""
    made = value(new.node)
    if not isinstance(old, Tensor):
        return new
    if made.dtype != old.dtype or not same_shape(made.shape, old.shape):
        raise OpirError(f"it would give {made.dtype}{list(made.shape)} in place of {old.dtype}{list(old.shape)}")
    if keep_strides and not _same_strides(made, old):
        order = sorted(range(old.dim()), key=lambda dim: -_torch.hint(old.stride(dim)))
        new = new.permute(order).contiguous().permute([order.index(dim) for dim in range(old.dim())])
        if not _same_strides(value(new.node), old):
            raise OpirError("it could not keep the result's strides")
    return new


def _same_strides(a: Tensor, b: Tensor) -> bool:
    return any(_torch.hint(size) == 0 for size in a.shape) or all(
        _torch.certainly(size == 1) or _torch.hint(a.stride(dim)) == _torch.hint(b.stride(dim))
        for dim, size in enumerate(a.shape)
    )


class _Emitter(fx.proxy.GraphAppendingTracer):
    """Turns Python into nodes that carry fake values, as the nodes around them do."""

    def __init__(self, graph: fx.Graph, like: Node) -> None:
        super().__init__(graph)
        self.created: list[Node] = []
        self.key = "example_value" if "example_value" in like.meta else "val"
        self.meta = {key: like.meta[key] for key in _KEPT_META if key in like.meta}

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, torch.SymInt):
            return super().create_arg(a)
        if (size := size_node(self.graph, a)) is None:
            raise OpirError(f"the size {a} cannot be worked out from the graph's inputs")
        return size

    def create_node(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> Node:
        result = evaluate(target, args, kwargs)
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta.update(self.meta, **{self.key: result})
        self.created.append(node)
        return node
