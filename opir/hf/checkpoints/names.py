"""The keys of a checkpoint and the parameters of a model, between which transformers renames and stacks."""

import re
import types
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from opir.errors import CheckpointError

ONE_EXPERT = re.compile(r"(.*)\.\d+\.\w+\.weight")


def key_of(matrix: str, ending: str) -> str:
    """The key of one of a matrix's tensors. A stack of experts may have no `.weight` at the end of its name."""
    if matrix.endswith(".weight"):
        return matrix.removesuffix("weight") + ending
    return matrix + (ending.removeprefix("weight") if ending.startswith("weight") else f"_{ending}")


def matrix_of(key: str, ending: str) -> str | None:
    """The inverse, if the key has that ending."""
    if key.endswith(f".{ending}"):
        return key.removesuffix(ending) + "weight"
    suffix = key_of("", ending)
    return key.removesuffix(suffix) if key.endswith(suffix) else None


def _stacks_experts(conversion: Any) -> bool:
    steps = [(type(step).__name__, getattr(step, "dim", None)) for step in getattr(conversion, "operations", ())]
    return steps in ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


class Loaded:
    """Where transformers would put each key of a checkpoint."""

    def __init__(self, model: Any, conversions: Sequence[Any]) -> None:
        self.state, self._prefix = model.state_dict(), model.base_model_prefix
        self._modules = {name for name, _ in model.named_modules()}
        self._renamings = [found for found in conversions if not hasattr(found, "operations")]
        self._converters = [found for found in conversions if hasattr(found, "operations")]

    def target(self, key: str) -> tuple[str | None, Any]:
        """The name in the model, if there is one, and the converter that leads there, if it is more than a renaming."""
        from transformers.core_model_loading import rename_source_key

        name, pattern = rename_source_key(key, self._renamings, self._converters, self._prefix, self.state)
        if name not in self.state:
            return key if key in self.state else None, None
        return name, next((found for found in self._converters if pattern in found.source_patterns), None)

    def is_in_a_module(self, key: str) -> bool:
        """Whether the model has the module that the key names, as it has not for the parts that it leaves out."""
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(key, self._renamings, [])[0].rpartition(".")[0] in self._modules

    def matrices(self, key: str) -> list[str]:
        """All the matrices that make up the parameter that `key` belongs to, in the order of its rows."""
        name, converter = self.target(key)
        if converter is None:
            return [key]
        if not (_stacks_experts(converter) and (found := ONE_EXPERT.fullmatch(key))):
            raise CheckpointError(
                f"{key} is quantised, and transformers rearranges it to make {name}. opir supports weights that it "
                "only renames, or stacks by expert."
            )
        parts = [pattern.rpartition("*")[2].replace("\\", "").strip(".$") for pattern in converter.source_patterns]
        return [f"{found[1]}.{expert}.{part}" for expert in range(len(self.state[name])) for part in parts]


class Saved:
    """The keys that a model's parameters have in a standard checkpoint, where each expert has its own matrices."""

    def __init__(self, model: nn.Module, original: bool) -> None:
        from transformers.conversion_mapping import get_model_conversion_mapping
        from transformers.core_model_loading import PrefixChange

        usual = get_model_conversion_mapping(model, add_legacy=False)
        used = getattr(model, "_weight_conversions", None)
        if used is None:
            used = [found for found in usual if not isinstance(found, PrefixChange)]
        conversions = [*(found for found in used if not hasattr(found, "operations")), *filter(_stacks_experts, usual)]
        self._model = types.SimpleNamespace(config=model.config, _weight_conversions=conversions if original else [])

    def matrices(self, name: str, shape: Sequence[int]) -> list[str]:
        """As `Loaded.matrices`."""
        from transformers.core_model_loading import revert_weight_conversion

        keys = list(revert_weight_conversion(self._model, {name: torch.empty(shape, device="meta")}))
        # These come part by part: all the gates first.
        return keys if len(keys) == 1 else [key for expert in range(shape[0]) for key in keys[expert :: shape[0]]]
