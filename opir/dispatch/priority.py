"""Priority lists: reading them from users, and finding the one in force for an op."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence

import attrs

from opir.dispatch import plugins, priority_file, table
from opir.dispatch.impl import NATIVE
from opir.dispatch.priority_file import PriorityFile
from opir.dispatch.state import STATE, Layer, Priorities, layered
from opir.errors import ArgumentError, OpirError, PriorityFileError, UnknownNameError, choices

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
    names = tuple(providers)
    for name in names:
        if not isinstance(name, str):
            raise UnknownNameError(f"The priority list holds {name!r}. Give each provider's name, such as 'triton'.")
    names = tuple(dict.fromkeys(names))
    ops = None if op_name is None or _yet_to_be_composed(op_name) else [plugins.find_op(op_name)]
    known = plugins.provider_names(ops, names)
    for name in names:
        if name not in known:
            owner = f"{op_name} has no" if op_name else "No op has a"
            raise UnknownNameError(f"{owner} provider {name!r}. {choices(name, known)}")
    return names


def _yet_to_be_composed(name: str) -> bool:
    """Could a compile make an op of this name? That is its members' names, and then perhaps how they are linked.

    An unknown member raises.
    """
    members = re.sub(r"__(chain|[0-9a-f]{6}|from\d+_\d+_to\w+)$", "", str(name)).split("__")
    return name not in table.BY_NAME and len(members) > 1 and all(map(plugins.find_op, members))


def load(path: str | os.PathLike[str]) -> PriorityFile:
    """Read a priority file, and check its names."""
    found = priority_file.read(path)
    try:
        make_layer(None, found.priority)
    except UnknownNameError as error:
        raise PriorityFileError(
            f"The priority file {path} cannot be used. {error} Correct the name, install or import the code that "
            "registers it, or write a new file with `opir tune`."
        ) from None
    return found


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
def _environment() -> tuple[Layer, str | None]:
    """`OPIR_PRIORITY`, and the device that it was tuned on. Read once, at the first selection."""
    text = os.environ.get("OPIR_PRIORITY", "").strip()
    # No name has a dot or a slash. A list that makes sense wins over a file that happens to be called the same.
    if not re.search(r"[./\\]", text):
        try:
            return _written_layer(text), None
        except UnknownNameError:
            if not os.path.isfile(text):
                raise
    try:
        found = load(text)
    except PriorityFileError as error:
        raise PriorityFileError(f"OPIR_PRIORITY: {error}") from None
    return make_layer(None, found.priority), found.device


def environment_device() -> str | None:
    """The device of the file that `OPIR_PRIORITY` names, where that is in force."""
    return None if any(layer.opaque for layer in STATE.priorities.layers) else _environment()[1]


def _written_layer(text: str) -> Layer:
    """`triton,native`, or `triton,native;rms_norm=cuda`."""
    lists = {}
    for part in filter(str.strip, text.split(";")):
        name, _, providers = part.rpartition("=")
        lists[name.strip()] = providers.replace(",", " ").split()
    try:
        return make_layer(lists.pop("", None), lists)
    except OpirError as error:
        raise UnknownNameError(f"OPIR_PRIORITY={text!r} cannot be used. {error}") from None


def _in_force(priorities: Priorities) -> Sequence[Layer]:
    hiding = [place for place, layer in enumerate(priorities.layers) if layer.opaque]
    return priorities.layers[hiding[-1] :] if hiding else (_environment()[0], *priorities.layers)


def listing(op: table.Entry, default: tuple[str, ...] | None, priorities: Priorities) -> Listing:
    """The innermost block that covers the op, else `OPIR_PRIORITY`, else the op's default, else the built-in one."""
    strict = False
    for layer in reversed(_in_force(priorities)):
        providers = dict(layer.per_op).get(op.name, layer.everywhere)
        if providers is not None:
            return Listing(providers, strict or layer.strict, chosen=True, own=op.name in dict(layer.per_op))
        # A block that names no provider makes the lists around it strict.
        strict |= layer.strict and not layer.per_op
    if default is not None:
        return Listing(default, strict, chosen=True, own=True)
    own = tuple(name for name in BUILT_IN_DEFAULT if name in op.impls)
    return Listing(own[:-1] if strict and len(own) > 1 else own, strict, chosen=False)
