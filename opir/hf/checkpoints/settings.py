"""A `quantization_config`, whose values are checked as they are read."""

import json
import re
from collections.abc import Mapping
from typing import Any

from opir.errors import CheckpointError

REQUIRED: Any = object()


class Settings:
    """One JSON object of a config. A null counts as absent."""

    def __init__(self, values: Any, file: str, path: str = "quantization_config") -> None:
        if not isinstance(values, Mapping):
            raise CheckpointError(f"{file}: {path} is {values!r}. opir supports a JSON object there.")
        self.values, self.file, self.path = values, file, path

    def refusal(self, key: str, supported: str) -> CheckpointError:
        found = "missing" if self.values.get(key) is None else json.dumps(self.values[key], default=str)
        return CheckpointError(f"{self.file}: {self.path}.{key} is {found}. opir supports {supported}.")

    def get(self, key: str, default: Any = None) -> Any:
        return default if self.values.get(key) is None else self.values[key]

    def choice(self, key: str, supported: tuple[Any, ...], default: Any = REQUIRED) -> Any:
        value = self.get(key, default)
        value = value.lower() if isinstance(value, str) else value
        if not any(isinstance(value, type(known)) and value == known for known in supported):
            raise self.refusal(key, ", ".join(map(json.dumps, supported)))
        return value

    def flag(self, key: str, default: bool) -> bool:
        return self.choice(key, (True, False), default)

    def group_size(self) -> int | None:
        """How many inputs share a scale. None for a whole row."""
        size = self.get("group_size")
        if type(size) is not int or (size != -1 and (size < 1 or size % 2)):
            raise self.refusal("group_size", "a positive even number, or -1 for a whole row")
        return None if size == -1 else size

    def block(self, key: str) -> dict[str, Any]:
        sizes = self.get(key)
        if isinstance(sizes, str) and re.fullmatch(r"\d+x\d+", sizes):
            sizes = list(map(int, sizes.split("x")))
        if not isinstance(sizes, list | tuple) or len(sizes) != 2 or not all(type(n) is int and n > 0 for n in sizes):
            raise self.refusal(key, "two positive sizes, such as [128, 128]")
        return {"group_rows": sizes[0], "group_size": sizes[1]}

    def names(self, key: str) -> list[str]:
        names = self.get(key, [])
        if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
            raise self.refusal(key, "a list of names")
        return list(names)

    def pattern(self, key: str, text: str) -> re.Pattern[str]:
        try:
            return re.compile(text)
        except re.error as error:
            raise self.refusal(key, f"regular expressions there, and {text!r} is none: {error}") from error

    def within(self, key: str) -> "Settings":
        return Settings(self.get(key, {}), self.file, f"{self.path}.{key}")

    def absent(self, key: str) -> None:
        if self.get(key):
            raise self.refusal(key, "only checkpoints without that")
