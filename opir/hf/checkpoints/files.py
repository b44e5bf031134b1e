"""A checkpoint's files, in a folder or on the hub, and the tensors in them."""

import json
import os
from pathlib import Path
from typing import Any

import attrs
import torch
from torch import Tensor

from opir.errors import CheckpointError

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I8": torch.int8,
    "U8": torch.uint8,
}


@attrs.frozen
class Entry:
    """What a file's header says of one tensor."""

    file: str
    dtype: torch.dtype | str
    """The header's own word for one that no scheme uses."""
    shape: tuple[int, ...]


class Files:
    """The safetensors files of one checkpoint. Nothing is fetched until a method asks for it."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        self.name, self.variant = name, options.get("variant")
        self.options = {key: options[key] for key in HUB_OPTIONS if options.get(key) is not None}
        self.entries: dict[str, Entry] = {}
        self.listing = name
        """The file that lists the tensors."""
        self._handles: dict[str, Any] = {}

    def find(self, file: str) -> str | None:
        return next(iter(self._find_all([file])), None)

    def _find_all(self, files: list[str]) -> list[str]:
        """The paths of those that exist. They are downloaded side by side."""
        from transformers.utils.hub import cached_files

        return cached_files(self.name, files, _raise_exceptions_for_missing_entries=False, **self.options) or []

    def open(self, explicit: str | None) -> None:
        """Read the headers into `entries`, which stays empty if the checkpoint is not in safetensors.

        `explicit` is the file to start from, if the config names one.
        """
        first = next(filter(None, map(self.find, [explicit] if explicit else listings(self.variant))), None)
        if first is None or not first.endswith((".json", ".safetensors")):
            return
        self.listing = first
        if not first.endswith(".json"):
            self._add(first)
            return
        shards = read_json(first).get("weight_map")
        if not isinstance(shards, dict) or not all(isinstance(shard, str) for shard in shards.values()):
            raise CheckpointError(f"{first} has no weight_map from tensors to files. Download it again.")
        examples = {shard: key for key, shard in shards.items()}
        paths = self._find_all(sorted(examples))
        for shard, key in examples.items():
            if (
                path := next((path for path in paths if path.endswith(os.sep + os.path.normpath(shard))), None)
            ) is None:
                raise CheckpointError(f"{first} puts {key} in {shard}, which is not there. Download it again.")
            self._add(path)

    def _add(self, path: str) -> None:
        from safetensors import SafetensorError, safe_open

        try:
            handle = self._handles[path] = safe_open(path, framework="pt")
        except SafetensorError as error:
            raise CheckpointError(f"{path} {_damage(path)} ({error}). Download or save it again.") from error
        for key in handle.keys():  # noqa: SIM118
            part = handle.get_slice(key)
            self.entries[key] = Entry(path, _DTYPES.get(part.get_dtype(), part.get_dtype()), tuple(part.get_shape()))

    def close(self) -> None:
        self._handles.clear()

    def read(self, key: str, device: torch.device) -> Tensor:
        """A copy, so that a model outlives changes to the file."""
        return self._handles[self.entries[key].file].get_tensor(key).to(device, copy=True)

    def error(self, key: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.entries[key].file if key in self.entries else self.listing}: {key} {problem}.")


def listings(variant: str | None) -> list[str]:
    """The name of a checkpoint's single file, and that of the index of its shards."""
    suffix = f".{variant}" if variant else ""
    return [f"model{suffix}.safetensors", f"model.safetensors.index{suffix}.json"]


def read_json(path: str) -> dict[str, Any]:
    try:
        found = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(found, dict):
        raise CheckpointError(f"{path} holds a {type(found).__name__}. It must hold a JSON object.")
    return found


def _damage(path: str) -> str:
    """safetensors does not say which tensor a short file ends in."""
    size = os.path.getsize(path)
    with open(path, "rb") as file:
        start = 8 + int.from_bytes(file.read(8), "little")
        try:
            header = json.loads(file.read(start - 8) if start <= size else b"")
            ends = [(start + about["data_offsets"][1], key) for key, about in header.items() if key != "__metadata__"]
            return f"is cut short in the tensor {min(pair for pair in ends if pair[0] > size)[1]}"
        except (ValueError, LookupError, TypeError, AttributeError):
            return "is cut short, or is not a safetensors file"
