"""Making one change to a graph: safely, whole or not at all, and with fake values on the new nodes."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from opir import _torch
from opir.dispatch.arguments import tensors_in
from opir.distributed import sharding
from opir.errors import OpirError, PriorityFileError, UnknownNameError
from opir.ir import Reject, registry
from opir.lowering import shards
from opir.lowering.effects import Effects, function_name, storages, written
from opir.lowering.nodes import Call, described, evaluate, needs_gradient, same_shape, value, value_key
from opir.lowering.views import Sizes, is_view

_KEPT_META = ("stack_trace", "nn_module_stack", "source_fn_stack", "custom")

Vet = Callable[[Call], None]
"""Raises an `OpirError` that says why an op call had better not be made."""


@attrs.frozen
class Replace:
    """A change to a graph: `build(*args)` computes the values of `results`, which makes `covers` needless.

    `build` is plain PyTorch and ops; each node in `args` reaches it as a stand-in for that node's value. It returns one
    value, or a sequence with one for each of several results.
    """

    covers: Sequence[Node]
    results: Sequence[Node]
    build: Callable[..., Any]
    args: tuple[Any, ...]
    keep_strides: bool = True
    """False only where the rule has made sure that nothing relies on the results' strides or shared memory."""

    @property
    def covered(self) -> list[Node]:
        """`covers` and `results`, in graph order."""
        return sorted({*self.covers, *self.results})

    @property
    def inputs(self) -> list[Node]:
        found: list[Node] = []
        map_arg(self.args, found.append)
        return found


@attrs.frozen
class Applied:
    """The nodes that a change has added to a graph, and those that it has removed."""

    created: list[Node]
    erased: list[Node]

    @property
    def summary(self) -> str:
        return ", ".join(call.op.name for call in map(Call.of, self.created) if call) or "simplified"


class Editor:
    """Changes one graph. What it knows of the graph stays true only while nothing else changes that."""

    def __init__(self, graph: fx.Graph, vet: Vet | None = None) -> None:
        self.graph = graph
        self.sizes = Sizes(graph)
        self._vet = vet
        self._outputs: dict[Any, Any] = {}

    @functools.cached_property
    def effects(self) -> Effects:
        return Effects(self.graph)

    def apply(self, change: Replace, source_of: Node) -> Applied | Reject:
        """Make the change, or leave the graph as it was and say why."""
        covered, inputs = change.covered, change.inputs
        if not all(map(shards.is_ordinary, inputs)):
            return Reject("an input is a tensor subclass or is not strided")
        if obstacle := self.effects.obstacle(covered, inputs):
            return Reject(obstacle)
        if change.keep_strides and (twin := _shares_a_results_memory(change)):
            return Reject(f"{twin.name} shares its memory with the result, and is also used elsewhere")
        outcome = self.force(change, source_of)
        if isinstance(outcome, Applied):
            self.effects.follow(outcome.created, outcome.erased)
        return outcome

    def force(self, change: Replace, source_of: Node) -> Applied | Reject:
        """`apply` with no regard for effects, for a change that moves no read or write."""
        graph, covered, inputs = self.graph, change.covered, change.inputs
        readers = {reader for result in change.results for reader in result.users}.difference(covered)
        place = min([covered[-1].next, *readers])
        views: list[Node] = []
        if any(node >= place for node in inputs):
            place = covered[-1].next
            views = _followers(readers, place)
            if any(node >= place for node in inputs) or not self._can_wait(views, change):
                return Reject("one result is read before all inputs are ready")

        emitter = _Emitter(self, source_of)
        distributed = sharding.involved([value(node) for node in inputs])
        refusals = (OpirError, RuntimeError) if distributed else (OpirError,)  # DTensor refuses some views
        try:
            with graph.inserting_before(place), torch.set_grad_enabled(any(map(needs_gradient, change.results))):
                built = change.build(*_torch.tree_map_only(Node, emitter.proxy, change.args))
                built = list(built) if isinstance(built, tuple | list) else [built]
                pairs = zip(built, change.results, strict=True)
                fresh = [_like(new, value(old), change.keep_strides).node for new, old in pairs]
            for new, old in zip(fresh, change.results, strict=True):
                if needs_gradient(new) and not needs_gradient(old) and any(user in readers for user in old.users):
                    raise OpirError("a result that needs no gradient would come to require one")
            if distributed:
                shards.check_rewrite(emitter.created, fresh, change.results)
            if self._vet:
                for call in filter(None, map(Call.of, emitter.created)):
                    self._vet(call)
        except refusals as error:
            for node in reversed(emitter.created):
                graph.erase_node(node)
            if isinstance(error, UnknownNameError | PriorityFileError):  # the user's setting, and not this change
                raise
            return Reject(str(error))

        for view in views:
            place.prepend(view)
        for new, old in zip(fresh, change.results, strict=True):
            old.replace_all_uses_with(new, lambda reader: reader not in emitter.created)
            if new in emitter.created and change.keep_strides:
                new.meta[emitter.key] = value(old)  # later views of it share this storage
        erased = []
        # An unused view would keep its source in the graph, where the rule would find that again.
        remaining = _followers((user for node in covered for user in node.users), graph.output_node())
        for node in sorted({*covered, *filter(is_view, remaining), *emitter.created}, reverse=True):
            if not node.users and not (node in emitter.created and written(node)):
                graph.erase_node(node)
                erased.append(node)
        return Applied([node for node in emitter.created if node not in erased], erased)

    def _can_wait(self, readers: list[Node], change: Replace) -> bool:
        """May these readers of the results move behind the change? Views may, since they read no values."""
        # `other.reshape_as(result)` may copy `other`, which could change meanwhile.
        sources = {*change.results, *readers}
        # `result.view_as(other)` reads the shape that `other` has at that moment.
        operands = storages(node for reader in readers for node in reader.all_input_nodes)
        return (
            all(is_view(reader) and reader.args[0] in sources for reader in readers)
            and operands.isdisjoint(self.effects.reshaped)
            and {*change.inputs, *change.covered}.isdisjoint(readers)
        )

    def evaluate(self, target: Any, args: Any, kwargs: Any) -> Any:
        """An op's fake runs once for each kind of call, since layers repeat and its outputs are always new tensors."""
        if target is operator.getitem and isinstance(outputs := value(args[0]), tuple) and isinstance(args[1], int):
            return outputs[args[1]]
        if kwargs or torch.is_grad_enabled() or registry.op_of(target) is None:
            return evaluate(target, args, kwargs)
        values = map_arg(args, value)
        if not all(map(_torch.is_plain_fake, tensors_in(values))):
            return evaluate(target, args, kwargs)
        kind = target, described(values)
        if kind not in self._outputs:
            outputs = evaluate(target, args, kwargs)
            if not _torch.has_value([*tensors_in([outputs])]):  # a size that depends on data is new in each call
                return outputs
            self._outputs[kind] = outputs
        return map_aggregate(self._outputs[kind], lambda out: _torch.fake_like(out) if isinstance(out, Tensor) else out)


