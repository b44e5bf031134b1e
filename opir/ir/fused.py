"""Fused ops: ordinary ops derived from a `Group`. A provider with a stage for each member serves the whole."""

from collections.abc import Callable, Sequence
from typing import Any

import attrs
import torch

from opir import _torch
from opir.dispatch import priority, table
from opir.dispatch.arguments import Args, tensors_in, with_tensors
from opir.dispatch.impl import NATIVE, Impl
from opir.dispatch.selection import Order
from opir.dispatch.state import Priorities
from opir.errors import OpirError, RegistrationError, choices
from opir.ir import library, registry
from opir.ir.group import Builder, Group, Input, Part, Port, Slot, row_inputs
from opir.ir.op import Op
from opir.ir.roles import Lookup, Rowwise

_FUSED: dict[Group, "FusedOp"] = {}


def compose(producer: Op, epilogue: Op, *, into: str | Sequence[str] | None = None) -> Op:
    """The op that passes the first output of `producer` to `epilogue`, named `producer__epilogue`.

    It takes its members' required arguments by position, in member order, and the rest by keyword; names that
    clash get their op's name in front. The epilogue's outputs come first. `into` names the epilogue's parameter,
    by default its first rows; with several names, each gets a producer of its own.
    """
    if _torch.dynamo_tracing():
        return registry.get(_composed_name(producer.name, epilogue.name, into))
    for given in (producer, epilogue):
        if not isinstance(given, Op):
            raise RegistrationError(f"compose takes ops, and {given!r} is not one. Declare it with @ir.register_op.")
    candidates = epilogue.signature.tensor_names
    names = (into,) if isinstance(into, str) else tuple(into or row_inputs(epilogue)[:1])
    for name in names or (None,):
        if name not in candidates:
            raise RegistrationError(f"{epilogue.name} has no tensor parameter {name!r}. {choices(name, candidates)}")
    builder = Builder()
    fed = {name: builder.call(producer, [None] * len(producer.signature.names))[0] for name in dict.fromkeys(names)}
    builder.call(epilogue, map(fed.get, epilogue.signature.names))
    return op_of(builder.finish()[0])


@_torch.constant_while_tracing
def _composed_name(producer: str, epilogue: str, into: str | Sequence[str] | None) -> str:
    return compose(registry.get(producer), registry.get(epilogue), into=into).name


def op_of(group: Group) -> "FusedOp":
    with table.LOCK:
        if group not in _FUSED:
            _FUSED[group] = FusedOp(group)
        return _FUSED[group]


def _role(group: Group) -> Rowwise | None:
    roles = [op.rowwise for op in group.ops if op.rowwise]
    if len(roles) < len(group.members):
        return None
    names = group.input_names
    kinds = {
        name: Lookup(names.get((n, kind.index), name)) if isinstance(kind, Lookup) else kind
        for (n, own), name in names.items()
        if (kind := roles[n].kinds.get(own))
    }
    return Rowwise([name for (n, own), name in names.items() if own in roles[n].inputs], kinds=kinds)


def _updated(group: Group) -> list[str | None] | None:
    """For each output, the state that it updates, if any member updates state."""
    slots = [(port.member, group.ops[port.member], port.output) for port in group.outputs]
    names = [group.input_names.get((n, op.inplace_names[out] or "")) if op.updates else None for n, op, out in slots]
    return names if any(names) else None


