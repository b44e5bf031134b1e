"""The ops that there are, and which providers each has on this machine."""

import functools
from collections.abc import Sequence

import attrs

from opir.dispatch import plugins
from opir.dispatch.impl import Impl, Verdict
from opir.ir import Op, Reject, compose, registry
from opir.ir.fused import FusedOp


@attrs.frozen
class Offer:
    """The providers that one op has on this machine."""

    op: str
    priority: tuple[str, ...]
    """The list in force."""
    available: tuple[str, ...]
    unavailable: dict[str, str]
    """For each of the other providers, the reason."""


def offers(names: Sequence[str] = ()) -> list[Offer]:
    """The offers of these ops; or of all, except the fused ones that have only what their members give them."""
    registry.load_plugins()
    ops = list(map(find_op, names)) or [op for op in registry.all_ops() if not is_derived(op)]
    return [_offer(op) for op in sorted(ops, key=lambda op: op.name)]


def find_op(name: str) -> Op:
    """A composed op exists only once something has composed it, so a chain is made from its name."""
    if registry.get(name) is None and "__" in name.strip("_"):
        functools.reduce(compose, map(plugins.find_op, name.split("__")))
    return plugins.find_op(name)


def is_derived(op: Op) -> bool:
    """Is it a fused op with no provider but those that its members give it?"""
    return isinstance(op, FusedOp) and all(impl.function in (None, op.native) for impl in op.impls.values())


def _availability(impl: Impl) -> Verdict:
    try:
        return impl.availability
    except Exception as error:
        return Reject(f"its `supported` raised {error!r}")


def _offer(op: Op) -> Offer:
    verdicts = {name: _availability(impl) for name, impl in op.impls.items()}
    reasons = {name: verdict.reason for name, verdict in verdicts.items() if isinstance(verdict, Reject)}
    return Offer(op.name, tuple(op.get_priority()), tuple(filter(verdicts.get, verdicts)), reasons)
