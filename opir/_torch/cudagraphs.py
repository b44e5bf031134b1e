"""What CUDA graphs need of tensors and of the allocator."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor


def version(tensor: Tensor) -> int:
    return tensor._version


def addresses_are(values: list[Any], addresses: list[int | None], places: list[int]) -> bool:
    return torch._C._tensors_data_ptrs_at_indices_equal(values, addresses, places)


def layout_check(tensors: Sequence[Tensor]) -> Callable[..., bool]:
    """Are the tensors that it is given of the same types, dtypes, devices, shapes and strides as these?

    It says no to one tensor given twice.
    """
    guards: Any = torch._C._dynamo.guards
    return guards.TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[no-any-return]


def places_in_memory(values: Sequence[Any]) -> tuple[Any, ...] | None:
    """For each value, the first that shares its storage; and then their offsets. None unless all are plain tensors."""
    if {*map(type, values)} != {Tensor} or any(map(vars, values)):
        return None
    try:
        storages = [*map(torch._C._storage_address, values)]  # type: ignore[attr-defined]
    except (RuntimeError, NotImplementedError):  # a sparse tensor, or one under a transform, has no storage
        return None
    return *map(storages.index, storages), *map(Tensor.storage_offset, values)


def copy_all(targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
    """In one launch where their dtypes and layouts allow."""
    if len(targets) == 1:
        targets[0].copy_(sources[0])
    elif targets:
        torch._foreach_copy_(targets, sources)  # type: ignore[arg-type]


def zero_all(tensors: list[Tensor]) -> None:
    if tensors:
        torch._foreach_zero_(tensors)  # type: ignore[arg-type]


def tree_contexts(structure: Any) -> list[Any]:
    """What a pytree's structure holds besides its types, such as the keys of its dictionaries."""
    below = [context for child in structure.children() if child.num_children for context in tree_contexts(child)]
    return [structure.context, *below] if structure.context else below


def unowned_view(tensor: Tensor) -> Tensor:
    """The same memory, which the allocator may hand out again all the same."""
    storage = tensor.untyped_storage()
    unowned = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), tensor.device, storage.nbytes())
    with torch.inference_mode(False):
        view = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
        return view.set_(unowned, tensor.storage_offset(), tensor.shape, tensor.stride())  # type: ignore[call-overload]


_FAILED_GRAPHS: list[torch.cuda.CUDAGraph] = []


def end_failed_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> Any:
    """Do what `capture_end` skips when it raises, and return the pool for the next capture."""
    device = torch.cuda.current_device()
    with contextlib.suppress(RuntimeError):  # a later torch has left the pool by itself
        torch._C._cuda_endAllocateToPool(device, pool)
        torch._C._cuda_releasePool(device, pool)
        # Torch 2.11's allocator of pinned memory cannot be told. It refuses the pool for good, and points at the graph.
        pool = torch.cuda.graph_pool_handle()
        _FAILED_GRAPHS.append(graph)
    # A whole capture takes the random generator out of the failed one.
    empty = torch.cuda.CUDAGraph()
    empty.capture_begin(capture_error_mode="thread_local")
    empty.capture_end()
    return pool


@contextlib.contextmanager
def no_autocast_cache() -> Iterator[None]:
    before = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    torch.clear_autocast_cache()
    try:
        yield
    finally:
        torch.set_autocast_cache_enabled(before)


def keeps_address(tensor: Tensor) -> None:
    """Have the graphs that take this tensor use it where it lies, as they do a weight."""
    from torch._dynamo import mark_static_address

    mark_static_address(tensor, guard=False)
