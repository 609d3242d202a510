"""Read a CSV, TSV, Parquet or xlsx table as data frames, whole or in chunks."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from members.data.preprocessing.numbers import NUMBER_MARK
from members.errors import InputError
from orchestrator.data.column_names import column_names
from orchestrator.data.dataset import check_fits
from orchestrator.data.file_kinds import EXCEL, PARQUET, TEXT
from orchestrator.data.tables import parquet
from orchestrator.data.tables.delimited import DelimitedText
from orchestrator.data.tables.records import DataRows, RowSource, find_header
from orchestrator.settings.checking import offer

# A wide file comes in fewer rows at a time.
CHUNK_CELLS = 2**21


class NoRows(InputError):
    """A table has its columns, but no row that can be used."""


class ReadOptions(NamedTuple):
    """The user's options for reading a table. In messages, `prefix` precedes their names.

    With `prefer_sheet`, a file that has no such `sheet` is read as if none had been named. With
    `keep_empty`, a row of empty cells inside the table is a row like any other.
    """

    encoding: str | None = None
    sheet: str | None = None
    prefix: str = "data."
    prefer_sheet: bool = False
    keep_empty: bool = False


DEFAULTS = ReadOptions()


class Cells(NamedTuple):
    """Rows of a table, the name of their file for messages, and what its `TableFile` found."""

    frame: pd.DataFrame
    where: str
    commas_likely: bool
    zones: dict[str, str]
    chosen_sheet: str | None = None
    notes: Sequence[str] = ()
    may_have_totals: bool = True


class TableFile:
    """A table's file. Cells are text, except Parquet's numbers. The index holds row numbers.

    `wanted` names columns that help to find the header below a title. `notes` is complete once
    every row has been read.
    """

    def __init__(
        self,
        path: Path | parquet.ParquetTable,
        wanted: Collection[str] = (),
        options: ReadOptions = DEFAULTS,
    ) -> None:
        self.notes: list[str] = []
        # Semicolons are the separator where the comma is the decimal mark.
        self.commas_likely = False
        # The sheet that was read, if there was a choice.
        self.chosen_sheet: str | None = None
        # The time zone of each typed column that has one.
        self.zones: dict[str, str] = {}
        self._path, self._wanted, self._options = path, set(wanted), options
        suffix = path.suffix.lower() if isinstance(path, Path) and not path.is_dir() else PARQUET[0]
        self._is_parquet = suffix in PARQUET
        self._unit = "row"
        if options.sheet and not options.prefer_sheet and suffix not in EXCEL:
            raise InputError(f"{options.prefix}sheet goes with an xlsx file, and this is none")

    def whole(self) -> pd.DataFrame:
        tables, size = [], 0
        for table in self._tables(2**16):
            tables.append(table)
            size += table.nbytes
            # Text takes more memory than the numbers that it spells, and is freed before training.
            check_fits(size // 3, "a third of its cells", "train on a part of the table")
        return self._frame(pa.concat_tables(tables))

    def chunks(self, rows: int) -> Iterator[pd.DataFrame]:
        return map(self._frame, self._tables(rows))

    def cells(self, frame: pd.DataFrame, where: str) -> Cells:
        """Describe some rows that were read. They get the notes that no earlier ones got."""
        notes, self.notes[:] = list(self.notes), []
        return Cells(frame, where, self.commas_likely, self.zones, self.chosen_sheet, notes)

    def chunks_with_copies(
        self, rows: int, copied: Collection[str]
    ) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        """Yield each chunk, and its `copied` columns exactly as stored. Names match in any case."""
        for table in self._tables(rows):
            frame = self._frame(table)
            folded = {str(name).casefold(): str(name) for name in frame}
            names = [name if name in frame else folded.get(name.casefold()) for name in copied]
            copy = parquet.copy_of if self._is_parquet else _without_marks
            copies = {name: copy(table[name]) for name in names if name}
            yield frame, pd.DataFrame(copies, pd.RangeIndex(len(frame)))

    def _frame(self, table: pa.Table) -> pd.DataFrame:
        index = pd.Index(table[0].to_numpy(), name=self._unit)
        columns = zip(table.column_names[1:], table.columns[1:], strict=True)
        if self._is_parquet:
            return pd.DataFrame({n: parquet.cells_of(c) for n, c in columns}).set_axis(index)
        return pd.DataFrame({n: pd.arrays.ArrowStringArray(c) for n, c in columns}, index)

    def _tables(self, rows: int) -> Iterator[pa.Table]:
        """Yield Arrow tables whose first column holds each row's number in the file."""
        count = 0
        for table in self._parquet(rows) if self._is_parquet else self._below_header(rows):
            count += len(table)
            yield table
        if not count:
            raise NoRows("it has no rows of data")

    def _parquet(self, rows: int) -> Iterator[pa.Table]:
        if isinstance(source := self._path, Path):
            files = parquet.files_in(source, self.notes) if source.is_dir() else {"": source}
            source = parquet.ParquetTable(files)
        done = source.rows_before
        names, rows = column_names(source.names), _chunk_rows(len(source.names), rows)
        self.zones = {name: zone for name, zone in zip(names, source.zones, strict=True) if zone}
        for table in _in_chunks(source.tables(rows), rows):
            numbers = pa.array(np.arange(done + 1, done + 1 + len(table)))
            yield table.rename_columns(names).add_column(0, "", numbers)
            done += len(table)

    def _below_header(self, rows: int) -> Iterator[pa.Table]:
        source = self._row_source()
        self._unit, header = source.unit, find_header(source, self._wanted, self.notes)
        data, names = DataRows(source, header, self._options.keep_empty), column_names(header[1])
        rows = _chunk_rows(len(names), rows)
        for table in _in_chunks(data.tables(rows), rows):
            yield table.rename_columns(["", *names])
        self.notes += data.notes()

    def _row_source(self) -> RowSource:
        assert isinstance(self._path, Path)
        name, options = self._path.name.lower(), self._options
        if name.endswith(TEXT):
            text = DelimitedText(
                self._path, options.encoding, f"{options.prefix}encoding", self._wanted
            )
            self.commas_likely = text.separator == ";"
            return text
        if not name.endswith(EXCEL):
            raise InputError("this kind of file is not read; save it as CSV, TSV, Parquet or xlsx")
        from orchestrator.data.tables.workbooks import Worksheet  # Only it needs openpyxl.

        sheet = Worksheet(self._path, options.sheet, self._wanted)
        if options.sheet not in (None, sheet.name) and not options.prefer_sheet:
            raise InputError(
                f"{options.prefix}sheet: there is no sheet '{options.sheet}' with cells in it"
                + offer(str(options.sheet), [sheet.name, *sheet.others])
            )
        if sheet.others:
            self.chosen_sheet = sheet.name
            self.notes.append(
                f"Of {len(sheet.others) + 1} sheets, '{sheet.name}' is read; give "
                f"{options.prefix}sheet to read another ({', '.join(sheet.others):.80})"
            )
        return sheet


def _without_marks(column: pa.ChunkedArray) -> pd.Series:
    cells = pd.Series(pd.arrays.ArrowStringArray(column))
    return cells.str.replace(rf"^([-+.\de]+){NUMBER_MARK}$", r"\1", regex=True)


def _chunk_rows(width: int, most: int) -> int:
    return max(min(most, CHUNK_CELLS // max(width, 1)), 1)


def _in_chunks(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Regroup tables into chunks of `rows` rows. The last may be shorter."""
    held = None
    for table in tables:
        held = table if held is None else pa.concat_tables([held, table])
        while len(held) >= rows:
            yield held.slice(0, rows)
            held = held.slice(rows)
    if held is not None and len(held):
        yield held
