"""Paths as users type them."""

import os
from pathlib import Path


def expanded(path: str | Path) -> Path:
    """With `~` as the home folder. `Path.expanduser` would raise on `~x1`, which names no user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111
