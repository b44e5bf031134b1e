"""Rotary position embeddings."""

from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.errors import ArgumentError
from opir.ir.op import register_op
from opir.ir.operands import CallStage, Rows, Value, check_lookup
from opir.ir.ops._common import check_alike, check_one_device, check_rows, empty, widen
from opir.ir.roles import Kind, Lookup, Rowwise


def partners(x: Tensor, is_neox: bool) -> Tensor:
    """`rotate_half`: the column that each is paired with, negated for the first of a pair."""
    half = x.shape[-1] // 2
    if is_neox:
        return torch.cat([-x[..., half:], x[..., :half]], -1)
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, is_neox: bool) -> Tensor:
    size = cos.shape[-1]
    turning = x[..., :size]
    turned = (turning * cos + partners(turning, is_neox) * sin).to(x.dtype)
    return turned if size == x.shape[-1] else torch.cat([turned, x[..., size:]], -1)


_BY_POSITION = {"cos_sin_cache": Lookup("positions")}


@register_op(
    role=Rowwise(("query", "key"), span="head_size", epilogue=True, splits_spans=True, kinds=_BY_POSITION),
    inplace=("query", "key"),
)
def rotary_embedding(
    positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, is_neox: bool
) -> tuple[Tensor, Tensor | None]:
    """Each head of `query` and `key`, rotated by the angles of its token's position: in fp32, rounded once.

    They are shaped like `positions`, followed by `heads * head_size` or by `heads, head_size`. A row of the table
    is `rotary_dim / 2` cosines, then as many sines; the first `rotary_dim` columns of a head turn. NeoX pairs
    column `i` with `i + rotary_dim / 2`, and GPT-J with its neighbour.

    A position outside the table is an error on the CPU. On a GPU, where checking would stall, it gives NaN.
    """
    rows = cos_sin_cache.shape[0]
    if positions.device.type == "cpu":
        check_lookup("rotary_embedding", "positions", positions, "cos_sin_cache", rows)
    clamped = positions.clamp(0, rows - 1)
    angles = torch.where((clamped == positions)[..., None], widen(cos_sin_cache[clamped]), float("nan"))
    cos, sin = (
        torch.cat([half, half], -1) if is_neox else half.repeat_interleave(2, -1)
        for half in angles[..., None, :].chunk(2, -1)
    )

    def turn(x: Tensor) -> Tensor:
        heads = x if x.dim() == positions.dim() + 2 else x.unflatten(-1, (x.shape[-1] // head_size, head_size))
        return _rotate(widen(heads), cos, sin, is_neox).to(x.dtype).reshape(x.shape)

    return turn(query), None if key is None else turn(key)


@register_op(role=Rowwise("x", epilogue=True, kinds={"cos": Kind.PER_ELEMENT, "sin": Kind.PER_ELEMENT}))
def apply_rotary(x: Tensor, cos: Tensor, sin: Tensor, is_neox: bool = True) -> Tensor:
    """`x * cos + rotate_half(x) * sin`, each product rounded, as transformers computes it. It has `x`'s dtype.

    `cos` and `sin` broadcast against `x`, with a value for each column that turns. If they are narrower than `x`,
    its other columns pass through.
    """
    return _rotate(x, cos, sin, is_neox)


@rotary_embedding.register_form
def _(stage: CallStage, positions: Rows, query: Rows, key: Any, head_size: int, table: Rows, is_neox: bool) -> Any:
    size, index = table.shape[-1], positions.per_row(len(positions.shape) + 2)
    angles = table.looked_up(index).repeated(1 if is_neox else 2)
    cos, sin = angles.columns(0, size // 2), angles.columns(size // 2, size // 2)

    def turn(x: Rows) -> Value:
        heads = x if len(x.shape) == len(index.shape) else x.split_last(head_size)
        return stage(heads, cos, sin, size, bool(is_neox), results=[(x.dtype, 1)], shuffles=True)[0].reshape(x.shape)

    return turn(query), key and turn(key)


@apply_rotary.register_form
def rotary_form(stage: CallStage, x: Rows, cos: Rows, sin: Rows, is_neox: bool) -> Value:
    return stage(x, cos.repeated(1), sin.repeated(1), cos.shape[-1], bool(is_neox), shuffles=True)[0]


rotary_embedding.register_fake(lambda _, query, key, *rest: (empty(query), None if key is None else empty(key)))
apply_rotary.register_fake(lambda x, *_: empty(x))


def _check_rotary_dim(op: str, name: str, rotary_dim: int, head_size: int) -> None:
    if rotary_dim % 2 or not 0 < rotary_dim <= head_size:
        raise ArgumentError(
            f"{op}: {name} is {rotary_dim} wide, for heads of {head_size}. "
            "The rotary dimension must be even, and no larger than a head."
        )


@rotary_embedding.register_check
def _(positions: Tensor, query: Tensor, key: Tensor | None, head_size: int, cos_sin_cache: Tensor, _: bool) -> None:
    op = "rotary_embedding"
    check_one_device(op, positions=positions, query=query, key=key, cos_sin_cache=cos_sin_cache)
    check_rows(op, "cos_sin_cache", cos_sin_cache)
    if positions.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(f"{op}: positions is {positions.dtype}. Pass int64 or int32.")
    if cos_sin_cache.dim() != 2 or cos_sin_cache.shape[0] == 0:
        raise ArgumentError(
            f"{op}: cos_sin_cache has shape {tuple(cos_sin_cache.shape)}. Pass (positions, rotary_dim)."
        )
    _check_rotary_dim(op, "cos_sin_cache", cos_sin_cache.shape[1], head_size)
    for name, x in (("query", query), ("key", key)):
        if x is None:
            continue
        check_rows(op, name, x)
        tokens, heads = x.shape[: positions.dim()], x.shape[positions.dim() :]
        fits = heads[0] % head_size == 0 if len(heads) == 1 else len(heads) == 2 and heads[1] == head_size
        if tokens != positions.shape or not fits:
            raise ArgumentError(
                f"{op}: {name} has shape {tuple(x.shape)}, and positions {tuple(positions.shape)}. Pass a position for "
                f"each token: {name} is shaped like positions, then heads * {head_size}, or heads and {head_size}."
            )


@apply_rotary.register_check
def _(x: Tensor, cos: Tensor, sin: Tensor, _: bool) -> None:
    op = "apply_rotary"
    check_one_device(op, x=x, cos=cos, sin=sin)
    check_rows(op, "x", x)
    check_rows(op, "cos", cos)
    check_alike(op, cos=cos, sin=sin)
    _check_rotary_dim(op, "cos", cos.shape[-1], x.shape[-1])
    pairs = zip(cos.shape[-2::-1], x.shape[-2::-1], strict=False)
    if cos.dim() > x.dim() or not all(_torch.certainly(size == 1) or size == own or size == 1 for size, own in pairs):
        raise ArgumentError(
            f"{op}: cos of shape {tuple(cos.shape)} does not broadcast to x of shape {tuple(x.shape)}. "
            "Give cos and sin a dimension of 1 for the heads."
        )


@rotary_embedding.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    head_size = max(width, 2)
    query, key, _ = torch.randn(tokens, 6 * head_size, dtype=dtype, device=device).split(2 * head_size, -1)
    angles = torch.rand(64, head_size // 2, device=device) * 6.3
    table = torch.cat([angles.cos(), angles.sin()], -1).to(dtype)
    return torch.randint(64, (tokens,), device=device), query, key, head_size, table, True


@apply_rotary.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    head_size = max(width, 2)
    angles = torch.rand(tokens, head_size // 2, device=device).repeat(1, 2) * 6.3
    x = torch.randn(tokens, 3, head_size, dtype=dtype, device=device).transpose(0, 1)
    return x, angles.cos().to(dtype), angles.sin().to(dtype)
