"""The table of all ops."""

import keyword
import re
import threading
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from opir.errors import RegistrationError, UnknownNameError, choices

if TYPE_CHECKING:
    from opir.ir.op import Op

LOCK = threading.RLock()
"""Held while anything is registered, with opir or with torch."""

_BY_NAME: dict[str, "Op"] = {}
_BY_TORCH_OP: dict[Any, "Op"] = {}
_BUILT_IN: set["Op"] = set()
_GIVING_WAY: set["Op"] = set()
_REPLACED: list["Op"] = []


def check_name(name: object, what: str) -> None:
    """Names end up in schemas, generated source and paths, so they are held to plain identifiers."""
    if not isinstance(name, str) or not re.fullmatch(r"_?[A-Za-z]\w*", name, re.ASCII):
        raise RegistrationError(
            f"{name!r} cannot name {what}. Start with a letter; use ASCII letters, digits and '_' alone."
        )


def is_keyword(name: str) -> bool:
    """Does Python or the parser of torch schemas reserve it?"""
    return keyword.iskeyword(name) or name in ("NoneType", "Ellipsis", "__debug__")


def add(op: "Op") -> None:
    """Enter a new op, or a new definition of one. An op that gives way to it becomes `builtin_<name>`."""
    if (holder := _BY_NAME.get(op.name)) is op:
        _REPLACED.append(op)
    elif holder:
        _GIVING_WAY.remove(holder)
        _BY_NAME[f"builtin_{op.name}"] = holder
        holder.name = f"builtin_{op.name}"
    _BY_NAME[op.name] = op
    if holder:
        forget_orders()


def add_torch_ops(op: "Op", torch_ops: Iterable[Any]) -> None:
    for torch_op in torch_ops:
        _BY_TORCH_OP[torch_op] = _BY_TORCH_OP[torch_op.overloadpacket] = op


def remove(op: "Op") -> None:
    del _BY_NAME[op.name]


def may_give_way(*ops: "Op") -> None:
    """These built-in ops came after users could declare their own under the same names, so a user's takes the name."""
    _GIVING_WAY.update(ops)


def check_free(name: str) -> None:
    if name not in _BY_NAME or (_BY_NAME[name] in _GIVING_WAY and f"builtin_{name}" not in _BY_NAME):
        return
    if is_built_in(_BY_NAME[name]):
        fix = "It is one of opir's, which cannot be replaced. Give it a provider with register_impl"
    else:
        fix = "To redefine it, as in a notebook, write register_op(replace=True)"
    raise RegistrationError(
        f"An op named {name!r} is already registered. {fix}, or choose another name with register_op(name=...)."
    )


def seal() -> None:
    """The ops declared so far are the built-in ones."""
    _BUILT_IN.update(all_ops())


def is_built_in(op: "Op") -> bool:
    """Did opir declare it, or compose it?"""
    return op in _BUILT_IN or len(op._members) > 1


def has_users_code(op: "Op") -> bool:
    """Did a user declare it, or one of its members?"""
    return not all(map(is_built_in, op._members))


def revision() -> int:
    """How many definitions have been replaced. Compiled code that runs without Dynamo's guards is keyed on it."""
    return len(_REPLACED)


def get(name: str) -> "Op | None":
    return _BY_NAME.get(name)


def find(name: str) -> "Op":
    if name not in _BY_NAME:
        _plugins().load_installed()
    if name not in _BY_NAME:
        raise UnknownNameError(f"There is no op {name!r}. {choices(name, list(_BY_NAME))}")
    return _BY_NAME[name]


def op_of(target: Any) -> "Op | None":
    """The op whose torch op is this graph node's target."""
    return _BY_TORCH_OP.get(target)


def principal(target: Any) -> Any:
    """The one torch op that stands for all of an op's, in every definition. Any other target stands for itself."""
    return op._first_torch_ops[None] if (op := op_of(target)) else target


def all_ops() -> list["Op"]:
    return list(_BY_NAME.values())


def load_plugins() -> None:
    """Register the providers of every installed plugin, and the adapters. No adapter's library is imported yet."""
    _plugins().load()


def _plugins() -> Any:
    from opir.ir import plugins  # it imports this module

    return plugins


def forget_orders() -> None:
    """Call after any change to what an op would choose."""
    for op in all_ops():
        op._orders = {}
