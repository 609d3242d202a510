"""Parse a table's cells as dates or times of day, and derive calendar features from them."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Literal, get_args

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_datetime64_any_dtype

from members.data.preprocessing.cells import FORMULA_ERRORS, NO_NUMBER, place, texts
from members.data.preprocessing.zones import offset_of, on_clock_of
from members.errors import InputError

# The order of day, month and year in a date such as 03/04/21.
DateOrder = Literal["dmy", "mdy", "ymd"]
Times = pd.DatetimeIndex | NDArray[np.datetime64]
# Derives one feature from each time.
CalendarPart = Callable[[Times], NDArray[np.float64]]

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}\.?"
_DAY, _YEAR = r"\d\d?(?:st|nd|rd|th|\.)?", r"(?:\d\d)?\d\d"
_CLOCK = r"\d\d?(?::\d\d(?::\d\d(?:[.,]\d+)?)?(?: ?[ap]\.?m\.?)?| ?[ap]\.?m\.?)"
_SHORT = rf"(\d\d?)([-/.]) ?(\d\d?)\2 ?({_YEAR})"
_DATES = (
    r"\d{4}[-/.]\d\d?[-/.]\d\d?",
    r"(?:19|20)\d\d[-/](?:0[1-9]|1[0-2])",
    r"(?:19|20)\d\d[01]\d[0-3]\d",
    r"\d\d?[-/.] ?\d\d?[-/.] ?" + _YEAR,
    rf"{_DAY}[- /]?{_MONTH}(?:[- /]|, )?{_YEAR}",
    rf"{_MONTH} {_DAY},? {_YEAR}",
    rf"{_MONTH}[- /]\d{{4}}",
)
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]{0,6}\.?,? )?"
_ZONE = r" ?(?:z|(?:utc|gmt)? ?[-+]\d\d(?::?\d\d)?|(?![ap]m)[a-z]{3,4})"
# pandas reads far more than this, such as "may" or "12", and fills in the rest from today's date.
_MOMENT = re.compile(
    rf"{_WEEKDAY}(?:(?P<date>{'|'.join(_DATES)})(?:t|,? (?:at )?|$))?"
    rf"(?:(?P<clock>{_CLOCK})(?P<zone>{_ZONE})?)?",
    re.IGNORECASE,
)
ISO = r"\d{4}-\d\d-\d\d(?:[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?)?"
_ISO_WITH_ZONE = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d(?::\d\d(?:\.\d+)?)?(?:Z|[-+]\d\d:\d\d)"
_ISO_ZONE = r"(Z|[-+]\d\d:\d\d)$"
_UNDATED = r"(?i)\d\d?(?::| ?[ap]\.?m)"
_IN_9900S = r"^(?:[^:]*\D)?99(\d\d)\b"
# Excel counts days from 1899-12-30. Five digits cover 1927 to 2173, and are never a year.
_DAY_NUMBER, _EXCEL_1970 = r"[1-9][0-9]{4}(?:[.,][0-9]+)?", 25_569
# Where a column has no rule of its own, two digits stand for one of the 100 years up to this one.
POSIX_LAST_YEAR = 2068
# What databases and spreadsheets hold for "no date": words, and spans of days since 1970.
NO_DATE = (*NO_NUMBER, "0000-00-00", "unknown", "Unknown", "UNKNOWN", "TBD", "never", "Never")
PLACEHOLDER_DAYS = ((-1e6, -718_000), (-25_569, -25_566), (2.5e6, 1e7))
# pandas 2 cannot parse the years 0, 1 and 9999.
_FAR_YEAR = r"(?:000[01]|9999)[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.](?:000[01]|9999)\b"
_SECONDS_A_DAY, _SAMPLE = 86_400, 200


def _turns(share: CalendarPart, wave: np.ufunc) -> CalendarPart:
    return lambda moments: wave(2 * np.pi * share(moments))


def _days(moments: Times) -> NDArray[np.float64]:
    return np.asarray(moments, "datetime64[s]").astype(np.float64) / _SECONDS_A_DAY


def _of_day(moments: Times) -> NDArray[np.float64]:
    return _days(moments) % 1


def _whole_days_into(unit: str, moments: Times) -> NDArray[np.float64]:
    dates = np.asarray(moments).astype("datetime64[D]")
    return (dates - dates.astype(f"datetime64[{unit}]")) / np.timedelta64(1, "D")


def _of_year(moments: Times) -> NDArray[np.float64]:
    return _whole_days_into("Y", moments) / 365.25


# Stored predictors name these, so a name must keep its meaning. "time" is in days since 1970.
PARTS: dict[str, CalendarPart] = {
    "time": _days,
    "year_sine": _turns(_of_year, np.sin),
    "year_cosine": _turns(_of_year, np.cos),
    "day": lambda moments: _whole_days_into("M", moments) + 1,
    # NumPy's weeks begin on Thursday, and Monday is 0 here.
    "weekday": lambda moments: (_whole_days_into("W", moments) + 3) % 7,
    "day_sine": _turns(_of_day, np.sin),
    "day_cosine": _turns(_of_day, np.cos),
}


def date_share(cells: pd.Series) -> float:
    """Return the share of the first distinct values that are a date or a time, in any order."""
    if is_datetime64_any_dtype(cells):
        return 1.0
    names = texts(pd.Series(cells.dropna().unique()[:_SAMPLE]))
    if (names := names[~names.isin(["", *NO_DATE])]).empty:
        return 0.0
    spelled = (names.map(partial(_respelled, order=one)) for one in get_args(DateOrder))
    is_date = np.any([~np.isnat(_parsed(one, "mixed")) for one in spelled], 0)
    return float((is_date | names.str.match(_FAR_YEAR).to_numpy(bool)).mean())


def order_of(cells: pd.Series) -> DateOrder | None:
    """Return the order of day and month, if a number above 12 shows it and the year is last."""
    if is_datetime64_any_dtype(cells):
        return None
    found = _short_dates(texts(pd.Series(cells.unique())))
    if len(found) and found[3].str.len().max() == 2 and 27 < found[3].astype(int).max() <= 31:
        return None  # The last number runs as far as a month's days do, so the year may be first.
    days_first, months_first = (int((found[at].astype(int) > 12).sum()) for at in (0, 2))
    return "dmy" if days_first > months_first else "mdy" if months_first else None


def moments_of(
    cells: pd.Series,
    order: DateOrder | None,
    advice: str = "",
    zone: str | None = None,
    last_year: int | None = None,
) -> pd.DatetimeIndex:
    """Return each cell's date and time, or NaT if it is empty. Raise on any other text.

    A time that names its zone is moved to the clock of `zone`. It is refused if `zone` is "", and
    stays on its own clock if `zone` is None. The other arguments are those of `clocks_of`.
    """
    clocks, zones = clocks_of(cells, order, advice, last_year)
    if zone is None or not (zoned := (zones != "") & ~np.isnat(clocks)).any():
        return pd.DatetimeIndex(clocks)
    offsets = offsets_of(zones)
    if (wrong := zoned & (np.isnat(offsets) == bool(zone))).any():
        why = "that is not known; write its offset, such as +05:30"
        why = why if zone else "and training's had none; give it on training's clock, without one"
        raise InputError(
            f"{place(cells, int(wrong.argmax()))}: '{cells.name}' has the time "
            f"'{cells[wrong].iloc[0]!s:.40}' with a zone {why}"
        )
    if zone:
        moved = on_clock_of(zone, (clocks - offsets)[zoned])
        # A time without a date stays on 1970-01-01.
        if (undated := clocks[zoned].astype("datetime64[D]") == np.datetime64(0, "D")).any():
            undated &= texts(cells[zoned]).str.match(_UNDATED).to_numpy(bool)
            moved[undated] = moved[undated].astype(np.int64) % _SECONDS_A_DAY
        clocks[zoned] = moved
    return pd.DatetimeIndex(clocks)


def offsets_of(zones: NDArray[np.object_]) -> NDArray[np.timedelta64]:
    """Return how far each of the zones from `clocks_of` is ahead of UTC, or NaT if unknown."""
    codes, distinct = pd.factorize(zones)
    return np.array(list(map(offset_of, distinct)), "timedelta64[s]")[codes]


def clocks_of(
    cells: pd.Series, order: DateOrder | None, advice: str = "", last_year: int | None = None
) -> tuple[NDArray[np.datetime64], NDArray[np.object_]]:
    """Return each cell's time on its own clock, and its zone as written or as seconds, or "".

    A time without a date falls on 1970-01-01, and two digits stand for one of the 100 years up to
    `last_year`. `advice` is for the case that neither `order` nor a cell shows the order.
    """
    if is_datetime64_any_dtype(cells):
        typed, zones = pd.DatetimeIndex(cells), np.full(len(cells), "", object)
        if typed.tz:
            ahead = typed.tz_localize(None) - typed.tz_convert(None)
            zones = np.nan_to_num(ahead.total_seconds()).astype(np.int64).astype(object)
        return _without_placeholders(typed.tz_localize(None).to_numpy("datetime64[s]")), zones
    codes, distinct = pd.factorize(texts(cells))
    names = pd.Series(distinct, dtype=object)
    strings, zones = names.astype("string"), np.full(len(names), "", object)
    if (is_zoned := strings.str.fullmatch(_ISO_WITH_ZONE).to_numpy(bool)).any():
        zones[is_zoned] = strings[is_zoned].str.extract(_ISO_ZONE)[0]
        strings = strings.mask(is_zoned, strings.str.replace(_ISO_ZONE, "", regex=True))
    is_iso = strings.str.fullmatch(ISO).to_numpy(bool)
    found = np.full(len(names), np.datetime64("NaT", "s"))
    found[is_iso] = _parsed(strings[is_iso], "ISO8601")
    if (is_day := strings.str.fullmatch(_DAY_NUMBER).to_numpy(bool)).any():
        days = strings[is_day].str.replace(",", ".").to_numpy(np.float64) - _EXCEL_1970
        found[is_day] = (days * _SECONDS_A_DAY).round().astype("datetime64[s]")
    is_far = strings.str.match(_FAR_YEAR).to_numpy(bool)
    is_empty = names.isin(["", *NO_DATE, *FORMULA_ERRORS]).to_numpy(bool) | is_far
    if (others := ~is_iso & ~is_day & ~is_empty).any():
        order = order or order_of(names[others])
        short = _short_dates(names[others])
        if not order and len(unclear := short.index[short[0].map(int) != short[2].map(int)]):
            raise InputError(
                f"'{cells.name}' has dates such as {names[unclear[0]]}, and none shows the order "
                f"of day, month and year; {advice or 'write them as 2021-03-04'}"
            )
        spelled = names[others].map(lambda name: _respelled(name, order, last_year))
        found[others], zones[others] = _parsed(spelled, "mixed"), names[others].map(_zone_in)
    if (wrong := (np.isnat(found) & ~is_empty)[codes]).any():
        at = int(wrong.argmax())
        raise InputError(
            f"{place(cells, at)}: '{cells.name}' holds dates or times"
            f"{f', in the order {order},' if order else ''} and '{names[codes[at]]:.40}' is not "
            "one; correct or empty the cell, or train with the column in data.categorical"
        )
    return _without_placeholders(found)[codes], zones[codes]


def short_years(cells: pd.Series, order: DateOrder | None) -> list[int]:
    """Return the distinct years, from 0 to 99, that the cells write with two digits."""
    if is_datetime64_any_dtype(cells):
        return []
    names = texts(pd.Series(cells.unique())).astype("string")
    # Such a year is spelled out with whatever century is asked for.
    spelled = (_respelled(name, order, 9999) for name in names[~names.str.match(r"\d{4}")])
    return sorted({int(year[1]) for one in spelled if (year := re.search(_IN_9900S, one))})


def _without_placeholders(moments: NDArray[np.datetime64]) -> NDArray[np.datetime64]:
    """Replace placeholders with NaT: the years 1 and 9999, and a spreadsheet's day zero."""
    days = moments.astype(np.float64) / _SECONDS_A_DAY
    marks = [(low <= days) & (days < high) for low, high in PLACEHOLDER_DAYS]
    return np.where(np.any(marks, axis=0), np.datetime64("NaT", "s"), moments)


