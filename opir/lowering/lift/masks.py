"""Masks that depend on none of the graph's inputs.

While it is traced, a model cannot look at its mask, so it builds one even where eager passes `is_causal`. A mask
keeps attention off the flash kernels, which skip half of the scores and read grouped heads.
"""

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from opir.lowering.effects import Effects, function_name, storages
from opir.lowering.nodes import call_target, tensor, value
from opir.lowering.views import for_each_dim, index_of, is_slicing

_FILLS: dict[str, Any] = {"ones": 1, "zeros": 0, "full": None, "new_ones": 1, "new_zeros": 0, "new_full": None}
_MONOTONIC = {"add", "sub", "neg", "le", "lt", "ge", "gt", "where", "masked_fill"}
_ELEMENTWISE = {*_MONOTONIC, "mul", "eq", "ne", "and", "or", "invert", "to", "bool"}
_ELEMENTWISE |= {"logical_and", "logical_or", "logical_not"}
_VIEWS = {"getitem", "unsqueeze", "expand", "view", "reshape", "contiguous"}
_DETERMINISTIC = {*_FILLS, *_ELEMENTWISE, *_VIEWS, "arange", "tril", "triu", "cumsum", "diff", "cat"}
_SCANS = (torch.cummin, torch.cummax)
_SPARE_ELEMENTS = 1 << 16

Bounds = list[Tensor]
"""A matrix's least and greatest values, or one tensor where those are the same.

Each has a row for each token and two columns: one for the keys up to that token, and one for the keys after it.
"""


class _Unproven(Exception):
    """The mask is made in a way that its bounds cannot follow."""


def is_causal(mask: Node, effects: Effects) -> bool:
    """Is the square mask certain to let each token see itself and those before it, and no other?"""
    nodes = _constant_nodes(mask)
    if nodes is None or any(effects.writers.get(memory) or memory in effects.lasting for memory in storages(nodes)):
        return False
    try:
        ends = _Proof(mask, value(mask).shape[-1]).bounds(mask)
    except _Unproven:
        return False
    for end in ends:
        end = end.expand(*value(mask).shape[:-1], 2)
        seen, hidden = end[..., 0], end[..., :-1, 1]
        right = (seen, ~hidden) if end.dtype == torch.bool else (seen == 0, hidden.float() < -1e30)
        if not all(part.all() for part in right):
            return False
    return True


def _name(node: Node) -> str:
    return (function_name(node) or "").strip("_")


def _constant_nodes(mask: Node) -> list[Node] | None:
    """The mask and all that it is made from, in order."""
    found, pending = set[Node](), [mask]
    while pending:
        if (node := pending.pop()) not in found:
            fake = tensor(node)
            if fake is None or _name(node) not in _DETERMINISTIC or not isinstance(fake.numel(), int):
                return None
            if fake.is_meta or fake.is_complex() or fake.numel() == 0:
                return None
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)


def _call(node: Node, operands: dict[Node, Tensor]) -> Tensor:
    return call_target(node.target, *map_arg((node.args, node.kwargs), operands.__getitem__))


def _is_matrix(node: Node) -> bool:
    return value(node).dim() > 1 and min(value(node).shape[-2:]) > 1


