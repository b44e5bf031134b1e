"""Ops with hidden state: they reach the tensors in the forward context, which their schemas do not mention."""

import torch
from torch import Tensor

import opir


def reaching(tensors):
    return opir.set_forward_context([tensor for tensor in tensors if tensor.dtype != torch.float8_e4m3fn])


def _reached(like):
    # While a graph is traced, a function that is allowed in it runs on fakes.
    return [] if type(like) is not Tensor else opir.get_forward_context().metadata


@torch.library.custom_op("tests::peek", mutates_args=())
def peek(like: Tensor) -> Tensor:
    """The sum of the tensors' mean sizes."""
    return sum((tensor.detach().float().abs().mean() for tensor in _reached(like)), torch.zeros_like(like))


def _disturb(like: Tensor) -> Tensor:
    """Changes each of the tensors that it can."""
    for tensor in _reached(like):
        if tensor.requires_grad or 0 in tensor.stride():
            continue
        if not tensor.is_floating_point():
            tensor.bitwise_xor_(int(tensor.dim() == 0))
        elif tensor.shape != like.shape:
            tensor.mul_(-0.5)
    return like * 1


disturb = torch.library.custom_op("tests::disturb", _disturb, mutates_args=())
disturb_in_graph = torch.compiler.allow_in_graph(lambda like: _disturb(like))


@torch.library.custom_op("tests::keep", mutates_args=())
def keep(x: Tensor) -> Tensor:
    """Puts its argument among the tensors."""
    _reached(x).append(x)
    return x.clone()


for op in (peek, disturb, keep):
    op.register_fake(torch.empty_like)
keep.register_autograd(lambda _, gradient: gradient)
