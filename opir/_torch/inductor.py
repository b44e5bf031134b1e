"""Inductor: compiling a graph, and its caches."""

import contextlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import fx

from opir._torch.eager import autocast_state, tree_leaves
from opir._torch.patches import _in_cache_key, short_inductor_log

_STATIC = "_dynamo_static_input_type"


def inductor_mode_options(mode: str | None) -> dict[str, Any]:
    import torch._inductor

    return dict(torch._inductor.list_mode_options(mode)) if mode else {}


def inductor_compile(graph: fx.GraphModule, inputs: Sequence[Any], patches: Mapping[str, Any]) -> Callable[..., Any]:
    from torch._inductor.compile_fx import compile_fx, compile_fx_inner

    inner: Any = short_inductor_log()(compile_fx_inner)  # it also compiles the backward, at that one's first use
    # In torch 2.11 the cache's key says whether autocast is on, but not to which dtype.
    with _in_cache_key(f"autocast={autocast_state()}"):
        return compile_fx(graph, inputs, inner, config_patches=dict(patches))  # type: ignore[return-value]


def is_bad_generated_file(error: BaseException) -> bool:
    """Did Inductor's C++ fail to compile, or its Python lack a function? Truncated files do that."""
    from torch._inductor.exc import CppCompileError

    return isinstance(error, CppCompileError) or (isinstance(error, AttributeError) and "compile_tasks." in str(error))


def inductor_cache_folder() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    return Path(cache_dir())


def triton_cache_folder() -> Path:
    """Where Inductor has Triton cache, in a folder for each device unless the user chose it."""
    return Path(os.environ.get("TRITON_CACHE_DIR") or inductor_cache_folder() / "triton")


def forget_cache_paths() -> None:
    """Inductor remembers where each library is to be found, even one that failed."""
    from torch._inductor.utils import clear_caches

    clear_caches()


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


def is_static_input(node: fx.Node) -> bool:
    """Did Dynamo reach this graph input through a module, or was its address marked as fixed?"""
    marked = node.meta.get(_STATIC) or node.meta.get("tensor_dict", {}).get(_STATIC)
    return bool(marked) or isinstance(node.meta.get("example_value"), torch.nn.Parameter)


def alignment_checked(graph: fx.Graph) -> contextlib.AbstractContextManager[None]:
    """Have Inductor, within the block, check the alignment of the graph's weights at each call, as of other inputs.

    Its GPU kernels take a static input to stay 16-byte aligned, and nothing guards that. So the marks are moved to
    where only `is_static_input` finds them. Inductor then runs on an aligned copy of a weight that needs one.
    """
    for node in graph.find_nodes(op="placeholder"):
        if _STATIC in (marks := node.meta.get("tensor_dict", {})):
            node.meta["tensor_dict"] = marks = dict(marks)
            node.meta[_STATIC] = marks.pop(_STATIC)
    return _in_cache_key("alignment checked")


def has_own_cudagraphs(mode: str | None, options: Mapping[str, Any] | None) -> bool:
    """Do these arguments of `torch.compile` ask Inductor for CUDA graphs?"""
    from torch._inductor import config

    return bool({**inductor_mode_options(mode), **(options or {})}.get("triton.cudagraphs", config.triton.cudagraphs))
