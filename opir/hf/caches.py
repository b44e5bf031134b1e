"""What transformers' own caches hold, found by looking at their layers."""

from typing import Any, NamedTuple

from torch import Tensor

from opir.hf.library import transformers

KEYS_AND_VALUES = ("keys", "values")
_CONTAINERS = (dict, list, tuple)


class Place(NamedTuple):
    """Where a cache keeps a value: an attribute of a layer, and then keys into dictionaries and lists."""

    layer: int
    path: tuple[Any, ...]

    def __str__(self) -> str:
        return f"layers[{self.layer}].{self.path[0]}" + "".join(f"[{key!r}]" for key in self.path[1:])

    @property
    def is_counter(self) -> bool:
        return "cumulative_length" in self.path[0]

    def put(self, cache: Any, value: Any) -> None:
        holder = vars(cache.layers[self.layer])
        for key in self.path[:-1]:
            holder = holder[key]
        holder[self.path[-1]] = value


def contents(cache: Any) -> dict[Place, Any]:
    """The tensors and whole numbers in the cache's layers."""
    found: dict[Place, Any] = {}
    for index, layer in enumerate(cache.layers):
        _collect(found, vars(layer), index, ())
    return found


def _collect(found: dict[Place, Any], held: Any, layer: int, path: tuple[Any, ...]) -> None:
    """As a closure, this would be a cycle that keeps the tensors until the collector runs."""
    for key, value in held.items() if isinstance(held, dict) else enumerate(held):
        if type(value) is int or isinstance(value, Tensor):
            found[Place(layer, (*path, key))] = value
        elif isinstance(value, _CONTAINERS):
            _collect(found, value, layer, (*path, key))


def tensors(cache: Any) -> dict[Place, Tensor]:
    """The cache's tensors that hold something of each sequence, which a single number does not."""
    return {place: held for place, held in contents(cache).items() if isinstance(held, Tensor) and held.dim()}


def keys_and_values(layer: Any) -> tuple[Tensor, ...]:
    """A layer's keys and values, each `[batch, heads, tokens, size]`. Empty if it holds none."""
    keys = getattr(layer, "keys", None)
    return (keys, layer.values) if isinstance(keys, Tensor) and keys.dim() == 4 else ()


def part(held: Tensor, axis: int, start: int, count: int) -> Tensor:
    """`held.narrow`, without the host time of a view where that is all of it."""
    return held if count == held.shape[axis] and not start else held.narrow(axis, start, count)


def dynamic(model: Any) -> Any:
    """The empty cache that `generate` makes by default."""
    return transformers().DynamicCache(config=model.config)


def is_usual(cache: Any) -> bool:
    return type(cache) in (transformers().DynamicCache, transformers().StaticCache)


def has_only_keys_and_values(cache: Any) -> bool:
    module = transformers().cache_utils
    names = "DynamicLayer", "DynamicSlidingWindowLayer", "StaticLayer", "StaticSlidingWindowLayer", "DummyLayer"
    return {type(layer) for layer in cache.layers} <= {getattr(module, name, None) for name in names}


def is_static(cache: Any) -> bool:
    return isinstance(cache, transformers().StaticCache)


def windows(cache: Any) -> list[int | None]:
    """How many tokens each layer of a dynamic cache shows to a step, the new one included. None for all."""
    return [getattr(layer, "sliding_window", None) for layer in cache.layers]


def length(cache: Any) -> int:
    """How many tokens the cache has had."""
    try:
        return int(cache.get_seq_length())
    except ValueError:  # in transformers 5.17, recurrent states alone keep no count
        return 0


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def room(cache: Any, windows: list[int | None]) -> int | None:
    """How many tokens a static cache takes before it is full, or drops one that a layer's window still shows."""
    sizes = [getattr(layer, "max_cache_len", None) for layer in cache.layers]
    pairs = zip(sizes, windows, strict=False)
    return min((size for size, window in pairs if size is not None and size != window), default=None)


def check_room(cache: Any, length: int) -> None:
    """Raise what a full static layer raises on the CPU. On a GPU its failed assertion would end all use of CUDA."""
    for layer in cache.layers if is_static(cache) else ():
        if (size := getattr(layer, "max_cache_len", length)) < length and not layer.is_sliding:
            error = IndexError(f"index_copy_(): index {size} is out of bounds for dimension 2 with size {size}")
            error.add_note(f"The StaticCache has room for {size} tokens. Give it a larger max_cache_len.")
            raise error


def tokens_kept(cache: Any, place: Place, room: int, length: int) -> int:
    """How many of `length` tokens the cache keeps in a tensor that has `room` rows. They are the last, in order."""
    if is_static(cache):
        return min(length, room)
    window = getattr(cache.layers[place.layer], "sliding_window", None)
    return min(length, window - 1) if window and place.path[0] in KEYS_AND_VALUES else length


def set_length(cache: Any, length: int) -> None:
    """Set the counters of a cache that has had a prompt. One that stands at zero is not in use."""
    for place, counter in contents(cache).items():
        if place.is_counter and counter:
            if isinstance(counter, Tensor):
                # A static sliding layer's own counter says which row comes next, and stops at the last.
                most = getattr(cache.layers[place.layer], "max_cache_len", length)
                if place.path[0] != "cumulative_length":
                    counter.fill_(length)
                elif getattr(cache.layers[place.layer], "cumulative_length_int", 0) <= most:
                    counter.fill_(min(length, most))
            else:
                place.put(cache, length)


def foreign_layer(cache: Any) -> str | None:
    """The name of a layer's class that a model brings along. What it does with old tokens, no short trial shows."""
    module = transformers().cache_utils.__name__
    return next((type(layer).__name__ for layer in cache.layers if type(layer).__module__ != module), None)


def classes(cache: Any) -> list[type]:
    """The classes of a dynamic cache, of its layers and of their static twins, with their bases."""
    module = transformers().cache_utils
    kinds = {module.DynamicLayer, *map(type, cache.layers)}
    names = [name for name, kind in module.DYNAMIC_LAYER_TYPE_MAPPING.items() if kind in kinds]
    twins = filter(None, map(module.STATIC_LAYER_TYPE_MAPPING.get, names))
    found = (module.DynamicCache, module.StaticCache, *kinds, *twins)
    return list(dict.fromkeys(base for kind in found for base in kind.__mro__[:-1]))
