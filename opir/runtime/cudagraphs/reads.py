"""Which attributes a plain callable may read, judged by the Python code that runs while it is recorded."""

import contextlib
import dis
import sys
import types
from collections.abc import Iterator
from typing import Any

from opir import _torch

_REFLECTION = frozenset(
    {"getattr", "hasattr", "vars", "dir", "eval", "exec", "format", "format_map", "attrgetter", "dumps"}
    | {"__dict__", "__getattribute__", "__getstate__", "__reduce_ex__"}
)
"""With these, code can read an attribute that it does not name."""
_PLUMBING = ("torch.", "opir.")
"""Their reflection finds weights, ops and settings, and not the user's numbers, PyTorch's containers aside."""


class Reads:
    """The names in all code that has run under `watching`."""

    def __init__(self) -> None:
        self._names: set[str] = set()
        self._anything = False

    def may_read(self, name: str) -> bool:
        return self._anything or name in self._names

    def assume_anything(self) -> None:
        self._anything = True

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._anything |= sys.getprofile() is not None  # a profiler has the hook
        if self._anything:
            yield
            return
        importing: list[types.FrameType] = []
        seen: set[types.CodeType] = set()

        def note(frame: types.FrameType, event: str, _: Any) -> None:
            if importing:
                if event == "return" and frame is importing[0]:
                    importing.clear()
            elif event == "call" and frame.f_code.co_name == "_find_and_load":
                importing.append(frame)
            elif event == "call":
                if (code := frame.f_code) not in seen:
                    seen.add(code)
                    self._names.update(code.co_names, (held for held in code.co_consts if isinstance(held, str)))
                if _torch.enters_compiled_code(code) or (_reflects(code) and not _is_plumbing(frame)):
                    sys.setprofile(None)

        sys.setprofile(note)
        try:
            yield
        finally:
            if sys.getprofile() is note:
                sys.setprofile(None)
            else:  # the hook has given up, or another has taken its place
                self._anything = True


def _reflects(code: types.CodeType) -> bool:
    return not _REFLECTION.isdisjoint(code.co_names) or dis.opmap["MATCH_CLASS"] in code.co_code[::2]


def _is_plumbing(frame: types.FrameType) -> bool:
    """The standard library works for whoever calls it."""
    while (module := str(frame.f_globals.get("__name__"))).partition(".")[0] in sys.stdlib_module_names:
        if frame.f_back is None:
            break
        frame = frame.f_back
    return f"{module}.".startswith(_PLUMBING) and module != "torch.nn.modules.container"
