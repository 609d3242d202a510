"""Read some rows of a table: their inputs, targets, weights, groups and times."""

from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype

from members.data.preprocessing.cells import EMPTY, column_name, numbers, place, texts
from members.data.preprocessing.columns import Date, Numeric
from members.data.preprocessing.dates import DateOrder, clocks_of, offsets_of, order_of
from members.data.preprocessing.tables import TableFormat
from members.data.preprocessing.targets import labels_of, presence_of
from members.errors import InputError
from members.likelihoods import TaskKind
from orchestrator.data.splits import RowNumbers
from orchestrator.data.tables import targets
from orchestrator.data.tables.dates import date_orders, holds_dates, last_year_of
from orchestrator.data.tables.files import NoRows
from orchestrator.data.tables.outliers import Floats
from orchestrator.data.tables.source import SourceTable
from orchestrator.data.tables.targets import Target


class RowSample(NamedTuple):
    """The weight and the group's number of each row of a split. None if equal, or independent."""

    weights: NDArray[np.float32] | None = None
    groups: RowNumbers | None = None

    @classmethod
    def of(cls, weights: Floats | None, groups: Any) -> "RowSample":
        """Number the groups, and scale the weights to average 1, so that they have no unit."""
        scaled = None
        if weights is not None and len(weights) and np.ptp(weights):
            shares = weights / weights.max()
            scaled = (shares / shares.mean()).clip(1e-30).astype(np.float32)
        return cls(scaled, None if groups is None else pd.factorize(groups)[0].astype(np.int64))

    def subset(self, rows: NDArray[np.intp]) -> "RowSample":
        weights = None if self.weights is None else self.weights[rows]
        return RowSample(weights, None if self.groups is None else self.groups[rows])

    @classmethod
    def joined(cls, samples: Mapping[str, Self], rows: Mapping[str, RowNumbers]) -> "RowSample":
        """Join those `rows` of several splits. Two of them share no group."""
        parts = [(samples[split].subset(own), len(own)) for split, own in rows.items()]
        weights = groups = None
        if any(one.weights is not None for one, _ in parts):
            each = [np.ones(rows) if one.weights is None else one.weights for one, rows in parts]
            weights = np.concatenate(each, dtype=np.float32)
        if numbers := [one.groups for one, _ in parts if one.groups is not None]:
            apart = np.concatenate([one * len(parts) + at for at, one in enumerate(numbers)])
            groups = pd.factorize(apart)[0].astype(np.int64)
        return cls(weights, groups)

    @property
    def arrays(self) -> dict[str, NDArray[Any]]:
        return {name: values for name, values in self._asdict().items() if values is not None}


class Clock(NamedTuple):
    """How `data.time` is read: as numbers, or as dates with that order and century."""

    has_dates: bool
    order: DateOrder | None = None
    last_year: int | None = None


