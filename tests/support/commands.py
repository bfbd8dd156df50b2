"""Running `lnf-lens`, and reading what it writes."""

from pathlib import Path

import pandas as pd
import pytest

from lnf_lens.cli import main

ROOT = Path(__file__).parents[2]


def run(*arguments):
    """The command's exit status."""
    with pytest.raises(SystemExit) as stopped:
        main([str(argument) for argument in arguments])
    return stopped.value.code or 0


def read_csv(path, **options):
    return pd.read_csv(path, encoding="utf-8-sig", **options)


def snapshot(folder):
    """Every file's identity, which changes if it is written again."""
    files = (path for path in Path(folder).rglob("[!.]*") if path.is_file())
    return {path: (path.stat().st_ino, path.stat().st_mtime_ns) for path in files}
