"""What a step knows of the sequences so far, in tensors that keep their addresses."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from opir import _torch
from opir.hf import caches, rings
from opir.hf.caches import Place
from opir.hf.library import cache_keyword, transformers
from opir.hf.refusal import Unsupported

_MOST_SAVED_BYTES = 128 << 20
"""A GPU copies this much in about a tenth of a millisecond."""
_CAPACITIES = ("max_cache_len", "capacity")


class State:
    """A static cache for `rows` sequences of `capacity` tokens, which loads a stock cache and stores it back.

    The model's first step allocates its tensors. `survey` then finds what each of them is.
    """

    def __init__(self, model: Any, rows: int, capacity: int, ring_size: int | None) -> None:
        self.rows, self.capacity, self.keyword = rows, capacity, cache_keyword(model)
        self.cache = transformers().StaticCache(config=model.config, max_cache_len=capacity)
        self.ring = rings.Ring(ring_size, model.device) if ring_size else None
        rings.stop_sliding(self.cache, capacity, self.ring)
        self.mask = torch.ones(rows, capacity, dtype=torch.bool, device=model.device)
        _torch.keeps_address(self.mask)
        self._make_masks = getattr(
            model, "create_masks_for_generate", transformers().masking_utils.create_masks_for_generate
        )
        self._dtype = model.dtype
        self._tensors: dict[Place, Tensor] = {}
        self._token_axes: dict[Place, int] = {}
        """Of the tensors that have a row for each token. The others are states of a fixed size."""
        self._counters: list[Tensor] = []
        self._sized: tuple[tuple[Any, ...], ...] = ()
        """For each tensor: its axis of `capacity` tokens or else 0, its layer and its path."""
        layers = enumerate(self.cache.layers)
        found = ((n, name, held) for n, layer in layers for name, held in vars(layer).items() if name in _CAPACITIES)
        self._capacities = tuple((n, name) for n, name, held in found if held == capacity)

    def allocate_like(self, cache: Any) -> None:
        """Allocate the tensors with no step and no `survey`, after a stock cache that holds only keys and values."""
        for layer, theirs in zip(self.cache.layers, cache.layers, strict=False):
            if held := caches.keys_and_values(theirs):
                layer.lazy_initialization(*(t.new_empty(self.rows, t.shape[1], 0, t.shape[3]) for t in held))
                self._counters.append(layer.cumulative_length)
        self._tensors = caches.tensors(self.cache)
        self._token_axes = dict.fromkeys(self._tensors, 2)
        self._note_sizes()

    def _note_sizes(self) -> None:
        sized = []
        for place, held in self._tensors.items():
            _torch.keeps_address(held)
            if len(held) == 1:  # its first stride may be anything, and a guard would take it for that of each row
                held.as_strided_(held.shape, (held.numel(), *held.stride()[1:]))
            axis = self._token_axes.get(place, 0)
            sized.append((axis if axis and held.shape[axis] == self.capacity else 0, place.layer, *place.path))
        self._sized = tuple(sized)

    def dims(self, inputs: Mapping[str, Any]) -> tuple[list[tuple[Tensor, int]], list[tuple[Tensor, int]]]:
        """The dimensions of a step's tensors that count rows, and those that count the capacity."""
        rows = [(held, 0) for held in (self.mask, *self._tensors.values())]
        rows += [(held, held.dim() - 2) for held in inputs.values() if isinstance(held, Tensor) and held.dim() > 1]
        sized = zip(self._tensors.values(), self._sized, strict=True)
        return rows, [(self.mask, 1), *((held, axis) for held, (axis, *_) in sized if axis)]

    def share_sizes(self, inputs: Mapping[str, Any]) -> None:
        """In traced code: take the rows and the capacity from the mask everywhere, so that the trace fixes neither."""
        rows, capacity = self.mask.shape
        _torch.assume_several(capacity)
        for held in inputs.values():
            if isinstance(held, Tensor) and held.dim() > 1:
                _torch.assume_equal((held.shape[-2],), (rows,))
        for axis, layer, name, *keys in self._sized:
            held = getattr(self.cache.layers[layer], name)
            for key in keys:
                held = held[key]
            _torch.assume_equal((held.shape[0], held.shape[axis]), (rows, capacity if axis else rows))
        for layer, name in self._capacities:
            setattr(self.cache.layers[layer], name, capacity)

    def survey(self, sample: Any) -> None:
        """Tell the tensors apart by `sample`, a dynamic cache with as many sequences and a few tokens."""
        self._tensors, theirs = caches.tensors(self.cache), caches.tensors(sample)
        if odd := self._tensors.keys() ^ theirs.keys():
            raise Unsupported(f"only one of the model's dynamic and static caches has {min(map(str, odd))}")
        for place, held in self._tensors.items():
            axes = [axis for axis, (a, b) in enumerate(zip(held.shape, theirs[place].shape, strict=True)) if a != b]
            if len(held) != self.rows or len(axes) > 1:
                raise Unsupported(f"the cache's {place} is neither a state of each sequence nor a row for each token")
            if axes:
                self._token_axes[place] = axes[0]
        self._note_sizes()
        found = caches.contents(self.cache).items()
        self._counters = [held for place, held in found if place.is_counter and isinstance(held, Tensor) and held]

    @property
    def can_rewind(self) -> bool:
        """Can `store` leave out the last few steps?"""
        return all(place.path[0] in caches.KEYS_AND_VALUES for place in self._tensors)

    def misfit(self, cache: Any, length: int) -> str | None:
        """Why a stock cache of `length` tokens cannot be loaded."""
        if not caches.is_usual(cache):
            return f"the prompt leaves a {type(cache).__name__} as its cache"
        theirs = caches.tensors(cache)
        if odd := self._tensors.keys() ^ theirs.keys():
            return f"only one of the prompt and a step fills the cache's {min(map(str, odd))}"
        for place, held in self._tensors.items():
            given, shape = theirs[place], list(held.shape)
            if (axis := self._token_axes.get(place)) and axis < given.dim():
                kept = caches.tokens_kept(cache, place, given.shape[axis], length)
                shape[axis] = given.shape[axis] if caches.is_static(cache) else kept
            if (list(given.shape[1:]), given.dtype, given.device) != (shape[1:], held.dtype, held.device):
                return f"the cache's {place} has neither a fixed size nor one row for each token"
        return None

    def moved(self) -> Place | None:
        """A place where a step has put a new tensor, instead of writing to the old."""
        now = caches.tensors(self.cache)
        return next((place for place in now if now[place] is not self._tensors.get(place)), None)

    def clear(self, length: int) -> None:
        """Hold `length` tokens of zeros."""
        # A mask does not hide a NaN that an earlier sequence left.
        _torch.zero_all(list(self._tensors.values()))
        # The causal mask hides what is yet to come, so this one never changes during a call.
        self.mask.fill_(True)
        self.seek(length)

    def seek(self, length: int) -> None:
        """The next token comes after `length` others. The causal mask hides any later ones that have been written."""
        if self._counters:
            first, *others = self._counters
            _torch.copy_all(others, [first.fill_(length)] * len(others))
        if self.ring:
            self.ring.seek(length)

    def load(self, cache: Any, length: int, mask: Tensor | None) -> None:
        """Hold a stock cache's sequences of `length` tokens in the first rows, and nothing else."""
        self.clear(length)
        if mask is not None:
            self.mask[: len(mask), :length] = mask
        pairs: list[tuple[Tensor, Tensor]] = []
        for place, given in caches.tensors(cache).items():
            ring = self._outlasted_ring(place, cache)
            pairs += self._parts(place, given, cache, length, max(length - ring.size, 0) if ring else 0)
        _torch.copy_all([ours for ours, _ in pairs], [theirs for _, theirs in pairs])

    def state_saver(self, cache: Any) -> Callable[[], None] | None:
        """A function that copies the states of a fixed size to the stock cache, so that one step can be taken back.

        None if that would not be enough, or would take longer than a wait for the host.
        """
        fixed = {place: held for place, held in caches.tensors(cache).items() if place not in self._token_axes}
        others_rewind = all(place.path[0] in caches.KEYS_AND_VALUES for place in self._token_axes)
        if not others_rewind or sum(held.nbytes for held in fixed.values()) > _MOST_SAVED_BYTES:
            return None
        # Tensors of one dtype are copied in one launch.
        by_dtype: dict[torch.dtype, tuple[list[Tensor], list[Tensor]]] = {}
        for place, held in fixed.items():
            theirs, ours = by_dtype.setdefault(held.dtype, ([], []))
            theirs.append(held)
            ours.append(self._tensors[place][: len(held)])

        def save() -> None:
            for theirs, ours in by_dtype.values():
                _torch.copy_all(theirs, ours)

        return save

    def store(self, cache: Any, length: int, states_are_saved: bool = False) -> None:
        """Make the stock cache that was loaded hold the first `length` tokens, as its own steps would have."""
        for place, old in caches.tensors(cache).items():
            if states_are_saved and place not in self._token_axes:
                continue
            target, skipped = old, 0
            if (axis := self._token_axes.get(place)) and not caches.is_static(cache):
                place.put(cache, target := _resized(old, axis, caches.tokens_kept(cache, place, 0, length)))
                if self._outlasted_ring(place, cache):
                    skipped = min(old.shape[axis], length)
                    target.narrow(axis, 0, skipped).copy_(old.narrow(axis, 0, skipped))
            for ours, theirs in self._parts(place, target, cache, length, skipped):
                theirs.copy_(ours)
        caches.set_length(cache, length)

    def outlasts_rings(self, cache: Any) -> bool:
        """Does the stock cache keep tokens that a ring drops? Then `store` must run once in each window."""
        return any(self._outlasted_ring(place, cache) for place in self._token_axes)

    def _outlasted_ring(self, place: Place, cache: Any) -> rings.Ring | None:
        """The ring at a place where the stock cache keeps every token, as one that was made without a config does."""
        ring = self._ring_at(place)
        return ring if ring and not cache.layers[place.layer].is_sliding else None

    def release(self, cache: Any) -> None:
        """Free the tokens of a dynamic cache that was loaded, until `store` gives them back."""
        for place, held in () if caches.is_static(cache) else caches.tensors(cache).items():
            if axis := self._token_axes.get(place):
                place.put(cache, _resized(held, axis, 0))

    def _parts(
        self, place: Place, theirs: Tensor, cache: Any, length: int, skipped: int = 0
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Views of this state's tensor and of a stock cache's, in pairs for the same tokens, after `skipped`."""
        ours = caches.part(self._tensors[place], 0, 0, theirs.shape[0])
        if not (axis := self._token_axes.get(place)):
            yield ours, theirs
            return
        count = caches.tokens_kept(cache, place, theirs.shape[axis], length) - skipped
        theirs = caches.part(theirs, axis, skipped, count)
        ring = self._ring_at(place)
        start = ring.row_of(length - count) if ring else length - count
        first = min(count, ours.shape[axis] - start)
        yield ours.narrow(axis, start, first), caches.part(theirs, axis, 0, first)
        if first < count:
            yield ours.narrow(axis, 0, count - first), theirs.narrow(axis, first, count - first)

    def _ring_at(self, place: Place) -> rings.Ring | None:
        return (
            getattr(self.cache.layers[place.layer], "ring", None) if place.path[0] in caches.KEYS_AND_VALUES else None
        )

    def spoil_hidden_rows(self, length: int, windows: list[int | None]) -> None:
        """Put large values in the rows that the step after `length` tokens must not see."""
        for place, held in self._tensors.items():
            if place.path == ("values",):
                ring, window = self._ring_at(place), windows[place.layer] or self.capacity
                tokens = ring.tokens(self.capacity) if ring else torch.arange(self.capacity, device=held.device)
                # Not a constant, which a norm could take away again.
                large = 1000 * torch.arange(held.shape[3], device=held.device).cos()
                held.copy_(((tokens > length) | (tokens <= length - window))[:, None] * large)

    def masks(self, config: Any, inputs: Mapping[str, Any]) -> Any:
        """A step's `attention_mask`. The model makes its own masks from the padding, unless a ring reorders them."""
        if self.ring is None:
            return self.mask
        (rows, capacity), width = self.mask.shape, inputs["input_ids"].shape[1]
        masks = self._make_masks(
            config=config,
            inputs_embeds=self.mask.new_empty((rows, width, 0), dtype=self._dtype),
            attention_mask=self.mask,
            position_ids=inputs.get("position_ids"),
            token_type_ids=inputs.get("token_type_ids"),
            mm_token_type_ids=inputs.get("mm_token_type_ids"),
            is_first_iteration=False,
            **{self.keyword: self.cache},
        )
        return self.ring.reorder(masks, capacity, width)


def _resized(like: Tensor, axis: int, size: int) -> Tensor:
    return like.new_empty(*like.shape[:axis], size, *like.shape[axis + 1 :])
