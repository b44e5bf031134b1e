"""The changes to how PyTorch traces and guards dynamic sizes. The rules of `patches.py` hold for them too."""

import contextlib
import copy
import functools
import inspect
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from opir._torch.dynamo import mark_dynamic
from opir._torch.eager import tree_leaves
from opir._torch.fakes import certainly, fake_mode_of, has_value, hint, symbols
from opir._torch.patches import _NEWEST_KNOWN, _RELEASE, _in_cache_key, _replaced

_COMPARED = "opir_compared"


@contextlib.contextmanager
def varying(
    dims: Sequence[tuple[Tensor, int]], oblivious: bool, required: Sequence[tuple[Tensor, int]] = ()
) -> Iterator[None]:
    """Have a compile within the block treat these dimensions as dynamic: if `oblivious`, at sizes 0 and 1 too.

    It fails if it fixes one of the `required` ones. No mark stays on a tensor, where a guard would see it.
    """
    from torch._dynamo import maybe_mark_dynamic
    from torch.fx.experimental import _config

    with contextlib.ExitStack() as undo:
        undo.enter_context(_config.patch(backed_size_oblivious=oblivious))  # type: ignore[attr-defined]
        undo.enter_context(torch._dynamo.config.patch(record_runtime_overhead=False))  # profiler marks on each call
        # A cached graph brings its guards along, and PyTorch's key does not cover that setting.
        undo.enter_context(_in_cache_key(f"oblivious={oblivious}"))
        for owner, name, stand_in in _size_oblivious_helpers() if oblivious and _RELEASE <= _NEWEST_KNOWN else ():
            undo.enter_context(_replaced(owner, name, stand_in))
        for number, (tensor, dim) in enumerate((*dims, *required)):
            undo.enter_context(_marks_undone(tensor))
            (maybe_mark_dynamic if number < len(dims) else mark_dynamic)(tensor, [dim])
        yield


@contextlib.contextmanager
def _marks_undone(tensor: Tensor) -> Iterator[None]:
    """Other threads may read the tensor's own attributes meanwhile, so those are never taken away."""
    before = dict(fields := vars(tensor))
    fields.update({name: copy.copy(held) for name, held in before.items() if isinstance(held, set)})
    try:
        yield
    finally:
        fields.update(before)
        for name in fields.keys() - before.keys():
            del fields[name]


@functools.cache
def _size_oblivious_helpers() -> list[tuple[Any, str, Any]]:
    """Stand-ins for helpers that go wrong under `backed_size_oblivious`.

    Two guard on size 1 for any slice of columns. The third gives up on a slice that needs a guard, such as `x[:2]`.
    The fourth spares a guard on a batch of 1. `matmul`, unlike `bmm`, makes one where an operand is expanded, as
    rotary frequencies are. Attention makes one to choose a kernel, which it does again if it is compiled.
    """
    from torch._dynamo import utils
    from torch._subclasses import fake_impls

    has_overlap, compute_stride = torch._debug_has_internal_overlap, fake_impls._compute_stride

    slice_index, run_node = fake_impls._compute_slice_index, utils.run_node

    def for_any_batch(tracer: Any, node: Any, args: Any, kwargs: Any, module: Any) -> Any:
        if node.target in (operator.matmul, torch.matmul) and not kwargs and all(_is_batch(held) for held in args):
            is_expanded = any(certainly(held.stride(0) == 0) for held in args)
            if is_expanded and certainly(args[0].shape[0] == args[1].shape[0]):
                node.target = torch.bmm
        is_attention = node.target is torch._C._nn.scaled_dot_product_attention
        with tracer.shape_env.suppress_guards() if is_attention else contextlib.nullcontext():
            return run_node(tracer, node, args, kwargs, module)

    def guarded_index(size: Any, index: Any) -> Any:
        if not has_value((size, index)):
            return slice_index(size, index)
        return (index + size if -index <= size else 0) if index < 0 else index if index <= size else size

    def overlap(tensor: Tensor) -> int:
        # `copy_` asks only to raise on an expanded target.
        if not any(map(symbols, tensor.shape)):
            return has_overlap(tensor)
        return int(
            any(
                certainly(step == 0) and hint(size) > 1
                for size, step in zip(tensor.shape, tensor.stride(), strict=True)
            )
        )

    def view_strides(shape: Any, strides: Any, new_shape: Any, size_oblivious: bool = False) -> Any:
        for_all_sizes = compute_stride(shape, strides, new_shape, size_oblivious=True)
        return compute_stride(shape, strides, new_shape, size_oblivious) if for_all_sizes is None else for_all_sizes

    return [
        (torch, "_debug_has_internal_overlap", overlap),
        (fake_impls, "_compute_stride", view_strides),
        (fake_impls, "_compute_slice_index", guarded_index),
        (utils, "run_node", for_any_batch),
    ]


