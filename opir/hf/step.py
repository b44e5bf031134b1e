"""One decode step, which is the function that gets compiled."""

from typing import Any

from torch import Tensor

from opir.hf.state import State


def step(model: Any, state: State, inputs: dict[str, Any], advancing: tuple[str, ...], masked: bool) -> Tensor:
    """The fp32 logits after one more token. It leaves the state and the inputs ready for the next."""
    given = {**inputs, state.keyword: state.cache}
    if masked:
        given["attention_mask"] = state.masks(model.config, inputs)
    logits = model(**given, use_cache=True, return_dict=True).logits[:, -1].float()
    for name in advancing:
        inputs[name].add_(1)
    if state.ring is not None:
        state.ring.advance()
    return logits
