"""One token's step of a recurrent layer: the short convolution, and the gated delta rule."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opir.errors import ArgumentError
from opir.ir.op import register_op
from opir.ir.ops._common import allow_for_cancellation, check_one_device, check_rows, empty, widen
from opir.ir.roles import Convolution, Recurrence

LENGTH_EPSILON = 1e-6
"""It is added to the squared length of a query or a key, before that is scaled to length 1."""


@register_op(role=Convolution(), inplace=(None, "state"))
def causal_conv1d_update(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None = None, silu: bool = False
) -> tuple[Tensor, Tensor]:
    """A depthwise causal convolution at one new token, and the new state.

    `x` is (batch, channels), and `weight` is (channels, taps). `state` is (batch, channels, at least taps - 1), and
    holds the inputs before `x`, the oldest first. The sum is in fp32, and is rounded before any SiLU.
    """
    window = torch.cat([state, x.unsqueeze(-1)], -1)
    sums = (widen(window[..., -weight.shape[-1] :]) * widen(weight)).sum(-1)
    y = (sums if bias is None else sums + widen(bias)).to(x.dtype)
    return F.silu(y) if silu else y, window[..., 1:].contiguous()


@register_op(role=Recurrence(), inplace=(None, "state"))
def gated_delta_rule(
    query: Tensor,
    key: Tensor | None,
    value: Tensor | None,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    scale: float | None = None,
    *,
    normalize: bool = True,
    a_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    sigmoid_beta: bool = False,
) -> tuple[Tensor, Tensor]:
    """One token of the gated delta rule: its output, of shape (batch, heads, value size), and the new state.

    For each head, in fp32: `S *= exp(g)`; `S += outer(k, (v - k @ S) * beta)`; and the output is `scale * q @ S`.

    `state` is (batch, heads, key size, value size). `g` and `beta` are (batch, heads). `query`, `key` and `value` are
    (batch, heads, size), and the first two may have fewer heads: each then serves a run of neighbouring ones. Without
    `key` and `value`, `query` is (batch, channels) and holds the three side by side, as one projection makes them.

    `normalize` scales `q` and `k` to length 1. `scale` is by default one over the root of the key size. With `a_log`
    and `dt_bias`, one value for each head, the logarithm of the decay is `-exp(a_log) * softplus(g + dt_bias)`. With
    `sigmoid_beta`, `beta` first goes through a sigmoid, in its own dtype.
    """
    heads, size = state.shape[1:3]
    q, k, v = map(widen, _apart(query, state) if key is None or value is None else (query, key, value))
    if normalize:
        q, k = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + LENGTH_EPSILON) for x in (q, k))
    q = q * (size**-0.5 if scale is None else scale)
    q, k = (x[:, :, None].expand(-1, -1, heads // x.shape[1], -1).flatten(1, 2).unsqueeze(-1) for x in (q, k))
    g = widen(g)
    if a_log is not None and dt_bias is not None:
        g = -widen(a_log).exp() * F.softplus(g + widen(dt_bias))
    decayed = widen(state) * g.exp()[..., None, None]
    delta = (v - (decayed * k).sum(-2)) * widen(beta.sigmoid() if sigmoid_beta else beta).unsqueeze(-1)
    new = decayed + k * delta.unsqueeze(-2)
    return (new * q).sum(-2).to(query.dtype), new.to(state.dtype)


def _apart(joined: Tensor, state: Tensor) -> tuple[Tensor, ...]:
    batch, heads, size, value_size = state.shape
    keys = (joined.shape[1] - heads * value_size) // 2
    query, key = (joined[:, start : start + keys].reshape(batch, keys // size, size) for start in (0, keys))
    return query, key, joined[:, 2 * keys :].reshape(batch, heads, value_size)


causal_conv1d_update.register_fake(lambda x, state, *_: (empty(x), empty(state)))


@gated_delta_rule.register_fake
def _(query: Tensor, key: Any, value: Any, g: Tensor, beta: Tensor, state: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return empty(g.unsqueeze(-1), query.dtype, state.shape[-1]), empty(state)


def _check_floats(op: str, **tensors: Tensor | None) -> None:
    check_one_device(op, **tensors)
    for name, given in tensors.items():
        if given is not None:
            check_rows(op, name, given)


def _check_shape(op: str, name: str, given: Tensor | None, wanted: tuple[int, ...], meaning: str) -> None:
    if given is not None and given.shape != wanted:
        raise ArgumentError(f"{op}: {name} has shape {tuple(given.shape)}. Pass {meaning}, which is {tuple(wanted)}.")


def _check_dtypes(op: str, **tensors: Tensor | None) -> None:
    dtypes = {name: given.dtype for name, given in tensors.items() if given is not None}
    if len(set(dtypes.values())) > 1:
        found = ", ".join(f"{name} is {dtype}" for name, dtype in dtypes.items())
        raise ArgumentError(f"{op}: {found}. Cast them to one dtype.")


@causal_conv1d_update.register_check
def _(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool) -> None:
    op = "causal_conv1d_update"
    _check_floats(op, x=x, state=state, weight=weight, bias=bias)
    _check_dtypes(op, x=x, state=state)
    if state.dim() != 3 or weight.dim() != 2 or not 0 < weight.shape[1] <= state.shape[2] + 1:
        raise ArgumentError(
            f"{op}: state has shape {tuple(state.shape)}, and weight {tuple(weight.shape)}. Pass weight as "
            "(channels, taps), with at least one tap, and state as (batch, channels, at least taps - 1)."
        )
    _check_shape(op, "x", x, state.shape[:2], "the state's (batch, channels)")
    _check_shape(op, "weight", weight, (state.shape[1], weight.shape[1]), "(channels, taps)")
    _check_shape(op, "bias", bias, state.shape[1:2], "a value for each channel")


@gated_delta_rule.register_check
def _(query: Tensor, key: Tensor | None, value: Tensor | None, g: Tensor, beta: Tensor, *rest: Any) -> None:
    op = "gated_delta_rule"
    state, _, _, a_log, dt_bias, _ = rest
    _check_floats(op, query=query, key=key, value=value, g=g, beta=beta, state=state, a_log=a_log, dt_bias=dt_bias)
    _check_dtypes(op, query=query, key=key, value=value)
    for pair, first, second in (("key and value", key, value), ("a_log and dt_bias", a_log, dt_bias)):
        if (first is None) != (second is None):
            raise ArgumentError(f"{op}: only one of {pair} is given. Pass both, or neither.")
    if state.dim() != 4 or 0 in state.shape[1:3]:
        raise ArgumentError(
            f"{op}: state has shape {tuple(state.shape)}. Pass (batch, heads, key size, value size), "
            "with at least one head and a key size above 0."
        )
    batch, heads, size, value_size = state.shape
    if key is None:
        key_heads = (query.shape[-1] - heads * value_size) // (2 * size)
        wanted, meaning = (batch, 2 * key_heads * size + heads * value_size), "channels of query, key and value"
    else:
        key_heads = query.shape[min(1, query.dim() - 1)]
        wanted, meaning = (batch, key_heads, size), "key heads, key size"  # type: ignore[assignment]
    if query.shape != wanted or key_heads <= 0 or heads % key_heads:
        raise ArgumentError(
            f"{op}: query has shape {tuple(query.shape)}, and state {tuple(state.shape)}. Pass query as (batch, "
            f"{meaning}), with the state's batch and sizes, and a number of key heads that divides its {heads} heads."
        )
    _check_shape(op, "key", key, query.shape, "the shape of query")
    _check_shape(op, "value", value, (batch, heads, value_size), "(batch, heads, value size)")
    for name, given in (("g", g), ("beta", beta)):
        _check_shape(op, name, given, (batch, heads), "(batch, heads)")
    for name, given in (("a_log", a_log), ("dt_bias", dt_bias)):
        _check_shape(op, name, given, (heads,), "a value for each head")


@causal_conv1d_update.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    shapes = (tokens, width), (tokens, width, 4), (width, 4), (width,)
    return *(torch.randn(shape, dtype=dtype, device=device) / 2 for shape in shapes), True


@gated_delta_rule.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    # One decode step of `tokens` sequences, with values of `width`.
    query, key = torch.randn(2, tokens, 2, 16, dtype=dtype, device=device)
    value, state = torch.randn(tokens, 4, width, dtype=dtype, device=device), torch.randn(tokens, 4, 16, width)
    g, beta = torch.rand(2, tokens, 4, device=device)
    return query, key, value, -g, beta.to(dtype), state.to(device)


allow_for_cancellation(causal_conv1d_update, gated_delta_rule)
