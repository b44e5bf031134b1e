"""A graph as plain data, which can be pickled, and holds no fake tensor."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import attrs
import torch
from torch import fx
from torch.fx.node import map_aggregate, map_arg

from opir.runtime import recipes


@attrs.frozen
class Result:
    """Stands for what an earlier line gives."""

    line: int


class Line(NamedTuple):
    """One node of a graph."""

    op: str
    name: str
    target: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    meta: Mapping[str, Any]

    def arguments(self, results: Sequence[Any]) -> Any:
        """`args` and `kwargs`, given what the earlier lines stand for."""
        return map_aggregate((self.args, self.kwargs), lambda a: results[a.line] if type(a) is Result else a)  # type: ignore[arg-type]


def lines_of(graph: fx.Graph, meta: Callable[[fx.Node], Mapping[str, Any]] = lambda _: {}) -> list[Line]:
    results: Any = {node: Result(number) for number, node in enumerate(graph.nodes)}
    return [Line(n.op, n.name, n.target, *map_arg((n.args, n.kwargs), results.get), meta(n)) for n in graph.nodes]  # type: ignore[misc,call-arg]


def in_python(module: fx.GraphModule) -> Callable[..., Any]:
    """The graph's own `forward`, which calls each node in turn."""

    def recipe() -> recipes.Call:
        named = [node for node in module.graph.nodes if node.op in ("call_module", "get_attr")]
        return _forward, (lines_of(module.graph), {node.target: getattr(module, node.target) for node in named})

    return recipes.note(module.forward, recipe)


def _forward(lines: Sequence[Line], attributes: Mapping[str, Any]) -> Callable[..., Any]:
    graph, nodes = fx.Graph(), list[fx.Node]()
    for line in lines:
        args, kwargs = line.arguments(nodes)
        nodes.append(graph.create_node(line.op, line.target, args, kwargs, name=line.name))
    module = fx.GraphModule(torch.nn.Module(), fx.Graph())
    vars(module).update(attributes)
    module.graph = graph
    return module.forward
