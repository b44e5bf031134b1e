"""The rules that open a composite op into its launches, and that run a router in the launch which it steers."""

from collections.abc import Iterator
from typing import Any

import attrs
from torch.fx import Node

from opir import _torch
from opir.dispatch.arguments import Args
from opir.distributed import sharding
from opir.errors import NoProviderError
from opir.ir import Op, Reject, composite, library
from opir.ir.roles import Composite, IndexedProduct, Router
from opir.lowering.fusion.join import launches
from opir.lowering.nodes import Call, described, needs_gradient
from opir.lowering.rewrite import Replace
from opir.lowering.selection import Selector


@attrs.frozen
class MixtureRules:
    """The rules for a mixture's router and experts."""

    selector: Selector
    _opened: dict[Any, composite.Launches | None] = attrs.field(factory=dict, init=False)

    def take_apart(self, node: Node) -> Replace | None:
        """Where a provider would launch the parts one by one anyway, they may as well join the ops around them."""
        call = Call.of(node)
        if call is None or not isinstance(call.op.role, Composite) or needs_gradient(node):
            return None
        if sharding.involved(args := call.values()):
            return None
        if (kind := (call.op, described(args))) not in self._opened:
            self._opened[kind] = self._launches(call.op, call.op.role, args)
        if (parts := self._opened[kind]) is None:
            return None
        return Replace([], [node], lambda *given: composite.run(parts, given, _emit), call.args)

    def _launches(self, op: Op, role: Composite, args: Args) -> composite.Launches | None:
        """None unless the priorities give each of them to the provider that the whole would get."""
        first, *others = self.selector.choice(op, args).candidates
        if others or first.kernels is None:
            return None
        parts, providers = composite.launches(role, args), set[str]()

        def ask(part: Op, given: Args) -> Any:
            providers.add(self.selector.provider(part, given))
            with _torch.faking(given):
                return part.fake(given)

        try:
            composite.run(parts, args, ask)
        except NoProviderError:
            return None
        return parts if providers == {first.provider} else None

    def join_router(self, node: Node) -> Iterator[Replace | Reject] | None:
        """Each block of the first product that the router steers repeats it, which is quicker than a launch."""
        router = Call.of(node)
        if router is None or not isinstance(router.op.role, Router) or needs_gradient(node):
            return None
        calls = map(Call.of, sorted(reader for _, output in router.outputs() for reader in output.users))
        product = next((call for call in calls if call and isinstance(call.op._members[0].role, IndexedProduct)), None)
        if product is None or self.selector.is_native(product.op, product.values()):
            return None
        return launches([[router, product]], self.selector)


def _emit(op: Op, args: Args) -> Any:
    return library.call(op, *args)
