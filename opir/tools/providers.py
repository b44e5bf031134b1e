"""Which providers each op has on this machine."""

from collections.abc import Sequence

import attrs

from opir.ir import Op, Reject, registry
from opir.ir.composition import ComposedOp
from opir.ir.impl import Impl, Verdict


@attrs.frozen
class Offer:
    op: str
    priority: tuple[str, ...]
    """The list in force."""
    available: tuple[str, ...]
    unavailable: dict[str, str]
    """For each of the other providers, the reason."""


def offers(names: Sequence[str] = ()) -> list[Offer]:
    """For these ops; or for all, except the fused ones that have nothing but what their members give them."""
    registry.load_plugins()
    ops = list(map(registry.find, names)) or [op for op in registry.all_ops() if not _is_derived(op)]
    return [_offer(op) for op in sorted(ops, key=lambda op: op.name)]


def _is_derived(op: Op) -> bool:
    return isinstance(op, ComposedOp) and sum(impl.kernels is None for impl in op.impls.values()) == 1


def _availability(impl: Impl) -> Verdict:
    try:
        return impl.availability
    except Exception as error:
        return Reject(f"its `supported` raised {error!r}")


def _offer(op: Op) -> Offer:
    verdicts = {name: _availability(impl) for name, impl in op.impls.items()}
    reasons = {name: verdict.reason for name, verdict in verdicts.items() if isinstance(verdict, Reject)}
    return Offer(op.name, tuple(op.get_priority()), tuple(filter(verdicts.get, verdicts)), reasons)
