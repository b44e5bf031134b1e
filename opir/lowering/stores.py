"""Stores, which are the `copy_` calls that keep an op's new state. They move with the op that they follow."""

from typing import Any

from torch.fx import Node

from opir.lowering.edit import Replace
from opir.lowering.effects import storages


def with_its_stores(change: Replace) -> Replace:
    """The change, which also makes those stores of its results that lie among the nodes that it covers.

    The editor would otherwise see a write to an input part-way, and refuse.
    """
    covered = change.covered
    found = [(n, user) for n, result in enumerate(change.results) for user in result.users if _stores(user, result)]
    early = [(n, store) for n, store in found if store < covered[-1] and _can_move(store, change)]
    if not early:
        return change
    early.sort(key=lambda pair: pair[1])
    stores = [store for _, store in early]
    # A result that is only stored need not keep its strides.
    read = [n for n, result in enumerate(change.results) if not set(result.users) <= set(stores)]

    def build(args: tuple[Any, ...], targets: list[Any]) -> Any:
        results = change.build(*args)
        for target, (number, _) in zip(targets, early, strict=True):
            target.copy_(results[number])
        return [results[number] for number in read]

    args = change.args, [store.args[0] for store in stores]
    return Replace([*covered, *stores], [change.results[n] for n in read], build, args, change.keep_strides)


def _stores(node: Node, result: Node) -> bool:
    is_copy = node.op == "call_method" and node.target == "copy_" and not node.kwargs and not node.users
    return is_copy and node.args[1:] == (result,)


def _can_move(store: Node, change: Replace) -> bool:
    """Not if a covered node reads the new state, and would then see the old one; nor if it overwrites a result."""
    later = [source for node in change.covered if node > store for source in node.all_input_nodes]
    return storages(store.args[:1]).isdisjoint(storages([*later, *change.results]))
