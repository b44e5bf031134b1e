"""Views and sizes: which nodes only regroup a tensor, and which only read its shape."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import Node
from torch.fx.node import map_arg

from opir import _torch
from opir.distributed import sharding
from opir.lowering.canonical import canonical, written_as
from opir.lowering.effects import function_name, written
from opir.lowering.nodes import number, same_shape, tensor, value

RESHAPES = ("view", "reshape", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous")
_PARTS = ("getitem", "slice", "narrow", "expand", "expand_as", "alias", "dropout")


def _source(node: Any) -> Node | None:
    """The node's first operand, if both are tensors of one dtype on one device."""
    first = node.args[0] if isinstance(node, Node) and node.args else None
    new, old = tensor(node), tensor(first)
    return first if isinstance(first, Node) and new is not None and old is not None and _alike(new, old) else None


def _alike(new: torch.Tensor, old: torch.Tensor) -> bool:
    same_numbers = (new.dtype, new.device, new.is_neg()) == (old.dtype, old.device, old.is_neg())
    return same_numbers and (new is old or not _cuts_gradient(new))


def _cuts_gradient(view: torch.Tensor) -> bool:
    """A view made under `no_grad` says that it requires a gradient, and passes none on."""
    try:
        return view.requires_grad and view.is_leaf
    except (RuntimeError, ValueError):  # autograd cannot make the view again after a later write to its base
        return True


def is_reshape(node: Any) -> bool:
    """Does it hold its source's elements, in the same order?"""
    name = function_name(node) if isinstance(node, Node) else None
    if not (name in RESHAPES or name in _PARTS or written_as(node) == "cast") or (source := _source(node)) is None:
        return False
    if name == "getitem" and is_slicing(node) and _torch.certainly(value(node).numel() == value(source).numel()):
        return True
    return name not in _PARTS or (same_view(node, source) and (name != "dropout" or is_idle_dropout(node)))


def is_idle_dropout(node: Node) -> bool:
    """Is it a dropout that drops nothing? Its result does not say so: in place, any dropout returns its input."""
    if function_name(node) != "dropout":
        return False
    _, _, rate, training, *_ = canonical(node)
    return training is False or number(rate) == 0


def is_slicing(node: Any) -> bool:
    """Is it `source[...]` with nothing but slices, new dimensions and an ellipsis?"""
    if _source(node) is None or function_name(node) != "getitem":
        return False
    return all(part is None or part is ... or isinstance(part, slice) for part in index_of(node))


def index_of(node: Node) -> tuple[Any, ...]:
    """What stands between the brackets of `source[...]`, as a tuple."""
    return node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]


def for_each_dim(index: Sequence[Any], rank: int) -> list[Any]:
    """The index with whole slices in place of its ellipsis, or of the last dimensions if it leaves those out."""
    parts = list(index)
    gap = parts.index(...) if ... in parts else len(parts)
    parts[gap : gap + 1] = [slice(None)] * (rank - len(parts) + (... in parts))
    return parts


def permutation(node: Any) -> list[int] | None:
    """The source's dimensions in the order that the node has them, if it is a transposition."""
    return order if (order := transposed(node)) and _source(node) is not None else None


def transposed(node: Any) -> list[int] | None:
    """`permutation`, whether or not the node passes gradients on."""
    name = (node.args[1] if node.target is getattr else function_name(node)) if isinstance(node, Node) else None
    if name not in ("transpose", "permute", "t", "T", "numpy_T", "mT") or node.kwargs or not node.args:
        return None
    rank, given = value(node).dim(), _torch.tree_leaves(node.args[1:])
    if name in ("t", "T", "numpy_T"):
        return list(reversed(range(rank))) or None
    given = [-1, -2] if name == "mT" else given
    if rank == 0 or not all(isinstance(dim, int) for dim in given):
        return None
    dims = [dim % rank for dim in given]
    return dims if name == "permute" else [dims[dim == dims[0]] if dim in dims else dim for dim in range(rank)]


def is_view(node: Any) -> bool:
    return is_reshape(node) or permutation(node) is not None


def keeps_order(view: Node) -> bool:
    """Does the view have its source's elements in the same order? A transposition may move only sizes of 1."""
    moved = [dim for dim in permutation(view) or () if not _torch.certainly(value(view.args[0]).shape[dim] == 1)]
    return moved == sorted(moved)


def readers(node: Node) -> list[Node]:
    """The nodes that read it or a view of it, other than those views."""
    return [found for user in node.users for found in (readers(user) if is_view(user) else [user])]


