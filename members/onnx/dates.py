"""Parse dates in ISO 8601, and derive their calendar features, as ONNX operations."""

import math
import re

import numpy as np

from members.data.preprocessing.cells import EMPTY, FORMULA_ERRORS
from members.data.preprocessing.dates import NO_DATE, PLACEHOLDER_DAYS
from members.onnx.graph import Value, zeros_if

SPELLING = "2021-03-04 or 2021-03-04 05:06:07"
_DATE = r"\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|[12]\d|3[01])"
_CLOCK = r"(?:[01]?\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?"
_EMPTY = "|".join(map(re.escape, (*EMPTY, *NO_DATE, *FORMULA_ERRORS)))
# The days from 1 March of the year 0 to 1 January 1970, which was a Thursday.
_EPOCH, _THURSDAY = 719_468, 3


def date_parts(cells: Value, column: str) -> tuple[dict[str, Value], Value]:
    """Return the features of `PARTS` by name, and which cells are empty.

    A time without a date falls on 1970-01-01. Any other spelling makes the graph fail.
    """
    empty, is_clock, is_dated = (
        cells.op("RegexFullMatch", pattern=pattern)
        for pattern in (_EMPTY, _CLOCK, f"{_DATE}(?:[T ]{_CLOCK})?")
    )
    undated = cells.graph.op("StringConcat", "1970-01-01 ", is_clock.where(cells, ""))
    year, month, day, hour, minute, second = _fields(is_dated.where(cells, undated))
    days = _days(year, month, day)
    exists = days < _days(year, month + 1, 1)
    is_valid = is_dated.op("And", exists).op("Or", is_clock).op("Or", empty)
    days = days + zeros_if(is_valid, f"'{column}' takes dates such as {SPELLING}")
    for low, high in PLACEHOLDER_DAYS:
        empty = empty.op("Or", (days < high).op("And", (days < low).op("Not")))
    of_day = (hour * 3600 + minute * 60 + second.floor()) / 86_400
    of_year = (days - _days(year, cells.graph.constant(1), 1)) / 365.25
    parts = {"time": days + of_day, "day": day, "weekday": (days + _THURSDAY) % 7}
    for name, share in (("year", of_year), ("day", of_day)):
        # Older versions of ONNX Runtime have no `Cos` in float64.
        for wave, turns in (("sine", share), ("cosine", share + 0.25)):
            parts[f"{name}_{wave}"] = (turns * (2 * math.pi)).op("Sin")
    return parts, empty


def _fields(moments: Value) -> list[Value]:
    """Split into six numbers."""
    before, after = moments.words(2, "T", delimiter="T")
    date, clock = before.op("StringConcat", " ").op("StringConcat", after).words(2, " 0:0")
    fields = [*date.words(3, "-", delimiter="-"), *clock.words(3, ":0", delimiter=":")]
    return [one.cast(np.float64) for one in fields]


def _days(year: Value, month: Value, day: Value | int) -> Value:
    """Count days since 1970, in years that start in March, so that a leap day comes last."""
    year, month = year + (month - 3) // 12, (month - 3) % 12
    leap_days = year // 4 - year // 100 + year // 400
    return year * 365 + leap_days + (month * 153 + 2) // 5 + day - (1 + _EPOCH)
