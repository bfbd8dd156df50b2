"""Putting a whole new run in an old one's place, in steps that a kill may cut anywhere.

The new run is made in a folder under `DRAFTS`. Renaming that folder to `READY` is the one moment at which it becomes
the result. From then on, `current` finds each of its files, and `move_in` can be repeated until all are in place.
"""

import itertools
import shutil
from contextlib import suppress
from pathlib import Path

from lnf_lens.jobs.outputs import ALL_OUTPUTS, present, refuse_clashes
from lnf_lens.jobs.record import RECORD, SET_ASIDE, SHARD_FILES, SHARDS, DamagedRecord, owns, read_record

DRAFTS = ".drafts"
READY = ".ready"


def current(path: Path) -> Path:
    """Where a run's file is, even if a replacement was cut short."""
    waiting = path.parent / READY / path.name
    return waiting if waiting.is_file() else path


def move_in(folder: Path) -> None:
    """Move the run in `READY` into `folder`. All old files go before a new one comes, so the two never mix."""
    ready = folder / READY
    if (ready / RECORD).exists():
        if (folder / RECORD).exists():
            _clear_old_run(folder)
        (ready / RECORD).replace(folder / RECORD)
    for file in sorted(path for path in ready.rglob("[!.]*") if path.is_file()):
        target = folder / file.relative_to(ready)
        if file.parent == ready:
            refuse_clashes(folder, None, [file.name])
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(file, target)
    shutil.rmtree(folder / DRAFTS, ignore_errors=True)
    shutil.rmtree(ready)


def _clear_old_run(folder: Path) -> None:
    try:
        record = read_record(folder)
    except DamagedRecord:
        _set_aside(folder)
        return
    for name in record["outputs"]:
        if owns(folder, record, name):
            (folder / name).unlink()
    for stage in record["stages"]:
        for shard in (folder / SHARDS / stage).glob(SHARD_FILES):
            shard.unlink()
        with suppress(OSError):
            (folder / SHARDS / stage).rmdir()


def _set_aside(folder: Path) -> None:
    """Nothing says which files were the old run's, so all that may be are kept, in a folder of their own."""
    places = (folder / f"{SET_ASIDE}-{number}" for number in itertools.count(1))
    aside = next(place for place in places if not place.exists())
    names = present(folder, [*ALL_OUTPUTS, *read_record(folder / READY)["outputs"]])
    stages = folder.glob(f"{SHARDS}/*-{'[0-9a-f]' * 16}")
    for path in [*(folder / name for name in names), *stages, folder / RECORD]:
        target = aside / path.relative_to(folder)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.move(path, target)
