"""Assisted generation: in each round, one step checks a draft and adds a token of its own.

With transformers' usual processors, the host waits once a round. Other processors, and all stopping criteria, see only
the tokens that the reply keeps, one at a time, as they do without a draft.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from opir.hf import caches, support
from opir.hf.acceptance import Draft, Judge
from opir.hf.decoder import Decoders
from opir.hf.drafters import Assistant, Drafter, Lookup
from opir.hf.library import CACHE_KEYWORDS, cache_keyword, transformers
from opir.hf.refusal import Unsupported
from opir.hf.reply import Reply

_STOCK_SETTINGS = ("assistant_early_exit", "assistant_ensemble_weight", "speculation_type", "use_mtp")
_TEXT_INPUTS = ("attention_mask", "position_ids", "use_cache", "logits_to_keep", *CACHE_KEYWORDS)


def check_arguments(model: Any, assistant: Any, arguments: Mapping[str, Any]) -> None:
    """Refuse a call of `generate` that asks for drafts of a kind that only the stock loop has."""
    given = [name for name in _STOCK_SETTINGS if support.setting(model, arguments, name) not in (None, False)]
    if assistant is None and support.setting(model, arguments, "prompt_lookup_num_tokens") is None:
        given = [name for name in given if name in ("assistant_early_exit", "use_mtp")]
    else:
        given += [name for name in ("assistant_tokenizer", "inputs_embeds") if arguments.get(name) is not None]
    if given:
        raise Unsupported(f"the call asks for assisted generation with {given[0]}", of_the_call=True)
    if assistant is None:
        return
    if not isinstance(assistant, transformers().PreTrainedModel):
        raise Unsupported(f"assistant_model is a {type(assistant).__name__}", of_the_call=True)
    if not support.same_vocabulary(model, assistant):
        raise Unsupported  # the stock loop's error asks for the tokenizers
    if why := support.against_model(assistant):
        raise Unsupported(f"in assistant_model, {why}", of_the_call=True)


def run(
    decoders: Decoders,
    assistant_decoders: Decoders | None,
    assistant: Any,
    streamer: Any,
    model: Any,
    ids: Tensor,
    logits_processor: Sequence[Any],
    stopping_criteria: Sequence[Any],
    config: Any,
    inputs: dict[str, Any],
    callers_cache: bool,
) -> Any:
    """Do what transformers' `_assisted_decoding` does. The streamer has had the prompt."""
    watches = any(map(support.runs_user_code, (streamer, *logits_processor, *stopping_criteria)))
    ending = _Ending(stopping_criteria, watches)
    if len(ids) > 1 or ending.limit <= ids.shape[1] + 1:
        raise Unsupported  # the stock loop raises for a batch, and one token takes no step
    why = support.against_inputs(model, ids, inputs, config, callers_cache)
    if why := why or _against_drafts(model, assistant, ids, config, inputs):
        raise Unsupported(why, of_the_call=True)
    drafter: Drafter
    if assistant_decoders is None:
        drafter = Lookup(ids, config.prompt_lookup_num_tokens, config.max_matching_ngram_size or 2)
    else:
        drafter = Assistant(assistant_decoders, assistant, inputs, logits_processor, watches)
        drafter.prefill(ids, config, ending.limit)
    reply = Reply(decoders, model, inputs, watches, callers_cache, width=drafter.longest + 1, rewinds=True)
    guessed, draft, seen = ids, Draft(ids[0, :0]), ids.shape[1]
    try:
        logits = reply.prefill(ids, config, ending.limit)
        judge = Judge(logits_processor, stopping_criteria, config, ids, logits, fixed=not watches)
        text = _Text(ids, judge, ending, config)
        while True:
            tokens = text.extend(guessed, logits, draft)
            seen = text.ids.shape[1] - 1
            if len(draft.tokens):
                reply.rewind(drafter.longest + 1 - len(tokens))
            drafter.accept(tokens)
            if streamer is not None:
                streamer.put(torch.tensor([tokens], device="cpu"))
            if text.has_ended:
                break
            guessed, logits, draft = _next_round(reply, drafter, text.ids, ending.limit)
        return reply.finish(text.ids, config, streamer, text.scores, text.logits)
    except BaseException:
        reply.abandon(seen)
        raise
    finally:
        if ids.is_cuda:  # the next call may use the decoders from another stream
            torch.cuda.current_stream(ids.device).synchronize()


