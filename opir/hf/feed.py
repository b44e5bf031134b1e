"""What the model's own methods would give its next steps, beside the token and the cache."""

import functools
from collections.abc import Mapping
from typing import Any

import attrs
import torch
from torch import Tensor

from opir import _torch
from opir.hf import support
from opir.hf.library import CACHE_KEYWORDS, cache_keyword, first_line, signature, transformers
from opir.hf.refusal import Unsupported

_THE_LOOPS_OWN = ("input_ids", "attention_mask", "use_cache", "logits_to_keep")
_METHODS = ("prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_LONGEST_PROBE = 1 << 20
_PROBE_TOKEN = 3


@attrs.frozen
class Feed:
    """The inputs of the next step."""

    batch: int
    per_token: Mapping[str, Tensor]
    """Each is `[..., batch or 1, 1]`, as positions and token types are."""
    leftovers: Mapping[str, Any]
    """Other tensors, such as the sizes of a prompt's pictures. A step must not read them."""
    settings: Mapping[str, Any]
    masked: bool
    advancing: tuple[str, ...] = ()
    """Those of `per_token` that go up by one at each step. The others stay."""
    width: int = 1
    """Above 1, there is a second step of this many tokens, which checks a draft."""
    rewinds: bool = False
    """Steps may be taken back."""

    @property
    def kind(self) -> Any:
        """Feeds of one kind differ only in their numbers and their batch."""
        layouts = tuple((name, held.dim(), held.shape[:-2], held.dtype) for name, held in self.per_token.items())
        drafts = self.width, self.rewinds
        return layouts, tuple(self.leftovers), tuple(self.settings), self.masked, self.advancing, drafts

    def shape(self, name: str, rows: int) -> tuple[int, ...]:
        """The shape of a per-token input for `rows` sequences."""
        held = self.per_token[name]
        return (*held.shape[:-2], rows, 1) if held.dim() > 1 else (1,)

    def made_up(self, rows: int, start: int, stop: int) -> dict[str, Any]:
        """Inputs for these tokens of a trial, which owe nothing to the prompt."""
        made = {}
        for name, held in self.per_token.items():
            values = torch.arange(start, stop, device=held.device) * (name in self.advancing)
            made[name] = values.to(held.dtype).repeat(*self.shape(name, rows))
        return made | dict(self.settings)


def extended(model: Any, inputs: Mapping[str, Any], tokens: int) -> dict[str, Any]:
    """`generate`'s inputs for the model, this many tokens later."""
    if not tokens:
        return dict(inputs)
    return model._update_model_kwargs_for_generation(_NoOutputs(), dict(inputs), num_new_tokens=tokens)


class _NoOutputs:
    """Stands in for the outputs of a step, of which the next may need nothing but the cache that it has."""

    def __contains__(self, name: str) -> bool:
        return name not in (*CACHE_KEYWORDS, *getattr(transformers().generation.utils, "ALL_CACHE_NAMES", ()))

    def __getattr__(self, name: str) -> Any:
        raise Unsupported("the inputs of each step depend on the outputs of the last")

    __getitem__ = __getattr__


def foreseen(
    model: Any, ids: Tensor, inputs: Mapping[str, Any], length: int, steps: int, known: dict[Any, Feed]
) -> Feed:
    """The feed of the first step after a prompt of `length` tokens, if all `steps` steps follow from it.

    `known` keeps what transformers' own methods make of plain text, since asking them takes a millisecond.
    """
    if (text := _plain_text(model, inputs)) is None:
        return _probed(model, ids, inputs, length, steps)
    if (key := (len(ids), text)) in known:
        return attrs.evolve(known[key], per_token={"position_ids": inputs["position_ids"][..., -1:] + 1})
    feed = _probed(model, ids, inputs, length, steps)
    if tuple(feed.per_token) == feed.advancing == ("position_ids",):
        known[key] = feed
    return feed


def _plain_text(model: Any, inputs: Mapping[str, Any]) -> Any:
    """All that decides the kind of feed. None if the model has its own say, or the inputs are more than text."""
    if any(support.overrides(model, method) for method in _METHODS) or inputs.get("position_ids") is None:
        return None
    positions, others = inputs["position_ids"], {**inputs, "position_ids": None, cache_keyword(model): None}
    others["attention_mask"] = others.get("attention_mask") is None
    if not all(isinstance(value, support.PLAIN) for value in others.values()):
        return None
    return positions.shape[:-1], positions.dtype, tuple(others.items()), tuple(signature(model.forward).parameters)


def _probed(model: Any, ids: Tensor, inputs: Mapping[str, Any], length: int, steps: int) -> Feed:
    def at(step: int, cached: int) -> Feed:
        longer = torch.nn.functional.pad(ids, (0, step), value=_PROBE_TOKEN)
        found, tokens = _asked(model, longer, extended(model, inputs, step), length + step, cached)
        if tokens.tolist() != [[_PROBE_TOKEN]] * len(ids):
            raise _changed(model)
        return found

    first, second = at(1, length), at(2, length + 1)
    if first.kind != second.kind:
        raise _changed(model)
    advancing = tuple(name for name, held in first.per_token.items() if not torch.equal(held, second.per_token[name]))
    later = {2: second}
    if support.overrides(model, "prepare_inputs_for_generation") and steps > 2:
        # A model may start again past some length. It sees that a reply has crossed it by a cache that lags behind.
        far = min(steps, max(_LONGEST_PROBE // len(ids), 3))
        try:
            later[far] = at(far, length)
        except Unsupported as refusal:
            raise Unsupported(f"{refusal} at this length; ask for fewer tokens", of_the_call=True) from None
    for step, found in later.items():
        if found.kind != first.kind or found.settings != first.settings:
            raise _changed(model)
        for name, held in first.per_token.items():
            if not torch.equal(held + (step - 1) if name in advancing else held, found.per_token[name]):
                raise Unsupported(f"the {name} of a step neither stays nor goes up by one")
    return attrs.evolve(first, advancing=advancing)


def current(model: Any, ids: Tensor, inputs: Mapping[str, Any], length: int, like: Feed) -> Feed:
    """The feed of the step for the last of `ids`, after `length` tokens. The prompt may have changed the numbers."""
    feed = attrs.evolve(_asked(model, ids, inputs, length + 1, length)[0], advancing=like.advancing)
    feed = attrs.evolve(feed, width=like.width, rewinds=like.rewinds)
    if feed.kind != like.kind:
        raise _changed(model)
    return feed


def _asked(model: Any, ids: Tensor, inputs: Mapping[str, Any], length: int, cached: int) -> tuple[Feed, Tensor]:
    """The feed and the tokens of the step that makes `length` tokens, with a cache that says it has `cached`."""
    keyword, batch, mask = cache_keyword(model), len(ids), inputs.get("attention_mask")
    mask = ids.new_ones(batch, length) if mask is None else mask
    cache = _stand_in()(cached)
    try:
        given = {**inputs, keyword: cache, "attention_mask": mask}
        prepared = dict(model.prepare_inputs_for_generation(ids, next_sequence_length=1, **given))
    except Exception as error:
        raise Unsupported(f"the inputs of a step cannot be foreseen ({first_line(error)})") from error
    tokens, masked = prepared.get("input_ids"), prepared.get("attention_mask") is not None
    kept = prepared.pop(keyword, None) is cache and (not masked or prepared["attention_mask"] is mask)
    if not kept or tokens is None or tokens.shape != (batch, 1):
        raise _changed(model)
    per_token, leftovers, settings = {}, {}, {}
    for name, value in prepared.items():
        leaves = [leaf for leaf in _torch.tree_leaves(value) if leaf is not None]
        if name in _THE_LOOPS_OWN or not leaves:
            continue
        if isinstance(value, Tensor) and value.shape[-2:] in ((batch, 1), (1, 1), (1,)):
            per_token[name] = value
        elif all(isinstance(leaf, support.PLAIN) for leaf in leaves):
            settings[name] = value
        elif all(isinstance(leaf, Tensor) for leaf in leaves):
            leftovers[name] = value
        else:
            raise Unsupported(f"each step is given {name}, which is a {type(value).__name__}", of_the_call=True)
    return Feed(batch, per_token, leftovers, settings, masked), tokens


def _changed(model: Any) -> Unsupported:
    why = f"{type(model).__name__}.prepare_inputs_for_generation changes the inputs of a step"
    return Unsupported(why, static_may_serve=False)


@functools.cache
def _stand_in() -> type:
    class Counted(transformers().DynamicCache):  # type: ignore[misc]
        """A cache that has a length and no contents."""

        def __init__(self, length: int) -> None:
            super().__init__()
            self.layers.append(transformers().DynamicLayer())
            self._length = length

        def get_seq_length(self, layer_idx: int = 0) -> int:
            return self._length

    return Counted
