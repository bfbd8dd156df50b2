"""Turns the bytes of a user's table into text."""

from pathlib import Path

import charset_normalizer

from lnf_lens.errors import LensError

_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
# Nearly any bytes decode as Windows-1252. On charset-normalizer's scale of mess, Finnish reaches 0.3, and Russian or
# Chinese that is misread this way passes 1.
_MOST_MESS = 0.5


def decode(content: bytes, path: Path) -> str:
    # The first that decodes, not the likeliest: Chinese in UTF-8 can look likelier as Windows-1252.
    decoded = charset_normalizer.from_bytes(content, cp_isolation=_ENCODINGS, threshold=100, preemptive_behaviour=False)
    text = min(decoded, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if text is None or (text.encoding == "cp1252" and text.chaos > _MOST_MESS):
        raise LensError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252; save it as UTF-8")
    return str(text)
