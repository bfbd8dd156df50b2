"""Turns a library's failure on a model's files into a refusal of one line."""

from collections.abc import Iterator
from contextlib import contextmanager

from lnf_lens.errors import LensError
from lnf_lens.models.devices import memory_for


@contextmanager
def refusing(problem: str, advice: str) -> Iterator[None]:
    """Raise `LensError("problem (cause); advice")` for whatever fails inside. Our own refusals pass as they are.

    No list of exception classes would do: tokenizers raises a bare `Exception`, and the hub has classes of its own.
    """
    try:
        with memory_for("the model", "free some memory, or use narrower storage or a larger device"):
            yield
    except LensError:
        raise
    except Exception as error:
        raise LensError(f"{problem} ({_cause(error)}); {advice}") from error


def _cause(error: Exception) -> str:
    first, *others = [line.strip() for line in str(error).strip().splitlines()] or [type(error).__name__]
    only_a_heading = first.endswith(":") and others
    return f"{first} {others[0]}" if only_a_heading else first
