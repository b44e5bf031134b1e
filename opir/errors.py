"""The errors that opir raises. Each names its cause and the fix."""

import difflib
from collections.abc import Iterable


class OpirError(Exception):
    """Base of every error that opir raises."""


class RegistrationError(OpirError, ValueError):
    """An op, provider or stage was declared wrongly."""


class UnknownNameError(OpirError, ValueError):
    """No op or provider has the given name."""


class ArgumentError(OpirError, ValueError):
    """A call's arguments are impossible, whichever provider would serve it."""


class PriorityFileError(OpirError, ValueError):
    """A priority file cannot be read, used here or written."""


class CheckpointError(OpirError, ValueError):
    """A checkpoint cannot be loaded, or no standard one can hold a model."""


class NoProviderError(OpirError, RuntimeError):
    """Every listed provider declined a call under a strict priority."""

    def __init__(self, message: str, passed_over: Iterable[tuple[str, str]] = ()) -> None:
        super().__init__(message)
        self.passed_over = tuple(passed_over)
        """Each provider with its reason."""


class KernelError(OpirError, RuntimeError):
    """A kernel failed to compile, load or launch."""


class _KernelUnavailableError(KernelError):
    """A kernel cannot be built, loaded or launched on this GPU. It has written nothing, so the next provider serves."""


class _NoKernelError(NoProviderError, KernelError):
    """A kernel is unavailable, and a strict priority has no other provider."""


def choices(asked: object, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the valid names, and the nearest one."""
    names = sorted(known)
    near = difflib.get_close_matches(str(asked), names, n=1)
    return f"Choose from: {', '.join(names)}." + (f" Did you mean {near[0]!r}?" if near else "")
