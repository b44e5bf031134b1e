"""Taking writes to temporaries out of the graph: a step in place, such as `weights /= total`, or filling a new tensor.

Patterns have no writes, so this lets one spelling serve with them and without.
"""

import collections
import math
import operator
from typing import Any, cast

from torch import fx
from torch.fx import Node

from opir import _torch
from opir.dispatch.arguments import tensors_in
from opir.lowering.effects import Effects, function_name, storages, written
from opir.lowering.nodes import Call, evaluate, needs_gradient, same_shape, source_line, tensor, value, value_key
from opir.lowering.report import Note, Report
from opir.lowering.views import Sizes, reads_addresses

_OUT_OF_PLACE: dict[Any, Any] = {operator.imul: operator.mul, operator.itruediv: operator.truediv}
_OUT_OF_PLACE |= {f"{name}_": name for name in ("mul", "div", "scatter")}
_BLANKS = ("zeros", "empty", "zeros_like", "empty_like", "new_zeros", "new_empty")


def take_out_of_place(graph: fx.Graph, report: Report) -> None:
    """Give each such step a result of its own, which the later readers of its tensor then take."""
    steps = [node for node in graph.nodes if node.op.startswith("call_") and node.target in _OUT_OF_PLACE]
    if not steps:
        return
    effects = Effects(graph)
    holders: dict[int, collections.deque[Node]] = collections.defaultdict(collections.deque)
    for node in graph.nodes:
        for memory in storages([node] if tensor(node) is not None else []):
            holders[memory].append(node)
    for step in steps:
        target: Any = step.args[0]
        if report.at_limit or not _is_temporary(target, step, effects):
            continue
        # A node between these two that holds the memory is a view, through which the write would show.
        held = holders[_torch.storage_id(value(target))]
        if len(held) > 1 and held[0] is target and held[1] is step and _gives_the_same(step):
            report.record(Note("out_of_place", f"{function_name(step)} of a temporary", source_line(step)))
            _detach(target, step)
            held.popleft()
            effects.follow([step], [step])


def drop_fills(graph: fx.Graph, report: Report) -> None:
    """`out = zeros_like(x); out[:, 0] = y` is a reshape of `y` if that fills all of `out`, as in a loop of one turn."""
    fills = [node for node in graph.find_nodes(op="call_function", target=operator.setitem) if _fills_a_blank(node)]
    effects: Any = Effects(graph) if fills else None
    for fill in fills:
        blank, _, source = cast(tuple[Node, Any, Node], fill.args)
        if report.at_limit or len(source.users) > 1 or storages([blank]) & effects.reshaped:
            continue
        if not _is_temporary(source, fill, effects) or len(_producer(source).users) > 1:
            continue
        if _a_view_would_show(blank, source, fill, effects):
            continue
        with graph.inserting_before(fill):
            sizes = [Sizes(graph).operand(size) for size in value(blank).shape]
            if any(size is None for size in sizes):
                continue
            reshaped = graph.call_method("reshape", (source, *sizes))
        reshaped.meta.update(blank.meta)
        # The two now share their memory, and later passes must see a write to one in the other.
        _revalue(source, evaluate("view", (blank, tuple(value(source).shape)), {}))
        report.record(Note("out_of_place", "a write that fills a new tensor", source_line(fill)))
        effects.follow([], [fill])
        graph.erase_node(fill)
        blank.replace_all_uses_with(reshaped)
        graph.erase_node(blank)


def _fills_a_blank(write: Any) -> bool:
    """Does it write every element of a new tensor, which nothing has seen yet, from one that is laid out alike?"""
    blank, index, source = write.args
    new, given = tensor(blank), tensor(source)
    if new is None or given is None or function_name(blank) not in _BLANKS or written(blank) or write.users:
        return False
    if source is blank or blank.kwargs.get("pin_memory"):
        return False
    parts = index if isinstance(index, tuple) else (index,)
    if min(blank.users) is not write or not all(type(part) is int or part in (..., slice(None)) for part in parts):
        return False
    filled = evaluate(operator.getitem, (blank, index), {})
    return (
        same_shape((new.numel(), *filled.shape), (given.numel(), *given.shape))
        and (new.dtype, new.device) == (given.dtype, given.device)
        and new.dim() > 0
        and all(_torch.is_plain_fake(fake) and _is_dense(fake) for fake in (new, given))
    )


