"""The sampling skeleton: which calls it takes, and their plan. Its settings arrive at launch, so none compiles."""

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
import torch

from opir.dispatch.arguments import Args
from opir.ir import Op
from opir.ir.operands import CallStage, Decline, Memory, in_memory
from opir.providers.skeletons.convolution import Strided, check_floats
from opir.providers.skeletons.flow import Accumulator, Flow
from opir.providers.skeletons.plan import KernelArguments
from opir.providers.skeletons.provider import RowKernels, architecture

MAX_VOCABULARY = 327680
"""A cluster holds a row in its registers."""


def _sampler_form(_: CallStage, logits: Any, noise: Any, seen: Any, *settings: Any) -> Accumulator:
    views = tuple(view and in_memory(view) for view in (logits, noise, seen))
    return Accumulator("the tokens", torch.int64, logits.shape[:1], (*views, *settings))


@attrs.frozen(cache_hash=True)
class SamplerProgram:
    """The first integer and the floats are the settings, in the order of `Settings` in the kernel."""

    name: str
    width: int
    tensors: tuple[Strided | None, ...]
    """The logits, the noise, what was seen, and the tokens."""
    counts: tuple[int, int, int]
    """Of pointers, integers and floats."""


class SamplerPlan(KernelArguments):
    """The sampler's program, with its numbers for one kind of call."""

    skeleton = "sampler"

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow)
        logits, noise, seen, penalty, temperature, top_k, top_p, min_p = flow.outputs[0].inputs
        self.batch, width = logits.shape
        self.ints.append(top_k if top_k < width else 0)
        # On a GPU, PyTorch also divides by a number through its inverse.
        self.floats += [float(penalty), _inverse(penalty), _inverse(temperature), float(top_p), float(min_p)]
        tokens = Memory(len(flow.op.signature.names), "", torch.int64, (self.batch,), (1,))
        tensors = tuple(Strided.of(view, self) if view else None for view in (logits, noise, seen, tokens))
        self.program = SamplerProgram(self.name, width, tensors, (len(self.slots), len(self.ints), len(self.floats)))


def _inverse(number: float) -> float:
    return float(torch.tensor(float(number), dtype=torch.float32, device="cpu").reciprocal())


class SamplerKernels(RowKernels):
    """One provider's kernels for drawing tokens."""

    in_place: ClassVar[bool] = False

    def form_of(self, op: Op) -> Callable[..., Any]:
        if op is not self.op:
            raise Decline("runs no stages around sampling")
        return _sampler_form

    def check(self, flow: Flow) -> None:
        logits, noise, *_ = flow.outputs[0].inputs
        check_floats(logits, noise)
        if flow.device.type == "cuda" and architecture(flow.device) < 90:
            raise Decline("needs sm_90 or later")
        if logits.shape[1] > MAX_VOCABULARY:
            raise Decline(f"takes a vocabulary of up to {MAX_VOCABULARY} tokens")

    def plan(self, args: Args, targets: Sequence[int | None] | None = None) -> SamplerPlan:
        return SamplerPlan(self.flow(args))
