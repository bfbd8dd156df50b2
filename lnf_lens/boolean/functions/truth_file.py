"""Truth tables from users' files, whose rows may come in any order."""

import re
from pathlib import Path

import numpy as np
from jaxtyping import Bool

from lnf_lens import limits
from lnf_lens.boolean.functions.cube import input_label
from lnf_lens.errors import LensError, check_range
from lnf_lens.tables.read import Table, read_table

_OUTPUT_NAMES = ("output", "f", "f(x)", "y", "out", "value", "result", "label")
_TRUTH = {"0": 0, "0.0": 0, "false": 0, "f": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "t": 1, "yes": 1}


def _variables(names: list[str]) -> dict[int, str]:
    return {int(match[1]): name for name in names if (match := re.fullmatch(r"x_?([0-9]{1,9})", name))}


def _is_header(names: list[str]) -> bool:
    names_inputs = bool(_variables(names)) or "input" in names
    return names_inputs and len(names) > 1


def read_truth_table(path: str | Path) -> Bool[np.ndarray, " input"]:
    """The inputs are the columns x1 … xn, or one column `input` of bit strings."""
    table = read_table(path, is_header=_is_header)
    names = list(table.frame.columns)
    variables = _variables(names)
    bits, index = _from_variables(table, variables) if variables else _from_strings(table)
    output = _output_column(table, [name for name in names if name not in (*variables.values(), "input")])
    values = _truth_values(table, output)

    seen, first_rows = np.unique(index, return_index=True)
    if len(seen) < 2**bits:
        missing = np.setdiff1d(np.arange(2**bits), seen)
        label = input_label(int(missing[0]), bits)
        raise LensError(f"{path} has no row for input {label} ({len(missing):,} missing)")
    contradicting = np.flatnonzero(values != values[first_rows][index])
    if len(contradicting):
        row = int(contradicting[0])
        earlier = table.frame.index[first_rows[index[row]]]
        label = input_label(int(index[row]), bits)
        raise table.error(row, output, f"contradicts row {earlier} on input {label}")
    return values[first_rows].astype(bool)


def _output_column(table: Table, others: list[str]) -> str:
    candidates = [name for name in others if name in _OUTPUT_NAMES] or others
    if len(candidates) != 1:
        raise LensError(f"{table.origin} needs one column named 'output'; beside the inputs it has {others}")
    return candidates[0]


def _from_variables(table: Table, variables: dict[int, str]) -> tuple[int, np.ndarray]:
    bits = len(variables)
    check_range(f"the count of input columns in {table.origin}", bits, 1, limits.BITS)
    if missing := [number for number in range(1, bits + 1) if number not in variables]:
        raise LensError(f"{table.origin} has no column 'x{missing[0]}'; the inputs are numbered from x1")
    return bits, np.sum([_truth_values(table, name) << (bits - number) for number, name in variables.items()], axis=0)


def _from_strings(table: Table) -> tuple[int, np.ndarray]:
    cells = [cell.strip() for cell in table.texts("input")]
    bits = max(map(len, cells))
    for row, cell in enumerate(cells):
        if len(cell) != bits or cell.strip("01"):
            raise table.error(row, "input", f"expected {bits} bits, not {cell[:40]!r}")
    check_range(f"the count of input bits in {table.origin}", bits, 1, limits.BITS)
    return bits, np.array([int(cell, 2) for cell in cells])


def _truth_values(table: Table, column: str) -> np.ndarray:
    cells = table.frame[column].map(str)
    values = cells.map({cell: _TRUTH.get(cell.strip().lower(), -1) for cell in cells.unique()}).to_numpy(int)
    unreadable = np.flatnonzero(values < 0)
    if len(unreadable):
        row = int(unreadable[0])
        raise table.error(row, column, f"expected 0, 1, TRUE or FALSE, not {cells.iloc[row][:40]!r}")
    return values
