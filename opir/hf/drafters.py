"""Where drafts come from: earlier text, or a smaller model."""

import sys
from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from opir.hf import acceptance, caches
from opir.hf.acceptance import Draft
from opir.hf.decoder import Decoders
from opir.hf.library import CACHE_KEYWORDS, cache_keyword
from opir.hf.refusal import Unsupported
from opir.hf.reply import Reply
from opir.hf.sampling import processed

LONGEST_DRAFT = 7
"""Attention takes eight tokens in one launch, and a ring has as many spare rows."""
_USUAL_DRAFT = 4
"""transformers drafts 20 and stops where the assistant is unsure, which the host would have to wait for."""
_ADAPTIVE_SCHEDULES = ("heuristic", "heuristic_transient")


class Drafter(Protocol):
    """Guesses the next tokens of one reply."""

    longest: int
    """No draft of this reply has more tokens."""

    def propose(self, ids: Tensor, most: int) -> Draft:
        """Up to `most` tokens to follow `ids`. The host does not wait for them."""

    def accept(self, tokens: list[int]) -> None:
        """The reply has gone on with these. All but the last are from the latest draft."""


class Lookup:
    """Drafts what followed the first earlier match of the last few tokens. Longer matches come first."""

    def __init__(self, ids: Tensor, tokens: int, longest_match: int) -> None:
        self.longest, self._longest_match = min(tokens, LONGEST_DRAFT), longest_match
        # A character for each token lets `str.find` do the search.
        self._text = ""
        self.accept(ids[0].tolist())

    def propose(self, ids: Tensor, most: int) -> Draft:
        text, found = self._text, ""
        for size in range(min(self._longest_match, len(text) - 1), 0, -1):
            if (start := text.find(text[-size:], 0, -1)) >= 0:
                found = text[start + size : start + size + min(most, self.longest)]
                break
        tokens = torch.tensor(list(map(ord, found)), dtype=torch.long, device="cpu")
        return Draft(tokens.to(ids.device, non_blocking=True))

    def accept(self, tokens: list[int]) -> None:
        self._text += "".join(chr(token % (sys.maxunicode + 1)) for token in tokens)


class Assistant:
    """Drafts with a second model, which has a decoder of its own."""

    def __init__(
        self, decoders: Decoders, model: Any, inputs: dict[str, Any], processors: Sequence[Any], watches: bool
    ) -> None:
        """`inputs` and `processors` are those of the main model."""
        self._settings = model.generation_config
        asked = self._settings.num_assistant_tokens
        self._count = _USUAL_DRAFT if asked is None else int(asked)
        self._adapts = self._settings.num_assistant_tokens_schedule in _ADAPTIVE_SCHEDULES
        self.longest = LONGEST_DRAFT if self._adapts else max(min(self._count, LONGEST_DRAFT), 0)
        self._processors = list(filter(acceptance.is_stateless, processors))
        dropped = (*CACHE_KEYWORDS, *(() if model._supports_logits_to_keep() else ("logits_to_keep",)))
        inputs = {name: value for name, value in inputs.items() if name not in dropped}
        inputs[cache_keyword(model)] = caches.dynamic(model)
        self._reply = Reply(decoders, model, inputs, watches, rewinds=True)
        self._drafted = self._ahead = 0
        """How many tokens the latest draft has, and how many of them the model has stepped on."""

    def prefill(self, ids: Tensor, config: Any, limit: int) -> None:
        self._samples, self._known = config.do_sample, ids.shape[1]
        try:
            self._reply.prefill(ids, config, limit)
        except Unsupported as why:
            raise Unsupported(f"in assistant_model, {why}", of_the_call=True) from why

    def propose(self, ids: Tensor, most: int) -> Draft:
        start, count = ids.shape[1], min(most, self._count, self.longest)
        if count < 1:
            return Draft(ids[0, :0])
        logits: Tensor | None = None
        # After a draft that was accepted whole, the model is two tokens behind.
        for known in range(self._known, start):
            logits = self._reply.step(ids[:, : known + 1], ids[:, known])
        self._known, distributions = start, []
        while logits is not None:
            scores = processed(self._processors, ids, logits)
            if self._samples:
                distributions.append(scores.softmax(-1))
            token = _drawn(distributions[-1]) if self._samples else scores.argmax(-1)
            ids = torch.cat([ids, token[:, None]], dim=1)
            self._drafted += 1
            logits = self._reply.step_ahead(token, may_be_seen=False) if self._drafted < count else None
            self._ahead += logits is not None
        return Draft(ids[0, start:], torch.cat(distributions) if distributions else None)

    def accept(self, tokens: list[int]) -> None:
        right = len(tokens) - 1
        kept = min(right, self._ahead)
        self._reply.rewind(self._ahead - kept)
        if self._adapts and self._drafted:
            self._count = self._count + 2 if right == self._drafted else max(self._count - 1, 1)
            if self._settings.num_assistant_tokens_schedule == "heuristic":  # which lasts from call to call
                self._settings.num_assistant_tokens = self._count
        self._known += kept
        self._drafted = self._ahead = 0


def _drawn(probabilities: Tensor) -> Tensor:
    """`torch.multinomial` without its checks. The main model's distribution gets those."""
    return (probabilities / torch.empty_like(probabilities).exponential_()).argmax(-1)
