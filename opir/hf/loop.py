"""Greedy search and sampling, with the results of transformers' own loop.

On a GPU the next step is queued before the host asks whether to go on, so the device never waits for the answer. Only
that step is ever wasted: processors, criteria, the streamer and the random generator see what they would have seen.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opir.errors import OpirError
from opir.hf import caches, support
from opir.hf.decoder import Decoder, Decoders, Progress
from opir.hf.library import cache_keyword, transformers
from opir.hf.support import Unsupported

_FORESEEN_TOKENS = 2048
"""`max_new_tokens` is often far more than a reply takes. The cache grows if a reply does pass this."""


def run(
    decoders: Decoders,
    streamer: Any,
    model: Any,
    ids: Tensor,
    logits_processor: Sequence[Any],
    stopping_criteria: Sequence[Any],
    generation_config: Any,
    **inputs: Any,
) -> Any:
    """After its first two arguments, this is a `custom_generate` function."""
    config, library = generation_config, transformers()
    limits = [criterion for criterion in stopping_criteria if type(criterion) is library.MaxLengthCriteria]
    criteria = [criterion for criterion in stopping_criteria if type(criterion) is not library.MaxLengthCriteria]
    limit = min((criterion.max_length for criterion in limits), default=1 << 62)
    if why := support.against_inputs(model, ids, config, inputs, limit - 1):
        raise Unsupported(why)
    if limit <= ids.shape[1] + 1:
        raise Unsupported  # with no step after the prompt, there is nothing to gain and nothing to say
    foreseen = max(min(limit - 1, ids.shape[1] + _FORESEEN_TOKENS), getattr(config, "max_cache_len", None) or 0)
    logits, decoder = _prefill(decoders, model, ids, inputs, foreseen)

    processors = [_cheaper(processor, logits) for processor in logits_processor]
    # A lone row ends the loop as it finishes.
    pads = len(ids) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw: Any = () if config.return_dict_in_generate and config.output_logits else None
    finished = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    readback = _Readback(finished, streamer)
    if streamer is not None:
        streamer.put(ids.cpu())
    try:
        while True:
            processed = logits
            for processor in processors:
                processed = processor(ids, processed)
            scores, raw = _with(scores, processed), _with(raw, logits)
            tokens = torch.multinomial(processed.softmax(-1), 1)[:, 0] if config.do_sample else processed.argmax(-1)
            if pads:
                tokens = torch.where(finished, config._pad_token_tensor, tokens)
            ids = torch.cat([ids, tokens[:, None]], dim=1)
            for criterion in criteria:
                finished = finished | criterion(ids, scores)
            readback.send(finished := finished.bool(), tokens)
            ahead = _runs_ahead(ids) and ids.shape[1] < limit and decoder.length < decoder.capacity
            if ahead:
                logits = decoder.step(tokens)
            if readback.all_finished() or ids.shape[1] >= limit:
                break
            if not ahead:
                decoder = decoder if decoder.length < decoder.capacity else _grown(decoders, decoder)
                logits = decoder.step(tokens)
        if streamer is not None:
            streamer.end()
        if not config.return_dict_in_generate:
            return ids
        # The caller gets the cache that `generate` made, since the next call overwrites the decoder's.
        keyword, held = cache_keyword(model), ids.shape[1] - 1
        for layer, (keys, values) in enumerate(decoder.progress().history):
            inputs[keyword].update(keys[:, :, :held], values[:, :, :held], layer)
        output = library.generation.GenerateDecoderOnlyOutput
        return output(sequences=ids, scores=scores, logits=raw, **{keyword: inputs[keyword]})
    finally:
        readback.close()


def _prefill(
    decoders: Decoders, model: Any, ids: Tensor, inputs: dict[str, Any], foreseen: int
) -> tuple[Tensor, Decoder]:
    mask, positions = inputs.get("attention_mask"), inputs["position_ids"]
    logits, history = caches.prefill(
        model, input_ids=ids, attention_mask=mask, position_ids=positions, **support.last_logits_only(model)
    )
    if not history or any(keys is None or keys.shape[2] != ids.shape[1] for keys, _ in history):
        raise Unsupported("the model does not cache one key for each token in each layer")
    return logits, decoders.started(Progress(history, mask, positions[:, -1:] + 1), foreseen)


def _grown(decoders: Decoders, full: Decoder) -> Decoder:
    try:
        return decoders.started(full.progress(), full.capacity + 1)
    except Unsupported as why:
        # Tokens have gone out, so the stock loop cannot start again.
        raise OpirError(f"Cannot go past {full.capacity} tokens, since {why}. Lower max_new_tokens.") from why


def _runs_ahead(ids: Tensor) -> bool:
    return ids.is_cuda


def _with(record: tuple[Tensor, ...] | None, entry: Tensor) -> tuple[Tensor, ...] | None:
    return None if record is None else (*record, entry)


def _cheaper(processor: Any, logits: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """The processors for a least length search the vocabulary for EOS at each token. Once is enough."""
    if type(processor) is transformers().MinLengthLogitsProcessor:
        least = processor.min_length
    elif type(processor) is transformers().MinNewTokensLengthLogitsProcessor:
        least = processor.prompt_length_to_skip + processor.min_new_tokens
    else:
        return processor
    eos = torch.isin(torch.arange(logits.shape[1], device=logits.device), processor.eos_token_id.to(logits.device))
    never = logits.new_full((), -math.inf)
    return lambda ids, scores: torch.where(eos, never, scores) if ids.shape[1] < least else scores.clone()


class _Readback:
    """Brings a step's outcome to the host, without waiting for the work that is queued after it."""

    def __init__(self, finished: Tensor, streamer: Any) -> None:
        self._streamer = streamer
        self._finished, self._tokens = (
            torch.empty(len(finished), dtype=dtype, device="cpu", pin_memory=finished.is_cuda)
            for dtype in (torch.bool, torch.long)
        )
        self._stream = torch.cuda.current_stream(finished.device) if finished.is_cuda else None
        self._arrived = torch.cuda.Event() if finished.is_cuda else None

    def send(self, finished: Tensor, tokens: Tensor) -> None:
        self._finished.copy_(finished, non_blocking=True)
        if self._streamer is not None:
            self._tokens.copy_(tokens, non_blocking=True)
        if self._arrived is not None:
            self._arrived.record(self._stream)

    def all_finished(self) -> bool:
        """Wait for what was sent, and stream its tokens."""
        if self._arrived is not None:
            self._arrived.synchronize()
        if self._streamer is not None:
            self._streamer.put(self._tokens.clone())
        return all(self._finished.tolist())

    def close(self) -> None:
        """The next call may use the decoder from another stream."""
        if self._stream is not None:
            self._stream.synchronize()
