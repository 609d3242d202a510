"""Find a table's header among its first rows."""

import re
from collections.abc import Collection, Iterable
from itertools import pairwise

from members.data.preprocessing.cells import column_name
from members.data.preprocessing.numbers import looks_like_number
from members.errors import InputError
from orchestrator.data.tables.records import Record, RowSource

_YEAR = re.compile(r"\s*(19|20)\d\d\s*")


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
