"""The starts of one function of one model: those of this process, and those on disk.

A file's name is `<slot>-<shape>-<conditions>-<guards>`, each a digest. It holds the conditions as a line of JSON, and
then a pickle.
"""

import contextlib
import json
import logging
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn

from opir import _disk, _torch
from opir.errors import ArgumentError
from opir.ir import registry
from opir.runtime import collector, shipped
from opir.runtime.config import CompilationConfig
from opir.runtime.sizes import OpenGraph
from opir.runtime.starts import pickling
from opir.runtime.starts.backend import Compiled, SavingBackend
from opir.runtime.starts.conditions import PRIORITY, conditions
from opir.runtime.starts.guards import changed, differing, reason
from opir.runtime.starts.portraits import digest
from opir.runtime.starts.start import Start, Variant

log = logging.getLogger(__name__)
_MOST_CANDIDATES = 16


def prepare(config: CompilationConfig) -> bool:
    """Check the settings, and unpack what `opir warm` has left. Are starts saved and loaded under this config?"""
    setting = os.environ.get("OPIR_SAVED_STARTS") or "1"
    if setting not in ("0", "1"):
        raise ArgumentError(f"OPIR_SAVED_STARTS is {setting!r}. Set it to 0 to turn saved starts off, or unset it.")
    _disk.bound()
    shipped.unpack(_disk.root(config.cache_dir))
    # A dump is of a graph that is compiled.
    return setting == "1" and config.dump_dir is None and _torch.compiles_and_caches()