def _a_view_would_show(blank: Node, source: Node, fill: Node, effects: Effects) -> bool:
    """Autograd refuses some writes to a view, by the modes in which that and its base were made."""
    start = min(blank, _producer(source))
    switches = [switch for switch in effects.switches if switch > start]
    returned = [node for node in fill.graph.output_node().all_input_nodes if storages([node]) & storages([blank])]
    return any(switch < fill or returned for switch in switches) or any(value(n) is value(blank) for n in returned)


def _is_dense(x: Any) -> bool:
    steps = [math.prod(x.shape[dim + 1 :]) for dim in range(x.dim())]
    pairs = zip(x.shape, x.stride(), steps, strict=True)
    return all(_torch.certainly(size == 1) or _torch.certainly(own == step) for size, own, step in pairs)


def _producer(target: Node) -> Any:
    """The call that makes `target`, alone or as one of several results."""
    is_part = target.target is operator.getitem and isinstance(value(target.args[0]), tuple)
    return target.args[0] if is_part else target


def _is_temporary(target: Any, step: Node, effects: Effects) -> bool:
    """Is it new memory, which nothing outside the graph or in autograd has seen by `step`?"""
    if tensor(target) is None:
        return False
    producer, memory = _producer(target), storages([target])
    if not (function_name(producer) or Call.of(producer)) or written(producer):
        return False
    earlier = [user for user in target.users if user < step]
    # Outside training, dropout returns its input, though the example value is a copy.
    if memory & storages(earlier) or any("dropout" in (function_name(node) or "") for node in (producer, *earlier)):
        return False
    # A nested tensor or a subclass may share the memory, and its example value would not show that.
    if not all(map(_torch.is_plain_fake, tensors_in([value(node) for node in (*earlier, *producer.all_input_nodes)]))):
        return False
    if memory & storages(producer.all_input_nodes) or memory & effects.reshaped:
        return False
    if any(effects.lasting.get(storage, step) < step for storage in memory) or any(map(reads_addresses, target.users)):
        return False
    # A part that is picked again later would be the written tensor.
    if producer is not target and any(user > step for user in producer.users):
        return False
    tensors = [fake for fake in map(tensor, (step, *step.all_input_nodes)) if fake is not None]
    plain = all(_torch.is_plain_fake(fake) and _torch.known_values(fake) is None for fake in tensors)
    return plain and not any(map(needs_gradient, (step, *step.all_input_nodes, *target.users)))


def _gives_the_same(step: Node) -> bool:
    """Out of place, a call may promote its dtype, or lay its result out as another operand is."""
    old, new = value(step), evaluate(_OUT_OF_PLACE[step.target], step.args, step.kwargs)
    if (old.dtype, old.device) != (new.dtype, new.device) or not same_shape(old.shape, new.shape):
        return False
    return same_shape((*old.stride(), old.storage_offset()), (*new.stride(), new.storage_offset()))


def _detach(target: Node, step: Node) -> None:
    """The step keeps the example value, whose memory later views share, and `target` gets a new one."""
    _revalue(target, _torch.fake_like(value(target)))
    step.target = _OUT_OF_PLACE[step.target]
    target.replace_all_uses_with(step, lambda reader: reader > step)


def _revalue(target: Node, new: Any) -> None:
    old, producer = value(target), _producer(target)
    target.meta[value_key(target)] = new
    if producer is not target:
        parts = value(producer)
        producer.meta[value_key(producer)] = tuple(new if storages([p]) == storages([old]) else p for p in parts)
