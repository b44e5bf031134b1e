"""The decode steps of one reply, which follow the model if it changes between two tokens."""

import warnings
from typing import Any

import torch
from torch import Tensor

from opir.hf import caches, support
from opir.hf.decoder import Decoder, Decoders, Progress
from opir.hf.library import cache_keyword
from opir.hf.support import Unsupported
from opir.runtime.fingerprint import definitions

_FORESEEN_TOKENS = 2048
"""`max_new_tokens` is often far more than a reply takes. The cache grows if a reply does pass this."""
_MOST_COMPILES = 2
"""For changes to the model within one reply. One that changes at each token is quicker in eager."""


class Reply:
    """Runs the prompt, and then steps on a decoder. If none can go on, it steps eagerly on `generate`'s own cache."""

    def __init__(self, decoders: Decoders, model: Any, inputs: dict[str, Any], watches: bool) -> None:
        """With `watches`, the model is checked before each step."""
        self._decoders, self._model, self._inputs, self._watches = decoders, model, inputs, watches
        self._keyword = cache_keyword(model)
        self._decoder: Decoder | None = None
        self._compiles, self._definitions = 0, definitions()
        self._windows = caches.windows(model) if watches else None

    def prefill(self, ids: Tensor, limit: int, room: int) -> Tensor:
        """The logits after the prompt. The reply ends by `limit` tokens in all, and the caller asks for `room`."""
        mask, positions = self._inputs.get("attention_mask"), self._inputs["position_ids"]
        given = {"input_ids": ids, "attention_mask": mask, "position_ids": positions}
        # Before the prompt is queued, so that the host does not wait for it.
        self._position = int(positions[:, -1].max()) + 1
        logits, history = caches.prefill(self._model, **given, **support.last_logits_only(self._model))
        if not history or any(keys is None or keys.shape[2] != ids.shape[1] for keys, _ in history):
            raise Unsupported("the model does not cache one key for each token in each layer")
        foreseen = max(min(limit - 1, ids.shape[1] + _FORESEEN_TOKENS), room)
        self._decoder = self._decoders.started(Progress(history, mask, positions[:, -1:] + 1), foreseen)
        self._untried_position = support.position_limit(self._model)
        return logits

    def step_ahead(self, tokens: Tensor) -> Tensor | None:
        """A step that may prove needless, if nobody could tell that it ran."""
        return None if self._decoder is None or self._decoder.writes_model else self._usual_step(tokens)

    def _usual_step(self, tokens: Tensor) -> Tensor | None:
        decoder = self._decoder
        if decoder is None or decoder.length >= decoder.capacity or self._position >= self._untried_position:
            return None
        if not self._suits(decoder):
            return None
        self._position += 1
        return decoder.step(tokens)

    def step(self, tokens: Tensor) -> Tensor:
        """The fp32 logits that follow one more token in each sequence."""
        if (logits := self._usual_step(tokens)) is not None:
            return logits
        if self._decoder is not None:
            self._replace(self._decoder)
        if self._decoder is None:
            return self._stock_step(tokens)
        # A model with a table of positions raises here. In eager it raises what it would under transformers' loop.
        eagerly = self._position >= self._untried_position
        self._position += 1
        if eagerly:
            self._untried_position = support.NO_LIMIT
        return self._decoder.step(tokens, eagerly)

    def cache(self, length: int) -> Any:
        """The cache that `generate` made, holding the first `length` tokens. The next call overwrites a decoder's."""
        cache = self._inputs[self._keyword]
        history = self._decoder.progress().history if self._decoder else ()
        caches.hand_over(cache, [(keys[:, :, :length], values[:, :, :length]) for keys, values in history])
        return cache

    def _suits(self, decoder: Decoder) -> bool:
        """Is the decoder's step still the model's? With no code of the user's between the tokens, nothing can tell."""
        if not self._watches:
            return self._definitions == definitions()
        return not self._against_decoders() and decoder.follow_model()

    def _against_decoders(self) -> str | None:
        # transformers' own cache keeps the window that it was made with.
        if self._watches and caches.windows(self._model) != self._windows:
            return "the model's sliding window or its number of layers has changed"
        return support.against_state(self._model)

    def _replace(self, decoder: Decoder) -> None:
        """Find a decoder that has room and suits the model, or else leave the decoders."""
        changed = not self._suits(decoder)
        if not changed and decoder.length < decoder.capacity:
            return
        self._compiles, self._definitions = self._compiles + changed, definitions()
        # Starting a decoder again overwrites its cache.
        progress = decoder.progress().copy() if changed else decoder.progress()
        try:
            if why := self._against_decoders():
                raise Unsupported(why)
            if self._compiles > _MOST_COMPILES:
                raise Unsupported("the model keeps changing")
            self._decoder = self._decoders.started(progress, decoder.length + 1)
        except Unsupported as why:
            # Tokens have gone out, so transformers' loop cannot start again.
            warnings.warn(f"opir leaves this call of generate to eager steps from here on: {why}.", stacklevel=1)
            self._decoder, self._mask, self._positions = None, progress.mask, progress.positions.clone()
            caches.hand_over(self._inputs[self._keyword], progress.history)

    def _stock_step(self, tokens: Tensor) -> Tensor:
        held: Any = self._mask
        self._mask = torch.nn.functional.pad(held.long(), (0, 1), value=1)
        given = {"input_ids": tokens[:, None], "attention_mask": self._mask, "position_ids": self._positions}
        self._positions = self._positions + 1
        given |= {self._keyword: self._inputs[self._keyword], **support.last_logits_only(self._model)}  # type: ignore[dict-item]
        return self._model(**given, use_cache=True, return_dict=True).logits[:, -1].to(torch.float32, copy=True)
