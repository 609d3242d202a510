"""Extreme values in a table: found on training rows, named, and kept from deciding a result."""

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.tables import (
    PLACES_SHOWN,
    Numeric,
    float_columns,
    places_of,
    span_of,
)

# A value is an outlier if a gap of this many times the range of the others lies before it.
GAP = 5
# Outliers are at most this many cells, or this share of them.
FEW_CELLS, FEW_SHARE = 3, 0.05
# A column has a long tail if its standard deviation is this many times the width of its middle.
LONG_TAIL = 10

# Held-out rows are left out for their outliers up to this share. More are a shift, to be scored.
MOST_LEFT_OUT = 1 / 3
# From this many in training, as where -999 stands for "unknown", an input's outliers are learned.
ENOUGH_TO_LEARN = 20
KEEP = "set data.keep_outliers = true to use them as they are"

Floats = NDArray[np.float64]


class Spread(NamedTuple):
    """`low` and `high` are the extremes without outliers. `width` is that of the middle half."""

    low: float
    high: float
    median: float
    width: float


class Caution(NamedTuple):
    """Something in the data that bears on the scores, for the report's health checks."""

    finding: str
    remedy: str


def spread_of(values: Floats) -> Spread:
    """Start from the middle half of the values, and take in all that no wide gap sets apart.

    The middle covers both that of the rows and that of the distinct values, so that a column of
    mostly zeros is measured by its other values too. What is set apart must be few cells, or one
    value such as -999; otherwise the column just has several clusters.
    """
    ordered = np.sort(values)[: np.count_nonzero(~np.isnan(values))]
    distinct = ordered[np.append(True, ordered[1:] != ordered[:-1])]
    ends = [one[at] for one in (ordered, distinct) for at in _quartiles(len(one))]
    low, high = float(min(ends)), float(max(ends))
    if low == high and len(distinct) > 1:
        nearest = float(min(distinct[distinct != low], key=lambda value: abs(value - high)))
        low, high = min(low, nearest), max(high, nearest)
    median, width = float(ordered[len(ordered) // 2]), high - low
    while True:
        reach = GAP * (high - low)
        first, after = (
            distinct.searchsorted(low - reach),
            distinct.searchsorted(high + reach, "right"),
        )
        if (distinct[first], distinct[after - 1]) == (low, high):
            break
        low, high = float(distinct[first]), float(distinct[after - 1])
    if len(distinct) - (after - first) > 1 and not _are_few((ordered < low) | (ordered > high)):
        low, high = float(ordered[0]), float(ordered[-1])
    return Spread(low, high, median, width)


def _quartiles(count: int) -> tuple[int, int]:
    return (count + 2) // 4, (3 * count - 3) // 4


def _are_few(chosen: NDArray[np.bool_]) -> bool:
    return bool(chosen.sum() <= max(FEW_CELLS, FEW_SHARE * len(chosen)))


def are_outliers(values: Floats, low: float, high: float) -> NDArray[np.bool_]:
    """Of any rows, given the range of the training rows' other values."""
    reach = GAP * span_of(low, high)
    return (values < low - reach) | (values > high + reach)


def described(values: pd.Series, chosen: NDArray[np.bool_], low: float, high: float) -> str:
    """Names the column, its range and the chosen cells."""
    more = " and others" if chosen.sum() > PLACES_SHOWN else ""
    return (
        f"'{values.name}' has {chosen.sum():,} extreme value(s), far from the range {low:.10g} to "
        f"{high:.10g} of its usual training values: {', '.join(places_of(values, chosen))}{more}"
    )


class Outliers:
    """Decides what becomes of one table's extreme values, and keeps a caution for each decision.

    With `keep`, they are only named.
    """

    def __init__(self, keep: bool) -> None:
        self.cautions: list[Caution] = []
        self._keep = keep
        self._target: str | None = None
        # By column: the range of its training values, unless the network learns its outliers.
        self._ranges: dict[str, tuple[float, float]] = {}

    def usable_targets(self, values: pd.Series) -> NDArray[np.bool_]:
        """Which training rows to train on, given their targets."""
        low, high, *_ = spread_of(values.to_numpy())
        extreme = are_outliers(values.to_numpy(), low, high)
        if not _are_few(extreme):
            finding = f"{described(values, extreme, low, high)}. They are used as they are."
            self.cautions.append(Caution(finding, 'If they stand for "unknown", empty them.'))
            return np.ones(len(values), bool)
        self._target = str(values.name)
        self._ranges[self._target] = low, high
        if extreme.any():
            self._caution(described(values, extreme, low, high), "Those rows are not trained on")
        return ~extreme | self._keep

    def fitted(self, column: Numeric, values: pd.Series) -> Numeric:
        """An input with its range, and with a logarithmic scale if its training values need one."""
        array = values.to_numpy()
        spread = spread_of(array)
        extreme = are_outliers(array, spread.low, spread.high)
        if extreme.sum() < ENOUGH_TO_LEARN:
            column = replace(column, low=spread.low, high=spread.high)
            self._ranges[column.name] = spread.low, spread.high
        else:
            column = replace(column, low=float(values.min()), high=float(values.max()))
        if extreme.any():
            finding = described(values, extreme, spread.low, spread.high)
        elif column.std > LONG_TAIL * spread.width > 0:
            finding = (
                f"'{values.name}' has a long tail, from {spread.low:.10g} to {spread.high:.10g} "
                f"around a median of {spread.median:.10g}, which makes up most of its spread"
            )
        else:
            return column
        self._caution(finding, "The column is put on a logarithmic scale far from its median")
        return column if self._keep else replace(column, median=spread.median, scale=spread.width)

    def scored(
        self, inputs: pd.DataFrame, targets: NDArray[Any], split: str
    ) -> tuple[pd.DataFrame, NDArray[Any]]:
        """The held-out rows to score. Their numeric inputs are floats."""
        findings, left_out = [], np.zeros(len(inputs), bool)
        columns = float_columns(inputs) | ({self._target: targets} if self._target else {})
        for name, (low, high) in self._ranges.items():
            if (extreme := are_outliers(columns[name], low, high)).any():
                values = pd.Series(columns[name], inputs.index, name=name)
                findings.append(f"In {split}, {described(values, extreme, low, high)}")
                left_out |= extreme
        few = left_out.sum() <= MOST_LEFT_OUT * len(inputs)
        for finding in findings:
            if few:
                self._caution(finding, "Those rows are not scored, since they would decide the NLL")
            else:
                advice = "Check that its units are those of the training rows."
                self.cautions.append(Caution(f"{finding}. They are scored as they are.", advice))
        if self._keep or not few or not findings:
            return inputs, targets
        return inputs[~left_out], targets[~left_out]

    def _caution(self, finding: str, treatment: str) -> None:
        if self._keep:
            remedy = "Correct or empty them, or start a new run with data.keep_outliers = false."
            self.cautions.append(Caution(f"{finding}. They are used as they are.", remedy))
        else:
            remedy = f"If they are mistakes, correct or empty them; or {KEEP}."
            self.cautions.append(Caution(f"{finding}. {treatment}.", remedy))