class Store:
    """Finds, loads and saves the starts of one function of one model."""

    def __init__(
        self,
        function: Callable[..., Any],
        backend: SavingBackend,
        model: nn.Module,
        settings: Mapping[str, str] | None = None,
    ) -> None:
        """`settings` are the caller's own conditions."""
        self._function, self._backend, self._model, self._settings = function, backend, model, dict(settings or {})
        self._is_current: Callable[[], bool] = lambda: False
        """Whether what was read has outlived no `torch.compiler.reset`."""
        self._read: dict[Path, Start | str] = {}
        """What each file held, or why it is of no use."""
        self._conditions: dict[str, str] | str = ""
        """As of the last `look`; or why they cannot be told."""
        self._prefix = ""
        self._why = ""
        self.candidates: list[Start] = []
        """The saved starts whose conditions held at the last `look`, newest first."""

    @property
    def _root(self) -> Path:
        return _disk.root(self._backend.config.cache_dir)

    def _given(self, arguments: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(self._function.__code__.co_varnames, arguments, strict=False))

    @collector.paused()
    def look(self, most: int = _MOST_CANDIDATES) -> None:
        """Read the files for the process as it is now. Do so before each trace too."""
        self._backend.saves = prepare(self._backend.config)
        self.candidates, self._why, self._conditions = [], "", ""
        if not self._backend.saves:
            return
        self._conditions = self._conditions_now()
        if isinstance(self._conditions, str):
            self._backend.saves = False
            return
        if not self._is_current():
            self._read, self._is_current = {}, _torch.until_reset()
        self._prefix = self._prefix_for(self._conditions)
        paths = self._newest_first(f"{self._prefix}-*")[:most]
        for path in paths:
            if not isinstance(self._read.get(path), Start):
                self._read[path] = self._open(path)
        found = [self._read[path] for path in paths]
        self.candidates = [start for start in found if isinstance(start, Start)]
        self._why = next((why for why in found if isinstance(why, str)), "")

    def close(self) -> None:
        """Let go of what `look` has read."""
        self._read, self.candidates = {}, []

    def _conditions_now(self) -> dict[str, str] | str:
        try:
            with _torch.between_compiles():
                return conditions(self._backend.config, self._backend._priorities.in_force()) | self._settings
        except Exception as error:  # a fault in a priority or a plugin raises again in the compile
            return reason(error)

    def _prefix_for(self, known: dict[str, str]) -> str:
        kind = type(self._model)
        slot = digest(
            self._function.__module__, self._function.__name__, kind.__module__, kind.__qualname__, self._backend.tag
        )
        shape = digest(
            [(name, *held.shape) for name, held in self._model.named_parameters() if not nn.parameter.is_lazy(held)]
        )
        return f"{slot}-{shape}-{digest(sorted(known.items()))}"

    def _newest_first(self, pattern: str) -> list[Path]:
        times = {}
        with contextlib.suppress(OSError):
            for path in (self._root / "starts").glob(pattern):
                with contextlib.suppress(OSError):  # another process may be deleting it
                    times[path] = path.stat().st_mtime_ns
        return sorted(times, key=times.__getitem__, reverse=True)

    def _open(self, path: Path) -> Start | str:
        if (data := _disk.read(path)) is None:
            return "its file is damaged"
        try:
            head, _, body = data.partition(b"\n")
            if (written_under := json.loads(head)) != self._conditions:
                return "its file is from another version, or for other settings"
            start = Start(*pickling.loads(body))
            start.conditions, difference = written_under, start.guards.difference  # type: ignore[union-attr]
        except Exception as error:
            return _unloadable(error)
        names, revision, is_current = self._function.__code__.co_varnames, registry.revision(), self._is_current

        def holds(arguments: Sequence[Any]) -> bool:
            given = dict(zip(names, arguments, strict=False))
            return registry.revision() == revision and is_current() and not difference(given, explain=False)

        start.holds = holds
        return start

    def load(self, start: Start, variant: Variant) -> Compiled | None:
        """The variant's graph. One that cannot be loaded is dropped."""
        if isinstance(variant.compiled, bytes):
            try:
                if isinstance(now := self._conditions_now(), str) or now != start.conditions:
                    return None
                with _torch.between_compiles():
                    variant.compiled = self._backend.load(variant.compiled)
            except Exception as error:
                start.variants.remove(variant)
                self._why = _unloadable(error)
                return None
        return variant.compiled

    def difference(self, arguments: Sequence[Any]) -> str:
        """Why no saved start has served, if there is one for this kind of model. Ask before anything runs."""
        if not self._backend.saves or isinstance(self._conditions, str):
            return ""
        found = (start.guards.difference(self._given(arguments)) for start in self.candidates)  # type: ignore[union-attr]
        if why := self._why or next(filter(None, found), ""):
            return why
        slot, shape, _ = self._prefix.split("-")
        for path in self._newest_first(f"{slot}-{shape}-*")[:1]:
            with contextlib.suppress(ValueError, TypeError, AttributeError):
                was, now = json.loads((_disk.read(path) or b"").partition(b"\n")[0]), self._conditions
                return "; ".join(changed(name, was.get(name), now.get(name)) for name in differing(now, was)[:3])
        return "the names or shapes of the parameters differ" if self._newest_first(f"{slot}-*") else ""

    def traced(self, source: Callable[..., Any]) -> Start | None:
        """The start of the trace that Dynamo has just made of `source`, a copy of the function."""
        trace, self._backend.trace = self._backend.trace, None
        versions = _torch.compiled_versions(source).values() if trace else ()
        function = next((each for each in versions if trace and trace.graph_name in each.__code__.co_names), None)
        if trace is None or function is None:
            return None
        guards: Any = self._conditions
        if self._backend.saves:
            try:
                guards = trace.guards()
            except Exception as error:
                guards = reason(error)
        start = Start(_torch.Rewritten.of(function, trace.graph_name), guards, [])
        start.conditions = self._conditions if isinstance(self._conditions, dict) else {}
        start.holds = lambda arguments: _torch.compiled_for(source, *arguments) is not None
        if isinstance(trace.graph, OpenGraph):
            start.graph, start.sizes, start.seconds = trace.graph, trace.graph.sizes, trace.seconds
        else:
            start.variants.append(Variant(trace.graph))
        return start

    def save(self, start: Start) -> str:
        """Write it with the variants that hold now. Returns why, if that was wanted and cannot be done."""
        if not start.conditions or isinstance(start.guards, str):
            return start.guards if isinstance(start.guards, str) else ""
        if isinstance(now := self._conditions_now(), str):
            return now
        names = differing(start.conditions, now)
        if name := next((name for name in names if name != PRIORITY), None):
            return f"{name} has changed since the trace"
        # What is still pickled was compiled under the priority of its file.
        is_moved = PRIORITY in names
        variants = [
            v for v in start.variants if (not is_moved if isinstance(v.compiled, bytes) else v.compiled.holds())
        ]
        try:
            with _torch.between_compiles():
                data = json.dumps(now).encode() + b"\n" + start.pickled(variants)
        except Exception as error:
            log.debug("A start cannot be saved.", exc_info=True)
            return reason(error)
        path = self._root / "starts" / f"{self._prefix_for(now)}-{start.guards.digest}"
        self._read.pop(path, None)
        return _disk.write(self._root, path, data) or ""


def _unloadable(error: Exception) -> str:
    log.debug("A saved start cannot be loaded.", exc_info=True)
    return f"it cannot be loaded ({type(error).__name__}: {str(error).partition(chr(10))[0]})"


def remark(differed: str, unsaved: str) -> str:
    """The text of a report's `saved_start`."""
    said = differed and f"Compiled again, since {differed}.", unsaved and f"Not saved, since {unsaved}."
    return " ".join(filter(None, said))
