"""CSV that a spreadsheet opens as text, never as formulas."""

import codecs
import csv
import re
from collections.abc import Iterable, Iterator

import pandas as pd

# A byte-order mark and then a quoted header mark our own files, so that only their apostrophes are taken off again.
OUR_OPENING = b'"'
_FORMULA = re.compile(r"'*(\s*[=+\-@]|[\t\r])")


def escape(cell: object) -> object:
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell


def unescape(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def csv_bytes(frames: pd.DataFrame | Iterable[pd.DataFrame]) -> Iterator[bytes]:
    """One CSV file, from a frame or from its successive pieces."""
    yield codecs.BOM_UTF8
    for number, frame in enumerate([frames] if isinstance(frames, pd.DataFrame) else frames):
        safe = frame.rename(columns=escape)
        for column in safe.columns:
            if not pd.api.types.is_numeric_dtype(safe[column]):
                safe[column] = safe[column].astype(object).map(escape)
        yield safe.to_csv(index=False, header=number == 0, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").encode()
