"""The `cuda` provider: CUDA C++ stages in a generated kernel, compiled by NVRTC on first use."""

import re

import torch

from opir.dispatch.impl import Verdict
from opir.errors import RegistrationError
from opir.ir import Attention, Op, Product, Reject, Rowwise, registry
from opir.ir.roles import Composite, IndexedProduct, Router
from opir.providers.cuda.parts import SOURCES, StageSource
from opir.providers.skeletons.attention import DecodeKernels
from opir.providers.skeletons.composite import CompositeKernels
from opir.providers.skeletons.indexed import IndexedMatvecKernels
from opir.providers.skeletons.matvec import MatvecKernels
from opir.providers.skeletons.provider import RowProvider, architecture, gpu_availability
from opir.providers.skeletons.router import RouterKernels

__all__ = ["register_stage"]


class _Cuda(RowProvider):
    name = "cuda"
    max_shuffled_width = 256

    def availability(self) -> Verdict:
        if not (gpu := gpu_availability()):
            return gpu
        try:
            from opir.providers.cuda import compiler

            compiler.version()
        except (ImportError, OSError, RuntimeError) as error:
            return Reject(f"NVRTC does not load ({error}); install cuda-bindings and nvidia-cuda-nvrtc")
        return True

    def runs_on(self, device: torch.device) -> Verdict:
        from opir.providers.cuda import compiler

        if not (verdict := super().runs_on(device)):
            return verdict
        return Reject(why) if (why := compiler.obstacle(architecture(device))) else True

    def has_barrier(self, op: Op) -> bool:
        return bool(re.search(r"__sync(?!warp)|__shared__|\bbar(rier)?\.", self.stages[op].text))


PROVIDER = _Cuda(
    {
        Product: MatvecKernels,
        IndexedProduct: IndexedMatvecKernels,
        Router: RouterKernels,
        Attention: DecodeKernels,
        Composite: CompositeKernels,
    }
)


def register_stage(op: Op, source: str) -> None:
    """Make `cuda` a provider of a rowwise op or a product. `source` defines a C++ function named after the op."""
    name = op.signature.name if isinstance(op, Op) else ""
    if not isinstance(source, str) or name not in source:
        raise RegistrationError(f"The stage of {op!r} must be C++ source that defines a function named after the op.")
    PROVIDER.check_takes_stage(op, Rowwise, Product)
    # Apart from the built-in stages, and from other users' helpers of the same names.
    PROVIDER.add_stage(op, StageSource(f"namespace of_{name}::stage {{\n{source}\n}}", f"of_{name}::stage::{name}"))


def _add_built_in_stages() -> None:
    """A file in `csrc/stages` serves each built-in op that it has a function for. Some roles need no stage."""
    texts = [path.read_text() for path in (SOURCES / "stages").glob("*.cuh")]
    defined = {name: text for text in texts for name in re.findall(r"INLINE auto (\w+)\(", text)}
    for op in registry.all_ops():
        if op.name in defined or isinstance(op.role, Attention | Composite):
            PROVIDER.add_stage(op, StageSource(defined.get(op.name, ""), op.name))


_add_built_in_stages()
