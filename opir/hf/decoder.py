"""The compiled decode step of a model, with the static cache that it runs on."""

import contextlib
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.errors import NoProviderError, UnknownNameError
from opir.hf import caches
from opir.hf.library import cache_keyword, first_line
from opir.hf.support import Unsupported
from opir.runtime.backend import Backend
from opir.runtime.config import CompilationConfig, CompilationMode

_SHORTEST_CACHE = 1024
_TOKENS_IN_SHORTEST_CACHE = 32768
"""Large batches start with a shorter cache."""


@attrs.frozen
class Progress:
    """All that a step needs to know of the sequences so far."""

    history: caches.History
    mask: Tensor | None
    """`[batch, tokens]`, zero for padding."""
    positions: Tensor
    """`[batch or 1, 1]`: those of the tokens that come next."""


def _step(model: Any, keyword: str, cache: Any, tokens: Tensor, positions: Tensor, mask: Tensor) -> Tensor:
    inputs = {"input_ids": tokens, "position_ids": positions, "attention_mask": mask, keyword: cache}
    logits = model(**inputs, use_cache=True, return_dict=True).logits[:, -1].float()
    positions.add_(1)
    return logits


class Decoder:
    """Serves up to `rows` sequences of up to `capacity` tokens. All inputs of its graph keep their addresses."""

    def __init__(self, model: Any, backend: Backend, like: caches.History, rows: int, capacity: int) -> None:
        self.capacity, self.length = capacity, 0
        device = like[0][0].device
        self._cache = caches.static_cache(model, like, rows, capacity)
        self._tokens, self._positions = (torch.zeros(rows, 1, dtype=torch.long, device=device) for _ in range(2))
        self._mask = torch.ones(rows, capacity, dtype=torch.bool, device=device)
        self._used = self._tokens[:, 0]
        buffers = self._tokens, self._positions, self._mask
        for buffer in buffers:
            _torch.keeps_address(buffer)
        self._arguments = model, cache_keyword(model), self._cache, *buffers
        self._source = _torch.with_own_code(_step)
        self._guarded = self._unguarded = self._source
        if backend.config.mode is CompilationMode.COMPILE:
            mode = "reduce-overhead" if device.type == "cuda" else None
            self._guarded = torch.compile(self._source, backend=backend, mode=mode, fullgraph=True, dynamic=False)
        self._reports = backend.reports

    def start(self, progress: Progress) -> None:
        """Take over these sequences, and compile if the model is not as it was at the last start."""
        batch, _, self.length, _ = progress.history[0][0].shape
        caches.fill(self._cache, progress.history)
        self._used = self._tokens.zero_()[:batch, 0]
        # The causal mask hides what is yet to come, so this one never changes during a call.
        self._mask.fill_(True)
        if progress.mask is not None:
            self._mask[:batch, : self.length] = progress.mask
        self._positions.zero_()[:batch] = progress.positions
        # Dynamo's guards are checked here, once: at each token they would cost more than the step's launch.
        if self._trial_compiles() and self._trial_compiles():
            raise Unsupported("the model's forward changes Python state at each step")
        self._unguarded = _torch.last_compiled(self._source) or self._source

    def _trial_compiles(self) -> bool:
        """Take a step and go back. Did that need a new graph?"""
        graphs = len(self._reports)
        with _torch.no_recompile_limit():
            _torch.call_compiled(self._guarded, self._arguments, contextlib.nullcontext)
        self._positions.sub_(1)
        caches.set_length(self._cache, self.length)
        return len(self._reports) > graphs

    def step(self, tokens: Tensor) -> Tensor:
        """The fp32 logits that follow one more token in each sequence."""
        self._used.copy_(tokens)
        self.length += 1
        return self._unguarded(*self._arguments)[: tokens.shape[0]]

    def progress(self) -> Progress:
        """As views, which hold until the next `start`."""
        batch = len(self._used)
        history = caches.history_of(self._cache, batch, self.length)
        return Progress(history, self._mask[:batch, : self.length], self._positions[:batch])


class Decoders:
    """A model's decoders: for each power of two of rows, the longest so far."""

    def __init__(self, model: Any, config: CompilationConfig) -> None:
        # Every step is captured, and the loop may keep its logits.
        config = attrs.evolve(config, cudagraph_capture_sizes=(), cudagraph_borrow_outputs=False)
        self.backend = Backend(config, tag=type(model).__name__)
        self._model = model
        self._setting: Any = None
        self._shapes: list[tuple[int, int]] = []
        self._by_rows: dict[int, Decoder] = {}
        self._failure: str | None = None

    def follow_model(self) -> None:
        """Start afresh if the cache would now be of another kind. Otherwise, repeat an earlier refusal."""
        model, kind = self._model, self._model.device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        setting = model.device, model.dtype, autocast, model.config._attn_implementation
        if setting != self._setting:
            self._setting, self._by_rows, self._failure = setting, {}, None
        if self._failure:
            raise Unsupported(self._failure)

    def started(self, progress: Progress, length: int) -> Decoder:
        """A decoder that has taken over these sequences, and has room for `length` tokens in each."""
        rows = _power_of_two(len(progress.history[0][0]))
        capacity = _power_of_two(max(length, min(_SHORTEST_CACHE, _TOKENS_IN_SHORTEST_CACHE // rows)))
        shapes = [(held.shape[1], held.shape[3]) for pair in progress.history for held in pair]
        if shapes != self._shapes:
            self._shapes, self._by_rows = shapes, {}
        # Tensors made in inference mode could not be written outside it, and it would need a graph of its own.
        with torch.inference_mode(False), torch.no_grad(), self._refusing_on_failure():
            if rows in self._by_rows and self._by_rows[rows].capacity < capacity:
                del self._by_rows[rows]
            if rows not in self._by_rows:
                self._by_rows[rows] = Decoder(self._model, self.backend, progress.history, rows, capacity)
            self._by_rows[rows].start(progress)
        return self._by_rows[rows]

    @contextlib.contextmanager
    def _refusing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except (NoProviderError, UnknownNameError):
            raise  # the user's own priorities
        except torch.OutOfMemoryError as error:
            self._by_rows = {}
            raise Unsupported("there is no memory for a static cache") from error
        except Exception as error:
            cause = first_line(error)
            self._by_rows = {}
            self._failure = cause if isinstance(error, Unsupported) else f"the decode step cannot be compiled ({cause})"
            raise Unsupported(self._failure) from error


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
