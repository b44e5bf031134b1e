"""Choosing each token from its logits, as transformers' processors and its draw would."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.dispatch.impl import NATIVE
from opir.hf.library import transformers
from opir.ir import ops

Processor = Callable[[Tensor, Tensor], Tensor]
_TAKEN_BY_THE_OP = {
    "RepetitionPenaltyLogitsProcessor": ("penalty", "repetition_penalty"),
    "TemperatureLogitsWarper": ("temperature", "temperature"),
    "TopKLogitsWarper": ("top_k", "top_k"),
    "TopPLogitsWarper": ("top_p", "top_p"),
    "MinPLogitsWarper": ("min_p", "min_p"),
}
"""In the order in which `ops.sample` applies them: each class, its attribute, and the op's parameter."""


class Chooser:
    """Runs a reply's processors, and picks the tokens. The last of the processors and the draw may be one kernel."""

    def __init__(self, processors: Sequence[Any], config: Any, ids: Tensor, logits: Tensor, fixed: bool) -> None:
        """`logits` follow the prompt `ids`. `fixed` says that no code of the user's runs between two tokens."""
        self._samples = config.do_sample
        self._settings: dict[str, Any] | None = None
        self._seen: Tensor | None = None
        if fixed and config.do_sample and not (config.return_dict_in_generate and config.output_scores):
            processors = self._leave_to_the_op(processors, ids, logits)
        self._processors = [_cheaper(processor, logits) for processor in processors] if fixed else processors

    def __call__(self, ids: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens, and the scores that they were chosen by if the call asked for those."""
        scores = processed(self._processors, ids, logits)
        if self._settings is None:
            return torch.multinomial(scores.softmax(-1), 1)[:, 0] if self._samples else scores.argmax(-1), scores
        if self._seen is not None and ids.shape[1] > self._prompt:
            self._seen.scatter_(1, ids[:, -1:].clamp(max=self._seen.shape[1] - 1), True)
        # `torch.multinomial` makes this very draw, so the generator ends as it would have.
        noise = torch.empty(scores.shape, dtype=scores.dtype, device=scores.device).exponential_()
        tokens = ops.sample(scores, noise, None if self._seen is None else self._seen[:, :-1], **self._settings)
        _torch.assert_later(tokens.min() >= 0, "probability tensor contains either `inf`, `nan` or element < 0")
        return tokens, scores

    def _leave_to_the_op(self, processors: Sequence[Any], ids: Tensor, logits: Tensor) -> Sequence[Any]:
        """Returns those that still run before it."""
        remaining, settings, penalty = list(processors), {}, None
        for name, (attribute, parameter) in reversed(_TAKEN_BY_THE_OP.items()):
            last = remaining[-1] if remaining else None
            if type(last) is getattr(transformers(), name) and _is_usual(last, attribute, ids):
                settings[parameter] = getattr(remaining.pop(), attribute)
                penalty = last if attribute == "penalty" else None
        if not _has_a_kernel(logits, settings):
            return processors
        self._settings, self._prompt = settings, ids.shape[1]
        if penalty is not None:
            # The processor shows which of the prompt's tokens it counts. A last column takes ids beyond the vocabulary.
            ones = torch.ones_like(logits)
            self._seen = torch.nn.functional.pad(penalty(ids, ones) != ones, (0, 1))
        return remaining


def processed(processors: Sequence[Any], ids: Tensor, scores: Tensor) -> Tensor:
    for processor in processors:
        scores = processor(ids, scores)
    return scores


def _is_usual(processor: Any, attribute: str, ids: Tensor) -> bool:
    held = vars(processor)
    if type(held[attribute]) not in (int, float):  # some processors take a tensor too
        return False
    keeps_one = held.get("min_tokens_to_keep", 1) == 1 and held.get("filter_value", -math.inf) == -math.inf
    ignored = held.get("prompt_ignore_length")
    # `generate` gives a tensor, of each row's padding. It lies within the ids unless the prompt came as embeddings.
    return keeps_one and (ignored is None or int(torch.as_tensor(ignored).max()) <= ids.shape[1])


def _has_a_kernel(logits: Tensor, settings: dict[str, Any]) -> bool:
    """Native is no quicker than the processors themselves."""
    return ops.sample.dispatch(logits, logits, **settings).provider != NATIVE


def _cheaper(processor: Any, logits: Tensor) -> Processor:
    """The processors for a least length search the vocabulary for EOS at each token. Once is enough."""
    if type(processor) is transformers().MinLengthLogitsProcessor:
        least = processor.min_length
    elif type(processor) is transformers().MinNewTokensLengthLogitsProcessor:
        least = processor.prompt_length_to_skip + processor.min_new_tokens
    else:
        return processor  # type: ignore[no-any-return]
    eos = torch.isin(torch.arange(logits.shape[1], device=logits.device), processor.eos_token_id.to(logits.device))
    never = logits.new_full((), -math.inf)
    return lambda ids, scores: torch.where(eos, never, scores) if ids.shape[1] < least else scores.clone()
