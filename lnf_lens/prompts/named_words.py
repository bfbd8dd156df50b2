"""Named positions: from the words in a cell to the tokens of the prompt that hold them."""

import re
from dataclasses import dataclass

import numpy as np
import torch
from jaxtyping import Bool, Int
from torch import Tensor

from lnf_lens.errors import LensError
from lnf_lens.prompts.joining import UNSPACED
from lnf_lens.tables.read import Table

_SPACED_LETTER = rf"[^\W_{UNSPACED}]"


@dataclass(frozen=True)
class Text:
    """One prompt as the model gets it, and where in it lie the two parts that the user typed."""

    full: str
    prompt: str
    prompt_at: int
    reply: str
    reply_at: int

    def place(self, typed_at: int) -> int:
        """The place in `full` of a character that is counted through the prompt and then the reply's start."""
        if typed_at < len(self.prompt):
            return self.prompt_at + typed_at
        return self.reply_at + typed_at - len(self.prompt)


def position_columns(table: Table) -> dict[str, str]:
    """Each named position, and the column that holds its words."""
    names = list(table.frame.columns)
    columns = {
        name.removeprefix("position_"): name
        for name in names
        if (name == "source" or name.startswith("position_"))
        and not (name.endswith("_start") and name.removesuffix("_start") in names)
        and table.uses(name)
    }
    if clashes := sorted({"last", "all", "each"} & columns.keys()):
        reserved = clashes[0]
        raise LensError(f"{table.origin}: the position {reserved!r} is built in; rename column {columns[reserved]!r}")
    return columns


def side_texts(table: Table, prefix: str, column: str) -> list[str]:
    """A column for the prompt or, with a prefix, for the counterfactual, whose empty cells are the prompt's."""
    return [own or shared for own, shared in zip(table.texts(prefix + column), table.texts(column), strict=True)]


def mark_words(
    table: Table, prefix: str, column: str, texts: list[Text], offsets: list[Int[np.ndarray, "_pos 2"]]
) -> Bool[Tensor, " token"]:
    """The tokens that overlap each row's words. `offsets` has the characters at which each token starts and ends."""
    spans = []
    start_column = f"{prefix}{column}_start"
    cells = zip(side_texts(table, prefix, column), table.texts(start_column), strict=True)
    for row, (words, start) in enumerate(cells):
        try:
            first, end = _characters(texts[row], words, start.strip(), start_column)
        except LensError as error:
            raise table.error(row, prefix + column, str(error)) from None
        token_starts, token_ends = offsets[row].T
        overlaps = (token_starts < end) & (token_ends > first)
        if not overlaps.any():
            raise table.error(row, prefix + column, "these words have no token in the prompt")
        spans.append(overlaps)
    return torch.from_numpy(np.concatenate(spans))


def _characters(text: Text, typed: str, start: str, start_column: str) -> tuple[int, int]:
    """Where the words lie in the full text. `start` counts through the prompt and then the reply's start."""
    words = typed.strip()
    if not words:
        raise LensError("the cell is empty")
    if start:
        at = int(start) + typed.index(words) if start.isdecimal() else -1
        if at < 0 or not (text.prompt + text.reply).startswith(words, at):
            raise LensError(f"{words!r} is not at character {start} of the prompt, as {start_column!r} says")
        found = [at]
    else:
        in_reply = [len(text.prompt) + at for at in _occurrences(words, text.reply)]
        found = _occurrences(words, text.prompt) + in_reply
    if not found:
        raise LensError(f"the words {words!r} are not in the prompt")
    if len(found) > 1:
        raise LensError(f"{words!r} occurs at characters {found[:8]}; say which in a column {start_column!r}")
    first, end = text.place(found[0]), text.place(found[0] + len(words) - 1) + 1
    if text.full[first:end].replace(" ", "") != words.replace(" ", ""):
        raise LensError(f"the chat template moves or splits the words {words!r}; write the prompt out, without chat")
    return first, end


def _occurrences(words: str, text: str) -> list[int]:
    """Whole words only, except in scripts that are written without spaces."""
    before = f"(?<!{_SPACED_LETTER})" if re.match(_SPACED_LETTER, words[0]) else ""
    after = f"(?!{_SPACED_LETTER})" if re.match(_SPACED_LETTER, words[-1]) else ""
    return [match.start() for match in re.finditer(f"{before}(?={re.escape(words)}{after})", text)]
