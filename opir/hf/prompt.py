"""The forward of a prompt: compiled once for all lengths where that gives the same result, and otherwise eager."""

import contextlib
import logging
from collections.abc import Iterator
from typing import Any

import attrs
import torch
from torch import Tensor

from opir.errors import UnknownNameError
from opir.hf import caches, chunks, support
from opir.hf.failures import Failures
from opir.hf.library import cache_keyword, first_line, output_with_cache, transformers
from opir.hf.prompt_trials import ChunkBackend, Findings, Trial
from opir.hf.refusal import Reason, Unsupported, warn
from opir.hf.versions import CompilerIsOff, Graphs, Versions, as_compiled
from opir.lowering.report import Note, Report
from opir.runtime.config import CompilationConfig, CompilationMode, CUDAGraphMode
from opir.runtime.context import CONTEXT, set_forward_context

log = logging.getLogger(__name__)

_MOST_GRAPH_TOKENS = 2048
"""In a chunk that is a CUDA graph, over all sequences. Its activations stay in the graphs' memory pool."""
_MOST_CHUNK_TOKENS = 8192
"""In any other chunk. The GPU must take longer over it than the host takes to launch it."""
_NARROWEST, _WIDTH_STEP = 16, 128
_TRACED_WIDTH = 512
"""On a GPU. Inductor tunes its kernels for the sizes that it traces."""
_MOST_KEPT_BYTES, _GPU_BYTES = 256 << 20, 16 << 30
"""So much for each so much of the GPU. A larger GPU is quicker too, so the host holds up longer prompts."""
_MOST_GRAPHS = 60