class TableRows(NamedTuple):
    """Some rows of a table, together with the table, which parses their numbers."""

    table: SourceTable
    rows: pd.DataFrame

    @classmethod
    def labelled(
        cls, table: SourceTable, target: Target, inputs: list[str], task: TaskKind
    ) -> Self:
        """Return the table's rows that have a target, and a weight above 0."""
        with table.error_context():
            rows = table.labelled(target, inputs, task == "regression")
        if (weights := cls(table, rows).weights()) is None or weights.all():
            return cls(table, rows)
        if not weights.any():
            with table.error_context():
                raise NoRows(
                    f"the weight '{table.settings.weight}' is 0 in every row, from "
                    f"{place(rows, 0)} on; data.weight needs some above 0"
                )
        table.note_skipped(rows, weights == 0, "of weight 0")
        return cls(table, rows[weights > 0])

    def subset(self, positions: NDArray[Any]) -> Self:
        return self._replace(rows=self.rows.iloc[positions])

    def inputs(self, form: TableFormat) -> pd.DataFrame:
        """Return the format's columns, with their numbers and dates parsed."""
        with self.table.error_context():
            inputs = self.table.with_floats(form.matched(self.rows), form.names_of(Numeric))
            for date in (column for column in form.columns if isinstance(column, Date)):
                inputs[date.name] = date.moments(inputs[date.name])
            return inputs

    def targets(self, target: Target, classes: list[str]) -> NDArray[Any]:
        """Return labels, or floats if there are no classes. Several targets get a column each."""
        with self.table.error_context():
            if isinstance(target, str) and classes:
                return labels_of(self.rows[target], classes)
            if isinstance(target, str):
                return self._numbers(target, targets.ADVICE)
            if classes:
                return np.column_stack([presence_of(self.rows[n]) for n in target])
            advice = "; correct or empty the cell"
            return np.column_stack([self._numbers(name, advice) for name in target])

    def sample(self) -> RowSample:
        return RowSample.of(self.weights(), self.groups())

    def groups(self) -> pd.Series | None:
        if not (name := self._role("group")):
            return None
        with self.table.error_context():
            groups, missing = texts(self.rows[name], literal=True), self.table.settings.missing
            empty = groups.isin(EMPTY if missing is None else ["", *missing]).to_numpy(bool)
            word = groups[empty].iloc[0] if missing is None and empty.any() else ""
            advice = f", or if '{word}' names a group, set data.missing = []" if word else ""
            _refuse_empty("group", self.rows[name], empty, advice)
        return groups

    def clock(self) -> Clock:
        """Find out from the whole table how its times are written."""
        name, frame = self._role("time"), self.table.frame
        if not name or is_numeric_dtype(frame[name]) or not holds_dates(frame[name]):
            return Clock(has_dates=False)
        with self.table.error_context():
            if not (order := self.table.settings.date_order or order_of(frame[name])):
                dates = [one for one in map(str, frame) if holds_dates(frame[one])]
                order = date_orders(frame, dates, None)[name]
            interpret = self.table.rules.interpret_dates
            return Clock(True, order, last_year_of(frame[name], order) if interpret else None)

    def times(self, clock: Clock | None = None) -> Floats | None:
        """Return numbers as they are, and dates as seconds in UTC."""
        if not (name := self._role("time")):
            return None
        cells, (has_dates, order, last_year) = self.rows[name], clock or self.clock()
        with self.table.error_context():
            if not has_dates:
                advice = "; data.time takes numbers, or dates such as 2021-03-04"
                times = self._numbers(name, advice)
            else:
                advice = 'set data.date_order to "dmy", "mdy" or "ymd"'
                clocks, zones = clocks_of(cells, order, advice, last_year)
                if not self.table.rules.interpret_dates:  # Ignore names such as EST.
                    zones[[str(zone).isalpha() for zone in zones]] = ""
                ahead = np.nan_to_num(offsets_of(zones) / np.timedelta64(1, "s"))
                times = np.where(np.isnat(clocks), np.nan, clocks.astype(float) - ahead)
            _refuse_empty("time", cells, np.isnan(times))
        return times

    def weights(self) -> Floats | None:
        if not (name := self._role("weight")):
            return None
        with self.table.error_context():
            weights = self._numbers(name, "; data.weight takes numbers from 0 up")
            _refuse_empty("weight", self.rows[name], np.isnan(weights))
            if (weights < 0).any():
                at = int((weights < 0).argmax())
                raise InputError(
                    f"{place(self.rows, at)}: the weight '{name}' is {weights[at]:g}, and "
                    "data.weight cannot be negative"
                )
        return weights

    def _numbers(self, name: str, advice: str) -> Floats:
        return numbers(self.table.values(self.rows, name), advice)

    def _role(self, key: str) -> str | None:
        """Return the column that `data.KEY` names. A table that is only scored may lack it."""
        setting = self.table.settings.roles.get(key)
        return name if setting and (name := column_name(setting)) in self.rows else None


def _refuse_empty(key: str, cells: pd.Series, empty: NDArray[np.bool_], advice: str = "") -> None:
    if empty.any():
        raise InputError(
            f"{place(cells, int(empty.argmax()))}: the {key} '{cells.name}' is empty (in "
            f"{empty.sum():,} row(s)), and data.{key} needs one in every row; fill the cell or "
            f"remove the row{advice}"
        )
