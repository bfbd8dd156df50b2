"""Files that are either whole or absent, and arrays saved with a kind, a format version and a checksum."""

import json
import os
import tempfile
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from lnf_lens.digest import as_json, digest
from lnf_lens.errors import LensError
from lnf_lens.paths import expanded

FORMAT_VERSION = 2
# The names that `write_atomically` leaves behind when it is killed.
PARTIAL_FILES = f".*.{'[0-9a-f]' * 32}.partial"

Arrays = dict[str, np.ndarray]


class DamagedFile(LensError):
    """A safetensors file that is cut short, or whose content does not match its checksum."""


def check_writable(folder: Path) -> None:
    """Refuse a folder that can be neither written nor made. Nothing is left behind."""
    nearest = next(place for place in (folder, *folder.parents) if os.path.lexists(place))
    if not nearest.is_dir():
        raise LensError(f"{nearest} is not a folder; choose another place for the results")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise LensError(f"cannot write in {nearest} ({error.strerror}); choose another place") from error


def check_file_name(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise LensError(f"{path} is {'a folder' if path.is_dir() else 'not an ordinary file'}; give a file's name")


def write_atomically(path: str | Path, content: bytes | Iterable[bytes]) -> None:
    """Write beside `path` and then rename, so that a crash leaves the old file or the new one."""
    path = expanded(path)
    check_file_name(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with partial.open("wb") as file:
            file.writelines([content] if isinstance(content, bytes) else content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def encode_arrays(kind: str, arrays: Arrays, details: Any = None) -> bytes:
    """A safetensors file. `details` is JSON, kept as a tensor because the header's size is capped."""
    tensors = {name: np.ascontiguousarray(array) for name, array in arrays.items()}
    tensors["details"] = np.frombuffer(json.dumps(details, default=_label).encode(), dtype=np.uint8)
    header = {"kind": kind, "format_version": FORMAT_VERSION, "checksum": _checksum(kind, tensors)}
    return safetensors.numpy.save(tensors, {"lnf_lens": json.dumps(header)})


def _label(value: Any) -> Any:
    """A user's column may hold any object. One with no JSON form is kept as its text, as in the CSV."""
    try:
        return as_json(value)
    except LensError:
        return str(value)


def _checksum(kind: str, tensors: Arrays) -> str:
    names = sorted(tensors)
    return digest(kind, names, *(tensors[name] for name in names))


def _header(path: Path) -> dict[str, Any]:
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = dict(json.loads((file.metadata() or {}).get("lnf_lens", "{}")))
    except OSError as error:
        raise LensError(f"cannot read {path}: {error}") from error
    except (ValueError, TypeError, safetensors.SafetensorError) as error:
        raise DamagedFile(f"cannot read {path}: {error}") from error
    if header:
        check_version(path, header)
    return header


def saved_kind(path: str | Path) -> str:
    """What a file holds, or "" for a safetensors file that is not ours."""
    return _header(expanded(path)).get("kind", "")


def load_arrays(path: str | Path, kind: str) -> tuple[Arrays, Any]:
    """The arrays and details that `encode_arrays` was given. Format 1 has no checksum to hold them to."""
    path = expanded(path)
    header = _header(path)
    if header.get("kind") != kind:
        raise LensError(f"{path} does not hold saved {kind}")
    damaged = DamagedFile(f"{path} is damaged; restore it from a copy, or make the same call again to rewrite it")
    try:
        arrays = safetensors.numpy.load(path.read_bytes())
        checksum = _checksum(kind, arrays)
        details = json.loads(arrays.pop("details").tobytes())
    except (ValueError, KeyError, safetensors.SafetensorError) as error:
        raise damaged from error
    if header["format_version"] > 1 and header.get("checksum") != checksum:
        raise damaged
    return arrays, details


def is_damaged(path: Path) -> bool:
    """Whether a safetensors file is broken. One that is whole, but not ours to read, is not."""
    try:
        load_arrays(path, saved_kind(path))
    except LensError as error:
        return isinstance(error, DamagedFile)
    return False


def check_version(path: str | Path, header: dict[str, Any]) -> None:
    if header.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise LensError(
            f"{path} has format version {header.get('format_version')}, and this lnf_lens reads versions up to "
            f"{FORMAT_VERSION}; upgrade lnf_lens"
        )