class Prompts:
    """Runs the prompts of one model."""

    def __init__(self, model: Any, config: CompilationConfig, compiles: bool) -> None:
        self._model, self._failures = model, Failures(model)
        """No change to the model ends a wait. One that changes between calls would pay for a trace in each."""
        self._compiles = compiles and config.mode is CompilationMode.COMPILE
        self._backend = ChunkBackend(config, tag=f"{type(model).__name__}-prompt")
        self.reports = self._backend.reports
        self._versions, self._cuda_graphs = Versions(chunks.chunk, self._backend, model), Graphs()
        self._layout: chunks.Layout | None = None
        self._splits, self._slides, self._for_all_batches = True, False, True
        self._kept: chunks.Memory | None = None
        """The buffers of short prompts, whose CUDA graphs need fixed addresses."""
        self._graphs: set[tuple[int, ...]] = set()
        self._said: set[str] = set()
        self._eager: Reason | None = None
        self.was_compiled = False
        """Did any of the last prompt run compiled?"""

    def prefill(self, ids: Tensor, config: Any, inputs: dict[str, Any], lends: bool) -> Any:
        """Do what the model's `_prefill` does. With `lends`, the cache may be right only until the next prompt."""
        self._eager, self.was_compiled = None, False
        if not self._compiles:
            return self._model._prefill(ids, config, inputs)
        mask, asked = inputs.get("attention_mask"), config.prefill_chunk_size

        def forward(**given: Any) -> Any:
            try:
                return self._compiled(given, mask, asked, lends and not asked)
            except Unsupported as refusal:
                self._eager = refusal.reason
            return self._model(**given)

        return type(self._model)._prefill(_WithForward(self._model, forward), ids, config, inputs)

    def say_if_eager(self) -> None:
        """Say why the last prompt ran eagerly, once for each cause.

        A failure is a warning. What the prompt is never compiled for goes to the log.
        """
        if self._eager is not None and self._eager.why and self._eager.why not in self._said:
            said = f"opir runs this prompt eagerly: {self._eager.why}. The tokens after it are compiled."
            log.warning("%s", said) if self._eager.of_the_call else warn(said)
            self._said.add(self._eager.why)
            self.reports.append(Report(tag=self._backend.tag, fallbacks=[Note("prompt", said, "")]))

    def _compiled(self, given: dict[str, Any], whole_mask: Tensor | None, asked: int | None, lends: bool) -> Any:
        model, cache = self._model, given.get(cache_keyword(self._model))
        text = _text(model, given, whole_mask)
        with as_compiled(model):
            logits, buffers = self._run(text, cache, asked) or self._compile_and_run(text, cache, asked)
        self.was_compiled = True
        chunks.store(buffers, cache, text.cached, text.cached + text.ids.shape[1], lends)
        return output_with_cache(transformers().modeling_outputs.CausalLMOutputWithPast, cache, logits=logits)

    def _compile_and_run(self, text: chunks.Text, cache: Any, asked: int | None) -> tuple[Tensor, chunks.Buffers]:
        kind = len(text.ids) > 1, tuple(text.settings)
        self._failures.repeat(kind)
        if done := self._run_saved(text, cache, asked):
            return done
        # First for a usual size. The compiler may have assumed something of it that this prompt breaks.
        for width, capacity in (_usual_size(text), self._size(text, asked, _MOST_CHUNK_TOKENS)):
            with self._refusing_on_failure(kind), _without_cuda_graphs():
                found = self._compile(Trial(self._model, text, width, capacity))
            self._layout, self._slides = found.layout, found.slides
            self._splits &= found.splits
            if done := self._run(text, cache, asked):
                return done
        self._failures.note(kind, reason := Reason("no graph holds for it"), of_the_model=True)
        raise Unsupported(reason.why)

    def _compile(self, trial: Trial) -> Findings:
        if self._for_all_batches:
            try:
                return trial.compile(self._versions, self._cuda_graphs, oblivious=True)
            except (UnknownNameError, CompilerIsOff, torch.OutOfMemoryError):
                raise
            except Exception:  # a fault that has nothing to do with the batch raises again below
                log.debug("One trace cannot serve both one sequence and several.", exc_info=True)
                self._for_all_batches = False
        return trial.compile(self._versions, self._cuda_graphs, oblivious=False)

    def _run_saved(self, text: chunks.Text, cache: Any, asked: int | None) -> tuple[Tensor, chunks.Buffers] | None:
        """Guards are checked on buffers, so each layout that a saved start has is tried."""
        saved: list[Findings] = self._versions.saved_trials()
        before = self._layout, self._slides, self._splits
        self._splits &= all(found.splits for found in saved)
        for found in dict.fromkeys(saved):
            self._layout, self._slides = found.layout, found.slides
            if done := self._run(text, cache, asked, loads=True):
                return done
        self._layout, self._slides, self._splits = before
        return None

    def _size(self, text: chunks.Text, asked: int | None, most_tokens: int) -> tuple[int, int]:
        """The width of the widest chunk, and the capacity of the buffers."""
        batch, tokens = text.ids.shape
        most = max(most_tokens // batch // _WIDTH_STEP, 1) * _WIDTH_STEP if self._splits and not asked else tokens
        width = _padded(min(tokens, most))
        return width, text.cached + tokens // width * width + (_padded(tokens % width) if tokens % width else 0)

    def _run(
        self, text: chunks.Text, cache: Any, asked: int | None, loads: bool = False
    ) -> tuple[Tensor, chunks.Buffers] | None:
        """The logits and the filled buffers. None if a chunk has no version."""
        if (layout := self._layout) is None:
            return None
        (batch, tokens), device = text.ids.shape, text.ids.device
        if text.cached and not chunks.fits(cache, layout, batch, device):
            if layout == Trial(self._model, text, *_usual_size(text)).layout:
                raise Unsupported("the call's cache holds other tensors than the model makes", of_the_call=True)
            return None
        width, capacity = self._size(text, asked, _MOST_GRAPH_TOKENS)
        capacity = caches.power_of_two(capacity)
        kept = self._kept_memory(layout, batch * capacity, device) if batch * width <= _MOST_GRAPH_TOKENS else None
        if kept is None:
            width, capacity = self._size(text, asked, _MOST_CHUNK_TOKENS)
            capacity += -capacity % _NARROWEST
        buffers = list((kept or chunks.Memory(layout, batch * capacity, device)).buffers(batch, capacity))
        chunks.load(buffers, cache, text.cached)
        for start in range(0, tokens, width):
            stop = min(start + width, tokens)
            arguments = text.arguments(self._model, buffers, capacity, start, stop, padded := _padded(stop - start))
            wanted = arguments, batch > 1, self._cuda_graphs
            if not (version := self._versions.find(*wanted) or (loads and self._versions.load(*wanted))):
                return None
            in_graph = kept is not None and self._has_graph((batch, padded, capacity, kept.tokens))
            with contextlib.nullcontext() if in_graph else _without_cuda_graphs():
                logits = version.run(*arguments)
        return logits, buffers

    def _has_graph(self, size: tuple[int, ...]) -> bool:
        if len(self._graphs) < _MOST_GRAPHS:
            self._graphs.add(size)
        return size in self._graphs

    def _kept_memory(self, layout: chunks.Layout, tokens: int, device: torch.device) -> chunks.Memory | None:
        """None if that is too much to keep."""
        tokens, kept = caches.power_of_two(tokens), self._kept
        # Sliding layers are there to save memory, and the buffers have a row for each token.
        scales = device.type == "cuda" and not self._slides
        shares = max(torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES, 1) if scales else 1
        if tokens * chunks.token_bytes(layout) > shares * _MOST_KEPT_BYTES:
            return None
        if kept is not None and (kept.layout, kept.device) != (layout, device):
            kept = self._kept = None
            self._graphs.clear()
        if kept is None or kept.tokens < tokens:
            self._kept = chunks.Memory(layout, tokens, device)
        return self._kept

    @contextlib.contextmanager
    def _refusing_on_failure(self, kind: Any) -> Iterator[None]:
        try:
            yield
        except UnknownNameError:
            raise  # the user's own priorities
        except CompilerIsOff:
            raise Unsupported from None
        except Exception as error:
            cause = getattr(error, "inner_exception", error)  # Dynamo wraps what a backend raises
            failed = Reason(f"it cannot be compiled for all lengths ({first_line(error)})")
            reason = cause.reason if isinstance(cause, Unsupported) else failed
            self._failures.note(kind, reason, of_the_model=True)
            raise Unsupported(*attrs.astuple(reason)) from error
        self._failures.forget(kind)


class _WithForward:
    """A model, with another function in place of calling it."""

    def __init__(self, model: Any, forward: Any) -> None:
        self._opir_model, self._opir_forward = model, forward

    def __call__(self, **given: Any) -> Any:
        return self._opir_forward(**given)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._opir_model, name)


