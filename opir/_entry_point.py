"""What PyTorch loads for `torch.compile(..., backend="opir")`."""

from opir import _import, _torch

shared_backend = _import("runtime.backend").shared_backend
_torch.let_backend_register_again("opir")
