"""The things asked of a provider on one call. Each raises `Fault`, or whatever the provider raised."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.dispatch.arguments import Args, tensors_in, with_tensors
from opir.dispatch.impl import NATIVE
from opir.errors import ArgumentError
from opir.ir import Op, library
from opir.runtime.cudagraphs.pool import Pool
from opir.tools.check import reference
from opir.tools.check.cases import Case, dense_copies, memory_of
from opir.tools.check.reference import Outputs, is_wide_float


class Fault(Exception):
    """A provider has failed a probe. The arguments are the kind of fault and a description."""


@attrs.frozen
class Trial:
    """One provider of one op, on one case."""

    op: Op
    provider: str
    case: Case
    device: torch.device

    def args(self, draw: int = 0) -> Args:
        return self.case.build(self.op, self.device, draw)

    def run(self, args: Args, form: Callable[..., Any] | None = None) -> Outputs:
        """Call the op as a user would, with nothing to fall back on."""
        with self.op.set_priority([self.provider], strict=True):
            return self.op.signature.unpack(self.op.signature.call(form or self.op, args))

    def references(self, args: Args) -> list[Outputs]:
        return reference.references(self.op, self.provider, args)

    def compare(self, outputs: Outputs, right: Sequence[Outputs], kind: str, when: str = "") -> None:
        if found := reference.wrong_values(self.op, outputs, right):
            raise Fault(kind, f"{when} {found}".strip())


def layout_of(tensor: Tensor | None, strides: bool) -> str:
    if tensor is None:
        return "None"
    text = f"{tensor.dtype} of shape {tuple(tensor.shape)} on {tensor.device}"
    steps = tuple(step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1)
    return f"{text} with strides {steps}" if strides and tensor.numel() else text


def forward(trial: Trial) -> None:
    """The inputs stay as they were; the outputs are laid out as the fake's, and hold the right values."""
    op, args = trial.op, trial.args()
    right = trial.references(args)
    named = [(name, t) for name, value in zip(op.signature.names, args, strict=True) for t in tensors_in([value])]
    before = [(layout_of(tensor, True), memory_of(tensor).clone()) for _, tensor in named]
    outputs = trial.run(args)
    for (name, tensor), (layout, memory) in zip(named, before, strict=True):
        if layout_of(tensor, True) != layout or not torch.equal(memory_of(tensor), memory):
            raise Fault("inputs", f"It changed {name}, or memory around it. Name what it destroys in `overwrites`.")
    with _torch.fake_mode_of(()):
        fakes = [torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, device=t.device) for _, t in named]
        promised = op.signature.unpack(op.fake(with_tensors(args, iter(fakes))))
    for source, expected, strides in (("native's", right[0], False), ("the fake's", promised, True)):
        for number, pair in enumerate(zip(outputs, expected, strict=True)):
            got, wanted = (layout_of(tensor, strides) for tensor in pair)
            if got != wanted:
                raise Fault("outputs", f"Output {number} is {got}, but {source} is {wanted}.")
    trial.compare(outputs, right, "values")


def repeat(trial: Trial) -> None:
    """Nothing carries over from one call to the next."""
    calls = [trial.args(draw) for draw in (1, 2)]
    right = [trial.references(args) for args in calls]
    first, second = (trial.run(args) for args in calls)
    trial.compare(second, right[1], "repeat", "It is wrong on a later call with other values.")
    trial.compare(first, right[0], "repeat", "A later call overwrote the result of an earlier one.")


def inplace(trial: Trial) -> None:
    args = trial.args()
    right = trial.references(args)
    try:
        outputs = trial.run(args, trial.op.inplace)
    except ArgumentError:
        return  # the op has no such form
    trial.compare(outputs, right, "inplace", f"{trial.op.name}.inplace is wrong.")


def _gradients(compute: Callable[[Args], Outputs], args: Args) -> Outputs:
    """The gradient of each tensor in `args`, for output gradients that are the same in every precision."""
    tensors = [tensor.detach().requires_grad_(is_wide_float(tensor)) for tensor in tensors_in(args)]
    with torch.enable_grad():
        outputs = compute(with_tensors(args, iter(tensors)))
    live, upstream = [], []
    for number, output in enumerate(outputs):
        if output is not None and output.requires_grad and is_wide_float(output):
            noise = torch.randn(output.shape, generator=torch.Generator().manual_seed(number), device="cpu")
            live.append(output)
            upstream.append(((noise * 16).round() / 16).to(output))
    leaves = [tensor for tensor in tensors if tensor.requires_grad]
    kept = [grad.clone() for grad in upstream]
    found = iter(torch.autograd.grad(live, leaves, upstream, materialize_grads=True) if live else ())
    if not all(map(torch.equal, upstream, kept)):
        raise Fault("gradients", "The backward changed the gradient that it was given, which other nodes may read.")
    return [next(found, None) if tensor.requires_grad else None for tensor in tensors]


def gradients(trial: Trial) -> None:
    op, args = trial.op, trial.args()
    try:
        right = reference.in_both_precisions(lambda a: _gradients(functools.partial(reference.native, op), a), args)
    except RuntimeError:
        return  # native has no derivative either
    names = [name for name, value in zip(op.signature.names, args, strict=True) for _ in tensors_in([value])]
    before = [memory_of(tensor).clone() for tensor in tensors_in(args)]
    found = _gradients(trial.run, args)
    for name, tensor, memory, got, *wanted in zip(names, tensors_in(args), before, found, *right, strict=True):
        if not torch.equal(memory_of(tensor), memory):
            raise Fault("gradients", f"The backward changed {name}.")
        if wanted[0] is None or not tensor.numel():
            continue
        allowed = reference.with_cancellation(op.tolerance(tensor.dtype), wanted[-1])
        if wrong := reference.mismatch(torch.zeros_like(tensor) if got is None else got, wanted, allowed):
            raise Fault("gradients", f"The gradient of {name}: {wrong}")


def opcheck(trial: Trial) -> None:
    args = trial.args()
    tests = ["test_autograd_registration", "test_faketensor", "test_aot_dispatch_dynamic"]
    # PyTorch's schema test does arithmetic on the inputs, which fp8 lacks. `forward` has seen that they are unchanged.
    if all(is_wide_float(tensor) or not tensor.is_floating_point() for tensor in tensors_in(args)):
        tests.append("test_schema")
    args = dense_copies(args)
    with trial.op.set_priority([trial.provider, NATIVE]):
        torch.library.opcheck(library.torch_op_for(trial.op, args), args, test_utils=tests)


def capture(trial: Trial) -> None:
    """A captured call, replayed on new values, gives their result."""
    args, fresh = trial.args(), trial.args(1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        trial.run(args)  # whatever it sets up for a new stream
        torch.cuda.synchronize()
        with Pool(trial.device).capturing() as graph:
            outputs = trial.run(args)
    for tensor, values in zip(tensors_in(args), tensors_in(fresh), strict=True):
        memory_of(tensor).copy_(memory_of(values))
    right = trial.references(args)
    graph.replay()
    when = "A replay is wrong. Launch on the current stream, and read no value on the host."
    trial.compare(outputs, right, "capture", when)
