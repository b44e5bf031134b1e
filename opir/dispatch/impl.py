"""One provider's implementation of one op."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.dispatch.arguments import Args, Convention, option_set, tensors_in, without_keywords
from opir.errors import ArgumentError, OpirError

NATIVE = "native"


@attrs.frozen
class Reject:
    """A refusal with its reason. It is false, so that it can stand wherever `False` does."""

    reason: str

    def __bool__(self) -> bool:
        return False


@attrs.frozen
class KernelFailure(Reject):
    """The refusal of a kernel that was tried, and could not be built, loaded or launched."""


Verdict = bool | Reject
Support = Verdict | Callable[[], Verdict]
Runner = Callable[[Args], Any]


class Kernels(Protocol):
    """What the built-in providers give in place of a function: a runner made for one kind of call."""

    def accepts(self, args: Args) -> Verdict:
        """Decide from shapes, strides, dtypes, devices and scalars alone, so that the answer can be remembered."""

    def give_up(self, args: Args, failure: KernelFailure) -> None:
        """From now on, answer with `failure` for the calls that need the same kernel as this one."""

    def impl_for(self, op: Any) -> "Impl":
        """The same provider's kernels for an op composed of ops that it has stages for."""

    def outputs(self, args: Args) -> Sequence[Any]:
        """For each output of an accepted call, None or something with its `shape` and `dtype`."""

    def prepare(self, args: Args, targets: Sequence[int | None] | None) -> Runner | None:
        """A runner for calls like this one.

        With `targets`, output `i` is written over `args[targets[i]]`, unless that is None. The answer is then None
        if the kernel cannot do so safely.
        """


def _differ(a: int, b: int) -> bool:
    return a != b if type(a) is type(b) is int else _torch.certainly(a != b)


def _has_odd_stride(dense: Tensor) -> bool:
    """A contiguous tensor may have any stride along a dimension of 1."""
    shape = dense.shape
    ones = (dim for dim, size in enumerate(shape) if type(size) is int and size == 1)
    return any(_differ(dense.stride(dim), math.prod(shape[dim + 1 :])) for dim in ones)


def own_outputs(outputs: Sequence[Tensor | None], args: Args) -> list[Tensor | None]:
    """The outputs as every op promises them: contiguous, and sharing memory with nothing else."""
    taken = list(tensors_in(args))
    owned: list[Tensor | None] = []
    for output in outputs:
        if output is not None:
            shared = any(_torch.shares_storage(output, other) for other in taken)
            if shared or not output.is_contiguous() or output.storage_offset() != 0 or _has_odd_stride(output):
                output = output.clone(memory_format=torch.contiguous_format)
            taken.append(output)
        owned.append(output)
    return owned


@attrs.define(eq=False, slots=False, repr=False)
class Impl:
    """A provider of an op. Call it like the op to run this provider, with no selection."""

    signature: Convention
    provider: str
    function: Callable[..., Any] | None = None
    kernels: Kernels | None = None
    support: Support = True
    predicate: Callable[[Args], Verdict] | None = None
    overwrites: tuple[str, ...] = ()
    backward: Callable[..., Sequence[Tensor | None]] | None = None
    left_out: Mapping[str, Any] = attrs.field(factory=dict)
    """The op's options that `function` does not take, with their defaults."""

    def __repr__(self) -> str:
        return f"<provider {self.provider} of {self.signature.name}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        bound = self.signature.bind(*args, **kwargs)
        if option := option_set(self.left_out, self.signature.names, bound):
            raise ArgumentError(f"{self!r} does not take {option}. Add that parameter to it, or call the op itself.")
        return self.runner(bound)(bound)

    @functools.cached_property
    def availability(self) -> Verdict:
        """True, or why the provider cannot run on this machine. Asked once, when first needed."""
        verdict = self.support() if callable(self.support) else self.support
        return _with_reason(verdict, "is not supported on this machine")

    @property
    def supported(self) -> bool:
        return bool(self.availability)

    def accepts(self, args: Args) -> Verdict:
        """True, or a `Reject` that says why this provider does not serve the call."""
        if not self.availability:
            return self.availability
        if self.kernels is not None:
            return self.kernels.accepts(self.signature.numbers_as_tensors(args))
        if option := option_set(self.left_out, self.signature.names, args):
            return Reject(f"does not take {option}")
        return self.predicate is None or _with_reason(self.predicate(args), "supports_args returned False")

    def runner(self, args: Args, targets: Sequence[int | None] | None = None) -> Runner:
        """A function that serves calls like this one. Only kernels take `targets`, as in `Kernels.prepare`."""
        convert = self.signature.numbers_as_tensors
        given = args if self.provider == NATIVE else convert(args)
        run: Any = self._run_function if self.kernels is None else self.kernels.prepare(given, targets)
        return run if given is args or run is None else lambda args: run(convert(args))

    def _run_function(self, args: Args) -> Any:
        signature = self.signature
        given = args
        if self.overwrites:
            # Copied here, inside the op: Inductor miscompiles a clone of an offset view before a mutating op.
            given = tuple(
                value.clone() if name in self.overwrites and value is not None else value
                for name, value in zip(signature.names, args, strict=True)
            )
        with _torch.no_autocast():
            result = signature.call(without_keywords(self.function, self.left_out), given)  # type: ignore[arg-type]
        outputs = tuple(result) if signature.returns_tuple and isinstance(result, tuple | list) else (result,)
        if len(outputs) != len(signature.outputs) or not all(map(isinstance, outputs, signature.outputs)):
            raise OpirError(
                f"Provider {self.provider!r} of {signature.name} returned "
                f"({', '.join(type(output).__name__ for output in outputs)}). "
                f"Return what the op declares: {signature.python.return_annotation}."
            )
        return signature.pack(own_outputs(outputs, args))


def _with_reason(verdict: Any, reason: str) -> Verdict:
    if isinstance(verdict, Reject):
        return verdict
    return True if verdict else Reject(reason)
