"""Ops on DTensors: the arguments are redistributed where they must be, and the op runs on this rank's shards.

All of that is above autograd, so providers and their backwards see plain tensors alone.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.dispatch import table
from opir.dispatch.arguments import Args, Convention, tensors_in, with_tensors
from opir.errors import ArgumentError


@attrs.frozen
class Partition:
    """The dimension to split in each tensor argument, or None where every part needs it whole; and in each output."""

    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]
    units: frozenset[int]
    """The numbers of rows, heads or spans that are shared out. Each part must get the same fraction of each."""


class Shardable(Protocol):
    """What sharding needs of an op. `opir.ir.partitions` derives the last three from the op's role."""

    name: str
    native: Callable[..., Any]

    @property
    def signature(self) -> Convention: ...
    def fake(self, args: Args) -> Any: ...
    def _is_sharded_by_pytorch(self) -> bool: ...
    def _row_places(self, args: Args) -> list[int]: ...
    def _partition(self, args: Args, place: int, dim: int) -> Partition | None: ...


_TAUGHT: set[_torch.OpOverload] = set()


def _op(name: str) -> Any:
    return table.BY_NAME[name]


def involved(values: Sequence[Any]) -> bool:
    """Is there a DTensor among the values?"""
    kind = _torch.dtensor_type()
    return kind is not None and any(isinstance(tensor, kind) for tensor in tensors_in(values))


def call(op: Shardable, args: Args, run: Callable[..., Any]) -> Any:
    """The op's result as DTensors, where `run` computes it for plain tensors."""
    if op._is_sharded_by_pytorch():
        return call_native(op.name, *args)
    plan = _plan(op, args)
    return plan.join(run(*with_tensors(args, iter(plan.shards(args)))))


def call_torch_op(op_name: str, torch_op: Any, given: Args) -> Any:
    """`call`, from within one of the op's torch ops, which then gets the shards in place of the tensors `given`."""
    op = _op(op_name)
    return call(op, op.signature.complete(given), lambda *shards: torch_op(*with_tensors(given, tensors_in(shards))))


@_torch.constant_while_tracing
def teach_dtensor(op_name: str) -> None:
    """Register the op with DTensor, which a call reaches where `torch.inference_mode` makes it skip autograd."""
    if (kind := _torch.dtensor_type()) is None or (op := _op(op_name)).torch_op in _TAUGHT:
        return

    def rule(_kind: Any, torch_op: Any, _types: Any, args: Args, _kwargs: dict[str, Any]) -> Any:
        return call_torch_op(op.name, torch_op, args)

    with table.LOCK:
        if op.torch_op not in _TAUGHT:
            for torch_op in op._torch_ops.values():
                torch.library.register_torch_dispatch(torch_op, kind, rule)
            _TAUGHT.add(op.torch_op)


# The steps of `call`, as targets for a graph's nodes


def call_native(op_name: str, *args: Any) -> Any:
    op = _op(op_name)
    mesh = _mesh(op, args)
    _global_outputs(op, args)
    return op.signature.call(op.native, with_tensors(args, (_distributed(t, mesh) for t in tensors_in(args))))


def to_shards(op_name: str, *args: Any) -> list[Tensor]:
    return _plan(_op(op_name), args).shards(args)


def from_shards(op_name: str, result: Any, *args: Any) -> Any:
    return _plan(_op(op_name), args).join(result)


@attrs.frozen
class _Plan:
    """How one call is sharded. It follows from global shapes and placements alone, so all ranks make the same."""

    mesh: Any
    partitions: list[Partition | None]
    """For each dimension of the mesh. None where its ranks all compute the same."""
    outputs: list[Tensor]

    def shards(self, args: Args) -> list[Tensor]:
        from torch.distributed.tensor import Partial, Replicate, Shard

        found = []
        for number, given in enumerate(tensors_in(args)):
            dims = [split.inputs[number] if split else None for split in self.partitions]
            wanted = tuple(Replicate() if dim is None else Shard(dim) for dim in dims)
            # Each rank finds only its own rows' share of the gradient of what all of them read.
            gradient = [
                Partial() if split and at.is_replicate() else at
                for split, at in zip(self.partitions, wanted, strict=True)
            ]
            tensor = _distributed(given, self.mesh)
            if tensor.placements != wanted:
                tensor = tensor.redistribute(placements=wanted)
            found.append(tensor.to_local(grad_placements=tuple(gradient)))
        return found

    def join(self, result: Any) -> Any:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        def joined(number: int, local: Tensor) -> Tensor:
            placements = [Shard(split.outputs[number]) if split else Replicate() for split in self.partitions]
            whole = self.outputs[number]  # shards may be uneven, so its shape does not follow from theirs
            return DTensor.from_local(local, self.mesh, placements, shape=whole.shape, stride=whole.stride())

        (made,) = with_tensors([result], (joined(*numbered) for numbered in enumerate(tensors_in([result]))))
        return tuple(made) if isinstance(made, list) else made


def _plan(op: Shardable, args: Args) -> _Plan:
    from torch.distributed.tensor import DTensor, Shard

    mesh, outputs = _mesh(op, args), _global_outputs(op, args)
    tensors: list[Any] = list(tensors_in(args))
    rows = op._row_places(args)
    if not all(isinstance(tensors[number], DTensor) for number in rows):
        raise ArgumentError(
            f"{op.name} was given DTensors, but its rows, or some of them, are a plain tensor, which could be a shard "
            "or the whole. Say which with DTensor.from_local."
        )
    chosen: list[Partition | None] = []

    def shares_out(split: Partition) -> bool:
        sizes = [tensor.shape[dim] for tensor, dim in zip(tensors, split.inputs, strict=True) if dim is not None]
        if len(split.units) == 1 and all(size == sizes[0] for size in sizes):  # symbolic sizes get a guard
            return True  # even or not, all its tensors are split at the same places
        for size in sizes:
            _torch.specialise(size)  # another might not divide, so a graph must not serve it
        parts = math.prod(mesh.size(n) for n, other in enumerate([*chosen, split]) if other == split)
        return all(unit % parts == 0 for unit in split.units)

    for axis in range(mesh.ndim):
        placed = ((number, tensors[number].placements[axis]) for number in rows)
        # Not its subclasses, whose parts are not runs of neighbours.
        offered = (op._partition(args, number, at.dim) for number, at in placed if type(at) is Shard)
        chosen.append(next((split for split in offered if split and shares_out(split)), None))
    return _Plan(mesh, chosen, outputs)


def _mesh(op: Shardable, args: Args) -> Any:
    first, *others = (tensor.device_mesh for tensor in tensors_in(args) if involved([tensor]))  # type: ignore[attr-defined]
    for other in others:
        if other != first:
            raise ArgumentError(f"{op.name}: the DTensors are on different meshes, {first} and {other}. Use one mesh.")
    return first


def _global_outputs(op: Shardable, args: Args) -> list[Tensor]:
    """It also checks the whole call, so that all ranks raise alike and none waits for another."""
    wholes = (torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in tensors_in(args))
    return list(tensors_in([op.fake(with_tensors(args, wholes))]))


def _distributed(tensor: Tensor, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
