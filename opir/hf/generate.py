"""`accelerate`: a model's `generate`, on the fast loop where that gives the same result."""

import contextlib
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from opir.errors import ArgumentError
from opir.hf import drafts, experts, loop, support
from opir.hf.decoder import Decoders
from opir.hf.library import CACHE_KEYWORDS, signature, transformers
from opir.hf.refusal import TO_THE_STOCK_LOOP, Reason, Unsupported, frames, warn
from opir.lowering import Report
from opir.runtime.config import CompilationConfig, checked_config, checked_type
from opir.runtime.starts import store

M = TypeVar("M")
_COMPILES_PROMPT = True
"""For a model that is accelerated without `compile_prompt`."""


def accelerate(model: M, config: CompilationConfig | None = None, *, compile_prompt: bool | None = None) -> M:
    """Make `model.generate` decode through opir, and return the model. It compiles at the first call.

    Calls that the fast loop cannot serve go to transformers' own, with one warning for each cause. Calling this again
    changes nothing, unless it is with other settings. With `compile_prompt=False`, prompts run eagerly.
    """
    checked_type("accelerate", "compile_prompt", True if compile_prompt is None else compile_prompt, bool)
    inner = _unwrapped(model)
    library, name, checked = transformers(), type(inner).__name__, checked_config(config)
    if not (isinstance(inner, library.PreTrainedModel) and isinstance(inner, library.GenerationMixin)):
        raise ArgumentError(
            f"accelerate takes a transformers model that can generate, not a {name}. Pass what "
            "AutoModelForCausalLM.from_pretrained returns, or a PeftModel: not a name, a pipeline or another wrapper."
        )
    store.prepare(checked)
    present = vars(inner).get("generate")
    if not isinstance(present, _Generate | None):
        raise ArgumentError(f"Something has replaced this {name}'s generate. To drop that, run: del model.generate")
    before = (checked, _COMPILES_PROMPT) if present is None else (present.config, present.compile_prompt)
    settings = before[0] if config is None else checked, before[1] if compile_prompt is None else compile_prompt
    if present is None or settings != before:
        vars(inner)["generate"] = _Generate(inner, *settings)
    return experts.use_experts(model)


def restore(model: M) -> M:
    """Undo `accelerate` or `use_experts`, which frees the caches and graphs, and return the model."""
    if isinstance(model, torch.nn.Module):
        experts.restore_experts(model)
    if isinstance(getattr(inner := _unwrapped(model), "generate", None), _Generate):
        del vars(inner)["generate"]
    return model


def reports(model: Any) -> list[Report]:
    """A report for each decode step that was compiled for an accelerated model, oldest first."""
    return list(_decoders_of(model).backend.reports)


def prompt_reports(model: Any) -> list[Report]:
    """A report for each compile of an accelerated model's prompt, and for each cause of an eager one. Oldest first."""
    return list(_decoders_of(model).prompts.reports)


def _decoders_of(model: Any) -> Decoders:
    if not isinstance(generate := getattr(_unwrapped(model), "generate", None), _Generate):
        raise ArgumentError(f"This {type(model).__name__} is not accelerated. Call opir.hf.accelerate on it first.")
    return generate.decoders


def _unwrapped(model: Any) -> Any:
    """The model inside peft's wrappers. It holds the adapters' layers, and the wrappers call its `generate`."""
    if (peft := sys.modules.get("peft")) is not None:
        while isinstance(model, peft.PeftModel | peft.PeftMixedModel):
            model = model.get_base_model() if isinstance(model, peft.PeftModel) else model.base_model.model
        if isinstance(model, peft.tuners.tuners_utils.BaseTuner):
            return model.model
    return model


