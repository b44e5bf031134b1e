"""Why a call is left to transformers' own loop, and what would be fastest for it."""

import inspect
import os
import types
import warnings
from collections.abc import Iterator
from typing import Any

import attrs

TO_THE_STOCK_LOOP = "opir leaves this call of generate to transformers' own loop: "
"""How the warning of a refusal begins."""
_ENTRY = os.path.join(os.path.dirname(__file__), "generate.py"), "__call__"


@attrs.frozen
class Reason:
    """Why a call, or its prompt, is refused."""

    why: str
    of_the_call: bool = False
    """The model would take the fast loop with other arguments, or in another state."""
    static_may_serve: bool = True
    """Nothing has shown that transformers' own static cache would give other tokens."""

    def advice(self, model: Any) -> str:
        if self.of_the_call:
            return "It would be fastest without that, on opir's loop"
        if self.static_may_serve and getattr(model, "_can_compile_fullgraph", False):
            return "On a GPU it is fastest with cache_implementation='static', for which transformers compiles a step"
        return "That loop is the fastest for this model, with its default cache"


class Unsupported(Exception):
    """The call is for the stock loop. Raised before a processor or the random generator has seen it."""

    def __init__(self, why: str = "", of_the_call: bool = False, static_may_serve: bool = True) -> None:
        super().__init__(why)
        self.reason = Reason(why, of_the_call, static_may_serve)


def warn(message: str) -> None:
    """Warn at the line that called `generate`."""
    places = [(frame.f_code.co_filename, frame.f_code.co_name) for frame in frames(inspect.currentframe())]
    warnings.warn(message, stacklevel=places.index(_ENTRY) + 2)


def frames(frame: types.FrameType | None) -> Iterator[types.FrameType]:
    """`frame` and those that called it."""
    while frame:
        yield frame
        frame = frame.f_back
