"""Priority lists: reading them from users, and finding the one in force for an op."""

import contextlib
import functools
import os
from collections.abc import Iterable, Mapping, Sequence

import attrs

from opir.errors import ArgumentError, OpirError, UnknownNameError, choices
from opir.ir import registry
from opir.ir.impl import NATIVE
from opir.ir.state import Layer, Priorities, layered

BUILT_IN_DEFAULT = ("cuda", "triton", NATIVE)


@attrs.frozen
class Listing:
    """The priority list in force for one op."""

    providers: tuple[str, ...]
    strict: bool
    chosen: bool
    """False for the built-in default, which nobody asked for."""
    own: bool = False
    """Whether it was set for this op by name."""


def provider_list(providers: Iterable[str], op_name: str | None = None) -> tuple[str, ...]:
    """Check a user's list against the providers of one op, or of all ops."""
    if isinstance(providers, str) or not isinstance(providers, Iterable):
        raise ArgumentError(f"A priority is a list of provider names, such as ['triton', 'native'], not {providers!r}.")
    names = tuple(dict.fromkeys(providers))
    known = registry.provider_names([registry.find(op_name)] if op_name else None, names)
    for name in names:
        if name not in known:
            owner = f"{op_name} has no" if op_name else "No op has a"
            raise UnknownNameError(f"{owner} provider {name!r}. {choices(name, known)}")
    return names


def make_layer(everywhere: Iterable[str] | None, per_op: Mapping[str, Iterable[str]], strict: bool = False) -> Layer:
    return Layer(
        None if everywhere is None else provider_list(everywhere),
        tuple((name, provider_list(providers, name)) for name, providers in sorted(per_op.items())),
        bool(strict),
    )


def set_priority(
    providers: Sequence[str] | None = None, /, *, strict: bool = False, **per_op: Sequence[str]
) -> contextlib.AbstractContextManager[None]:
    """Within the block, on this thread, try `providers` in order for every op, and `op_name=[...]` for single ops.

    An op skips the names that it lacks. The innermost block that covers an op wins. With `strict`, a call that no
    listed provider takes is an error, where it would fall back to native.
    """
    return layered(make_layer(providers, per_op, strict))


@functools.cache
def _environment_layer() -> Layer:
    """`OPIR_PRIORITY=triton,native`, or `triton,native;rms_norm=cuda`. Read once, at the first selection."""
    text = os.environ.get("OPIR_PRIORITY", "")
    lists = {}
    for part in filter(str.strip, text.split(";")):
        name, _, providers = part.rpartition("=")
        lists[name.strip()] = providers.replace(",", " ").split()
    try:
        return make_layer(lists.pop("", None), lists)
    except OpirError as error:
        raise UnknownNameError(f"OPIR_PRIORITY={text!r} cannot be used. {error}") from None


def listing(op_name: str, default: tuple[str, ...] | None, priorities: Priorities) -> Listing:
    """The innermost block that covers the op, else `OPIR_PRIORITY`, else the op's default, else the built-in one."""
    strict = False
    for layer in reversed((_environment_layer(), *priorities.layers)):
        providers = dict(layer.per_op).get(op_name, layer.everywhere)
        if providers is not None:
            return Listing(providers, strict or layer.strict, chosen=True, own=op_name in dict(layer.per_op))
        # A block that names no provider makes the lists around it strict.
        strict |= layer.strict and not layer.per_op
    if default is not None:
        return Listing(default, strict, chosen=True, own=True)
    own = tuple(name for name in BUILT_IN_DEFAULT if name in registry.find(op_name).impls)
    return Listing(own[:-1] if strict and len(own) > 1 else own, strict, chosen=False)
