"""What the columns of a prompt table mean."""

import re

import pandas as pd
from pandas.api.types import is_list_like

from lnf_lens.tables.read import Table

REQUIRED = ("prompt", "answer")
_READ = re.compile(r"answer|foil|counterfactual|(counterfactual_)?(prompt|reply_start|source|source_start|position_.+)")
# What `to_frame(tokens=True)` adds. It describes one model's tokens, so it is dropped on reading.
_SCORED = re.compile(r"scored_(counterfactual_)?(prompt|answer|foil)")


def as_given(table: Table) -> pd.DataFrame:
    """The table that `Prompts.to_frame` gives back."""
    names = [name for name in table.frame if not _SCORED.fullmatch(name)]
    return table.frame[names].reset_index(drop=True)


def without_counterfactual(texts: pd.DataFrame) -> pd.DataFrame:
    names = [name for name in texts if name.startswith("counterfactual") and _READ.fullmatch(name)]
    return texts.drop(columns=names)


def carried(table: Table) -> pd.DataFrame:
    """The columns that only label the results. A list is a label like any other there, so it becomes text."""
    names = [name for name in table.frame if not _READ.fullmatch(name) and not _SCORED.fullmatch(name)]
    labels = table.frame[names].reset_index(drop=True)
    for name in names:
        if any(map(is_list_like, labels[name])):
            labels[name] = labels[name].map(str, na_action="ignore")
    if "group" in labels:
        empty = labels["group"].isna() | (labels["group"].astype(str).str.strip() == "")
        if empty.any():
            raise table.error(int(empty.argmax()), "group", "the cell is empty")
    return labels
