"""The part of an op that keeps its providers, and puts them in order."""

import abc
import contextlib
from collections.abc import Sequence

from opir.dispatch import plugins, priority, table
from opir.dispatch.arguments import Args
from opir.dispatch.impl import NATIVE, Impl
from opir.dispatch.selection import Order
from opir.dispatch.state import STATE, Priorities, layered
from opir.errors import RegistrationError

_RESERVED_PROVIDERS = (NATIVE, "runtime")


class Dispatcher(abc.ABC):
    """The base class of an op. It holds the op's providers, and their order under each priority."""

    _is_newcomer = False

    def __init__(self, name: str, native: Impl) -> None:
        self.name = name
        self.impls = {NATIVE: native}
        self._default: tuple[str, ...] | None = None
        self._orders: dict[Priorities, Order] = {}

    @abc.abstractmethod
    def check(self, args: Args) -> None:
        """Raise an `ArgumentError` if no provider could serve `args`."""

    def add_impl(self, impl: Impl) -> Impl:
        with table.LOCK:
            self._check_new_provider(impl.provider)
            self.impls[impl.provider] = impl
            table.forget_orders()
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
        table.forget_orders()

    def listing(self, priorities: Priorities) -> priority.Listing:
        return priority.listing(self, self._default, priorities)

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

    def _forget_orders(self) -> None:
        self._orders = {}

    def _check_new_provider(self, provider: str) -> None:
        table.check_name(provider, "a provider")
        if provider in _RESERVED_PROVIDERS:
            raise RegistrationError(f"The provider name {provider!r} is reserved. Choose another name.")
        plugins.make_room(provider)
        if provider in self.impls:
            raise RegistrationError(
                f"Provider {provider!r} is already registered for {self.name}. Choose another name."
            )
