"""How models spell one token of a recurrent layer. They keep a dimension for the tokens, which the ops lack."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opir.ir import registry
from opir.ir.op import Op
from opir.ir.ops.recurrent import LENGTH_EPSILON, causal_conv1d_update, gated_delta_rule
from opir.ir.patterns import Hints, Pattern
from opir.ir.signature import Signature

Pair = tuple[Tensor, Tensor]


def _is_spelled(op: Op, spelling: Callable[..., Any], becomes: Callable[..., Any]) -> None:
    registry.add_pattern(op, Pattern(Signature(op.name, becomes), spelling, "anywhere", {}, False, becomes))


# The convolution


@Hints(needs=["conv1d", "cat"])
def _convolution(
    x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, sliced: bool
) -> Pair | None:
    """`x` is (batch, channels, 1), and `weight` is (channels, 1, taps), as `nn.Conv1d` holds it.

    A state of more than taps - 1 inputs gives several results, of which the last is `sliced`.
    """
    if x.dim() == 3 and (x.shape[-1] != 1 or not (sliced or state.shape[-1] + 1 == weight.shape[-1])):
        return None
    window = torch.cat([state, x], -1)
    y = F.conv1d(window, weight, bias, groups=x.shape[1])
    y = y[:, :, -1:] if sliced else y
    return F.silu(y) if silu else y, window[:, :, -state.shape[-1] :]


def _convolved(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, silu: bool, sliced: bool) -> Pair:
    both = causal_conv1d_update(x.squeeze(2), state, weight.squeeze(1), bias, silu)
    return both[0].unsqueeze(2), both[1]


_is_spelled(causal_conv1d_update, _convolution, _convolved)

# The delta rule

_RECURRENCE = Hints(needs=["exp", "rsqrt", "sub", "sum"])


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt((x * x).sum(-1, keepdim=True) + LENGTH_EPSILON)


@_RECURRENCE
def _recurrence(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    sigmoid_beta: bool,
    repeats: int | None,
) -> Pair | None:
    """The first five are (batch, 1, heads, ...). Each head of the query and the key may be repeated."""
    dtype, size = query.dtype, key.shape[-1]
    if (a_log is None) != (dt_bias is None) or state.dtype != torch.float32:
        return None
    if 3 in (query.dim(), key.dim(), value.dim()) and state.dim() == 4:
        return None  # the op would take it, though the steps below mistake its heads for tokens
    if a_log is not None and dt_bias is not None:
        g = -a_log.float().exp() * F.softplus(g.float() + dt_bias)
    if sigmoid_beta:
        beta = beta.sigmoid()
    if repeats is not None:
        query, key = (x.repeat_interleave(repeats, dim=2) for x in (query, key))
    query, key, value, beta, g = (x.transpose(1, 2).float() for x in (query, key, value, beta, g))
    q, k, v, beta, g = (x[:, :, 0] for x in (_unit(query) / size**0.5, _unit(key), value, beta, g))
    decayed = state * g.exp()[..., None, None]
    delta = (v - (decayed * k.unsqueeze(-1)).sum(-2)) * beta.unsqueeze(-1)
    new = decayed + k.unsqueeze(-1) * delta.unsqueeze(-2)
    return (new * q.unsqueeze(-1)).sum(-2).unsqueeze(2).transpose(1, 2).to(dtype), new


def _recurred(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    sigmoid_beta: bool,
    repeats: int | None,
) -> Pair:
    # With more tokens than one, `squeeze` leaves a shape that the op refuses.
    given = (None if x is None else x.squeeze(1) for x in (query, key, value, g, beta))
    both = gated_delta_rule(*given, state, a_log=a_log, dt_bias=dt_bias, sigmoid_beta=sigmoid_beta)
    return both[0].unsqueeze(1), both[1]


@_RECURRENCE
def _joined_recurrence(
    joined: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    sigmoid_beta: bool,
    repeats: int | None,
) -> Pair | None:
    """The query, the key and the value are cut from one tensor."""
    batch, heads, size, value_size = state.shape
    keys = (joined.shape[-1] - heads * value_size) // 2
    parts = torch.split(joined, [keys, keys, heads * value_size], dim=-1)
    query, key, value = (parts[n].reshape(batch, 1, -1, width) for n, width in enumerate((size, size, value_size)))
    return _recurrence(query, key, value, g, beta, state, a_log, dt_bias, sigmoid_beta, repeats)  # type: ignore[no-any-return]


def _recurred_joined(
    joined: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    a_log: Tensor | None,
    dt_bias: Tensor | None,
    sigmoid_beta: bool,
    repeats: int | None,
) -> Pair:
    return _recurred(joined, None, None, g, beta, state, a_log, dt_bias, sigmoid_beta, repeats)  # type: ignore[arg-type]


_is_spelled(gated_delta_rule, _recurrence, _recurred)
_is_spelled(gated_delta_rule, _joined_recurrence, _recurred_joined)
