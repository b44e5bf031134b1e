"""Fused ops: ordinary ops derived from a `Recipe`. A provider with a stage for each member serves the whole."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from opir import _torch
from opir.errors import OpirError, RegistrationError, choices
from opir.ir import priority, registry
from opir.ir.dispatch import Order
from opir.ir.impl import NATIVE, Impl
from opir.ir.op import Op, Rowwise
from opir.ir.recipe import Recipe, Slot
from opir.ir.signature import Args, tensors_in, with_tensors
from opir.ir.state import Priorities

_COMPOSED: dict[Recipe, "ComposedOp"] = {}


def compose(producer: Op, epilogue: Op, *, into: str | Sequence[str] | None = None) -> Op:
    """The op that passes the first output of `producer` to `epilogue`, named `producer__epilogue`.

    It takes its members' required arguments by position, in member order, and the rest by keyword; names that
    clash get their op's name in front. The epilogue's outputs come first. `into` names the epilogue's parameter,
    by default its first rows; with several names, each gets a producer of its own.
    """
    if _torch.dynamo_tracing():
        return registry.find(_composed_name(producer.name, epilogue.name, into))
    for given in (producer, epilogue):
        if not isinstance(given, Op):
            raise RegistrationError(f"compose takes ops, and {given!r} is not one. Declare it with @ir.register_op.")
    candidates = epilogue.signature.tensor_names
    names = (into,) if isinstance(into, str) else tuple(into or _row_inputs(epilogue)[:1])
    for name in names or (None,):
        if name not in candidates:
            raise RegistrationError(f"{epilogue.name} has no tensor parameter {name!r}. {choices(name, candidates)}")
    consumer = recipe_of(epilogue)
    slots = dict(zip(epilogue.signature.names, consumer.slots, strict=True))
    return op_of(consumer.fed_by({slots[name]: recipe_of(producer) for name in names}))


@_torch.constant_while_tracing
def _composed_name(producer: str, epilogue: str, into: str | Sequence[str] | None) -> str:
    return compose(registry.find(producer), registry.find(epilogue), into=into).name


def recipe_of(op: Op) -> Recipe:
    return op.recipe if isinstance(op, ComposedOp) else Recipe((op,))


def op_of(recipe: Recipe) -> Op:
    if len(recipe.members) == 1:
        return recipe.members[0]
    with registry.LOCK:
        if recipe not in _COMPOSED:
            _COMPOSED[recipe] = ComposedOp(recipe)
        return _COMPOSED[recipe]


def _row_inputs(op: Op) -> tuple[str, ...]:
    return op.rowwise.inputs if op.rowwise else op.signature.tensor_names


def _name(recipe: Recipe) -> str:
    """The members' names; then the links, unless they are a chain or all go to the last member's rows in order.

    Where members share a value, the links would not make a readable name, so a digest stands for them.
    """
    members = recipe.members
    if recipe.shared or len({port for _, port in recipe.links}) < len(recipe.links):
        digest = hashlib.sha256(repr((sorted(recipe.links), sorted(recipe.shared))).encode()).hexdigest()[:6]
        return "__".join([*(member.name for member in members), digest])
    last = len(members) - 1
    chain = {((n + 1, name), (n, 0)) for n in range(last) for name in _row_inputs(members[n + 1])[:1]}
    fan = {((last, name), (n, 0)) for n, name in enumerate(_row_inputs(members[last])[:last])}
    links = [] if recipe.links in (chain, fan) else sorted(recipe.links)
    unusual = [f"from{m}_{out}_to{n}_{name}" for (n, name), (m, out) in links]
    # A chain and a fan of the same members must not share a name.
    if last > 1 and recipe.links == chain != fan and len(fan) == last:
        unusual = ["chain"]
    return "__".join([*(member.name for member in members), *unusual])


def _free_name(recipe: Recipe) -> str:
    """A user's op may have the name, or be a member whose own name has `__` in it."""
    name = _name(recipe)
    while registry.get(name) or hasattr(torch.ops.opir, name):
        name += "_other"
    return name


def _updated(recipe: Recipe) -> list[str | None] | None:
    """For each output, the state that it updates, if any member updates state."""
    members, given = [(n, recipe.members[n], out) for n, out in recipe.ports], recipe.parameter_names
    names = [given.get((n, member.inplace_names[out] or "")) if member.updates else None for n, member, out in members]
    return names if any(names) else None


class ComposedOp(Op):
    """Where no fused kernel takes a call, its members serve it one by one, each under its own priority."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        super().__init__(_free_name(recipe), *self._definition())

    def _definition(self) -> tuple[Callable[..., Any], Rowwise | None, list[str | None] | None]:
        recipe, names = self.recipe, self.recipe.parameter_names
        rows: list[Slot] = [(n, name) for n, name in names if name in _row_inputs(recipe.members[n])]
        rowwise = Rowwise([names[slot] for slot in rows]) if all(m.rowwise for m in recipe.members) else None
        native = self._function(lambda member, args: member.signature.call(member.native, args))
        native.__doc__ = f"{', '.join(member.name for member in recipe.members)} in one op, rounding as each does."
        return native, rowwise, _updated(recipe)

    def _follow(self, replaced: Op) -> None:
        if replaced not in self.recipe.members:
            return
        self.recipe = self.recipe.afresh()
        if self.recipe.fits_its_members():
            self._redefine(*self._definition())
            return

        def refuse(*_args: Any, **_kwargs: Any) -> Any:
            raise OpirError(f"{replaced.name} was replaced, and no longer fits into {self.name}. Compose it again.")

        self._bind = self._describe = self.native = refuse
        del _COMPOSED[self.recipe]
        registry.remove(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return op_of, (Recipe(self.recipe.members, self.recipe.links, self.recipe.shared),)

    @property
    def _members(self) -> tuple[Op, ...]:
        return self.recipe.members

    def _complete(self) -> None:
        self._fake = lambda args: self.evaluate(args, Op.fake)
        self.adopt_kernels()

    @property
    def has_own_fake(self) -> bool:
        return any(member.has_own_fake for member in self.recipe.members)

    def evaluate(self, args: Args, apply: Callable[[Op, Args], Any]) -> Any:
        def member_outputs(part: Recipe, part_args: Args) -> Sequence[Any]:
            return part.members[0].signature.unpack(apply(part.members[0], part_args))

        return self.signature.pack(self.recipe.run(args, member_outputs))

    def check(self, args: Args) -> None:
        super().check(args)
        # With no other provider, the members run one by one and check for themselves.
        if len(self.impls) > 1:
            self.evaluate(args, _outline)

    def adopt_kernels(self) -> None:
        first, *others = self.recipe.members
        for name, impl in list(first.impls.items()):
            staged = (getattr(other.impls.get(name), "kernels", None) for other in others)
            if impl.kernels and all(staged) and name not in self.impls:
                self.add_impl(impl.kernels.impl_for(self))

    def _function(self, apply: Callable[[Op, Args], Any]) -> Callable[..., Any]:
        def function(*args: Any, **kwargs: Any) -> Any:
            return self.evaluate(self.signature.bind(*args, **kwargs), apply)

        function.__signature__ = self.recipe.signature()  # type: ignore[attr-defined]
        return function

    def _make_order(self, priorities: Priorities) -> Order:
        if self.listing(priorities).own:
            return super()._make_order(priorities)
        members = {member: member.listing(priorities) for member in self.recipe.members}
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
