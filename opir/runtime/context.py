"""What an engine tells the runtime from outside the model: at construction, and for each call. Private to a thread."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

import attrs

from opir import _torch
from opir.errors import ArgumentError
from opir.runtime.config import CompilationConfig, CUDAGraphMode, checked_config, checked_type


@attrs.frozen
class BatchDescriptor:
    """What kind of batch a call has. `num_tokens` picks the capture size; the other fields are for ops to read."""

    num_tokens: int
    num_reqs: int | None = None
    uniform: bool = False
    num_active_loras: int = 0
    has_lora: bool = attrs.field(default=False, kw_only=True)

    def __attrs_post_init__(self) -> None:
        # It is part of a CUDA graph's key, so it holds only what compares by value.
        counts = {"tokens": self.num_tokens, "reqs": 0 if self.num_reqs is None else self.num_reqs}
        for name, given in (*counts.items(), ("active_loras", self.num_active_loras)):
            if not isinstance(given, int) or given < 0:
                raise ArgumentError(f"BatchDescriptor: num_{name} is {given!r}. Pass the batch's number of {name}.")
        checked_type("BatchDescriptor", "uniform", self.uniform, bool)
        checked_type("BatchDescriptor", "has_lora", self.has_lora, bool)


@attrs.frozen
class ForwardContext:
    """What `set_forward_context` has said about the calls in its block."""

    metadata: Any = None
    cudagraph_runtime_mode: CUDAGraphMode | None = None
    batch_descriptor: BatchDescriptor | None = None

    @property
    def attn_metadata(self) -> Any:
        """vLLM's name for `metadata`."""
        return self.metadata


class _Context(threading.local):
    def __init__(self) -> None:
        self.config: CompilationConfig | None = None
        self.tag: str | None = None
        self.forward = ForwardContext()
        self.forward_reads = 0


CONTEXT = _Context()


@contextlib.contextmanager
def _setting(name: str, value: Any) -> Iterator[None]:
    outer = getattr(CONTEXT, name)
    setattr(CONTEXT, name, value)
    try:
        yield
    finally:
        setattr(CONTEXT, name, outer)


def set_current_config(config: CompilationConfig) -> contextlib.AbstractContextManager[None]:
    """Decorated modules that are made within the block compile with `config`."""
    return _setting("config", checked_config(config))


def set_model_tag(tag: str) -> contextlib.AbstractContextManager[None]:
    """Decorated modules and backends that are made within the block label their reports and dumps with `tag`."""
    checked_type("set_model_tag", "tag", tag, str)
    return _setting("tag", tag)


def set_forward_context(
    metadata: Any = None,
    *,
    cudagraph_runtime_mode: CUDAGraphMode | None = None,
    batch_descriptor: BatchDescriptor | None = None,
    attn_metadata: Any = None,
    num_tokens: int | None = None,
) -> contextlib.AbstractContextManager[None]:
    """For the calls within the block: `metadata` for splitting ops to read, and which CUDA graphs to use.

    The mode defaults to the config's, and the token count to that of the first tensor argument. As in vLLM,
    `attn_metadata` is another name for `metadata`, and `num_tokens` makes a descriptor if none is given.
    """
    if attn_metadata is not None:
        if metadata is not None:
            raise ArgumentError("set_forward_context has metadata and attn_metadata. They mean the same, so pass one.")
        metadata = attn_metadata
    if batch_descriptor is None and num_tokens is not None:
        batch_descriptor = BatchDescriptor(num_tokens)
    if cudagraph_runtime_mode is not None:
        checked_type("set_forward_context", "cudagraph_runtime_mode", cudagraph_runtime_mode, CUDAGraphMode)
    if batch_descriptor is not None:
        checked_type("set_forward_context", "batch_descriptor", batch_descriptor, BatchDescriptor)
    return _setting("forward", ForwardContext(metadata, cudagraph_runtime_mode, batch_descriptor))


def get_forward_context() -> ForwardContext:
    """The innermost `set_forward_context`. Outside any, all its fields are None."""
    if not _torch.dynamo_tracing():
        # A CUDA graph that was captured around a read depends on what was read.
        CONTEXT.forward_reads += 1
    return CONTEXT.forward