class FusedOp(Op):
    """Where no fused kernel takes a call, its members serve it one by one, each under its own priority."""

    def __init__(self, group: Group) -> None:
        self.group = group
        super().__init__(library.free_name(group.name), *self._definition())

    def _definition(self) -> tuple[Callable[..., Any], Rowwise | None, list[str | None] | None]:
        native = self._function(lambda member, args: member.signature.call(member.native, args))
        native.__doc__ = f"{', '.join(member.name for member in self._members)} in one op, rounding as each does."
        return native, _role(self.group), _updated(self.group)

    def _follow(self, replaced: Op) -> None:
        if replaced not in self._members:
            return
        self.group = attrs.evolve(self.group)  # it remembers the old signature
        if self.group.fits_its_members():
            self._redefine(*self._definition())
            return

        def refuse(*_args: Any, **_kwargs: Any) -> Any:
            raise OpirError(f"{replaced.name} was replaced, and no longer fits into {self.name}. Compose it again.")

        self._bind = self._describe = self.native = refuse
        del _FUSED[self.group]
        registry.remove(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return op_of, (self.group,)

    @property
    def _members(self) -> tuple[Op, ...]:
        return self.group.ops

    def _complete(self) -> None:
        self._fake = lambda args: self.evaluate(args, Op.fake)
        self.adopt_kernels()

    @property
    def has_own_fake(self) -> bool:
        return any(member.has_own_fake for member in self._members)

    def evaluate(self, args: Args, apply: Callable[[Op, Args], Any]) -> Any:
        return self.signature.pack(self.group.run(args, lambda op, given: op.signature.unpack(apply(op, given))))

    def run_in_parts(self, parts: Sequence[Part], args: Args, call: Callable[[Op, Args], Sequence[Any]]) -> list[Any]:
        """The outputs, where `call` gives those of the op that each part is. `parts` is one of the group's splits."""
        group = self.group
        values: dict[Port | Slot, Any] = dict(zip(group.inputs, args, strict=True))
        for part in parts:
            builder, wires = Builder(), {source: Input(value) for source, value in values.items()}
            inner: dict[Any, Port] = {}
            for number in part:
                ports = builder.call(group.ops[number], (inner.get(s) or wires[s] for s in group.arguments(number)))
                inner |= {Port(number, out): port for out, port in enumerate(ports)}
            read = {*group.outputs, *(source for (n, _), source in group.sources.items() if n not in part)}
            if len(part) == 1:
                outputs = call(group.ops[part[0]], tuple(values[source] for source in group.arguments(part[0])))
                returned = list(inner.values())
            else:
                smaller, given = builder.finish(port for own, port in inner.items() if own in read)
                outputs, returned = call(op_of(smaller), given), smaller.outputs
            values |= {own: outputs[returned.index(port)] for own, port in inner.items() if port in returned}
        return [values[port] for port in group.outputs]

    def check(self, args: Args) -> None:
        super().check(args)
        # With no other provider, the members run one by one and check for themselves.
        if len(self.impls) > 1:
            self.evaluate(args, _outline)

    def adopt_kernels(self) -> None:
        first, *others = self._members
        for name, impl in list(first.impls.items()):
            staged = (getattr(other.impls.get(name), "kernels", None) for other in others)
            if impl.kernels and all(staged) and name not in self.impls:
                self.add_impl(impl.kernels.impl_for(self))

    def _function(self, apply: Callable[[Op, Args], Any]) -> Callable[..., Any]:
        def function(*args: Any, **kwargs: Any) -> Any:
            return self.evaluate(self.signature.bind(*args, **kwargs), apply)

        function.__signature__ = self.group.signature()  # type: ignore[attr-defined]
        return function

    def _make_order(self, priorities: Priorities) -> Order:
        if self.listing(priorities).own:
            return super()._make_order(priorities)
        members = {member: member.listing(priorities) for member in self._members}
        wishes = {member: listing for member, listing in members.items() if listing.chosen}
        impls: list[Impl] = []
        barred = []
        for name in next(iter(wishes.values())).providers if wishes else priority.BUILT_IN_DEFAULT:
            if name == NATIVE:
                break
            overruled = [m.name for m, wish in wishes.items() if _overrules(name, m, wish, [i.provider for i in impls])]
            if name not in self.impls:
                barred.append((name, "does not provide this op"))
            elif overruled and self.impls[name].supported:
                barred.append((name, f"would override the priority of {', '.join(overruled)}"))
            else:
                impls.append(self.impls[name])

        def serve(member: Op, args: Args) -> Any:
            args, key, _ = member.signature.describe_all(*args)
            return member.order(priorities).route(args, key).run(args)

        one_by_one = Impl(self.signature, NATIVE, self._function(serve))
        return Order(self, [*impls, one_by_one], barred, parts=[member.order(priorities) for member in members])


def _overrules(provider: str, member: Op, wish: priority.Listing, tried: list[str]) -> bool:
    """Would the fused kernel serve where the user wants something else for this member first?"""
    if provider not in wish.providers:
        return True
    before = wish.providers[: wish.providers.index(provider)]
    ahead = {name for name in before if name in member.impls and member.impls[name].supported}
    return bool(ahead if wish.own else ahead - set(tried))


def _outline(member: Op, args: Args) -> Any:
    """Check a member's arguments, and stand in for its outputs without their memory."""
    tensors = list(tensors_in(args))
    if _torch.is_fake(tensors[0]):
        with _torch.faking(args):
            return member.fake(args)
    member.check(args)
    meta = with_tensors(args, (torch.empty(t.shape, dtype=t.dtype, device="meta") for t in tensors))
    outputs = member.signature.unpack(member.fake(meta))
    return member.signature.pack(
        [None if out is None else tensors[0].new_empty((), dtype=out.dtype).expand(out.shape) for out in outputs]
    )
