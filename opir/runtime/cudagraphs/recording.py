"""The graphs of one kind of call, in the order that the call runs them."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.dispatch.arguments import tensors_in
from opir.errors import OpirError
from opir.runtime.cudagraphs.pool import Pool, address

_MOST_FORESEEN_BYTES = 1 << 30


class _Active(threading.local):
    def __init__(self) -> None:
        self.inside_call = False
        self.recording: Recording | None = None
        """Set while a piecewise call is recorded or replayed."""


ACTIVE = _Active()


def captured_piece(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as one graph of a piecewise call."""

    def piece(*args: Any) -> Any:
        recording = ACTIVE.recording
        return function(*args) if recording is None else recording.run_graph(function, args)

    return piece


def eager_piece(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` as an eager step of a piecewise call. What it returns moves to where the next graph reads it."""

    def piece(*args: Any) -> Any:
        recording, result = ACTIVE.recording, function(*args)
        return result if recording is None or result is None else recording.settle(result)

    return piece


def captured_partition(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """`captured_piece` for a partition of Inductor's, which takes a list and empties it."""
    if hasattr(function, "opir_piece"):  # Inductor loads equal code once
        return function

    def partition(args: list[Any]) -> Any:
        if ACTIVE.recording is None:
            return function(args)
        # An eager step with several results passes them on as one tuple.
        given, structure = (
            _torch.tree_flatten(args) if any(isinstance(arg, tuple | list) for arg in args) else (args[:], None)
        )
        args.clear()

        def run(*inputs: Any) -> Any:
            return function(list(inputs) if structure is None else _torch.tree_unflatten(inputs, structure))

        return ACTIVE.recording.run_graph(run, given)

    partition.opir_piece = True  # type: ignore[attr-defined]
    return partition


@attrs.frozen
class _Graph:
    graph: torch.cuda.CUDAGraph
    outputs: Any
    moving: list[tuple[int, Tensor]]
    """Inputs that an eager step of Inductor's makes anew at each call, with their fixed places."""


class Recording:
    """The first pass through it records; `rewind` starts each later one, which replays."""

    def __init__(self, pool: Pool, buffers: dict[Any, Tensor], tokens: int, most_tokens: int) -> None:
        self._pool, self._buffers = pool, buffers
        self._tokens, self._most_tokens = tokens, most_tokens
        self._steady: set[int] = set()  # storages whose address is the same at every replay
        self._pooled: set[int] = set()  # those of them that lie in the pool
        self._steps: list[Any] = []
        self._next: Callable[[], Any] | None = None

    def rewind(self) -> None:
        self._next = iter(self._steps).__next__

    def lone_graph(self) -> tuple[torch.cuda.CUDAGraph, Any] | None:
        """If a replay is nothing but that of one graph: the graph, and its outputs."""
        step = self._steps[0] if len(self._steps) == 1 else None
        return (step.graph, step.outputs) if isinstance(step, _Graph) and not step.moving else None

    def keep_in_place(self, tensors: Iterable[Tensor]) -> None:
        self._steady.update(map(address, tensors))

    def in_pool(self, tensor: Tensor) -> bool:
        return address(tensor) in self._pooled

    def buffer_for(self, name: Any, tensor: Tensor) -> Tensor:
        """A fixed place laid out like `tensor`. Recordings of other sizes use the same memory under this name."""
        extent = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        key = (name, tensor.dtype)
        with torch.inference_mode(False):
            if key not in self._buffers or len(self._buffers[key]) < extent:
                length = max(extent, self._foreseen_bytes(tensor) // tensor.itemsize, 1)
                self._buffers[key] = torch.empty(length, dtype=tensor.dtype, device=tensor.device)
            buffer = self._buffers[key].as_strided(tensor.shape, tensor.stride())
        self.keep_in_place([buffer])
        return buffer

    def run_graph(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        if self._next is None:
            return self._record(function, args)
        step = self._next()
        for slot, buffer in step.moving:
            buffer.copy_(args[slot])
        step.graph.replay()
        for slot, buffer in step.moving:
            args[slot].copy_(buffer)
        return step.outputs

    def settle(self, result: Any) -> Any:
        values = result if isinstance(result, tuple) else (result,)
        if self._next is None:
            self._steps.append(
                [
                    self.buffer_for((len(self._steps), place), value) if self._moves(value) else None
                    for place, value in enumerate(values)
                ]
            )
        settled = []
        for buffer, value in zip(self._next() if self._next else self._steps[-1], values, strict=True):
            if buffer is not None and buffer.shape != value.shape:
                raise OpirError(
                    f"A splitting op returned shape {tuple(value.shape)}, and {tuple(buffer.shape)} for the same "
                    "inputs before. Make its shapes follow from its inputs' shapes."
                )
            settled.append(value if buffer is None else buffer.copy_(value))
        return tuple(settled) if isinstance(result, tuple) else settled[0]

    def _moves(self, value: Any) -> bool:
        return isinstance(value, Tensor) and value.is_cuda and address(value) not in self._steady

    def _record(self, function: Callable[..., Any], args: Sequence[Any]) -> Any:
        """Run for real, which also warms up; then capture, and put the results where a replay would."""
        moving = [(n, self.buffer_for((len(self._steps), n), arg)) for n, arg in enumerate(args) if self._moves(arg)]
        inputs = list(args)
        for slot, buffer in moving:
            inputs[slot] = buffer.copy_(args[slot])
        results = list(tensors_in([function(*inputs)]))
        for slot, buffer in moving:
            args[slot].copy_(buffer)

        # If small sizes are captured first, each larger one would need a new block, and leave the old one idle.
        reserve = sum(self._foreseen_bytes(result) for result in results) if self._tokens < self._most_tokens else 0
        graph, outputs = self._pool.capture(function, inputs, reserve)
        fresh: set[int] = set()
        for output, result in zip(tensors_in([outputs]), results, strict=True):
            if address(output) not in (address(result), *fresh):
                fresh.add(address(output))
                output.untyped_storage().copy_(result.untyped_storage())
        self._steady |= fresh
        self._pooled |= fresh
        lent = _torch.tree_map_only(Tensor, lambda t: self._pool.lend(t) if self.in_pool(t) else t, outputs)
        self._steps.append(_Graph(graph, lent, moving))
        # The real tensors, so that their memory is held for exactly as long as the rest of this call needs it.
        return outputs

    def _foreseen_bytes(self, tensor: Tensor) -> int:
        """What the tensor is likely to take at the largest capture size."""
        grows = tensor.dim() > 0 and len(tensor) == self._tokens > 0
        foreseen = tensor.nbytes // self._tokens * max(self._most_tokens, self._tokens) if grows else 0
        return foreseen if foreseen <= _MOST_FORESEEN_BYTES else 0
