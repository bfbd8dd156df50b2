"""Files that are either whole or absent, and arrays saved with a kind and a format version."""

import json
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from lnf_lens.errors import LensError

FORMAT_VERSION = 1
PARTIAL_SUFFIX = ".partial"

Arrays = dict[str, np.ndarray]


def write_atomically(path: str | Path, content: bytes | Iterable[bytes]) -> None:
    """Write beside `path` and then rename, so that a crash leaves the old file or the new one."""
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL_SUFFIX}")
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
    tensors["details"] = np.frombuffer(json.dumps(details, default=str).encode(), dtype=np.uint8)
    return safetensors.numpy.save(tensors, {"lnf_lens": json.dumps({"kind": kind, "format_version": FORMAT_VERSION})})


def saved_kind(path: str | Path) -> str:
    """What a file holds, or "" for a safetensors file that is not ours."""
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads((file.metadata() or {}).get("lnf_lens", "{}"))
    except (OSError, safetensors.SafetensorError) as error:
        raise LensError(f"cannot read {path}: {error}") from error
    if header:
        check_version(path, header)
    return header.get("kind", "")


def load_arrays(path: str | Path, kind: str) -> tuple[Arrays, Any]:
    if saved_kind(path) != kind:
        raise LensError(f"{path} does not hold saved {kind}")
    arrays = safetensors.numpy.load(Path(path).read_bytes())
    return arrays, json.loads(arrays.pop("details").tobytes())


def check_version(path: str | Path, header: dict[str, Any]) -> None:
    if header.get("format_version") != FORMAT_VERSION:
        raise LensError(
            f"{path} has format version {header.get('format_version')}, and this lnf_lens reads version "
            f"{FORMAT_VERSION}; upgrade lnf_lens"
        )
