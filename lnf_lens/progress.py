"""Progress: a bar in a terminal or a notebook, and for a command whose output is a log, a line now and then."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tqdm import tqdm

_SECONDS_BETWEEN_LINES = 30


class _Log:
    """All of a command's bars share one clock, so that many short ones still give a line, and never a flood."""

    def __init__(self) -> None:
        self._started = self._last_line = time.monotonic()

    def note(self, label: str, share: float) -> None:
        now = time.monotonic()
        if now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            print(f"[{tqdm.format_interval(now - self._started)}] {label}: {share:.0%}", file=sys.stderr, flush=True)


_log: ContextVar[_Log | None] = ContextVar("log", default=None)


@contextmanager
def logging_progress() -> Iterator[None]:
    """Inside, bars that can't be drawn print lines instead."""
    token = _log.set(_Log())
    try:
        yield
    finally:
        _log.reset(token)


class _Bar(tqdm):
    label: str

    def update(self, n: float | None = 1) -> bool | None:
        if not self.disable:
            return super().update(n)
        self.n += n
        if (log := _log.get()) and self.total:
            log.note(self.label, self.n / self.total)
        return None


def progress_bar(label: str, total: float) -> tqdm:
    """A bar that appears only if the work outlasts a second, and clears itself."""
    # A notebook paints its standard error red, as if something had failed.
    in_notebook = type(sys.stdout).__module__.startswith("ipykernel")
    stream, hidden = (sys.stdout, False) if in_notebook else (sys.stderr, None)
    layout = "{desc}: {percentage:3.0f}%|{bar}| {elapsed}<{remaining}"
    bar = _Bar(desc=label, total=total, file=stream, disable=hidden, delay=1, leave=False, bar_format=layout)
    bar.label = label
    return bar