def _followers(nodes: Iterable[Node], end: Node) -> list[Node]:
    """The nodes and the readers of the views among them, as far as they come before `end`, in graph order."""
    found: set[Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) < end and node not in found:
            found.add(node)
            pending += node.users if is_view(node) else ()
    return sorted(found)


def _shares_a_results_memory(change: Replace) -> Node | None:
    """A covered node that would stay in the graph, and would no longer see a write into the result."""
    inner = set(change.covers).difference(change.results)
    owned = {storage for node in inner for storage in storages([node]) - storages(node.args[:1])}
    if not (memory := owned & storages(change.results)):
        return None
    inside = inner.union(change.results)
    staying = (node for node in inner if any(function_name(user) != "size" for user in node.users.keys() - inside))
    return min((node for node in staying if storages([node]) & memory), default=None)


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

    def __init__(self, editor: Editor, like: Node) -> None:
        super().__init__(editor.graph)
        self.editor = editor
        self.created: list[Node] = []
        self.key = value_key(like)
        self.meta = {key: like.meta[key] for key in _KEPT_META if key in like.meta}

    def create_arg(self, a: Any) -> Any:
        if type(a) is fx.Proxy:  # the base class tries many other types first
            return a.node
        if a is None or type(a) in (bool, int, float):
            return a
        if not isinstance(a, torch.SymInt):
            return super().create_arg(a)
        if (size := self.editor.sizes.operand(a)) is None:
            raise OpirError(f"the size {a} cannot be worked out from the graph's inputs")
        return size

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *_: Any, **__: Any) -> fx.Proxy:
        args, kwargs = map_aggregate((args, kwargs), self.create_arg)
        result = self.editor.evaluate(target, args, kwargs)
        node = self.graph.create_node(kind, target, args, kwargs)
        node.meta.update(self.meta, **{self.key: result})
        self.created.append(node)
        return self.proxy(node)
