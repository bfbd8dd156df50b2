"""Clocks, and a process's peak memory."""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import psutil

Rows = Iterator[dict[str, Any]]


def seconds(work: Callable[[], object], repeats: int = 1) -> float:
    """The least of a few timings."""
    timings = []
    for _ in range(repeats):
        started = time.perf_counter()
        work()
        timings.append(time.perf_counter() - started)
    return min(timings)


def peak_bytes() -> int:
    """The most memory that this process has held at once."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    import resource

    unit = 1 if sys.platform == "darwin" else 1024
    return unit * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def python(*arguments: object, folder: str | Path | None = None, environment: dict[str, str] | None = None) -> str:
    """The output of a fresh interpreter."""
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True, text=True).stdout
