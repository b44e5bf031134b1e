"""A group: the calls that a fused op is made of, in order, and what passes between them."""

import collections
import functools
import hashlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import attrs

from opir.dispatch.arguments import Args
from opir.ir.op import Op
from opir.ir.signature import Parameter

Slot = tuple[int, str]
"""A member's number and the name of one of its parameters."""
Part = tuple[int, ...]
"""The numbers of some members."""


@attrs.frozen
class Port:
    """One output of one member."""

    member: int
    output: int


@attrs.frozen
class Member:
    """One call. A parameter that `sources` does not name is an input of the group."""

    op: Op
    sources: tuple[tuple[str, Port | Slot], ...] = ()
    """The parameters that take an earlier member's output, or the same input as an earlier parameter."""


@attrs.frozen(slots=False)
class Group:
    """It returns the outputs that no member reads, and those in `kept`."""

    members: tuple[Member, ...]
    kept: frozenset[Port] = frozenset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Group, (self.members, self.kept)

    @property
    def ops(self) -> tuple[Op, ...]:
        return tuple(member.op for member in self.members)

    @functools.cached_property
    def sources(self) -> dict[Slot, Port | Slot]:
        return {(n, name): source for n, member in enumerate(self.members) for name, source in member.sources}

    @functools.cached_property
    def _links(self) -> dict[Slot, Port]:
        return {slot: source for slot, source in sorted(self.sources.items()) if isinstance(source, Port)}

    @functools.cached_property
    def inputs(self) -> dict[Slot, Parameter]:
        """In the order of the fused op's parameters: the required ones in member order, then the rest."""
        every = {(n, p.name): p for n, op in enumerate(self.ops) for p in op.signature.parameters}
        free = [(slot, parameter) for slot, parameter in every.items() if slot not in self.sources]
        return dict(sorted(free, key=lambda item: _by_keyword(item[1])))

    @functools.cached_property
    def outputs(self) -> list[Port]:
        """The last member's come first."""
        numbered = reversed(list(enumerate(self.ops)))
        every = [Port(n, out) for n, op in numbered for out in range(len(op.signature.outputs))]
        return [port for port in every if port in self.kept or port not in self._links.values()]

    @functools.cached_property
    def input_names(self) -> dict[Slot, str]:
        """Names that clash get their op's name in front, and an ordinal from its second use on."""
        names = {slot: slot[1] for slot in self.inputs}
        uses = collections.Counter(names.values())
        for number, name in (slot for slot in self.inputs if uses[slot[1]] > 1):
            ordinal = self.ops[:number].count(self.ops[number])
            unique = f"{self.ops[number].name}_" + (f"{ordinal}_" if ordinal else "") + name
            while unique in names.values():
                unique += "_"
            names[number, name] = unique
        return names

    def signature(self) -> inspect.Signature:
        parameters = [
            parameter.replace(
                name=self.input_names[slot],
                kind=Parameter.KEYWORD_ONLY if _by_keyword(parameter) else Parameter.POSITIONAL_OR_KEYWORD,
            )
            for slot, parameter in self.inputs.items()
        ]
        outputs = tuple(self.ops[port.member].signature.outputs[port.output] for port in self.outputs)
        return inspect.Signature(parameters, return_annotation=tuple[outputs] if len(outputs) > 1 else outputs[0])  # type: ignore[valid-type]

    @property
    def name(self) -> str:
        """The members' names; then the links, unless they are a chain or all go to the last member's rows in order.

        Where a value has several readers, a digest stands for the links. Priority files store these names.
        """
        names, last = [op.name for op in self.ops], len(self.members) - 1
        links = [(slot, attrs.astuple(port)) for slot, port in self._links.items()]
        shared = sorted(pair for pair in self.sources.items() if pair[0] not in self._links)
        if shared or self.kept or len(set(self._links.values())) < len(links):
            wiring = (links, shared, *sorted(map(attrs.astuple, self.kept)))
            return "__".join([*names, hashlib.sha256(repr(wiring).encode()).hexdigest()[:6]])
        chain = {((n + 1, name), (n, 0)) for n in range(last) for name in row_inputs(self.ops[n + 1])[:1]}
        fan = {((last, name), (n, 0)) for n, name in enumerate(row_inputs(self.ops[last])[:last])}
        if set(links) not in (chain, fan):
            return "__".join([*names, *(f"from{m}_{out}_to{n}_{name}" for (n, name), (m, out) in links)])
        # A chain and a fan of the same members must not share a name.
        return "__".join(names + ["chain"] * (last > 1 and set(links) == chain != fan and len(fan) == last))

    def fits_its_members(self) -> bool:
        """It may not, once one of them has a new definition."""
        return all(
            end.output < len(self.ops[end.member].signature.outputs)
            if isinstance(end, Port)
            else end[1] in self.ops[end[0]].signature.names
            for end in itertools.chain(self.sources, self.sources.values())
        )

    def splits(self) -> Iterator[list[Part]]:
        """The ways to run it as two or more connected parts in turn, those that cut the fewest links first."""
        links = [(slot[0], port.member) for slot, port in self._links.items()]
        for kept in (some for n in reversed(range(len(links))) for some in itertools.combinations(links, n)):
            part_of = {number: {number} for number in range(len(self.members))}
            for consumer, producer in kept:
                joined = part_of[consumer] | part_of[producer]
                part_of.update(dict.fromkeys(joined, joined))
            parts = sorted({tuple(sorted(part)) for part in part_of.values()}, key=max)
            if len(parts) > 1 and all(max(part_of[producer]) <= max(part_of[consumer]) for consumer, producer in links):
                yield parts

    def run(self, args: Args, call: Callable[[Op, Args], Sequence[Any]]) -> list[Any]:
        """The outputs, where `call` gives those of each member."""
        values: dict[Port | Slot, Any] = dict(zip(self.inputs, args, strict=True))
        for number, op in enumerate(self.ops):
            outputs = call(op, tuple(values[source] for source in self.arguments(number)))
            values |= {Port(number, out): outputs[out] for out in range(len(op.signature.outputs))}
        return [values[port] for port in self.outputs]

    def arguments(self, number: int) -> list[Port | Slot]:
        """Where each argument of a member comes from: another member's output, or one of `inputs`."""
        return [self.sources.get((number, name), (number, name)) for name in self.members[number].op.signature.names]


