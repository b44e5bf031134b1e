"""The router of a mixture of experts: from each token's logits to its experts and their weights."""

import math
from typing import Any

import torch
from torch import Tensor

from opir.dispatch.impl import Reject
from opir.errors import ArgumentError
from opir.ir.dtypes import ALL_FLOATS
from opir.ir.op import register_op
from opir.ir.operands import CallStage, Rows, in_memory
from opir.ir.ops._common import check_one_device, check_rows, empty, widen
from opir.ir.roles import Kind, Router


@register_op(role=Router(kinds={"bias": Kind.PER_COLUMN}, result_dtype="dtype"))
def route(
    logits: Tensor,
    k: int,
    bias: Tensor | None = None,
    *,
    scoring: str = "softmax",
    renormalise: bool = False,
    epsilon: float = 0.0,
    scale: float = 1.0,
    groups: int = 1,
    top_groups: int = 1,
    group_score: int = 1,
    masked: float | None = None,
    dtype: torch.dtype = torch.float32,
) -> tuple[Tensor, Tensor]:
    """The weights and the numbers of each token's best `k` experts, best first. Ties may fall either way.

    The scores are the "softmax" or the "sigmoid" of the logits, in fp32. `bias` is added to them for the choice, and
    not for the weights. With `renormalise`, the weights are divided by their sum plus `epsilon`; that also gives a
    softmax over the best `k` logits. They are then multiplied by `scale`, and rounded to `dtype`. With no
    bias and no groups, the logits themselves decide the choice.

    With `groups`, the experts form so many runs. Each scores the sum of its best `group_score` experts, and only the
    best `top_groups` are open. The other groups' experts are left out, or compete with the score `masked`.
    """
    scores = widen(logits).softmax(-1) if scoring == "softmax" else widen(logits).sigmoid()
    choice = scores.detach() if bias is None else scores.detach() + bias.detach().to(scores.dtype)
    if bias is None and groups == 1:
        choice = logits.detach()  # scores that have saturated would tie
    if groups > 1:
        grouped = choice.reshape(*choice.shape[:-1], groups, choice.shape[-1] // groups)
        merits = grouped.topk(group_score).values.sum(-1)
        closed = torch.ones_like(merits, dtype=torch.bool).scatter(-1, merits.topk(top_groups).indices, False)
        choice = grouped.masked_fill(closed[..., None], -math.inf if masked is None else masked).flatten(-2)
    indices = choice.topk(k).indices
    weights = scores.gather(-1, indices)
    if renormalise:
        weights = weights / (weights.sum(-1, keepdim=True) + epsilon)
    return (weights * scale).to(dtype), indices


@route.register_fake
def _(logits: Tensor, k: int, *_: Any, dtype: torch.dtype, **__: Any) -> tuple[Tensor, Tensor]:
    return empty(logits, dtype, k), empty(logits, torch.int64, k)


@route.register_form
def _(stage: CallStage, logits: Rows, k: int, bias: Rows | None, scoring: str, *options: Any) -> Any:
    renormalise, epsilon, scale, groups, top_groups, group_score, masked, dtype = options
    if groups > 32 or (groups > 1 and group_score > 4):
        return Reject("takes up to 32 groups, scored by up to 4 experts each")
    numbers = float(epsilon), float(scale), -math.inf if masked is None else float(masked)
    constants = scoring == "sigmoid", bool(renormalise), groups, top_groups, group_score
    results = [(dtype, 1), (torch.int64, 1)]
    return stage(in_memory(logits), k, bias, *constants, *numbers, results=results, columns=k)


@route.register_check
def _(logits: Tensor, k: int, bias: Tensor | None, **options: Any) -> None:
    check_one_device("route", logits=logits, bias=bias)
    check_rows("route", "logits", logits)
    count, groups, top_groups = logits.shape[-1], options["groups"], options["top_groups"]
    if bias is not None and (bias.shape != (count,) or bias.dtype not in ALL_FLOATS):
        raise ArgumentError(
            f"route: bias is {bias.dtype} of shape {tuple(bias.shape)}. Pass floats of shape ({count},), or None."
        )
    if options["scoring"] not in ("softmax", "sigmoid"):
        raise ArgumentError(f"route: scoring is {options['scoring']!r}. Pass 'softmax' or 'sigmoid'.")
    if options["dtype"] not in ALL_FLOATS:
        raise ArgumentError(f"route: dtype is {options['dtype']}. Pass float16, bfloat16 or float32.")
    if not 1 <= top_groups <= groups or count % groups:
        raise ArgumentError(
            f"route: cannot keep {top_groups} of {groups} groups of {count} experts. "
            "Pass a number of groups that divides the experts, and top_groups from 1 to that number."
        )
    size = count // groups
    if not 1 <= k <= size * top_groups:
        raise ArgumentError(f"route: k is {k}. Pass from 1 to {size * top_groups}, the number of experts on offer.")
    if groups > 1 and not 1 <= options["group_score"] <= size:
        raise ArgumentError(f"route: group_score is {options['group_score']}. Pass from 1 to {size}, a group's size.")


@route.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    # Distinct in every dtype, since providers may break ties differently.
    count = min(max(width, 1), 128)
    ranks = torch.rand(tokens, count, device=device).argsort(-1)
    return ((ranks - count // 2) / 16).to(dtype), min(count, 4)
