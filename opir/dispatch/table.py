"""All ops by name, as far as priorities and plugins need to know them."""

import re
import threading
from typing import Protocol

from opir.dispatch.arguments import Args
from opir.dispatch.impl import Impl
from opir.errors import RegistrationError


class Entry(Protocol):
    """What this package needs of an op."""

    name: str
    impls: dict[str, Impl]
    _is_newcomer: bool
    """Whether it is a built-in op with a name that plugins have long been free to use."""

    def check(self, args: Args) -> None: ...
    def _forget_orders(self) -> None: ...


LOCK = threading.RLock()
"""Held while anything is registered, with opir or with torch."""

BY_NAME: dict[str, Entry] = {}


def entries() -> list[Entry]:
    return list(BY_NAME.values())


def forget_orders() -> None:
    """Call after any change to what an op would choose."""
    for op in entries():
        op._forget_orders()


def check_name(name: object, what: str) -> None:
    """Names end up in schemas, generated source and paths, so they are held to plain identifiers."""
    if not isinstance(name, str) or not re.fullmatch(r"_?[A-Za-z]\w*", name, re.ASCII):
        raise RegistrationError(
            f"{name!r} cannot name {what}. Start with a letter; use ASCII letters, digits and '_' alone."
        )
