"""The one reader of users' tables: CSV, TSV, JSON Lines, JSON and xlsx, with every cell kept as typed."""

import codecs
import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
import python_calamine

from lnf_lens import limits
from lnf_lens.errors import LensError
from lnf_lens.tables.cells import as_text, check_characters, list_items
from lnf_lens.tables.decode import decode
from lnf_lens.tables.write import OUR_OPENING, unescape

_SEPARATORS = ",;\t|"
_ROWS_ABOVE_HEADER = 50
_WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")

Rows = list[tuple[int, list[str]]]
HeaderTest = Callable[[list[str]], bool]


class _OpenQuote(LensError):
    pass


@dataclass(frozen=True)
class Needed:
    """A column that a table must have under one of these names, and what to tell a user whose table lacks it."""

    names: tuple[str, ...]
    advice: str = ""


Required = Sequence[str | Needed]


def _missing(required: Required, names: Sequence[str]) -> list[Needed]:
    needs = [Needed((each,)) if isinstance(each, str) else each for each in required]
    return [need for need in needs if set(need.names).isdisjoint(names)]


def _no_column(origin: object, need: Needed, found: str) -> LensError:
    parts = [f"{origin} has no column {need.names[0]!r}", found, need.advice]
    return LensError("; ".join(part for part in parts if part))


@dataclass(frozen=True)
class Table:
    """Rows under tidy column names. The index of `frame` is the row number that the user sees in `origin`."""

    frame: pd.DataFrame
    origin: str

    @classmethod
    def of_frame(cls, frame: pd.DataFrame, required: Required = ()) -> "Table":
        if not isinstance(frame, pd.DataFrame):
            raise LensError(f"expected a pandas DataFrame, not a {type(frame).__name__}")
        for name, cells in frame.items():
            check_characters(str(name), "the frame's header")
            for row, cell in enumerate(cells):
                if isinstance(cell, str):
                    check_characters(cell, f"the frame, row {row}, column {name!r}")
        names = [tidy_name(name) for name in frame.columns]
        return cls(frame.set_axis(names, axis=1).reset_index(drop=True), "the frame").with_columns(required)

    def with_columns(self, required: Required) -> "Table":
        names = list(self.frame.columns)
        if repeated := [name for name, count in Counter(names).items() if count > 1]:
            raise LensError(f"{self.origin} has more than one column named {repeated[0]!r}")
        if missing := _missing(required, names):
            raise _no_column(self.origin, missing[0], f"its columns are {', '.join(names)[:200]}")
        if self.frame.empty:
            raise LensError(f"{self.origin} has no rows")
        return self

    def head(self, rows: int | None) -> "Table":
        return Table(self.frame.iloc[:rows], self.origin)

    def texts(self, column: str) -> list[str]:
        """The column as text, with "" for an empty cell or a missing column. A cell that holds a list is refused."""
        if column not in self.frame:
            return [""] * len(self.frame)
        cells = self.frame[column]
        for row, cell in enumerate(cells):
            if isinstance(cell, bytes):
                raise self.error(row, column, "the cell holds bytes; decode them to text")
            if list_items(cell) is not None:
                as_typed = "; if it is meant as text, type a space after it" if isinstance(cell, str) else ""
                raise self.error(row, column, f"the cell holds a list; give each item a row of its own{as_typed}")
        return ["" if absent else as_text(cell) for cell, absent in zip(cells, cells.isna(), strict=True)]

    def filled(self, column: str, spaces_count: bool = False) -> list[str]:
        """`texts`, for a column in which no cell may be empty."""
        cells = self.texts(column)
        for row, cell in enumerate(cells):
            if not (cell if spaces_count else cell.strip(" ")):
                raise self.error(row, column, "the cell is empty")
        return cells

    def sets(self, column: str, spaces_count: bool = False) -> list[list[str]]:
        """`filled`, for a column whose cells may hold lists: each cell's members. Plain text is a set of one."""
        cells = self.frame[column].tolist()
        among_lists = any(list_items(cell) is not None for cell in cells)
        if not among_lists:
            return [[text] for text in self.filled(column, spaces_count)]
        sets = []
        for row, cell in enumerate(cells):
            try:
                sets.append(_members(cell, spaces_count))
            except LensError as error:
                raise self.error(row, column, str(error)) from None
        return sets

    def uses(self, column: str) -> bool:
        """Whether any cell of the column holds a list, or more than spaces."""
        if any(list_items(cell) is not None for cell in self.frame.get(column, [])):
            return True
        return any(cell.strip(" ") for cell in self.texts(column))

    def error(self, row: int, column: str, problem: str) -> LensError:
        """The error for the cell in the `row`th row of data."""
        return LensError(f"{self.origin}, row {self.frame.index[row]}, column {column!r}: {problem}")


