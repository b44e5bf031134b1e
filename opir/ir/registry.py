"""All ops: by name and by torch op, which of them are built in, and how often their definitions have changed.

Its functions return ops as `Any`, since `Op` is built on this module.
"""

from collections.abc import Iterable
from typing import Any

from opir.dispatch import plugins, table
from opir.errors import RegistrationError, UnknownNameError
from opir.ir.definition import Definition
from opir.ir.patterns import Pattern

_BY_NAME: dict[str, Any] = table.BY_NAME
_BY_TORCH_OP: dict[Any, Definition] = {}
_BUILT_IN: set[Definition] = set()
_REPLACED: list[Definition] = []
_REWRITES: list[Any] = []

_RESERVED = {"rms_norm", "fused_add_rms_norm", "silu_and_mul", "gelu_and_mul", "static_quant", "dynamic_quant"}
_RESERVED |= {"rotary_embedding", "apply_rotary"}
"""These names have always been opir's. Users may have declared any other before opir did, so their op takes it."""
_IN_TORCH_OPS = _RESERVED | {"linear", "scaled_linear", "residual_add", "attention", "cached_attention"}
_IN_TORCH_OPS |= {f"{name}_backward" for name in ("rms_norm", "silu_and_mul", "gelu_and_mul", "apply_rotary")}
"""The built-in ops that are `torch.ops.opir.<name>`. Later ones leave that to users, whose saved programs hold it."""


def add(op: Definition) -> None:
    """Enter a new op, or a new definition of one. An op that gives way to it becomes `builtin_<name>`."""
    if (holder := _BY_NAME.get(op.name)) is op:
        _REPLACED.append(op)
    elif holder:
        _BY_NAME[f"builtin_{op.name}"] = holder
        holder.name = f"builtin_{op.name}"
    _BY_NAME[op.name] = op
    if holder:
        table.forget_orders()


def add_torch_ops(op: Definition, torch_ops: Iterable[Any]) -> None:
    for torch_op in torch_ops:
        _BY_TORCH_OP[torch_op] = _BY_TORCH_OP[torch_op.overloadpacket] = op


def add_pattern(op: Definition, pattern: Pattern) -> None:
    def remove() -> None:
        op.patterns = [other for other in op.patterns if other is not pattern]
        note_rewrite(pattern)

    op.patterns.append(pattern)
    note_rewrite(pattern)
    plugins.undo_on_failure(remove)


def note_rewrite(source: Any) -> None:
    """A pattern or a pass has come or gone, so graphs would now be rewritten differently."""
    _REWRITES.append(source)


def remove(op: Definition) -> None:
    del _BY_NAME[op.name]


def check_free(name: str) -> None:
    holder = _BY_NAME.get(name)
    gives_way = holder in _BUILT_IN and holder.signature.name == name and name not in _RESERVED  # type: ignore[union-attr]
    if holder is None or (gives_way and f"builtin_{name}" not in _BY_NAME):
        return
    if is_built_in(holder):
        fix = "It is one of opir's, which cannot be replaced. Give it a provider with register_impl"
    else:
        fix = "To redefine it, as in a notebook, write register_op(replace=True)"
    raise RegistrationError(
        f"An op named {name!r} is already registered. {fix}, or choose another name with register_op(name=...)."
    )


def torch_name(name: str) -> str:
    """What the torch op of a new op of this name is called."""
    if not is_sealed():
        return name if name in _IN_TORCH_OPS else f"opir_{name}"
    return f"{name}_own" if name in _IN_TORCH_OPS else name


def seal() -> None:
    """The ops declared so far are the built-in ones."""
    _BUILT_IN.update(all_ops())
    for op in _BUILT_IN:
        op._is_newcomer = op.name not in _IN_TORCH_OPS


def is_sealed() -> bool:
    return bool(_BUILT_IN)


def is_built_in(op: Definition) -> bool:
    """Did opir declare it, or compose it?"""
    return op in _BUILT_IN or len(op._members) > 1


def has_users_code(op: Definition) -> bool:
    """Did a user declare it, or one of its members?"""
    return not all(map(is_built_in, op._members))


def revision() -> int:
    """How many definitions have been replaced. Compiled code that runs without Dynamo's guards is keyed on it."""
    return len(_REPLACED)


def rewrites_revision() -> int:
    """The same for patterns and passes."""
    return len(_REWRITES)


def get(name: str) -> Any:
    return _BY_NAME.get(name)


def find(name: str) -> Any:
    """The op that a pickle names. One that names a newer built-in op so was written for a user's op."""
    if (op := plugins.find_op(name))._is_newcomer:
        raise UnknownNameError(f"There is no op of yours named {name!r}. Import the module that declares it first.")
    return op


def built_in(name: str) -> Any:
    """The built-in op that was declared under this name, even if a user's op has taken that."""
    return next(op for op in _BUILT_IN if op.signature.name == name)


def op_of(target: Any) -> Any:
    """The op whose torch op is this graph node's target, or None."""
    return _BY_TORCH_OP.get(target)


def principal(target: Any) -> Any:
    """The one torch op that stands for all of an op's, in every definition. Any other target stands for itself."""
    return op._first_torch_ops[None] if (op := op_of(target)) else target


def all_ops() -> list[Any]:
    return table.entries()


def load_plugins() -> None:
    """Register the providers of every installed plugin, and the adapters. No adapter's library is imported yet."""
    plugins.load()
