"""Arrange a file's rows of text cells into columns under its header."""

import datetime
from array import array
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from pyarrow import compute

from members.data.preprocessing.numbers import NUMBER_MARK
from members.errors import InputError

# The header must be among this many rows that are not empty.
HEAD_ROWS = 100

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
