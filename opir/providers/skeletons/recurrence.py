"""The recurrence skeleton: one token's update of a matrix state. Which calls it takes, and their plan.

A convolution before it may make its query, key and value. Stages after it work on each head's output.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from opir.dispatch.arguments import Args
from opir.ir import Op
from opir.ir.operands import VECTOR, CallStage, Decline, Memory, Value, in_memory
from opir.ir.roles import Convolution, Recurrence
from opir.providers.skeletons.convolution import ConvolutionCall, Filter, Strided, check_floats, convolution_form
from opir.providers.skeletons.flow import Accumulator, Flow
from opir.providers.skeletons.plan import KernelArguments, Part
from opir.providers.skeletons.provider import architecture
from opir.providers.skeletons.updating import UpdatingKernels

MAX_HEAD_SIZE = 256
MAX_STATE_SIZE = 32768
"""A block holds one head's state in its registers."""
_LARGEST_CLUSTER = 8


@attrs.frozen
class _Call:
    heads: tuple[Memory, ...]
    """The query, the key and the value, each as (batch, heads, size). With a convolution, its inputs for those."""
    convolution: ConvolutionCall | None
    state: Memory
    gates: tuple[Memory | None, ...]
    """`g`, `beta`, `a_log` and `dt_bias`."""
    scale: float | None
    normalize: bool
    sigmoid_beta: bool

    @property
    def group(self) -> int:
        """How many heads share a query and a key."""
        return self.state.shape[1] // self.heads[0].shape[1]


def _recurrence_form(op: Op, stage: CallStage, *args: Any) -> Any:
    given = dict(zip(op.signature.names, args, strict=True))
    query, state = given["query"], in_memory(given["state"])
    convolution = query.inputs[0] if isinstance(query, Accumulator) else None
    if given["key"] is None:
        heads = _apart(in_memory(convolution.x if convolution else query), state)
    else:
        heads = tuple(in_memory(given[name]) for name in ("query", "key", "value"))
    gates = tuple(view and in_memory(view) for view in map(given.get, ("g", "beta", "a_log", "dt_bias")))
    call = _Call(heads, convolution, state, gates, given["scale"], given["normalize"], given["sigmoid_beta"])
    sums = Accumulator(op.name, torch.float32, heads[2].shape, (call,))
    return stage(sums, results=[(heads[0].dtype, 1)])[0], state


def _apart(joined: Memory, state: Memory) -> tuple[Memory, ...]:
    _, heads, size, value_size = state.shape
    if value_size == 0:
        raise Decline("needs values of at least one column")
    keys = (joined.shape[1] - heads * value_size) // 2
    query, key = (joined.columns(start, keys).split_last(size) for start in (0, keys))
    return query, key, joined.columns(2 * keys, heads * value_size).split_last(value_size)


@attrs.frozen(cache_hash=True)
class RecurrenceProgram:
    """The first integer is the number of heads, and the first float is the scale."""

    name: str
    size: int
    value_size: int
    group: int
    normalize: bool
    sigmoid_beta: bool
    heads: tuple[Strided, ...]
    gates: tuple[Strided | None, ...]
    filter: Filter
    state: Strided
    part: Part
    counts: tuple[int, int, int]
    """Of pointers, integers and floats."""


class RecurrencePlan(KernelArguments):
    """The recurrence skeleton's program, with its numbers for one kind of call."""

    skeleton = "recurrence"

    def __init__(self, flow: Flow) -> None:
        super().__init__(flow)
        call = _call_in(flow)
        self.batch, self.heads, size, value_size = call.state.shape
        self.ints.append(self.heads)
        self.floats.append(size**-0.5 if call.scale is None else float(call.scale))
        heads = tuple(Strided.of(view, self) for view in call.heads)
        gates = tuple(Strided.of(view, self) if view else None for view in call.gates)
        filter = call.convolution.filter(self) if call.convolution else Filter()
        self.narrow = len(self.slots)
        state, part = Strided.of(call.state, self), self.part(flow.steps)
        self.ops = list(dict.fromkeys(step.op for step in flow.steps))
        self.program = RecurrenceProgram(
            name=self.name,
            size=size,
            value_size=value_size,
            group=call.group,
            normalize=bool(call.normalize),
            sigmoid_beta=bool(call.sigmoid_beta),
            heads=heads,
            gates=gates,
            filter=filter,
            state=state,
            part=part,
            counts=(len(self.slots), len(self.ints), len(self.floats)),
        )


def _call_in(flow: Flow) -> _Call:
    return flow.steps[0].accumulators[0].inputs[0]  # type: ignore[no-any-return]


class RecurrenceKernels(UpdatingKernels):
    """One provider's kernels for a recurrence, or for a fused op that holds one."""

    def form_of(self, op: Op) -> Callable[..., Any]:
        members = self.op._members
        first, *after = members[isinstance(members[0].role, Convolution) :]
        # Only one warp runs the stages, so they must not wait for the others.
        if not isinstance(first.role, Recurrence) or any(not m.rowwise or self.provider.has_barrier(m) for m in after):
            raise Decline("takes a convolution before a recurrence, and rowwise stages that hold no barrier after it")
        if isinstance(op.role, Convolution):
            return convolution_form
        return functools.partial(_recurrence_form, op) if op is first else super().form_of(op)

    def flow(self, args: Args) -> Flow:
        flow = super().flow(args)
        if not isinstance(flow.outputs[0], Value) or not all(isinstance(out, Memory) for out in flow.outputs[1:]):
            raise Decline("returns only one result beside the states")
        return flow

    def check(self, flow: Flow) -> None:
        call = _call_in(flow)
        state, (_, _, size, value_size), before = call.state, call.state.shape, call.convolution
        if state.dtype != torch.float32:
            raise Decline(f"takes a state in float32, and this one is {state.dtype}")
        check_floats(*call.heads, *call.gates)
        if max(size, value_size) > MAX_HEAD_SIZE or not 0 < size * value_size <= MAX_STATE_SIZE or value_size % VECTOR:
            raise Decline(
                f"needs head sizes up to {MAX_HEAD_SIZE} whose product is at most {MAX_STATE_SIZE}, "
                f"and values that are a multiple of {VECTOR} wide"
            )
        if state.strides[3] != 1 or any(step % 4 for step in state.strides[:3]):
            raise Decline("needs the rows of the state contiguous, and a multiple of 4 apart")
        if any(step.shape != flow.steps[0].shape for step in flow.steps):
            raise Decline("runs stages only on each head's output")
        if before:
            _check_convolution(before, call.group, flow.device)
        elif isinstance(self.op._members[0].role, Convolution):
            raise Decline("takes a convolution only where that makes the query, the key and the value")

    def plan(self, args: Args, targets: Sequence[int | None] | None = None) -> RecurrencePlan:
        return RecurrencePlan(self.flow(args))


def _check_convolution(convolution: ConvolutionCall, group: int, device: torch.device) -> None:
    convolution.check()
    # The blocks that share a key must all have read its old inputs before one of them overwrites those.
    if group > _LARGEST_CLUSTER or (group > 1 and device.type == "cuda" and architecture(device) < 90):
        raise Decline(f"runs a convolution for heads that share a key only on sm_90, and for up to {_LARGEST_CLUSTER}")