def _members(cell: object, spaces_count: bool) -> list[str]:
    if isinstance(cell, bytes | Mapping):
        raise LensError(f"the cell holds a {type(cell).__name__} object; give text, or a list of texts")
    items = list_items(cell, among_lists=True)
    if items == []:
        raise LensError("the cell holds an empty set; give it a member, or leave the row out")
    members = items or ["" if pd.isna(cell) else as_text(cell)]
    for number, member in enumerate(members, 1):
        check_characters(member, f"member {number}")
        if not (member if spaces_count else member.strip(" ")):
            problem = f"member {number} of the set is empty, left out as '...', or neither text nor a number"
            raise LensError(problem if items else "the cell is empty")
    return members


def tidy_name(name: object) -> str:
    return re.sub(r"[\s\-]+", "_", str(name).strip().lower())


def read_table(path: str | Path, required: Required = (), is_header: HeaderTest | None = None) -> Table:
    """Read a table whose header is the first row with all the `required` names, or that passes `is_header`."""
    path = Path(path).expanduser()
    if not path.is_file():
        raise LensError(f"there is no file {path}")
    if path.stat().st_size > limits.FILE_BYTES:
        raise LensError(f"{path} is larger than the limit of {limits.FILE_BYTES >> 20} MiB")
    is_header = is_header or (lambda names: not _missing(required, names))
    try:
        return _table(path, _readings(path, is_header), is_header, required).with_columns(required)
    except (csv.Error, json.JSONDecodeError, python_calamine.CalamineError, RecursionError) as error:
        raise LensError(f"cannot read {path}: {error}") from error


def _table(
    path: Path, readings: Iterable[Iterator[tuple[int, list[str]]]], is_header: HeaderTest, required: Required
) -> Table:
    closest: list[str] = []
    for rows in readings:
        filled = (row for row in rows if any(str(cell).strip() for cell in row[1]))
        for names in _candidate_headers(filled):
            if is_header(names):
                return _under_header(path, names, list(filled))
            closest = max(closest, names, key=lambda found: (-len(_missing(required, found)), len(found)))
    if not closest:
        raise LensError(f"{path} is empty")
    found = f"the likeliest header is: {', '.join(closest)[:200]}"
    if missing := _missing(required, closest):
        raise _no_column(path, missing[0], found)
    raise LensError(f"{path} has no header row that we recognise; {found}")


def _candidate_headers(rows: Iterator[tuple[int, list[str]]]) -> Iterator[list[str]]:
    # Quotes that don't close above any header mean only that this is the wrong separator.
    with suppress(_OpenQuote):
        for _, cells in islice(rows, _ROWS_ABOVE_HEADER):
            yield [tidy_name(cell) for cell in cells]


def _under_header(path: Path, names: list[str], rows: Rows) -> Table:
    width = max(column for column, name in enumerate(names) if name) + 1
    rows = [(number, cells) for number, cells in rows if not _repeats(cells, names)]
    for number, cells in rows:
        if any(str(cell).strip() for cell in cells[width:]):
            raise LensError(
                f"{path}, row {number}, column {len(cells)}: more cells than the header's {width}; "
                "put quotes around text that contains the separator"
            )
    padded = [(cells + [""] * width)[:width] for _, cells in rows]
    frame = pd.DataFrame(padded, columns=names[:width], index=[number for number, _ in rows], dtype=object)
    return Table(frame.loc[:, frame.columns != ""], str(path))


