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

from opir.ir import registry
from opir.ir.dtypes import HALVES
from opir.ir.op import Op
from opir.ir.ops.activation import clamped_silu_and_mul
from opir.ir.ops.experts import ACTIVATIONS, experts, experts_down, experts_up
from opir.ir.ops.linear import widened_linear
from opir.ir.ops.router import route
from opir.ir.patterns import Hints, Pattern
from opir.ir.signature import Signature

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
    if x.dtype not in HALVES or x.shape[-1] != weight.shape[-1]:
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


# Routers that score only the best logits. Of two that fit, the later one is lifted, and takes the cast in.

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


def _sigmoid_of_the_best(renormalise: bool, logits: Tensor, k: int, dtype: torch.dtype) -> Pair | None:
    if dtype != logits.dtype or (renormalise and dtype != torch.float32):
        return None
    best = logits.topk(k)
    weights = best.values.sigmoid()
    return weights / weights.sum(-1, keepdim=True) if renormalise else weights, best.indices


for _divides in (False, True):
    _pattern = Hints(needs=["topk", "sigmoid"])(functools.partial(_sigmoid_of_the_best, _divides))
    route.register_pattern(_pattern, fixed={"scoring": "sigmoid", "renormalise": _divides})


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
    experts.register_pattern(Hints([experts_up, experts_down], _fitted)(_pattern), fixed={"activation": _name})


@Hints(needs=["topk", "scatter", "bmm"])
def _through_every_expert(
    x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor, k: int, dtype: torch.dtype
) -> Tensor | None:
    """Every expert gets every token, times a score. That is zero for all but `k`, and so are their results."""
    if any(tensor.dtype != dtype for tensor in (x, logits, gate_up, down)) or x.dim() != 2:
        return None
    if logits.shape != (x.shape[0], count := gate_up.shape[0]) or x.shape[1] != gate_up.shape[1]:
        return None
    best = logits.topk(k)
    scores = torch.full_like(logits, -math.inf).scatter(-1, best.indices, best.values).float().sigmoid().to(dtype)
    rows = x.repeat(count, 1) * scores.transpose(0, 1).reshape(-1, 1)
    halves = torch.bmm(rows.view(count, -1, x.shape[1]), gate_up).chunk(2, dim=-1)
    return torch.bmm(F.silu(halves[0]) * halves[1], down).sum(0)


def _through_the_chosen(x: Tensor, logits: Tensor, gate_up: Tensor, down: Tensor, k: int, dtype: torch.dtype) -> Tensor:
    """Each of a token's experts has an input of its own, so each pair goes in as a token."""
    routing = route(logits, k, scoring="sigmoid", dtype=dtype)
    scores, indices = routing[0], routing[1]
    if k == 1:
        return experts(x * scores, indices, torch.ones_like(scores), gate_up, down, transposed=True)
    rows, shares = (x.unsqueeze(1) * scores.unsqueeze(2)).flatten(0, 1), torch.ones_like(scores).reshape(-1, 1)
    return experts(rows, indices.reshape(-1, 1), shares, gate_up, down, transposed=True).unflatten(0, (-1, k)).sum(1)


_signature = Signature(experts.name, _through_the_chosen)
registry.add_pattern(experts, Pattern(_signature, _through_every_expert, "anywhere", {}, False, _through_the_chosen))
