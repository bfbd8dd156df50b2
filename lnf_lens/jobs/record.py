"""`run.json`: which run a folder holds, and which of the folder's files are that run's."""

import hashlib
import json
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

from lnf_lens.digest import digest
from lnf_lens.errors import LensError
from lnf_lens.jobs.store import FORMAT_VERSION, check_version, is_damaged

RECORD = "run.json"
SHARDS = "shards"
SHARD_FILES = "[0-9]" * 6 + "*.safetensors"
SET_ASIDE = "damaged-run"
_PACKAGES = ("lnf_lens", "torch", "transformer_lens", "transformers", "numpy", "scipy", "highspy")
_FIELDS = {"format_version": int, "kind": str, "settings": dict, "outputs": list, "stages": list}

Record = dict[str, Any]


class DamagedRecord(LensError):
    """A `run.json` that does not say what its folder holds."""


@cache
def packages() -> dict[str, str]:
    """The code that computes results. Our source is hashed, since a checkout changes under one version number."""
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    source = digest([file.read_text(encoding="utf-8") for file in files])
    return {name: metadata.version(name) for name in _PACKAGES} | {"lnf_lens_source": source}


def new_record(kind: str, settings: dict[str, Any]) -> Record:
    run = {"format_version": FORMAT_VERSION, "kind": kind, "settings": settings, "packages": packages()}
    return run | {"finished": False, "outputs": [], "checksums": {}, "stages": []}


def read_record(folder: Path) -> Record:
    path = folder / RECORD
    damaged = DamagedRecord(
        f"{path} is damaged; open the saved files by name, or run again with --overwrite, which keeps them "
        f"in {SET_ASIDE}-N/"
    )
    try:
        record = json.loads(path.read_bytes())
    except OSError as error:
        raise LensError(f"{folder} holds no run that we can read: {error}") from error
    except (ValueError, RecursionError) as error:
        raise damaged from error
    if record == {}:
        raise damaged
    if not isinstance(record, dict) or not {"format_version", "stages"} & record.keys():
        raise LensError(f"{path} was not written by lnf_lens; choose another folder")
    if isinstance(record.get("format_version"), int):
        check_version(path, record)
    if not all(isinstance(record.get(name), kind) for name, kind in _FIELDS.items()):
        raise damaged
    # Format 1 has neither of these.
    record.setdefault("finished", True)
    record.setdefault("checksums", {})
    if not isinstance(record["checksums"], dict) or not all(map(_is_name, record["outputs"] + record["stages"])):
        raise damaged
    return record


def _is_name(name: Any) -> bool:
    """One name in a folder, and no path that leads out of it."""
    return isinstance(name, str) and name.isprintable() and name not in ("", "..") and Path(name).name == name


def holds_results(folder: Path, record: Record) -> bool:
    return bool(record["outputs"]) or any(folder.glob(f"{SHARDS}/*/{SHARD_FILES}"))


def file_checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def owns(folder: Path, record: Record, name: str) -> bool:
    """Whether the file is there, and as the run wrote it. One that the user has edited is the user's."""
    if name not in record["outputs"] or not (folder / name).is_file():
        return False
    written = record["checksums"].get(name)
    if written is None or written == file_checksum(folder / name):
        return True
    # Arrays carry a checksum of their own, which tells damage from a result that the user has saved over ours.
    return name.endswith(".safetensors") and is_damaged(folder / name)


def why_another_run(record: Record, kind: str, settings: dict[str, Any]) -> str | None:
    """What the record describes, unless it is the run of this kind with these settings."""
    old = record["settings"]
    if record["kind"] != kind:
        return f"a {record['kind']} run"
    if reason := settings.get("unrepeatable") or old.get("unrepeatable"):
        return f"results that cannot be matched with this run, because {reason}"
    changed = sorted(name for name in {*old, *settings} if digest(old.get(name)) != digest(settings.get(name)))
    return f"a run that differs in {', '.join(changed)}" if changed else None
