"""How the parts of a compiled graph were made, so that another process can make them again."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

T = TypeVar("T")
Call = tuple[Callable[..., Any], tuple[Any, ...]]


class Recipes:
    """The calls that made the parts of one compiled graph."""

    def __init__(self) -> None:
        self.parts: dict[int, tuple[Any, Callable[[], Call]]] = {}
        """By the identity of each part: the part, and what gives the call that makes it."""
        self.effects: list[Call] = []
        """What else the compile did, such as counting itself."""


class _Current(threading.local):
    recipes: Recipes | None = None


_CURRENT = _Current()


@contextlib.contextmanager
def noting(recipes: Recipes | None) -> Iterator[None]:
    outer, _CURRENT.recipes = _CURRENT.recipes, recipes
    try:
        yield
    finally:
        _CURRENT.recipes = outer


def are_noted() -> bool:
    return _CURRENT.recipes is not None


def note(part: T, call: Callable[[], Call]) -> T:
    """`call` is asked only if the part is saved."""
    if _CURRENT.recipes is not None:
        _CURRENT.recipes.parts[id(part)] = part, call
    return part


def make(factory: Callable[..., T], *args: Any) -> T:
    return note(factory(*args), lambda: (factory, args))


def do(effect: Callable[..., Any], *args: Any) -> None:
    """Call it now, and again wherever the graph is loaded."""
    effect(*args)
    if _CURRENT.recipes is not None:
        _CURRENT.recipes.effects.append((effect, args))
