"""Steps on made-up tokens, which show whether a model is right on a static state. No prompt can make one fail."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.errors import NoProviderError, UnknownNameError
from opir.hf import caches, rings, support
from opir.hf.feed import Feed
from opir.hf.library import first_line
from opir.hf.refusal import Unsupported
from opir.hf.snapshot import Snapshot
from opir.hf.state import State
from opir.hf.step import step

_PROMPT, LENGTH = 5, 7
_SEVERAL = 5
_WORDS = 97
"""Tokens that stand for pictures come later in a vocabulary."""
ATTEMPTS = 3
"""Rounding can send a token to another expert. That is rare, and a real fault shows with any tokens."""


def proven_state(model: Any, feed: Feed, rows: int, capacity: int) -> State:
    """A state on which the model steps as on its own cache: with rings if it can, or else with full-length layers."""
    *with_ring, _ = ring_sizes(caches.windows(caches.dynamic(model)), capacity)
    for size in with_ring:
        with contextlib.suppress(Unsupported):
            return proven(model, feed, State(model, rows, capacity, size))
    return proven(model, feed, State(model, rows, capacity, None))


def ring_sizes(windows: list[int | None], capacity: int) -> list[int | None]:
    """The ways to keep sliding layers, best first. None stands for full-length layers."""
    window = max(filter(None, windows), default=None)
    return [rings.ring_size(window), None] if window and rings.ring_size(window) < capacity else [None]


def proven(model: Any, feed: Feed, state: State) -> State:
    """`state`, if the model steps on it as on its own cache. What it held is lost."""
    snapshot = Snapshot(model)
    try:
        with snapshot.watching():
            agrees = any(_agrees(model, feed, state, snapshot, attempt) for attempt in range(ATTEMPTS))
    except (Unsupported, NoProviderError, UnknownNameError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise Unsupported(f"a step on a static cache fails ({first_line(error)})", static_may_serve=False) from error
    finally:
        snapshot.restore()
    if not agrees:
        raise Unsupported("a step on a static cache gives other logits than on a dynamic one", static_may_serve=False)
    return state


def _agrees(model: Any, feed: Feed, state: State, snapshot: Snapshot, attempt: int) -> bool:
    """Do two steps after a padded prompt end as on a dynamic cache, as far as rounding allows?"""
    ids = made_up_ids(model, state.rows, attempt)
    mask = torch.ones_like(ids)
    mask[:, 0] = 0

    def inputs(start: int, stop: int) -> dict[str, Any]:
        snapshot.restore()
        return {"input_ids": ids[:, start:stop].contiguous(), **feed.made_up(state.rows, start, stop)}

    def stock(cache: Any, start: int, stop: int) -> Tensor:
        given = inputs(start, stop) | {state.keyword: cache}
        given |= {"attention_mask": mask[:, :stop]} if feed.masked or not start else {}
        given |= {"logits_to_keep": 1} if model._supports_logits_to_keep() else {}
        return model(**given, use_cache=True, return_dict=True).logits[:, -1]

    stock(cache := caches.dynamic(model), 0, _PROMPT)
    if not attempt:
        step(model, state, inputs(0, 1), (), feed.masked)
        state.survey(cache)
    if why := state.misfit(cache, _PROMPT):
        raise Unsupported(why)
    state.load(cache, _PROMPT, mask[:, :_PROMPT])
    for start in range(_PROMPT, LENGTH):
        actual = step(model, state, inputs(start, start + 1), (), feed.masked)
        expected = stock(cache, start, start + 1)
    if why := state.misfit(cache, LENGTH):
        raise Unsupported(why)
    if place := state.moved():
        raise Unsupported(f"each step puts a new tensor in the cache's {place}")
    error = distances(actual, expected).min()
    if error <= max(4 * torch.finfo(expected.dtype).eps, 1e-4):
        return True
    # A deep model makes more of its rounding. How much, its own two ways to the same logits show.
    return bool(error <= 3 * distances(stock(caches.dynamic(model), 0, LENGTH), expected).max().clamp(max=0.2))


def made_up_ids(model: Any, rows: int, attempt: int) -> Tensor:
    """The `[rows, LENGTH]` tokens of a trial. Zeros would not do: the padding token's embedding is often zero."""
    words = min(support.vocabulary(model), _WORDS)
    count = torch.arange(rows * LENGTH, device=model.device).view(rows, LENGTH)
    return (11 * count + 29 * attempt + 5) % words


def distances(actual: Tensor, expected: Tensor) -> Tensor:
    """How far each row of logits is from the expected one, relative to that one's spread."""
    actual, expected = (logits.float().nan_to_num(0, 0, 0) for logits in (actual, expected))
    return (actual - expected).norm(dim=1) / (expected - expected.mean(1, keepdim=True)).norm(dim=1).clamp(min=1e-30)


