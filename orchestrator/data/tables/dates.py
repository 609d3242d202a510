"""Find a table's columns of dates and times, and fit their encoding to the training rows."""

import re

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype

from members.data.preprocessing.cells import place, texts
from members.data.preprocessing.columns import Date
from members.data.preprocessing.dates import (
    PARTS,
    DateOrder,
    clocks_of,
    date_share,
    moments_of,
    offsets_of,
    order_of,
    short_years,
)
from members.data.preprocessing.zones import zone_of

# A column holds dates if this share of its values are. Any other cell is then refused.
MOSTLY = 0.95
ADVICE = 'set data.date_order to "dmy", "mdy" or "ymd", or list the column in data.categorical'
# A calendar feature can be told from the passing of time only if its period, in days, recurs.
PERIODS = {"year_sine": 300, "year_cosine": 300, "day": 60, "weekday": 14}
# A feature divided by MUTED still decodes, but barely moves the network. TWO_YEARS is in days.
MUTED, TWO_YEARS = 1000, 600
# As in spreadsheets, two digits stand for a year up to 2029, unless a column's years run across it.
# Years are in one run if they are at most YEARS_APART, and a run that is centred later than
# LATEST_CENTRE is in the past century. None of these may depend on today's date.
USUAL_LAST_YEAR, YEARS_APART, LATEST_CENTRE = 2029, 3, 2040
RECENT_BIRTH = 2015
_OF_BIRTH = re.compile(r"(?i)birth|born|(?<![a-z])dob(?![a-z])")
_ORDERS = {"dmy": "day, month, year", "mdy": "month, day, year", "ymd": "year, month, day"}


def holds_dates(cells: pd.Series) -> bool:
    """Whether a column holds dates. A column of numbers does if all are like 20210304.

    Text like 2.8.11 is taken for a version, unless some cell shows the order of day and month.
    """
    if (cells := cells.dropna()).empty:
        return False
    if is_numeric_dtype(cells):
        return bool(19000101 <= cells.min() <= cells.max() <= 20991231) and date_share(cells) == 1
    if date_share(cells) < MOSTLY:
        return False
    is_version = texts(cells.iloc[:1000]).str.fullmatch(r"\d\.\d\d?\.\d\d|").all()
    return not is_version or bool(order_of(cells))


def date_note(cells: pd.Series, column: Date) -> str:
    """Say how the training rows were read, so that a wrong order, century or zone shows."""
    note = "dates" if column.high >= 1 or column.low < 0 else "times of day"
    if column.order and not texts(cells.iloc[:1000]).str.fullmatch(r"\d{4}.*|").all():
        note += f", read as {_ORDERS[column.order]}"
    if column.last_year and short_years(cells.iloc[:1000], column.order):
        note += f", with two digits for a year from {column.last_year - 99} to {column.last_year}"
    if column.zone:
        note += f", on the clock of {column.zone}"
    if (others := column.moments(cells).isna() & (texts(cells) != "").to_numpy(bool)).any():
        first = place(cells[others].sort_index(), 0)
        note += f"; {others.sum():,} placeholder(s) count as empty, the first in {first}"
    return f"'{column.name}' holds {note}"


def date_orders(
    frame: pd.DataFrame, names: list[str], given: DateOrder | None
) -> dict[str, DateOrder | None]:
    """Return each column's order of day and month: as given, its own, or that of all others."""
    own = {name: given or order_of(frame[name]) for name in names}
    shown = set(own.values()) - {None}
    return {name: own[name] or (next(iter(shown)) if len(shown) == 1 else None) for name in names}


def last_year_of(cells: pd.Series, order: DateOrder | None) -> int | None:
    """Return the last of the 100 years that two digits stand for. None if no cell has such."""
    if not (short := short_years(cells, order)):
        return None
    last, twice = USUAL_LAST_YEAR, np.array([2000 + year + c for c in (0, 100) for year in short])
    for run in np.split(twice, 1 + np.flatnonzero(np.diff(twice) > YEARS_APART)):
        if run[0] <= USUAL_LAST_YEAR < run[-1] < run[0] + 100:
            is_past = _OF_BIRTH.search(str(cells.name)) or run[0] + run[-1] > 2 * LATEST_CENTRE
            last = run[0] - 1 if is_past else run[-1]
    years = np.sort(last - (last - np.array(short)) % 100)
    if _OF_BIRTH.search(str(cells.name)):  # Recent years after a wide gap are the oldest people's.
        following = np.append(years[1:], years[0] + 100)
        last = years[np.argmax((following - years) * (following > RECENT_BIRTH))]
    return _last_year_around(last - (last - years) % 100)


def _last_year_around(years: NDArray[np.integer]) -> int:
    """Leave room for later years, and for a few earlier ones."""
    ahead = max(USUAL_LAST_YEAR, int(np.median(years)) + 50)
    return int(max(years.max(), min(ahead, years.min() + 90)))


def fit_date(
    cells: pd.Series,
    order: DateOrder | None,
    zone: str | None = None,
    forecasts: bool = False,
    interpret: bool = True,
) -> Date | None:
    """Fit the encoding of a column of dates. Return None if all cells are empty.

    `zone` is that of a typed column. `forecasts` says that later rows are to be predicted.
    `interpret` is `Rules.interpret_dates`.
    """
    last_year = last_year_of(cells, order) if interpret else None
    clocks, zones = clocks_of(cells, order, ADVICE, last_year)
    zone = (zone or zone_of(clocks, offsets_of(zones))) if interpret else None
    moments = (
        moments_of(cells, order, ADVICE, zone, last_year) if zone else pd.DatetimeIndex(clocks)
    )
    known = moments.dropna()
    if known.empty:
        return None
    days = PARTS["time"](known)
    values = {part: of(known) for part, of in PARTS.items() if np.ptp(days) >= PERIODS.get(part, 0)}
    parts = {part: [one.mean(), one.std()] for part, one in values.items() if np.ptp(one) > 1e-9}
    if forecasts and "year_sine" in parts and np.ptp(days) < TWO_YEARS:
        # One year cannot tell the season from a trend, and only the season can be carried forward.
        parts["time"][1] *= MUTED
    if interpret:
        last_year = last_year or _last_year_around(known.year.to_numpy())
        # If the time of day counts and its zone is not known, another zone cannot be converted.
        zone = zone or ("" if "day_sine" in parts else None)
    return Date(
        str(cells.name),
        {part: list(map(float, pair)) for part, pair in parts.items()},
        moments.hasnans,
        order,
        float(days.min()),
        float(days.max()),
        zone=zone,
        last_year=last_year,
    )