def _against_drafts(model: Any, assistant: Any, ids: Tensor, config: Any, inputs: dict[str, Any]) -> str | None:
    if support.overrides(model, "_assisted_decoding"):
        return f"{type(model).__name__} has its own _assisted_decoding"
    if caches.is_static(inputs[cache_keyword(model)]):
        return "the call asks for assisted generation with a static cache"
    if assistant is not None and assistant.device != model.device:
        return f"assistant_model is on {assistant.device} and the model on {model.device}"
    if assistant is not None and (extra := [n for n in inputs if n not in _TEXT_INPUTS and inputs[n] is not None]):
        return f"assistant_model would be given {extra[0]}"
    cached, positions = caches.length(inputs[cache_keyword(model)]), inputs.get("position_ids")
    lengths = {support.prompt_length(ids, inputs, cached, config), (ids if positions is None else positions).shape[-1]}
    if assistant is not None and lengths != {ids.shape[1]}:
        return "assistant_model needs the whole prompt, with the tokens that the cache holds"
    # transformers checks the settings here, and knows which assistants draft in a way of their own.
    stock = type(model._get_candidate_generator(config, ids, ids, None, inputs, assistant_model=assistant))
    usual = transformers().generation.candidate_generator
    if stock not in (usual.PromptLookupCandidateGenerator, usual.AssistedCandidateGenerator):
        return f"the drafts come from a {stock.__name__}"
    return None


def _next_round(reply: Reply, drafter: Drafter, ids: Tensor, limit: int) -> tuple[Tensor, Tensor, Draft]:
    """Queue a draft and its step. Returns `ids` with the draft, the logits from their last on, and the draft."""
    if reply.has_room_for_draft():
        draft = drafter.propose(ids, limit - ids.shape[1] - 1)
        if len(draft.tokens):
            guessed = torch.cat([ids, draft.tokens[None]], dim=1)
            if (logits := reply.wide_step(guessed[0, ids.shape[1] - 1 :])) is not None:
                return guessed, logits, draft
    return ids, reply.step(ids, ids[:, -1]), Draft(ids[0, :0])


class _Ending:
    """A reply's stopping criteria. Those for the length and for EOS need no work on the device."""

    def __init__(self, criteria: Sequence[Any], watches: bool) -> None:
        """With `watches`, the user's code may change a criterion's settings."""
        library = transformers()
        self._limits = [criterion for criterion in criteria if type(criterion) is library.MaxLengthCriteria]
        ends = [criterion for criterion in criteria if type(criterion) is library.EosTokenCriteria and not watches]
        self._eos = {token for criterion in ends for token in criterion.eos_token_id.flatten().tolist()}
        known = set(map(id, (*self._limits, *ends)))
        self._others = [criterion for criterion in criteria if id(criterion) not in known]

    @property
    def limit(self) -> int:
        return support.length_limit(self._limits)

    def __call__(self, ids: Tensor, length: int, token: int, scores: Any) -> bool:
        """Does the reply end with the first `length` ids, of which `token` is the last?"""
        said = [criterion(ids[:, :length], scores) for criterion in self._others]
        return any(said) or token in self._eos or length >= self.limit


class _Text:
    """The reply so far, with the scores and logits that the call has asked for."""

    def __init__(self, ids: Tensor, judge: Judge, ending: _Ending, config: Any) -> None:
        self.ids, self.has_ended = ids, False
        self.scores: Any = () if config.return_dict_in_generate and config.output_scores else None
        self.logits: Any = () if config.return_dict_in_generate and config.output_logits else None
        self._judge, self._ending = judge, ending

    def extend(self, guessed: Tensor, logits: Tensor, draft: Draft) -> list[int]:
        """Add the accepted part of the draft and one more token, or stop sooner. Returns the new tokens."""
        new: list[int] = []
        count = 1 if self._judge.goes_singly else len(logits)
        for first in range(0, len(logits), count):
            start, rows, part = self.ids.shape[1], logits[first : first + count], draft[first : first + count]
            tokens, scores = self._judge(guessed[:, : start + count - 1], rows, part)
            ids = torch.cat([self.ids, tokens[None]], dim=1)
            both = torch.cat([tokens, part.tokens]).tolist()
            chosen, drafted = both[:count], both[count:]
            for i, token in enumerate(chosen):
                new.append(token)
                if self.scores is not None:
                    self.scores += (scores[i : i + 1],)
                if self.logits is not None:
                    self.logits += (rows[i : i + 1],)
                self.has_ended = self._ending(ids, start + i + 1, token, self.scores)
                if self.has_ended or drafted[i : i + 1] != [token]:
                    self.ids = ids[:, : start + i + 1]
                    return new
            self.ids = ids
        return new
