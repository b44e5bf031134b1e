"""Finding the quantised weights of a checkpoint, checking its tensors against the model, and reading them."""

import math
from collections.abc import Sequence
from typing import Any

import attrs
import torch
from torch import nn

from opir.hf.checkpoints import names
from opir.hf.checkpoints.files import Files
from opir.hf.checkpoints.layouts import BadTensorError, Layout, Shape
from opir.hf.checkpoints.schemes import Layouts
from opir.hf.checkpoints.weights import Weight, stacked
from opir.hf.library import transformers
from opir.ir.dtypes import ALL_FLOATS
from opir.ir.ops.quant import E4M3
from opir.layers.experts import is_experts

_MAY_BE_ZERO = ("bias", "weight_zero_point", "input_zero_point")
"""Some writers save zeros for a layer that has none of these."""


@attrs.frozen
class Source:
    """Where one parameter's weight lies."""

    matrices: list[str]
    layout: Layout
    shape: Shape
    """Of each of the matrices."""
    count: int | None
    """The number of experts, if the matrices are to be stacked."""


def is_transposed(module: Any) -> bool:
    """Whether its unquantised weight has the inputs first. A quantised one never has."""
    return module.is_transposed if is_experts(module) else isinstance(module, transformers().pytorch_utils.Conv1D)


class Reader:
    """Reads the quantised weights of a checkpoint, whose headers it first checks against the model.

    `sources` has the quantised parameters, and `taken` has their keys.
    """

    def __init__(
        self, files: Files, marks: Sequence[str], layouts: Layouts, model: nn.Module, places: names.Loaded
    ) -> None:
        self.files, self._layouts, self._model, self._places = files, layouts, model, places
        self.sources: dict[str, Source] = {}
        self.taken: set[str] = set()
        for key, entry in files.entries.items():
            matrices = (key if entry.dtype == E4M3 else names.matrix_of(key, mark) for mark in marks)
            if matrix := next(filter(None, matrices), None):
                name, _ = places.target(matrix)
                if name and name not in self.sources and places.state[name].dim() in (2, 3):
                    self.sources[name] = self._source(key, matrix, name)
        self._check_the_rest(tuple(f".{mark}" for mark in marks))

    def _source(self, key: str, matrix: str, name: str) -> Source:
        matrices, owner = self._places.matrices(matrix), name.rpartition(".")[0]
        whole = self._places.state[name]
        shape = tuple((whole.mT if is_transposed(self._model.get_submodule(owner)) else whole).shape)
        if count := None if self._places.target(matrix)[1] is None else shape[0]:
            shape = shape[1] * count // len(matrices), shape[2]
        layout, *others = [
            self._layouts((piece.removesuffix(".weight"), name.removesuffix(".weight"))) for piece in matrices
        ]
        if any(other != layout for other in others):
            raise self.files.error(key, f"is part of {name}. opir supports one format for all the experts in that")
        if layout is None:
            raise self.files.error(key, "is quantised, and the config leaves its layer unquantised. Correct the config")
        if layout.format != "fp8_block" and shape[-1] % 2:
            raise self.files.error(key, f"has {shape[-1]} inputs. In 4 bits, opir supports an even number")
        for piece in matrices:
            self._check(piece, layout, shape)
        return Source(matrices, layout, shape, count)

    def _check(self, matrix: str, layout: Layout, shape: Shape) -> None:
        for ending, stored in layout.tensors(shape).items():
            key = names.key_of(matrix, ending)
            if (entry := self.files.entries.get(key)) is None and stored.optional:
                continue
            # Writers give a single number the shape () or (1,).
            fits = entry and (entry.shape == stored.shape or math.prod(entry.shape) == math.prod(stored.shape) == 1)
            if entry is None or not fits or entry.dtype not in stored.dtypes:
                found = f"is {entry.dtype} of shape {entry.shape}" if entry else "is missing"
                groups = f"{layout.group_rows or shape[-2]} by {layout.group_size or shape[-1]}"
                raise self.files.error(
                    key,
                    f"{found}. The config says {shape[-2]} outputs and {shape[-1]} inputs in groups of {groups}, for "
                    f"which opir supports {' or '.join(map(str, stored.dtypes))} of shape {stored.shape}",
                )
            self.taken.add(key)

    def _check_the_rest(self, marks: tuple[str, ...]) -> None:
        """A tensor beside a quantised weight may change its meaning, so none is passed over."""
        owners = {
            matrix.rsplit(".", 3 if source.count else 1)[0]
            for source in self.sources.values()
            for matrix in source.matrices
        }
        for key, entry in self.files.entries.items():
            if key in self.taken:
                continue
            name, converter = self._places.target(key)
            if name and name not in self.sources:
                own = self._places.state[name]
                misshapen = converter is None and entry.shape != own.shape
                if misshapen or (own.is_floating_point() and entry.dtype not in ALL_FLOATS):
                    needed = f"As it is not quantised, opir supports floats of shape {tuple(own.shape)}"
                    raise self.files.error(key, f"is {entry.dtype} of shape {entry.shape}. {needed}")
            elif not owners.isdisjoint(key.rsplit(".", depth)[0] for depth in (1, 3)) or (
                # AWQ may give an activation scales of its own.
                key.endswith(marks) and self._places.is_in_a_module(key)
            ):
                if not key.endswith(_MAY_BE_ZERO) or self.files.read(key, torch.device("cpu")).float().any():
                    raise self.files.error(key, "has no place in the model and format that the config describes")
                self.taken.add(key)

    def read(self, name: str, device: torch.device) -> Weight:
        source = self.sources[name]
        pieces = [self._read(matrix, source, device) for matrix in source.matrices]
        if source.count is None:
            return pieces[0]
        first: dict[int, Weight] = {}
        for index, (matrix, piece) in enumerate(zip(source.matrices, pieces, strict=True)):
            if not torch.equal(first.setdefault(index * source.count // len(pieces), piece).columns(), piece.columns()):
                key = names.key_of(matrix, next(end for end in source.layout.tensors(source.shape) if "g_idx" in end))
                raise self.files.error(
                    key, "differs from the gate's. opir supports one act order for an expert's inputs"
                )
        return stacked(pieces, source.count)

    def _read(self, matrix: str, source: Source, device: torch.device) -> Weight:
        tensors = {
            ending: self.files.read(key, device).reshape(stored.shape)
            for ending, stored in source.layout.tensors(source.shape).items()
            if (key := names.key_of(matrix, ending)) in self.taken
        }
        try:
            return source.layout.read(tensors, source.shape)
        except BadTensorError as error:
            raise self.files.error(names.key_of(matrix, error.args[0]), error.args[1]) from None
