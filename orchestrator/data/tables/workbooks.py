"""Read the rows of one sheet of an xlsx file, as Excel shows them."""

import warnings
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from xml.parsers import expat

import pyarrow as pa
from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet.cell_range import CellRange

from members.errors import InputError
from orchestrator.data.tables import records
from orchestrator.data.tables.records import Record, first_filled, folded_names, header_index


class Worksheet:
    """A `RowSource`: the sheet called `name`, or else the one whose header has the `wanted` names.

    `others` lists the sheets that were passed over.
    """

    unit = "row"
    may_have_row_names = False

    def __init__(self, path: Path, name: str | None, wanted: Collection[str]) -> None:
        self._path = path
        with _opened(path) as sheets:
            titles = [title for title in sheets if sheets[title].sheet_state == "visible"]
            if name in sheets and first_filled(_records(sheets[name])):
                titles = [name]
            heads = {title: first_filled(_records(sheets[title])) for title in titles}
            filled = [title for title in heads if heads[title]]
            if not filled:
                raise InputError("it has no rows of data")
            self.name, *self.others = sorted(filled, key=lambda t: _sheet_rank(heads[t], wanted))
            head = heads[self.name]
            header_row, header = head[header_index(head, wanted)]
            # A range across columns, down to the header, is a title or a heading for a group.
            self._merged = [
                area
                for area in _merged_ranges(sheets[self.name])
                if area.min_col == area.max_col or area.min_row > header_row
            ]
        width = max(at for at, cell in enumerate(header, 1) if cell.strip())
        for area in self._merged:  # A range that reaches beyond the table adds no column to it.
            area.max_col = max(min(area.max_col, width), area.min_col)

    def head(self) -> list[Record]:
        with _opened(self._path) as sheets:
            return first_filled(self._unmerged(sheets[self.name]))

    def tables(self, after: int, width: int, rows: int) -> Iterator[pa.Table]:
        with _opened(self._path) as sheets:
            below = islice(self._unmerged(sheets[self.name]), after, None)
            found = ((at, cells if any(cells) else []) for at, cells in below)
            while some := list(islice(found, rows)):
                # A sheet does not store the empty cells at a row's end.
                yield records.table_of(some, width, self.unit, may_be_short=True)

    def _unmerged(self, sheet: Any) -> Iterator[Record]:
        """Yield the rows, with the value of each merged range copied into all of its cells."""
        starting = defaultdict(list)
        for area in self._merged:
            starting[area.min_row].append(area)
        active: list[tuple[CellRange, str]] = []
        for number, cells in _records(sheet):
            active = [(area, value) for area, value in active if area.max_row >= number]
            filled, continued = sum(bool(cell.strip()) for cell in cells), len(active)
            active += [
                (a, "".join(cells[a.min_col - 1 : a.min_col])) for a in starting.get(number, ())
            ]
            # Otherwise the row is the lower half of a tall row, or a note across the columns.
            if filled and filled + continued > 1:
                for area, value in active:
                    cells += [""] * (area.max_col - len(cells))
                    cells[area.min_col - 1 : area.max_col] = [value] * area.size["columns"]
            yield number, cells


class _WithoutCharts(ExcelReader):
    def read_chartsheet(self, sheet: Any, rel: Any) -> None:
        """Skip chart sheets: they have no cells, and openpyxl fails on an empty one."""


@contextmanager
def _opened(path: Path) -> Iterator[dict[str, Any]]:
    """Open a workbook and yield its sheets by name. Formulas give their saved values."""
    try:
        reader = _WithoutCharts(path, read_only=True, data_only=True)
        with closing(reader.archive):
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Of styles and extensions, which hold no cell.
                reader.read()
            yield {sheet.title: sheet for sheet in reader.wb.worksheets}
    except (InputError, PermissionError):
        raise
    except Exception as error:  # A damaged archive, or its XML, can raise nearly anything.
        raise InputError(f"it is not a whole xlsx file, or has a password ({error})") from None


def _records(sheet: Any) -> Iterator[Record]:
    sheet.reset_dimensions()  # Some programs record them wrongly.
    return enumerate((list(map(_formatted, row)) for row in sheet.rows), 1)


def _formatted(cell: Any) -> str:
    """Convert a cell to text, with the leading zeros that its format adds, as in 00501."""
    if type(cell.value) is int and set(cell.number_format) == {"0"}:
        return str(cell.value).zfill(len(cell.number_format))
    return records.cell_text(cell.value)


def _merged_ranges(sheet: Any) -> list[CellRange]:
    """Parse the merged ranges from the XML, since openpyxl's read-only mode omits them."""
    ranges = []

    def note(tag: str, attributes: dict[str, str]) -> None:
        if tag.endswith("mergeCell"):
            ranges.append(CellRange(attributes["ref"]))

    parser = expat.ParserCreate()
    parser.StartElementHandler = note
    with sheet._get_source() as xml:
        parser.ParseFile(xml)
    return ranges


def _sheet_rank(head: list[Record], wanted: Collection[str]) -> tuple[bool, int]:
    """Sort key for sheets: the widest with the `wanted` names first, as notes may have them too.

    With none wanted, the first sheet wins that has two columns or more.
    """
    header = folded_names(head[header_index(head, wanted)][1]) - {""}
    return not folded_names(wanted) <= header, -len(header) if wanted else -min(len(header), 2)
