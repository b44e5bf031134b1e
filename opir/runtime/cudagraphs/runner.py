"""CUDA graphs for a plain callable, with no Dynamo."""

import functools
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.errors import ArgumentError
from opir.ir import Reject
from opir.ir.state import STATE
from opir.runtime.config import CUDAGraphMode, checked_sizes
from opir.runtime.cudagraphs import layout
from opir.runtime.cudagraphs.facts import PLAIN, facts, needs_gradient
from opir.runtime.cudagraphs.replayer import Replayer, Settings


class CUDAGraphRunner:
    """Call it like `function`. Each token count in `capture_sizes` is captured at its first call; all, if empty.

    Tokens are the first dimension of the first tensor argument. Tensors that `function` holds, such as a module's
    weights, may be rebound, which captures again. Python values that it holds are frozen at capture.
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
        self._settings = Settings(CUDAGraphMode.FULL, checked_sizes(capture_sizes), borrow_outputs)
        self._pad_to = self._settings.sizes if padding else ()
        self._replayers: dict[Any, Replayer] = {}
        self._warn = functools.cache(lambda why: warnings.warn(f"No CUDA graph is used: {why}.", stacklevel=3))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        leaves, structure = _torch.tree_flatten((args, kwargs))
        found = layout.of_arguments(leaves, self._pad_to)
        if torch.is_grad_enabled() and needs_gradient((self.function, leaves)):
            found = Reject("gradients are needed; call under torch.no_grad()")
        if isinstance(found, Reject):
            self._warn(found.reason)
            return self.function(*args, **kwargs)
        key = (structure, found.device, found.fixed, found.tokens, found.padding and tuple(found.padding.inputs))
        if key not in self._replayers:
            flat = functools.partial(_call_flat, self.function, structure)
            state = functools.partial(_state, self.function)
            made = Replayer(
                flat, found, self._settings, arity=len(leaves), has_pieces=False, warn=self._warn, state=state
            )
            self._replayers.setdefault(key, made)  # another thread may have been first
        *results, shape = self._replayers[key](*leaves)
        return _torch.tree_unflatten(results, shape)


def _state(function: Callable[..., Any]) -> Any:
    return facts(function, values=False), STATE.priorities, _torch.autocast_state()


def _call_flat(function: Callable[..., Any], structure: Any, *leaves: Any) -> list[Any]:
    args, kwargs = _torch.tree_unflatten(list(leaves), structure)
    # Autocast's cached copies of the weights would be freed under the graph.
    with _torch.no_autocast_cache():
        results, shape = _torch.tree_flatten(function(*args, **kwargs))
    for result in results:
        if not isinstance(result, (Tensor, *PLAIN)):
            raise ArgumentError(
                f"CUDAGraphRunner cannot copy a {type(result).__name__} out of a graph. "
                "Return tensors and numbers, in tuples, lists and dictionaries."
            )
        if isinstance(result, Tensor) and result.requires_grad and result.grad_fn:
            raise ArgumentError(
                "CUDAGraphRunner records no backward, and a result needs one. Call under torch.no_grad()."
            )
    return [*results, shape]
