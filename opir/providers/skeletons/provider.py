"""A provider made of stages: it takes any op whose members all have one."""

import abc
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.dispatch import plugins, table
from opir.dispatch.arguments import Args, tensors_in, with_tensors
from opir.dispatch.impl import KernelFailure, Kernels, Runner, Verdict
from opir.errors import KernelError, RegistrationError
from opir.ir import Impl, Op, Reject, Rowwise, registry
from opir.ir.fused import FusedOp
from opir.ir.operands import Decline, Memory, check_lookup
from opir.ir.roles import Role
from opir.providers import background
from opir.providers.skeletons.flow import Flow, Scattered, Step
from opir.providers.skeletons.pdl import Launch
from opir.providers.skeletons.plan import KernelArguments, Plan, contiguous_strides

MAX_WIDTH = 32768
"""The widest row that one block holds in registers."""


class RowProvider(abc.ABC):
    """What differs between CUDA and Triton."""

    name: str
    max_shuffled_width: int
    """The widest row for a stage that moves values between columns."""

    def __init__(self, skeletons: "dict[type[Role | None], Callable[[RowProvider, Op], Kernels]]") -> None:
        self.stages: dict[Op, Any] = {}
        """Each op's code, in the provider's own language."""
        self.failures: dict[tuple[Any, torch.device], KernelFailure] = {}
        """For each program whose kernel could not be built, loaded or launched on a device, the reason."""
        self._skeletons = skeletons

    @abc.abstractmethod
    def availability(self) -> Verdict: ...

    def launcher(self, plan: KernelArguments, device: torch.device) -> Launch:
        # Not imported before: it brings the provider's library along.
        skeleton = importlib.import_module(f"opir.providers.{self.name}.{plan.skeleton}")
        return skeleton.launcher(plan, self.stages, device)

    def rehearse(self, launch: Launch, operands: Sequence[Any]) -> None:  # noqa: B027
        """Start the builds that `launcher` leaves to the launch. `operands` describe the arguments and the outputs."""

    def runs_on(self, device: torch.device) -> Verdict:
        if device.type != "cuda":
            return Reject(f"needs CUDA tensors, and these are on {device.type}")
        if architecture(device) < 80:
            return Reject(f"needs sm_80 or later, and this GPU is sm_{architecture(device)}")
        return True

    def add_stage(self, op: Op, code: Any) -> None:
        """Serve `op`, and every fused op whose members all have a stage."""
        with table.LOCK:
            # First, since another thread may call the provider at once. It stays if the op already has one.
            if self.name not in op.impls:
                self.stages[op] = code
                self.failures.clear()
            op.add_impl(self.impl_for(op))
            for other in registry.all_ops():
                if isinstance(other, FusedOp):
                    other.adopt_kernels()
        plugins.undo_on_failure(lambda: self._drop_stage(op))

    def _drop_stage(self, op: Op) -> None:
        self.stages.pop(op, None)
        for other in registry.all_ops():
            if op in other._members:
                other.impls.pop(self.name, None)

    def has_barrier(self, op: Op) -> bool:
        """Might the op's stage wait for threads outside the team that holds its row?"""
        return False

    def check_takes_stage(self, op: Op, *roles: type[Role]) -> None:
        role = op.role if isinstance(op, Op) else None
        if not isinstance(role, roles) or (op.rowwise and op.signature.names[0] not in op.signature.tensor_names):
            wanted = " or ".join(f"ir.{kind.__name__}(...)" for kind in roles)
            raise RegistrationError(
                f"{op!r} cannot have a {self.name} stage. Declare it with register_op(role={wanted}), a tensor first."
            )

    def impl_for(self, op: Op) -> Impl:
        """In the skeleton of the last member that is not rowwise, if there is one."""
        roles = [type(member.role) for member in op._members if not isinstance(member.role, Rowwise)]
        kernels = self._skeletons[roles[-1]] if roles else RowKernels
        return Impl(op.signature, self.name, kernels=kernels(self, op), support=self.availability)


