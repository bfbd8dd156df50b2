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

# How the second text starts.
# `,`  `.`  `'s`  `n't`, but not `.com` or `!=`
_CLINGS = re.compile(r"(?![!:%]=)[,;:!?)\]}%…”»।،؟]|\.(?!\w)|(['’](s|t|d|m|re|ve|ll)|n['’]t)\b|’(?!\w)", re.IGNORECASE)
# `was`  `1844`  `$5`  `¿Qué`
_OPENS_A_WORD = re.compile(r"[^\W_]|[$€£¥]\d|[“¿¡]\w")
# `-5`  `(A)`, which could also go on a name, as in `COVID-19` and `P(A)`
_OPENS_A_VALUE = re.compile(r"[-−+]\d|\(\w\)")
# `!= b`
_SPACED_COMPARISON = re.compile(r"[!:%=<>]= ")
# `th`, as in `4th`
_NUMBER_SUFFIX = re.compile(r"(st|nd|rd|th|s)\b")
# `5`  `S`
_NUMBER_OR_LETTER = re.compile(r"\d|\w\b")

# How the first text ends.
# `Answer:`  `wait...`  `the boys'`  `**Answer:**`
_ENDS_A_PHRASE = re.compile(r"([,;:!?)\]%…”»।،؟]|\.\.\.|\ws['’]|(^|\s)\*\*[^*]+\*\*)\Z")
# `"no"`, if the quote is one of a pair
_QUOTE = re.compile(r'[\w.,!?]"\Z')
# `Tom &`  `x ==`  `hot ->`
_SPACED_SYMBOL = re.compile(r" ([-–—+&|>×÷→]|&&|\|\||->|=>|[-+*/!<>=:]?=)\Z")
# `2 *`  `x -`. After a word these may open something, as in `int *p` and `is -5`.
_ARITHMETIC = re.compile(r"(\d|\b\w|\)) [-*/<^]\Z")
# `The answer is`: words that never take a suffix or an argument
_LINKING_WORD = re.compile(r"\b(is|are|was|were|be|equals|to|of|at|by|than|about|and|or)\Z")
# `18`  `3.`  `1,`
_IN_A_NUMBER = re.compile(r"\d[.,:]?\Z")
# `std::`  `f(a,b,`  `www.google.`, but not `1,000,`
_TIGHT_MARKS = re.compile(r"([.,:;])(?!\d)\S*(?<!\.)\1\Z")
# `Mr.`  `U.S.`  `e.g.`
_ABBREVIATION = re.compile(r"\b(Mrs?|Ms|Dr|Prof|St|vs|etc|[^\W\d]\.[^\W\d])\.\Z")
# `the U.`
_INITIAL = re.compile(r"\b[^\W\d]\.\Z")
# `It rained.`  `(or not).`, but not `x = nn.`
_ENDS_A_SENTENCE = re.compile(r"[^\s=(+*] [^\s(=]*\.\Z")

# These patterns look no further back than this many characters.
_TAIL = 80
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
    if not before.endswith(special_tokens) and _is_next_word(before, after):
        return before, " " + after
    end, start = " ".join(before[-40:].split()[-3:]), after[:20]
    raise LensError(
        f"this could be {end + start!r} or {end + ' ' + start!r}; for the first, pass verbatim=True (--verbatim), "
        "and for the second, start the cell with a space"
    )


# The rows of a table ask about the same members again and again.
@lru_cache(_REMEMBERED)
def _attaches(last: str, after: str, special_tokens: tuple[str, ...]) -> bool:
    first = after[0]
    if after.startswith(special_tokens) or _CLINGS.match(after) or _is_accent(first):
        return True
    if _WIDE_MARK.match(last) or _WIDE_MARK.match(first):
        return True
    return bool(_UNSPACED_LETTER.match(last) and _UNSPACED_LETTER.match(first))


def _is_next_word(before: str, after: str) -> bool:
    """Whether a space is the only plausible join."""
    tail = before[-_TAIL:]
    if _SPACED_COMPARISON.match(after):
        return True
    is_value = _OPENS_A_VALUE.match(after)
    if not is_value and not _OPENS_A_WORD.match(after):
        return False
    if tail[-1].isalnum() or _is_accent(tail[-1]):
        return bool(_LINKING_WORD.search(tail)) if is_value else _are_two_words(tail[-1], after)
    if _QUOTE.search(tail):
        return before.count('"') % 2 == 0
    return _is_spaced_after_mark(tail, after)


def _are_two_words(last: str, after: str) -> bool:
    if last.isdigit() and (after[0].isdigit() or _NUMBER_SUFFIX.match(after)):
        return False
    return not (_UNSPACED_LETTER.match(last) or _UNSPACED_LETTER.match(after))


def _is_spaced_after_mark(tail: str, after: str) -> bool:
    if after[0].isdigit() and _IN_A_NUMBER.search(tail):
        # Only the prompt's own habit tells `1, 2, 3,` from `1,000,`.
        return _has_habit(tail, rf"\d{re.escape(tail[-1])}", r"\d")
    if _ARITHMETIC.search(tail):
        return True
    if _SPACED_SYMBOL.search(tail):
        may_be_a_sign = tail.endswith(" -") and _NUMBER_OR_LETTER.match(after)
        return not may_be_a_sign
    if _INITIAL.search(tail) and _NUMBER_OR_LETTER.match(after):
        return False
    if _ABBREVIATION.search(tail):
        return True
    if _TIGHT_MARKS.search(tail):
        return False
    if _ENDS_A_PHRASE.search(tail):
        return True
    # After a full stop, a small letter may go on a name, as in `import numpy.linalg`.
    starts_a_sentence = not after[0].islower() or _has_habit(tail, r"\w\.", "[a-z]")
    return starts_a_sentence and bool(_ENDS_A_SENTENCE.search(tail))


def _has_habit(text: str, left: str, right: str) -> bool:
    """Whether `text` has a space between these two patterns somewhere, and nowhere goes without."""
    return bool(re.search(f"{left} {right}", text)) and not re.search(left + right, text)


def _is_accent(character: str) -> bool:
    """Accents and vowel signs are part of the letter before them."""
    return unicodedata.category(character).startswith("M")
