"""The file that `opir tune` writes. It is stored data: every later release must still read version 1."""

import collections
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import attrs
import torch

from opir.errors import PriorityFileError

FORMAT_VERSION = 1
_AGAIN = "Correct it, or write a new one with `opir tune`."


@attrs.frozen
class PriorityFile:
    """Priority lists by op name, and the device that they were measured on."""

    device: str | None
    """As `device_name` gives it. None stands for any."""
    priority: Mapping[str, tuple[str, ...]]

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the file. A reader sees the old one or the new one, and never a part."""
        # One line for each op, which `indent` cannot give.
        lists = ",".join(f"\n    {json.dumps(op)}: {json.dumps(names)}" for op, names in sorted(self.priority.items()))
        fields = {
            "format_version": FORMAT_VERSION,
            "device": json.dumps(self.device),
            "priority": f"{{{lists}\n  }}" if lists else "{}",
        }
        text = "{\n" + ",\n".join(f'  "{name}": {value}' for name, value in fields.items()) + "\n}\n"
        target = writable(path)
        scratch = target.with_name(f".opir-{os.urandom(8).hex()}.tmp")
        try:
            with scratch.open("x", encoding="utf-8") as stream:
                stream.write(text)
                stream.flush()
                os.fsync(stream.fileno())
            scratch.replace(target)
        except OSError as error:
            raise PriorityFileError(f"Cannot write {path}: {error.strerror}. Choose another path.") from None
        finally:
            scratch.unlink(missing_ok=True)


def writable(path: str | os.PathLike[str]) -> Path:
    """The file that `save` would replace, behind any links."""
    target = Path(path).expanduser().resolve()
    if target.exists() and not target.is_file():
        raise PriorityFileError(f"Cannot write {path}: it is a folder or a device. Give the path of a file.")
    if not target.parent.is_dir() or not os.access(target.parent, os.W_OK):
        raise PriorityFileError(
            f"Cannot write {path}: {target.parent} is not a writable folder. Create it, or choose another path."
        )
    return target


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else device.type


def read(path: str | os.PathLike[str]) -> PriorityFile:
    """The file's contents, if it is whole and was made on a device that this machine has."""
    try:
        # Given bytes, `json` takes byte order marks and UTF-16.
        data = json.loads(Path(path).expanduser().read_bytes(), object_pairs_hook=_without_repeats)
        found = _contents(data)
        _check_device(found.device)
    except OSError as error:
        why = f"{error.strerror}. Give a file from `opir tune`, or a list of provider names."
    except PriorityFileError as error:
        why = str(error)
    except json.JSONDecodeError as error:
        place = f"{error.msg}: line {error.lineno}, column {error.colno}" if error.doc.strip() else "it is empty"
        why = f"it is damaged, or is not JSON ({place}). {_AGAIN}"
    except UnicodeDecodeError:
        why = "it is damaged, or is not text in UTF-8. Save it as UTF-8, or write a new one with `opir tune`."
    except (ValueError, RecursionError) as error:
        why = f"{error}. Give a file from `opir tune`, or a list of provider names."
    else:
        return found
    raise PriorityFileError(f"The priority file {path} cannot be used: {why}")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key, count in collections.Counter(key for key, _ in pairs).items():
        if count > 1:
            raise PriorityFileError(f'"{key}" is given {count} times. Keep one.')
    return dict(pairs)


def _contents(data: Any) -> PriorityFile:
    version: Any = data.get("format_version") if isinstance(data, dict) else None
    if type(version) not in (int, float) or version < 1:
        raise PriorityFileError(f'it needs a number as "format_version", such as {FORMAT_VERSION}. {_AGAIN}')
    if version != FORMAT_VERSION:
        raise PriorityFileError(
            f"it has format version {version}, and this opir reads version {FORMAT_VERSION}. "
            "Upgrade opir, or write a new one with `opir tune`."
        )
    if not isinstance(data.get("device", False), str | None):
        raise PriorityFileError(f'it needs a name or null as "device". {_AGAIN}')
    if not isinstance(data.get("priority"), dict):
        raise PriorityFileError(f'it needs an object as "priority", such as {{"rms_norm": ["triton"]}}. {_AGAIN}')
    for op, names in data["priority"].items():
        if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
            raise PriorityFileError(f'"{op}" is {json.dumps(names)}. Give a list, such as ["triton", "native"].')
    return PriorityFile(data["device"], {op: tuple(names) for op, names in data["priority"].items()})


def _check_device(wanted: str | None) -> None:
    if wanted in (None, "cpu"):  # asking for a GPU's name starts CUDA
        return
    here = {device_name(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}
    if wanted not in here:
        raise PriorityFileError(
            f"it was made on another device, {wanted!r}, and this machine has {', '.join(sorted(here)) or 'no GPU'}. "
            'Run `opir tune` here, or set "device" to null in the file to use it anyway.'
        )
