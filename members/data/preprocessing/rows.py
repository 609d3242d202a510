"""Encode a few rows without pandas, whose overhead would be most of the time for one row."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import category_of, column_name, number_of
from members.data.preprocessing.columns import Date, Numeric, Unseen
from members.data.preprocessing.dates import iso_moments
from members.data.preprocessing.missing import MissingCodes
from members.data.preprocessing.numbers import AMBIGUOUS

if TYPE_CHECKING:
    from members.data.preprocessing.tables import TableFormat

# For a longer DataFrame, pandas is quicker.
FEW_ROWS = 128


class RowEncoder:
    """Gives what `TableFormat.encode` and `unseen` give, or None for inputs that need pandas."""

    # An earlier version's pickle lacks these.
    _missing: MissingCodes | None = None
    _has_commas = False
    _defaults: Mapping[str, float | str] = {}

    def __init__(self, form: "TableFormat") -> None:
        self._missing, self._has_commas = form.missing_codes, form.decimal == ","
        self._names, self._width, self._defaults = form.names, form.width, form.defaults
        placed = list(enumerate(zip(form.columns, form.spans, strict=True)))
        self._others = [
            (at, one, span) for at, (one, span) in placed if not isinstance(one, Numeric)
        ]
        numeric = [(at, one, span) for at, (one, span) in placed if isinstance(one, Numeric)]
        self._numeric, self._places = [one for _, one, _ in numeric], [at for at, *_ in numeric]
        self._features = np.array([span.start for *_, span in numeric], np.intp)
        self._flagged = np.array([one.flagged for one in self._numeric], bool)
        self._flags = self._features[self._flagged] + 1
        self._compressed = [(at, one) for at, one in enumerate(self._numeric) if one.scale]
        fields = [(one.mean, one.std, *one.usual) for one in self._numeric]
        self._mean, self._std, self._low, self._high = np.array(fields).reshape(-1, 4).T

    def encode(
        self, inputs: Any, index: pd.Index | None = None
    ) -> tuple[NDArray[np.float32], list[Unseen]] | None:
        """Return the features and what is unlike training. `index` names the rows in messages."""
        if not (rows := self._cells(inputs)):
            return None
        if index is None:
            index = inputs.index if isinstance(inputs, pd.DataFrame) else pd.RangeIndex(len(rows))
        if missing := self._missing:
            rows = [[None if missing.holds(cell) else cell for cell in row] for row in rows]
        if self._has_commas and any(_is_ambiguous(row[at]) for row in rows for at in self._places):
            return None
        try:
            numbers = np.array([[number_of(row[at]) for at in self._places] for row in rows], float)
            return self._encoded(rows, missing.emptied(numbers) if missing else numbers, index)
        except (ValueError, TypeError, OverflowError):  # The path through pandas names the cause.
            return None

    def _cells(self, inputs: Any) -> Sequence[Sequence[Any]] | None:
        """Return each row's cells in the format's order, if the columns have its exact names."""
        if isinstance(inputs, pd.DataFrame):
            if len(inputs) > FEW_ROWS or not inputs.columns.is_unique:
                return None
            names = inputs.columns.tolist()
            inputs = [
                dict(zip(names, row, strict=True)) for row in inputs.to_numpy(object).tolist()
            ]
        elif isinstance(inputs, np.ndarray):
            fits = inputs.shape[1:] == (len(self._names) - len(self._defaults),)
            if not fits or inputs.dtype.kind not in "fiO" or len(inputs) > FEW_ROWS:
                return None
            return [[*row, *self._defaults.values()] for row in inputs.tolist()]
        elif isinstance(inputs, Mapping):
            inputs = [inputs]
        if not isinstance(inputs, list) or not all(isinstance(row, Mapping) for row in inputs):
            return None
        try:
            rows = (completed(row, self._names, self._defaults) for row in inputs)
            return [[row[name] for name in self._names] for row in rows]
        except KeyError:
            return None

    def _encoded(
        self, rows: Sequence[Sequence[Any]], numbers: NDArray[np.float64], index: pd.Index
    ) -> tuple[NDArray[np.float32], list[Unseen]] | None:
        features = np.zeros((len(rows), self._width), np.float32)
        empty = np.isnan(numbers)
        self._standardise(numbers, empty, features)
        odd = (numbers < self._low) | (numbers > self._high) | (empty & ~self._flagged)
        unseen = {
            self._places[at]: self._numeric[at].unseen(numbers[:, at], index)
            for at in odd.any(axis=0).nonzero()[0]
        }
        blank = np.flatnonzero(empty.all(axis=1)).tolist()
        for at, column, span in self._others:
            cells = [row[at] for row in rows]
            blank = [row for row in blank if not category_of(cells[row])]
            if _encode_and_check(column, cells, features[:, span]):
                unseen[at] = column.unseen(pd.Series(cells, index, name=column.name))
        if blank and len(self._names) > 1:
            return None
        return features, [one for at in sorted(unseen) for one in unseen[at]]

    def _standardise(
        self, numbers: NDArray[np.float64], empty: NDArray[np.bool_], out: NDArray[np.float32]
    ) -> None:
        values = numbers.copy()
        with np.errstate(over="ignore"):
            for at, column in self._compressed:
                values[:, at] = column.compressed(values[:, at])
            standard = (values - self._mean) / self._std
        standard[empty & self._flagged] = 0
        out[:, self._features] = np.minimum(np.maximum(standard, -1e30), 1e30)
        out[:, self._flags] = empty[:, self._flagged]


def completed(
    row: Mapping[Any, Any], names: Collection[str], defaults: Mapping[str, Any]
) -> Mapping[Any, Any]:
    """Give a row each optional column: from its own key in another case, or else the default."""
    if defaults.keys() <= row.keys():
        return row
    others = {column_name(key).casefold(): row[key] for key in row.keys() - names}
    return {name: others.get(name.casefold(), one) for name, one in defaults.items()} | {**row}


def _is_ambiguous(cell: object) -> bool:
    return isinstance(cell, str) and bool(re.match(AMBIGUOUS, cell))


def _encode_and_check(column: Any, cells: list[Any], out: NDArray[np.float32]) -> bool:
    """Encode a column of categories or dates, and return whether it has something to report."""
    if isinstance(column, Date):
        if (moments := iso_moments(cells)) is None:
            moments = column.moments(pd.Series(cells))
        column.encode_moments(moments, out)
        return bool(np.logical_or(*column.far_and_empty(moments)).any())
    codes = [column.code_of_cell(cell) for cell in cells]
    column.encode_codes(np.array(codes), out)
    return column.complete and -1 in codes
