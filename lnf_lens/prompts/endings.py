"""Answers and foils as rows of tokens. A row holds one ending, or the members of a set, one after another.

" Paris"                  [6342, NO_TOKEN,    NO_TOKEN, NO_TOKEN]
[" Ann", " the nurse"]    [5506, NEXT_MEMBER, 262,      15849   ]
"""

from itertools import groupby

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

NO_TOKEN = -1
NEXT_MEMBER = -2


def members(tokens: list[int]) -> list[list[int]]:
    """The tokens of each member in one row of `Prompts.answers` or `Prompts.foils`.

    >>> members([5506, NEXT_MEMBER, 262, 15849, NO_TOKEN])
    [[5506], [262, 15849]]
    """
    runs = groupby(tokens, key=lambda token: token >= 0)
    return [list(run) for is_member, run in runs if is_member]


def as_rows(sets: list[list[list[int]]]) -> Int[Tensor, "example token"]:
    """The reverse of `members`, for every example at once."""
    rows = [_one_after_another(each) for each in sets]
    table = np.full((len(rows), max(map(len, rows))), NO_TOKEN)
    for target, row in zip(table, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(table)


def _one_after_another(endings: list[list[int]]) -> list[int]:
    row = []
    for tokens in endings:
        row += [*tokens, NEXT_MEMBER]
    return row[:-1]


def trimmed(rows: Int[Tensor, "example token"]) -> Int[Tensor, "example kept"]:
    """Without the columns that hold only padding."""
    longest = int((rows != NO_TOKEN).sum(1).max())
    return rows[:, :longest]
