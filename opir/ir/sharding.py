"""Ops on DTensors: the arguments are redistributed where they must be, and the op runs on this rank's shards.

All of that is above autograd, so providers and their backwards see plain tensors alone.
"""

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.errors import ArgumentError
from opir.ir import cuts, registry
from opir.ir.signature import Args, tensors_in, with_tensors

if TYPE_CHECKING:
    from opir.ir.op import Op

LEFT_TO_PYTORCH: set["Op"] = set()
"""Ops whose function runs on the DTensors themselves, since PyTorch's rules for it are the better ones."""

_TAUGHT: set[_torch.OpOverload] = set()


def involved(values: Sequence[Any]) -> bool:
    """Is there a DTensor among the values?"""
    kind = _torch.dtensor_type()
    return kind is not None and any(isinstance(tensor, kind) for tensor in tensors_in(values))


def call(op: "Op", args: Args, run: Callable[..., Any]) -> Any:
    """The op's result as DTensors, where `run` computes it for plain tensors."""
    if op in LEFT_TO_PYTORCH:
        return call_native(op.name, *args)
    plan = _plan(op, args)
    return plan.join(run(*with_tensors(args, iter(plan.shards(args)))))


def call_torch_op(op: "Op", torch_op: Any, given: Args) -> Any:
    """`call`, from within one of the op's torch ops, which then gets the shards in place of the tensors `given`."""
    return call(op, op.signature.complete(given), lambda *shards: torch_op(*with_tensors(given, tensors_in(shards))))


@_torch.constant_while_tracing
def teach_dtensor(op_name: str) -> None:
    """Under `torch.inference_mode` a call skips autograd and reaches DTensor itself, which must know the op."""
    if (kind := _torch.dtensor_type()) is None or (op := registry.find(op_name)).torch_op in _TAUGHT:
        return

    def rule(_kind: Any, torch_op: Any, _types: Any, args: Args, _kwargs: dict[str, Any]) -> Any:
        return call_torch_op(op, torch_op, args)

    with registry.LOCK:
        if op.torch_op not in _TAUGHT:
            for torch_op in op._torch_ops.values():
                torch.library.register_torch_dispatch(torch_op, kind, rule)
            _TAUGHT.add(op.torch_op)


# The steps of `call`, as targets for a graph's nodes


def call_native(op_name: str, *args: Any) -> Any:
    op = registry.find(op_name)
    mesh = _mesh(op, args)
    _global_outputs(op, args)
    return op.signature.call(op.native, with_tensors(args, (_distributed(t, mesh) for t in tensors_in(args))))


def to_shards(op_name: str, *args: Any) -> list[Tensor]:
    return _plan(registry.find(op_name), args).shards(args)


def from_shards(op_name: str, result: Any, *args: Any) -> Any:
    return _plan(registry.find(op_name), args).join(result)


@attrs.frozen
class _Plan:
    """It follows from global shapes and placements alone, so every rank makes the same one."""

    mesh: Any
    cuts: list[cuts.Cut | None]
    """For each dimension of the mesh. None where its ranks all compute the same."""
    outputs: list[Tensor]

    def shards(self, args: Args) -> list[Tensor]:
        from torch.distributed.tensor import Partial, Replicate, Shard

        found = []
        for number, given in enumerate(tensors_in(args)):
            dims = [cut.inputs[number] if cut else None for cut in self.cuts]
            wanted = tuple(Replicate() if dim is None else Shard(dim) for dim in dims)
            # Each rank finds only its own rows' share of the gradient of what all of them read.
            gradient = [
                Partial() if cut and at.is_replicate() else at for cut, at in zip(self.cuts, wanted, strict=True)
            ]
            tensor = _distributed(given, self.mesh)
            if tensor.placements != wanted:
                tensor = tensor.redistribute(placements=wanted)
            found.append(tensor.to_local(grad_placements=tuple(gradient)))
        return found

    def join(self, result: Any) -> Any:
        from torch.distributed.tensor import DTensor, Replicate, Shard

        def joined(number: int, local: Tensor) -> Tensor:
            placements = [Shard(cut.outputs[number]) if cut else Replicate() for cut in self.cuts]
            whole = self.outputs[number]  # shards may be uneven, so its shape does not follow from theirs
            return DTensor.from_local(local, self.mesh, placements, shape=whole.shape, stride=whole.stride())

        (made,) = with_tensors([result], (joined(*numbered) for numbered in enumerate(tensors_in([result]))))
        return tuple(made) if isinstance(made, list) else made


def _plan(op: "Op", args: Args) -> _Plan:
    from torch.distributed.tensor import DTensor, Shard

    mesh, outputs = _mesh(op, args), _global_outputs(op, args)
    tensors: list[Any] = list(tensors_in(args))
    rows = cuts.independent(op, args)
    if not all(isinstance(tensors[number], DTensor) for number in rows):
        raise ArgumentError(
            f"{op.name} was given DTensors, but its rows, or some of them, are a plain tensor, which could be a shard "
            "or the whole. Say which with DTensor.from_local."
        )
    chosen: list[cuts.Cut | None] = []

    def shares_out(cut: cuts.Cut) -> bool:
        sizes = [tensor.shape[dim] for tensor, dim in zip(tensors, cut.inputs, strict=True) if dim is not None]
        if len(cut.units) == 1 and all(size == sizes[0] for size in sizes):  # symbolic sizes get a guard
            return True  # even or not, all its tensors are cut at the same places
        for size in sizes:
            _torch.specialise(size)  # another might not divide, so a graph must not serve it
        parts = math.prod(mesh.size(n) for n, other in enumerate([*chosen, cut]) if other == cut)
        return all(unit % parts == 0 for unit in cut.units)

    for axis in range(mesh.ndim):
        placed = ((number, tensors[number].placements[axis]) for number in rows)
        # Not its subclasses, whose parts are not runs of neighbours.
        offered = (cuts.along(op, args, number, at.dim) for number, at in placed if type(at) is Shard)
        chosen.append(next((cut for cut in offered if cut and shares_out(cut)), None))
    return _Plan(mesh, chosen, outputs)


def _mesh(op: "Op", args: Args) -> Any:
    first, *others = (tensor.device_mesh for tensor in tensors_in(args) if involved([tensor]))  # type: ignore[attr-defined]
    for other in others:
        if other != first:
            raise ArgumentError(f"{op.name}: the DTensors are on different meshes, {first} and {other}. Use one mesh.")
    return first


def _global_outputs(op: "Op", args: Args) -> list[Tensor]:
    """It also checks the whole call, so that all ranks raise alike and none waits for another."""
    wholes = (torch.empty(tensor.shape, dtype=tensor.dtype, device="meta") for tensor in tensors_in(args))
    return list(tensors_in([op.fake(with_tensors(args, wholes))]))


def _distributed(tensor: Tensor, mesh: Any) -> Any:
    from torch.distributed.tensor import DTensor, Replicate

    return tensor if isinstance(tensor, DTensor) else DTensor.from_local(tensor, mesh, [Replicate()] * mesh.ndim)
