"""Hugging Face models. This is the only package that imports transformers, which it does at the first call."""

import importlib
from typing import Any

from opir.hf.checkpoints.loading import from_pretrained
from opir.hf.experts import use_experts
from opir.hf.generate import accelerate, prompt_reports, reports, restore

__all__ = [
    "SHAPES",
    "DecodeStep",
    "accelerate",
    "fp32_logits",
    "from_pretrained",
    "load",
    "load_decoder",
    "prompt_reports",
    "reports",
    "restore",
    "use_experts",
]

# The benchmark fixtures are tools, which import this package, so they load on first use.
_FIXTURES = {
    **dict.fromkeys(("SHAPES", "load", "load_decoder"), "opir.tools.models"),
    **dict.fromkeys(("DecodeStep", "fp32_logits"), "opir.tools.single_step"),
}


def __getattr__(name: str) -> Any:
    if name not in _FIXTURES:
        raise AttributeError(f"module 'opir.hf' has no attribute {name!r}")
    return getattr(importlib.import_module(_FIXTURES[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
