"""Find extreme values in a table's numbers: outliers, and codes for "unknown" such as −999."""

import math
import re
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import PLACES_SHOWN, places_of
from members.data.preprocessing.columns import far_outside
from members.errors import InputError
from members.likelihoods.ranking import Floats
from orchestrator.data.dataset import Caution

# A value is an outlier if a gap of this many times the range of the others lies before it.
GAP = 5
# Outliers are at most this many cells, or this share of them.
FEW_CELLS, FEW_SHARE = 3, 0.05
# A column has a long tail if its standard deviation is this many times the width of its middle.
LONG_TAIL = 10
# Programs write nines for "unknown", or the largest number of a type.
_NINES = re.compile(r"-?(9{2,}(\.9+)?|9{2,}[6-8]|32767|32768|65535|214748364[78]|4294967295)")
# Surveys have several codes side by side, such as −7, −8 and −9.
MOST_CODES = 3
# A repeated value this many widths from all others is no measurement.
ABSURD = 1e4


class Spread(NamedTuple):
    """A column's range without outliers, its median, and the `width` of its middle half."""

    low: float
    high: float
    median: float
    width: float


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


def coarse(value: float, width: float) -> float:
    """Round to a step of at most a fiftieth of `width`, so that the result is no row's value."""
    return round(value, -math.floor(math.log10(width / 50))) if 0 < width < math.inf else value


def end_widths(distinct: Floats) -> tuple[float, float]:
    """Return the widths in which to measure a distance below and above sorted, distinct values.

    That is their range, or less at an end where they crowd together, as incomes do near zero.
    """
    low, first, third, high = np.quantile(distinct, [0, 0.25, 0.75, 1]).tolist()
    return min(high - low, 4 * (first - low)), min(high - low, 4 * (high - third))


def refuse_codes(values: pd.Series, are_classes: bool) -> None:
    """Raise if a target's lowest or highest values look like codes."""
    distinct, counts = np.unique(values.dropna().to_numpy(), return_counts=True)
    for count in range(1, min(MOST_CODES, len(distinct) - 2) + 1):
        for step in (1, -1):
            if _are_codes(distinct[::step], counts[::step], count, are_classes):
                codes = ", ".join(f"{one:.12g}" for one in distinct[::step][:count])
                raise InputError(
                    f"the target '{values.name}' is {codes} in {counts[::step][:count].sum():,} "
                    'row(s), unlike its other values. If that is a code for "unknown", set '
                    f"data.missing = [{codes}]. If it is a real value, set data.missing = []"
                )


def _are_codes(ordered: Floats, counts: np.ndarray, count: int, are_classes: bool) -> bool:
    """Whether the first `count` of the distinct values are codes. They begin at either end."""
    codes, others = ordered[:count], ordered[count:]
    is_low, usual = codes[0] < others[0], spread_of(others)
    widths = end_widths(np.sort(others[(others >= usual.low) & (others <= usual.high)]))
    distance = abs(others[0] - codes[-1])
    gap, is_repeated = distance / widths[0 if is_low else 1], counts[:count].min() >= FEW_CELLS
    if all(_NINES.fullmatch(f"{one:.12g}") for one in codes):
        return bool(gap > (0.25 if is_repeated else 1))
    if not is_repeated or not is_low or (codes % 1).any() or codes[-1] >= 0:
        return bool(is_repeated and gap > ABSURD and not are_classes)
    if are_classes or gap > 1:
        return bool(gap > 1)
    is_spike = counts[:count].min() >= 3 * np.median(counts[count:][:10])
    is_apart = distance >= 2 * np.median(np.diff(others[:10]))
    return bool(is_spike or is_apart if others[0] >= 0 else is_spike and gap > 0.1)
