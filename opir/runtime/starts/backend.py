"""The backend behind a saved start. Beside compiling, it notes all that another process needs."""

import contextlib
import functools
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
from torch import Tensor, fx

from opir import _disk, _torch
from opir.dispatch.arguments import tensors_in
from opir.dispatch.impl import NATIVE
from opir.ir import Op, library, registry
from opir.lowering import Report, lower
from opir.lowering.effects import is_unknown
from opir.lowering.nodes import graph_modules, value
from opir.lowering.selection import Answers
from opir.runtime import cache, patched, progress, recipes, shipped
from opir.runtime.backend import Backend
from opir.runtime.cudagraphs.layout import needs_gradient
from opir.runtime.sizes import OpenGraph
from opir.runtime.starts import pickling
from opir.runtime.starts.guards import Guards, reason
from opir.runtime.starts.portraits import whole_digest

log = logging.getLogger(__name__)


@attrs.define(eq=False)
class Compiled:
    """One graph, as it was compiled here or loaded."""

    run: Callable[..., Any]
    report: Report
    guards: list[Callable[[], bool]]
    """What opir's passes have assumed."""
    pickled: Callable[[], bytes]
    """It may raise `CannotSave`."""

    def holds(self) -> bool:
        return all(guard() for guard in self.guards)


@attrs.define
class Trace:
    """What the backend has kept of Dynamo's last call of it."""

    graph_name: str
    graph: Compiled | OpenGraph
    seconds: float
    guards: Callable[[], Guards]
    """To be called after the compile. It may raise `CannotSave`."""


class Reached(BaseException):
    """The rewritten bytecode has gathered the graph's inputs, which are this exception's `args`, and done no more."""


def stop_at_graph(*inputs: Any) -> Any:
    raise Reached(*inputs)


class SavingBackend(Backend):
    """A backend that keeps its last trace in a form that can be saved."""

    saves = False
    stops = False
    """Whether Dynamo gets `stop_at_graph` in place of the compiled graph."""
    stays_open: Sequence[tuple[Tensor, int]] | None = None
    """If set, the graph is kept as it is, to be compiled by `for_sizes` with these dimensions open."""
    trace: Trace | None = None

    def __call__(self, graph: fx.GraphModule, example_inputs: Sequence[Any], **options: Any) -> Any:
        seconds, name, guards = _torch.seconds_in_dynamo(), _torch.graph_name(graph), self._observe(graph)
        made: Compiled | OpenGraph
        if self.stays_open is None:
            made = self._noted(graph, lambda: Backend.__call__(self, graph, example_inputs, **options))
        else:
            _torch.add_missing_guards()
            patched.keep_originals(graph)
            made = OpenGraph.of(graph, example_inputs, self.stays_open)
        self.trace = Trace(name, made, seconds, guards)
        return stop_at_graph if self.stops or isinstance(made, OpenGraph) else made.run

    def _observe(self, graph: fx.GraphModule) -> Callable[[], Guards]:
        found: list[Any] = [_torch.CannotSave("Dynamo has made no guards")]
        foreign = None
        try:
            if self.saves:
                _refuse_unguarded(graph)
                foreign = _checked_foreign_ops(graph)
        except Exception as error:
            found.append(_torch.CannotSave(reason(error)))

        def take(questions: Callable[[], _torch.Questions], given: dict[str, Any]) -> None:
            try:
                found.append((asked := questions(), Guards.observed(asked, given)))
            except Exception as error:
                log.debug("The guards cannot be saved.", exc_info=True)
                found.append(_torch.CannotSave(reason(error)))

        def finished() -> Guards:
            if isinstance(found[-1], Exception):
                raise _torch.CannotSave(str(found[-1]))
            asked, guards = found.pop()
            guards.add_sizes(asked)
            guards.foreign_ops.update(foreign or {})
            return guards  # type: ignore[no-any-return]

        if foreign is not None:
            _torch.on_guards(take)
        return finished

    @_torch.marked_as_compiling()
    def for_sizes(self, graph: OpenGraph, inputs: Sequence[Any], mode: str | None) -> tuple[Compiled, Any, str]:
        """Compile it for these inputs. With that come the places of those that it takes, and its guard on the size."""
        began, sizing = time.perf_counter(), _torch.Sizing()
        with sizing.compiling():
            sized = graph.sized(inputs, sizing)
            seconds = time.perf_counter() - began
            with _torch.alignment_checked(sized.module.graph):
                made = self._noted(
                    sized.module, lambda: self._lower_and_compile(sized.module, sized.inputs, mode, None)
                )
        made.report.seconds["trace"] = seconds
        return made, sized.places, "True" if sized.size is None else sizing.guard_on(sized.size)

    def _noted(self, graph: fx.GraphModule, compile: Callable[[], Callable[..., Any]]) -> Compiled:
        noted = recipes.Recipes() if self.saves and not needs_gradient(graph.graph) else None
        priorities = self._priorities.in_force()
        foreign: Mapping[str, str] = {}
        with contextlib.suppress(Exception):  # `_observe` reports it
            foreign = _foreign_ops(graph) if noted else {}
        with recipes.noting(noted), _torch.sound_cache_keys(foreign) if noted else contextlib.nullcontext():
            run = compile()
        report, guards = self.reports[-1], _torch.added_guards()
        nodes = _nodes(graph)
        with recipes.noting(noted):
            for node in nodes:
                if "lowered_from" in node.meta and _is_visible_native(node.target):
                    op = registry.op_of(node.meta["lowered_from"])
                    recipes.note(node.target, functools.partial(_native_recipe, op))
        lowered = [
            (n.target, n.meta[lower.SELECTION])
            for n in nodes
            if library.lowered_as(n.target) and lower.SELECTION in n.meta
        ]
        orders = {op: text for guard in guards if isinstance(guard, Answers) for op, text in guard.orders.items()}
        supported = {op: _supported(op, priorities) for op in orders}

        @functools.cache
        def pickled() -> bytes:
            if noted is None:
                raise _torch.CannotSave("its results need gradients; call it under torch.no_grad()")
            # In this order, since Inductor's code needs the lowered ops.
            body = pickling.dumps((lowered, run, noted.effects), noted, {"report": report, "config": self.config})
            noted.parts.clear()
            return pickling.dumps((orders, supported, attrs.evolve(report, saved_start=""), body))

        return Compiled(run, report, guards, pickled)

    def load(self, data: bytes) -> Compiled:
        """As if it had been compiled now. If this raises, nothing is reported or counted."""
        began, priorities = time.perf_counter(), self._priorities.in_force()
        progress.phase("loading")
        orders, supported, report, body = pickling.loads(data)
        guard = Answers(self._priorities, orders, every_definition=True)
        for op in orders:
            if orders[op] != op.order(priorities).text or supported[op] != _supported(op, priorities):
                raise LookupError(f"{op.name} has other providers here")
        outside = {"report": report, "config": self.config, pickling.PRIORITIES: priorities}

        def unpickle() -> Any:
            shipped.unpack(_disk.root(self.config.cache_dir))
            return pickling.loads(body, outside)

        lowered, run, effects = cache.compile_in(self.config.cache_dir, unpickle)
        for target, place in lowered:
            lower.watch(target, report, place)
        for effect, args in effects:
            effect(*args)
        report.seconds = {"load": time.perf_counter() - began}
        self.reports.append(report)
        return Compiled(run, report, [guard], lambda: data)


