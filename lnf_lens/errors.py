"""The one exception that bad input raises."""

from collections.abc import Iterable
from numbers import Integral


class LensError(ValueError):
    """Input that we can't work with. The message is one line that names the cause."""


def check_choice(what: str, value: object, choices: Iterable[object]) -> None:
    known = list(choices)
    if value not in known:
        raise LensError(f"unknown {what} {value!r}; choose from {', '.join(map(str, known))}")


def check_range(what: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        shown = int(value) if isinstance(value, Integral) else repr(value)
        raise LensError(f"{what} must be a whole number from {least:,} to {most:,}, not {shown}")
