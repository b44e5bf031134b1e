"""What an op means: its function, its role, and all else that can be declared about it."""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.dispatch import table
from opir.dispatch.arguments import Args
from opir.dispatch.dispatcher import Dispatcher
from opir.dispatch.impl import NATIVE, Impl
from opir.errors import ArgumentError, OpirError, RegistrationError, choices
from opir.ir.operands import default_form
from opir.ir.patterns import Pattern
from opir.ir.roles import Role, Router, Rowwise
from opir.ir.schemas import Variant
from opir.ir.signature import Signature

F = TypeVar("F", bound=Callable[..., Any])


@attrs.frozen
class Tolerance:
    """How far a provider's result may lie from native's, as `torch.testing.assert_close` counts it."""

    atol: float
    rtol: float


# Two units in the last place for the 16-bit types: ops round twice, and either rounding may tip. One for 8 bits.
_TOLERANCES = {
    torch.float64: Tolerance(1e-9, 1e-9),
    torch.float32: Tolerance(1e-5, 1e-5),
    torch.float16: Tolerance(1e-4, 2**-9),
    torch.bfloat16: Tolerance(1e-4, 2**-6),
    torch.float8_e4m3fn: Tolerance(2**-9, 2**-3),
    torch.int8: Tolerance(1, 0),
}


@attrs.frozen
class Derivative:
    """An op's backward in terms of other ops. Tracers see through it, so they keep only the tensors that it reads."""

    function: Callable[..., Sequence[Tensor | None] | None]
    """Takes `run(op, *args)`, the outputs' gradients, `Args`, which of those want a gradient, and the kept output.
    Returns the gradients of the first so many arguments, or None to leave the call to native."""
    keeps: int | None = None
    """An output that can stand in for arguments. Only a tracer keeps it: an eager caller may still overwrite it."""


class Definition(Dispatcher):
    """An op without the means to call it, which are built on this class. `Op` adds them."""

    torch_op: _torch.OpOverload
    _torch_ops: dict[Variant, _torch.OpOverload]
    _first_torch_ops: dict[Variant, _torch.OpOverload]
    _first_signature: Signature
    _revision: int

    def __init__(
        self, name: str, native: Callable[..., Any], role: Role | None, inplace: Sequence[str | None] | None
    ) -> None:
        functools.update_wrapper(self, native, updated=())  # type: ignore[arg-type]
        self.__name__ = name
        self.native = native
        self.signature = Signature(name, native)
        super().__init__(name, Impl(self.signature, NATIVE, native))
        self.role = role
        self.rowwise = role if isinstance(role, Rowwise) else None
        self._check_tensor_names(role.tensors if role else (), type(role).__name__.lower())
        if role and role.result_dtype not in (None, *(self.signature.names[n] for n in self.signature.schemas.dtypes)):
            raise RegistrationError(f"result_dtype is {role.result_dtype!r}. Name a torch.dtype parameter of {name}.")
        self._check_tensor_names(filter(None, inplace or ()), "inplace")
        self.inplace_names = tuple(inplace or self.signature.tensor_names[: len(self.signature.outputs)])
        self._inplace_places = [None if own is None else self.signature.names.index(own) for own in self.inplace_names]
        """The same, as places among the arguments."""
        self.updates = None in self.inplace_names or any(op.role and op.role.updates for op in self._members)
        """Whether the outputs that `inplace_names` names are new states of those arguments."""
        self.patterns: list[Pattern] = []
        self.form: Any = self.rowwise and functools.partial(default_form, self.signature, self.rowwise)
        self.derivative: Derivative | None = None
        self._check: Callable[[Args], None] | None = None
        self._fake: Callable[[Args], Any] | None = None
        self._input_generator: Callable[..., Args] | None = None
        self._tolerances = dict(_TOLERANCES)

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def check(self, args: Args) -> None:
        """Raise an `ArgumentError` if no provider could serve `args`."""
        self.signature.check_types(args)
        if self._check is not None:
            self._check(args)

    def fake(self, args: Args) -> Any:
        """Empty outputs of the right shapes and dtypes, for fake or meta `args`."""
        self.check(args)
        with _torch.no_autocast():
            outputs = self.signature.unpack(self._fake(args) if self._fake else self.signature.call(self.native, args))
        return self.signature.pack([None if out is None else _torch.empty_beside(out, out.shape) for out in outputs])

    @property
    def has_own_fake(self) -> bool:
        return self._fake is not None

    def evaluate(self, args: Args, apply: Callable[[Any, Args], Any]) -> Any:
        """The op's result, where `apply(op, args)` gives that of an op that is not made of others."""
        return apply(self, args)

    @property
    def _members(self) -> tuple[Any, ...]:
        """The declared ops that it is made of."""
        return (self,)

    def span(self, args: Args) -> int | None:
        """`rowwise.span` for this call."""
        span = self.rowwise.span if self.rowwise else None
        return args[self.signature.names.index(span)] if isinstance(span, str) else span

    # What else an op can declare

    def register_check(self, check: F) -> F:
        """Decorate a function of the op's arguments that raises on impossible ones. It runs before any provider."""
        self._check = self.signature.adapt(check, f"the check of {self.name}")
        table.forget_orders()
        return check

    def register_fake(self, fake: F) -> F:
        """Decorate a function that makes empty outputs, where native cannot run on fake tensors, or is slow to."""
        self._fake = self.signature.adapt(fake, f"the fake of {self.name}", numbers=True)
        return fake

    def register_form(self, form: F) -> F:
        """Decorate a function `(stage, *args)` that calls the op's stage, where its kinds do not say how."""
        if not isinstance(self.role, Rowwise | Router):
            raise RegistrationError(f"{self.name} has no stage to call. Declare it with role=ir.Rowwise(...).")
        self.form = form
        table.forget_orders()
        return form

    def register_input_generator(self, generator: F) -> F:
        """Decorate a function `(tokens, width, dtype, device)` that returns typical positional arguments."""
        self._input_generator = generator
        return generator

    @property
    def has_input_generator(self) -> bool:
        return self._input_generator is not None

    def generate_inputs(self, *args: Any, **kwargs: Any) -> Args:
        if self._input_generator is None:
            raise OpirError(f"{self.name} has no input generator. Add one with @{self.name}.register_input_generator.")
        return tuple(self._input_generator(*args, **kwargs))

    def override_tolerance(self, dtype: torch.dtype, *, atol: float, rtol: float) -> None:
        """Say how far outputs of `dtype` may lie from native's."""
        if not (atol >= 0 and rtol >= 0):
            raise ArgumentError(f"{self.name}: atol={atol} and rtol={rtol} must both be zero or more.")
        self._tolerances[dtype] = Tolerance(atol, rtol)

    def tolerance(self, dtype: torch.dtype) -> Tolerance:
        """How far outputs of `dtype` may lie from native's. Types with no entry must match exactly."""
        return self._tolerances.get(dtype, Tolerance(0.0, 0.0))

    def _check_tensor_names(self, names: Iterable[str], option: str) -> None:
        for name in names:
            if name not in self.signature.tensor_names:
                raise RegistrationError(
                    f"{option} names {name!r}, which is not a tensor parameter of {self.name}. "
                    + choices(name, self.signature.tensor_names)
                )
