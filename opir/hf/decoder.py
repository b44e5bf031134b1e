"""The compiled decode step of a model, with the static cache that it runs on."""

import collections
import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.errors import NoProviderError, UnknownNameError
from opir.hf import caches
from opir.hf.failures import Failures
from opir.hf.library import cache_keyword, first_line
from opir.hf.snapshot import Snapshot
from opir.hf.support import Unsupported
from opir.runtime.backend import Backend
from opir.runtime.config import CompilationConfig, CompilationMode

_SHORTEST_CACHE = 1024
_TOKENS_IN_SHORTEST_CACHE = 32768
"""Large batches start with a shorter cache."""
_MOST_STEPS = 8
"""A decoder keeps the compiled steps of this many states of the model."""


@attrs.frozen
class Progress:
    """All that a step needs to know of the sequences so far."""

    history: caches.History
    mask: Tensor | None
    """`[batch, tokens]`, zero for padding."""
    positions: Tensor
    """`[batch or 1, 1]`: those of the tokens that come next."""

    def copy(self) -> "Progress":
        return Progress(*_torch.tree_map_only(Tensor, Tensor.clone, (self.history, self.mask, self.positions)))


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
        self._model, self._backend = model, backend
        self._cache = caches.static_cache(model, like, rows, capacity)
        self._tokens, self._positions = (torch.zeros(rows, 1, dtype=torch.long, device=device) for _ in range(2))
        self._mask = torch.ones(rows, capacity, dtype=torch.bool, device=device)
        self._used = self._tokens[:, 0]
        buffers = self._tokens, self._positions, self._mask
        for buffer in buffers:
            _torch.keeps_address(buffer)
        self._arguments = model, cache_keyword(model), self._cache, *buffers
        self._is_eager = False
        self.writes_model = False
        # Each is compiled once, so Dynamo's limit on recompiles never comes into it.
        self._sources: collections.deque[Callable[..., Tensor]] = collections.deque(maxlen=_MOST_STEPS)
        self._unguarded: Callable[..., Tensor] = _step

    def start(self, progress: Progress) -> None:
        """Take over these sequences, and compile if there is no step for the model as it is."""
        self._is_eager = self._backend.config.mode is not CompilationMode.COMPILE
        if self._is_eager or not self.follow_model():
            self._try_step()
        batch, _, self.length, _ = progress.history[0][0].shape
        caches.fill(self._cache, progress.history)
        self._used = self._tokens.zero_()[:batch, 0]
        # The causal mask hides what is yet to come, so this one never changes during a call.
        self._mask.fill_(True)
        if progress.mask is not None:
            self._mask[:batch, : self.length] = progress.mask
        self._positions.zero_()[:batch] = progress.positions

    def follow_model(self) -> bool:
        """Switch to the step whose guards hold for the model as it is. Is there one?"""
        with _as_compiled():
            for source in self._sources:
                if found := _torch.compiled_for(source, *self._arguments):
                    self._unguarded = found
                    return True
        return self._is_eager

    def _try_step(self) -> None:
        """Compile and check a step, and undo what that does to the model."""
        snapshot, compiled = Snapshot(self._model), False
        try:
            # Only an eager step shows each write before it happens.
            self._prepare_trial(0)
            with snapshot.watching():
                _step(*self._arguments)
            self.writes_model |= snapshot.restore_tensors()
            if not self._is_eager:
                self._compile(snapshot)
            if self._is_eager:
                self._unguarded = _step
                self._check_rows(_step, snapshot)
            compiled = not self._is_eager
        finally:
            snapshot.restore_tensors() if compiled else snapshot.restore()

    def _compile(self, snapshot: Snapshot) -> None:
        mode = "reduce-overhead" if self._tokens.is_cuda else None
        # The first step may set something up, so a second graph is allowed.
        for _ in range(2):
            source = _torch.with_own_code(_step)
            compiled = torch.compile(source, backend=self._backend, mode=mode, fullgraph=True, dynamic=False)
            self._prepare_trial(0)
            graphs = len(self._backend.reports)
            with _torch.settings_survive_interrupt():
                _torch.call_compiled(compiled, self._arguments, _torch.no_guard_shortcuts)
            if len(self._backend.reports) == graphs:  # the process has turned Dynamo off
                self._is_eager = True
                return
            if found := _torch.compiled_for(source, *self._arguments):
                self._check_rows(found, snapshot)
                self._sources.appendleft(source)
                self._unguarded = found
                return
        raise Unsupported("the model's forward changes Python state at each step")

    def _prepare_trial(self, length: int) -> None:
        """No prompt has a part in a trial, so that none can make it fail."""
        caches.clear(self._cache, length)
        self._tokens.zero_(), self._positions.zero_(), self._mask.fill_(True)

    def _check_rows(self, step: Callable[..., Tensor], snapshot: Snapshot) -> None:
        """Refuse a step that reads a row which transformers' own cache would not have: unwritten, or past a window."""
        windows = caches.windows(self._model)
        length = min(2 * max((w for w in windows if w and w < self.capacity), default=0), self.capacity - 2)
        snapshot.restore_tensors()
        self._prepare_trial(length)
        clean = step(*self._arguments).nan_to_num()
        snapshot.restore_tensors()
        self._prepare_trial(length)
        caches.spoil_hidden_rows(self._cache, length, windows)
        # Rows that are attended to swamp the logits. The margin is for kernels whose sums have no fixed order.
        if not (step(*self._arguments).nan_to_num() - clean).norm() <= 0.05 * clean.norm():
            raise Unsupported("the model's attention reads rows of a static cache that are empty or past its window")

    def step(self, tokens: Tensor, eagerly: bool = False) -> Tensor:
        """The fp32 logits that follow one more token in each sequence. No guard is checked."""
        self._used.copy_(tokens)
        self.length += 1
        return (_step if eagerly else self._unguarded)(*self._arguments)[: tokens.shape[0]]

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
        self.failures = Failures(model)
        self._model = model
        self._setting: Any = None
        self._by_rows: dict[int, Decoder] = {}

    def started(self, progress: Progress, length: int) -> Decoder:
        """A decoder that has taken over these sequences, and has room for `length` tokens in each."""
        rows = _power_of_two(len(progress.history[0][0]))
        capacity = _power_of_two(max(length, min(_SHORTEST_CACHE, _TOKENS_IN_SHORTEST_CACHE // rows)))
        held = [(t.shape[1], t.shape[3], t.dtype, t.device) for pair in progress.history for t in pair]
        if (setting := (held, cache_keyword(self._model), caches.windows(self._model))) != self._setting:
            self._setting, self._by_rows = setting, {}
        self.failures.repeat((rows, capacity))
        with _as_compiled(), self._refusing_on_failure((rows, capacity)):
            if rows in self._by_rows and self._by_rows[rows].capacity < capacity:
                del self._by_rows[rows]
            if rows not in self._by_rows:
                self._by_rows[rows] = Decoder(self._model, self.backend, progress.history, rows, capacity)
            self._by_rows[rows].start(progress)
        self.failures.forget((rows, capacity))
        return self._by_rows[rows]

    @contextlib.contextmanager
    def _refusing_on_failure(self, size: tuple[int, int]) -> Iterator[None]:
        try:
            yield
        except (NoProviderError, UnknownNameError):
            raise  # the user's own priorities
        except torch.OutOfMemoryError as error:
            self._by_rows = {}
            raise Unsupported("there is no memory for a static cache") from error
        except Exception as error:
            refused, why = isinstance(error, Unsupported), first_line(error)
            why = why if refused else f"the decode step cannot be compiled ({why})"
            self._by_rows.pop(size[0], None)
            self.failures.note(size, why, of_the_model=refused or _torch.is_tracing_error(error))
            raise Unsupported(why) from error


@contextlib.contextmanager
def _as_compiled() -> Iterator[None]:
    """Tensors made in inference mode could not be written outside it, and it would need a graph of its own."""
    with (
        torch.inference_mode(False) if torch.is_inference_mode_enabled() else contextlib.nullcontext(),
        torch.no_grad(),
    ):
        yield


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
