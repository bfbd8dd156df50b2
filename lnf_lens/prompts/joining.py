"""Whether a space stands between a text and what follows it, where the user typed none.

A cell `was` after `The box` is the next word, and a cell `.` is not. Tokenizers put the space into the token, so the
wrong guess scores another token. Where both joins are plausible, as with `2+2=` and `4`, we don't guess.
"""

import re
import unicodedata
from functools import lru_cache

from lnf_lens.errors import LensError

# Thai, Lao, Tibetan, Burmese, Khmer, kana and Han, which are written without spaces between words.
UNSPACED = "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u312f\u31f0-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
_UNSPACED_LETTER = re.compile(f"[{UNSPACED}]")
# Full-width punctuation carries its own white space.
_WIDE_MARK = re.compile("[\u3001-\u303f\uff01-\uff65]")
_CLINGS = re.compile(r"[,;:!?)\]}%…”»।،؟]|\.(?!\w)|['’](s|t|d|m|re|ve|ll)\b|’(?!\w)", re.IGNORECASE)
_OPENS_A_WORD = re.compile(r"[^\W_]|[$€£¥]\d|[“¿¡]\w")
# Punctuation that ends a phrase, a closing quote, or an arrow or equals sign that has a space before it too.
_BEFORE_A_SPACE = re.compile(r'([.,;:!?)\]%…”»।،؟]|[\w.,!?]"| (=|->|=>|→))\Z')
_IN_A_NUMBER = re.compile(r"\d[.,:]?\Z")
_NUMBER_SUFFIX = re.compile(r"(st|nd|rd|th|s)\b")
_REMEMBERED = 2**14


def join(before: str, after: str, special_tokens: tuple[str, ...] = ()) -> tuple[str, str]:
    """The two texts as they stand side by side, with the space between two words on the second.

    >>> join("The box ", "was"), join("Roses are red", ".")
    (('The box', ' was'), ('Roses are red', '.'))
    """
    last_before_spaces = before.rstrip(" ")[-1:]
    ends_in_indent = not last_before_spaces or last_before_spaces.isspace()
    starts_with_break = after[0].isspace() and after[0] != " "
    if ends_in_indent or starts_with_break:
        return before, after
    if after.startswith(" "):
        return before.rstrip(" "), after
    if before.endswith(" "):
        return before.rstrip(" "), " " + after
    if _attaches(before[-1], after, special_tokens):
        return before, after
    if not before.endswith(special_tokens) and _is_next_word(before[-4:], after):
        return before, " " + after
    end, start = " ".join(before[-40:].split()[-3:]), after[:20]
    raise LensError(
        f"this could be {end + start!r} or {end + ' ' + start!r}; for the first, pass verbatim=True (--verbatim), "
        "and for the second, start the cell with a space"
    )


# The rows of a table ask these two about the same members again and again.
@lru_cache(_REMEMBERED)
def _attaches(last: str, after: str, special_tokens: tuple[str, ...]) -> bool:
    first = after[0]
    if after.startswith(special_tokens) or _CLINGS.match(after) or _is_accent(first):
        return True
    if _WIDE_MARK.match(last) or _WIDE_MARK.match(first):
        return True
    return bool(_UNSPACED_LETTER.match(last) and _UNSPACED_LETTER.match(first))


@lru_cache(_REMEMBERED)
def _is_next_word(before: str, after: str) -> bool:
    last, first = before[-1], after[0]
    if not _OPENS_A_WORD.match(after):
        return False
    if first.isdigit() and _IN_A_NUMBER.search(before):
        return False
    if last.isdigit() and _NUMBER_SUFFIX.match(after):
        return False
    if _BEFORE_A_SPACE.search(before):
        return True
    if _UNSPACED_LETTER.match(last) or _UNSPACED_LETTER.match(first):
        return False
    return last.isalnum() or _is_accent(last)


def _is_accent(character: str) -> bool:
    """Accents and vowel signs are part of the letter before them."""
    return unicodedata.category(character).startswith("M")
