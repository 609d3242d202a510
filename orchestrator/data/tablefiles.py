"""The cells of a CSV, TSV, Parquet or xlsx file, some rows at a time."""

import csv
import datetime
import gzip
import re
import warnings
import zipfile
import zlib
from collections import Counter
from collections.abc import Collection, Iterator
from contextlib import closing, suppress
from itertools import chain, islice
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import pandas as pd

from members.errors import InputError
from members.preprocessing.tables import column_name, parsed, place
from orchestrator.data.numbers import SURE

TEXT = (".csv", ".tsv", ".tab", ".txt", ".csv.gz", ".tsv.gz")
PARQUET = (".parquet", ".pq")
EXCEL = (".xlsx", ".xlsm")
UNREAD = (".xls", ".xlsb", ".ods", ".numbers", ".json", ".jsonl", ".feather", ".arff")
# On a tie the earlier wins, since it is the less likely to be part of a value.
SEPARATORS = "\t;|,"
HEAD_ROWS = 100
# Cells are Python strings while they are read, so a wide file comes in fewer rows at a time.
CHUNK_CELLS = 2**19
UNNAMED = "Unnamed: "
_SUMMARY = re.compile(r"\s*(grand |sub-?)?(totals?|sum|average|mean)\s*([:(].*)?", re.IGNORECASE)

# A line's number, and its cells.
Record = tuple[int, list[str]]


def is_table(address: str | Path) -> bool:
    name = PurePath(address).name.lower()
    return name.endswith((*TEXT, *PARQUET, *EXCEL, *UNREAD)) and not Path(address).is_dir()


class TableFile:
    """Cells are text, but for Parquet's numbers. A frame's index is each row's place in the file.

    `wanted` names columns that help to find the header below a title.
    """

    def __init__(self, path: Path, wanted: Collection[str] = ()) -> None:
        self.path = path
        self.notes: list[str] = []
        # Semicolons are the separator where the comma is the decimal mark.
        self.commas_likely = False
        self._wanted = set(wanted)

    def whole(self) -> pd.DataFrame:
        return pd.concat(self.chunks(2**16))

    def chunks(self, rows: int) -> Iterator[pd.DataFrame]:
        name = self.path.name.lower()
        if name.endswith(PARQUET):
            frames = self._parquet(rows)
        elif name.endswith(EXCEL):
            frames = self._framed(self._sheet(), "row", rows)
        elif name.endswith(TEXT):
            frames = self._framed(self._text(), "line", rows)
        else:
            raise InputError("this kind of file is not read; save it as CSV, TSV, Parquet or xlsx")
        if (first := next(frames, None)) is None:
            raise InputError("it has no rows of data")
        yield from chain([first], frames)

    def _framed(self, records: Iterator[Record], unit: str, rows: int) -> Iterator[pd.DataFrame]:
        filled = self._filled(records, unit)
        head = list(islice(filled, HEAD_ROWS))
        if not head:
            return
        at = self._header_in([cells for _, cells in head])
        line, header = head[at]
        if at:
            self.notes.append(f"The header is taken from {unit} {line}; what is above is ignored")
        while not header[-1].strip():
            header = header[:-1]
        names = _names(header)
        numeric = np.isfinite(parsed(pd.Series(header))[0])
        if numeric.mean() > 0.5 and not self._wanted & set(names):
            raise InputError(
                f"{unit} {line} holds numbers, where the columns' names should be; if they are "
                "names, give data.target"
            )
        body = _fitted(chain(head[at + 1 :], filled), header, unit)
        while chunk := list(islice(body, _rows_of(len(names), rows))):
            index = pd.Index([line for line, _ in chunk], name=unit)
            yield pd.DataFrame([cells for _, cells in chunk], index, names, "string[pyarrow]")

    def _filled(self, records: Iterator[Record], unit: str) -> Iterator[Record]:
        """A gap among the first rows usually sets off a title, and one at the end is padding."""
        gap, skipped, first, seen = 0, 0, 0, 0
        for line, cells in records:
            if not any(map(str.strip, cells)):
                gap += seen > 1
                continue
            first = first or (line - gap if gap else 0)
            skipped, gap, seen = skipped + gap, 0, seen + 1
            yield line, cells
        if skipped:
            self.notes.append(f"Skipping {skipped:,} empty row(s); the first is {unit} {first}")

    def _header_in(self, head: list[list[str]]) -> int:
        """The first row that is mostly filled, among any that have the wanted names."""
        names = [[name for cell in cells if (name := column_name(cell))] for cells in head]
        fitting = [at for at in range(len(head)) if self._wanted <= set(names[at])]
        half = max(map(len, names)) / 2
        full = [at for at in range(len(head)) if len(names[at]) > half]
        return next((at for at in fitting if at in full), (fitting or full)[0])

    def _text(self) -> Iterator[Record]:
        regularity = {separator: self._regularity(separator) for separator in SEPARATORS}
        best = max(SEPARATORS, key=regularity.__getitem__)
        separator = best if regularity[best] else ","
        self.commas_likely = separator == ";"
        return self._records(separator)

    def _records(self, separator: str) -> Iterator[Record]:
        opened: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        line = 1
        try:
            with opened(self.path, "rt", encoding="utf-8-sig", newline="") as file:
                reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
                for cells in reader:
                    yield line, cells
                    line = reader.line_num + 1
        except UnicodeDecodeError as error:
            raise InputError(f"it is not UTF-8 text: save it as CSV UTF-8 ({error})") from None
        except csv.Error as error:
            raise InputError(
                f"line {line} has a quotation mark out of place, or a huge cell ({error})"
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"it is not a whole gzip file ({error})") from None

    def _regularity(self, separator: str) -> int:
        """How many of the first lines it cuts into the same number of cells."""
        widths: Counter[int] = Counter()
        with suppress(InputError):
            for _, cells in islice(self._records(separator), HEAD_ROWS):
                widths[len(cells)] += len(cells) > 1
        return max(widths.values(), default=0)

    def _sheet(self) -> Iterator[Record]:
        try:
            import openpyxl
        except ImportError:
            raise InputError(
                "xlsx needs openpyxl on this machine: `pip install openpyxl`"
            ) from None

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Of styles and extensions, which hold no cell.
                book = openpyxl.load_workbook(self.path, read_only=True, data_only=True)
            with closing(book):
                sheets: list[Any] = [s for s in book.worksheets if s.sheet_state == "visible"]
                for sheet in sheets:
                    sheet.reset_dimensions()  # Some programs record them wrongly.
                sheets = [sheet for sheet in sheets if next(_filled_rows(sheet), None)]
                sheets.sort(key=self._unlikeness)
                if len(sheets) > 1:
                    self.notes.append(f"Of {len(sheets)} sheets, '{sheets[0].title}' is read")
                for number, values in enumerate(sheets[0].values if sheets else (), 1):
                    yield number, list(map(_shown, values))
        except (zipfile.BadZipFile, zlib.error, KeyError, SyntaxError) as error:
            raise InputError(f"it is not a whole xlsx file, or has a password ({error})") from None

    def _unlikeness(self, sheet: Any) -> tuple[bool, int]:
        """The wider header wins: a sheet that explains the columns names them too."""
        head = list(islice(_filled_rows(sheet), HEAD_ROWS))
        header = set(map(column_name, head[self._header_in(head)])) if self._wanted else set()
        return not self._wanted <= header, -len(header)

    def _parquet(self, rows: int) -> Iterator[pd.DataFrame]:
        import pyarrow as pa
        from pyarrow import parquet

        try:
            with parquet.ParquetFile(self.path, pre_buffer=False, buffer_size=2**20) as file:
                schema, done = file.schema_arrow, 0
                # pandas writes a frame's index last, and makes up a name if it has none.
                index = (schema.pandas_metadata or {}).get("index_columns", [])
                stored = [name for name in schema.names if not name.startswith("__index_level_")]
                stored.sort(key=lambda name: name not in index)
                for batch in file.iter_batches(_rows_of(len(stored), rows), columns=stored):
                    columns = zip(_names(batch.schema.names), batch.columns, strict=True)
                    frame = pd.DataFrame({name: _from_arrow(column) for name, column in columns})
                    yield frame.set_axis(pd.RangeIndex(done + 1, done + 1 + len(frame), name="row"))
                    done += len(frame)
        except (pa.ArrowException, OSError) as error:
            raise InputError(f"it is not a whole Parquet file ({error})") from None