@attrs.frozen(eq=False)
class Input:
    """An argument from outside the group. The members that are given the same `Input` share one parameter."""

    value: Any


class Builder:
    """Records calls, whose arguments are `Port`s from earlier calls and values from outside, and makes their group."""

    def __init__(self) -> None:
        self._members: list[Member] = []
        self._slots: dict[Input, Slot] = {}
        self._kept: set[Port] = set()

    def call(self, op: Op, args: Iterable[Any]) -> tuple[Port, ...]:
        """The call's outputs. A fused op adds its members."""
        wired = tuple(arg if isinstance(arg, Port | Input) else Input(arg) for arg in args)
        ports = op.signature.unpack(op.evaluate(wired, self._add))
        self._kept |= self._read().intersection(ports)
        return ports

    def finish(self, returned: Iterable[Port] = ()) -> tuple[Group, Args]:
        """The group, which also returns `returned`, and its arguments."""
        group = Group(tuple(self._members), frozenset(self._kept | self._read().intersection(returned)))
        given = {slot: argument.value for argument, slot in self._slots.items()}
        return group, tuple(given[slot] for slot in group.inputs)

    def _read(self) -> set[Port]:
        return {source for member in self._members for _, source in member.sources if isinstance(source, Port)}

    def _add(self, op: Op, args: Args) -> Any:
        number, sources = len(self._members), []
        for name, arg in zip(op.signature.names, args, strict=True):
            source = arg if isinstance(arg, Port) else self._slots.setdefault(arg, (number, name))
            if source != (number, name):
                sources.append((name, source))
        self._members.append(Member(op, tuple(sources)))
        return op.signature.pack([Port(number, out) for out in range(len(op.signature.outputs))])


def row_inputs(op: Op) -> tuple[str, ...]:
    return op.rowwise.inputs if op.rowwise else op.signature.tensor_names


def _by_keyword(parameter: Parameter) -> bool:
    return parameter.default is not Parameter.empty or parameter.kind == Parameter.KEYWORD_ONLY
