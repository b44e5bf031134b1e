"""An op: one typed, pure PyTorch function, with its providers."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar, overload

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.errors import ArgumentError, OpirError, RegistrationError, choices
from opir.ir import inplace, library, plugins, priority, registry, wrapping
from opir.ir.dispatch import Order
from opir.ir.gradients import Derivative
from opir.ir.impl import NATIVE, Impl, Support, Verdict
from opir.ir.signature import Args, Signature
from opir.ir.state import STATE, Priorities, layered

F = TypeVar("F", bound=Callable[..., Any])
Name = TypeVar("Name", str, str | None)
_RESERVED_PROVIDERS = (NATIVE, "runtime")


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


def _names(names: str | Iterable[Name]) -> tuple[str | Name, ...]:
    return (names,) if isinstance(names, str) else tuple(names)


@attrs.frozen
class Rowwise:
    """Declares that an op treats each row (last dimension) of `inputs` on its own. Kernels and fusion rely on it."""

    inputs: tuple[str, ...] = attrs.field(converter=_names)
    span: int | str | None = None
    """How many neighbouring columns a result depends on, or the parameter that says so. None is the whole row."""
    epilogue: bool = False
    """Whether `FusionPass` joins it to the rowwise ops that produce its rows."""


class Op:
    """Call it like its function. Make one with `register_op`."""

    def __init__(
        self,
        name: str,
        native: Callable[..., Any],
        rowwise: Rowwise | None,
        inplace_names: Sequence[str | None] | None,
    ) -> None:
        self._define(name, native, rowwise, inplace_names, replacing=False)

    def _define(
        self,
        name: str,
        native: Callable[..., Any],
        rowwise: Rowwise | None,
        inplace_names: Sequence[str | None] | None,
        replacing: bool,
    ) -> None:
        functools.update_wrapper(self, native, updated=())
        self.name = self.__name__ = name
        self.native = native
        self.signature = Signature(name, native)
        self.rowwise = rowwise
        if rowwise is not None:
            self._check_tensor_names(rowwise.inputs, "rowwise")
        self._check_tensor_names(filter(None, inplace_names or ()), "inplace")
        self.inplace_names = tuple(inplace_names or self.signature.tensor_names[: len(self.signature.outputs)])
        self.updates = None in self.inplace_names
        """Whether some outputs are new tensors, and the others new states of its arguments."""
        self.impls = {NATIVE: Impl(self.signature, NATIVE, native)}
        self.derivative: Derivative | None = None
        self._bind, self._describe = self.signature.bind, self.signature.describe
        self._check: Callable[[Args], None] | None = None
        self._fake: Callable[[Args], Any] | None = None
        self._input_generator: Callable[..., Args] | None = None
        self._tolerances = dict(_TOLERANCES)
        self._default: tuple[str, ...] | None = None
        self._orders: dict[Priorities, Order] = {}
        with registry.LOCK:
            if not replacing:
                registry.check_free(name)
            self._issue_torch_ops(replacing)
            if not replacing:
                self._first_torch_ops, self._first_signature = self._torch_ops, self.signature
            self._complete()
            registry.add(self)
            self._revision = registry.revision()

    def _issue_torch_ops(self, again: bool) -> None:
        self._torch_ops = library.define_op(self, again)
        self.torch_op = self._torch_ops[None]
        self._revision = registry.revision()
        registry.add_torch_ops(self, self._torch_ops.values())

    def _complete(self) -> None:
        """What a subclass must do before other threads can find the op."""

    def _redefine(
        self, native: Callable[..., Any], rowwise: Rowwise | None, inplace_names: Sequence[str | None] | None
    ) -> None:
        """Start afresh in the same object, so that whoever holds the op gets the new definition."""
        before = dict(vars(self))
        try:
            self._define(self.name, native, rowwise, inplace_names, replacing=True)
        except BaseException:
            vars(self).update(before)
            raise
        for other in registry.all_ops():
            other._follow(self)

    def _follow(self, replaced: "Op") -> None:
        """What a subclass must do when another op has a new definition."""

    def __repr__(self) -> str:
        return f"<op {self.name}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return registry.find, (self.name,)

    # Calling

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if _torch.dynamo_tracing():
            return wrapping.call_under_dynamo(self, self._bind(*args, **kwargs))
        if not _torch.function_mode_active():
            bound, key, requires_grad = self._describe(*args, **kwargs)
            if key is None or STATE.always_wrap or (requires_grad and torch.is_grad_enabled()) or _torch.observed():
                return wrapping.call_wrapped(self, bound)
            try:
                known = self._orders[STATE.priorities].routes[key]
            except KeyError:
                known = None
            return (known or self.order(STATE.priorities).route(bound, key)).run(bound)
        # A function mode, such as `torch.set_default_device`, would be asked about every size and stride.
        with _torch.no_function_modes():
            bound, key, requires_grad = self._describe(*args, **kwargs)
            route = None if wrapping.must_wrap(key, requires_grad) else self.order(STATE.priorities).route(bound, key)
            if route is not None and route.impl.kernels is not None:
                return route.run(bound)
        return wrapping.call_wrapped(self, bound) if route is None else route.run(bound)

    def inplace(self, /, *args: Any, **kwargs: Any) -> Any:
        """Write the results over the arguments named in `inplace_names`, and return those arguments."""
        if _torch.dynamo_tracing():
            return inplace.compute_and_copy(self, self._bind(*args, **kwargs))
        bound, key, requires_grad = self._describe(*args, **kwargs)
        if wrapping.must_wrap(key, requires_grad):
            return inplace.compute_and_copy(self, bound)
        return inplace.run(self, self.order(STATE.priorities).route(bound, key), bound)

    def dispatch(self, /, *args: Any, **kwargs: Any) -> Impl:
        """The provider that would serve this call."""
        if _torch.function_mode_active():
            with _torch.no_function_modes():
                bound, key, _ = self._describe(*args, **kwargs)
        else:
            bound, key, _ = self._describe(*args, **kwargs)
        return self.order(STATE.priorities).route(bound, key).impl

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
        return self.signature.pack([None if out is None else out.new_empty(out.shape) for out in outputs])

    @property
    def has_own_fake(self) -> bool:
        return self._fake is not None

    def evaluate(self, args: Args, apply: Callable[["Op", Args], Any]) -> Any:
        """The op's result, where `apply(op, args)` gives that of an op that is not made of others."""
        return apply(self, args)

    @property
    def _members(self) -> tuple["Op", ...]:
        """The declared ops that it is made of."""
        return (self,)

    def span(self, args: Args) -> int | None:
        """`rowwise.span` for this call."""
        span = self.rowwise.span if self.rowwise else None
        return args[self.signature.names.index(span)] if isinstance(span, str) else span

    # Providers and priorities

    def register_impl(
        self,
        provider: str,
        *,
        supported: Support = True,
        supports_args: Callable[..., Verdict] | None = None,
        overwrites: str | Iterable[str] = (),
        backward: Callable[..., Sequence[Tensor | None]] | None = None,
    ) -> Callable[[Callable[..., Any]], Impl]:
        """Decorate a function with the op's signature to add it as a provider.

        `supported` says whether it can run on this machine: a bool, a `Reject`, or a function that returns one.
        `supports_args` takes a call's arguments and returns True, False or a `Reject`. `overwrites` names the
        arguments that the function destroys; it is given copies of those. `backward(grads, *args, **kwargs)` returns
        a gradient or None for each tensor argument; without it, gradients come from native.
        """
        self._check_new_provider(provider)
        role = f"provider {provider!r} of {self.name}"
        overwritten = _names(overwrites)
        self._check_tensor_names(overwritten, "overwrites")
        predicate = self.signature.adapt(supports_args, f"supports_args for {role}") if supports_args else None

        def register(function: Callable[..., Any]) -> Impl:
            self.signature.check_same(function, role)
            return self.add_impl(
                Impl(self.signature, provider, function, None, supported, predicate, overwritten, backward)
            )

        return register

    def add_impl(self, impl: Impl) -> Impl:
        with registry.LOCK:
            self._check_new_provider(impl.provider)
            self.impls[impl.provider] = impl
            registry.forget_orders()
        return impl

    def supported_providers(self) -> list[str]:
        """The providers that can run on this machine."""
        return [name for name, impl in self.impls.copy().items() if impl.supported]

    def get_priority(self) -> list[str]:
        """The providers that a call tries here, in order. Native follows them, unless the priority is strict."""
        return [name for name in self.listing(STATE.priorities).providers if name in self.impls]

    def set_priority(
        self, providers: Sequence[str], *, strict: bool = False
    ) -> contextlib.AbstractContextManager[None]:
        """Within the block, on this thread, try `providers` in order for this op."""
        return layered(priority.make_layer(None, {self.name: providers}, strict))

    def set_default(self, providers: Sequence[str] | None) -> None:
        """Set the list that every thread uses where no other is set. None restores the built-in one."""
        self._default = None if providers is None else priority.provider_list(providers, self.name)
        registry.forget_orders()

    def listing(self, priorities: Priorities) -> priority.Listing:
        return priority.listing(self.name, self._default, priorities)

    def order(self, priorities: Priorities) -> Order:
        # Held in a local, so that an order made during `forget_orders` lands in the table that was dropped.
        orders = self._orders
        if priorities not in orders:
            orders[priorities] = self._make_order(priorities)
        return orders[priorities]

    def _make_order(self, priorities: Priorities) -> Order:
        listing = self.listing(priorities)
        names = dict.fromkeys(listing.providers if listing.strict else (*listing.providers, NATIVE))
        impls = self.impls.copy()  # another thread may be changing them
        lacking = [(name, plugins.why_missing(name)) for name in names if name not in impls]
        return Order(self, [impls[name] for name in names if name in impls], lacking)

    # What else an op can declare

    def register_check(self, check: F) -> F:
        """Decorate a function of the op's arguments that raises on impossible ones. It runs before any provider."""
        self._check = self.signature.adapt(check, f"the check of {self.name}")
        registry.forget_orders()
        return check

    def register_fake(self, fake: F) -> F:
        """Decorate a function that makes empty outputs, where native cannot run on fake tensors, or is slow to."""
        self._fake = self.signature.adapt(fake, f"the fake of {self.name}", numbers=True)
        return fake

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

    def _check_new_provider(self, provider: str) -> None:
        registry.check_name(provider, "a provider")
        if provider in _RESERVED_PROVIDERS:
            raise RegistrationError(f"The provider name {provider!r} is reserved. Choose another name.")
        plugins.make_room(provider)
        if provider in self.impls:
            raise RegistrationError(
                f"Provider {provider!r} is already registered for {self.name}. Choose another name."
            )

    def _check_tensor_names(self, names: Iterable[str], option: str) -> None:
        for name in names:
            if name not in self.signature.tensor_names:
                raise RegistrationError(
                    f"{option} names {name!r}, which is not a tensor parameter of {self.name}. "
                    + choices(name, self.signature.tensor_names)
                )


