"""Greedy search and sampling, with the results of transformers' own loop.

On a GPU the next step is queued before the host asks whether to go on, so the device never waits for the answer. Only
that step is ever wasted: processors, criteria, the streamer and the random generator see what they would have seen.
A streamer of the user's may write to a weight, which no guard would show, so the next step waits for it.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from opir.hf import support
from opir.hf.decoder import Decoders
from opir.hf.library import transformers
from opir.hf.refusal import Reason, Unsupported
from opir.hf.reply import Reply
from opir.hf.sampling import Chooser


def run(
    decoders: Decoders,
    say: Callable[[Reason], None],
    streamer: Any,
    model: Any,
    ids: Tensor,
    logits_processor: Sequence[Any],
    stopping_criteria: Sequence[Any],
    generation_config: Any,
    inputs: dict[str, Any],
    callers_cache: bool = False,
) -> Any:
    """Do what transformers' `_sample` does. The streamer has had the prompt.

    With `callers_cache`, the cache in `inputs` was passed to `generate`, and must end as `_sample` would leave it.
    """
    config, library = generation_config, transformers()
    limits = [criterion for criterion in stopping_criteria if type(criterion) is library.MaxLengthCriteria]
    criteria = [criterion for criterion in stopping_criteria if type(criterion) is not library.MaxLengthCriteria]
    limit = support.length_limit(limits)
    if why := support.against_inputs(model, ids, inputs, config, callers_cache):
        raise Unsupported(why, of_the_call=True)
    if limit <= ids.shape[1] + 1:
        raise Unsupported  # with no step after the prompt, there is nothing to gain and nothing to say
    own_streamer = support.runs_user_code(streamer)
    watches = own_streamer or any(map(support.runs_user_code, (*logits_processor, *stopping_criteria)))
    if own_streamer and (why := support.against_model(model)):
        raise Unsupported(why)
    reply = Reply(decoders, model, inputs, watches, callers_cache)

    # A lone row ends the loop as it finishes.
    pads = len(ids) > 1 and any(hasattr(criterion, "eos_token_id") for criterion in criteria)
    scores: Any = () if config.return_dict_in_generate and config.output_scores else None
    raw: Any = () if config.return_dict_in_generate and config.output_logits else None
    finished = torch.zeros(len(ids), dtype=torch.bool, device=ids.device)
    readback = _Readback(finished, streamer)
    runs_ahead = _runs_ahead(ids) and not own_streamer
    # Only a criterion can end the reply after a step that has run ahead.
    may_be_seen = bool((callers_cache or config.return_dict_in_generate) and criteria)
    seen = ids.shape[1]
    try:
        logits = reply.prefill(ids, config, limit, say)
        # The user's code may also change the settings of transformers' own processors and criteria.
        choose = Chooser(logits_processor, config, ids, logits, fixed=not watches)
        while True:
            tokens, processed = choose(ids, logits)
            scores, raw = _with(scores, processed), _with(raw, logits)
            if pads:
                tokens = torch.where(finished, config._pad_token_tensor, tokens)
            ids = torch.cat([ids, tokens[:, None]], dim=1)
            for criterion in criteria:
                finished = finished | criterion(ids, scores)
            readback.send(finished := finished.bool(), tokens)
            limit = support.length_limit(limits) if watches else limit
            ahead = reply.step_ahead(tokens, may_be_seen) if runs_ahead and ids.shape[1] < limit else None
            if readback.all_finished() or ids.shape[1] >= limit:
                break
            logits = reply.step(ids, tokens) if ahead is None else ahead
            seen = ids.shape[1]
        return reply.finish(ids, config, streamer, scores, raw)
    except BaseException:
        reply.abandon(seen)
        raise
    finally:
        readback.close()


def _runs_ahead(ids: Tensor) -> bool:
    return ids.is_cuda


def _with(record: tuple[Tensor, ...] | None, entry: Tensor) -> tuple[Tensor, ...] | None:
    return None if record is None else (*record, entry)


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