def architecture(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def gpu_availability() -> Verdict:
    return (torch.cuda.is_available() and torch.version.hip is None) or Reject("PyTorch sees no NVIDIA GPU")


def _is_idle(flow: Flow) -> bool:
    written = (out.rows if isinstance(out, Scattered) else out for out in flow.outputs)
    return all(out is None or 0 in out.shape for out in written)


def has_real_sizes(args: Args) -> bool:
    numbers = [*args, *(size for tensor in tensors_in(args) for size in (*tensor.shape, *tensor.stride()))]
    return not any(isinstance(number, torch.SymInt | torch.SymFloat) for number in numbers)


def _can_be_planned(flow: Flow, args: Args) -> bool:
    """A plan needs real sizes, and something to compute."""
    return has_real_sizes(args) and not _is_idle(flow)


def _with_checked_lookups(launch: Launch, flow: Flow) -> Launch:
    """On the CPU, a row outside a table is an error from every provider."""
    views = [(step.op.name, view) for step in flow.steps for view in step.operands if isinstance(view, Memory)]
    lookups = {(op, view.index, view.name, view.shape[0]) for op, view in views if view.index}
    written = (out for out in flow.outputs if isinstance(out, Scattered))
    writes = [(out.rows.name, out.table, out.table.index) for out in written if out.table.index]

    def checked(tensors: Sequence[Any]) -> None:
        for op, index, name, rows in lookups:
            check_lookup(op, index.name, tensors[index.slot], name, rows)
        for op, cache, slots in writes:
            check_lookup(op, slots.name, tensors[slots.slot].clamp(min=0), cache.name, math.prod(cache.shape[:2]))
        launch(tensors)

    return checked


@attrs.frozen
class RowKernels:
    """One provider's kernels for one op. Another skeleton overrides `form_of`, `check` and `plan`."""

    provider: RowProvider
    op: Op
    in_place: ClassVar[bool] = True
    """Whether a kernel may write over an input. It may not if several blocks read one row."""

    def form_of(self, op: Op) -> Callable[..., Any]:
        if op.rowwise is None:
            raise Decline(f"cannot run {op.name} in the launch of {self.op._members[0].name}")
        return op.form

    def check(self, flow: Flow) -> None:
        """Raise `Decline` unless the skeleton can run the flow."""
        if any(step.shape[-1] != flow.width for step in flow.steps):
            raise Decline("needs rows of one width in every stage")
        self.check_width(flow.steps, flow.whole_rows)

    def check_width(self, steps: Sequence[Step], whole_rows: bool = True) -> None:
        for step in steps:
            limit = self.provider.max_shuffled_width if step.shuffles else MAX_WIDTH
            if (whole_rows or limit < MAX_WIDTH) and step.shape[-1] > limit:
                raise Decline(f"takes rows of up to {limit} columns, and these have {step.shape[-1]}")

    def plan(self, args: Args, targets: Sequence[int | None] | None = None) -> Any:
        views = [None if n is None or args[n] is None else Memory.of(n, "", args[n]) for n in targets or ()]
        return Plan(self.flow(args), views)

    def flow(self, args: Args) -> Flow:
        return Flow(self.op, args, self.form_of)

    def accepts(self, args: Args) -> Verdict:
        try:
            flow = self.flow(args)
            if verdict := self.provider.runs_on(flow.device):
                self.check(flow)
        except Decline as decline:
            return Reject(str(decline))
        if verdict and self.provider.failures and _can_be_planned(flow, args):
            return self.provider.failures.get((self.plan(args).program, flow.device), True)
        return verdict

    def give_up(self, args: Args, failure: KernelFailure) -> None:
        self.provider.failures[self.plan(args).program, self.flow(args).device] = failure

    def impl_for(self, op: Op) -> Impl:
        return self.provider.impl_for(op)

    def outputs(self, args: Args) -> Sequence[Any]:
        return self.flow(args).outputs

    def prepare(self, args: Args, targets: Sequence[int | None] | None) -> Runner | None:
        if targets and not self.in_place:
            return None
        flow = self.flow(args)
        device, index = flow.device, flow.device.index
        if registry.has_users_code(self.op):
            self._check_outputs(flow, args)
        idle = _is_idle(flow)
        launch: Launch = (lambda _: None) if idle else self.provider.launcher(self.plan(args, targets), device)
        if background.AHEAD.get():
            self.provider.rehearse(launch, (*args, *flow.outputs))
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
            if targets:
                pairs = zip(targets, layouts, strict=True)
                outputs = [out and empty(*out) if n is None else args[n] for n, out in pairs]
            else:
                outputs = [out and empty(*out) for out in layouts]
            launch((*args, *outputs))
            return tuple(outputs) if several else outputs[0]

        return run

    def _check_outputs(self, flow: Flow, args: Args) -> None:
        """The form of a user's op assumes its outputs. Hold that against the op itself."""
        meta = with_tensors(args, (torch.empty_like(tensor, device="meta") for tensor in tensors_in(args)))
        declared: Sequence[Tensor | None] = self.op.signature.unpack(self.op.fake(meta))
        if [o if o is None else (o.shape, o.dtype) for o in declared] != [
            o and (o.shape, o.dtype) for o in flow.outputs
        ]:
            raise KernelError(
                f"A stage's outputs have the shape and dtype of its first argument, and those of {self.op.name} "
                f"do not. Say what they are with register_form, or write its provider with register_impl instead."
            )
