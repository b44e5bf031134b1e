"""A streaming chat in the terminal, made of plain calls of an accelerated model's `generate`."""

import contextlib
import functools
import io
import sys
import time
import warnings
from typing import Any, TextIO

import attrs
import torch
from torch import Tensor

from opir.errors import OpirError
from opir.hf import caches, support
from opir.hf.library import cache_keyword, first_line, transformers
from opir.hf.refusal import TO_THE_STOCK_LOOP

_CLEAR, _EXIT = "/clear", "/exit"


@attrs.frozen
class Speed:
    """How fast one reply came."""

    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt that were not computed again."""
    tokens: int
    first_token_ms: float
    tokens_per_s: float | None
    """After the first. None if there was no other."""

    def __str__(self) -> str:
        rate = "" if self.tokens_per_s is None else f", {self.tokens_per_s:.1f} tokens a second"
        counts = f"prompt {self.prompt_tokens}, cached {self.cached_tokens}, reply {self.tokens}"
        return f"[{self.first_token_ms:.0f} ms to the first token{rate}; {counts}]"


class Chat:
    """A conversation, and the cache that passes from each of its turns to the next."""

    def __init__(self, model: Any, tokenizer: Any, max_new_tokens: int, system: str | None, **drafts: Any) -> None:
        """`drafts` are the arguments of `generate` that ask for them."""
        self._model, self._tokenizer, self._max_new_tokens, self._drafts = model, tokenizer, max_new_tokens, drafts
        self._opening = [{"role": "system", "content": system}] if system else []
        self.clear()

    def clear(self) -> None:
        self.messages = list(self._opening)
        self._cache: Any = None
        self._cached_ids: list[int] = []

    def warm_up(self) -> None:
        """Compile the step that the first reply needs, and stop after one token."""
        self._generate(self._ids([{"role": "user", "content": "Hello"}]), streams=False, max_time=0.0)

    def reply(self, text: str) -> Speed:
        """Stream the answer to standard output. A turn that fails or is interrupted is left out of the conversation."""
        messages = [*self.messages, {"role": "user", "content": text}]
        screen = _Screen(sys.stdout)
        start = time.perf_counter()
        cached = self._keep_cache_for(ids := self._ids(messages))
        try:
            with contextlib.redirect_stdout(screen):
                output = self._generate(ids, streams=True, **{cache_keyword(self._model): self._cache})
        except BaseException:
            # transformers' own loop may leave some layers ahead of the others.
            self._cache = self._cache if self._can_crop() else None
            raise
        self._cached_ids = output[0].tolist()
        new = self._cached_ids[len(ids) :]
        answer = self._tokenizer.decode(new, skip_special_tokens=True)
        self.messages = [*messages, {"role": "assistant", "content": answer}]
        rate = (len(new) - 1) / (screen.last - screen.first) if len(new) > 1 else None
        return Speed(len(ids), cached, len(new), (screen.first - start) * 1e3, rate)

    def _ids(self, messages: list[dict[str, str]]) -> list[int]:
        try:
            encoded = self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=True)
        except Exception as error:  # a template may raise anything
            raise OpirError(f"The model's chat template refuses this conversation: {first_line(error)}") from error
        return list(encoded["input_ids"])

    def _generate(self, ids: list[int], streams: bool, **more: Any) -> Tensor:
        if (left := support.position_limit(self._model) - len(ids)) < 1:
            raise OpirError(f"The conversation is longer than the model's positions. Type {_CLEAR} to start anew.")
        prompt = torch.tensor([ids], device=self._model.device)
        # A generation config may name a kind of cache, and `generate` refuses that beside the caller's.
        settings = {"max_new_tokens": min(self._max_new_tokens, left), "cache_implementation": None, "use_cache": True}
        if streams:  # with a streamer of our own, each step would wait for it
            streamer = transformers().TextStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
            settings["streamer"] = streamer
        generate = functools.partial(self._model.generate, prompt, attention_mask=torch.ones_like(prompt), **settings)
        # transformers' own loop for drafts, which also gets each call for one token, feeds the cached tokens again.
        if not self._drafts or settings["max_new_tokens"] == 1:
            return generate(**more)
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("error", TO_THE_STOCK_LOOP)
                return generate(**self._drafts, **more)
        except UserWarning as refusal:
            if not str(refusal).startswith(TO_THE_STOCK_LOOP):
                raise
            print(f"Going on without drafts: {str(refusal).removeprefix(TO_THE_STOCK_LOOP)}", file=sys.stderr)
        self._drafts = {}
        return self._generate(ids, streams, **more)

    def _can_crop(self) -> bool:
        """Has each layer the keys and values of the same tokens, and nothing else?"""
        if self._cache is None or any(type(layer) is not transformers().DynamicLayer for layer in self._cache.layers):
            return False
        tensors = (held for layer in self._cache.layers for held in (layer.keys, layer.values))
        return len({None if held is None else held.shape[-2:-1] for held in tensors}) == 1

    def _keep_cache_for(self, ids: list[int]) -> int:
        """Keep only tokens that start `ids`, and return how many. A template may rewrite the earlier turns."""
        held = 0 if self._cache is None else caches.length(self._cache)
        pairs = list(zip(self._cached_ids[:held], ids[:-1], strict=False))
        kept = next((n for n, (old, new) in enumerate(pairs) if old != new), len(pairs))
        # Phi-3 drops a cache from before its original length. In transformers 5.17 it then sees only the new tokens.
        if kept <= (getattr(self._model.config, "original_max_position_embeddings", None) or 0) < len(ids):
            kept = 0
        if 0 < kept < held and self._can_crop():
            self._cache.crop(kept - held)
        elif kept < held or not kept:
            self._cache, kept = None if support.against_static_cache(self._model) else caches.dynamic(self._model), 0
        self._cached_ids = ids
        return kept


class _Screen(io.TextIOBase):
    """Passes text on, and notes when. A `TextStreamer` writes at each token, even if it has no whole word yet."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self.first, self.last = stream, 0.0, 0.0

    def write(self, text: str) -> int:
        self.last = time.perf_counter()
        self.first = self.first or self.last
        return self._stream.write(text)

    def flush(self) -> None:
        self._stream.flush()

    def close(self) -> None:
        """The stream is not ours, and may be closed by the time that this is collected."""


