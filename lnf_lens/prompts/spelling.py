"""From tokens back to text, for people to read."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import pandas as pd


@dataclass(frozen=True)
class Spelt:
    """One example's tokens as text. `endings` has the members of its answer and of its foil, where it has them."""

    words: list[str]
    endings: dict[str, list[list[str]]]


def spell(tokens: list[int], vocabulary: Mapping[int, str]) -> list[str]:
    """A token that has no text of its own shows as its number."""
    return [vocabulary.get(token, f"<{token}>") for token in tokens]


def token_table(examples: Iterable[Spelt]) -> pd.DataFrame:
    """A row an example, with a list of tokens in each cell."""
    rows = []
    for example in examples:
        endings = {name: _set_or_only(members) for name, members in example.endings.items()}
        rows.append({"prompt": example.words, **endings})
    return pd.DataFrame(rows)


def text_table(examples: Iterable[Spelt]) -> pd.DataFrame:
    """A prompt table, for prompts that came from none."""
    rows = []
    for example in examples:
        row = {"prompt": "".join(example.words)}
        for name, members in example.endings.items():
            row[name] = _set_or_only(["".join(tokens) for tokens in members])
        rows.append(row)
    return pd.DataFrame(rows)


def _set_or_only(members: list[Any]) -> Any:
    """A set of one shows as the plain answer that it equals."""
    return members[0] if len(members) == 1 else members
