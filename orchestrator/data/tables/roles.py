"""Read the columns that `data.group`, `data.time` and `data.weight` name."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype

from members.data.preprocessing.cells import EMPTY, column_name, numbers, place, texts
from members.data.preprocessing.dates import clocks_of, offsets_of, order_of
from members.errors import InputError
from orchestrator.data.splits import Rows
from orchestrator.data.tables.dates import date_orders, holds_dates, last_year_of
from orchestrator.data.tables.source import SourceTable

Floats = NDArray[np.float64]


class RowSample(NamedTuple):
    """The weight and the group's number of each row of a split. None if equal, or independent."""

    weights: NDArray[np.float32] | None = None
    groups: Rows | None = None

    def subset(self, rows: NDArray[np.intp]) -> "RowSample":
        weights = None if self.weights is None else self.weights[rows]
        return RowSample(weights, None if self.groups is None else self.groups[rows])

    @classmethod
    def joined(cls, parts: list[tuple["RowSample", int]]) -> "RowSample":
        """Join samples, each given with its number of rows. Two of them share no group."""
        weights = groups = None
        if any(one.weights is not None for one, _ in parts):
            each = [np.ones(rows) if one.weights is None else one.weights for one, rows in parts]
            weights = np.concatenate(each, dtype=np.float32)
        if numbers := [one.groups for one, _ in parts if one.groups is not None]:
            apart = np.concatenate([one * len(parts) + at for at, one in enumerate(numbers)])
            groups = pd.factorize(apart)[0].astype(np.int64)
        return cls(weights, groups)

    @property
    def arrays(self) -> list[NDArray[np.generic]]:
        return [one for one in self if one is not None]


def sample_of(table: SourceTable, rows: pd.DataFrame) -> RowSample:
    """Return weights and groups. Weights average 1 in float32, so their unit does not matter."""
    weights, groups = weights_of(table, rows), groups_of(table, rows)
    scaled = None
    if weights is not None and len(weights) and np.ptp(weights):
        shares = weights / weights.max()
        scaled = (shares / shares.mean()).clip(1e-30).astype(np.float32)
    return RowSample(scaled, None if groups is None else pd.factorize(groups)[0].astype(np.int64))


def groups_of(table: SourceTable, rows: pd.DataFrame) -> pd.Series | None:
    if not (name := _present(table.settings.group, rows)):
        return None
    with table.error_context():
        groups, missing = texts(rows[name], literal=True), table.settings.missing
        empty = groups.isin(EMPTY if missing is None else ["", *missing]).to_numpy(bool)
        word = groups[empty].iloc[0] if missing is None and empty.any() else ""
        advice = f", or if '{word}' names a group, set data.missing = []" if word else ""
        _refuse_empty("group", rows[name], empty, advice)
    return groups


def times_of(table: SourceTable, rows: pd.DataFrame) -> Floats | None:
    """Return numbers as they are, and dates as seconds in UTC."""
    if not (name := _present(table.settings.time, rows)):
        return None
    cells, frame = rows[name], table.frame
    with table.error_context():
        if is_numeric_dtype(cells) or not holds_dates(frame[name]):
            advice = "; data.time takes numbers, or dates such as 2021-03-04"
            times = numbers(table.values(rows, name), advice)
        else:
            if not (order := table.settings.date_order or order_of(frame[name])):
                dates = [one for one in map(str, frame) if holds_dates(frame[one])]
                order = date_orders(frame, dates, None)[name]
            interpret = table.rules.interpret_dates
            last_year = last_year_of(frame[name], order) if interpret else None
            advice = 'set data.date_order to "dmy", "mdy" or "ymd"'
            clocks, zones = clocks_of(cells, order, advice, last_year)
            if not interpret:  # Ignore names such as EST.
                zones[[str(zone).isalpha() for zone in zones]] = ""
            ahead = np.nan_to_num(offsets_of(zones) / np.timedelta64(1, "s"))
            times = np.where(np.isnat(clocks), np.nan, clocks.astype(float) - ahead)
        _refuse_empty("time", cells, np.isnan(times))
    return times


def weights_of(table: SourceTable, rows: pd.DataFrame) -> Floats | None:
    if not (name := _present(table.settings.weight, rows)):
        return None
    with table.error_context():
        weights = numbers(table.values(rows, name), "; data.weight takes numbers from 0 up")
        _refuse_empty("weight", rows[name], np.isnan(weights))
        if (weights < 0).any():
            at = int((weights < 0).argmax())
            raise InputError(
                f"{place(rows, at)}: the weight '{name}' is {weights[at]:g}, and data.weight "
                "cannot be negative"
            )
    return weights


def without_weightless(table: SourceTable, rows: pd.DataFrame) -> pd.DataFrame:
    """Leave out the rows of weight 0, as if the table did not have them."""
    if (weights := weights_of(table, rows)) is None or weights.all():
        return rows
    first = place(rows, int((weights == 0).argmax()))
    if not weights.any():
        with table.error_context():
            raise InputError(
                f"the weight '{table.settings.weight}' is 0 in every row, from {first} on; "
                "data.weight needs some above 0"
            )
    table.notes.append(
        f"Skipping {(weights == 0).sum():,} row(s) of weight 0; the first is {first}"
    )
    return rows[weights > 0]


def _present(setting: str | None, rows: pd.DataFrame) -> str | None:
    """Return the column that a setting names, or None: a table that is only scored may lack it."""
    return name if setting and (name := column_name(setting)) in rows else None


def _refuse_empty(key: str, cells: pd.Series, empty: NDArray[np.bool_], advice: str = "") -> None:
    if empty.any():
        raise InputError(
            f"{place(cells, int(empty.argmax()))}: the {key} '{cells.name}' is empty (in "
            f"{empty.sum():,} row(s)), and data.{key} needs one in every row; fill the cell or "
            f"remove the row{advice}"
        )