def viewed(node: Node) -> list[Node]:
    """The nodes from `node` up to the tensor that it is a view of, that one included. Empty if it is no view."""
    first = node.args[0] if node.args else None
    if not isinstance(first, Node) or function_name(node) is None:
        return []
    # The parts of a split are picked from a tuple.
    path = [first, *first.all_input_nodes[:1]] if tensor(first) is None and function_name(first) else [first]
    new, old = value(node), tensor(path[-1])
    if old is None or not _alike(new, old) or new.requires_grad != old.requires_grad or written(node):
        return []
    if sharding.involved([old]):  # a DTensor's storage offset does not say where a view starts
        return []
    return path if _torch.storage_id(new) == _torch.storage_id(old) else []


def path_to_base(node: Node) -> list[Node]:
    """The node, and then all that `viewed` finds above it."""
    path = [node]
    while above := viewed(path[-1]):
        path += above
    return path


def memory_order(x: torch.Tensor) -> list[int]:
    """The dimensions from the outermost in memory to the innermost. Those of size 1 keep their places."""
    moving = [dim for dim, size in enumerate(x.shape) if not _torch.certainly(size == 1)]
    placed = dict(zip(moving, sorted(moving, key=lambda dim: -_torch.hint(x.stride(dim))), strict=True))
    return [placed.get(dim, dim) for dim in range(x.dim())]


def reads_only_shape(node: Node) -> bool:
    """Does it make a new tensor after the model of its one tensor operand, as `empty_like` and `new_zeros` do?"""
    named = re.fullmatch(r"new_(?!tensor)\w+|\w+_like", function_name(node) or "")
    return bool(named) and sum(tensor(source) is not None for source in node.all_input_nodes) == 1


def reads_addresses(node: Node) -> bool:
    """Does the node reach its input's memory by strides or addresses, and so perhaps beyond that input?"""
    return any(word in str(node.target) for word in ("stride", "storage", "data_ptr"))


def reads_layout(node: Node) -> bool:
    """Does the node depend on where its input's elements lie, or hand it to the caller?"""
    retypes = "view_as_complex" in str(node.target) or (function_name(node) == "view" and _source(node) is None)
    return node.op == "output" or retypes or reads_addresses(node)


def repeats_elements(x: torch.Tensor) -> bool:
    """May two of its indices stand for one element, as after `expand` or `unfold`?"""
    reach = 0
    for step, size in sorted(zip(map(_torch.hint, x.stride()), map(_torch.hint, x.shape), strict=True)):
        if size > 1 and step <= reach:
            return True
        reach += step * (size - 1)
    return False


def same_view(a: Node, b: Node) -> bool:
    """Are the two the same elements of the same memory, laid out alike?"""
    x, y = value(a), value(b)
    return (
        (_torch.storage_id(x), x.requires_grad) == (_torch.storage_id(y), y.requires_grad)
        and same_shape(x.shape, y.shape)
        and same_shape((*x.stride(), x.storage_offset()), (*y.stride(), y.storage_offset()))
    )


class Sizes:
    """Symbolic sizes as operands, worked out from a graph's inputs."""

    def __init__(self, graph: fx.Graph) -> None:
        self._graph = graph

    @functools.cached_property
    def _inputs(self) -> list[tuple[torch.SymInt, Node]]:
        inputs = self._graph.find_nodes(op="placeholder")
        return [(value(node), node) for node in inputs if isinstance(value(node), torch.SymInt)]

    def operand(self, size: Any) -> Node | int | None:
        """The size at the graph's insertion point. None if it is no sum or product of the graph's inputs."""
        if not isinstance(size, torch.SymInt):
            return size if isinstance(size, int) else None
        return _torch.rebuild_size(size, self._inputs, self._call)

    def _call(self, function: Any, *operands: Any) -> Node:
        node = self._graph.call_function(function, operands)
        node.meta["example_value"] = function(*map(value, operands))
        return node


def read_sizes_from_inputs(graph: fx.Graph) -> None:
    """Work sizes out from the graph's inputs, so that asking a tensor for its shape does not count as reading it."""
    known = Sizes(graph)
    for node in list(graph.nodes):
        name = node.args[1] if node.target is getattr else function_name(node)
        if node.target is getattr and not node.users:  # Dynamo leaves one behind for such questions as `is_meta`
            graph.erase_node(node)
            continue
        if name not in ("size", "shape", "numel", "sym_size") or tensor(node.args[0]) is None:
            continue
        sizes = value(node)
        with graph.inserting_before(node):
            built = [known.operand(size) for size in (sizes if isinstance(sizes, tuple) else (sizes,))]
        if all(size is not None for size in built):
            _substitute(node, tuple(built) if isinstance(sizes, tuple) else built[0])


def _substitute(node: Node, operand: Any) -> None:
    for reader in list(node.users):
        reader.args, reader.kwargs = map_arg((reader.args, reader.kwargs), lambda n: operand if n is node else n)
    node.graph.erase_node(node)
