"""Inductor: compiling a graph, and its caches."""

import contextlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from opir._torch.eager import autocast_state, tree_leaves


def inductor_mode_options(mode: str | None) -> dict[str, Any]:
    import torch._inductor

    return dict(torch._inductor.list_mode_options(mode)) if mode else {}


def inductor_compile(graph: fx.GraphModule, inputs: Sequence[Any], patches: Mapping[str, Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx

    # In torch 2.11 the cache's key says whether autocast is on, but not to which dtype.
    with _in_cache_key(f"autocast={autocast_state()}"):
        return compile_fx(graph, inputs, config_patches=dict(patches))  # type: ignore[return-value]


def _in_cache_key(fact: str) -> contextlib.AbstractContextManager[None]:
    config = torch.compiler.config
    return config.patch(cache_key_tag=f"{config.cache_key_tag} {fact}")  # type: ignore[attr-defined]


def is_bad_generated_file(error: BaseException) -> bool:
    """Did Inductor's C++ fail to compile, or its Python lack a function? So it goes with files that are cut short."""
    from torch._inductor.exc import CppCompileError

    return isinstance(error, CppCompileError) or (isinstance(error, AttributeError) and "compile_tasks." in str(error))


def triton_cache_folder() -> Path:
    """Where Inductor has Triton cache, in a folder for each device unless the user chose it."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(os.environ.get("TRITON_CACHE_DIR") or Path(cache_dir(), "triton"))


def forget_cache_paths() -> None:
    """Inductor remembers where each library is to be found, even one that failed."""
    from torch._inductor.utils import clear_caches

    clear_caches()


@contextlib.contextmanager
def partitioned(op_names: Sequence[str], wrap: Callable[[Any], Any]) -> Iterator[dict[str, Any]]:
    """Options under which Inductor cuts its code at these ops, and passes each partition through `wrap`."""
    from torch._inductor.utils import _unstable_customized_partition_wrapper as hook

    before, hook.wrapper = hook.wrapper, lambda function, _: wrap(function)
    try:
        yield {"graph_partition": True, "custom_should_partition_ops": list(op_names)}
    finally:
        hook.wrapper = before


def with_post_grad(patches: Mapping[str, Any], run: Callable[[fx.Graph], None], key: str | None) -> dict[str, Any]:
    """Inductor options that also call `run` on each functional ATen graph. `key` stands for `run` in cache keys."""
    from torch._inductor import config
    from torch._inductor.custom_graph_pass import CustomGraphPass

    option = "post_grad_custom_post_pass"
    theirs = tree_leaves(patches.get(option, getattr(config, option)) or [])

    class Hook(CustomGraphPass):
        def __call__(self, graph: fx.Graph) -> None:
            for graph_pass in (run, *theirs):
                graph_pass(graph)

        def uuid(self) -> Any:
            keys = (key, *(other.uuid() if isinstance(other, CustomGraphPass) else None for other in theirs))
            return None if None in keys else keys

    return {**patches, option: Hook()}


@contextlib.contextmanager
def no_graph_caches() -> Iterator[None]:
    import torch._functorch.config
    import torch._inductor.config

    with torch._functorch.config.patch(enable_autograd_cache=False), torch._inductor.config.patch(fx_graph_cache=False):
        yield
