"""Users' passes: those that are registered for every compile, and running them among opir's own."""

from collections.abc import Sequence
from typing import Any

from torch import SymBool, SymFloat, SymInt, Tensor, fx
from torch.fx import Node
from torch.fx.node import map_arg

from opir import _torch
from opir.dispatch import plugins
from opir.errors import ArgumentError, OpirError, RegistrationError
from opir.ir import Op, library, registry
from opir.lowering.nodes import attribute, call_target, described, source_line, value
from opir.lowering.report import Note, Report
from opir.lowering.rewrite import Pass, RewritePass

_REGISTERED: list[Pass] = []
_SIZED = (Tensor, SymInt, SymFloat, SymBool)


def register_pass(graph_pass: Pass) -> None:
    """Run a pass in every compile from now on: after lifting, and before those in `PassConfig.extra_passes`."""
    if why := against_pass(graph_pass):
        raise RegistrationError(f"register_pass was given {why}")
    if any(graph_pass is other for other in _REGISTERED):
        raise RegistrationError(f"This {type(graph_pass).__name__} is already registered. Register a pass once.")

    def remove() -> None:
        _REGISTERED[:] = [other for other in _REGISTERED if other is not graph_pass]
        registry.note_rewrite(graph_pass)

    _REGISTERED.append(graph_pass)
    registry.note_rewrite(graph_pass)
    plugins.undo_on_failure(remove)


def registered_passes() -> tuple[Pass, ...]:
    plugins.load_installed()  # nothing names a plugin that brings a pass
    return tuple(_REGISTERED)


def checked_passes(given: Sequence[Pass]) -> tuple[Pass, ...]:
    if not isinstance(given, list | tuple):
        raise ArgumentError(f"PassConfig: extra_passes is {given!r}. Pass a list, such as [MyPass()].")
    if why := next(filter(None, map(against_pass, given)), None):
        raise ArgumentError(f"PassConfig: extra_passes holds {why}")
    return tuple(given)


def against_pass(given: Any) -> str | None:
    """What `given` is and what to do about it, unless the backend can run it."""
    if isinstance(given, type) and issubclass(given, Pass):
        return f"the class {given.__name__}. Pass an instance: {given.__name__}()."
    if not isinstance(given, Pass):
        return f"{given!r}, which is not a pass. Pass an instance of a subclass of opir.lowering.RewritePass or Pass."
    if given.post_grad:
        return (
            f"a {type(given).__name__}, whose post_grad is True. Such a pass would run behind Inductor's cache, which "
            "cannot tell when it has changed. Write it for Dynamo's graph, or give Inductor a CustomGraphPass with "
            "a uuid, in options={'post_grad_custom_post_pass': ...}."
        )
    return None


class ExtraPasses(Pass):
    """Runs users' passes. One that edits the graph by hand and records nothing counts as one rewrite."""

    def __init__(self, passes: Sequence[Pass]) -> None:
        self._passes = passes

    def run(self, graphs: Sequence[fx.Graph], report: Report) -> None:
        for graph_pass in self._passes:
            if report.at_limit:
                return
            with report.timing(type(graph_pass).__name__):
                if type(graph_pass).run is RewritePass.run:  # the driver records its changes and keeps the values
                    graph_pass(graphs[0], report)
                else:
                    _run_and_mend(graph_pass, graphs, report)


def _calls(graphs: Sequence[fx.Graph]) -> dict[Node, Any]:
    return {node: described((node.target, node.args, node.kwargs)) for graph in graphs for node in graph.nodes}


def _run_and_mend(graph_pass: Pass, graphs: Sequence[fx.Graph], report: Report) -> None:
    name, before, recorded = type(graph_pass).__name__, _calls(graphs), len(report.rewrites)
    graph_pass(graphs[0], report)
    after = _calls(graphs)
    edited = [node for node, call in after.items() if before.get(node) != call]
    try:
        for graph in graphs:
            graph.lint()
            _renew_values(graph, set(edited))
    except Exception as error:  # a call that a user wrote may fail in any way
        raise OpirError(f"The pass {name} left a graph that cannot run: {error}") from error
    if len(report.rewrites) == recorded and (edited or list(before) != list(after)):
        source = next((source_line(node) for node in edited if node.meta.get("stack_trace")), "")
        report.record(Note(name, "edited the graph", source))


def _renew_values(graph: fx.Graph, stale: set[Node]) -> None:
    """Work out the example values of the `stale` nodes, and of the nodes that those affect. Later passes need them."""
    examples = [value(node) for node in graph.nodes]
    with _torch.following_modes() as follow:
        for node in graph.nodes:
            if follow(node) or node not in stale or node.op in ("placeholder", "output"):
                continue
            # Each evaluation would invent a new symbol for a size that depends on data.
            if not _torch.has_value([v for v in _torch.tree_leaves(value(node)) if isinstance(v, _SIZED)]):
                continue
            inputs, new = [value(source) for source in node.all_input_nodes], _evaluated(node, examples)
            if described((inputs, new)) != described((inputs, value(node))):
                node.meta["example_value"] = new
                stale.update(node.users)


def _evaluated(node: Node, examples: list[Any]) -> Any:
    if node.op == "get_attr" and isinstance(attribute(node), fx.GraphModule):
        return None
    if node.op in ("get_attr", "call_module"):
        raise OpirError(f"{node.name} uses an attribute that Dynamo does not know. Compute it with function calls.")
    if isinstance(op := node.target, Op):  # graphs hold an op as its torch op
        node.args, node.kwargs = op.signature.bind(*node.args, **node.kwargs), {}
        node.target = library.torch_op_for(op, map_arg(node.args, value))
    args, kwargs = map_arg((node.args, node.kwargs), value)
    with _torch.faking(examples):  # the graph's own mode, even for a call that takes no tensor
        return call_target(node.target, args, kwargs)
