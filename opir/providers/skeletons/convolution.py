"""The convolution skeleton: one token of a short depthwise convolution. Which calls it takes, and their plan."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from opir.dispatch.arguments import Args
from opir.ir import Op
from opir.ir.dtypes import FLOATS
from opir.ir.operands import CallStage, Decline, Memory, in_memory
from opir.providers.skeletons.flow import Accumulator, Flow
from opir.providers.skeletons.plan import KernelArguments, contiguous_strides
from opir.providers.skeletons.updating import UpdatingKernels

_LONGEST_STATE = 8


@attrs.frozen
class Strided:
    """A tensor that is read an element at a time. Among the integers, its offset is followed by its strides."""

    pointer: int
    dtype: torch.dtype
    offset: int
    rank: int

    @classmethod
    def of(cls, view: Memory, plan: KernelArguments) -> "Strided":
        offset, *_ = map(plan.integer, (view.offset, *view.strides))
        return cls(plan.pointer(view), view.dtype, offset, len(view.strides))


@attrs.frozen
class Filter:
    """What a kernel is specialised on for a convolution, whether that runs alone or before a recurrence."""

    tensors: tuple[Strided | None, ...] = (None, None, None)
    """The state, the weight and the bias."""
    taps: int = 0
    remembered: int = 0
    """How many inputs the state holds."""
    silu: bool = False


@attrs.frozen
class ConvolutionCall:
    """The arguments of a convolution, as views."""

    x: Memory
    state: Memory
    weight: Memory
    bias: Memory | None
    silu: bool

    def check(self) -> None:
        check_floats(self.x, self.weight, self.bias)
        if not 0 < self.state.shape[2] <= _LONGEST_STATE:
            raise Decline(f"takes a convolution whose state holds 1 to {_LONGEST_STATE} tokens")

    def filter(self, plan: KernelArguments) -> Filter:
        tensors = tuple(Strided.of(view, plan) if view else None for view in (self.state, self.weight, self.bias))
        return Filter(tensors, self.weight.shape[1], self.state.shape[2], bool(self.silu))


def check_floats(*views: Memory | None) -> None:
    if other := next((view for view in views if view and view.dtype not in FLOATS), None):
        raise Decline(f"takes float16, bfloat16 and float32, and {other.name} is {other.dtype}")


def convolution_form(_: CallStage, x: Any, state: Any, weight: Any, bias: Any, silu: bool) -> Any:
    call = ConvolutionCall(in_memory(x), in_memory(state), in_memory(weight), bias and in_memory(bias), silu)
    return Accumulator("the convolution", x.dtype, x.shape, (call,)), state


@attrs.frozen(cache_hash=True)
class ConvolutionProgram:
    """The first integers are the batch and the number of channels."""

    name: str
    x: Strided
    output: Strided
    filter: Filter
    counts: tuple[int, int, int]
    """Of pointers, integers and floats."""


class ConvolutionPlan(KernelArguments):
    """The convolution's program, with its numbers for one kind of call."""

    skeleton = "convolution"

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow)
        result, call = flow.outputs[0], flow.outputs[0].inputs[0]
        self.ints += result.shape
        output = Memory(len(flow.op.signature.names), "", result.dtype, result.shape, contiguous_strides(result.shape))
        tensors = Strided.of(call.x, self), Strided.of(output, self), call.filter(self)
        self.program = ConvolutionProgram(self.name, *tensors, (len(self.slots), len(self.ints), 0))


class ConvolutionKernels(UpdatingKernels):
    """One provider's kernels for a convolution that has a launch of its own."""

    def form_of(self, op: Op) -> Callable[..., Any]:
        if op is not self.op:
            raise Decline("runs no stages around a convolution")
        return convolution_form

    def check(self, flow: Flow) -> None:
        flow.outputs[0].inputs[0].check()

    def plan(self, args: Args, targets: Sequence[int | None] | None = None) -> ConvolutionPlan:
        return ConvolutionPlan(self.flow(args))
