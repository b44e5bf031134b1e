"""The skeleton that unpacks a weight, in CUDA: launch geometry, and the kernel around `csrc/unpack.cuh`."""

import functools
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from opir.ir import Op
from opir.ir.operands import VECTOR
from opir.providers.cuda import launch, parts
from opir.providers.cuda.parts import TYPES, Stages, StageSource
from opir.providers.skeletons import pdl
from opir.providers.skeletons.many import Decoding, ManyRowsPlan
from opir.providers.skeletons.provider import Launch, architecture

HEADERS = "mma.cuh", "decoding.cuh", "unpack.cuh"
_THREADS, _ROWS = 256, 4


def strides(*tensors: Tensor | None) -> list[int]:
    """Three for each tensor, as its `Grid` has them."""
    return [step for own in tensors for step in (0, 0, 0, *(() if own is None else own.stride()))[-3:]]


def grid(dtype: torch.dtype | None, number: int) -> str:
    """The `Grid` of pointer `number`, whose strides have that place among the first integers."""
    element = "None" if dtype is None else TYPES[dtype]
    return f"Grid<{element}>{{({element}*)a.p[{number}], {', '.join(f'a.n[{3 * number + i}]' for i in range(3))}}}"


def launcher(plan: ManyRowsPlan, stages: Mapping[Op, StageSource], device: torch.device) -> Launch:
    decoding, arch, (*stack, n, k) = plan.decoding, architecture(device), plan.shape
    scale, zero, weight = (plan.given[name] for name in ("scale", "zero", "weight"))
    code, vector = parts.stages_of([decoding.op], stages), math.gcd(decoding.format.bits, *weight.stride()[:-1])
    return launch.bind(
        lambda aligned: source(decoding, n, k, vector if aligned else 1, code),
        f"opir_{decoding.op.name}",
        arch,
        device.index,
        blocks=math.ceil(math.prod(stack) * math.ceil(n / _ROWS) * (k // VECTOR) / _THREADS),
        threads=_THREADS,
        pdl=pdl.enabled(arch),
        slots=(*map(plan.slot, ("scale", "scale" if zero is None else "zero", "weight")), len(plan.given)),
        ints=(*strides(scale, zero, weight), math.prod(stack)),
        floats=(),
        narrow=2,
    )


@functools.cache
def source(decoding: Decoding, n: int, k: int, vector: int, stages: Stages) -> str:
    """The whole translation unit. So many bytes of codes as `vector` may move at once."""
    element, groups = TYPES[decoding.dtype], {"GROUP": decoding.group_size, "GROUP_ROWS": decoding.group_rows}
    grids = grid(torch.uint8, 2), grid(decoding.scale_dtype, 0), grid(decoding.zero_dtype, 1)
    lines = [
        *parts.preamble(stages, 4, 10, 0, *HEADERS),
        parts.shape(element, {"N": n, "K": k, "ROWS": _ROWS, "VECTOR": vector, **groups}),
        parts.entry(f"opir_{decoding.op.name}", _THREADS),
        f"unpack<Shape, {decoding.format.decoder}>({', '.join(grids)}, ({element}*)a.p[3], a.n[9]);",
    ]
    return "\n".join([*lines, "}", ""])
