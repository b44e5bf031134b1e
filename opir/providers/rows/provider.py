"""A provider made of stages: it takes any op whose members all have one."""

import abc
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.errors import KernelError, RegistrationError
from opir.ir import Impl, Op, Reject, registry
from opir.ir.composition import ComposedOp
from opir.ir.impl import Runner, Verdict
from opir.ir.ops.rotary import check_positions
from opir.ir.signature import Args, tensors_in, with_tensors
from opir.providers.rows import forms
from opir.providers.rows.flow import Decline, Flow, Memory, Value
from opir.providers.rows.plan import Plan, contiguous_strides

Launch = Callable[[Sequence[Any]], None]
"""Runs a kernel on a call's arguments followed by its outputs."""

MAX_WIDTH = 32768
"""The widest row that one block holds in registers."""


@attrs.frozen
class Stage:
    code: Any
    max_width: int = MAX_WIDTH


class RowProvider(abc.ABC):
    """What differs between CUDA and Triton."""

    name: str

    def __init__(self) -> None:
        self.stages: dict[Op, Stage] = {}

    @abc.abstractmethod
    def availability(self) -> Verdict: ...

    @abc.abstractmethod
    def launcher(self, plan: Plan, device: torch.device) -> Launch: ...

    def runs_on(self, device: torch.device) -> Verdict:
        if device.type != "cuda":
            return Reject(f"needs CUDA tensors, and these are on {device.type}")
        if architecture(device) < 80:
            return Reject(f"needs sm_80 or later, and this GPU is sm_{architecture(device)}")
        return True

    def add_stage(self, op: Op, stage: Stage) -> None:
        if not isinstance(op, Op) or op.rowwise is None or op.signature.names[0] not in op.signature.tensor_names:
            raise RegistrationError(
                f"{op!r} cannot have a stage. Declare it with register_op(rowwise=ir.Rowwise(...)), a tensor first."
            )
        with registry.LOCK:
            op.add_impl(self.impl_for(op))
            self.stages[op] = stage
            for other in registry.all_ops():
                if isinstance(other, ComposedOp):
                    other.adopt_kernels()

    def impl_for(self, op: Op) -> Impl:
        return Impl(op.signature, self.name, kernels=RowKernels(self, op), support=self.availability)


def architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def gpu_availability() -> Verdict:
    return (torch.cuda.is_available() and torch.version.hip is None) or Reject("PyTorch sees no NVIDIA GPU")


def _with_checked_lookups(launch: Launch, flow: Flow) -> Launch:
    """On the CPU, a row outside a table is an error from every provider."""
    views = [operand for step in flow.steps for operand in step.operands if isinstance(operand, Memory)]
    lookups = {(view.index.slot, view.shape[0]) for view in views if view.index}

    def checked(tensors: Sequence[Any]) -> None:
        for slot, rows in lookups:
            check_positions(tensors[slot], rows)
        launch(tensors)

    return checked


@attrs.frozen
class RowKernels:
    """One provider's kernels for one op."""

    provider: RowProvider
    op: Op

    def accepts(self, args: Args) -> Verdict:
        try:
            flow = self._flow(args)
        except Decline as decline:
            return Reject(str(decline))
        verdict = self.provider.runs_on(flow.device)
        limit = min(self.provider.stages[step.op].max_width for step in flow.steps)
        if verdict and (flow.whole_rows or limit < MAX_WIDTH) and flow.width > limit:
            return Reject(f"takes rows of up to {limit} columns, and these have {flow.width}")
        return verdict

    def impl_for(self, op: Op) -> Impl:
        return self.provider.impl_for(op)

    def outputs(self, args: Args) -> Sequence[Value | None]:
        return self._flow(args).outputs

    def plan(self, args: Args, targets: Sequence[int] | None = None) -> Plan:
        flow = self._flow(args)
        if any(step.op not in forms.BUILT_IN for step in flow.steps):
            self._check_outputs(flow, args)
        views = [None if args[slot] is None else Memory.of(slot, "", args[slot]) for slot in targets or ()]
        return Plan(flow, views)

    def prepare(self, args: Args, targets: Sequence[int] | None) -> Runner:
        flow = self._flow(args)
        device, index = flow.device, flow.device.index
        idle = all(0 in step.shape for step in flow.steps)
        launch: Launch = (lambda _: None) if idle else self.provider.launcher(self.plan(args, targets), device)
        if device.type == "cpu":
            launch = _with_checked_lookups(launch, flow)
        empty = _torch.allocator(device)
        layouts = [out and (out.shape, contiguous_strides(out.shape), out.dtype) for out in flow.outputs]
        several = self.op.signature.returns_tuple
        may_be_elsewhere = index is not None and torch.cuda.device_count() > 1

        def run(args: Args) -> Any:
            if may_be_elsewhere and _torch.current_device() != index:
                with torch.cuda.device(index):
                    return run(args)
            outputs = [args[slot] for slot in targets] if targets else [out and empty(*out) for out in layouts]
            launch((*args, *outputs))
            return tuple(outputs) if several else outputs[0]

        return run

    def _flow(self, args: Args) -> Flow:
        return Flow(self.op, args, forms.form_of)

    def _check_outputs(self, flow: Flow, args: Args) -> None:
        """The form of a user's op assumes its outputs. Hold that against the op itself."""
        meta = with_tensors(args, (torch.empty_like(tensor, device="meta") for tensor in tensors_in(args)))
        declared: Sequence[Tensor | None] = self.op.signature.unpack(self.op.fake(meta))
        if [o if o is None else (o.shape, o.dtype) for o in declared] != [
            o and (o.shape, o.dtype) for o in flow.outputs
        ]:
            raise KernelError(
                f"A stage's outputs have the shape and dtype of its first argument, and those of {self.op.name} "
                f"do not. Write its {self.provider.name} provider with register_impl instead."
            )