class _Proof:
    """Computes the vectors that a mask is made from, and only bounds for its matrices. So its cost is linear."""

    def __init__(self, mask: Node, tokens: int) -> None:
        """The bounds are for the first `tokens` rows and columns of each matrix."""
        self.tokens = tokens
        matrices, exact = set[Node](), set[Node]()
        (matrices if _is_matrix(mask) else exact).add(mask)
        for node in reversed(_constant_nodes(mask) or []):
            for source in node.all_input_nodes:
                if node in matrices and _is_matrix(source):
                    matrices.add(source)
                if node in exact or not _is_matrix(source):
                    exact.add(source)
        if any(value(node).numel() > 4 * value(mask).shape[:-1].numel() + _SPARE_ELEMENTS for node in exact):
            raise _Unproven
        self.exact: dict[Node, Tensor] = {}
        self.matrices: dict[Node, Bounds] = {}
        for node in sorted(exact):
            self.exact[node] = _call(node, self.exact)
        for node in sorted(matrices):
            self.matrices[node] = self._matrix(node)

    def bounds(self, node: Node) -> Bounds:
        if node in self.matrices:
            return self.matrices[node]
        vector = self.exact[node]
        if vector.dim() == 0 or vector.shape[-1] == 1:
            return [vector[..., : self.tokens, :] if vector.dim() > 1 else vector]
        if vector.shape[-1] < self.tokens:
            raise _Unproven
        keys = vector.reshape(*vector.shape[:-2], -1)[..., : self.tokens]
        scans = [(scan(keys, -1)[0], scan(keys.flip(-1), -1)[0].flip(-1).roll(-1, -1)) for scan in _SCANS]
        return _extremes([torch.stack(pair, -1) for pair in scans])

    def _matrix(self, node: Node) -> Bounds:
        name, fake = _name(node), value(node)
        if min(fake.shape[-2:]) < self.tokens:
            raise _Unproven
        if name in _FILLS:
            fill: Any = _FILLS[name]
            if fill is None:
                fill = node.kwargs["fill_value"] if "fill_value" in node.kwargs else node.args[-1]
            fill = self.exact.get(fill, fill)
            ends = [torch.full((), fill, dtype=fake.dtype, device=fake.device)]
        elif name in _ELEMENTWISE:
            ends = self._elementwise(node)
        elif name in ("tril", "triu") and node.args:
            ends = self._triangle(node)
        elif name in _VIEWS and node.args:
            ends = self._view(node)
        else:
            raise _Unproven
        return [end.expand(*fake.shape[:-2], self.tokens, 2) for end in ends]

    def _elementwise(self, node: Node) -> Bounds:
        """Booleans have no values between their bounds, and a monotonic function has its extremes at the bounds."""
        operands = {source: self.bounds(source) for source in node.all_input_nodes}
        ranging = [ends[0] for ends in operands.values() if len(ends) > 1 and ends[0].dtype != torch.bool]
        # Narrow integers wrap around.
        if ranging and (_name(node) not in _MONOTONIC or any(end.itemsize < 4 for end in ranging)):
            raise _Unproven
        corners = itertools.product(*operands.values())
        return _extremes([_call(node, dict(zip(operands, corner, strict=True))) for corner in corners])

    def _triangle(self, node: Node) -> Bounds:
        """`tril` or `triu`."""
        source: Any = node.args[0]
        diagonal = node.args[1] if len(node.args) > 1 else node.kwargs.get("diagonal", 0)
        if not isinstance(diagonal, int):
            raise _Unproven
        row = torch.arange(self.tokens, device=value(node).device)
        # Bounds on the column minus the row.
        offsets = torch.stack([-row, row * 0 + 1], -1), torch.stack([row * 0, self.tokens - 1 - row], -1)
        kept = [offset <= diagonal if _name(node) == "tril" else offset >= diagonal for offset in offsets]
        return _extremes([end.where(keep, end.new_zeros(())) for end in self.bounds(source) for keep in kept])

    def _view(self, node: Node) -> Bounds:
        """A broadcast, a regrouping of the leading dimensions, or a square on the diagonal."""
        source: Any = node.args[0]
        new, old = value(node), value(source)
        if _name(node) == "expand":
            return self.bounds(source)
        if not _is_matrix(source) or new.dtype != old.dtype or new.shape[:-2].numel() != old.shape[:-2].numel():
            raise _Unproven
        if _name(node) != "getitem" and new.shape[-2:] != old.shape[-2:]:
            raise _Unproven
        start = _diagonal_start(node) if _name(node) == "getitem" else 0
        # The keys before the square only widen its bounds.
        proof = _Proof(source, start + self.tokens) if start else self
        return [end[..., start:, :].reshape(*new.shape[:-2], self.tokens, 2) for end in proof.bounds(source)]


def _diagonal_start(node: Node) -> int:
    """The first row of a slice of a matrix, which must also be its first column."""
    if not is_slicing(node) or len(node.all_input_nodes) > 1:
        raise _Unproven
    shape = value(node.all_input_nodes[0]).shape
    parts = for_each_dim([part for part in index_of(node) if part is not None], len(shape))
    rows, columns = (range(size)[part] for size, part in zip(shape[-2:], parts[-2:], strict=True))
    if (rows.start, rows.step, columns.step) != (columns.start, 1, 1):
        raise _Unproven
    return rows.start


def _extremes(candidates: list[Tensor]) -> Bounds:
    if len(candidates) == 1:
        return candidates
    stacked = torch.stack(torch.broadcast_tensors(*candidates))
    least, greatest = stacked.amin(0), stacked.amax(0)
    same = least == greatest
    same[..., -1, 1] = True  # the last token has no keys after it
    return [least] if same.all() else [least, greatest]
