"""Steps that failed to compile. A failure is remembered, to save the time of another try, while its cause may last."""

import inspect
from typing import Any

import attrs

from opir.hf.support import Unsupported
from opir.runtime.fingerprint import fingerprint, modes

_CALLS_BETWEEN_TRIES = 16
_FREE_TRIES = 2


@attrs.define
class _Failure:
    why: str
    count: int
    waits: int
    """How many more calls go without a try. A cause may lie outside the model, as a full disk does."""


class Failures:
    """The failures of one model, by the size of the step."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._by_size: dict[Any, _Failure] = {}
        self._state: Any = None

    def note(self, size: Any, why: str, of_the_model: bool) -> None:
        """The compiler's own failure is tried again at once. The waits double from one failure to the next."""
        count = self._by_size[size].count + 1 if size in self._by_size else 1
        waits = _CALLS_BETWEEN_TRIES << (count - 1) if of_the_model else (1 << max(count - _FREE_TRIES, 0)) - 1
        self._by_size[size] = _Failure(why, count, waits)

    def forget(self, size: Any) -> None:
        self._by_size.pop(size, None)

    def repeat(self, size: Any) -> None:
        """Refuse a step of this size again, unless it is time for another try."""
        if (failure := self._by_size.get(size)) and failure.waits:
            failure.waits -= 1
            raise Unsupported(failure.why)

    def before_call(self) -> None:
        """Forget them all if the model has changed since the last call."""
        if self._by_size and self._model_state() != self._state:
            self._by_size = {}

    def after_call(self) -> None:
        """What a call itself changes in the model, such as a count of steps, does not remove a cause."""
        self._state = self._model_state() if self._by_size else None

    def _model_state(self) -> Any:
        classes = dict.fromkeys(base for module in self._model.modules() for base in type(module).__mro__)
        own = [base for base in classes if not base.__module__.startswith(("torch.", "builtins"))]
        members = [m for base in own for m in vars(base).values() if inspect.isfunction(m) or not hasattr(m, "__get__")]
        values, arrays = fingerprint(self._model, members)
        return modes(), values, [(array.shape, array.dtype, getattr(array, "device", None)) for array in arrays]
