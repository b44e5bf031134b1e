"""`accelerate`: a model's `generate`, on the fast loop where that gives the same result."""

import functools
import inspect
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from opir.errors import ArgumentError
from opir.hf import experts, loop, support
from opir.hf.decoder import Decoders
from opir.hf.library import transformers
from opir.hf.support import Unsupported
from opir.lowering import Report
from opir.runtime.config import CompilationConfig, checked_config

M = TypeVar("M")


def accelerate(model: M, config: CompilationConfig | None = None) -> M:
    """Make `model.generate` decode through opir, and return the model. It compiles at the first call.

    Calls that the fast loop cannot serve go to transformers' own, with one warning for each cause. Calling this again
    changes nothing, unless it is with another config.
    """
    library, name, checked = transformers(), type(model).__name__, checked_config(config)
    if not (isinstance(model, library.PreTrainedModel) and isinstance(model, library.GenerationMixin)):
        raise ArgumentError(
            f"accelerate takes a transformers model that can generate, not a {name}. Pass what "
            "AutoModelForCausalLM.from_pretrained returns: not a name, a pipeline or a wrapper around the model."
        )
    present = vars(model).get("generate")
    if not isinstance(present, _Generate | None):
        raise ArgumentError(f"Something has replaced this {name}'s generate. To drop that, run: del model.generate")
    if present is None or (config is not None and config != present.config):
        vars(model)["generate"] = _Generate(model, checked)
    return experts.use_experts(model)


def restore(model: M) -> M:
    """Undo `accelerate` or `use_experts`, which frees the caches and graphs, and return the model."""
    if isinstance(model, torch.nn.Module):
        experts.restore_experts(model)
    if isinstance(getattr(model, "generate", None), _Generate):
        del vars(model)["generate"]
    return model


def reports(model: Any) -> list[Report]:
    """A report for each decode step that was compiled for an accelerated model, oldest first."""
    if not isinstance(generate := getattr(model, "generate", None), _Generate):
        raise ArgumentError(f"This {type(model).__name__} is not accelerated. Call opir.hf.accelerate on it first.")
    return list(generate.decoders.backend.reports)


class _Generate:
    """Stands in for one instance's `generate`."""

    def __init__(self, model: Any, config: CompilationConfig) -> None:
        self.model, self.config = model, config
        self.decoders = Decoders(model, config)
        self._turn = threading.RLock()
        self._said: set[str] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the model compiles for itself."""
        return object.__new__, (_Generate,), (self.model, self.config)

    def __setstate__(self, state: tuple[Any, CompilationConfig]) -> None:
        self.__init__(*state)  # type: ignore[misc]

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The stock method. `inspect.signature` looks for it under this name."""
        return types.MethodType(type(self.model).generate, self.model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return self._fast(args, kwargs)
        except Unsupported as refusal:
            why, streamed_prompt = str(refusal), refusal.streamed_prompt
        call = inspect.signature(self.__wrapped__).bind(*args, **kwargs)
        if streamed_prompt:
            call.arguments["streamer"] = _PastPrompt(call.arguments["streamer"])
        try:
            if why and why not in self._said:
                warnings.warn(f"opir leaves this call of generate to transformers' own loop: {why}.", stacklevel=2)
                self._said.add(why)  # not before: where the warning is an error, it must be one at every call
            return self.__wrapped__(*call.args, **call.kwargs)
        finally:
            self.decoders.failures.after_call()

    def _fast(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self.decoders.failures.before_call()
        if why := support.against_model(self.model):
            raise Unsupported(why)
        arguments = inspect.signature(self.__wrapped__).bind(*args, **kwargs).arguments
        arguments |= arguments.pop("kwargs", {})
        if why := support.against_arguments(self.model, arguments):
            raise Unsupported(why)
        _move_stop_strings(self.model, arguments)
        # `generate` gives a custom loop no streamer, and would send it the prompt.
        arguments["custom_generate"] = functools.partial(loop.run, self.decoders, arguments.pop("streamer", None))
        if self._is_nested():
            raise Unsupported("it was called from within another call on the same model")
        with self._turn:
            result = self.__wrapped__(**arguments)
        self.decoders.failures.after_call()
        return result

    def _is_nested(self) -> bool:
        """Is this thread already in the model's fast loop? An interrupt could leave a flag set, but not a frame."""
        frame = inspect.currentframe()
        while frame := frame and frame.f_back:
            if frame.f_code is loop.run.__code__ and frame.f_locals["decoders"] is self.decoders:
                return True
        return False


class _PastPrompt:
    """Stands in for a streamer that has had the prompt, which transformers' loop would send again."""

    def __init__(self, streamer: Any) -> None:
        self._streamer, self._skips = streamer, True

    def put(self, tokens: Any) -> None:
        if not self._skips:
            self._streamer.put(tokens)
        self._skips = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self._streamer, name)


def _move_stop_strings(model: Any, arguments: dict[str, Any]) -> None:
    """With a custom loop, `generate` loses the tokenizer before it makes the criterion for `stop_strings`."""
    library, strings = transformers(), support.setting(model, arguments, "stop_strings")
    if strings is None or arguments.get("tokenizer") is None:
        return
    criteria = library.StoppingCriteriaList(arguments.get("stopping_criteria") or ())
    if not any(type(criterion) is library.StopStringCriteria for criterion in criteria):
        criteria.append(library.StopStringCriteria(arguments["tokenizer"], strings))
    arguments.update(stop_strings=None, stopping_criteria=criteria)
