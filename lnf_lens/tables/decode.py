"""Turns the bytes of a user's table into text."""

from pathlib import Path

import charset_normalizer

from lnf_lens.errors import LensError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Nearly any bytes decode as Windows-1252. On charset-normalizer's scale of mess, over chunks of this many bytes, the
# most accented Finnish sentences reach 0.9. Misread Greek starts just above that, and Russian and Chinese at 1.4.
_CHUNK_BYTES = 64
_MOST_MESS = 0.91


def decode(content: bytes, path: Path) -> str:
    """The text in UTF-8, UTF-16 or Windows-1252. Other Latin code pages can't be told from the last."""
    # The call's own threshold would hold UTF-8 to the limit too, and then offer it misread as Windows-1252.
    readings = charset_normalizer.from_bytes(
        content, cp_isolation=_ENCODINGS, chunk_size=_CHUNK_BYTES, threshold=100, preemptive_behaviour=False
    )
    # The first that decodes, not the likeliest: Chinese in UTF-8 can look likelier as Windows-1252.
    reading = min(readings, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if reading is None or (reading.encoding == "cp1252" and reading.chaos > _MOST_MESS):
        raise LensError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    text = str(reading)
    if "\0" in text[:2]:
        raise LensError(f"{path} starts with zero bytes, as UTF-16 without a byte-order mark does; save it as UTF-8")
    return text
