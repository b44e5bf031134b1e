"""The compiled decode step of a model, with the state that it runs on."""

import collections
import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.errors import NoProviderError, UnknownNameError
from opir.hf import caches, trials
from opir.hf.failures import Failures
from opir.hf.feed import Feed
from opir.hf.library import cache_keyword, first_line
from opir.hf.prompt import Prompts
from opir.hf.refusal import Reason, Unsupported
from opir.hf.snapshot import Snapshot
from opir.hf.state import State
from opir.hf.step import step
from opir.hf.versions import CompilerIsOff, Dynamic, Graphs, ModelBackend, Version, Versions, as_compiled
from opir.runtime.config import CompilationConfig, CompilationMode

_SHORTEST_CACHE = 1024
_TOKENS_IN_SHORTEST_CACHE = 32768
"""Large batches start with a shorter cache."""


@attrs.frozen
class Sequences:
    """The sequences so far, as a decoder takes them over from a stock cache."""

    cache: Any
    """One of transformers' own."""
    windows: list[int | None]
    length: int
    mask: Tensor | None
    """`[batch, length]`, zero for padding."""
    feed: Feed


class Decoder:
    """Serves up to `rows` sequences of up to `capacity` tokens. All inputs of its graph keep their addresses."""

    def __init__(
        self, model: Any, versions: Mapping[int, Versions] | None, sequences: Sequences, rows: int, capacity: int
    ) -> None:
        """`versions` are by the width of the step. Without them, it is eager."""
        self.capacity, self.length = capacity, 0
        self._model, self._windows, self._is_eager = model, sequences.windows, versions is None
        self._versions, self._graphs = {} if versions is None else versions, Graphs()
        self._compiles = versions is not None
        self._buffers: dict[Any, Tensor] = {}
        self._read: dict[Any, set[str]] = {}
        """For each kind of feed, the per-token inputs that a step needs."""
        self._fed: dict[str, Tensor] = {}
        self._advancing: tuple[str, ...] = ()
        self._arguments: dict[int, tuple[Any, ...]] = {}
        """By the width of the step, which is how many tokens it takes of each sequence."""
        self._takes_several: set[Any] = set()
        """The kinds of feed for which a wide step has passed its trial."""
        self.writes_model = False
        self._unguarded: dict[int, Callable[..., Tensor]] = {}
        self._kind: Any = None
        if not self._find_tried_state(sequences, rows):
            self.state = trials.proven_state(model, sequences.feed, rows, capacity)
        self._tokens = self._ids(1)
        self._used = self._tokens[:, 0]

    def _find_tried_state(self, sequences: Sequences, rows: int) -> bool:
        """Is there a step that has passed its trials for these rows? A longer cache, or a later process, needs none."""
        feed, cache = sequences.feed, sequences.cache
        is_plain = caches.is_usual(cache) and caches.has_only_keys_and_values(cache)
        if self._is_eager or not is_plain or trials.optional_inputs(feed):
            return False
        self._read[feed.kind] = set(feed.advancing)
        for ring in trials.ring_sizes(sequences.windows, self.capacity):
            self.state = State(self._model, rows, self.capacity, ring)
            self.state.allocate_like(cache)
            if self._find_step(feed):
                return True
            self._arguments = {}
            del self.state
        self._read.clear()
        return False

    def start(self, sequences: Sequences) -> None:
        """Take over these sequences, and compile if there is no step for the model as it is."""
        feed = sequences.feed
        self._check_rewind(feed)
        self._is_eager = not self._compiles
        if self._is_eager or feed.kind not in self._read or not self._find_step(feed):
            self._try_step(feed)
        self._check_rewind(feed)
        self.length = sequences.length
        self.state.load(sequences.cache, sequences.length, sequences.mask)
        self._used = self._tokens.zero_()[: feed.batch, 0]
        for name, buffer in self._fed.items():
            (buffer.zero_()[..., : feed.batch, :] if buffer.dim() > 1 else buffer).copy_(feed.per_token[name])

    def _check_rewind(self, feed: Feed) -> None:
        if feed.rewinds and (self.writes_model or not self.state.can_rewind):
            why = f"the state of {type(self._model).__name__} cannot be rewound after a wrong draft"
            raise Unsupported(why, of_the_call=True)

    def _buffer(self, name: str, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        if (key := (name, shape, dtype)) not in self._buffers:
            _torch.keeps_address(buffer := torch.zeros(shape, dtype=dtype, device=self.state.mask.device))
            self._buffers[key] = buffer
        return self._buffers[key]

    def _find_step(self, feed: Feed) -> bool:
        """Make the arguments of a step with this feed. Is there a compiled step for them?"""
        read = (item for item in feed.per_token.items() if item[0] in self._read[feed.kind])
        self._fed = {name: self._buffer(name, feed.shape(name, self.state.rows), held.dtype) for name, held in read}
        self._kind, self._advancing, self._arguments = feed.kind, feed.advancing, {}
        for width in sorted({1, feed.width}):
            inputs = {"input_ids": self._ids(width), **self._fed, **feed.settings}
            self._arguments[width] = self._model, self.state, inputs, feed.advancing, feed.masked
        return not self._is_eager and self.follow_model()

    def _ids(self, width: int) -> Tensor:
        return self._buffer("input_ids", (self.state.rows, width), torch.long)

    def follow_model(self) -> bool:
        """Switch to the steps whose guards hold for the model as it is. Is there one of each width?"""
        return all(map(self._follow, self._arguments))

    def _follow(self, width: int) -> bool:
        if self._is_eager:
            return True
        versions, wanted = self._versions[width], (self._arguments[width], self._case(), self._graphs)
        with as_compiled(self._model):
            return self._take(width, versions.find(*wanted) or versions.load(*wanted))

    def _take(self, width: int, version: Version | None) -> bool:
        if version:
            self._unguarded[width] = version.run
            self.writes_model |= version.found
        return version is not None

    def _case(self) -> Any:
        """The states and feeds for which the same trials speak."""
        slides = tuple(bool(window and window < self.capacity) for window in self._windows)
        rings = *trials.ring_sizes(self._windows, self.capacity), self.state.ring is not None
        return self.state.rows, rings, slides, self._kind

    def _try_step(self, feed: Feed) -> None:
        """Compile and check a step, and undo what that does to the model."""
        # Without guards to tell of a change, only a ring is worth a trial at each call.
        if self._read and (self.state.ring or not self._is_eager):
            self._prove_again(feed)
        snapshot, compiled = Snapshot(self._model), False
        try:
            # Only an eager step shows each write before it happens.
            with snapshot.watching():
                self._read[feed.kind] = trials.inputs_read(self._model, feed, self.state, snapshot)
            snapshot.restore()
            if self._find_step(feed):
                return
            self._prepare_trial(0)
            with snapshot.watching():
                step(*self._arguments[1])
            if name := snapshot.state_of_sequences(feed.batch, self.state.rows):
                raise Unsupported(f"the model keeps {name} in a module, and not in its cache")
            self.writes_model |= snapshot.restore_tensors()
            self._check_rewind(feed)
            if feed.width > 1 and feed.kind not in self._takes_several:
                trials.check_several_tokens(self._model, feed, self.state)
                self._takes_several.add(feed.kind)
            for width in self._arguments:
                if not self._is_eager and not self._follow(width):
                    self._compile(snapshot, width)
                if self._is_eager:
                    self._unguarded[width] = step
                    self._check_rows(step, snapshot, width)
            compiled = not self._is_eager
        finally:
            snapshot.restore_tensors() if compiled else snapshot.restore()

    def _prove_again(self, feed: Feed) -> None:
        """The state was proven for the model as it was. One that no longer takes a ring may take full-length layers."""
        self.state.clear(0)
        try:
            trials.proven(self._model, feed, self.state)
        except Unsupported:
            self._graphs = Graphs()
            self.state = trials.proven_state(self._model, feed, self.state.rows, self.capacity)

    def _compile(self, snapshot: Snapshot, width: int) -> None:
        def trial(run: Callable[..., Tensor]) -> bool:
            self._check_rows(run, snapshot, width)
            return self.writes_model

        arguments = self._arguments[width]
        rows, capacity = self.state.dims(arguments[2])
        dynamic = Dynamic([*rows, *capacity], oblivious=True, compiled_open=capacity)
        # The first step may set something up, so a second graph is allowed.
        for _ in range(2):
            self._prepare_trial(0)
            try:
                version = self._versions[width].compile(arguments, self._case(), self._graphs, dynamic, trial)
            except CompilerIsOff:
                self._is_eager = True
                return
            if self._take(width, version):
                return
        raise Unsupported("the model's forward changes Python state at each step")

    def _prepare_trial(self, length: int) -> None:
        """No prompt has a part in a trial, so that none can make it fail."""
        self.state.clear(length)
        for buffer in (*map(self._ids, self._arguments), *self._fed.values()):
            buffer.zero_()

    def _check_rows(self, run: Callable[..., Tensor], snapshot: Snapshot, width: int) -> None:
        def prepare(length: int) -> None:
            snapshot.restore_tensors()
            self._prepare_trial(length)

        trials.check_rows(self._model, self.state, width, prepare, lambda: run(*self._arguments[width]))

    def step(self, tokens: Tensor, eagerly: bool = False) -> Tensor:
        """The fp32 logits that follow one more token in each sequence. No guard is checked."""
        self._used.copy_(tokens)
        self.length += 1
        return (step if eagerly else self._unguarded[1])(*self._arguments[1])[: tokens.shape[0]]

    def wide_step(self, tokens: Tensor, width: int) -> Tensor:
        """The fp32 logits that follow each of up to `width` more tokens of one sequence. No guard is checked.

        Earlier tokens pad the step, and count in `length` until `rewind`.
        """
        self._ids(width)[0, : len(tokens)].copy_(tokens)
        self.length += width
        return self._unguarded[width](*self._arguments[width])[0, : len(tokens)]

    def rewind(self, count: int) -> None:
        """Forget the last `count` tokens."""
        self.length -= count
        self.state.seek(self.length)
        for name in self._advancing:
            self._fed[name].sub_(count)


class Decoders:
    """A model's decoders: for each power of two of rows, the longest so far."""

    def __init__(self, model: Any, config: CompilationConfig, compile_prompt: bool) -> None:
        # Every step is captured, and the loop may keep its logits.
        config = attrs.evolve(config, cudagraph_capture_sizes=(), cudagraph_borrow_outputs=False)
        self.backend = backend = ModelBackend(config, tag=type(model).__name__)
        self._versions = collections.defaultdict[int, Versions](lambda: Versions(step, backend, model))
        self.failures = Failures(model)
        self.prompts = Prompts(model, config, compile_prompt)
        self.known_feeds: dict[Any, Feed] = {}
        self._model = model
        self._setting: Any = None
        self._by_rows: dict[int, Decoder] = {}

    def repeat_failure(self, feed: Feed, length: int) -> None:
        """Refuse what has failed before, while it is not too late to spare the prompt a second run."""
        self.failures.repeat((*_size(feed, length), feed.kind))

    def has_room(self, feed: Feed, length: int) -> bool:
        """Is there a decoder of this size already?"""
        rows, capacity = _size(feed, length)
        return rows in self._by_rows and self._by_rows[rows].capacity >= capacity

    def started(self, sequences: Sequences, length: int) -> Decoder:
        """A decoder that has taken over these sequences, and has room for `length` tokens in each."""
        rows, capacity = _size(sequences.feed, length)
        setting = cache_keyword(self._model), self._model.dtype, sequences.windows
        if setting != self._setting or self._misfit(rows, sequences):
            self._setting, self._by_rows = setting, {}
        with as_compiled(self._model), self._refusing_on_failure(size := (rows, capacity, sequences.feed.kind)):
            if rows in self._by_rows and self._by_rows[rows].capacity < capacity:
                del self._by_rows[rows]
            if rows not in self._by_rows:
                versions = self._versions if self.backend.config.mode is CompilationMode.COMPILE else None
                self._by_rows[rows] = Decoder(self._model, versions, sequences, rows, capacity)
                if why := self._misfit(rows, sequences):
                    raise Unsupported(why)
            self._by_rows[rows].start(sequences)
        self.failures.forget(size)
        return self._by_rows[rows]

    def _misfit(self, rows: int, sequences: Sequences) -> str | None:
        """By the decoder for these rows, or else by any, since those that a change has made useless hold memory."""
        decoder = self._by_rows.get(rows) or next(iter(self._by_rows.values()), None)
        return decoder.state.misfit(sequences.cache, sequences.length) if decoder else None

    @contextlib.contextmanager
    def _refusing_on_failure(self, size: tuple[int, int, Any]) -> Iterator[None]:
        try:
            yield
        except (NoProviderError, UnknownNameError):
            raise  # the user's own priorities
        except torch.OutOfMemoryError as error:
            self._by_rows = {}
            reason = Reason("there is no memory for a static cache", static_may_serve=False)
            self.failures.note(size, reason, of_the_model=False)
            raise Unsupported(*attrs.astuple(reason)) from error
        except Exception as error:
            failed = Reason(f"the decode step cannot be compiled ({first_line(error)})")
            reason = error.reason if isinstance(error, Unsupported) else failed
            if not reason.of_the_call:  # or else its steps still serve other calls
                self._by_rows.pop(size[0], None)
            self.failures.note(size, reason, of_the_model=reason is not failed or _torch.is_tracing_error(error))
            raise Unsupported(*attrs.astuple(reason)) from error


def _size(feed: Feed, length: int) -> tuple[int, int]:
    """The rows and the capacity of the decoder for these sequences."""
    rows = caches.power_of_two(feed.batch)
    shortest = min(_SHORTEST_CACHE, _TOKENS_IN_SHORTEST_CACHE // rows)
    return rows, caches.power_of_two(max(length, trials.LENGTH, shortest))