def load_tokenizer(name: str, adapter: str | None) -> Any:
    """The adapter's own, if it brings one that has a chat template."""
    why = ""
    for source in filter(None, (adapter, name)):
        try:
            tokenizer = transformers().AutoTokenizer.from_pretrained(source)
        except Exception as error:  # each format has errors of its own
            why = f"Cannot load a tokenizer for {source!r}: {first_line(error)}"
            continue
        if tokenizer.chat_template:
            return tokenizer
        why = f"The tokenizer of {source!r} has no chat template."
    raise OpirError(f"{why}\nGive a model that was tuned for chat, such as HuggingFaceTB/SmolLM2-135M-Instruct.")


def add_adapter(model: Any, adapter: str) -> None:
    """Put a peft adapter's layers into the model."""
    try:
        import peft
    except ImportError as error:
        raise OpirError("--adapter needs peft. Install it with: pip install peft") from error
    try:
        wrapped = peft.PeftModel.from_pretrained(model, adapter)
    except Exception as error:
        raise OpirError(f"Cannot load the adapter {adapter!r}: {first_line(error)}") from error
    if wrapped.active_peft_config.is_prompt_learning:
        raise OpirError(f"{adapter!r} is a learned prompt, which cannot go on from a cache. Give one such as a LoRA.")


def converse(chat: Chat) -> None:
    """Answer each line of standard input. Only the replies go to standard output."""
    print(f"Compiling. Ctrl-C stops a reply, {_CLEAR} starts anew, and {_EXIT} or Ctrl-D leaves.", file=sys.stderr)
    chat.warm_up()
    while True:
        try:
            text = input("> " if sys.stdin.isatty() else "").strip()
        except (EOFError, KeyboardInterrupt):
            return
        if text == _EXIT:
            return
        try:
            if text == _CLEAR:
                chat.clear()
            elif text:
                print(chat.reply(text), file=sys.stderr)
        except KeyboardInterrupt:
            print("\n[stopped]", file=sys.stderr)
        except OpirError as error:
            if not sys.stdin.isatty():
                raise
            print(f"opir: {error}", file=sys.stderr)
