"""How opir compiles."""

import enum
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import attrs

from opir.dispatch import priority
from opir.dispatch.priority_file import PriorityFile
from opir.dispatch.state import UNSET, Priorities, stack
from opir.errors import ArgumentError
from opir.lowering.extra import checked_passes
from opir.lowering.rewrite import Pass


class CompilationMode(enum.Enum):
    """Whether a model is compiled."""

    NONE = enum.auto()
    """Run eagerly."""
    COMPILE = enum.auto()


class CUDAGraphMode(enum.Enum):
    """How much of a call each CUDA graph holds."""

    NONE = enum.auto()
    PIECEWISE = enum.auto()
    """A graph for each piece between the splitting ops, which run eagerly."""
    FULL = enum.auto()
    """One graph for the whole call."""


def checked_type(owner: str, name: str, given: Any, kind: type) -> None:
    if not isinstance(given, kind):
        members = f": {', '.join(kind.__members__)}" if issubclass(kind, enum.Enum) else ""
        raise ArgumentError(f"{owner}: {name} is {given!r}. Pass a {kind.__name__}{members}.")


def _typed(default: Any) -> Any:
    """A field that keeps the type of its default."""

    def check(config: Any, field: "attrs.Attribute[Any]", given: Any) -> None:
        checked_type(type(config).__name__, field.name, given, type(default))

    return attrs.field(default=default, validator=check)


def _checked_limit(given: int | None) -> int | None:
    if given is not None and (type(given) is not int or given < 0):
        raise ArgumentError(f"PassConfig: max_rewrites is {given!r}. Pass a whole number from 0 up, or None.")
    return given


@attrs.frozen
class PassConfig:
    """Which passes run before lowering."""

    enable_lifting: bool = _typed(True)
    enable_fusion: bool = _typed(True)
    enable_noop: bool = _typed(True)
    """Removing views that change nothing, and the splits and scatters that in-place writes leave."""
    max_rewrites: int | None = attrs.field(default=None, converter=_checked_limit)
    """Stop rewriting each graph after so many, over all passes. None leaves it to `OPIR_MAX_REWRITES`."""
    extra_passes: tuple[Pass, ...] = attrs.field(default=(), converter=checked_passes, hash=False)
    """Your own passes. They run in this order, after lifting and before fusion."""

    def __getstate__(self) -> dict[str, Any]:
        return attrs.asdict(self, recurse=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A model that an earlier release pickled lacks the newer fields, which get their defaults."""
        self.__init__(**state)  # type: ignore[misc]


def rewrite_limit(config: PassConfig) -> int | None:
    text = os.environ.get("OPIR_MAX_REWRITES", "").strip()
    if config.max_rewrites is not None or not text:
        return config.max_rewrites
    if not text.isdecimal():
        raise ArgumentError(f"OPIR_MAX_REWRITES is {text!r}. Set it to a whole number from 0 up, or unset it.")
    return int(text)


def _checked_priority(
    given: Sequence[str] | Mapping[str, Sequence[str]] | PriorityFile | str | os.PathLike[str] | None,
) -> Any:
    if isinstance(given, str | os.PathLike):
        return priority.load(given)
    if isinstance(given, PriorityFile):
        return PriorityFile(given.device, _checked_priority(given.priority))
    if isinstance(given, Mapping):
        return {name: priority.provider_list(providers, name) for name, providers in given.items()}
    return None if given is None else priority.provider_list(given)


def _op_list(given: Iterable[Any]) -> tuple[Any, ...]:
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise ArgumentError(f"splitting_ops is {given!r}. Pass a list, such as ['my_engine::attention'].")
    return tuple(given)


def checked_sizes(given: Iterable[int]) -> tuple[int, ...]:
    sizes = tuple(given) if isinstance(given, Iterable) else (None,)
    if not all(isinstance(size, int) and size > 0 for size in sizes):
        raise ArgumentError(
            f"The capture sizes are {given!r}. Pass a list of positive token counts, such as [1, 2, 4]."
        )
    return tuple(sorted(set(sizes)))  # type: ignore[arg-type]


def _folder(given: str | os.PathLike[str] | None) -> Path | None:
    if not isinstance(given, str | os.PathLike | None) or "\0" in str(given):
        raise ArgumentError(f"{given!r} is not a folder. Pass a path, or None.")
    return Path(given).expanduser().absolute() if given else None


@attrs.frozen
class CompilationConfig:
    """All the settings of a compile."""

    mode: CompilationMode = _typed(CompilationMode.COMPILE)
    priority: Any = attrs.field(default=None, converter=_checked_priority, hash=False)
    """A list of providers for all ops, a mapping from op names to lists, or what `opir.tune` returned or saved.

    A `set_priority` block overrides it.
    """
    pass_config: PassConfig = _typed(PassConfig())
    splitting_ops: tuple[Any, ...] = attrs.field(default=(), converter=_op_list)
    """Torch ops, or their names as `namespace::name`. They run eagerly, between compiled pieces."""
    cudagraph_mode: CUDAGraphMode = _typed(CUDAGraphMode.NONE)
    cudagraph_capture_sizes: tuple[int, ...] = attrs.field(default=(), converter=checked_sizes)
    """The token counts to capture, each at its first call. Empty captures every one that comes."""
    use_inductor_graph_partition: bool = _typed(False)
    """Compile the graph whole, and let Inductor cut it at the splitting ops."""
    check_guards: bool = _typed(True)
    """False makes a decorated module blind to changes in attributes and globals after its first call."""
    cache_dir: Path | None = attrs.field(default=None, converter=_folder)
    cudagraph_padding: bool = _typed(False)
    """Pad other token counts with zeros, up to the next capture size."""
    cudagraph_borrow_outputs: bool = _typed(False)
    """Return a graph's own output buffers, which the next replay on the device overwrites, in place of copies."""
    dump_dir: Path | None = attrs.field(default=None, converter=_folder)
    """Where to write each lowered graph and its report, named after the model tag."""


def priorities_of(config: CompilationConfig) -> Priorities:
    if config.priority is None:
        return UNSET
    lists = config.priority.priority if isinstance(config.priority, PriorityFile) else config.priority
    return stack(priority.make_layer(None, lists) if isinstance(lists, Mapping) else priority.make_layer(lists, {}))


def tuned_on(config: CompilationConfig) -> str | None:
    """The device of the priority file in force, if there is one."""
    return config.priority.device if isinstance(config.priority, PriorityFile) else priority.environment_device()


def checked_config(config: CompilationConfig | None) -> CompilationConfig:
    if not isinstance(config, CompilationConfig | None):
        raise ArgumentError(f"config is {config!r}. Pass an opir.CompilationConfig, or None.")
    return config or CompilationConfig()
