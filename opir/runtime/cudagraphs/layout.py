"""What the runner must know of a function's arguments and results."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor, fx

from opir import _torch
from opir.dispatch.arguments import tensors_in
from opir.ir import Reject, registry
from opir.ir.roles import PagedWrite
from opir.lowering.effects import Effects, is_unknown, storages
from opir.lowering.nodes import tensor, value


@attrs.frozen
class Padding:
    """Where the token count stands: for each argument and result that has it, in which dimensions."""

    sizes: tuple[int, ...]
    inputs: Mapping[int, tuple[int, ...]]
    """No dimensions for an argument that is the count itself."""
    outputs: Sequence[tuple[int, ...]] | None
    """None for the first dimension of each result that has the padded size there."""


@attrs.frozen
class Layout:
    """Which of a function's arguments are weights, count tokens, or are written."""

    device: torch.device
    fixed: tuple[int, ...]
    """The arguments that are a model's own tensors. Graphs use those where they lie."""
    tokens: tuple[int, int] | None
    """The argument and the dimension that count tokens."""
    written: frozenset[int] | None
    """The arguments that the function changes, if that is known."""
    padding: Padding | None = None
    exposed: frozenset[int] | None = None
    """The arguments that an unknown op could tell from copies, if it reached them another way. None for all."""
    unknown_ops: tuple[str | None, ...] = ()


def of_arguments(args: Sequence[Any], pad_to: tuple[int, ...]) -> Layout | Reject:
    """For a plain callable: tokens are the first dimension of the first tensor, and of each that is as long."""
    tensors = {slot: arg for slot, arg in enumerate(args) if isinstance(arg, Tensor)}
    device = _one_gpu(list(tensors.values()))
    if isinstance(device, Reject):
        return device
    fixed = tuple(slot for slot, arg in tensors.items() if isinstance(arg, torch.nn.Parameter))
    batched = [slot for slot, arg in tensors.items() if slot not in fixed and arg.dim()]
    padded = {slot: (0,) for slot in batched if len(args[slot]) == len(args[batched[0]])}
    padding = Padding(pad_to, padded, None) if pad_to and batched else None
    return Layout(device, fixed, (batched[0], 0) if batched else None, None, padding)


def of_graph(graph: fx.Graph) -> Layout | Reject:
    """For a Dynamo graph: tokens are the first dynamic dimension of an argument, or else the first dimension."""
    inputs = list(graph.find_nodes(op="placeholder"))
    computed = list(tensors_in([value(node) for node in graph.nodes if node.op != "placeholder"]))
    given = list(tensors_in([value(node) for node in inputs]))
    device = _one_gpu([*given, *computed])
    if isinstance(device, Reject):
        return device
    if needs_gradient(graph):
        return Reject("the results need gradients; call under torch.no_grad()")
    if not all(_torch.has_value(value(node)) for node in graph.nodes if _reads_gpu_values(node)):
        return Reject("a size or a number depends on the values in a tensor")
    if not all(map(_torch.is_plain_fake, given)):
        return Reject("an input is a tensor subclass")
    fixed = tuple(slot for slot, node in enumerate(inputs) if _torch.is_static_input(node) and value(node).is_cuda)
    shapes = {
        slot: value(node).shape for slot, node in enumerate(inputs) if slot not in fixed and tensor(node) is not None
    }
    dims = [(slot, dim) for slot, shape in shapes.items() for dim in range(len(shape))]
    tokens = next((place for place in dims if _torch.symbols(shapes[place[0]][place[1]])), next(iter(dims), None))
    changed = set().union(*Effects(graph).writes.values())
    unknown = list(filter(is_unknown, graph.nodes))
    # A copy is as good as the original if it is only read, and only before the first unknown op.
    later = [source for node in graph.nodes if unknown and node >= unknown[0] for source in node.all_input_nodes]
    written, exposed = (
        frozenset(slot for slot, node in enumerate(inputs) if storages([node]) & memory)
        for memory in (changed, changed | storages(later) if unknown else set())
    )
    names = {_torch.op_name(node.target) for node in unknown}
    return Layout(device, fixed, tokens, written, None, exposed, tuple(names))


def needs_gradient(graph: fx.Graph) -> bool:
    computed = [node for node in graph.output_node().all_input_nodes if node.op != "placeholder"]
    return any(result.requires_grad for result in tensors_in([value(node) for node in computed]))


def padding_of(graph: fx.Graph, layout: Layout, sizes: tuple[int, ...]) -> Padding | Reject:
    """Call it after compiling, which may add guards that rule some sizes out."""
    inputs = [value(node) for node in graph.find_nodes(op="placeholder")]
    outputs = [value(node) for node in _torch.tree_leaves(graph.output_node().args)]
    count = inputs[layout.tokens[0]].shape[layout.tokens[1]] if layout.tokens else 0
    if not _torch.symbols(count):
        return Reject("the token count is not dynamic")
    called = filter(None, (registry.op_of(node.meta.get("lowered_from", node.target)) for node in graph.nodes))
    if any(isinstance(member.role, PagedWrite) for op in called for member in op._members):
        return Reject("a padding token would be written into slot 0 of a paged cache; pad slot_mapping with -1")

    def dims(item: Any) -> tuple[int, ...]:
        shape = item.shape if isinstance(item, Tensor) else (item,)
        return tuple(dim for dim, size in enumerate(shape) if _torch.symbols(size) & _torch.symbols(count))

    for item in (*inputs, *outputs):
        if not all(
            _torch.certainly((item.shape[dim] if isinstance(item, Tensor) else item) == count) for dim in dims(item)
        ):
            return Reject("a size is worked out from the token count")
    if any(dims(out) and not isinstance(out, Tensor) for out in outputs):
        return Reject("the token count is returned")
    if any(
        dims(t) and (slot in layout.fixed or not _is_dense(t)) for slot, t in enumerate(inputs) if isinstance(t, Tensor)
    ):
        return Reject("an input with a token dimension is the model's own, or is not contiguous")
    padded = {slot: dims(item) if isinstance(item, Tensor) else () for slot, item in enumerate(inputs) if dims(item)}
    return Padding(
        tuple(size for size in sizes if _torch.guards_allow(count, size)), padded, [dims(out) for out in outputs]
    )


def _is_dense(fake: Tensor) -> bool:
    """Is it contiguous, and guarded to stay so? A stride with a symbol of its own may be anything."""
    shape, strides = tuple(map(_torch.hint, fake.shape)), tuple(map(_torch.hint, fake.stride()))
    sizes = set().union(*map(_torch.symbols, fake.shape))
    return strides == torch.empty(shape, device="meta").stride() and all(
        _torch.symbols(s) <= sizes for s in fake.stride()
    )


def _reads_gpu_values(node: fx.Node) -> bool:
    """Dynamo passes a Python float as a CPU tensor, and reading that back is harmless."""
    sources = list(tensors_in([value(source) for source in node.all_input_nodes]))
    return value(node) is not None and any(source.is_cuda for source in sources)


def _one_gpu(tensors: Sequence[Tensor]) -> torch.device | Reject:
    """A single number on the CPU is no obstacle: there is a graph for each of its values."""
    devices = {t.device for t in tensors if t.is_cuda or t.dim()}
    if len(devices) != 1 or next(iter(devices)).type != "cuda":
        return Reject(f"the tensors are on {' and '.join(sorted(map(str, devices))) or 'cpu'}, and not on one GPU")
    return devices.pop()
