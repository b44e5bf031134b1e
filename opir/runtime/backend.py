"""The `torch.compile` backend: opir's passes on Dynamo's graph, then Inductor."""

import functools
import hashlib
import inspect
import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from opir import _torch, lowering
from opir.errors import ArgumentError
from opir.lowering import (
    FusionPass,
    LiftPass,
    LoweringPass,
    NoOpEliminationPass,
    Pass,
    Report,
    ScatterSplitReplacementPass,
)
from opir.runtime.config import CompilationConfig, checked_config, priorities_of


class Backend:
    """Pass it as `torch.compile(model, backend=...)`. It keeps a report for each graph that it compiles."""

    __name__ = "opir"
    _keeps_priority = True

    def __init__(self, config: CompilationConfig | None = None) -> None:
        self.config = checked_config(config)
        self.reports: list[Report] = []
        self._lowering = LoweringPass(_base=priorities_of(self.config), _keep=self._keeps_priority)
        self._latest_by_code: weakref.WeakKeyDictionary[Any, Report] = weakref.WeakKeyDictionary()

    @property
    def selected_impls(self) -> dict[str, dict[str, str]]:
        """For the latest graph: each op's nodes and their providers."""
        return self.reports[-1].selected_impls if self.reports else {}

    def __call__(
        self,
        graph: fx.GraphModule,
        example_inputs: Sequence[Any],
        *,
        mode: str | None = None,
        options: Mapping[str, Any] | None = None,
    ) -> Callable[..., Any]:
        report = Report()
        for graph_pass in self._passes():
            graph_pass(graph, report)
        patches = _torch.inductor_mode_options(mode) | {key.replace("-", "_"): v for key, v in (options or {}).items()}
        compiled = self._compile(graph, example_inputs, patches, report)
        # Not before: Dynamo may abandon a compile and trace the frame again.
        self.reports.append(report)
        self._latest_by_code.update(dict.fromkeys(_torch.traced_code(), report))
        return compiled

    def _passes(self) -> list[Pass]:
        flags = self.config.pass_config
        optional = {
            NoOpEliminationPass: flags.enable_noop,
            LiftPass: flags.enable_lifting,
            FusionPass: flags.enable_fusion,
        }
        return [*(make() for make, enabled in optional.items() if enabled), self._lowering]

    def _compile(
        self, graph: fx.GraphModule, example_inputs: Sequence[Any], patches: dict[str, Any], report: Report
    ) -> Callable[..., Any]:
        if self.config.pass_config.enable_noop:
            # These do not run on a cache hit, so they stay out of the report.
            patches = _torch.with_post_grad(patches, ScatterSplitReplacementPass(), _passes_digest())
        return _torch.inductor_compile(graph, example_inputs, patches)


@functools.cache
def _passes_digest() -> str:
    sources = [*sorted(Path(lowering.__file__).parent.rglob("*.py")), Path(_torch.__file__)]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


class _SharedBackend(Backend):
    """`backend="opir"` serves every model in the process, so it follows the priority in force at each call."""

    _keeps_priority = False


shared_backend = _SharedBackend()


def compile(model: Any, config: CompilationConfig | None = None, **torch_compile_kwargs: Any) -> Any:
    """`torch.compile` with a `Backend` of its own."""
    if "backend" in torch_compile_kwargs:
        raise ArgumentError("opir.compile sets the backend itself. Drop backend=, or call torch.compile.")
    return torch.compile(model, backend=Backend(config), **torch_compile_kwargs)


def selected_impls(compiled: Any) -> dict[str, dict[str, str]]:
    """`Backend.selected_impls` for something compiled through opir. Empty before its first call."""
    backend, original = _torch.compiled_parts(compiled)
    if not isinstance(backend, Backend):
        raise ArgumentError(
            f"This {type(compiled).__name__} was not compiled through opir. Pass what opir.compile or "
            "torch.compile(..., backend='opir') returned."
        )
    if backend is not shared_backend:
        return backend.selected_impls
    function = inspect.unwrap(original.forward if isinstance(original, torch.nn.Module) else original)
    code = getattr(function, "__code__", None) or inspect.unwrap(type(function).__call__).__code__
    return backend._latest_by_code.get(code, Report()).selected_impls