def optional_inputs(feed: Feed) -> set[str]:
    return {*feed.per_token, *feed.leftovers}.difference(feed.advancing)


def inputs_read(model: Any, feed: Feed, state: State, snapshot: Snapshot) -> set[str]:
    """The per-token inputs that a step needs. Without the others, prompts with and without pictures share a graph."""
    if not (optional := optional_inputs(feed)):
        return set(feed.advancing)

    def inputs() -> dict[str, Any]:
        snapshot.restore_tensors()
        state.clear(0)
        return {"input_ids": made_up_ids(model, state.rows, 0)[:, :1].contiguous(), **feed.made_up(state.rows, 0, 1)}

    given = inputs() | dict(feed.leftovers)
    leaves = ((name, leaf) for name in optional for leaf in _torch.tree_leaves(given[name]) if leaf is not None)
    names, read = {_torch.storage_id(leaf): name for name, leaf in leaves}, set(feed.advancing)

    def note(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensors = (leaf for leaf in _torch.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor))
        read.update(filter(None, (names.get(_torch.storage_id(tensor)) for tensor in tensors)))
        if found := read.intersection(feed.leftovers):
            raise Unsupported(f"each step reads {min(found)}, which is not one number a token", of_the_call=True)
        return op(*args, **kwargs)

    with _torch.intercepting(note):
        expected = step(model, state, given, (), feed.masked)
    fewer = {name: value for name, value in inputs().items() if name in read or name not in optional}
    if distances(step(model, state, fewer, (), feed.masked), expected).max() > 0.01:
        raise Unsupported(f"each step asks whether it is given {min(optional - read)}", of_the_call=True)
    return read


def check_several_tokens(model: Any, feed: Feed, state: State) -> None:
    """Refuse a model whose step of several tokens ends otherwise than a step for each."""
    ids, known = made_up_ids(model, state.rows, 0), LENGTH - _SEVERAL

    def inputs(start: int, stop: int) -> dict[str, Any]:
        return {"input_ids": ids[:, start:stop].contiguous(), **feed.made_up(state.rows, start, start + 1)}

    state.clear(0)
    singly = [step(model, state, inputs(start, start + 1), (), feed.masked) for start in range(LENGTH)]
    expected = torch.stack(singly[known:], dim=1)
    state.clear(0)
    for start in range(known):
        step(model, state, inputs(start, start + 1), (), feed.masked)
    actual = step(model, state, inputs(known, LENGTH), feed.advancing, feed.masked)

    def whole() -> Tensor:
        return model(input_ids=ids, **feed.made_up(state.rows, 0, LENGTH), return_dict=True).logits[0, known:]

    # Rounding can send a token to another expert, but not most of them.
    if actual.shape == expected.shape and is_rounding(
        distances(actual[0], expected[0]).median(), model, expected[0], whole
    ):
        return
    raise Unsupported("a step of several tokens gives other logits than a step for each", of_the_call=True)


def is_rounding(error: Tensor, model: Any, expected: Tensor, other_way: Callable[[], Tensor]) -> bool:
    """Could rounding alone explain this error in the logits?

    `other_way` gives `expected` by another of the model's own routes, which shows what a deep model makes of rounding.
    """
    if error <= max(4 * torch.finfo(model.dtype).eps, 1e-4):
        return True
    # Two routes may well have the same bits, unless one starts from another rounding.
    with _torch.intercepting(_with_last_bits_changed):
        other = other_way()
    # The cap is for a route that shares the fault.
    return bool(error <= 3 * distances(other, expected).max().clamp(max=0.1 if model.dtype.itemsize < 4 else 1e-3))


def _with_last_bits_changed(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Those of every fourth number that an embedding table gives."""
    result = op(*args, **kwargs)
    if op is torch.ops.aten.embedding.default and result.is_floating_point():
        result[..., ::4] *= 1 + torch.finfo(result.dtype).eps
    return result


def check_rows(model: Any, state: State, width: int, prepare: Callable[[int], None], run: Callable[[], Tensor]) -> None:
    """Refuse a step that reads a row which transformers' own cache would not have: unwritten, or past a window."""
    windows = caches.windows(caches.dynamic(model))
    length = min(2 * max((w for w in windows if w and w < state.capacity), default=0), state.capacity - width - 1)
    prepare(length)
    clean = run().nan_to_num()
    prepare(length)
    state.spoil_hidden_rows(length, windows)
    # Rows that are attended to swamp the logits. The margin is for kernels whose sums have no fixed order.
    if not (run().nan_to_num() - clean).norm() <= 0.05 * clean.norm():
        why = "the model's attention reads rows of a static cache that are empty or past its window"
        raise Unsupported(why, static_may_serve=False)
