"""What is registered when it is first needed: installed plugins, and the adapters that ship with opir."""

import contextlib
import functools
import inspect
import logging
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from opir.dispatch import table
from opir.dispatch.impl import NATIVE, Impl
from opir.errors import UnknownNameError, choices

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

log = logging.getLogger(__name__)
GROUP = "opir.providers"

# Not `table.LOCK`: another thread may be importing the same plugin, and need that one to finish.
_LOCK = threading.RLock()
_LOADING: list[str] = []
_UNDO: list[list[Callable[[], None]]] = []
"""For each plugin that is loading, innermost last: how to take back what it has registered."""
_TRIED: set["EntryPoint"] = set()
_UNFINISHED: dict[str, str] = {}
_ADAPTERS: dict[str, Callable[[], None]] = {}
_ADAPTED: set[str] = set()


def offer_adapter(name: str, register: Callable[[], None]) -> None:
    """Call `register` when the provider `name` is first asked for, unless someone else has taken the name."""
    _ADAPTERS[name] = register


def make_room(name: str) -> None:
    """Someone registers a provider of this name, so an adapter that has it leaves every op."""
    if name in _ADAPTED:
        _ADAPTED.remove(name)
        _remove(lambda impl: impl.provider == name)


def undo_on_failure(undo: Callable[[], None]) -> None:
    """If a plugin is registering something now and later raises, call `undo`.

    What another package registers as the plugin imports it is not the plugin's: that import will not run again.
    """
    importing = None
    for frame, _ in traceback.walk_stack(inspect.currentframe()) if _UNDO else ():
        if frame.f_code.co_name == "<module>":
            importing = importing or _package(frame.f_globals.get("__name__", ""))
        elif frame.f_code is _load.__code__:
            if importing in (None, _LOADING[-1]):
                _UNDO[-1].append(undo)
            return


def find_op(name: str) -> Any:
    """The op of this name, which an installed plugin may have yet to declare."""
    if name not in table.BY_NAME or table.BY_NAME[name]._is_newcomer:
        load_installed()
    if name not in table.BY_NAME:
        raise UnknownNameError(f"There is no op {name!r}. {choices(name, list(table.BY_NAME))}")
    return table.BY_NAME[name]


def provider_names(ops: Sequence[table.Entry] | None, wanted: Sequence[str]) -> set[str]:
    """The names that a priority list for `ops`, or for all ops, may hold. Plugins load if `wanted` needs them.

    The list may also name a plugin that failed or is still loading.
    """

    def registered() -> set[str]:
        return {provider for op in ops or table.entries() for provider in list(op.impls)}

    # Another thread may have registered a plugin's provider for some ops, and not yet for the rest.
    if _LOADING and not _importing(tuple(_LOADING)):
        with _LOCK:
            pass
    missing = set(wanted) - registered()
    if not missing:
        return registered()
    for name in sorted(missing):
        load(name)
    if not missing <= registered() | set(_UNFINISHED):
        # A plugin need not be named after its providers.
        load_installed()
    return registered() | (set(_UNFINISHED) & missing)


def _importing(packages: Sequence[str]) -> bool:
    """Is this thread in the import of one of the packages? Whoever loads its plugin then waits for this thread."""
    bodies = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code.co_name == "<module>")
    return any(_package(frame.f_globals.get("__name__", "")) in packages for frame in bodies)


@contextlib.contextmanager
def _loading(package: str) -> Iterator[None]:
    _LOADING.append(package)
    try:
        yield
    finally:
        _LOADING.pop()


def why_missing(provider: str) -> str:
    return _UNFINISHED.get(provider, "does not provide this op")


def load(provider: str | None = None) -> None:
    """Load the plugin or adapter of this name; with no name, all of them."""
    with _LOCK:
        load_installed(provider)
        for name in [name for name in _ADAPTERS if provider in (None, name)]:
            register = _ADAPTERS.pop(name)
            if name not in _UNFINISHED and not any(name in op.impls for op in table.entries()):
                with _loading(name):
                    register()
                _ADAPTED.add(name)


def load_installed(name: str | None = None) -> None:
    with _LOCK:
        for entry in _entry_points():
            if name in (None, entry.name) and entry not in _TRIED:
                _TRIED.add(entry)
                with _loading(_package(entry.value)):
                    _load(entry)


@functools.cache
def _entry_points() -> list["EntryPoint"]:
    from importlib import metadata

    try:
        return sorted(metadata.entry_points(group=GROUP), key=lambda entry: entry.name)
    except Exception as error:
        log.warning("No opir plugin is loaded: an installed package has damaged entry points (%r).", error)
        return []


def _load(entry: "EntryPoint") -> None:
    before = {impl for op in table.entries() for impl in list(op.impls.values())}
    _UNFINISHED[entry.name] = "its plugin is still loading"
    _UNDO.append([])
    try:
        target = entry.load()
        if inspect.isroutine(target):
            target()
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {error}"
        _UNFINISHED[entry.name] = f"its plugin failed to load ({cause})"
        log.warning("The opir plugin %r (%s) is left out. Fix or uninstall it. %s", entry.name, entry.value, cause)
        log.debug("The plugin's traceback:", exc_info=True)
        # What it registered before it failed may rely on what it never reached.
        package = _package(entry.value)
        with table.LOCK:
            for undo in reversed(_UNDO[-1]):
                undo()
            _remove(lambda impl: impl not in before and _is_from(impl, package))
    else:
        _UNFINISHED.pop(entry.name, None)
    finally:
        _UNDO.pop()


def _package(name: str) -> str:
    return name.partition(":")[0].partition(".")[0].strip()


def _is_from(impl: Impl, package: str) -> bool:
    return impl.provider != NATIVE and _package(getattr(impl.function, "__module__", None) or "") == package


def _remove(unwanted: Callable[[Impl], bool]) -> None:
    with table.LOCK:
        for op in table.entries():
            for impl in list(filter(unwanted, op.impls.values())):
                del op.impls[impl.provider]
        table.forget_orders()
