"""The decode steps of one reply, which follow the model if it changes between two tokens."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.hf import caches, feed, support
from opir.hf.decoder import Decoder, Decoders, Progress
from opir.hf.library import cache_keyword
from opir.hf.refusal import Reason, Unsupported
from opir.lowering.nodes import Identity
from opir.runtime.fingerprint import definitions, fingerprint

_FORESEEN_TOKENS = 2048
"""`max_new_tokens` is often far more than a reply takes. The cache grows if a reply does pass this."""
_MOST_COMPILES = 2
"""For changes to the model within one reply. One that changes at each token is quicker in eager."""


class Reply:
    """Runs the prompt, and then steps on a decoder. If none can go on, it steps eagerly on the prompt's cache."""

    def __init__(self, decoders: Decoders, model: Any, inputs: dict[str, Any], watches: bool) -> None:
        """With `watches`, the model is checked before each step."""
        self._decoders, self._model, self._inputs, self._watches = decoders, model, inputs, watches
        self._keyword = cache_keyword(model)
        self._decoder: Decoder | None = None
        self._compiles, self._definitions = 0, definitions()
        self._cache = caches.dynamic(model)
        self._windows = caches.windows(self._cache)

    def prefill(self, ids: Tensor, config: Any, limit: int, say: Callable[[Reason], None]) -> Tensor:
        """The logits after the prompt. The reply ends at `limit` ids. `say` is told why its steps will be eager."""
        model, inputs, made = self._model, self._inputs, self._inputs[self._keyword]
        if why := support.against_state(model, self._cache):
            raise Unsupported(why, of_the_call=True)
        self._length, steps = support.prompt_length(ids, inputs), limit - 1 - ids.shape[1]
        self._embedded = self._length - ids.shape[1]
        # Before the prompt is queued, so that the host does not wait for it.
        self._feed = feed.foreseen(model, ids, inputs, self._length, steps)
        positions = self._feed.per_token.get("position_ids")
        self._position = self._length if positions is None else int(positions.max())
        self._untried_position = support.position_limit(model)
        room = max(self._length + min(steps, _FORESEEN_TOKENS), getattr(config, "max_cache_len", None) or 0)
        self._decoders.repeat_failure(self._feed, room)

        # A cache of the prompt's own size keeps attention on the flash kernels.
        if config.return_dict_in_generate and caches.is_static(made):
            self._cache = made
        inputs = inputs | {self._keyword: self._cache}
        outputs = model._prefill(ids, config, inputs)
        self._inputs = model._update_model_kwargs_for_generation(outputs, inputs)
        # A model may drop the cache that it is given, and return another.
        logits, self._cache = outputs.logits[:, -1].to(torch.float32, copy=True), self._inputs[self._keyword]
        del outputs
        # For a static cache the stock loop compiles a step, which is worth a second prompt.
        may_go_on = not (caches.is_static(made) or self._decoders.has_room(self._feed, room))
        after_prompt = _held_by(model) if may_go_on else None
        try:
            self._start(torch.nn.functional.pad(ids, (0, 1)), room)
        except Unsupported as refusal:
            # Where trials have changed state that they cannot put back, only a second prompt sets it right.
            if not may_go_on or _held_by(model) != after_prompt:
                if self._cache is made:
                    made.reset()
                raise
            say(refusal.reason)
        return logits

    def _start(self, ids: Tensor, room: int) -> None:
        """Hand the cache to a decoder, whose first step is for the last of `ids`."""
        mask, length = self._inputs.get("attention_mask"), self._length
        fed = feed.current(self._model, ids, self._inputs, length, self._feed)
        progress = Progress(self._cache, self._windows, length, None if mask is None else mask[:, :length], fed)
        self._decoder = self._decoders.started(progress, room)
        self._decoder.state.release(self._cache)
        self._can_rewind = self._decoder.state.can_rewind

    def step_ahead(self, tokens: Tensor, may_be_seen: bool) -> Tensor | None:
        """A step that may prove needless, if nobody could tell that it ran. With `may_be_seen`, the cache could."""
        if self._decoder is None or self._decoder.writes_model or (may_be_seen and not self._can_rewind):
            return None
        return self._usual_step(tokens)

    def _usual_step(self, tokens: Tensor) -> Tensor | None:
        decoder = self._decoder
        if decoder is None or decoder.length >= decoder.capacity or self._position >= self._untried_position:
            return None
        if not self._suits(decoder):
            return None
        self._position += 1
        return decoder.step(tokens)

    def step(self, ids: Tensor, tokens: Tensor) -> Tensor:
        """The fp32 logits that follow `tokens`, which are the last of `ids`."""
        if (logits := self._usual_step(tokens)) is not None:
            return logits
        if self._decoder is not None:
            self._replace(ids)
        if self._decoder is None:
            return self._stock_step(ids)
        # A model with a table of positions raises here. In eager it raises what it would under transformers' loop.
        eagerly = self._position >= self._untried_position
        self._position += 1
        if eagerly:
            self._untried_position = support.NO_LIMIT
        return self._decoder.step(tokens, eagerly)

    def cache(self, ids: Tensor) -> Any:
        """The prompt's cache, holding all but the last of `ids`. The next call overwrites a decoder's."""
        if self._decoder is not None:
            self._decoder.state.store(self._cache, self._embedded + ids.shape[1] - 1)
        return self._cache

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
        if not changed and decoder.length < decoder.capacity:
            return
        self._compiles, self._definitions = self._compiles + changed, definitions()
        self.cache(ids)
        self._inputs = feed.extended(self._model, self._inputs, decoder.length - self._length)
        # The old state is freed before a larger one is made.
        self._length, self._decoder, decoder = decoder.length, None, None
        try:
            if why := self._against_decoders():
                raise Unsupported(why)
            if self._compiles > _MOST_COMPILES:
                raise Unsupported("the model keeps changing")
            self._decoders.repeat_failure(self._feed, self._length + 1)
            self._start(ids, self._length + 1)
        except Unsupported as why:
            # Tokens have gone out, so transformers' loop cannot start again.
            warnings.warn(f"opir leaves this call of generate to eager steps from here on: {why}.", stacklevel=1)

    def _stock_step(self, ids: Tensor) -> Tensor:
        given = self._model.prepare_inputs_for_generation(ids, next_sequence_length=1, **self._inputs)
        outputs = self._model(**given, return_dict=True)
        self._inputs = self._model._update_model_kwargs_for_generation(outputs, self._inputs)
        self._cache = self._inputs[self._keyword]
        return outputs.logits[:, -1].to(torch.float32, copy=True)


def _held_by(model: Any) -> Any:
    values, arrays = fingerprint(model, counts=lambda name, _: not _torch.is_compilers_mark(name))
    return values, [Identity(array) for array in arrays]
