"""The time to the first token and the tokens a second of whole calls of `generate`."""

import time
from typing import Any

import torch
from torch import Tensor

from opir.hf import accelerate, restore, support

_ROUNDS = 3


def reply_speed(model: Any, prompt: Tensor, steps: int, accelerated: bool) -> tuple[float, float | None]:
    """Milliseconds to the first token of a greedy reply, and then tokens a second in all rows, over `steps` steps."""
    steps = min(steps, support.position_limit(model) - prompt.shape[1])
    was_accelerated = "generate" in vars(model)
    try:
        if accelerated:
            accelerate(model)
        _seconds(model, prompt, steps, accelerated)
        # A streamer of our own slows every later token, so the whole reply is timed without one.
        first = min(_seconds(model, prompt, 1, accelerated, _FirstToken()) for _ in range(_ROUNDS))
        whole = min(_seconds(model, prompt, steps, accelerated) for _ in range(_ROUNDS))
    finally:
        if accelerated and not was_accelerated:
            restore(model)
    return first * 1e3, len(prompt) * steps / (whole - first) if whole > first else None


class _FirstToken:
    """A streamer that notes when it is given the prompt, and each token."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def _seconds(model: Any, prompt: Tensor, steps: int, accelerated: bool, streamer: _FirstToken | None = None) -> float:
    """To the end of the reply, or with a `streamer` to its first token."""
    lengths = {"min_new_tokens": steps + 1, "max_new_tokens": steps + 1}
    plain = {"do_sample": False, "num_beams": 1, "use_cache": True, "cache_implementation": None}
    call = {"attention_mask": torch.ones_like(prompt), "streamer": streamer, "return_dict_in_generate": False}
    generate = model.generate if accelerated else type(model).generate.__get__(model)
    start = time.perf_counter()
    generate(prompt, **lengths, **plain, **call).cpu()
    return (time.perf_counter() if streamer is None else streamer.times[1]) - start
