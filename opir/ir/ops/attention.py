"""Scaled dot-product attention over grouped heads."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opir import _torch
from opir.errors import ArgumentError
from opir.ir.dtypes import ALL_FLOATS
from opir.ir.op import register_op
from opir.ir.ops._common import aligned, allow_for_cancellation, check_one_device, check_rows, empty, widen
from opir.ir.roles import Attention, Kind

_SMALLEST_SCALE = torch.finfo(torch.float32).tiny
_MASK = {"mask": Kind.PER_ELEMENT}


@register_op(role=Attention(kinds=_MASK), inplace=(None, "key_cache", "value_cache"))
def cached_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    index: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    value_query: Tensor | None = None,
    tokens_first: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """`attention` over the caches with `key` and `value` put at the tokens `index`; and those new caches.

    The passes make it from `attention` and the writes before it, where a kernel updates the caches in place. An
    index outside the caches is an error, but for a GPU kernel, which cannot raise: it writes nothing and gives NaN.

    With `tokens_first`, the result is (batch, tokens, heads, size), as the projection after it reads it.
    """
    keys, values = key_cache.clone(), value_cache.clone()
    keys[:, :, index], values[:, :, index] = key, value
    options = {"softcap": softcap, "sinks": sinks, "value_query": value_query}
    attended = attention.native(query, keys, values, mask, False, scale, **options)
    return attended.transpose(1, 2) if tokens_first else attended, keys, values


@register_op(role=Attention(cached=cached_attention, kinds=_MASK))
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    is_causal: bool = False,
    scale: float | None = None,
    *,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    value_query: Tensor | None = None,
) -> Tensor:
    """`F.scaled_dot_product_attention` on tensors of shape (batch, heads, tokens, size), with no dropout.

    `key` and `value` may have fewer heads than `query`: each then serves a run of neighbouring query heads. `mask`
    is boolean (True attends) or is added to the scores, and broadcasts. Scores and sums are fp32; the softmax's
    weights may be rounded to the input dtype.

    With `softcap`, a scaled score becomes `softcap * tanh(score / softcap)` before the mask is added. `sinks` has a
    logit for each query head. It takes its share of the softmax, as a key whose value is zero would.

    With `value_query`, which is shaped like the result, the values are also part of the keys, as in latent attention.
    A score is then `query @ key.mT + value_query @ value.mT`, and the default scale counts the columns of both.

    A lone token that attends to nothing gives zeros. With more tokens, such a row is what PyTorch makes of it.
    """
    if softcap is not None or sinks is not None or value_query is not None:
        return _written_out(query, key, value, mask, is_causal, scale, softcap, sinks, value_query)
    if not fused_kernels_take(scale):
        query, scale = (-query, -scale) if fused_kernels_take(-scale) else (query * scale, 1.0)  # type: ignore[operator]
    query, key, value = map(_rows_aligned, (query, key, value))
    group = query.shape[1] // key.shape[1]
    if _torch.certainly(query.numel() == 0) or _torch.certainly(value.numel() == 0):
        # cuDNN returns None for these.
        return query @ _repeated(key, group).mT @ _repeated(value, group)
    if group > 1 and not takes_grouped_heads(query, value, query.dtype, mask is not None, is_causal):
        key, value, group = _repeated(key, group), _repeated(value, group), 1
    options: dict[str, Any] = {"is_causal": is_causal, "scale": scale, "enable_gqa": bool(group > 1)}
    if mask is None or not query.is_cuda:
        return F.scaled_dot_product_attention(query, key, value, mask, **options)
    # cuDNN faults on a mask that is broadcast along the keys, and ignores one that hides them all.
    if _torch.certainly(mask.shape[-1] == 1):
        mask = mask.expand(*mask.shape[:-1], key.shape[2]).contiguous()
    attended = F.scaled_dot_product_attention(query, key, value, aligned(mask), **options)
    if not _torch.certainly(query.shape[2] == 1):
        return attended
    seen = mask if mask.dtype == torch.bool else mask != -torch.inf
    return torch.where(seen.any(-1, keepdim=True), attended, 0.0)


def _written_out(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    softcap: float | None,
    sinks: Tensor | None,
    value_query: Tensor | None,
) -> Tensor:
    """For what PyTorch's fused kernels lack. It holds all the scores at once."""
    batch, heads, tokens, size = query.shape
    key_heads, keys = key.shape[1:3]
    # A group's heads are more rows of one product, so that no key is repeated.
    grouped = batch, key_heads, heads // key_heads * tokens
    scores, value = widen(query).reshape(*grouped, size) @ widen(key).mT, widen(value)
    if value_query is not None:
        scores = scores + widen(value_query).reshape(*grouped, value.shape[-1]) @ value.mT
        size += value.shape[-1]
    scores = scores.view(batch, heads, tokens, keys) * (max(size, 1) ** -0.5 if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    if is_causal:
        mask = torch.ones(tokens, keys, dtype=torch.bool, device=query.device).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    sink = scores.new_full((heads,), -torch.inf) if sinks is None else sinks.to(scores.dtype)
    # A row that attends to nothing gives all of its weight to the sink.
    sink = torch.where((scores == -torch.inf).all(-1, keepdim=True), 0.0, sink[:, None, None])
    weights = torch.cat([scores, sink], -1).softmax(-1)[..., :keys]
    attended = weights.reshape(*grouped, keys) @ value
    return attended.view(batch, heads, tokens, value.shape[-1]).to(query.dtype)


def _rows_aligned(heads: Tensor) -> Tensor:
    uneven = any(_torch.certainly(step * heads.itemsize % 16 != 0) for step in heads.stride()[:-1])
    return aligned(heads.contiguous() if heads.is_cuda and uneven else heads)


def fused_kernels_take(scale: float | None) -> bool:
    """PyTorch's fused kernels hide a score as -inf and scale it afterwards, which needs a scale above 0 in fp32."""
    return scale is None or scale >= _SMALLEST_SCALE


def takes_grouped_heads(query: Tensor, value: Tensor, dtype: torch.dtype, masked: bool, is_causal: bool) -> bool:
    """Does a fused kernel take `enable_gqa`? Where flash attention does not, a GPU would write out every score."""
    if query.device.type == "cpu":
        return True
    if query.device.type == "cuda" and _before_ampere(query.device):
        return False
    if masked or dtype.itemsize != 2 or (is_causal and not _torch.certainly(query.shape[2] == value.shape[2])):
        return False
    return query.shape[-1] == value.shape[-1] <= 256


def _before_ampere(device: torch.device) -> bool:
    if _torch.dynamo_tracing():  # it folds only this call into a constant
        return torch.cuda.get_device_properties(device).major < 8
    return torch.cuda.get_device_capability(device) < (8, 0)


def _repeated(heads: Tensor, times: int) -> Tensor:
    return heads[:, :, None].expand(-1, -1, times, -1, -1).flatten(1, 2)


attention.register_fake(lambda query, key, value, *_: empty(query, width=value.shape[-1]))


@cached_attention.register_fake
def _(query: Tensor, key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, *rest: Any) -> Any:
    return (
        empty(query.transpose(1, 2) if rest[-1] else query, width=value.shape[-1]),
        empty(key_cache),
        empty(value_cache),
    )


def _check_attention(op: str, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    check_one_device(op, query=query, key=key, value=value, mask=mask)
    check_rows(op, "query", query)
    if not query.dtype == key.dtype == value.dtype:
        raise ArgumentError(
            f"{op}: query, key and value are {query.dtype}, {key.dtype} and {value.dtype}. Cast them to one dtype."
        )
    if not (
        query.dim() == key.dim() == value.dim() == 4
        and key.shape[:3] == value.shape[:3]
        and (query.shape[0], query.shape[3]) == (key.shape[0], key.shape[3])
        and 0 < key.shape[1] <= query.shape[1]
        and query.shape[1] % key.shape[1] == 0
    ):
        raise ArgumentError(
            f"{op}: query, key and value have shapes {tuple(query.shape)}, {tuple(key.shape)} and "
            f"{tuple(value.shape)}. Pass (batch, heads, tokens, size) for each, with one batch, one size for query "
            "and key, the same tokens for key and value, and a number of key heads that divides the query's."
        )
    if mask is None:
        return
    if mask.dtype not in (torch.bool, query.dtype):
        raise ArgumentError(f"{op}: mask is {mask.dtype}. Pass a boolean mask, or an additive one in {query.dtype}.")
    scores = (*query.shape[:3], key.shape[2])
    pairs = zip(reversed(mask.shape), reversed(scores), strict=False)
    if not 2 <= mask.dim() <= 4 or not all(_torch.certainly(n == 1) or n == own or n == 1 for n, own in pairs):
        raise ArgumentError(
            f"{op}: mask of shape {tuple(mask.shape)} does not broadcast to the scores, of shape {scores}. "
            "Pass 2 to 4 dimensions, each of that size or of 1."
        )


def check_softmax(op: str, query: Tensor, softcap: float | None, sinks: Tensor | None) -> None:
    if softcap is not None and not _SMALLEST_SCALE <= softcap <= 1 / _SMALLEST_SCALE:
        raise ArgumentError(f"{op}: softcap is {softcap}. Pass a number above 0 that fp32 holds, or None for no cap.")
    if sinks is None:
        return
    check_one_device(op, query=query, sinks=sinks)
    if sinks.dtype not in ALL_FLOATS or sinks.shape != query.shape[1:2]:
        raise ArgumentError(
            f"{op}: sinks is {sinks.dtype} of shape {tuple(sinks.shape)}. Pass a float for each query head, "
            f"in the shape ({query.shape[1]},)."
        )


def _check_value_query(op: str, query: Tensor, value: Tensor, value_query: Tensor | None) -> None:
    if value_query is None:
        return
    check_one_device(op, query=query, value_query=value_query)
    wanted = (*query.shape[:3], value.shape[3])
    if value_query.dtype != query.dtype or value_query.shape != wanted:
        raise ArgumentError(
            f"{op}: value_query is {value_query.dtype} of shape {tuple(value_query.shape)}. "
            f"Pass {query.dtype} in the shape of the result, {wanted}."
        )


@attention.register_check
def _(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, _: Any, **options: Any) -> None:
    _check_attention("attention", query, key, value, mask)
    _check_value_query("attention", query, value, options.pop("value_query"))
    check_softmax("attention", query, **options)
    if is_causal and mask is not None:
        raise ArgumentError("attention: is_causal is set, and there is a mask too. Make the mask causal instead.")


@cached_attention.register_check
def _(query: Tensor, key: Tensor, value: Tensor, keys: Tensor, values: Tensor, index: Tensor, *rest: Any) -> None:
    op = "cached_attention"
    mask, _, softcap, sinks, value_query, _ = rest
    _check_attention(op, query, keys, values, mask)
    _check_value_query(op, query, values, value_query)
    check_softmax(op, query, softcap, sinks)
    check_one_device(op, query=query, key=key, value=value, index=index)
    if index.dim() != 1 or index.dtype not in (torch.int32, torch.int64):
        raise ArgumentError(f"{op}: index is {index.dtype} of shape {tuple(index.shape)}. Pass a vector of integers.")
    for name, rows, cache in (("key", key, keys), ("value", value, values)):
        wanted = (*cache.shape[:2], index.shape[0], cache.shape[3])
        if rows.shape != wanted or rows.dtype != cache.dtype:
            raise ArgumentError(
                f"{op}: {name} is {rows.dtype} of shape {tuple(rows.shape)}. Pass {cache.dtype} of shape {wanted}."
            )


@attention.register_input_generator
def _decode_inputs(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    # One decode step of `tokens` sequences, each padded on the left to a length of its own.
    size, context = max(width, 1), 70
    query = torch.randn(tokens, 1, 4, size, dtype=dtype, device=device).transpose(1, 2)
    key, value = torch.randn(2, tokens, 2, context, size, dtype=dtype, device=device)
    starts = torch.randint(context, (tokens, 1, 1, 1), device=device)
    return query, key, value, torch.arange(context, device=device) >= starts


@cached_attention.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    query, keys, values, mask = _decode_inputs(tokens, width, dtype, device)
    key, value = (torch.randn_like(cache[:, :, :1]) for cache in (keys, values))
    return query, key, value, keys, values, torch.tensor([keys.shape[2] - 1], device=device), mask


allow_for_cancellation(attention, cached_attention)
