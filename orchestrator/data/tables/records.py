"""Find the header among a file's rows of text cells, and arrange the rest in columns under it."""

import datetime
import re
from array import array
from collections.abc import Collection, Iterable, Iterator
from itertools import islice, pairwise
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from members.data.preprocessing.cells import column_name
from members.data.preprocessing.numbers import NUMBER_MARK, looks_like_number
from members.errors import InputError

# The header must be among this many rows that are not empty.
HEAD_ROWS = 100
_YEAR = re.compile(r"\s*(19|20)\d\d\s*")

# A row's number in its file, and its cells.
Record = tuple[int, list[str]]


class RowSource(Protocol):
    """A source of rows of text cells: a delimited file, or a sheet of a workbook."""

    # What a message calls a row: "line" or "row".
    unit: str
    # Whether the first column may hold row names and have no heading, as R writes a table.
    may_have_row_names: bool

    def head(self) -> list[Record]:
        """The first `HEAD_ROWS` rows that are not empty."""

    def tables(self, after: int, width: int, rows: int) -> Iterator[pa.Table]:
        """The rows below number `after`, about `rows` at a time, as `table_of` arranges them."""


def first_filled(records: Iterable[Record]) -> list[Record]:
    filled = (record for record in records if any(map(str.strip, record[1])))
    return list(islice(filled, HEAD_ROWS))


def folded_names(cells: Iterable[str]) -> set[str]:
    """Normalise column names so that they compare equal in any case."""
    return {column_name(cell).casefold() for cell in cells}


def header_index(head: list[Record], wanted: Collection[str]) -> int:
    """Find the header: prefer a row with the `wanted` names, then one that is mostly filled."""
    filled = [sum(map(bool, map(str.strip, cells))) for _, cells in head]
    half, folded = max(filled) / 2, folded_names(wanted)
    full, fitting = [at for at, count in enumerate(filled) if count > half], []
    for at, (_, cells) in enumerate(head):
        if folded <= folded_names(cells):
            if at in full:
                return at
            fitting.append(at)
    return (fitting or full)[0]


def find_header(source: RowSource, wanted: Collection[str], notes: list[str]) -> Record:
    """Return the header row, with a cell for each column. `wanted` names expected columns."""
    if not (head := source.head()):
        raise InputError("it has no rows of data")
    at = header_index(head, wanted)
    (number, header), below = head[at], [cells for _, cells in head[at + 1 :]]
    where = f"{source.unit} {number}"
    if at:
        notes.append(f"The header is taken from {where}; what is above is ignored")
    if source.may_have_row_names and _has_row_names(header, below):
        notes.append("The header has one cell fewer than the rows, so they start with row names")
        header = ["", *header]
    while not header[-1].strip():
        header = header[:-1]
    if not folded_names(wanted) & folded_names(header) and (kind := _data_in(header, below)):
        raise InputError(
            f"{where} holds {kind}, where the columns' names should be; add a header, or if these "
            "are names, give data.target"
        )
    return number, header


def _has_row_names(header: list[str], below: list[list[str]]) -> bool:
    """Whether rows start with unique names that have no heading, as R writes them."""
    longer = all(len(cells) == len(header) + 1 for cells in below)
    distinct = len({cells[0] for cells in below}) == len(below)
    return longer and distinct and any(cells[-1].strip() for cells in below)


def _data_in(header: list[str], below: list[list[str]]) -> str | None:
    """Say why the header looks like a row of data, or return None."""
    is_number = list(map(looks_like_number, header))
    if 2 * sum(map(bool, is_number)) > len(header):
        return "numbers"
    whole = [int(cell) for cell in header if cell.strip().isdecimal() and len(cell) < 10]
    are_numbered = len(whole) > 1 and all(b == a + 1 for a, b in pairwise(whole))
    rows = [cells for cells in below if cells[: len(header)] != header]
    evidence = 0
    for at, name in enumerate(header):
        values = [cells[at] for cells in rows if at < len(cells) and cells[at].strip()]
        if is_number[at] is None or not values or (are_numbered and name.strip().isdecimal()):
            continue
        if _YEAR.fullmatch(name) and not _YEAR.fullmatch(values[0]):
            continue
        if sum(map(bool, map(looks_like_number, values[:10]))) > len(values[:10]) / 2:
            if not is_number[at]:
                return None
            evidence += 1
        elif name in values:
            evidence += 1
        elif 4 * len(set(values)) <= len(values):  # Few categories, and the name is none of them.
            evidence -= 1
    return "values like those below it" if evidence > 0 else None


