"""Which of a draft's tokens the model accepts, so that the reply is one that it could have made alone."""

from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import Tensor

from opir.hf import support
from opir.hf.sampling import Chooser, processed

_BY_SCORES = (
    "EpsilonLogitsWarper",
    "EtaLogitsWarper",
    "InfNanRemoveLogitsProcessor",
    "LogitNormalization",
    "MinPLogitsWarper",
    "SuppressTokensLogitsProcessor",
    "TemperatureLogitsWarper",
    "TopKLogitsWarper",
    "TopPLogitsWarper",
    "TypicalLogitsWarper",
)
"""These processors do not read the ids, so one call serves all positions of a draft."""
_BY_IDS = (
    "ExponentialDecayLengthPenalty",
    "ForcedBOSTokenLogitsProcessor",
    "ForcedEOSTokenLogitsProcessor",
    "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
    "NoBadWordsLogitsProcessor",
    "NoRepeatNGramLogitsProcessor",
    "RepetitionPenaltyLogitsProcessor",
    "SequenceBiasLogitsProcessor",
    "SuppressTokensAtBeginLogitsProcessor",
)


def is_stateless(processor: Any) -> bool:
    """May it see tokens that are then rejected?"""
    return type(processor).__name__ in (*_BY_SCORES, *_BY_IDS) and not support.runs_user_code(processor)


@attrs.frozen
class Draft:
    """A guess at the next tokens, which may be none."""

    tokens: Tensor
    probabilities: Tensor | None = None
    """`[tokens, vocabulary]`, the distributions that they were drawn from. None where they were not drawn."""

    def __getitem__(self, part: slice) -> "Draft":
        return Draft(self.tokens[part], None if self.probabilities is None else self.probabilities[part])


class Judge:
    """Chooses the token at each position of a draft. It is the draft's own exactly where that is accepted."""

    def __init__(
        self, processors: Sequence[Any], criteria: Sequence[Any], config: Any, ids: Tensor, logits: Tensor, fixed: bool
    ) -> None:
        """`logits` follow the prompt `ids`. `fixed` says that no code of the user's runs during the reply."""
        self.goes_singly = any(map(support.runs_user_code, criteria)) or not all(map(is_stateless, processors))
        """Each token must be accepted before the processors see the next."""
        split = len(processors)
        while split and not self.goes_singly and type(processors[split - 1]).__name__ in _BY_SCORES:
            split -= 1
        self._for_each = processors if self.goes_singly else list(processors)[:split]
        self._for_all = list(processors)[split:]
        self._choose = Chooser(self._for_all, config, ids, logits, fixed)

    def __call__(self, ids: Tensor, logits: Tensor, draft: Draft) -> tuple[Tensor, Tensor]:
        """A token and its scores for each row of `logits`, which follow the last of `ids`. Nothing is read back."""
        scores = logits
        if self._for_each:
            first = ids.shape[1] - len(logits) + 1
            rows = [processed(self._for_each, ids[:, : first + i], row) for i, row in enumerate(logits.split(1))]
            scores = torch.cat(rows)
        if draft.probabilities is None or not len(draft.tokens):
            # Against a point mass, speculative sampling is a plain draw that is compared with the draft.
            return self._choose(ids, scores)
        scores = processed(self._for_all, ids, scores)
        return _speculative_sample(scores.softmax(-1), draft.probabilities, draft.tokens), scores


def _speculative_sample(p: Tensor, q: Tensor, drafted: Tensor) -> Tensor:
    """Keep a token from `q` with probability p/q, and else draw from what `p` has over `q` (arXiv:2211.17192).

    `p` may have one more row than the draft. That one gets a plain draw.
    """
    count, column = len(drafted), drafted[:, None]
    kept = torch.rand_like(q[:, :1]) * q.gather(1, column) < p[:count].gather(1, column)
    excess = (p - torch.nn.functional.pad(q, (0, 0, 0, len(p) - count))).clamp(min=0)
    # Equal distributions leave no excess, and then only rounding rejects a token.
    tokens = torch.multinomial(torch.where(excess.sum(-1, keepdim=True) > 0, excess, p), 1)
    tokens[:count] = torch.where(kept, column, tokens[:count])
    return tokens[:, 0]
