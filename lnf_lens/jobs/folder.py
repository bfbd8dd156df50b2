"""A results folder, which belongs to one run and to one process at a time."""

import json
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path
from typing import Any

import filelock

from lnf_lens.errors import LensError
from lnf_lens.jobs.store import FORMAT_VERSION, PARTIAL_SUFFIX, check_version, write_atomically

RECORD = "run.json"
SHARDS = "shards"
_PACKAGES = ("lnf_lens", "torch", "transformer_lens", "transformers", "numpy", "scipy", "highspy")


def read_record(folder: str | Path) -> dict[str, Any]:
    path = Path(folder) / RECORD
    try:
        record = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise LensError(f"{folder} holds no run that we can read: {error}") from error
    if not isinstance(record, dict) or not {"kind", "format_version"} <= record.keys():
        raise LensError(f"{path} was not written by lnf_lens; choose another folder")
    check_version(path, record)
    return record


class RunFolder:
    """Writes a run's files, and lists them in `run.json` so that no one else's file is ever replaced."""

    def __init__(self, path: Path, record: dict[str, Any], overwrite: bool) -> None:
        self.path, self._record, self._overwrite = path, record, overwrite

    @property
    def repeatable(self) -> bool:
        return not self._record["settings"].get("unrepeatable")

    def note(self, **facts: Any) -> None:
        self._record.update(facts)
        write_atomically(self.path / RECORD, json.dumps(self._record, indent=2, default=str).encode())

    def write(self, name: str, content: bytes | Iterable[bytes]) -> None:
        if name not in self._record["outputs"]:
            if (self.path / name).exists() and not self._overwrite:
                raise LensError(f"{self.path / name} is not from this run; move it and run again, or pass --overwrite")
            self.note(outputs=[*self._record["outputs"], name])
        write_atomically(self.path / name, content)

    def stage(self, name: str) -> Path:
        """The folder for one stage's shards."""
        if name not in self._record["stages"]:
            self.note(stages=[*self._record["stages"], name])
        return self.path / SHARDS / name


@contextmanager
def claim(path: Path, kind: str, settings: dict[str, Any], overwrite: bool) -> Iterator[RunFolder]:
    """Lock `path` for the run with these settings: a new one, or the same one resumed."""
    path.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(path / ".lock").acquire(blocking=False)
    except filelock.Timeout:
        raise LensError(f"another process is writing to {path}; wait for it, or choose another folder") from None
    with lock:
        settings = json.loads(json.dumps(settings, default=str))
        record = _resumable_record(path, kind, settings, overwrite) or {
            "format_version": FORMAT_VERSION,
            "kind": kind,
            "settings": settings,
            "packages": {name: metadata.version(name) for name in _PACKAGES},
            "outputs": [],
            "stages": [],
        }
        for pattern in (f".*{PARTIAL_SUFFIX}", f"{SHARDS}/*/.*{PARTIAL_SUFFIX}"):
            for leftover in path.glob(pattern):
                leftover.unlink()
        folder = RunFolder(path, record, overwrite)
        folder.note()
        yield folder


def _resumable_record(path: Path, kind: str, settings: dict[str, Any], overwrite: bool) -> dict[str, Any] | None:
    if not (path / RECORD).exists():
        return None
    record = read_record(path)
    # A run that stopped before it saved anything, as on a mistyped option, must not block its correction.
    if overwrite or not (record["outputs"] or any(path.glob(f"{SHARDS}/*/*.safetensors"))):
        for name in record["outputs"]:
            (path / Path(name).name).unlink(missing_ok=True)
        for stage in record["stages"]:
            shutil.rmtree(path / SHARDS / Path(stage).name, ignore_errors=True)
        return None
    old = record["settings"]
    if reason := settings.get("unrepeatable") or old.get("unrepeatable"):
        raise LensError(
            f"{path} holds results that cannot be matched with this run, because {reason}; "
            "choose another folder, or pass --overwrite to replace them"
        )
    changed = sorted(name for name in {*old, *settings} if old.get(name) != settings.get(name))
    if record["kind"] != kind or changed:
        cause = f"a {record['kind']} run" if record["kind"] != kind else f"a run that differs in {', '.join(changed)}"
        raise LensError(f"{path} holds {cause}; choose another folder, or pass --overwrite to replace it")
    return record
