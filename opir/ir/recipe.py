"""A small graph of ops, some of whose outputs feed others' parameters."""

import collections
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import attrs

from opir.ir.op import Op
from opir.ir.signature import Args, Parameter

Slot = tuple[int, str]
"""A member's number and the name of one of its parameters."""
Port = tuple[int, int]
"""A member's number and that of one of its outputs."""


@attrs.frozen(slots=False)
class Recipe:
    """Producers come before their consumers. An output that feeds a member is not returned."""

    members: tuple[Op, ...]
    links: frozenset[tuple[Slot, Port]] = frozenset()
    shared: frozenset[tuple[Slot, Slot]] = frozenset()
    """Slots that take the argument of an earlier one."""

    @functools.cached_property
    def _parameters(self) -> dict[Slot, Parameter]:
        fed = dict(self.links) | dict(self.shared)
        free = {
            (number, parameter.name): parameter
            for number, member in enumerate(self.members)
            for parameter in member.signature.parameters
            if (number, parameter.name) not in fed
        }
        return free if len(self.members) == 1 else dict(sorted(free.items(), key=lambda item: _by_keyword(item[1])))

    @functools.cached_property
    def slots(self) -> list[Slot]:
        """What each of the whole's arguments is for: required ones in member order, then the rest."""
        return list(self._parameters)

    @functools.cached_property
    def ports(self) -> list[Port]:
        """Where each of the whole's outputs comes from, the last member's first."""
        used = {port for _, port in self.links}
        numbered = reversed(list(enumerate(self.members)))
        return [
            (n, out) for n, member in numbered for out in range(len(member.signature.outputs)) if (n, out) not in used
        ]

    @functools.cached_property
    def parameter_names(self) -> dict[Slot, str]:
        """Names that clash get their op's name in front, and an ordinal from its second use on."""
        uses = collections.Counter(name for _, name in self.slots)

        def prefix(number: int) -> str:
            ordinal = self.members[:number].count(self.members[number])
            return f"{self.members[number].name}_" + (f"{ordinal}_" if ordinal else "")

        names = {slot: slot[1] for slot in self.slots}
        for number, name in (slot for slot in self.slots if uses[slot[1]] > 1):
            unique = prefix(number) + name
            while unique in names.values():
                unique += "_"
            names[number, name] = unique
        return names

    def signature(self) -> inspect.Signature:
        parameters = [
            parameter.replace(
                name=self.parameter_names[slot],
                kind=Parameter.KEYWORD_ONLY if _by_keyword(parameter) else Parameter.POSITIONAL_OR_KEYWORD,
            )
            for slot, parameter in self._parameters.items()
        ]
        outputs = tuple(self.members[number].signature.outputs[out] for number, out in self.ports)
        return inspect.Signature(parameters, return_annotation=tuple[outputs] if len(outputs) > 1 else outputs[0])  # type: ignore[valid-type]

    def afresh(self) -> "Recipe":
        """An equal recipe that remembers nothing of its members' signatures."""
        _part.cache_clear()
        return attrs.evolve(self)

    def fits_its_members(self) -> bool:
        slots = [*(slot for slot, _ in self.links), *itertools.chain.from_iterable(self.shared)]
        return all(name in self.members[number].signature.names for number, name in slots) and all(
            out < len(self.members[number].signature.outputs) for _, (number, out) in self.links
        )

    def fed_by(self, producers: Mapping[Slot, "Recipe"]) -> "Recipe":
        """This recipe after the `producers`, the first output of each going to its slot."""
        members: list[Op] = []
        links, shared, starts = set(), set(), []
        for part in (*producers.values(), self):
            start = len(members)
            starts.append(start)
            links |= {((n + start, name), (m + start, out)) for (n, name), (m, out) in part.links}
            shared |= {((n + start, name), (m + start, other)) for (n, name), (m, other) in part.shared}
            members += part.members
        for start, ((number, name), producer) in zip(starts, producers.items(), strict=False):
            links.add(((number + starts[-1], name), (producer.ports[0][0] + start, producer.ports[0][1])))
        return Recipe(tuple(members), frozenset(links), frozenset(shared))

    def groupings(self) -> Iterator[list[tuple[int, ...]]]:
        """The ways to cut it into two or more connected groups of members, fewest cuts first."""
        links = sorted(self.links)
        for kept in itertools.chain.from_iterable(
            itertools.combinations(links, n) for n in reversed(range(len(links)))
        ):
            group = {number: {number} for number in range(len(self.members))}
            for (consumer, _), (producer, _) in kept:
                joined = group[consumer] | group[producer]
                group.update(dict.fromkeys(joined, joined))
            groups = sorted({tuple(sorted(members)) for members in group.values()}, key=max)
            if self._can_run_in_turn(groups):
                yield groups

    def _can_run_in_turn(self, groups: Sequence[tuple[int, ...]]) -> bool:
        """A group returns no output that it uses itself, and can take only what earlier groups return."""
        turn = {number: place for place, members in enumerate(groups) for number in members}
        inner = {port for (consumer, _), port in self.links if turn[consumer] == turn[port[0]]}
        crossing = [(consumer, port) for (consumer, _), port in self.links if turn[consumer] != turn[port[0]]]
        return len(groups) > 1 and all(port not in inner and turn[port[0]] < turn[n] for n, port in crossing)

    def run(
        self, args: Args, apply: Callable[["Recipe", Args], Sequence[Any]], groups: Sequence[tuple[int, ...]] = ()
    ) -> list[Any]:
        """The outputs, where `apply` gives those of each group of members; by default, of each member."""
        given, fed = dict(zip(self.slots, args, strict=True)), dict(self.links)
        given |= {slot: given[earlier] for slot, earlier in self.shared}
        made: dict[Port, Any] = {}
        for group in groups or [(number,) for number in range(len(self.members))]:
            part = _part(self, group)
            slots = [(group[number], name) for number, name in part.slots]
            outputs = apply(part, tuple(made[fed[slot]] if slot in fed else given[slot] for slot in slots))
            made.update({(group[number], out): outputs[place] for place, (number, out) in enumerate(part.ports)})
        return [made[port] for port in self.ports]


@functools.cache
def _part(whole: Recipe, group: tuple[int, ...]) -> Recipe:
    def within(pairs: frozenset[Any]) -> frozenset[Any]:
        inner = ((a, b) for a, b in pairs if a[0] in group and b[0] in group)
        return frozenset(((group.index(n), name), (group.index(m), other)) for (n, name), (m, other) in inner)

    shared = within(whole.shared) if len(group) > 1 else frozenset()  # a lone op takes all of its arguments
    return Recipe(tuple(whole.members[number] for number in group), within(whole.links), shared)


def _by_keyword(parameter: Parameter) -> bool:
    return parameter.default is not Parameter.empty or parameter.kind == Parameter.KEYWORD_ONLY
