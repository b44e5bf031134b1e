"""Distributed tensors. Their modules are slow to import, and until someone has done so there are none."""

import sys
from typing import Any

from torch import Tensor, fx


def dtensor_type() -> Any:
    return getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def awaited(value: Any) -> Any:
    """The fake that the pending result of a collective stands for. Anything else is returned as it is."""
    pending = getattr(sys.modules.get("torch.distributed._functional_collectives"), "AsyncCollectiveTensor", None)
    if type(value) is not pending:
        return value
    return value.elem.detach().requires_grad_(value.requires_grad)


def local_part(tensor: Any) -> Tensor:
    """The fake whose memory a DTensor or a pending result uses on this rank; else the tensor itself."""
    return awaited(tensor._local_tensor if type(tensor) is dtensor_type() else tensor)


def converts_dtensor(node: fx.Node) -> bool:
    """Does the node call `from_local`, `to_local` or `redistribute`? Dynamo wraps them in torch 2.11."""
    wrapped = getattr(node.target, "__name__", "") in ("prim from_local", "prim_to_local", "prim_redistribute")
    return wrapped or getattr(node.target, "__qualname__", "") == "DTensor.from_local"
