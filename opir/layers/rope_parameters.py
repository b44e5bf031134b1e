"""Reading a checkpoint's rotary dictionary: `rope_scaling` in a config.json, or transformers' `rope_parameters`.

No message proposes a similar key or type. Those that look alike, such as `attn_factor` and `attention_factor`, make
different tables.
"""

import functools
import inspect
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

import attrs

from opir.errors import ArgumentError
from opir.layers.rope_scaling import KINDS, Rope, Table

log = logging.getLogger(__name__)

_OLD_TYPES = {"su": "longrope", "xdrope": "dynamic"}
_SECTIONS = ("mrope_section", "xdrope_section")
"""These share out the frequencies among the axes of an image. A token of text has one position on all of them."""
_INERT = (
    "original_max_position_embeddings",
    "max_position_embeddings",
    "finetuned",
    "attn_factor",
    "llama_4_scaling_beta",  # scales the queries, after the rotation
    "mrope_interleaved",
)
"""These stand in real files, and transformers reads none for the table of a type that does not name it."""
_INERT_BESIDE = {
    "alpha": ("factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim"),
    "mrope_section": ("interleaved",),
}
_MAY_BE_ZERO = ("mscale", "mscale_all_dim", "truncate", "partial_rotary_factor")


@attrs.frozen
class Settings:
    """All that fixes a layer's table. They are equal for arguments and dictionaries that say the same."""

    rope: Rope
    kind: str
    options: tuple[tuple[str, Any], ...]
    axes: int
    """How many positions the checkpoint gives a token of an image."""

    def tables(self) -> list[Table]:
        return KINDS[self.kind](self.rope, **dict(self.options))


def parse(
    dictionary: Mapping[str, Any] | None, head_size: int, rotary_dim: int | None, max_position: Any, base: float | None
) -> Settings:
    """The dictionary supplies a `rotary_dim` or a `base` that is None, and must agree with one that is given."""
    if not isinstance(dictionary, Mapping | None):
        raise ArgumentError(f"The rotary scaling is {dictionary!r}. Pass the dictionary from config.json, or None.")
    given = {key: value for key, value in (dictionary or {}).items() if value is not None}
    keeps_short = "long_mscale" in given and given.get("rope_type", given.get("type")) == "longrope"
    kind = _take_kind(given)
    if kind == "yarn" and "truncate" in (dictionary or {}):
        given.setdefault("truncate", False)  # transformers reads this null as false, and any other as the default
    theta = given.pop("rope_theta", base)
    if base is not None and theta != base:
        raise ArgumentError(f"The rotary dictionary has rope_theta={theta!r}, but base is {base}. Pass that as base.")
    width = _take_width(kind, given, head_size, rotary_dim)
    try:
        valid = max_position >= 1 and 0 < theta < math.inf
    except TypeError:
        valid = False
    if not valid:
        raise ArgumentError(
            f"max_position is {max_position!r} and base, or rope_theta, is {theta!r}. Both must be positive numbers."
        )
    for key in [key for beside, keys in _INERT_BESIDE.items() if beside in given for key in keys]:
        given.pop(key, None)
    sections = [given.pop(key) for key in _SECTIONS if key in given]
    if not all(isinstance(section, list | tuple) for section in sections):
        raise ArgumentError(f"The rotary dictionary has the sections {sections}. Pass a list of sizes.")
    options = _options(kind, given)
    if keeps_short and options["long_factor"] != options["short_factor"]:
        options["long_factor"] = options["short_factor"]
        if max_position > options["original_max_position_embeddings"]:
            _warn_of_short_factors()
    axes = max(map(len, sections), default=1)
    return Settings(Rope(width, max_position, theta), kind, tuple(sorted(options.items())), axes)


@functools.cache
def _warn_of_short_factors() -> None:
    log.warning(
        "With long_mscale in a 'longrope' dictionary, transformers uses short_factor at every length, and so does this "
        "table. vLLM uses long_factor past the original length. For that table, set the type to 'su'."
    )