def _repeats(cells: list[str], names: list[str]) -> bool:
    """Joined files repeat their header."""
    return len(cells) == len(names) and all(tidy_name(cell) == name for cell, name in zip(cells, names, strict=True))


def _readings(path: Path, is_header: HeaderTest) -> Iterator[Iterator[tuple[int, list[str]]]]:
    """The file's numbered rows, once for each way to read it: each sheet, or each separator."""
    if path.suffix.lower() in _WORKBOOKS:
        with python_calamine.CalamineWorkbook.from_path(path) as book:
            sheets = [book.get_sheet_by_name(name, load_merged_cells=False) for name in book.sheet_names]
        for sheet in sheets:
            yield enumerate(([as_text(cell) for cell in row] for row in sheet.to_python(skip_empty_area=False)), 1)
        return
    content = path.read_bytes()
    text = decode(content, path)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson"):
        yield _json_rows(path, text)
        return
    lines, escaped = list(io.StringIO(text, newline=None)), content.startswith(codecs.BOM_UTF8 + OUR_OPENING)
    for separator in _SEPARATORS:
        yield _delimited_rows(path, lines, separator, escaped, _spaced(lines, separator, is_header))


def _spaced(lines: list[str], separator: str, is_header: HeaderTest) -> bool:
    """Whether the header has a space after every separator. Otherwise a leading space is text, and changes tokens."""
    return any(
        line.count(separator) == line.count(f"{separator} ") > 0
        and is_header([tidy_name(cell) for cell in line.replace('"', "").split(separator)])
        for line in lines[:_ROWS_ABOVE_HEADER]
    )


def _delimited_rows(
    path: Path, lines: list[str], separator: str, escaped: bool, spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    csv.field_size_limit(max(csv.field_size_limit(), limits.FILE_BYTES))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=spaced)
    first = 0
    for number, cells in enumerate(reader, 1):
        record = lines[first : reader.line_num]
        first = reader.line_num
        if '"' in record[0]:
            try:
                next(csv.reader(record, delimiter=separator, skipinitialspace=spaced, strict=True))
            except csv.Error:
                if len(record) > 1:
                    raise _OpenQuote(f"{path}, row {number}: a quote opens a cell and does not close it") from None
                # Quotes in the middle of a cell were typed as part of its text.
                cells = [cell.lstrip(" " * spaced) for cell in record[0].rstrip("\n").split(separator)]
        yield number, [unescape(cell) for cell in cells] if escaped else cells


def _json_rows(path: Path, text: str) -> Iterator[tuple[int, list[str]]]:
    # Python writes a missing value as NaN.
    decoder = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=lambda name: name.replace("NaN", ""))
    values, at, blank = [], len(text) - len(text.lstrip()), re.compile(r"\s*")
    while at < len(text):
        value, end = decoder.raw_decode(text, at)
        values.append(value)
        at = blank.match(text, end).end()  # type: ignore[union-attr]
    records = _records(values[0]) if len(values) == 1 else values
    for number, record in enumerate(records, 1):
        if not isinstance(record, dict):
            raise LensError(f"{path}, row {number}: expected an object with a value for each column")
        for name, cell in record.items():
            check_characters(f"{name}{cell}", f"{path}, row {number}, column {name!r}")
    tidied = [{tidy_name(name): cell for name, cell in record.items()} for record in records]
    names = list(dict.fromkeys(name for record in tidied for name in record))
    yield 0, names
    yield from enumerate(([_json_cell(record.get(name)) for name in names] for record in tidied), 1)


def _json_cell(value: Any) -> Any:
    """Lists and objects stay as they are, so that they are never taken for text."""
    return value if isinstance(value, list | dict) else as_text(value)


def _records(value: Any) -> list[Any]:
    """The rows of one JSON value: a list, one list under a key, columns as pandas saves them, or a single row."""
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    parts = list(value.values())
    nested = [part for part in parts if isinstance(part, list) and part and isinstance(part[0], dict)]
    if len(nested) == 1:
        return nested[0]
    if parts and all(isinstance(part, list | dict) and len(part) == len(parts[0]) for part in parts):
        columns = [part.values() if isinstance(part, dict) else part for part in parts]
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return [value]
