"""The skeletons for many rows and a packed weight: which calls they take, and their plans. They run no other stages.

One unpacks a weight. One multiplies in tiles, and decodes in registers. The last unpacks, and has a dense product done.
"""

import abc
import math
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.dispatch.arguments import Args, tensors_in, with_tensors
from opir.dispatch.impl import KernelFailure, Runner, Verdict
from opir.ir import Impl, Op, Reject, formats
from opir.ir.dtypes import HALVES
from opir.ir.formats import PackedFormat
from opir.ir.operands import VECTOR, Decline
from opir.providers.skeletons.matvec import check_device
from opir.providers.skeletons.plan import contiguous_strides
from opir.providers.skeletons.provider import RowProvider, architecture

MAX_TILED_ROWS = 2048
"""With more, the time to unpack a weight is less than what cuBLAS then gains."""
WHOLE_ROW = 1 << 30
"""The size of a group that is all of its row. No weight has as many rows or columns."""


@attrs.frozen
class Decoding:
    """What a kernel that decodes a weight is specialised on."""

    op: Op
    format: PackedFormat
    dtype: torch.dtype
    """That of the decoded weights."""
    scale_dtype: torch.dtype
    zero_dtype: torch.dtype | None
    group_size: int
    group_rows: int


@attrs.frozen
class ManyRowsPlan:
    """One kind of call of a skeleton in this file."""

    skeleton: str
    decoding: Decoding
    given: dict[str, Any]
    """The call's arguments by name, in their order."""
    shape: tuple[int, ...]
    """That of the result."""

    @property
    def dtype(self) -> torch.dtype:
        return self.decoding.dtype

    def slot(self, name: str) -> int:
        return list(self.given).index(name)


@attrs.frozen
class ManyRowsKernels(abc.ABC):
    """One kernel for one of a packed format's ops."""

    provider: RowProvider
    op: Op
    run: ClassVar[int]
    """So many neighbouring weights are decoded with one scale."""

    @abc.abstractmethod
    def plan(self, args: Args) -> ManyRowsPlan: ...

    @abc.abstractmethod
    def check(self, plan: ManyRowsPlan, device: torch.device) -> None:
        """Raise `Decline` unless the skeleton can run the plan."""

    def _decoding(self, format: PackedFormat, given: dict[str, Any], dtype: torch.dtype) -> Decoding:
        weight, scale, zero = given["weight"], given["scale"], given["zero"]
        if dtype not in HALVES:
            raise Decline(f"decodes to float16 and bfloat16, and not to {dtype}")
        if scale.dtype not in format.scale_dtypes or (zero is not None and zero.dtype not in format.zero_dtypes):
            raise Decline("takes no scales or zero points in float64")
        size = WHOLE_ROW if scale.shape[-1] == 1 else given["group_size"]
        if format.inputs(weight) % self.run or size % self.run:
            raise Decline(f"needs rows and groups that are a multiple of {self.run} long")
        if format.inputs(weight) >= 1 << 27 or weight.shape[-2] >= 1 << 27:
            raise Decline("needs a weight with fewer than 2^27 rows and columns")
        rows = WHOLE_ROW if scale.shape[-2] == 1 else given["group_rows"]
        return Decoding(self.op, format, dtype, scale.dtype, None if zero is None else zero.dtype, size, rows)

    def _named(self, args: Args) -> dict[str, Any]:
        return dict(zip(self.op.signature.names, args, strict=True))

    def accepts(self, args: Args) -> Verdict:
        device = next(iter(tensors_in(args))).device
        if not (verdict := self.provider.runs_on(device)):
            return verdict
        try:
            self.check(plan := self.plan(args), device)
        except Decline as decline:
            return Reject(str(decline))
        return self.provider.failures.get((plan.decoding, device), True) if self.provider.failures else True

    def give_up(self, args: Args, failure: KernelFailure) -> None:
        plan = self.plan(args)
        self.provider.failures[plan.decoding, plan.given["weight"].device] = failure

    def impl_for(self, op: Op) -> Impl:
        return self.provider.impl_for(op)

    def outputs(self, args: Args) -> Sequence[Any]:
        return [self.plan(args)]

    def prepare(self, args: Args, targets: Sequence[int | None] | None) -> Runner | None:
        if targets:
            return None
        plan: Any = self.plan(args)
        device, layout = plan.given["weight"].device, (plan.shape, contiguous_strides(plan.shape), plan.dtype)
        launch, empty = self.provider.launcher(plan, device), _torch.allocator(device)

        def run(args: Args) -> Tensor:
            if _torch.current_device() != device.index:
                with torch.cuda.device(device):
                    return run(args)
            launch((*args, result := empty(*layout)))
            return result

        return run


