"""The `cuda` provider: CUDA C++ stages in a generated kernel, compiled by NVRTC on first use."""

import functools
import re
from types import NoneType

import torch

from opir.dispatch.impl import Kernels, Verdict
from opir.errors import RegistrationError
from opir.ir import Attention, Op, Product, Reject, Rowwise, formats, registry
from opir.ir.formats import PackedFormat
from opir.ir.roles import (
    Composite,
    Convolution,
    IndexedProduct,
    PagedAttention,
    PagedWrite,
    Recurrence,
    Router,
    Sampler,
)
from opir.providers.cuda import dense
from opir.providers.cuda.parts import SOURCES, StageSource
from opir.providers.skeletons.attention import DecodeKernels
from opir.providers.skeletons.composite import CompositeKernels
from opir.providers.skeletons.convolution import ConvolutionKernels
from opir.providers.skeletons.in_turn import InTurn
from opir.providers.skeletons.indexed import IndexedMatvecKernels
from opir.providers.skeletons.many import TiledKernels, UnpackFirstKernels, UnpackKernels
from opir.providers.skeletons.matvec import MatvecKernels
from opir.providers.skeletons.paged import PagedDecodeKernels, PagedWriteKernels
from opir.providers.skeletons.provider import RowProvider, architecture, gpu_availability
from opir.providers.skeletons.recurrence import RecurrenceKernels
from opir.providers.skeletons.router import RouterKernels
from opir.providers.skeletons.sampler import SamplerKernels

__all__ = ["register_stage"]
_PRODUCT_STAGES = (SOURCES / "stages" / "linear.cuh").read_text()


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


def _products(skeletons: list[type], provider: RowProvider, op: Op) -> Kernels:
    """The first skeleton takes few rows. For more, a dense weight has other providers, and a packed one the rest."""
    format = op.role.format if isinstance(op.role, Product) else None
    if not isinstance(format, PackedFormat) or op not in format.ops.values():
        return skeletons[0](provider, op)
    multiply = getattr(dense, op.name.removeprefix(f"{format.name}_"))
    general = UnpackFirstKernels(provider, op, format.ops["unpack"], multiply)
    return InTurn((*(skeleton(provider, op) for skeleton in skeletons), general))


PROVIDER = _Cuda(
    {
        NoneType: UnpackKernels,
        Product: functools.partial(_products, [MatvecKernels, TiledKernels]),
        IndexedProduct: functools.partial(_products, [IndexedMatvecKernels]),
        Router: RouterKernels,
        Attention: DecodeKernels,
        PagedAttention: PagedDecodeKernels,
        PagedWrite: PagedWriteKernels,
        Convolution: ConvolutionKernels,
        Recurrence: RecurrenceKernels,
        Sampler: SamplerKernels,
        Composite: CompositeKernels,
    }
)


def register_stage(op: Op | PackedFormat, source: str) -> None:
    """Make `cuda` a provider of a rowwise op or a product. `source` defines a C++ function named after the op.

    For a packed format, it defines the function `decode`, and `cuda` becomes a provider of all the format's ops.
    """
    if isinstance(op, PackedFormat):
        _add_decoder(op, source)
        return
    name = op.signature.name if isinstance(op, Op) else ""
    if not isinstance(source, str) or name not in source:
        raise RegistrationError(f"The stage of {op!r} must be C++ source that defines a function named after the op.")
    PROVIDER.check_takes_stage(op, Rowwise, Product)
    # Apart from the built-in stages, and from other users' helpers of the same names.
    text = f"namespace of_{name}::stage {{\n{source}\n}}"
    PROVIDER.add_stage(op, StageSource(text, f"of_{name}::stage::{name}", _decoder_for(op)))


def _decoder_for(op: Op) -> str:
    format = op.role.format if isinstance(op.role, Product) else None
    if not isinstance(format, PackedFormat):
        return ""
    if missing := [name for name in format.sizes if name not in op.signature.names]:
        raise RegistrationError(
            f"{op.name} multiplies by a weight in {format.name}, so its kernel needs the sizes of the groups. "
            f"Add {' and '.join(f'`{name}: int`' for name in missing)} to its parameters."
        )
    _check_current(format)
    if PROVIDER.name not in (linear := format.ops["linear"]).impls or linear not in PROVIDER.stages:
        raise RegistrationError(
            f"{op.name} needs a stage that decodes {format.name}. Register that of the format first."
        )
    return PROVIDER.stages[linear].text


def _check_current(format: PackedFormat) -> None:
    if format.is_replaced:
        raise RegistrationError(f"{format!r} has been replaced. Use the one that register_format returned last.")


def _add_decoder(format: PackedFormat, source: str) -> None:
    """The format's products have the stages of the dense ones."""
    if not isinstance(source, str) or "decode" not in source:
        raise RegistrationError(f"The stage of {format!r} must be C++ source that defines a function named decode.")
    _check_current(format)
    scope = f"format_{format.name}"
    text = f"""namespace {scope} {{
{source}
struct Format {{
  static constexpr int BITS = {format.bits};
  template <class T> static INLINE auto decode(auto... given) {{ return {scope}::decode<T>(given...); }}
}};
namespace products {{ {_PRODUCT_STAGES} }}
}}"""
    for ending, op in format.ops.items():
        PROVIDER.add_stage(op, StageSource(text, f"{scope}::products::{ending}"))


def _add_built_in_stages() -> None:
    """A file in `csrc/stages` serves each built-in op that it has a function for. Some roles need no stage."""
    texts = [path.read_text() for path in (SOURCES / "stages").glob("*.cuh")]
    defined = {name: text for text in texts for name in re.findall(r"INLINE auto (\w+)\(", text)}
    for op in registry.all_ops():
        if op.name in defined or isinstance(op.role, Attention | Composite | Convolution | Sampler):
            PROVIDER.add_stage(op, StageSource(defined.get(op.name, ""), op.name))
    for path in (SOURCES / "formats").glob("*.cuh"):
        _add_decoder(formats.find(path.stem), path.read_text())


_add_built_in_stages()
