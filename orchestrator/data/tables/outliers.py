"""Find extreme values in a table's numbers, and scale columns so that they erase nothing."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import PLACES_SHOWN, places_of
from members.data.preprocessing.columns import Numeric, far_outside

# A value is an outlier if a gap of this many times the range of the others lies before it.
GAP = 5
# Outliers are at most this many cells, or this share of them.
FEW_CELLS, FEW_SHARE = 3, 0.05
# A column has a long tail if its standard deviation is this many times the width of its middle.
LONG_TAIL = 10

Floats = NDArray[np.float64]


class Spread(NamedTuple):
    """A column's range without outliers, its median, and the `width` of its middle half."""

    low: float
    high: float
    median: float
    width: float


class Caution(NamedTuple):
    """A warning about the data that affects the scores. The report's health checks show it."""

    finding: str
    remedy: str


def spread_of(values: Floats) -> Spread:
    """Find a column's usual range: grow it from the middle half until a wide gap stops it.

    The middle covers the quartiles of both the rows and the distinct values, so that a column of
    mostly zeros is measured by its other values too. What lies outside must be few cells, or one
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
        first = distinct.searchsorted(low - reach)
        after = distinct.searchsorted(high + reach, "right")
        if (distinct[first], distinct[after - 1]) == (low, high):
            break
        low, high = float(distinct[first]), float(distinct[after - 1])
    if len(distinct) - (after - first) > 1 and not are_few((ordered < low) | (ordered > high)):
        low, high = float(ordered[0]), float(ordered[-1])
    return Spread(low, high, median, width)


def _quartiles(count: int) -> tuple[int, int]:
    return (count + 2) // 4, (3 * count - 3) // 4


def are_few(chosen: NDArray[np.bool_]) -> bool:
    return bool(chosen.sum() <= max(FEW_CELLS, FEW_SHARE * len(chosen)))


def are_outliers(values: Floats, spread: Spread | None = None) -> NDArray[np.bool_]:
    low, high, *_ = spread or spread_of(values)
    return far_outside(values, low, high, GAP)


def caution_of(values: pd.Series) -> list[Caution]:
    """Name the lines of a column's outliers, if it has any."""
    if not (extreme := are_outliers(values.to_numpy())).any():
        return []
    more = " and others" if extreme.sum() > PLACES_SHOWN else ""
    finding = (
        f"'{values.name}' has {extreme.sum():,} value(s) far from all others, which count as any "
        f"row does: {', '.join(places_of(values, extreme))}{more}."
    )
    return [Caution(finding, "Correct any that are mistakes, and list codes in data.missing.")]


def scaled(column: Numeric, values: Floats, keep_linear: bool) -> Numeric:
    """Give a column a logarithmic scale if its values need one."""
    spread = spread_of(values)
    extreme = are_outliers(values, spread)
    if keep_linear or not (extreme.any() or column.std > LONG_TAIL * spread.width > 0):
        return column
    return replace(column, median=spread.median, scale=spread.width)


def coarse(value: float, width: float) -> float:
    """Round to a step of at most a fiftieth of `width`, so that the result is no row's value."""
    return round(value, -math.floor(math.log10(width / 50))) if 0 < width < math.inf else value


def end_widths(distinct: Floats) -> tuple[float, float]:
    """Return the widths in which to measure a distance below and above sorted, distinct values.

    That is their range, or less at an end where they crowd together, as incomes do near zero.
    """
    low, first, third, high = np.quantile(distinct, [0, 0.25, 0.75, 1]).tolist()
    return min(high - low, 4 * (first - low)), min(high - low, 4 * (high - third))