class UnpackKernels(ManyRowsKernels):
    """One provider's kernels that write a packed weight out in 16 bits."""

    run = VECTOR

    def plan(self, args: Args) -> ManyRowsPlan:
        format = next((own for own in formats._PACKED.values() if self.op in own.ops.values()), None)
        if format is None:
            raise Decline("cannot join other ops to the unpacking of a weight")
        given = self._named(args)
        shape = *given["weight"].shape[:-1], format.inputs(given["weight"])
        return ManyRowsPlan("unpack", self._decoding(format, given, given["dtype"]), given, shape)

    def check(self, plan: ManyRowsPlan, device: torch.device) -> None:
        check_device(device, plan.given["weight"], k_outer=False)
        if plan.given["weight"].stride(-1) != 1:
            raise Decline("needs a contiguous last dimension in weight")


class TiledKernels(ManyRowsKernels):
    """One provider's kernels that multiply by a packed weight in tiles."""

    title = "tiled kernel"
    run = 32

    def plan(self, args: Args) -> ManyRowsPlan:
        given = self._named(args)
        role: Any = self.op.role
        x, weight = given["x"], given["weight"]
        return ManyRowsPlan(
            "tiled", self._decoding(role.format, given, x.dtype), given, (*x.shape[:-1], weight.shape[0])
        )

    def check(self, plan: ManyRowsPlan, device: torch.device) -> None:
        if device.type == "cuda" and architecture(device) != 90:
            raise Decline("multiplies in tiles only on sm_90")
        if not 0 < math.prod(plan.shape[:-1]) <= MAX_TILED_ROWS:
            raise Decline(f"multiplies 1 to {MAX_TILED_ROWS} rows in tiles")


@attrs.frozen
class UnpackFirstKernels:
    """For any number of rows. The unpacked weight lives only as long as the call."""

    provider: RowProvider
    op: Op
    unpacker: Op
    multiply: Callable[..., Tensor]
    """Takes the op's arguments by name, with the unpacked `weight` and without the rest of the format's."""

    @property
    def _unpack(self) -> UnpackKernels:
        return UnpackKernels(self.provider, self.unpacker)

    def _divided(self, args: Args) -> tuple[Args, dict[str, Any]]:
        """The unpacker's arguments, and the others."""
        given = dict(zip(self.op.signature.names, args, strict=True))
        given["dtype"] = given["x"].dtype
        return tuple(given.pop(name) for name in self.unpacker.signature.names), given

    def plan(self, args: Args) -> ManyRowsPlan:
        return self._unpack.plan(self._divided(args)[0])

    def accepts(self, args: Args) -> Verdict:
        return self._unpack.accepts(self._divided(args)[0])

    def give_up(self, args: Args, failure: KernelFailure) -> None:
        self._unpack.give_up(self._divided(args)[0], failure)

    def outputs(self, args: Args) -> Sequence[Any]:
        meta = with_tensors(args, (torch.empty_like(tensor, device="meta") for tensor in tensors_in(args)))
        return [self.op.fake(meta)]

    def prepare(self, args: Args, targets: Sequence[int | None] | None) -> Runner | None:
        if (unpack := self._unpack.prepare(self._divided(args)[0], targets)) is None:
            return None

        def run(args: Args) -> Tensor:
            stored, others = self._divided(args)
            return self.multiply(weight=unpack(stored), **others)

        return run
