"""Parse a table's rows into NumPy arrays, and encode those as features.

pandas parses any table. Its overhead would be most of the time for one row, so a few rows of plain
cells are parsed without it. Both ways give `ParsedRows`, and share all that follows.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import category_of, float_columns, number_of, texts
from members.data.preprocessing.columns import Numeric, Unseen
from members.data.preprocessing.layout import TableLayout
from members.data.preprocessing.numbers import AMBIGUOUS, floats_of

# pandas is quicker for a DataFrame or an array with more rows, and for a list with more.
FEW_ROWS, FEW_LISTED = 128, 8192


class ParsedRows(NamedTuple):
    """The values of a table's cells. `places` names the rows in messages.

    `numbers` has a column for each numeric one, and `others` the categories' codes or the times of
    each other one. `blank` marks the rows whose cells are all empty.
    """

    places: pd.Index
    numbers: NDArray[np.float64]
    others: list[NDArray[Any]]
    blank: NDArray[np.bool_]


class RowEncoder:
    """Parses and encodes the rows of one layout. All numeric columns are handled at once."""

    def __init__(self, layout: TableLayout) -> None:
        self._layout, self._names, self._width = layout, layout.names, layout.width
        placed = list(zip(layout.columns, layout.spans, strict=True))
        self._others = [(one, span) for one, span in placed if not isinstance(one, Numeric)]
        self._numeric = [one for one in layout.columns if isinstance(one, Numeric)]
        starts = [span.start for one, span in placed if isinstance(one, Numeric)]
        self._starts = np.array(starts, np.intp)
        self._flagged = np.array([one.flagged for one in self._numeric], bool)
        self._compressed = [(at, one) for at, one in enumerate(self._numeric) if one.scale]
        fields = [(one.mean, one.std, *one.usual) for one in self._numeric]
        self._mean, self._std, self._low, self._high = np.array(fields).reshape(-1, 4).T

    def parse(self, frame: pd.DataFrame) -> ParsedRows:
        """Parse a frame that has the layout's columns. Raise on a cell that cannot be read."""
        numbers = self._numbers_in(frame)
        blank, others = self._without_numbers(numbers), []
        for column, _ in self._others:
            others.append(column.parse(cells := self._layout.cells(frame, column.name)))
            if blank.any():
                blank[blank] = texts(cells[blank]) == ""
        return ParsedRows(frame.index, numbers, others, blank)

    def parse_few(self, inputs: Any, index: pd.Index | None = None) -> ParsedRows | None:
        """Parse a few rows without pandas. Return None if they need it, if only for its message."""
        if not (rows := self._listed(inputs)):
            return None
        try:
            if codes := self._layout.missing_codes:
                rows = [
                    {n: None if codes.holds(row[n]) else row[n] for n in self._names}
                    for row in rows
                ]
            cells = [[row[column.name] for column in self._numeric] for row in rows]
            if self._layout.decimal == "," and any(map(_has_ambiguous_number, cells)):
                return None
            numbers = self._emptied(np.array([list(map(number_of, row)) for row in cells], float))
            blank, others = self._without_numbers(numbers), []
            for column, _ in self._others:
                others.append(column.parse_few([row[column.name] for row in rows]))
            for at in blank.nonzero()[0]:
                blank[at] = not any(category_of(rows[at][one.name]) for one, _ in self._others)
        except (KeyError, ValueError, TypeError, OverflowError):
            return None
        if index is None:
            index = inputs.index if isinstance(inputs, pd.DataFrame) else pd.RangeIndex(len(rows))
        return ParsedRows(index, numbers, others, blank)

    def features(self, parsed: ParsedRows, rows: slice = slice(None)) -> NDArray[np.float32]:
        """Encode some of the parsed rows."""
        values = parsed.numbers[rows].copy(order="F")
        empty = np.isnan(values)
        with np.errstate(over="ignore"):
            for at, numeric in self._compressed:
                values[:, at] = numeric.compressed(values[:, at])
            standard = (values - self._mean) / self._std
        standard[empty & self._flagged] = 0
        # Columns are filled where each is contiguous, which is several times faster.
        features = np.empty((len(values), self._width), np.float32, order="F")
        features[:, self._starts] = np.minimum(np.maximum(standard, -1e30), 1e30)
        features[:, self._starts[self._flagged] + 1] = empty[:, self._flagged]
        for (column, span), found in zip(self._others, parsed.others, strict=True):
            column.encode(found[rows], features[:, span])
        return np.ascontiguousarray(features)

    def unseen(self, parsed: ParsedRows) -> list[Unseen]:
        """Find values that are unlike training's, and rows that have no input at all."""
        places, numbers, others, blank = parsed
        odd = (numbers < self._low) | (numbers > self._high) | (np.isnan(numbers) & ~self._flagged)
        found = []
        for at in odd.any(axis=0).nonzero()[0]:
            found += self._numeric[at].unseen(numbers[:, at], places)
        for (column, _), values in zip(self._others, others, strict=True):
            found += column.unseen(values, places)
        found.sort(key=lambda one: self._names.index(one.column))
        what = "no input at all, as a note below a table would; they are predicted all the same"
        return found + Unseen.among(places, blank, "", "blank", what)

    def _numbers_in(self, frame: pd.DataFrame) -> NDArray[np.float64]:
        layout, names = self._layout, [column.name for column in self._numeric]
        layout.check_signs(frame)
        ready = {n: one for n, one in float_columns(frame).items() if not np.isinf(one).any()}
        unread = {name: layout.cells(frame, name) for name in names if name not in ready}
        ready |= floats_of(unread, layout.decimal)
        by_column = np.array([ready[name] for name in names]).reshape(len(names), len(frame))
        return self._emptied(by_column.T)

    def _emptied(self, numbers: NDArray[np.float64]) -> NDArray[np.float64]:
        codes = self._layout.missing_codes
        return np.where(np.isin(numbers, codes.numbers), np.nan, numbers) if codes else numbers

    def _without_numbers(self, numbers: NDArray[np.float64]) -> NDArray[np.bool_]:
        """Mask the rows that may be blank. In a table of one column, an empty cell is usual."""
        return np.logical_and(np.isnan(numbers).all(axis=1), len(self._names) > 1)

    def _listed(self, inputs: Any) -> list[dict[str, Any]] | None:
        """Convert the inputs to a dict for each row, unless they are many or of another shape."""
        if isinstance(inputs, pd.DataFrame):
            if len(inputs) > FEW_ROWS or not inputs.columns.is_unique:
                return None
            inputs = _as_dicts(inputs.to_numpy(object), inputs.columns.tolist())
        elif isinstance(inputs, np.ndarray):
            names = self._names[: len(self._names) - len(self._layout.constants)]
            fits = inputs.shape[1:] == (len(names),) and inputs.dtype.kind in "fiO"
            inputs = _as_dicts(inputs, names) if fits and len(inputs) <= FEW_ROWS else None
        elif isinstance(inputs, Mapping):
            inputs = [inputs]
        if not isinstance(inputs, list) or len(inputs) > FEW_LISTED:
            return None
        are_rows = all(isinstance(row, Mapping) for row in inputs)
        return list(map(self._layout.completed, inputs)) if are_rows else None


def _as_dicts(cells: NDArray[Any], names: Sequence[Any]) -> list[dict[Any, Any]]:
    return [dict(zip(names, row, strict=True)) for row in cells.tolist()]


def _has_ambiguous_number(cells: Sequence[object]) -> bool:
    return any(isinstance(cell, str) and re.match(AMBIGUOUS, cell) for cell in cells)
