"""A results folder, which belongs to one run and to one process at a time.

    The folder holds              A run                     A run with `overwrite`
    no results                    starts in place           starts in place
    this run, unfinished          resumes                   resumes
    this run, finished            reuses its shards         replaces it
    another run                   is refused                replaces it
    a damaged `run.json`          is refused                replaces it, and keeps its files in `damaged-run-N/`
    another program's `run.json`  is refused                is refused
    a user's file in the way      is refused                is refused

To replace is to work in `.drafts/`, and move in once whole. A move that was cut short is completed before all else.
An output that the user has edited or saved over is the user's file.
"""

import json
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import filelock

from lnf_lens.digest import as_json, digest
from lnf_lens.errors import LensError
from lnf_lens.jobs.outputs import ALL_OUTPUTS, refuse_clashes, refuse_inputs, usual_outputs
from lnf_lens.jobs.record import (
    RECORD,
    SHARDS,
    DamagedRecord,
    Record,
    file_checksum,
    holds_results,
    new_record,
    packages,
    read_record,
    why_another_run,
)
from lnf_lens.jobs.replace import DRAFTS, READY, move_in
from lnf_lens.jobs.shards import Stage
from lnf_lens.jobs.store import FORMAT_VERSION, PARTIAL_FILES, check_writable, write_atomically

_LOCK = ".lock"


class RunFolder:
    """Writes a run's files, and lists them in `run.json` so that no one else's file is ever replaced."""

    def __init__(self, path: Path, record: Record) -> None:
        self.path, self._record = path, record
        for pattern in (PARTIAL_FILES, f"{SHARDS}/*/{PARTIAL_FILES}"):
            for leftover in path.glob(pattern):
                leftover.unlink()
        self.note(format_version=FORMAT_VERSION)

    @property
    def repeatable(self) -> bool:
        return not self._record["settings"].get("unrepeatable")

    def note(self, **facts: Any) -> None:
        self._record.update(facts)
        write_atomically(self.path / RECORD, json.dumps(self._record, indent=2, default=as_json).encode())

    def write(self, name: str, content: bytes | Iterable[bytes]) -> None:
        refuse_clashes(self.path, self._record, [name])
        # Listed first, and with no checksum, the file is the run's wherever a kill falls.
        self._record["checksums"].pop(name, None)
        self.note(outputs=list(dict.fromkeys([*self._record["outputs"], name])))
        write_atomically(self.path / name, content)
        self.note(checksums=self._record["checksums"] | {name: file_checksum(self.path / name)})

    def stage(self, name: str) -> Stage:
        if name not in self._record["stages"]:
            self.note(stages=[*self._record["stages"], name])
        return Stage(self.path / SHARDS / name, digest(self._record["kind"], self._record["settings"], packages()))


def check_folder(path: Path, kind: str, outputs: Sequence[str], inputs: Sequence[Path], overwrite: bool) -> None:
    """Refuse whatever would stop a run that writes `outputs`, as far as it shows without the run's settings."""
    check_writable(path)
    check_writable(path / SHARDS)
    try:
        record = _record_in(path)
    except DamagedRecord:
        if not overwrite and not (path / READY).exists():
            raise
        refuse_inputs(path, ALL_OUTPUTS, inputs)
        return
    refuse_inputs(path, [*outputs, *(record["outputs"] if record else [])], inputs)
    settled = not overwrite and not (path / READY).exists()
    if settled and record and record["kind"] != kind and holds_results(path, record):
        raise _occupied(path, f"a {record['kind']} run")
    refuse_clashes(path, record, outputs)


def check_unlocked(path: Path) -> None:
    if (path / _LOCK).exists():
        with _locked(path):
            pass


@contextmanager
def claim(
    path: Path, kind: str, settings: dict[str, Any], inputs: Sequence[Path], overwrite: bool
) -> Iterator[RunFolder]:
    """Lock `path` for the run with these settings: a new one, the same one resumed, or one that replaces another."""
    settings = json.loads(json.dumps(settings, default=as_json))
    if not settings.get("unrepeatable"):
        settings.pop("unrepeatable", None)
    check_unlocked(path)
    check_folder(path, kind, usual_outputs(kind, language="model" in settings), inputs, overwrite)
    path.mkdir(parents=True, exist_ok=True)
    with _locked(path):
        if (path / READY).exists():
            move_in(path)
        if record := _record_to_continue(path, kind, settings, overwrite):
            folder = RunFolder(path, record)
            yield folder
        else:
            with _draft(path, kind, settings) as draft:
                yield draft
            folder = RunFolder(path, read_record(path))
        folder.note(finished=True, packages=packages())


def _locked(path: Path) -> filelock.AcquireReturnProxy:
    try:
        return filelock.FileLock(path / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise LensError(f"another process is writing to {path}; wait for it, or choose another folder") from None


def _record_in(path: Path) -> Record | None:
    return read_record(path) if (path / RECORD).exists() else None


def _occupied(path: Path, cause: str) -> LensError:
    return LensError(f"{path} holds {cause}; choose another folder, or pass --overwrite to replace it")


def _record_to_continue(path: Path, kind: str, settings: dict[str, Any], overwrite: bool) -> Record | None:
    """The record under which the run works in `path` itself, or None if it has results to replace there."""
    try:
        record = _record_in(path)
    except DamagedRecord:
        if overwrite:
            return None
        raise
    # A run that stopped before it saved anything, as on a mistyped option, must not block its correction.
    if record is None or not holds_results(path, record):
        return new_record(kind, settings)
    other_run = why_another_run(record, kind, settings)
    if overwrite:
        return None if other_run or record["finished"] else record
    if other_run:
        raise _occupied(path, other_run)
    return record


@contextmanager
def _draft(path: Path, kind: str, settings: dict[str, Any]) -> Iterator[RunFolder]:
    """A folder for the run that replaces the one in `path`, which stays as it is unless this one ends well."""
    # Named from the settings, so that a mistyped command does not cost an interrupted one its shards.
    draft, record = path / DRAFTS / digest(kind, settings), new_record(kind, settings)
    # Only the shards of an earlier attempt are of use, and they are checked one by one.
    for file in draft.glob("*"):
        if file.is_file():
            file.unlink()
    try:
        yield RunFolder(draft, record)
    except BaseException:
        if not holds_results(draft, record):
            shutil.rmtree(draft, ignore_errors=True)
        raise
    # Under a damaged record, whatever is in the way is set aside.
    with suppress(DamagedRecord):
        refuse_clashes(path, _record_in(path), record["outputs"])
    draft.replace(path / READY)
    move_in(path)
