"""A model's state before trial steps, so that they leave no trace in it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.lowering.nodes import Identity
from opir.runtime.fingerprint import fingerprint


class Snapshot:
    """Holds the model's attributes, and a copy of only those tensors that are written under `watching`."""

    def __init__(self, model: Any) -> None:
        self._tables = [(table, dict(table)) for table in _torch.attribute_tables(model)]
        self._unwritten: dict[int, list[Tensor]] = {}
        for array in fingerprint(model).arrays:
            if isinstance(array, Tensor):
                self._unwritten.setdefault(_torch.storage_id(array), []).append(array)
        self._copies: list[tuple[Tensor, Tensor]] = []

    @property
    def saw_writes(self) -> bool:
        return bool(self._copies)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _torch.before_writes(self._copy), without_cudnn_attention():
            yield

    def _copy(self, written: Tensor) -> None:
        self._copies += [(held, held.clone()) for held in self._unwritten.pop(_torch.storage_id(written), ())]

    def restore_tensors(self) -> bool:
        """Put the tensors back, and return whether any had changed.

        Other attributes stay, since a compiled step relies on what its first call has set up.
        """
        changed = self.saw_writes
        for held, copy in self._copies:
            held.copy_(copy)
        for table, name, old in self._rebound():
            if table[name].shape == old.shape:
                table[name], changed = old, True
        return changed

    def state_of_sequences(self, batch: int, rows: int) -> str | None:
        """The name of an attribute that a step for `rows` has laid out otherwise than the prompt of `batch` did."""
        for table, name, old in self._rebound():
            new = table[name]
            is_batched = (old.shape[:1], new.shape[:1]) == ((batch,), (rows,))
            if is_batched and old.shape[1:] == new.shape[1:] and (batch != rows or old.stride() != new.stride()):
                return name
        return None

    def _rebound(self) -> Iterator[tuple[dict[str, Any], str, Tensor]]:
        for table, before in self._tables:
            for name, old in before.items():
                if isinstance(old, Tensor) and isinstance(new := table.get(name), Tensor) and new is not old:
                    yield table, name, old

    def restore(self) -> None:
        self.restore_tensors()
        for table, before in self._tables:
            table.update(before)
            for name in table.keys() - before.keys():
                del table[name]


@contextlib.contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Turn cuDNN's attention off for the eager steps of a trial. It takes up to a second to plan each new shape."""
    backends = torch.backends.cuda
    is_spare = backends.cudnn_sdp_enabled() and backends.math_sdp_enabled()
    try:
        if is_spare:
            backends.enable_cudnn_sdp(False)
        yield
    finally:
        if is_spare:
            backends.enable_cudnn_sdp(True)


def held_by(model: Any) -> Any:
    """A value that stays equal while the model holds the same values and the same tensors."""
    values, arrays = fingerprint(model, counts=lambda name, _: not _torch.is_compilers_mark(name))
    return values, [Identity(array) for array in arrays]
