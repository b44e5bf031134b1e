"""An op: one typed, pure PyTorch function, with its providers."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, overload

import torch
from torch import Tensor

from opir import _torch
from opir.dispatch import table
from opir.dispatch.impl import Impl, Support, Verdict
from opir.dispatch.state import STATE
from opir.errors import RegistrationError
from opir.ir import inplace, library, partitions, registry, wrapping
from opir.ir.definition import Definition
from opir.ir.patterns import Pattern, Where
from opir.ir.roles import Role, Rowwise, as_names

Inplace = Sequence[str | None] | None


class Op(Definition):
    """Call it like its function. Make one with `register_op`."""

    def __init__(
        self, name: str, native: Callable[..., Any], role: Role | None, inplace: Inplace, lift: bool = False
    ) -> None:
        self._define(name, native, role, inplace, lift, replacing=False)

    def _define(
        self, name: str, native: Callable[..., Any], role: Role | None, inplace: Inplace, lift: bool, replacing: bool
    ) -> None:
        super().__init__(name, native, role, inplace)
        self._bind, self._describe = self.signature.bind, self.signature.describe
        own = self._pattern(native, "anywhere", {}) if lift else None
        with table.LOCK:
            if not replacing:
                registry.check_free(name)
            library.issue_torch_ops(self, replacing)
            if not replacing:
                self._first_torch_ops, self._first_signature = self._torch_ops, self.signature
            self._complete()
            registry.add(self)
            self._revision = registry.revision()
            if own:
                registry.add_pattern(self, own)

    def _complete(self) -> None:
        """What a subclass must do before other threads can find the op."""

    def _redefine(self, native: Callable[..., Any], role: Role | None, inplace: Inplace, lift: bool = False) -> None:
        """Start afresh in the same object, so that whoever holds the op gets the new definition."""
        before = dict(vars(self))
        try:
            self._define(self.name, native, role, inplace, lift, replacing=True)
        except BaseException:
            vars(self).update(before)
            raise
        for other in registry.all_ops():
            other._follow(self)

    def _follow(self, replaced: "Op") -> None:
        """What a subclass must do when another op has a new definition."""

    _is_sharded_by_pytorch = partitions.is_left_to_pytorch
    _row_places = partitions.row_places
    _partition = partitions.along

    def __reduce__(self) -> tuple[Any, ...]:
        return (registry.built_in if registry.is_built_in(self) else registry.find), (self.signature.name,)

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

        The function may leave out keyword-only parameters that have a default. It then declines the calls that set
        them, and `supports_args` and `backward` do not get them either.
        """
        self._check_new_provider(provider)
        role = f"provider {provider!r} of {self.name}"
        overwritten = as_names(overwrites)
        self._check_tensor_names(overwritten, "overwrites")
        asker = f"supports_args for {role}"
        if supports_args:  # so that a wrong one is an error at once
            self.signature.adapt(supports_args, asker)

        def register(function: Callable[..., Any]) -> Impl:
            left_out = self.signature.check_same(function, role)
            predicate = supports_args and self.signature.adapt(supports_args, asker, left_out=left_out)
            return self.add_impl(
                Impl(self.signature, provider, function, None, supported, predicate, overwritten, backward, left_out)
            )

        return register

    def register_pattern(
        self,
        function: Callable[..., Any] | None = None,
        /,
        *,
        fixed: Mapping[str, Any] | None = None,
        where: Where = "anywhere",
    ) -> Any:
        """Decorate another spelling of the op, which takes the op's parameters. Models that hold it get the op.

        It may return None for arguments that it is not meant for. `fixed` holds the values of parameters that it
        does not take. For a cheap op that Inductor serves as well on its own, `where` is "after_product", or
        "in_launch": only where a kernel joins it to another op.
        """

        def register(spelling: Callable[..., Any]) -> Callable[..., Any]:
            registry.add_pattern(self, self._pattern(spelling, where, fixed or {}))
            return spelling

        return register if function is None else register(function)

    def _pattern(self, function: Callable[..., Any], where: Where, fixed: Mapping[str, Any]) -> Pattern:
        pattern = Pattern(self.signature, function, where, dict(fixed), is_users=registry.is_sealed())
        if self.updates or (where != "anywhere" and self.rowwise is None):
            kind = "updates state" if self.updates else f"is not rowwise, which where={where!r} needs"
            raise RegistrationError(f"Cannot look for {pattern}: the op {kind}. Call it in the model instead.")
        # The built-in patterns are traced at the first compile, which keeps `import opir` quick.
        for outline in pattern.outlines if pattern.is_users else ():
            if any(registry.op_of(node.target) is self for node in outline.trace.root.graph.nodes):
                raise RegistrationError(f"Cannot look for {pattern}: it calls the op itself. Call its `native`.")
        return pattern


@overload
def register_op(
    function: Callable[..., Any], /, *, name: str | None = None, replace: bool = False, lift: bool = False
) -> Op: ...
@overload
def register_op(
    *,
    name: str | None = None,
    rowwise: Rowwise | None = None,
    inplace: Inplace = None,
    replace: bool = False,
    role: Role | None = None,
    lift: bool = False,
) -> Callable[[Callable[..., Any]], Op]: ...
def register_op(
    function: Callable[..., Any] | None = None,
    /,
    *,
    name: str | None = None,
    rowwise: Rowwise | None = None,
    inplace: Inplace = None,
    replace: bool = False,
    role: Role | None = None,
    lift: bool = False,
) -> Any:
    """Declare an op. The function is its specification, schema, fake, native provider and default derivative.

    `role` is a `Rowwise`, a `Product` or an `Attention`; `rowwise=` also takes the first. With `lift`, the function
    is a pattern too, and models that spell it out get the op.

    `inplace` names, for each output, the argument that `op.inplace` writes it over: by default the first tensors.
    An output with None there stays a new tensor, and the op then counts as one that updates state, such as a cache.

    With `replace`, an op of yours that already has the name gets this definition, and loses its providers.
    """
    if function is not None and not callable(function):
        raise RegistrationError(
            f"register_op decorates a function. To name an op, write register_op(name={function!r})."
        )
    if (role and rowwise) or not isinstance(role or rowwise, Role | None):
        raise RegistrationError("An op has one role. Pass role=ir.Rowwise(...), ir.Product(...) or ir.Attention(...).")

    def register(native: Callable[..., Any]) -> Op:
        op_name = getattr(native, "__name__", "") if name is None else name
        table.check_name(op_name, "an op")
        declared = native, role or rowwise, None if inplace is None else as_names(inplace), lift
        with table.LOCK:
            if replace and (old := registry.get(op_name)) and not registry.is_built_in(old):
                old._redefine(*declared)
                return old
        return Op(op_name, *declared)

    return register if function is None else register(function)
