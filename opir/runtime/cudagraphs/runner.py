"""CUDA graphs for a plain callable, with no Dynamo."""

import contextlib
import enum
import functools
import operator
import types
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.errors import ArgumentError
from opir.ir import Reject
from opir.runtime.config import CUDAGraphMode, checked_sizes
from opir.runtime.cudagraphs import layout
from opir.runtime.cudagraphs.keys import addresses, held_array
from opir.runtime.cudagraphs.reads import Reads
from opir.runtime.cudagraphs.recording import ACTIVE
from opir.runtime.cudagraphs.replayer import KEEPS_CHANGING, Replayer, Settings
from opir.runtime.fingerprint import Fingerprint, fingerprint, modes

_PLAIN = (bool, int, float, str, types.NoneType, enum.Enum, torch.dtype, torch.device)
_MOST_STATES = 1024


class CUDAGraphRunner:
    """Call it like `function`. Each token count in `capture_sizes` is captured at its first call; all, if empty.

    Tokens are the first dimension of the first tensor argument. A change to what `function` holds, such as a module's
    weights and attributes, captures again. Its own Python side effects do not happen in a replay.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        capture_sizes: Iterable[int] = (),
        *,
        padding: bool = False,
        borrow_outputs: bool = False,
    ) -> None:
        if not callable(function):
            raise ArgumentError(f"CUDAGraphRunner takes a function or a module, not {function!r}.")
        self.function = function
        sizes = checked_sizes(capture_sizes)
        self._pad_to = sizes if padding else ()
        # One row broadcasts and is squeezed away, which a padded call would not repeat.
        sizes = tuple(sorted({1, *sizes})) if self._pad_to else sizes
        self._settings = Settings(CUDAGraphMode.FULL, sizes, borrow_outputs)
        self._held = _Held(function)
        self._replayers: dict[Any, Replayer] = {}
        self._warn = functools.cache(self._held.warn)

    @property
    def _wrapped(self) -> Callable[..., Any]:
        """For fingerprints. Called `__wrapped__`, it would hide the class's own signature from `inspect`."""
        return self.function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = _torch.tree_flatten((args, kwargs))
        found = layout.of_arguments(leaves, self._pad_to)
        if torch.is_grad_enabled() and _needs_gradient(self.function, leaves):
            found = Reject("gradients are needed; call under torch.no_grad()")
        if isinstance(found, Reject):
            self._warn(found.reason)
            return self._held.call(args, kwargs)
        # Python takes the dictionary keys 1, 1.0 and True for equal.
        names = fingerprint(*_torch.tree_contexts(structure)).values
        key = (structure, names, found.device, found.fixed, found.tokens, found.padding and tuple(found.padding.inputs))
        if key not in self._replayers:
            flat = functools.partial(_call_flat, self._held, structure)
            made = Replayer(
                flat,
                found,
                self._settings,
                arity=len(leaves),
                has_pieces=False,
                warn=self._warn,
                state=self._held.state,
            )
            self._replayers.setdefault(key, made)  # another thread may have been first
        *results, shape = self._replayers[key](*leaves)
        return _torch.tree_unflatten(results, shape)


class _Held:
    """Follows what a function holds. What the function changes itself, such as a count of its calls, is no change."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._tokens: dict[Any, object] = {}
        self._reads = Reads()
        self._attributes: list[tuple[str, Any]] = []
        self._changed: set[str] = set()

    def warn(self, why: str) -> None:
        if why == KEEPS_CHANGING and self._changed:
            why += f". The attributes that changed last are: {', '.join(sorted(self._changed))}"
        warnings.warn(f"No CUDA graph is used: {why}.", stacklevel=3)

    def _look(self) -> Fingerprint:
        """A number or a string that no recording can have read is left out."""
        attributes = []

        def counts(name: str, held: Any) -> bool:
            if read := self._reads.may_read(name):
                attributes.append((name, held))
            return read

        found = fingerprint(self._function, counts=counts)
        if attributes != self._attributes:
            self._changed = {name for name, _ in set(attributes) - set(self._attributes)} if self._attributes else set()
            self._attributes = attributes
        return found

    def state(self, args: Sequence[Any]) -> tuple[Any, set[int]]:
        """A key for what the function holds, and the storages that it and the objects among the arguments reach."""
        values, arrays = self._look()
        if len(self._tokens) > _MOST_STATES:
            self._tokens.clear()
        key = self._tokens.setdefault(values, object()), modes(), *map(held_array, arrays)
        return key, addresses([*arrays, *fingerprint(*[arg for arg in args if not isinstance(arg, Tensor)]).arrays])

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        before = self._look().values if self._tokens else None
        if before and any(held is operator.attrgetter for held in before):
            self._reads.assume_anything()
        with self._reads.watching() if ACTIVE.inside_call else contextlib.nullcontext():
            result = self._function(*args, **kwargs)
        if token := self._tokens.pop(before, None):
            self._tokens[self._look().values] = token
        return result


def _needs_gradient(*roots: Any) -> bool:
    return any(isinstance(array, Tensor) and array.requires_grad for array in fingerprint(*roots).arrays)


def _call_flat(held: _Held, structure: Any, *leaves: Any) -> list[Any]:
    args, kwargs = _torch.tree_unflatten(list(leaves), structure)
    # Autocast's cached copies of the weights would be freed under the graph.
    with _torch.no_autocast_cache():
        results, shape = _torch.tree_flatten(held.call(args, kwargs))
    for result in results:
        if not isinstance(result, (Tensor, *_PLAIN)):
            raise ArgumentError(
                f"CUDAGraphRunner cannot copy a {type(result).__name__} out of a graph. "
                "Return tensors and numbers, in tuples, lists and dictionaries."
            )
        if isinstance(result, Tensor) and result.requires_grad and result.grad_fn:
            raise ArgumentError(
                "CUDAGraphRunner records no backward, and a result needs one. Call under torch.no_grad()."
            )
    return [*results, shape]