def summary_in(frame: pd.DataFrame) -> str | None:
    """Says so if the last row is one of totals."""
    for name, cell in frame.iloc[-1].items():
        if _SUMMARY.fullmatch(str(cell)) and len(frame) > 1 and (frame[name] == cell).sum() == 1:
            return f"{place(frame, -1)} looks like a summary ('{cell}')"
    return None


def _rows_of(width: int, most: int) -> int:
    return max(min(most, CHUNK_CELLS // max(width, 1)), 1)


def _names(header: list[str]) -> list[str]:
    names = [column_name(cell) or f"{UNNAMED}{at}" for at, cell in enumerate(header)]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"two columns are named '{repeated[0]}'")
    return names


def _fitted(records: Iterator[Record], header: list[str], unit: str) -> Iterator[Record]:
    """Rows as wide as the header. Files that were joined end to end repeat it."""
    width = len(header)
    for line, cells in records:
        if len(cells) != width:
            # A sheet does not store the empty cells at a row's end; a line of text does.
            if any(map(str.strip, cells[width:])) or (len(cells) < width and unit == "line"):
                raise InputError(
                    f"{unit} {line} has {len(cells)} cell(s) and the header {width} (it starts "
                    f"'{cells[0]:.30}'); remove notes, and quote any value that holds the separator"
                )
            cells = (cells + [""] * width)[:width]
        if cells[1:] != header[1:] or cells[0].removeprefix("\ufeff") != header[0]:
            yield line, cells


def _filled_rows(sheet: Any) -> Iterator[list[str]]:
    rows = (list(map(_shown, values)) for values in sheet.values)
    return (cells for cells in rows if any(map(str.strip, cells)))


def _shown(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return value.isoformat(sep=" ").removesuffix(" 00:00:00")
    text = "" if value is None else str(value)
    return text + SURE if isinstance(value, float) and "." in text else text


def _from_arrow(column: Any) -> pd.Series:
    from pyarrow import float64, types

    if types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if types.is_floating(column.type) or types.is_decimal(column.type):
        return column.cast(float64()).to_pandas()
    if types.is_integer(column.type):
        return column.to_pandas(types_mapper=pd.ArrowDtype)
    return pd.Series(list(map(_shown, column.to_pylist())), dtype="string[pyarrow]")
