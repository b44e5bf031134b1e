"""The skeleton of masked attention for many tokens, block by block. Which calls it takes, and their plan."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from opir import _torch
from opir.dispatch.arguments import Args, tensors_in
from opir.dispatch.impl import Verdict
from opir.ir import Attention, Op, Reject
from opir.ir.operands import Decline
from opir.providers.skeletons.attention import AttentionCall, BareDecodeKernels, attention_form, broadcast_strides
from opir.providers.skeletons.flow import Flow
from opir.providers.skeletons.plan import KernelArguments

MAX_HEAD_SIZE = 256


@attrs.frozen
class BlocksProgram:
    """What the kernels are specialised on. No length is among it."""

    dtype: torch.dtype
    mask_dtype: torch.dtype
    size: int
    value_size: int
    group: int
    """Query heads for each key head."""
    capped: bool
    sink_dtype: torch.dtype | None


class BlocksPlan(KernelArguments):
    """The program of attention in blocks, with its numbers for one kind of call."""

    skeleton = "attention_blocks"

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow)
        self.call: AttentionCall = flow.outputs[0].inputs[0]
        call = self.call
        assert call.mask is not None
        self.batch, heads, self.queries, size = call.query.shape
        _, self.key_heads, self.tokens, value_size = call.values.shape
        self.scale = 1 / math.sqrt(size) if call.scale is None else float(call.scale)
        self.softcap = None if call.softcap is None else float(call.softcap)
        self.mask_strides = broadcast_strides(call.mask)
        self.mask_rows = tuple(
            n if step else 1 for n, step in zip(call.query.shape[:3], self.mask_strides, strict=False)
        )
        """How many different rows the mask has along the batch, the heads and the query's tokens."""
        sizes, sink_dtype = (size, value_size, heads // self.key_heads), call.sinks.dtype if call.sinks else None
        self.program = BlocksProgram(call.query.dtype, call.mask.dtype, *sizes, self.softcap is not None, sink_dtype)


class BlocksKernels(BareDecodeKernels):
    """It takes a symbolic number of tokens and of keys."""

    def accepts(self, args: Args) -> Verdict:
        # Sinks are weights, which require a gradient even in inference.
        if (verdict := super().accepts(args)) and any(t.requires_grad for t in tensors_in(args) if t.dim() > 1):
            return Reject("has no backward for many tokens")
        return verdict

    def form_of(self, op: Op) -> Callable[..., Any]:
        form = super().form_of(op)
        return functools.partial(attention_form, op, None) if isinstance(op.role, Attention) else form

    def check(self, flow: Flow) -> None:
        super().check(flow)
        call: AttentionCall = flow.outputs[0].inputs[0]
        if _torch.certainly(call.query.shape[2] == 1):
            raise Decline("takes blocks only of several tokens")
        if call.mask is None:
            raise Decline("takes several tokens only with a mask")
        if max(call.keys.shape[-1], call.values.shape[-1]) > MAX_HEAD_SIZE:
            raise Decline(f"takes several tokens only with heads of up to {MAX_HEAD_SIZE}")
        if call.scale is not None and not call.scale >= torch.finfo(torch.float32).tiny:
            raise Decline("takes several tokens only with a scale above 0")

    def plan(self, args: Args, targets: Sequence[int | None] | None = None) -> Any:
        return BlocksPlan(self.flow(args))
