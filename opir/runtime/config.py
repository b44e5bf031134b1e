"""How opir compiles."""

from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from opir.errors import ArgumentError
from opir.ir import priority
from opir.ir.state import UNSET, Priorities, stack


def _instance_of(kind: type) -> Any:
    def check(config: Any, field: "attrs.Attribute[Any]", given: Any) -> None:
        if not isinstance(given, kind):
            raise ArgumentError(f"{type(config).__name__}: {field.name} is {given!r}. Pass a {kind.__name__}.")

    return check


def _flag(default: bool) -> Any:
    return attrs.field(default=default, validator=_instance_of(bool))


@attrs.frozen
class PassConfig:
    """Which passes run before lowering."""

    enable_lifting: bool = _flag(True)
    enable_fusion: bool = _flag(True)
    enable_noop: bool = _flag(True)
    """Removing views that change nothing, and the splits and scatters that in-place writes leave."""


def _checked_priority(given: Sequence[str] | Mapping[str, Sequence[str]] | None) -> Any:
    if isinstance(given, Mapping):
        return {name: priority.provider_list(providers, name) for name, providers in given.items()}
    return None if given is None else priority.provider_list(given)


@attrs.frozen(kw_only=True)
class CompilationConfig:
    priority: Any = attrs.field(default=None, converter=_checked_priority, hash=False)
    """A list of providers for all ops, or a mapping from op names to lists. A `set_priority` block overrides it."""
    pass_config: PassConfig = attrs.field(default=PassConfig(), validator=_instance_of(PassConfig))


def priorities_of(config: CompilationConfig) -> Priorities:
    if config.priority is None:
        return UNSET
    per_op = isinstance(config.priority, Mapping)
    return stack(priority.make_layer(None if per_op else config.priority, config.priority if per_op else {}))


def checked_config(config: CompilationConfig | None) -> CompilationConfig:
    if not isinstance(config, CompilationConfig | None):
        raise ArgumentError(f"config is {config!r}. Pass an opir.CompilationConfig, or None.")
    return config or CompilationConfig()
