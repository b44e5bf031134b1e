"""The ambient state, private to a thread like `torch.no_grad`: priorities, strictness and the wrap flag."""

import contextlib
import functools
import threading
from collections.abc import Iterator

import attrs


@attrs.frozen
class Layer:
    """What one `set_priority` asked for."""

    everywhere: tuple[str, ...] | None = None
    per_op: tuple[tuple[str, tuple[str, ...]], ...] = ()
    strict: bool = False
    opaque: bool = False
    """Whether it hides the blocks around it and the environment, so that other ops have their defaults."""


@attrs.frozen(eq=False)
class Priorities:
    """Nested `set_priority` blocks, outermost first. Made by `stack`, so that they hash fast, by identity."""

    layers: tuple[Layer, ...]
    text: str
    """The same, as a constant that Dynamo can guard."""


@functools.cache
def stack(*layers: Layer) -> Priorities:
    return Priorities(layers, repr(layers))


UNSET = stack()


class _State(threading.local):
    # Class-level defaults would escape Dynamo's guards.
    def __init__(self) -> None:
        self.priorities = UNSET
        # Two flags, not one with three values: traced code reads `never_wrap` alone, so that leaving an
        # `enable_torch_wrap(True)` block does not recompile.
        self.always_wrap = False
        self.never_wrap = False


STATE = _State()


@contextlib.contextmanager
def layered(layer: Layer) -> Iterator[None]:
    outer = STATE.priorities
    STATE.priorities = stack(*outer.layers, layer)
    try:
        yield
    finally:
        STATE.priorities = outer


@contextlib.contextmanager
def enable_torch_wrap(enable: bool = True) -> Iterator[None]:
    """Send every op call through its torch op (`True`), or straight to a provider, even while tracing (`False`).

    Outside such a block, a call goes through the torch op only while tracing or when a gradient is needed.
    """
    outer = STATE.always_wrap, STATE.never_wrap
    STATE.always_wrap, STATE.never_wrap = bool(enable), not enable
    try:
        yield
    finally:
        STATE.always_wrap, STATE.never_wrap = outer
