"""What one cell holds: text, or a list that must never be taken for text."""

import ast
import re
import warnings
from collections.abc import Set
from numbers import Real

import pandas as pd
from pandas.api.types import is_list_like

from lnf_lens.errors import LensError

_SURROGATE = re.compile("[\ud800-\udfff]")
_QUOTED = r"""(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")"""
_NUMBER = r"-?[0-9]++(?:\.[0-9]++)?"
# A missing item, or the dots that NumPy writes for the middle of a long array.
_ABSENT = r"None|nan|\.\.\."
_VALUE = rf"{_QUOTED}|{_NUMBER}\.?|{_ABSENT}"
# A list of NumPy's scalars is written as [np.int64(44), np.int64(45)].
_ITEM = re.compile(rf"np\.\w++\((?P<wrapped>{_VALUE})\)|(?P<bare>{_VALUE})")
_ANY_ITEM = rf"(?:np\.\w++\((?:{_VALUE})\)|{_VALUE})"
# Python puts commas between the items, and NumPy only spaces.
_WRITTEN_LIST = re.compile(rf"\[\s*+(?:{_ANY_ITEM}(?:[,\s]++|(?=\])))*+\]")
_WRITTEN_SET = re.compile(rf"\{{\s*(?:{_QUOTED}[,\s]*+)++\}}")
_WRITTEN_TUPLE = re.compile(rf"\((?:{_QUOTED},\s*+)++{_QUOTED}?\)")
# Text as often as a list: a citation, a gap in a quotation, or a box to tick.
_MAY_BE_TEXT = re.compile(rf"\[\s*+(?:{_NUMBER}\.?|{_ABSENT})?\s*+\]")


def as_text(cell: object) -> str:
    if isinstance(cell, float) and cell.is_integer():
        return str(int(cell))
    return "" if cell is None else str(cell)


def list_items(cell: object, among_lists: bool = False) -> list[str] | None:
    """The items of a list, tuple, set or array, or of text that spells one as pandas writes it. Otherwise None.

    An item that is missing, or is neither text nor a number, is "". A set's items are sorted, since it has no order.
    `[1]` and `[]` are text, unless they stand `among_lists`.

    >>> list_items("[' Ann', ' her']"), list_items("[MASK]"), list_items("[1]"), list_items("[1]", among_lists=True)
    ([' Ann', ' her'], None, None, ['1'])
    """
    if isinstance(cell, str):
        return _written_items(cell, among_lists) if cell.startswith(("[", "{", "(")) else None
    if not is_list_like(cell):
        return None
    items = [_item_text(item) for item in cell]  # type: ignore[attr-defined]
    return sorted(items) if isinstance(cell, Set) else items


def _item_text(item: object) -> str:
    is_text_or_number = isinstance(item, str | Real) and not pd.isna(item)
    return as_text(item) if is_text_or_number else ""


def _written_items(text: str, among_lists: bool) -> list[str] | None:
    is_set = _WRITTEN_SET.fullmatch(text)
    if not (is_set or _WRITTEN_LIST.fullmatch(text) or _WRITTEN_TUPLE.fullmatch(text)):
        return None
    if _MAY_BE_TEXT.fullmatch(text) and not among_lists:
        return None
    # Item by item, so that nothing nests and NumPy's neighbouring strings don't run together.
    try:
        with warnings.catch_warnings(action="ignore"):
            items = [_written_item(item["wrapped"] or item["bare"]) for item in _ITEM.finditer(text)]
    except SyntaxError, ValueError:
        return None
    return sorted(items) if is_set else items


def _written_item(written: str) -> str:
    if written.startswith(("'", '"')):
        return ast.literal_eval(written) if "\\" in written else written[1:-1]
    if written in ("None", "nan", "..."):
        return ""
    # As `as_text` does for a whole number in a column of floats.
    return written.removesuffix(".0").removesuffix(".")


def check_characters(text: str, place: str) -> None:
    """Half of a surrogate pair is no character: it can be neither tokenised nor saved."""
    if half := _SURROGATE.search(text):
        raise LensError(f"{place}: {half[0]!r} is half of a character (a lone surrogate); retype it or remove it")
