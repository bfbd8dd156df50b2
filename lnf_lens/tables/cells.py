"""What one cell holds: text, or a list that must never be taken for text."""

import ast
import re
import warnings

from pandas.api.types import is_list_like

from lnf_lens.errors import LensError

_SURROGATE = re.compile("[\ud800-\udfff]")
_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
_NUMBER = r"-?[0-9]++(?:\.[0-9]++)?"
# Python puts commas between the items, and NumPy only spaces. One number in brackets is a citation as often as a list.
_WRITTEN_WORDS = re.compile(rf"[\[{{]\s*(?:{_QUOTED}[,\s]*+)++[\]}}]|\((?:{_QUOTED},\s*+)++{_QUOTED}?\)")
_WRITTEN_NUMBERS = re.compile(rf"\[\s*{_NUMBER}(?:[,\s]++{_NUMBER})++\s*\]")


def as_text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else str(cell)


def list_items(cell: object) -> list[str] | None:
    """The items of a list, tuple, set or array, or of text that spells one as pandas writes it. Otherwise None.

    >>> list_items("[' Ann', ' her']"), list_items("[MASK]"), list_items("[1]")
    ([' Ann', ' her'], None, None)
    """
    if not isinstance(cell, str):
        return [as_text(item) for item in cell] if is_list_like(cell) else None  # type: ignore[attr-defined]
    if _WRITTEN_NUMBERS.fullmatch(cell):
        return re.findall(_NUMBER, cell)
    if not _WRITTEN_WORDS.fullmatch(cell):
        return None
    # Item by item, so that nothing nests and NumPy's neighbouring strings don't run together.
    try:
        with warnings.catch_warnings(action="ignore"):
            return [ast.literal_eval(item) for item in re.findall(_QUOTED, cell)]
    except (SyntaxError, ValueError):
        return None


def check_characters(text: str, place: str) -> None:
    """Half of a surrogate pair is no character: it can be neither tokenised nor saved."""
    if half := _SURROGATE.search(text):
        raise LensError(f"{place}: {half[0]!r} is half of a character (a lone surrogate); retype it or remove it")
