"""Drawing the next token."""

from typing import Any

import torch
from torch import Tensor

from opir.errors import ArgumentError
from opir.ir.op import register_op
from opir.ir.ops._common import check_one_device, check_rows, widen
from opir.ir.roles import Sampler


@register_op(role=Sampler())
def sample(
    logits: Tensor,
    noise: Tensor,
    seen: Tensor | None = None,
    *,
    repetition_penalty: float = 1.0,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
) -> Tensor:
    """A token for each row of `logits`, which is (batch, vocabulary). A row with no distribution gives -1.

    `noise` holds a draw from the exponential distribution for each logit. The token is the one whose probability over
    its noise is largest, which is how `torch.multinomial` draws. Before that come these steps, in fp32:

    1. Where the bool `seen` is set, a logit above 0 is divided by `repetition_penalty`, and another is multiplied.
    2. All are divided by `temperature`.
    3. The `top_k` largest stay, with any that equal the last of them. 0 keeps all.
    4. The fewest largest stay whose probabilities reach `top_p`. Any that equal the last of them may stay too.
    5. Those stay whose probability is at least `min_p` times the largest.
    """
    scores = widen(logits)
    if seen is not None:
        penalised = torch.where(scores < 0, scores * repetition_penalty, scores / repetition_penalty)
        scores = torch.where(seen, penalised, scores)
    scores = scores / temperature
    if 0 < top_k < scores.shape[-1]:
        scores = scores.masked_fill(scores < scores.topk(top_k).values[:, -1:], -torch.inf)
    if top_p < 1:
        ascending, order = scores.sort()
        rare = ascending.softmax(-1).cumsum(-1) <= 1 - top_p
        rare[:, -1] = False
        scores = scores.masked_fill(rare.scatter(1, order, rare), -torch.inf)
    shares = scores.softmax(-1)
    if min_p > 0:
        shares = scores.masked_fill(shares < min_p * shares.amax(-1, keepdim=True), -torch.inf).softmax(-1)
    return torch.where(shares.isnan().any(-1), -1, (shares / noise).argmax(-1))


sample.register_fake(lambda logits, *_: logits.new_empty(logits.shape[:1], dtype=torch.int64))


@sample.register_check
def _(logits: Tensor, noise: Tensor, seen: Tensor | None, *settings: Any) -> None:
    check_one_device("sample", logits=logits, noise=noise, seen=seen)
    check_rows("sample", "logits", logits)
    check_rows("sample", "noise", noise)
    if logits.dim() != 2 or logits.shape[1] == 0 or noise.shape != logits.shape:
        raise ArgumentError(
            f"sample: logits has shape {tuple(logits.shape)}, and noise {tuple(noise.shape)}. "
            "Pass both as (batch, vocabulary), with at least one token."
        )
    if seen is not None and (seen.dtype != torch.bool or seen.shape != logits.shape):
        raise ArgumentError(
            f"sample: seen is {seen.dtype} of shape {tuple(seen.shape)}. Pass a bool for each logit, or None."
        )
    penalty, temperature, top_k, top_p, min_p = settings
    for name, given, fits, wanted in (
        ("repetition_penalty", penalty, penalty > 0, "a number above 0"),
        ("temperature", temperature, temperature > 0, "a number above 0, or take the argmax instead"),
        ("top_k", top_k, top_k >= 0, "a count, or 0 for all"),
        ("top_p", top_p, 0 <= top_p <= 1, "0 to 1"),
        ("min_p", min_p, 0 <= min_p <= 1, "0 to 1"),
    ):
        if not fits:
            raise ArgumentError(f"sample: {name} is {given}. Pass {wanted}.")


@sample.register_input_generator
def _(tokens: int, width: int, dtype: torch.dtype, device: str = "cpu") -> tuple[Any, ...]:
    logits = 3 * torch.randn(tokens, max(width, 1), device=device)
    return logits.to(dtype), torch.empty_like(logits).exponential_(), torch.rand_like(logits) < 0.3