def _take_kind(given: dict[str, Any]) -> str:
    if nested := [key for key, value in given.items() if isinstance(value, Mapping)]:
        raise ArgumentError(
            f"The rotary dictionary has settings for each type of layer: {', '.join(map(repr, nested))}. "
            "Make a rotary layer for each type, from that type's entry."
        )
    # Early checkpoints say "mrope" for no scaling, and "yarn" for what has longrope's lists.
    old = _OLD_TYPES | ({"yarn": "longrope"} if "long_factor" in given else {})
    spelled = (str(given.pop(key)) for key in ("rope_type", "type") if key in given)
    names = {old.get(name, name) for name in spelled if name != "mrope"}
    if len(names) > 1:
        raise ArgumentError(
            f"The rotary dictionary has the types {sorted(names)}. Give 'rope_type' or 'type' alone; "
            "transformers follows 'rope_type'."
        )
    kind = names.pop() if names else "default"
    if kind == "axial":
        raise ArgumentError(
            "Rotary scaling of type 'axial' turns a patch by its row and its column, which a table with one position "
            "for each token cannot express. Pass the model's own cosines and sines to ops.apply_rotary."
        )
    if kind not in KINDS:
        raise ArgumentError(
            f"The rotary dictionary has the unknown type {kind!r}. The types are: {', '.join(KINDS)}. "
            "For another, pass a table of your own to ops.rotary_embedding."
        )
    return kind


def _take_width(kind: str, given: dict[str, Any], head_size: int, rotary_dim: int | None) -> int:
    """The number of columns that the frequencies are spread over."""
    if rotary_dim is not None and (
        not isinstance(rotary_dim, int) or rotary_dim % 2 or not 0 < rotary_dim <= head_size
    ):
        raise ArgumentError(f"rotary_dim is {rotary_dim!r}. Pass an even number from 2 to the head size, {head_size}.")
    share = None if kind == "proportional" else given.pop("partial_rotary_factor", None)
    if kind == "proportional":
        width, cause = head_size, "the type 'proportional', whose table spans the head"
    elif "rope_dim" in given:  # vLLM's, where it overrides the share
        width = int(_checked("rope_dim", given.pop("rope_dim"), int))
        cause = f"rope_dim={width}"
    elif share is not None:
        width = int(head_size * _checked("partial_rotary_factor", share, float))
        cause = f"partial_rotary_factor={share}"
    else:
        width, cause = rotary_dim or head_size, "no partial_rotary_factor"
    columns = width + width % 2
    if not 0 < columns <= head_size:
        raise ArgumentError(
            f"The rotary dictionary has {cause}, which turns {columns} columns. A head of {head_size} can turn an even "
            "number from 2 to its size."
        )
    if rotary_dim not in (None, columns):
        raise ArgumentError(
            f"The rotary dictionary has {cause}, but rotary_dim is {rotary_dim}. Pass rotary_dim={columns} if "
            f"{head_size} is the config's whole head. If it is only the part that turns, add 'rope_dim': {head_size}."
        )
    return width


def _options(kind: str, given: dict[str, Any]) -> dict[str, Any]:
    _, *parameters = inspect.signature(KINDS[kind]).parameters.values()
    known = {parameter.name: parameter for parameter in parameters}
    options = {key: value for key, value in given.items() if key in known or key not in _INERT}
    for key, value in options.items():
        if key not in known:
            raise ArgumentError(
                f"Rotary scaling of type {kind!r} does not know {key!r}, which may change the table. Its keys are: "
                f"{', '.join(['rope_type', 'rope_theta', *known])}. Correct a misspelling. If the model's own code "
                "reads the key, pass that code's table to ops.rotary_embedding."
            )
        options[key] = _checked(key, value, known[key].annotation)
    for parameter in parameters:
        if parameter.default is parameter.empty and parameter.name not in given:
            raise ArgumentError(
                f"Rotary scaling of type {kind!r} needs {parameter.name!r}. "
                "If config.json has it at its top level, copy it in."
            )
    return options


def _checked(key: str, value: Any, annotation: Any) -> Any:
    is_list, takes_list = isinstance(value, list | tuple), "Sequence" in str(annotation)
    numbers = tuple(value) if is_list else (value,)
    positive = all(isinstance(n, int | float) and math.isfinite(n) and (n > 0 or key in _MAY_BE_ZERO) for n in numbers)
    if not (numbers and positive) or (not takes_list if is_list else annotation == Sequence[float]):
        wanted = "a list of positive numbers" if takes_list else "one positive number"
        raise ArgumentError(f"The rotary dictionary has {key}={value!r}. Pass {wanted}.")
    return numbers if is_list else value
