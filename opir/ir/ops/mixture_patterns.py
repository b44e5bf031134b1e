"""How models spell the parts of a mixture of experts: the router, its logits, and the experts themselves."""

import functools
import inspect
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from opir.ir.dtypes import HALVES
from opir.ir.op import Op
from opir.ir.ops.activation import clamped_silu_and_mul
from opir.ir.ops.experts import ACTIVATIONS, experts, experts_down, experts_up
from opir.ir.ops.linear import widened_linear
from opir.ir.ops.router import route
from opir.ir.patterns import Hints

Pair = tuple[Tensor, Tensor]


def _taking(names: tuple[str, ...], function: Callable[..., Any]) -> Callable[..., Any]:
    """Declare the parameters of a function that takes keywords, since a pattern is known by those."""
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
    vars(function)["__signature__"] = inspect.Signature(parameters)
    return function


# The logits


@widened_linear.register_pattern
@Hints(needs=[("linear", "cast")])
def _widened(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor | None:
    if weight.dtype not in HALVES or x.shape[-1] != weight.shape[-1]:
        return None
    return F.linear(x.float(), weight.float(), None if bias is None else bias.float())


# Routers that score every expert: a way to choose, and then steps on the chosen scores


def _best(scores: Tensor, k: int) -> Pair:
    best = scores.topk(k)
    return best.values, best.indices


def _biased(scores: Tensor, k: int, bias: Tensor | None) -> Pair:
    indices = (scores if bias is None else scores + bias).topk(k).indices
    return scores.gather(-1, indices), indices


def _closed(merits: Tensor, top_groups: int, size: int) -> Tensor:
    """For each expert, whether its group is not among the best."""
    is_open = torch.zeros_like(merits).scatter(-1, merits.topk(top_groups).indices, 1)
    return ~is_open.unsqueeze(-1).expand(-1, -1, size).reshape(-1, merits.shape[-1] * size).bool()


def _in_groups_by_best(scores: Tensor, k: int, groups: int, top_groups: int) -> Pair | None:
    """Scores are never negative, so a zero loses as minus infinity does, or has no weight."""
    if scores.dim() != 2:
        return None
    size = scores.shape[-1] // groups
    merits = scores.view(-1, groups, size).max(-1).values
    return _best(scores.masked_fill(_closed(merits, top_groups, size), 0.0), k)


def _in_groups_by_sum(
    scores: Tensor, k: int, bias: Tensor | None, groups: int, top_groups: int, group_score: int, masked: float | None
) -> Pair | None:
    if scores.dim() != 2 or masked == -math.inf:
        return None
    choice, size = scores if bias is None else scores + bias, scores.shape[-1] // groups
    merits = choice.view(-1, groups, size).topk(group_score).values.sum(-1)
    choice = choice.masked_fill(_closed(merits, top_groups, size), -math.inf if masked is None else masked)
    indices = choice.topk(k).indices
    return scores.gather(-1, indices), indices


def _scored(choose: Callable[..., Pair | None], scoring: str, renormalise: bool, **given: Any) -> Pair | None:
    logits, dtype, epsilon, scale = (given.pop(name, None) for name in ("logits", "dtype", "epsilon", "scale"))
    chosen = choose(logits.float().softmax(-1) if scoring == "softmax" else logits.float().sigmoid(), **given)
    if chosen is None:
        return None
    weights, indices = chosen
    if renormalise:
        total = weights.sum(-1, keepdim=True)
        weights = weights / (total if epsilon is None else total + epsilon)
    return (weights if scale is None else weights * scale).to(dtype), indices


_CHOICES: tuple[tuple[Callable[..., Pair | None], tuple[str, ...], tuple[str, ...]], ...] = (
    # A way to choose, the scorings that it goes with, and the kinds of call that it needs.
    (_best, ("softmax", "sigmoid"), ()),
    (_biased, ("softmax", "sigmoid"), ("gather",)),
    (_in_groups_by_best, ("softmax",), ("scatter", "max")),
    (_in_groups_by_sum, ("softmax", "sigmoid"), ("scatter", "gather")),
)
_RENORMALISING: tuple[tuple[bool, tuple[str, ...]], ...] = ((False, ()), (True, ()), (True, ("epsilon",)))
for _choose, _scorings, _needs in _CHOICES:
    for _scoring, (_divides, _added), _scaled in itertools.product(_scorings, _RENORMALISING, ((), ("scale",))):
        _names = ("logits", *list(inspect.signature(_choose).parameters)[1:], *_added, *_scaled, "dtype")
        _pattern = _taking(_names, functools.partial(_scored, _choose, _scoring, _divides))
        _hints = Hints(needs=["topk", _scoring, *_needs])
        route.register_pattern(_hints(_pattern), fixed={"scoring": _scoring, "renormalise": _divides})


# Routers that take a softmax of the best logits. Of two that fit, the later one is lifted, and takes the cast in.

_after_the_choice = route.register_pattern(fixed={"renormalise": True})


@_after_the_choice
@Hints(needs=["topk", "softmax"])
def _narrow_softmax(logits: Tensor, k: int, dtype: torch.dtype) -> Pair | None:
    best = logits.topk(k)
    return (best.values.softmax(-1), best.indices) if dtype == logits.dtype != torch.float32 else None


@_after_the_choice
@Hints(needs=["topk", "softmax"])
def _wide_softmax(logits: Tensor, k: int, dtype: torch.dtype) -> Pair:
    best = logits.topk(k)
    return best.values.float().softmax(-1).to(dtype), best.indices


@_after_the_choice
@Hints(needs=["topk", "softmax"])
def _wide_logits(logits: Tensor, k: int, dtype: torch.dtype) -> Pair:
    best = logits.float().topk(k)
    return best.values.softmax(-1).to(dtype), best.indices


# The experts


@clamped_silu_and_mul.register_pattern
@Hints(needs=["clamp", "sigmoid"])
def _clamped(gate: Tensor, up: Tensor, alpha: float, limit: float) -> Tensor:
    return clamped_silu_and_mul.native(gate, up, alpha, limit)


def _is_gated(activation: Op) -> bool:
    return "up" in activation.signature.names


def _options(activation: Op) -> tuple[str, ...]:
    return tuple(activation.signature.names[1 + _is_gated(activation) :])


def _between_products(activation: Op, *, indices: Tensor, transposed: bool, **given: Any) -> Tensor:
    """The activation works on a row for each token and expert, and finds gate and up where the weight has them."""
    sums = experts_up(given["x"], indices, given["gate_up"], given["gate_up_bias"], transposed).flatten(0, 1)
    if not _is_gated(activation):
        parts = [sums]
    elif given["interleaved"]:
        parts = [sums[..., ::2], sums[..., 1::2]]
    else:
        halves = sums.chunk(2, dim=-1)
        parts = [halves[0], halves[1]]
    hidden = activation(*parts, *(given[name] for name in _options(activation)))
    hidden = hidden.reshape(*indices.shape, hidden.shape[-1])
    return experts_down(hidden, indices, given["routing_weights"], given["down"], given["down_bias"], transposed)


def _fitted(given: dict[str, Any]) -> dict[str, Any]:
    """The generated weights are gated, and not transposed."""
    rows = None if _is_gated(ACTIVATIONS[given["activation"]]) else given["down"].shape[-1]
    cut = {name: given[name][:, :rows] for name in ("gate_up", "gate_up_bias") if given[name] is not None}
    given = given | cut
    return given | {name: given[name].mT for name in ("gate_up", "down") if given["transposed"]}


for _name, _activation in ACTIVATIONS.items():
    _names = (*experts.signature.tensor_names, "transposed", *_options(_activation))
    _names += ("interleaved",) * _is_gated(_activation)
    _pattern = _taking(_names, functools.partial(_between_products, _activation))
    experts.register_pattern(Hints([experts_down], _fitted)(_pattern), fixed={"activation": _name})