class _Generate:
    """Stands in for one instance's `generate`."""

    def __init__(self, model: Any, config: CompilationConfig, compile_prompt: bool = True) -> None:
        self.model, self.config, self.compile_prompt = model, config, compile_prompt
        self.decoders = Decoders(model, config, compile_prompt)
        self._turn = threading.RLock()
        self._last_assistant: _Generate | None = None
        """Holds the steps of an assistant that is not accelerated itself."""
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model compiles for itself."""
        return object.__new__, (_Generate,), (self.model, self.config, self.compile_prompt)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.__init__(*state)  # type: ignore[misc]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The stock method. `inspect.signature` looks for it under this name."""
        return types.MethodType(type(self.model).generate, self.model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.decoders.failures.before_call()
        try:
            try:
                return self.__wrapped__(**self._with_our_loop(args, kwargs))
            except Unsupported as refusal:
                reason = refusal.reason
            self._say(reason)
            return self.__wrapped__(*args, **kwargs)
        finally:
            self.decoders.failures.after_call()

    def _with_our_loop(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        if why := support.against_model(self.model):
            raise Unsupported(why)
        arguments = signature(self.__wrapped__).bind(*args, **kwargs).arguments
        arguments |= arguments.pop("kwargs", {})
        if why := support.against_arguments(self.model, arguments):
            raise Unsupported(why, of_the_call=True)
        drafts.check_arguments(self.model, _unwrapped(arguments.get("assistant_model")), arguments)
        if self._is_nested():
            raise Unsupported("it was called from within another call on the same model", of_the_call=True)
        _move_stop_strings(self.model, arguments)
        assistant = arguments.get("assistant_model")
        callers_cache = any(arguments.get(name) is not None for name in CACHE_KEYWORDS)
        # `generate` gives a custom loop no streamer, and would send it the prompt.
        decode = functools.partial(self._decode, callers_cache, assistant, arguments.pop("streamer", None))
        return arguments | {"custom_generate": decode}

    def _decode(
        self,
        callers_cache: bool,
        assistant: Any,
        streamer: Any,
        model: Any,
        ids: torch.Tensor,
        logits_processor: Any,
        stopping_criteria: Any,
        generation_config: Any,
        **inputs: Any,
    ) -> Any:
        """After the streamer, the arguments are those of a `custom_generate` function."""
        mode = generation_config.get_generation_mode(assistant).value
        if mode not in ("greedy_search", "sample", "assisted_generation"):
            raise Unsupported(f"the call asks for {mode.replace('_', ' ')}", of_the_call=True)
        if streamer is not None:
            streamer.put(ids.cpu())
        prepared = ids, logits_processor, stopping_criteria, generation_config
        try:
            if mode == "assisted_generation":
                # transformers prefers the lookup to an assistant.
                used = _unwrapped(assistant) if generation_config.prompt_lookup_num_tokens is None else None
                return self._drafted(used, streamer, model, *prepared, inputs, callers_cache)
            return self._fast(streamer, model, *prepared, inputs, callers_cache)
        except Unsupported as refusal:
            reason = refusal.reason
        # What `generate` has prepared, such as the encoding of pictures, is not done again.
        self._say(reason)
        if mode == "assisted_generation":
            more = {"streamer": streamer, "inputs_tensor": ids, "assistant_model": assistant}
            return model._assisted_decoding(*prepared, **more, **inputs)
        return model._sample(*prepared, streamer=streamer, **inputs)

    def _fast(self, *arguments: Any) -> Any:
        with self._turn:
            return loop.run(self.decoders, self._say, *arguments)

    def _drafted(self, assistant: Any, *arguments: Any) -> Any:
        if assistant is None:
            with self._turn:
                return drafts.run(self.decoders, None, None, *arguments)
        other = self._generate_of(assistant)
        with contextlib.ExitStack() as stack:
            # In one order for all threads, so that two cannot wait for each other.
            for each in sorted((self, other), key=id):
                stack.enter_context(each._turn)
            other.decoders.failures.before_call()
            stack.callback(other.decoders.failures.after_call)
            stack.enter_context(experts.using_experts(assistant))
            return drafts.run(self.decoders, other.decoders, assistant, *arguments)

    def _generate_of(self, assistant: Any) -> "_Generate":
        """The assistant's own, if it has one that is free. Otherwise one that the assistant knows nothing of."""
        own = vars(assistant).get("generate")
        if isinstance(own, _Generate) and own is not self and not own._is_nested():
            return own
        if (kept := self._last_assistant) is None or kept.model is not assistant:
            kept = self._last_assistant = _Generate(assistant, self.config, self.compile_prompt)
        return kept

    def _say(self, reason: Reason) -> None:
        """Warn once for each cause, at the line that called `generate`."""
        if reason.why and reason.why not in self._said:
            warn(f"{TO_THE_STOCK_LOOP}{reason.why}. {reason.advice(self.model)}.")
            self._said.add(reason.why)  # not before: where the warning is an error, it must be one at every call

    def _is_nested(self) -> bool:
        """Is this thread already in the model's fast loop? An interrupt could leave a flag set, but not a frame."""
        codes = loop.run.__code__, drafts.run.__code__
        loops = (frame for frame in frames(inspect.currentframe()) if frame.f_code in codes)
        names = "decoders", "assistant_decoders"
        return any(frame.f_locals.get(name) is self.decoders for frame in loops for name in names)


def _move_stop_strings(model: Any, arguments: dict[str, Any]) -> None:
    """With a custom loop, `generate` loses the tokenizer before it makes the criterion for `stop_strings`."""
    library, strings = transformers(), support.setting(model, arguments, "stop_strings")
    if strings is None or arguments.get("tokenizer") is None:
        return
    criteria = library.StoppingCriteriaList(arguments.get("stopping_criteria") or ())
    if not any(type(criterion) is library.StopStringCriteria for criterion in criteria):
        criteria.append(library.StopStringCriteria(arguments["tokenizer"], strings))
    arguments.update(stop_strings=None, stopping_criteria=criteria)