def _is_visible_native(target: Any) -> bool:
    """Inductor traces through such an op, but a piece that runs eagerly calls it, and no other process has it."""
    is_opirs = (_torch.op_name(target) or "").startswith("opir::")
    return is_opirs and not library.lowered_as(target) and not registry.op_of(target)


def _native_recipe(op: Op) -> recipes.Call:
    return _native, (op,)


def _native(op: Op) -> Callable[..., Any]:
    return lambda *args: op.impls[NATIVE].runner(args)(args)


def _supported(op: Op, priorities: Any) -> list[bool]:
    return [impl.supported for impl in op.order(priorities).impls]


def _nodes(module: fx.GraphModule) -> list[fx.Node]:
    return [node for part in graph_modules(module) for node in part.graph.nodes]


def _foreign_ops(module: fx.GraphModule, in_fakes: set[str] | None = None) -> Mapping[str, str]:
    """A digest for each of users' torch ops. Those that their fakes refer to are added to `in_fakes`."""
    names = {name for node in _nodes(module) if is_unknown(node) and (name := _torch.op_name(node.target))}
    return {name: whole_digest(*_torch.what_is_compiled_of(name), ops=in_fakes) for name in sorted(names)}


def _checked_foreign_ops(module: fx.GraphModule) -> Mapping[str, str]:
    """`_foreign_ops`, or `CannotSave` if the compiler runs code of theirs that the digests do not cover."""
    in_fakes: set[str] = set()
    digests = _foreign_ops(module, in_fakes)
    for name in sorted({*digests, *in_fakes}):
        if clause := _torch.hidden_code(name):
            raise _torch.CannotSave(clause)
    return digests


def _refuse_unguarded(module: fx.GraphModule) -> None:
    """Raise `CannotSave` if the graph has data or code whose change neither a guard nor a digest would show."""
    for node in _nodes(module):
        if node.op == "get_attr":
            if not isinstance(getattr(node.graph.owning_module, str(node.target), None), fx.GraphModule):
                raise _torch.CannotSave("its graph holds a tensor as a constant")
        elif is_unknown(node):
            if not (name := _torch.op_name(node.target)):
                raise _torch.CannotSave(f"its graph calls {node.name}, whose code Dynamo has not traced")
            if _torch.are_constants(tensors_in([*map(value, node.all_input_nodes)])):
                raise _torch.CannotSave(f"the compiler runs {name} on constants")
