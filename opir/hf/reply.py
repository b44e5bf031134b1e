"""The decode steps of one reply, which follow the model if it changes between two tokens."""

import copy
import warnings
from collections.abc import Callable
from typing import Any

import attrs
import torch
from torch import Tensor

from opir.hf import caches, feed, longrope, support, trials
from opir.hf.decoder import Decoder, Decoders, Sequences
from opir.hf.library import cache_keyword, output_with_cache, transformers
from opir.hf.refusal import Reason, Unsupported
from opir.hf.rollback import Rollback
from opir.hf.snapshot import held_by
from opir.runtime.fingerprint import definitions

_FORESEEN_TOKENS = 2048
"""`max_new_tokens` is often far more than a reply takes. The cache grows if a reply does pass this."""
_MOST_COMPILES = 2
"""For changes to the model within one reply. One that changes at each token is quicker in eager."""
_SHORTER_THAN_A_WINDOW = "the call's static cache is full, and is shorter than the model's sliding window"


class Reply:
    """Runs the prompt, and then steps on a decoder. If none can go on, it steps eagerly on the prompt's cache."""

    def __init__(
        self,
        decoders: Decoders,
        model: Any,
        inputs: dict[str, Any],
        watches: bool,
        callers_cache: bool = False,
        width: int = 1,
        rewinds: bool = False,
    ) -> None:
        """With `watches`, the model is checked before each step. With `callers_cache`, that in `inputs` is kept up.

        `width` and `rewinds` are for drafts, as in `Feed`.
        """
        self._width, self._rewinds = width, rewinds
        self._rope_changes = longrope.changes(model) if width > 1 else []
        self._decoders, self._model, self._inputs, self._watches = decoders, model, inputs, watches
        self._keyword = cache_keyword(model)
        self._decoder: Decoder | None = None
        self._compiles, self._definitions = 0, definitions()
        self._cache = caches.dynamic(model)
        self._windows = caches.windows(self._cache)
        self._callers_cache = callers_cache
        self._rollback: Rollback | None = None
        self._is_torn = True
        """Would an interrupt now leave some layers ahead of the others, with no way to take that back?"""
        self._most = support.NO_LIMIT
        """How many tokens the caller's static cache takes."""
        self._store_at = support.NO_LIMIT
        """The length at which the rings are about to drop a token that the caller's cache still lacks."""
        self._saved_at: int | None = None
        """The length for which the stock cache has the recurrent states, from before a step ahead."""

    def prefill(self, ids: Tensor, config: Any, limit: int, say: Callable[[Reason], None] | None = None) -> Tensor:
        """The logits after the prompt. The reply ends at `limit` ids.

        If no step compiles, `say` is told why and the steps are eager. Without it, the call is refused.
        """
        model, inputs, made = self._model, self._inputs, self._inputs[self._keyword]
        if why := support.against_state(model, self._cache):
            raise Unsupported(why, of_the_call=True)
        cached = caches.length(made) if self._callers_cache else 0
        self._length, steps = support.prompt_length(ids, inputs, cached, config), limit - 1 - ids.shape[1]
        self._embedded = self._length - ids.shape[1]
        if self._callers_cache:
            caches.check_room(made, self._length)
            self._most = caches.room(made, self._windows) or support.NO_LIMIT
            if self._length > self._most:
                raise Unsupported(_SHORTER_THAN_A_WINDOW, of_the_call=True)
        # Before the prompt is queued, so that the host does not wait for it.
        self._feed = feed.foreseen(model, ids, inputs, self._length, steps, self._decoders.known_feeds)
        self._feed = attrs.evolve(self._feed, width=self._width, rewinds=self._rewinds)
        positions = self._feed.per_token.get("position_ids")
        self._position = self._length if positions is None else int(positions.max())
        self._untried_position = support.position_limit(model)
        room = max(self._length + min(steps, _FORESEEN_TOKENS), getattr(config, "max_cache_len", None) or 0)
        # Sliding layers become rings with a trace, which must not hold up a reply that is under way.
        if ring := trials.ring_sizes(self._windows, min(self._length + steps, 2 * caches.power_of_two(room)))[0]:
            room = max(room, ring + 1)
        room = min(room, self._most)
        self._decoders.repeat_failure(self._feed, room)

        if self._callers_cache:
            self._cache, self._rollback = made, Rollback(made)
        # A cache of the prompt's own size keeps attention on the flash kernels.
        elif config.return_dict_in_generate and caches.is_static(made):
            self._cache = made
        prompts = self._decoders.prompts
        if config.prefill_chunk_size is not None:
            config = copy.copy(config)
            config.disable_compile = True  # transformers would compile each size of chunk for a static cache
        inputs = inputs | {self._keyword: self._cache}
        outputs = prompts.prefill(ids, config, inputs, lends=not self._callers_cache)
        self._inputs = model._update_model_kwargs_for_generation(outputs, inputs)
        # A model may drop the cache that it is given, and return another.
        logits, self._cache = outputs.logits[:, -1].to(torch.float32, copy=True), self._inputs[self._keyword]
        del outputs
        # For a static cache the stock loop compiles a step, which is worth a second prompt. A compiled prompt is
        # right only if the model is right on a static cache, which the trials of the step finish showing.
        runs_again = caches.is_static(made) or prompts.was_compiled
        may_go_on = say is not None and not (runs_again or self._decoders.has_room(self._feed, room))
        after_prompt = held_by(model) if may_go_on else None
        try:
            # transformers 5.17 feeds the cached tokens again.
            if config.prefill_chunk_size is not None and cached and caches.length(self._cache) != self._length:
                raise Unsupported("prefill_chunk_size is set for a cache that holds tokens already", of_the_call=True)
            self._start(torch.nn.functional.pad(ids, (0, 1)), room)
        except Unsupported as refusal:
            # Where trials have changed state that they cannot put back, only a second prompt sets it right.
            if say is None or not may_go_on or held_by(model) != after_prompt:
                if self._cache is made and not self._callers_cache:
                    made.reset()
                raise
            say(refusal.reason)
        else:
            prompts.say_if_eager()
        self._is_torn = False
        return logits

    def abandon(self, seen: int) -> None:
        """Leave the caller's cache whole after a failure: with the `seen` ids that have logits, or else as it came."""
        if self._rollback is None:
            return
        try:
            if not self._is_torn and self._decoder is not None:
                length = self._embedded + seen
                self._store(length if self._can_rewind or length == self._saved_at else self._decoder.length)
        finally:
            if self._is_torn:
                self._rollback.restore()

    def _start(self, ids: Tensor, room: int) -> None:
        """Hand the cache to a decoder, whose first step is for the last of `ids`."""
        mask, length = self._inputs.get("attention_mask"), self._length
        fed = feed.current(self._model, ids, self._inputs, length, self._feed)
        sequences = Sequences(self._cache, self._windows, length, None if mask is None else mask[:, :length], fed)
        self._decoder = self._decoders.started(sequences, room)
        self._can_rewind = self._decoder.state.can_rewind
        self._save_states = None if self._can_rewind else self._decoder.state.state_saver(self._cache)
        if not self._callers_cache:
            self._decoder.state.release(self._cache)
        self._note_stored(length)

    def _store(self, length: int) -> None:
        """Bring the stock cache up to `length` tokens."""
        if self._decoder is not None:
            self._is_torn = True
            self._decoder.state.store(self._cache, length, states_are_saved=length == self._saved_at)
            self._is_torn = False
            self._note_stored(length)

    def _note_stored(self, length: int) -> None:
        lags = self._callers_cache and self._decoder is not None and self._decoder.state.outlasts_rings(self._cache)
        self._store_at = length + max(filter(None, self._windows)) if lags else support.NO_LIMIT

    def step_ahead(self, tokens: Tensor, may_be_seen: bool) -> Tensor | None:
        """A step that may prove needless, if nobody could tell that it ran. With `may_be_seen`, the cache could."""
        if self._decoder is None or self._decoder.writes_model:
            return None
        if may_be_seen and not self._can_rewind:
            if self._save_states is None:
                return None
            self._saved_at = None
            self._save_states()
            self._saved_at = self._decoder.length
        return self._usual_step(tokens)

    def _usual_step(self, tokens: Tensor) -> Tensor | None:
        decoder = self._decoder
        if decoder is None or decoder.length >= decoder.capacity or self._position >= self._untried_position:
            return None
        if decoder.length >= self._most or not self._suits(decoder):
            return None
        return self._decoder_step(decoder, tokens, eagerly=False)

    def _decoder_step(self, decoder: Decoder, tokens: Tensor, eagerly: bool) -> Tensor:
        if decoder.length >= self._store_at:
            self._store(decoder.length)
        self._position += 1
        self._is_torn = not self._can_rewind
        logits = decoder.step(tokens, eagerly)
        self._is_torn = False
        return logits

    def step(self, ids: Tensor, tokens: Tensor) -> Tensor:
        """The fp32 logits that follow `tokens`, which are the last of `ids`."""
        if (logits := self._usual_step(tokens)) is not None:
            return logits
        if self._callers_cache:
            caches.check_room(self._cache, self._embedded + ids.shape[1])
        if self._decoder is not None:
            self._replace(ids)
        if self._decoder is None:
            return self._stock_step(ids)
        # A model with a table of positions raises here. In eager it raises what it would under transformers' loop.
        eagerly = self._position >= self._untried_position
        if eagerly:
            self._untried_position = support.NO_LIMIT
        return self._decoder_step(self._decoder, tokens, eagerly)

    def has_room_for_draft(self) -> bool:
        """Can a wide step come next?

        If not, single steps go on until the cache has grown, or past a last position or a change of frequencies.
        """
        if any(at.start < self._position + self._width and self._position + 1 < at.stop for at in self._rope_changes):
            return False
        if self._decoder is None or self._position + self._width > self._untried_position:
            return False
        return self._decoder.length + self._width <= self._decoder.capacity

    def wide_step(self, tokens: Tensor) -> Tensor | None:
        """The fp32 logits after each of `tokens`, unless the model has changed. It advances by the whole width."""
        if self._decoder is None or not self._suits(self._decoder):
            return None
        if self._decoder.length >= self._store_at:
            self._store(self._decoder.length)
        self._position += self._width
        return self._decoder.wide_step(tokens, self._width)

    def rewind(self, count: int) -> None:
        """Take back the last `count` tokens of a wide step, or of steps ahead."""
        if count and self._decoder is not None:
            self._position -= count
            self._decoder.rewind(count)

    def finish(self, ids: Tensor, config: Any, streamer: Any, scores: Any, logits: Any) -> Any:
        """End the reply with `ids`, and return what `generate` does. The cache then holds all but the last of them."""
        # Before the stream ends, since its reader may then use the cache.
        if self._callers_cache or config.return_dict_in_generate:
            self._store(self._embedded + ids.shape[1] - 1)
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return ids
        output = transformers().generation.GenerateDecoderOnlyOutput
        return output_with_cache(output, self._cache, sequences=ids, scores=scores, logits=logits)

    def _suits(self, decoder: Decoder) -> bool:
        """Is the decoder's step still the model's? With no code of the user's between the tokens, nothing can tell."""
        if not self._watches:
            return self._definitions == definitions()
        return not self._against_decoders() and decoder.follow_model()

    def _against_decoders(self) -> str | None:
        # transformers' own cache keeps the window that it was made with.
        if caches.windows(cache := caches.dynamic(self._model)) != self._windows:
            return "the model's sliding window or its number of layers has changed"
        return support.against_state(self._model, cache)

    def _replace(self, ids: Tensor) -> None:
        """Find a decoder that has room and suits the model, or else leave the decoders."""
        decoder: Any = self._decoder
        changed = not self._suits(decoder)
        if not changed and decoder.length < min(decoder.capacity, self._most):
            return
        self._compiles, self._definitions = self._compiles + changed, definitions()
        self._store(self._embedded + ids.shape[1] - 1)
        self._inputs = feed.extended(self._model, self._inputs, decoder.length - self._length)
        # The old state is freed before a larger one is made.
        self._save_states = None
        self._length, self._decoder, decoder = decoder.length, None, None
        try:
            if why := self._against_decoders():
                raise Unsupported(why)
            if self._length >= self._most:
                raise Unsupported(_SHORTER_THAN_A_WINDOW)
            if self._compiles > _MOST_COMPILES:
                raise Unsupported("the model keeps changing")
            self._decoders.repeat_failure(self._feed, self._length + 1)
            self._start(ids, self._length + 1)
        except Unsupported as why:
            # Tokens have gone out, so transformers' loop cannot start again.
            warnings.warn(f"opir leaves this call of generate to eager steps from here on: {why}.", stacklevel=1)

    def _stock_step(self, ids: Tensor) -> Tensor:
        given = self._model.prepare_inputs_for_generation(ids, next_sequence_length=1, **self._inputs)
        self._is_torn = True
        outputs = self._model(**given, return_dict=True)
        self._is_torn = False
        self._inputs = self._model._update_model_kwargs_for_generation(outputs, self._inputs)
        self._cache = self._inputs[self._keyword]
        return outputs.logits[:, -1].to(torch.float32, copy=True)
