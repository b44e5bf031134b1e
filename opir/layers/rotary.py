"""The rotary embedding layer, and the one shared instance for each setting."""

import math
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.dispatch.arguments import Args
from opir.errors import ArgumentError
from opir.ir import ops
from opir.ir.dtypes import ALL_FLOATS
from opir.layers.rope_parameters import Settings, parse


class RotaryEmbedding(_torch.ModuleThatSeesConversions):
    """`ops.rotary_embedding` with its table, whose angles are worked out in fp32 and rounded once to `dtype`.

    That still holds after a cast, and after `to_empty`: no state dict has the table, so the layer fills it in again.
    """

    cos_sin_cache: Tensor

    def __init__(
        self,
        head_size: int,
        rotary_dim: int,
        max_position_embeddings: int,
        base: float,
        is_neox_style: bool = True,
        dtype: torch.dtype | None = None,
        *,
        rope_scaling: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self._settings = parse(rope_scaling, head_size, rotary_dim, max_position_embeddings, base)
        self.head_size, self.rotary_dim, self.base = head_size, 2 * self._settings.rope.pairs, self._settings.rope.base
        self.max_position_embeddings, self.is_neox_style = max_position_embeddings, is_neox_style
        self.dtype = dtype or torch.get_default_dtype()
        if self.dtype not in ALL_FLOATS:
            raise ArgumentError(f"The rotary table's dtype is {self.dtype}. Pass float16, bfloat16 or float32.")
        # A shared layer may be made under inference mode and later be used with gradients.
        with torch.inference_mode(False):
            stacked = self._in_fp32().to(self.dtype)
        tables = self._settings.tables()
        self.register_buffer("cos_sin_cache", stacked, persistent=False)
        self.scaling_factor_to_offset = {
            float(table.factor): sum(earlier.rows for earlier in tables[:number]) for number, table in enumerate(tables)
        }
        """For linear scaling: the first row of each factor's table, to pass in `offsets`."""
        self._copies: dict[tuple[torch.device, torch.dtype], Tensor] = {}
        self._shared = False
        self._before_casts: dict[torch.dtype, Tensor] = {}
        """The tables that a shared layer has had, for the models that hold it and were not cast."""

    def forward(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """Rotate `query` and `key` in place, and return them."""
        return ops.rotary_embedding.inplace(*self._arguments(positions, query, key, offsets))

    def forward_native(
        self, positions: Tensor, query: Tensor, key: Tensor | None = None, offsets: Tensor | None = None
    ) -> tuple[Tensor, Tensor | None]:
        """The same in plain PyTorch, into new tensors."""
        args = self._arguments(positions, query, key, offsets)
        if not _torch.compiler_tracing():
            ops.rotary_embedding.check(args)
        return ops.rotary_embedding.native(*args)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_scaling" in state:  # a pickle of the first release
            state["_settings"] = Settings(state.pop("_rope"), *state.pop("_scaling"), axes=1)  # type: ignore[misc]
        super().__setstate__(state)

    def extra_repr(self) -> str:
        return f"head_size={self.head_size}, rotary_dim={self.rotary_dim}, base={self.base}, neox={self.is_neox_style}"

    def after_conversion(self, before: Mapping[str, Any]) -> None:
        new = self.cos_sin_cache
        old = before.get("cos_sin_cache", new)  # the user may have made it a parameter
        self.dtype = new.dtype
        if self._shared and not old.is_meta and (new.is_meta or new.dtype != old.dtype):
            self._before_casts[old.dtype] = old
        if new is not old and not new.is_meta and not _torch.is_fake(new):
            new.copy_(old if new.dtype == old.dtype and not old.is_meta else self._unrounded(old, new.device))

    def _in_fp32(self) -> Tensor:
        return torch.cat([table.build() for table in self._settings.tables()])

    def _unrounded(self, table: Tensor, wanted: torch.device) -> Tensor:
        """What `table` was rounded from; or itself, if the user has put in values of their own."""
        # Devices differ in a cosine's last bit, and the table may have been moved since it was built.
        cpu = torch.device("cpu")
        for device in [cpu] if table.is_meta else dict.fromkeys([wanted, table.device, cpu]):
            with device:
                exact = self._in_fp32()
            if table.is_meta or torch.equal(exact.to(table), table):
                return exact
        return table

    def _arguments(self, positions: Tensor, query: Tensor, key: Tensor | None, offsets: Tensor | None) -> Args:
        if offsets is not None:
            if not _same_tokens(offsets.shape, positions.shape):
                raise ArgumentError(
                    f"RotaryEmbedding: {offsets.numel()} offsets for {positions.numel()} positions, of the shapes "
                    f"{tuple(offsets.shape)} and {tuple(positions.shape)}. Pass one for each, flat or shaped alike."
                )
            positions = positions + offsets.reshape(positions.shape)
        if query.shape[: positions.dim()] != positions.shape or not 0 < query.dim() - positions.dim() <= 2:
            if positions.dim() > 1 and 1 < self._settings.axes == positions.shape[0]:
                raise ArgumentError(
                    f"RotaryEmbedding: positions of the shape {tuple(positions.shape)} have a row for each of the "
                    "dictionary's sections, and this layer takes one position for each token. For text, pass one row. "
                    "For images, pass the model's own cosines and sines to ops.apply_rotary."
                )
            # Flat positions for batched queries, or the other way round.
            for tokens in (query.shape[:-1], query.shape[:-2]):
                if tokens and _same_tokens(tokens, positions.shape):
                    positions = positions.reshape(tokens)
                    break
        return positions, query, key, self.head_size, self._table_for(query), self.is_neox_style

    def _table_for(self, query: Tensor) -> Tensor:
        """Models on several devices may share this layer, so the buffer stays where it is and the others get a copy."""
        table, device = self.cos_sin_cache, query.device
        if table.dtype != query.dtype or table.is_meta:
            table = self._before_casts.get(query.dtype, table)
        if table.device == device:
            return table
        if table.is_meta:
            raise ArgumentError(
                "RotaryEmbedding: its table is on the meta device, and no state dict holds it. "
                f"Call to_empty(device={str(device)!r}) on this layer, which fills it in."
            )
        if (device, table.dtype) not in self._copies:
            self._copies[device, table.dtype] = table.to(device)
        return self._copies[device, table.dtype]


def _same_tokens(one: torch.Size, other: torch.Size) -> bool:
    """One shape is the other, or that flattened. (2, 3) is not (3, 2): a reshape would pair the wrong tokens."""
    if math.prod(one) != math.prod(other):
        return False
    if len(one) <= 1 or len(other) <= 1:
        return True
    ours, theirs = [size for size in one if size != 1], [size for size in other if size != 1]
    return len(ours) <= 1 or len(theirs) <= 1 or ours == theirs


_SHARED: dict[Any, tuple[RotaryEmbedding, Tensor]] = {}
_SHARED_LOCK = threading.Lock()
_USUAL_BASE = 10000


def get_rope(
    head_size: int,
    rotary_dim: int | None = None,
    max_position: int | None = None,
    base: float | None = None,
    is_neox_style: bool = True,
    rope_scaling: Mapping[str, Any] | None = None,
    dtype: torch.dtype | None = None,
    *,
    rope_parameters: Mapping[str, Any] | None = None,
    dual_chunk_attention_config: None = None,
) -> RotaryEmbedding:
    """The one layer for these settings and the default device. It is kept for the life of the process.

    `get_rope(head_size, max_position=..., rope_parameters=...)` takes the base and the rotary dimension from the
    dictionary, as vLLM does. Where that has neither, the base is 10000 and the whole head turns.
    """
    if max_position is None or isinstance(max_position, bool):
        raise ArgumentError(
            "get_rope needs max_position, and its second argument is rotary_dim. "
            "Call get_rope(head_size, max_position=..., rope_parameters=...), with these names."
        )
    if dual_chunk_attention_config is not None:
        raise ArgumentError(
            f"get_rope has dual_chunk_attention_config={dual_chunk_attention_config!r}, and opir has no rotary layer "
            "for dual chunk attention. Pass None for ordinary attention, or keep vLLM's layer."
        )
    if rope_scaling is not None and rope_parameters is not None:
        raise ArgumentError("get_rope has both rope_scaling and rope_parameters. They mean the same, so pass one.")
    dictionary = rope_parameters if rope_scaling is None else rope_scaling
    has_base = base is not None or (isinstance(dictionary, Mapping) and dictionary.get("rope_theta") is not None)
    if not has_base and rotary_dim is None and rope_scaling is None:
        base = _USUAL_BASE
    settings = parse(dictionary, head_size, rotary_dim, max_position, base)
    rope, dtype = settings.rope, dtype or torch.get_default_dtype()
    key = (head_size, settings, bool(is_neox_style), dtype, torch.get_default_device())
    with _SHARED_LOCK:
        if key not in _SHARED or not _intact(*_SHARED[key]):
            layer = RotaryEmbedding(
                head_size, 2 * rope.pairs, max_position, rope.base, is_neox_style, dtype, rope_scaling=dictionary
            )
            layer._shared = True
            _SHARED[key] = layer, layer.cos_sin_cache
        return _SHARED[key][0]


def _intact(layer: RotaryEmbedding, built: Tensor) -> bool:
    """A model that was cast or emptied has done the same to its shared layer, which then has other settings."""
    table = layer.cos_sin_cache
    if table is built or table.is_meta or built.is_meta:
        return table is built
    return table.dtype == built.dtype and torch.equal(table.to(built.device), built)