def table_of(records: list[Record], width: int, unit: str, may_be_short: bool) -> pa.Table:
    """Arrange rows as a column of row numbers and `width` columns of text.

    A row that does not fit is refused, and one without any cell gets nulls.
    """
    rows: list[list[str] | list[None]] = []
    for number, cells in records:
        if len(cells) != width:
            is_short = len(cells) < width and any(map(str.strip, cells))
            if any(map(str.strip, cells[width:])) or (is_short and not may_be_short):
                raise InputError(
                    f"{unit} {number} has {len(cells)} cell(s) and the header {width} (it starts "
                    f"'{cells[0]:.30}'); remove notes, and quote any value that holds the separator"
                )
            rows.append((cells + [""] * width)[:width] if cells else [None] * width)
        else:
            rows.append(cells)
    columns = [pa.array(column, pa.large_string()) for column in zip(*rows, strict=True)]
    return numbered(columns, np.array([number for number, _ in records]))


def numbered(columns: list[pa.Array], numbers: NDArray[np.int64]) -> pa.Table:
    return pa.Table.from_arrays([pa.array(numbers), *columns], [""] * (1 + len(columns)))


def _with_empty_rows(table: pa.Table, numbers: NDArray[np.int64]) -> pa.Table:
    if not len(numbers):
        return table
    cells = pa.repeat(pa.scalar("", pa.large_string()), len(numbers))
    table = pa.concat_tables([table, numbered([cells] * (table.num_columns - 1), numbers)])
    return table.take(compute.sort_indices(table[0]))


class DataRows:
    """The rows below a header, without those that repeat it.

    Empty rows are skipped too. With `keep_empty`, only those at the end are, and the lines of a
    text file that have no cells at all.
    """

    def __init__(self, source: RowSource, header: Record, keep_empty: bool = False) -> None:
        self._source, self._keep_empty = source, keep_empty
        self._header_number, self._header = header
        # The numbers of the skipped rows.
        self._empty, self._repeats = array("q"), array("q")

    def tables(self, rows: int) -> Iterator[pa.Table]:
        # Empty rows count once data follows them. Those at the file's end are padding.
        pending, kept, width = np.empty(0, np.int64), np.empty(0, bool), len(self._header)
        for table in self._source.tables(self._header_number, width, rows):
            numbers = table[0].to_numpy()
            empty, repeats = self._are_empty(table), self._are_repeats(table)
            self._repeats.extend(numbers[repeats])
            has_cells = np.asarray(table[1].is_valid()) | (width == 1 or self._source.unit == "row")
            pending = np.append(pending, numbers[empty])
            kept = np.append(kept, has_cells[empty] & self._keep_empty)
            if (is_data := ~(empty | repeats)).any():
                inside = pending < numbers[is_data][-1]
                self._empty.extend(pending[inside & ~kept])
                table = table if is_data.all() else table.filter(is_data)
                yield _with_empty_rows(table, pending[inside & kept])
                pending, kept = pending[~inside], kept[~inside]

    def notes(self) -> Iterator[str]:
        """Yield notes on the rows that were skipped so far."""
        unit = self._source.unit
        kinds = {"empty row(s)": self._empty, "repeat(s) of the header": self._repeats}
        for kind, skipped in kinds.items():
            if skipped:
                yield f"Skipping {len(skipped):,} {kind}; the first is {unit} {skipped[0]}"

    def _are_empty(self, table: pa.Table) -> NDArray[np.bool_]:
        if len(self._header) == 1:  # There, "" is a row with an empty cell.
            return np.asarray(table[1].is_null())
        empty = np.ones(len(table), bool)
        for at in range(1, table.num_columns):
            blank = compute.equal(compute.utf8_trim_whitespace(table[at]), "")
            empty &= np.asarray(blank.fill_null(True))
            if not empty.any():
                break
        return empty

    def _are_repeats(self, table: pa.Table) -> NDArray[np.bool_]:
        """Mask copies of the header, with or without a BOM, as concatenated files have them."""
        repeats = np.ones(len(table), bool)
        for at, name in enumerate(self._header, 1):
            cells = compute.ascii_ltrim(table[at], " ")
            repeats &= np.asarray(
                compute.is_in(cells, pa.array([name, name.lstrip(" "), f"\ufeff{name}"]))
            )
            if not repeats.any():
                break
        return repeats


def cell_text(value: Any) -> str:
    """Convert a typed cell to text. A float gets `NUMBER_MARK`."""
    if isinstance(value, datetime.datetime):
        return value.isoformat(sep=" ").removesuffix(" 00:00:00")
    text = "" if value is None else str(value)
    return text + NUMBER_MARK if isinstance(value, float) and "." in text else text
