"""Steps that failed to compile. A failure is remembered, to save the time of another try, while its cause may last."""

import inspect
import sys
import time
from typing import Any

import attrs
import torch

from opir.hf.library import transformers
from opir.hf.refusal import Reason, Unsupported
from opir.runtime.fingerprint import fingerprint, modes

_CALLS_BETWEEN_TRIES = 16
_FREE_TRIES = 2
_WATCHED_CALLS = 2
"""Those that follow a failure, when its warning is most likely to be acted on."""
_TIME_BETWEEN_LOOKS = 200
"""As a multiple of the time of one look at the model. A watched call takes two."""


@attrs.define
class _Failure:
    reason: Reason
    count: int
    waits: int
    """How many more calls go without a try. A cause may lie outside the model, as a full disk does."""


class Failures:
    """The failures of one model, by the size of the step."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._by_size: dict[Any, _Failure] = {}
        self._state: Any = None
        self._calls_to_watch, self._next_look, self._patience = 0, 0.0, _TIME_BETWEEN_LOOKS
        self._watches = self._missed_calls = False

    def note(self, size: Any, reason: Reason, of_the_model: bool) -> None:
        """The compiler's own failure is tried again at once. The waits double from one failure to the next."""
        count = self._by_size[size].count + 1 if size in self._by_size else 1
        waits = _CALLS_BETWEEN_TRIES << (count - 1) if of_the_model else (1 << max(count - _FREE_TRIES, 0)) - 1
        self._by_size[size] = _Failure(reason, count, waits)
        self._watches, self._calls_to_watch = True, _WATCHED_CALLS

    def forget(self, size: Any) -> None:
        self._by_size.pop(size, None)

    def repeat(self, size: Any) -> None:
        """Refuse a step of this size again, unless it is time for another try."""
        if (failure := self._by_size.get(size)) and failure.waits:
            failure.waits -= 1
            raise Unsupported(*attrs.astuple(failure.reason))

    def before_call(self) -> None:
        """Forget them all if the model has changed since the last call that was watched."""
        self._watches = self._calls_to_watch > 0 or time.monotonic() >= self._next_look
        self._calls_to_watch -= 1
        if self._by_size and self._watches and self._model_state() != self._state:
            self._by_size = {}
            if self._missed_calls:  # they may have made the change themselves, and each try is slow
                self._patience *= 4

    def after_call(self) -> None:
        """What a call itself changes in the model, such as a count of steps, does not remove a cause."""
        self._missed_calls = not self._watches
        if not self._by_size:
            self._state = None
        elif self._watches:
            start = time.monotonic()
            self._state = self._model_state()
            self._next_look = start + self._patience * (time.monotonic() - start)

    def _model_state(self) -> Any:
        classes = dict.fromkeys(base for module in self._model.modules() for base in type(module).__mro__)
        own = [base for base in classes if not base.__module__.startswith(("torch.", "builtins"))]
        members = [m for base in own for m in vars(base).values() if inspect.isfunction(m) or not hasattr(m, "__get__")]
        library = transformers()
        registries = library.modeling_utils.ALL_ATTENTION_FUNCTIONS, library.masking_utils.ALL_MASK_ATTENTION_FUNCTIONS
        members += [entry for registry in registries for entry in registry.values()]
        values, arrays = fingerprint(self._model, members)
        layouts = [(array.shape, array.dtype, getattr(array, "device", None)) for array in arrays]
        return modes(), values, layouts, _library_functions(members)


def _library_functions(members: list[Any]) -> dict[int, Any]:
    """PyTorch's, and those of the other packages that these members' files import. Holding them keeps the ids apart."""
    scopes = {id(member.__globals__): member.__globals__ for member in members if inspect.isfunction(member)}
    modules = {held for scope in scopes.values() for held in list(scope.values()) if inspect.ismodule(held)}
    modules = {module for module in modules if module.__name__.partition(".")[0] not in sys.stdlib_module_names}
    tables = map(vars, {*modules, torch, torch.nn.functional, torch.Tensor})
    return {id(held): held for table in tables for held in list(table.values()) if callable(held)}