def _text(model: Any, given: dict[str, Any], whole_mask: Tensor | None) -> chunks.Text:
    """The inputs of a forward, if they are those of plain text."""

    def refuse(why: str) -> Unsupported:
        return Unsupported(why, of_the_call=True)

    settings = {name: value for name, value in given.items() if value is not None}
    names = "input_ids", "position_ids", "attention_mask", cache_keyword(model)
    ids, positions, mask, cache = (settings.pop(name, None) for name in names)
    for name, value in settings.items():
        if not isinstance(value, support.PLAIN) and (not isinstance(value, dict) or value):
            raise refuse(f"it has {name}")
    if not caches.is_usual(cache) or not caches.has_only_keys_and_values(cache):
        raise refuse("the model's cache holds more than keys and values")
    if ids is None or positions is None or positions.dim() < 2 or positions.shape[-1] != ids.shape[1]:
        raise refuse("the model takes no position_ids")
    cached = caches.length(cache)
    if caches.is_static(cache) and not support.overrides(model, "prepare_inputs_for_generation"):
        mask = None if whole_mask is None else whole_mask[:, : cached + ids.shape[1]]
    if mask is not None and getattr(mask, "shape", None) != (len(ids), cached + ids.shape[1]):
        raise refuse("the model makes a mask of its own")
    # A model may take a lone token for a step, and only in eager does it raise its own error for a number out of range.
    if ids.shape[1] == 1:
        raise refuse("it has one token")
    ends = ids.new_ones(1) if whole_mask is None else whole_mask[:, -1].to(ids.device)
    found = [*ids.long().aminmax(), *positions.long().aminmax(), ends.bool().all().long()]
    least, most, first, last, ends_in_tokens = torch.stack(found).tolist()
    # A token from which a finite mask hides all keys attends to every row of the buffers.
    if not ends_in_tokens:
        raise refuse("it is padded on the right")
    if least < 0 or most >= support.vocabulary(model) or first < 0 or last >= support.position_limit(model):
        raise refuse("it has a token or a position beyond those of the model's config")
    return chunks.Text(ids, positions, mask, cached, settings)


def _usual_size(text: chunks.Text) -> tuple[int, int]:
    width = _TRACED_WIDTH if text.ids.is_cuda else 2 * _NARROWEST
    return width, 2 * width


def _padded(tokens: int) -> int:
    """Few widths need few CUDA graphs."""
    if tokens <= _WIDTH_STEP:
        return max(caches.power_of_two(tokens), _NARROWEST)
    return tokens + -tokens % _WIDTH_STEP


def _without_cuda_graphs() -> contextlib.AbstractContextManager[None]:
    return set_forward_context(CONTEXT.forward.metadata, cudagraph_runtime_mode=CUDAGraphMode.NONE)
