"""Read the rows of a CSV or TSV file."""

import csv
import gzip
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from itertools import chain, dropwhile, islice
from pathlib import Path
from statistics import multimode
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute
from pyarrow import csv as arrow_csv

from members.data.preprocessing.numbers import looks_like_number
from members.errors import InputError
from orchestrator.data.tables import records
from orchestrator.data.tables.records import HEAD_ROWS, Record, folded_names

# On a tie the earlier wins, since it is the less likely to be part of a value.
SEPARATORS = "\t;|,"
LONGEST_QUOTED_CELL = 10_000_000
MOST_THREADS = 4
# The header that R's write.table gives by default.
_QUOTED_NAMES = re.compile(r'"[^"]*"( "[^"]*")+\s*')


class DelimitedText:
    """A `RowSource` for delimited text. `option` names the encoding's setting, for messages.

    If the first line is the only `wanted` name, the file has that one column.
    """

    unit = "line"

    def __init__(
        self, path: Path, encoding: str | None, option: str, wanted: Collection[str] = ()
    ) -> None:
        self._path, self._encoding, self._option = path, encoding or "UTF-8", option
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_QUOTED_CELL))
        with self._lines() as lines:
            self._first_line = next((line for line in lines if line.strip()), "")
            if "\0" in self._first_line:
                raise UnicodeError("its first line holds NUL characters")
        is_one_column = folded_names([self._first_line.strip().strip('"')]) == folded_names(wanted)
        self._literal_tabs = not is_one_column and self._has_literal_quotes()
        self.separator = "," if is_one_column else self._find_separator()
        self.may_have_row_names = self.separator == "\t" or self._first_line.startswith('"')

    def head(self) -> list[Record]:
        with self._lines() as lines:
            return records.first_filled(self._records(lines, self.separator))

    def tables(self, after: int, width: int, rows: int) -> Iterator[pa.Table]:
        """Split regular lines with pyarrow, and the rest with `csv`, which locates errors."""
        with self._lines() as lines:
            spans = self._spans(lines, self.separator, 1)
            number = 1 + next(end for at, _, end in spans if at == after)
            while some := list(islice(lines, rows)):
                end = number + len(some)
                if (columns := self._split(some, width)) is not None:
                    yield records.numbered(columns, np.arange(number, end))
                    number = end
                    continue
                found, trim = [], self._is_padded("".join(some))
                # The last record may go on into the lines that follow.
                for first, cells, last in self._spans(
                    chain(some, lines), self.separator, number, trim
                ):
                    if last > first:
                        self._refuse_stray_quotes(first, last, cells)
                    is_blank = not some[first - end].strip()
                    found.append((first, [] if is_blank else cells))
                    if (number := last + 1) >= end:
                        break
                yield records.table_of(found, width, self.unit, may_be_short=False)

    @contextmanager
    def _lines(self) -> Iterator[Iterator[str]]:
        opened: Any = gzip.open if self._path.suffix.lower() == ".gz" else open
        try:
            "".encode(self._encoding)
        except (LookupError, ValueError):
            raise InputError(
                f"{self._option} is '{self._encoding}', which is not a known text encoding; "
                "examples are cp1252, utf-16 and shift_jis"
            ) from None
        try:
            with opened(self._path, "rt", encoding=self._encoding, newline="") as file:
                yield chain([file.readline().removeprefix("\ufeff")], file)
        except UnicodeError as error:
            raise InputError(
                f"it is not {self._encoding} text ({error}); give its encoding as {self._option}, "
                "such as cp1252 or utf-16, or save it as CSV UTF-8"
            ) from None
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"it is not a whole gzip file ({error})") from None

    def _has_literal_quotes(self) -> bool:
        """Whether this is tab-separated text in which quotation marks enclose nothing.

        It is if some line has a mark out of place, and from there on all have the usual tabs.
        """
        with self._lines() as lines:
            filled = (line for line in lines if line.strip())
            head = list(islice(filled, HEAD_ROWS))
            tabs = max(multimode(line.count("\t") for line in head), default=0)
            rest = dropwhile(_is_well_quoted, chain(head, filled) if tabs else ())
            return {line.count("\t") for line in rest} == {tabs}

    def _quotes(self, separator: str) -> bool:
        return not (self._literal_tabs and separator == "\t")

    def _find_separator(self) -> str:
        if _QUOTED_NAMES.fullmatch(self._first_line):
            return " "
        regularity = {separator: self._regularity(separator) for separator in SEPARATORS}
        best = max(SEPARATORS, key=regularity.__getitem__)
        return best if regularity[best] else ","

    def _regularity(self, separator: str) -> int:
        """How many of the first lines the separator cuts into the same number of cells."""
        widths: Counter[int] = Counter()
        with self._lines() as lines, suppress(InputError):
            for _, cells in islice(self._records(lines, separator), HEAD_ROWS):
                widths[len(cells)] += len(cells) > 1
        return max(widths.values(), default=0)

    def _is_padded(self, text: str) -> bool:
        """Whether spaces before a cell are padding. If not, they are part of its value."""
        if self.separator == " " or f"{self.separator} " in self._first_line:
            return True
        return ' "' in text and bool(re.search(f'(?:^|[\r\n{self.separator}]) +"', text))

    def _split(self, lines: list[str], width: int) -> list[pa.Array] | None:
        """Split lines into columns. Return None unless each is a row of `width` regular cells."""
        text, separator = "".join(lines), re.escape(self.separator)
        if self.separator == " " or text.startswith("\ufeff") or any(map(str.isspace, lines)):
            return None
        if (quotes := self._quotes(self.separator)) and '"' in text:
            cell = f'(?:"(?:(?:[^" ]|"")(?:[^"]|"")*)?"|[^"{separator}]*)'
            regular = compute.match_substring_regex(
                lines, rf"^{cell}(?:{separator}{cell})*[\r\n]*$"
            )
            if not compute.all(regular).as_py():
                return None
        names, content = list(map(str, range(width))), text.encode()
        # A block for each thread. Every block has a cost for each column, so they are few.
        block_size = len(content) // min(pa.cpu_count(), MOST_THREADS) + 4 * max(map(len, lines))
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(content),
                arrow_csv.ReadOptions(block_size=block_size, column_names=names),
                arrow_csv.ParseOptions(delimiter=self.separator, quote_char=quotes and '"'),
                arrow_csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(names, pa.large_string())
                ),
            )
        except pa.ArrowInvalid:
            return None
        if self._is_padded(text):
            return [compute.ascii_ltrim(column, " ") for column in table.columns]
        return table.columns

    def _refuse_stray_quotes(self, first: int, last: int, cells: list[str]) -> None:
        """Raise if two stray quotes have joined the lines between them into one row.

        Unlike a cell with real line breaks, each such line is a complete row without the quotes.
        """
        spaced = self.separator + " "
        for at, cell in enumerate(cells):
            is_prose = self.separator in ",;" and spaced in cell and spaced not in self._first_line
            rows = [line.split(self.separator) for line in re.split(r"[\r\n]+", cell)]
            if is_prose or len(rows) == 1 or len(cells) == 1:
                continue
            rows[0], rows[-1] = cells[:at] + rows[0], rows[-1] + cells[at + 1 :]
            if all(len(row) == len(cells) for row in rows) and self._are_data(rows, skip=at):
                raise InputError(
                    f"line {first} opens a quotation mark that closes on line {last}, so that "
                    f"{len(rows)} rows would become one; put a value that holds a quotation mark "
                    'in quotes and double the mark, as in "5"""'
                )

    def _are_data(self, rows: list[list[str]], skip: int) -> bool:
        """Whether `rows` look like data in every column but `skip`.

        Three full rows are data. Otherwise no column may hold both numbers and words, and one must
        hold two numbers, or two values that the file's first rows have there.
        """
        columns = {at: cells for at, cells in enumerate(zip(*rows, strict=True)) if at != skip}
        if len(rows) > 2 and all(map(all, columns.values())):
            return True
        if any({True, False} <= set(map(looks_like_number, one)) for one in columns.values()):
            return False
        return any(
            sum(
                bool(looks_like_number(cell)) or (at, cell.strip()) in self._head_values
                for cell in cells
            )
            > 1
            for at, cells in columns.items()
        )

    @cached_property
    def _head_values(self) -> set[tuple[int, str]]:
        """The (column, value) pairs of the first rows."""
        return {(at, c.strip()) for _, row in self.head() for at, c in enumerate(row) if c.strip()}

    def _records(self, lines: Iterable[str], separator: str) -> Iterator[Record]:
        return ((first, cells) for first, cells, _ in self._spans(lines, separator, 1))

    def _spans(
        self, lines: Iterable[str], separator: str, start: int, trim: bool = True
    ) -> Iterator[tuple[int, list[str], int]]:
        """Yield each record's first line number, its cells and its last line number."""
        quoting: Any = csv.QUOTE_MINIMAL if self._quotes(separator) else csv.QUOTE_NONE
        reader = csv.reader(
            lines, delimiter=separator, quoting=quoting, skipinitialspace=trim, strict=True
        )
        first = start
        try:
            for cells in reader:
                yield first, cells, start + reader.line_num - 1
                first = start + reader.line_num
        except csv.Error as error:
            raise InputError(
                f"line {first} has a quotation mark out of place, or a cell of over "
                f"{LONGEST_QUOTED_CELL:,} characters ({error})"
            ) from None


def _is_well_quoted(line: str) -> bool:
    """Whether each tab-separated cell that starts with a quotation mark also ends with it."""
    try:
        return '"' not in line or bool(next(csv.reader([line], delimiter="\t", strict=True)))
    except csv.Error:
        return False