def _is_batch(held: Any) -> bool:
    return isinstance(held, Tensor) and held.dim() == 3 and bool(symbols(held.shape[0]))


@contextlib.contextmanager
def unguarded_ops() -> Iterator[None]:
    """Have a trace within the block guard on what Python code asks of sizes, and not on what PyTorch's ops ask.

    The graph must then be run again on fakes of the real sizes, and give the traced shapes.
    """
    from torch._dynamo import output_graph, utils
    from torch._dynamo.variables import builtin

    run_node, remove_node = utils.run_node, output_graph.OutputGraph.remove_node

    def operand_of_is(node: Any) -> Any:
        node.meta[_COMPARED] = True
        return utils.extract_fake_example_value(node)

    def keeping_slices(output: Any, node: Any) -> None:
        """Python code may have read the shape of one that no op uses."""
        if node.target is not operator.getitem or not isinstance(node.meta.get("example_value"), Tensor):
            remove_node(output, node)

    def unguarded(tracer: Any, node: Any, args: Any, kwargs: Any, module: Any) -> Any:
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves((args, kwargs))) or not _is_for_numbers(node.target):
            with tracer.shape_env.suppress_guards():
                result = run_node(tracer, node, args, kwargs, module)
            # Python code gets a plain result as a constant.
            if all(isinstance(leaf, Tensor | torch.SymInt | None) for leaf in tree_leaves(result)):
                return result
        return run_node(tracer, node, args, kwargs, module)

    with contextlib.ExitStack() as undo:
        if _RELEASE <= _NEWEST_KNOWN:
            undo.enter_context(_replaced(utils, "run_node", unguarded))
            undo.enter_context(_replaced(output_graph.OutputGraph, "remove_node", keeping_slices))
            undo.enter_context(_replaced(builtin, "extract_fake_example_value", operand_of_is))
        yield


def is_compared_by_identity(node: Any) -> bool:
    """Under `unguarded_ops`, has Python code asked whether the node's tensor `is` another?"""
    return _COMPARED in node.meta


def _is_for_numbers(target: Any) -> bool:
    """Without a tensor among its arguments. Only a factory, such as `arange`, then gives one."""
    return not inspect.isbuiltin(target) or target.__module__ != "torch"


class NeedsGuard(Exception):
    """Code under `no_new_guards` asked a question that only the run-time sizes can answer."""


@contextlib.contextmanager
def no_new_guards(values: Any) -> Iterator[None]:
    """Raise `NeedsGuard` where a branch on a symbolic size would add a guard."""
    shape_env = fake_mode_of(values).shape_env
    if shape_env is None or "evaluate_sym_node" in vars(shape_env):
        yield
        return

    def evaluate(node: Any, *_: Any, **__: Any) -> Any:
        known = shape_env._maybe_evaluate_static(node.expr)
        if known is None or known.free_symbols:
            raise NeedsGuard(str(node.expr))
        return known

    shape_env.evaluate_sym_node = evaluate
    try:
        with shape_env.ignore_fresh_unbacked_symbols():
            yield
    finally:
        del shape_env.evaluate_sym_node
