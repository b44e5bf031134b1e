"""Masks that depend on none of the graph's inputs.

While it is traced, a model cannot look at its mask, so it builds one even where eager passes `is_causal`. A mask
keeps attention off the flash kernels, which skip half of the scores and read grouped heads.
"""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg

from opir.lowering.effects import Effects, function_name, storages
from opir.lowering.nodes import tensor

_MOST_ELEMENTS = 1 << 28
_DETERMINISTIC = {
    *("arange", "ones", "zeros", "full", "new_ones", "new_zeros", "new_full", "tril", "triu"),
    *("add", "sub", "mul", "neg", "cumsum", "diff", "where", "masked_fill", "cat"),
    *("eq", "ne", "le", "lt", "ge", "gt", "and", "or", "invert", "logical_and", "logical_or", "logical_not"),
    *("getitem", "unsqueeze", "expand", "view", "reshape", "contiguous", "to", "bool"),
}


def is_causal(mask: Node, effects: Effects) -> bool:
    """Is the mask certain to let each token see itself and those before it, and no other?"""
    nodes = _constant_nodes(mask)
    if nodes is None or any(map(effects.writers.get, storages(nodes))):
        return False
    found: dict[Node, Any] = {}
    for node in nodes:
        args: Any
        args, kwargs = map_arg((node.args, node.kwargs), found.__getitem__)
        function = node.target if callable(node.target) else getattr(Tensor, node.target)
        found[node] = function(*args, **kwargs)
    made = found[mask]
    seen = torch.ones(made.shape[-2:], dtype=torch.bool, device=made.device).tril()
    if made.dtype == torch.bool:
        return bool((made == seen).all())
    return bool(torch.where(seen, made == 0, made.float() < -1e30).all())


def _constant_nodes(mask: Node) -> list[Node] | None:
    """The mask and all that it is made from, in order."""
    found, pending = set[Node](), [mask]
    while pending:
        if (node := pending.pop()) not in found:
            fake = tensor(node)
            if fake is None or (function_name(node) or "").strip("_") not in _DETERMINISTIC:
                return None
            if not isinstance(fake.numel(), int) or fake.numel() > _MOST_ELEMENTS or fake.is_meta:
                return None
            found.add(node)
            pending += node.all_input_nodes
    return sorted(found)
