"""transformers' reference functions in place of the kernels of packages such as `fla`, `causal_conv1d` and `mamba_ssm`.

A model calls those kernels if their package imports. Dynamo cannot trace them, and opir lifts the plain PyTorch.
transformers has one switch back to it, which is meant for `torch.export`: its wrapper of each such function asks
`is_torchdynamo_exporting()`. Answering that in the wrappers' own module changes nothing else, so a function that the
user has replaced, or has had `kernelize` replace, is still called.
"""

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Iterator

import torch

_WRAPPERS = "transformers.integrations.hub_kernels"
_SWITCH = "is_torchdynamo_exporting"


class _Block:
    """One use of `reference_functions`."""


_LOCK = threading.RLock()
_OPEN: "weakref.WeakKeyDictionary[_Block, int]" = weakref.WeakKeyDictionary()
"""The thread of each open block. The keys are weak, so that an interrupt cannot leave one open for good."""
_original: Callable[[], bool]


def _wants_reference() -> bool:
    # Dynamo stops at the first term. What it traces is guarded on this function, and so holds only within a block.
    return torch.compiler.is_dynamo_compiling() or _is_in_block() or _original()


def _is_in_block() -> bool:
    with _LOCK:
        return threading.get_ident() in _OPEN.values()


@contextlib.contextmanager
def reference_functions() -> Iterator[None]:
    """Within the block, this thread runs and traces the reference functions. Other threads keep their kernels.

    A step that was traced within a block needs one for its guards to hold, but not to run.
    """
    global _original
    names = vars(sys.modules[_WRAPPERS]) if _WRAPPERS in sys.modules else {}
    block = _Block()
    try:
        with _LOCK:
            _OPEN[block] = threading.get_ident()
            if names.get(_SWITCH, _wants_reference) is not _wants_reference:
                _original = names[_SWITCH]
                names[_SWITCH] = _wants_reference
        yield
    finally:
        with _LOCK:
            _OPEN.pop(block, None)
            if not _OPEN and names.get(_SWITCH) is _wants_reference:
                names[_SWITCH] = _original