@overload
def register_op(function: Callable[..., Any], /, *, name: str | None = None, replace: bool = False) -> Op: ...
@overload
def register_op(
    *,
    name: str | None = None,
    rowwise: Rowwise | None = None,
    inplace: Sequence[str | None] | None = None,
    replace: bool = False,
) -> Callable[[Callable[..., Any]], Op]: ...
def register_op(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    rowwise: Rowwise | None = None,
    inplace: Sequence[str | None] | None = None,
    replace: bool = False,
) -> Any:
    """Declare an op. The function is its specification, schema, fake, native provider and default derivative.

    `inplace` names, for each output, the argument that `op.inplace` writes it over: by default the first tensors.
    An output with None there stays a new tensor, and the op then counts as one that updates state, such as a cache.

    With `replace`, an op of yours that already has the name gets this definition, and loses its providers.
    """
    if function is not None and not callable(function):
        raise RegistrationError(
            f"register_op decorates a function. To name an op, write register_op(name={function!r})."
        )

    def register(native: Callable[..., Any]) -> Op:
        op_name = getattr(native, "__name__", "") if name is None else name
        registry.check_name(op_name, "an op")
        inplace_names = None if inplace is None else _names(inplace)
        with registry.LOCK:
            if replace and (old := registry.get(op_name)) and not registry.is_built_in(old):
                old._redefine(native, rowwise, inplace_names)
                return old
        return Op(op_name, native, rowwise, inplace_names)

    return register if function is None else register(function)
