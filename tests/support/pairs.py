"""Prompts as long as their counterfactuals, for the tiny models, and the oracle's results on them as ours are given."""

import itertools

import numpy as np
import pandas as pd
import torch

COLUMNS = ["prompt", "counterfactual", "source", "counterfactual_source", "answer", "foil"]


def ragged():
    """The pairs part in the middle, at two words, at the first and at the last. Some endings are several tokens."""
    rows = [
        ("The nurse carried the box. The box", "The nurse carries the box. The box", "carried", "carries", "was", "is"),
        ("A pilot finds a big map. A map", "A nurse found a big map. A map", "finds", "found", "is seen", "is by"),
        ("The pilot hid it", "A pilot hid it", "pilot", "pilot", "was", "ought"),
        ("A big nurse", "A big pilot", "big", "big", "far", "the"),
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def sentences():
    """32 distinct prompts whose answers and foils are one token. No counterfactual is also a prompt."""
    words = itertools.product(["The", "A"], ["nurse", "pilot"], ["carried", "found"], ["a", "the big"], ["box", "map"])
    present = {"carried": "carries", "found": "finds"}
    rows = [
        (f"{a} {who} {verb} {the} {what}", f"{a} {who} {present[verb]} {the} {what}", verb, present[verb], "was", "is")
        for a, who, verb, the, what in words
    ]
    return pd.DataFrame(rows, columns=COLUMNS)


def places(oracle, row):
    """The place of each of the prompt's tokens, and then that of the fed ones."""
    encoding, start = oracle.tokenizer(row["prompt"]), row["prompt"].index(row["source"])
    first, last = encoding.char_to_token(start), encoding.char_to_token(start + len(row["source"]) - 1)
    between = len(encoding["input_ids"]) - last - 2
    return ["start..source"] * first + ["source"] * (last - first + 1) + ["source..last"] * between + ["last", "answer"]


def kept_in(oracle, row, frame, without=False):
    """A circuit's frame as the oracle takes it. `without` keeps all the other paths."""
    if "position" not in frame:
        chosen = set(zip(frame["sender"], frame["receiver"], strict=True))
        return {path: (path in chosen) != without for path in oracle.paths}
    chosen, by_token = set(zip(frame["sender"], frame["receiver"], frame["position"], strict=True)), places(oracle, row)
    return {path: torch.tensor([((*path, place) in chosen) != without for place in by_token]) for path in oracle.paths}


def run_circuits(oracle, table, frames, without=False):
    """The oracle's results for each frame, by name and with a row an example."""
    by_row = [
        oracle.circuits(row, [kept_in(oracle, row, frame, without) for frame in frames])
        for row in table.to_dict("records")
    ]
    return [{name: np.array([row[name] for row in rows]) for name in rows[0]} for rows in zip(*by_row, strict=True)]


def all_paths(oracle):
    return pd.DataFrame(oracle.paths, columns=["sender", "receiver"])


def in_order(oracle, frame, column="estimate"):
    """A column of our frame, in the oracle's order of paths."""
    assert len(frame) == len(oracle.paths)
    return frame.set_index(["sender", "receiver"])[column].loc[oracle.paths].to_numpy()
