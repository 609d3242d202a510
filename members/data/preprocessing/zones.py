"""Time zones: their offsets from UTC, and the zone that explains a column's offsets."""

import re
from collections.abc import Iterator
from zoneinfo import available_timezones

import numpy as np
import pandas as pd
from numpy.typing import NDArray

# Hours ahead of UTC. CST is taken for America's, BST for Britain's and IST for India's.
_NAMED = {
    **{"Z": 0, "UTC": 0, "GMT": 0, "WET": 0, "WEST": 1, "BST": 1, "CET": 1, "CEST": 2, "EET": 2},
    **{"EEST": 3, "MSK": 3, "IST": 5.5, "SGT": 8, "HKT": 8, "JST": 9, "KST": 9, "AEST": 10},
    **{"AEDT": 11, "NZST": 12, "NZDT": 13, "EST": -5, "EDT": -4, "CST": -6, "CDT": -5, "MST": -7},
    **{"MDT": -6, "PST": -8, "PDT": -7, "AKST": -9, "AKDT": -8, "HST": -10},
}
# Many zones share their rules. These are tried first, as the likeliest and the best known.
_LIKELY = (
    *("America/New_York", "America/Chicago", "America/Denver", "America/Los_Angeles"),
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "Australia/Sydney", "Pacific/Auckland"),
)
_SAMPLE = 100


def offset_of(zone: str | int) -> int | None:
    """Return the seconds by which a zone such as +05:30 or EST is ahead of UTC, if it is known."""
    if isinstance(zone, int):
        return zone
    if written := re.search(r"([-+])([01]\d|2[0-3]):?([0-5]\d)?$", zone):
        return int(f"{written[1]}60") * (60 * int(written[2]) + int(written[3] or 0))
    return int(3600 * _NAMED[zone.upper()]) if zone.upper() in _NAMED else None


def on_clock_of(zone: str, instants: NDArray[np.datetime64]) -> NDArray[np.datetime64]:
    """Convert times in UTC to those that a clock in `zone` shows."""
    local = pd.DatetimeIndex(instants, tz="UTC").tz_convert(zone).tz_localize(None)
    return np.array(local, "datetime64[s]")


def zone_of(clocks: NDArray[np.datetime64], offsets: NDArray[np.timedelta64]) -> str | None:
    """Return a zone whose daylight saving explains the offsets, or else the commonest offset.

    Return None if no time has an offset.
    """
    known = ~np.isnat(clocks) & ~np.isnat(offsets)
    if not known.any():
        return None
    clocks, instants = clocks[known], (clocks - offsets)[known]
    seconds, counts = np.unique(offsets[known].astype(np.int64), return_counts=True)
    tried = slice(None, None, len(clocks) // _SAMPLE + 1), slice(None)
    # One offset fits too many zones to search them all, and 0 is likelier to be UTC than London.
    for zone in _zones() if len(seconds) > 1 else _LIKELY if seconds[0] else ():
        if all((on_clock_of(zone, instants[rows]) == clocks[rows]).all() for rows in tried):
            return zone
    usual = int(seconds[counts.argmax()])
    return f"{'-' if usual < 0 else '+'}{abs(usual) // 3600:02}:{abs(usual) // 60 % 60:02}"


def _zones() -> Iterator[str]:
    yield from _LIKELY
    yield from sorted(zone for zone in available_timezones() if "/" in zone)
