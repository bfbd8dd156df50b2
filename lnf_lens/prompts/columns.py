"""What the columns of a prompt table mean, and which of the user's columns are ours."""

import re
from collections.abc import Mapping
from pathlib import Path

import pandas as pd
from pandas.api.types import is_list_like

from lnf_lens.errors import LensError
from lnf_lens.tables.cells import list_items
from lnf_lens.tables.read import Needed, Table, read_table, tidy_name

ENDINGS = ("answer", "foil")
# The headers that other circuit tools use.
_USUAL = {
    "prompt": ("clean",),
    "counterfactual": ("corrupt", "corrupted"),
    "answer": ("answers",),
    "foil": ("wrong_answers",),
}
_READ = re.compile(r"answer|foil|counterfactual|(counterfactual_)?(prompt|reply_start|source|source_start|position_.+)")
# What `to_frame(tokens=True)` adds. It describes one model's tokens, so it is dropped on reading.
_SCORED = re.compile(r"scored_(counterfactual_)?(prompt|answer|foil)")


def prompt_table(
    source: pd.DataFrame | Table | Path, columns: Mapping[str, str] | None = None, answers: bool = True
) -> Table:
    """A frame or a file, under our column names. `columns` and `answers` are as in `Prompts.from_frame`."""
    chosen = _chosen(columns, answers)
    required = ["prompt", "answer"] if answers else ["prompt"]
    needed = [_needed(ours, chosen) for ours in dict.fromkeys([*required, *chosen])]
    if isinstance(source, Path):
        table = read_table(source, needed)
    elif isinstance(source, Table):
        table = source.with_columns(needed)
    else:
        table = Table.of_frame(source, needed)
    return _renamed(table, chosen | _usual(table, chosen))


def _chosen(columns: Mapping[str, str] | None, answers: bool) -> dict[str, str]:
    if not isinstance(columns, Mapping | None):
        raise LensError(f"columns must map our names to yours, as in {{'prompt': 'clean'}}, not {columns!r}")
    chosen = {tidy_name(ours): tidy_name(theirs) for ours, theirs in (columns or {}).items()}
    if unknown := [ours for ours in chosen if not _READ.fullmatch(ours) and ours != "group"]:
        raise LensError(
            f"we read no column {unknown[0]!r}; our name comes first, as in columns={{'prompt': 'clean'}} "
            "(--column prompt=clean), and may be prompt, answer, foil, counterfactual, source, group and so on"
        )
    return {ours: theirs for ours, theirs in chosen.items() if answers or ours not in ENDINGS}


def _needed(ours: str, chosen: dict[str, str]) -> Needed:
    if ours in chosen:
        return Needed((chosen[ours],), f"it was named as the {ours} by columns= (--column)")
    advice = f"if one of them is the {ours}, pass columns={{{ours!r}: 'NAME'}} (--column {ours}=NAME)"
    if ours == "answer":
        advice += ", and for reference prompts, answers=False"
    return Needed((ours, *_USUAL[ours]), advice)


def _usual(table: Table, chosen: dict[str, str]) -> dict[str, str]:
    """The usual headers that stand for columns which the table lacks. Beside our own names they are only labels."""
    free = [name for name in table.frame if name not in chosen.values()]
    if "prompt" in free and "answer" in free and not chosen.keys() & {"prompt", "answer"}:
        return {}
    found: dict[str, str] = {}
    for ours, usual in _USUAL.items():
        present = [name for name in usual if name in free]
        if ours in chosen or ours in free or not present:
            continue
        # Only beside `clean` is `corrupted` surely a prompt, and not a label that says yes or no.
        if ours == "counterfactual" and (found | chosen).get("prompt") != "clean":
            continue
        if len(present) > 1:
            raise LensError(
                f"{table.origin} has both {present[0]!r} and {present[1]!r}; "
                f"choose with columns={{{ours!r}: {present[0]!r}}} (--column {ours}={present[0]})"
            )
        found[ours] = present[0]
    return found


def _renamed(table: Table, chosen: dict[str, str]) -> Table:
    """Each chosen column takes our name where it stands. A column that had that name stays, as `data_<name>`."""
    old_names, new_names = [], []
    for name in table.frame:
        roles = [ours for ours, theirs in chosen.items() if theirs == name]
        if not roles:
            roles = [f"data_{name}" if name in chosen else name]
        old_names += [name] * len(roles)
        new_names += roles
    frame = table.frame[old_names].set_axis(new_names, axis=1)
    return Table(frame, table.origin).with_columns(())


def as_given(table: Table) -> pd.DataFrame:
    """The table that `Prompts.to_frame` gives back. Its sets are lists of text, which a CSV file holds whole."""
    names = [name for name in table.frame if not _SCORED.fullmatch(name)]
    texts = table.frame[names].reset_index(drop=True)
    for name in texts.filter(ENDINGS):
        if any(map(is_list_like, texts[name])):
            texts[name] = [list_items(cell) if is_list_like(cell) else cell for cell in texts[name]]
    return texts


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
