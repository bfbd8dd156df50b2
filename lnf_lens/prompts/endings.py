"""Answers and foils as rows of tokens. A row holds one ending, or the members of a set, one after another.

" Paris"                  [6342, NO_TOKEN,    NO_TOKEN, NO_TOKEN]
[" Ann", " the nurse"]    [5506, NEXT_MEMBER, 262,      15849   ]
"""

from collections.abc import Sequence
from itertools import groupby

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from lnf_lens import limits
from lnf_lens.errors import LensError

NO_TOKEN = -1
NEXT_MEMBER = -2


def members(tokens: list[int]) -> list[list[int]]:
    """The tokens of each member in one row of `Prompts.answers` or `Prompts.foils`.

    >>> members([5506, NEXT_MEMBER, 262, 15849, NO_TOKEN])
    [[5506], [262, 15849]]
    """
    runs = groupby(tokens, key=lambda token: token >= 0)
    return [list(run) for is_member, run in runs if is_member]


def as_rows(sets: Sequence[Sequence[Sequence[int]]]) -> Int[Tensor, "example token"]:
    """The reverse of `members`, for every example at once."""
    rows = [_one_after_another(each) for each in sets]
    longest = max(map(len, rows))
    if len(rows) * longest > limits.ANSWER_TOKENS:
        raise LensError(
            f"{len(rows):,} rows with answers or foils of up to {longest:,} tokens pass the limit of "
            f"{limits.ANSWER_TOKENS:,}; give the rows with the largest sets a table of their own"
        )
    table = np.full((len(rows), longest), NO_TOKEN)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(table)


def _one_after_another(endings: Sequence[Sequence[int]]) -> list[int]:
    row: list[int] = []
    for tokens in endings:
        row += [*tokens, NEXT_MEMBER]
    return row[:-1]


def trimmed(rows: Int[Tensor, "example token"]) -> Int[Tensor, "example kept"]:
    """Without the columns that hold only padding."""
    longest = int((rows != NO_TOKEN).sum(1).max())
    return rows[:, :longest]