def iso_moments(cells: Sequence[object]) -> NDArray[np.datetime64] | None:
    """Parse cells without pandas. Return None unless each is None or in ISO 8601."""
    if all(one is None or (isinstance(one, str) and re.fullmatch(ISO, one)) for one in cells):
        with suppress(ValueError):
            return _without_placeholders(np.array(cells, "datetime64[s]"))
    return None


def _short_dates(names: pd.Series) -> pd.DataFrame:
    return names.str.extract(rf"^(?i:{_WEEKDAY}){_SHORT}(?!\d)").dropna()


def _zone_in(name: str) -> str:
    return (parts["zone"] or "").strip() if (parts := _MOMENT.fullmatch(name)) else ""


def _respelled(name: str, order: DateOrder | None, last_year: int | None = None) -> str:
    """Spell a date without a zone, so that pandas guesses nothing. Return "" if it is none."""
    if not (parts := _MOMENT.fullmatch(name)):
        return ""
    date, clock = parts["date"] or "1970-01-01", parts["clock"] or ""
    if short := re.fullmatch(_SHORT, date):
        first, _, second, year = short.groups()
        day, month = (first, second) if order == "dmy" else (second, first)
        if order == "ymd" and len(year) == 2:
            year, month, day = f"{first:0>2}", second, year
        date = f"{_with_century(year, last_year)}-{month:0>2}-{day:0>2}"
        if int(month) > 12 or int(day) > 31:  # pandas would swap them.
            return ""
    elif named := re.fullmatch(r"(.*[a-z].*\D|.*[a-z])(\d\d)", date, re.IGNORECASE):
        date = named[1] + _with_century(named[2], last_year)
    return f"{date} {clock}".strip()


def _with_century(year: str, last_year: int | None) -> str:
    last = last_year or POSIX_LAST_YEAR
    return year if len(year) > 2 else str(last - (last - int(year)) % 100)


def _parsed(names: pd.Series, form: str) -> NDArray[np.datetime64]:
    # One cell with nanoseconds would limit all of them to the years 1677 to 2262.
    whole_seconds = names.str.replace(r"(:\d\d:\d\d)[.,]\d+", r"\1", regex=True)
    found = pd.to_datetime(whole_seconds, format=form, errors="coerce")
    moments = pd.DatetimeIndex(found).to_numpy("datetime64[s]", copy=True)
    for at in np.flatnonzero(np.isnat(moments)).tolist():
        if re.fullmatch(ISO, name := whole_seconds.iloc[at]):
            with suppress(ValueError):  # pandas 2 reads only the years from 1677 to 2262.
                moments[at] = np.datetime64(name, "s")
    return moments
