"""Encode one column of a table as float features: numbers, categories or dates."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import (
    PLACES_SHOWN,
    category_of,
    factorized,
    number_of,
    parsed,
    place,
    places_of,
)
from members.data.preprocessing.dates import PARTS, DateOrder, iso_moments, moments_of
from members.data.preprocessing.numbers import signs_of
from members.errors import InputError

# A number is reported if it lies outside the training range by this share of the range's width. If
# no range was stored, it is reported at this many standard deviations from the mean.
FAR_SHARE, FAR_DEVIATIONS = 0.5, 4.5
# A column without signs may hold fractions, such as 0.12 for 12%, if it stays below this.
LARGEST_FRACTION = 2
_TRUTHS = {"False": 0.0, "True": 1.0}


def far_outside(
    values: NDArray[np.float64], low: float, high: float, widths: float
) -> NDArray[np.bool_]:
    """Mask the values over `widths` range widths outside a range, which may be a single value."""
    low, high = _widened(low, high, widths)
    return (values < low) | (values > high)


def _widened(low: float, high: float, widths: float) -> tuple[float, float]:
    reach = widths * (high - low or abs(high) or 1.0)
    return low - reach, high + reach


class Unseen(NamedTuple):
    """A count of rows whose value in one column is unlike training's. `places` names a few."""

    column: str
    kind: str
    rows: int
    what: str
    places: tuple[str, ...]

    @classmethod
    def among(
        cls, rows: pd.Index, chosen: NDArray[np.bool_], column: str, kind: str, what: str
    ) -> list[Self]:
        """Return a list with one finding about the chosen rows, or an empty one for no rows."""
        if not chosen.any():
            return []
        return [cls(column, kind, int(chosen.sum()), what, places_of(rows.to_series(), chosen))]

    def joined(self, later: Self) -> Self:
        """Merge with the same finding from a later chunk of rows."""
        places = (*self.places, *later.places)[:PLACES_SHOWN]
        return self._replace(rows=self.rows + later.rows, places=places)

    @property
    def note(self) -> str:
        more = " and others" if self.rows > len(self.places) else ""
        return f"{self.rows:,} row(s) have {self.what}. See {', '.join(self.places)}{more}"


def _far_or_empty(
    name: str, rows: pd.Index, far: NDArray[np.bool_], empty: NDArray[np.bool_]
) -> list[Unseen]:
    is_far = f"a value of '{name}' far outside training's range"
    is_empty = f"no '{name}', which training always had; they get its mean"
    found = Unseen.among(rows, far, name, "far", is_far)
    return found + Unseen.among(rows, empty, name, "empty", is_empty)


@dataclass(frozen=True)
class Numeric:
    """A standardised numeric column. If `flagged`, an empty cell gets the mean and a 0/1 feature.

    Otherwise it stays NaN, for `TrainingRange` to mark and fill.
    `low` and `high` are the training range without outliers, if that is known. With a
    `scale`, x first becomes asinh((x − median) / scale), which is nearly linear near the median and
    logarithmic far from it. `mean` and `std` then describe the transformed values. `sign` is
    the currency or percent sign that training's cells had, or "" for none.

    `intervals` are the parts of the range that training had values in. Each is its two ends, and
    the widths in which a distance below it and above it is measured.
    """

    quantities = 1

    name: str
    mean: float
    std: float
    flagged: bool
    low: float | None = None
    high: float | None = None
    median: float | None = None
    scale: float | None = None
    sign: str | None = None
    intervals: Sequence[Sequence[float]] | None = None

    @property
    def width(self) -> int:
        return 1 + self.flagged

    def check_signs(self, cells: pd.Series) -> None:
        """Raise for another currency than training's, or for 12% where training may have had 12."""
        if self.sign is None or (signs := signs_of(cells)).empty:
            return
        is_percent, had_fractions = signs == "%", (self.high or 0) < LARGEST_FRACTION
        is_other = is_percent & (not had_fractions) if not self.sign else signs != self.sign
        if is_other.any():
            at = int(is_other.argmax())
            raise InputError(
                f"{place(signs, at)}: '{self.name}' is in {signs.iloc[at]}, and in training it "
                f"had {self.sign or 'no sign'}; give it in training's unit"
            )

    def compressed(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.arcsinh((values - (self.median or 0)) / self.scale) if self.scale else values

    def restored(self, standard: NDArray[np.float32]) -> NDArray[np.float64]:
        """Convert standardised values back to the column's own units."""
        values = self.mean + self.std * standard.astype(np.float64)
        return (self.median or 0) + self.scale * np.sinh(values) if self.scale else values

    def decode(self, values: NDArray[np.float32]) -> str:
        """Format one encoded cell to 1/10,000 of the column's spread, which float32 resolves."""
        value = float(self.restored(values[:1])[0])
        decimals = 4 - math.floor(math.log10(self.scale or self.std))
        return "" if values[1:].any() else f"{round(value, decimals) + 0.0:.12g}"

    @property
    def usual(self) -> tuple[float, float]:
        """The range outside which a value is reported."""
        if self.low is None or self.high is None:
            return self.mean - FAR_DEVIATIONS * self.std, self.mean + FAR_DEVIATIONS * self.std
        return _widened(self.low, self.high, FAR_SHARE)

    def unseen(self, values: NDArray[np.float64], rows: pd.Index) -> list[Unseen]:
        far = (values < self.usual[0]) | (values > self.usual[1])
        return _far_or_empty(self.name, rows, far, np.isnan(values) & (not self.flagged))

    def schema(self) -> dict[str, Any]:
        known = self.low is not None and self.high is not None
        seen = f"From {self.low:.6g} to {self.high:.6g} in training" if known else "A number"
        return {"type": ["number", "null"], "description": seen}

    def example(self) -> float:
        return float(self.decode(np.zeros(self.width, np.float32)))


@dataclass(frozen=True)
class Text:
    """A one-hot column. An empty cell is the category "", and an unknown value is all zeros.

    `complete` is false if rare training values were encoded as unknown too, as `other_rows` were.
    With `lenient`, a category also matches in another case, unless two differ only so; and True
    matches 1.
    """

    name: str
    categories: Sequence[str]
    complete: bool
    other_rows: int = field(default=0, kw_only=True)
    lenient: bool | None = field(default=None, kw_only=True)

    @property
    def width(self) -> int:
        return len(self.categories)

    @property
    def quantities(self) -> int:
        return 0

    @cached_property
    def _by_name(self) -> dict[str, int]:
        return {name: code for code, name in enumerate(self.categories)}

    @cached_property
    def by_number(self) -> dict[float, int]:
        """Map a number to the category that spells it, such as 7 to "007", unless several do."""
        known = pd.Series(parsed(pd.Series(self.categories, dtype=object))[0]).dropna()
        known = known.drop_duplicates(keep=False)
        known = known[known.abs() < 2**53]
        truths = {n: self._by_name[name] for name, n in _TRUTHS.items() if name in self._by_name}
        return (truths if self.lenient else {}) | dict(zip(known, known.index, strict=True))

    @cached_property
    def by_folded(self) -> dict[str, int]:
        """Map the case-folded names that match in any case to their categories."""
        if not self.lenient:
            return {}
        counts = Counter(folded := [name.casefold() for name in self.categories])
        truths = {name.lower(): self.by_number.get(n, -1) for name, n in _TRUTHS.items()}
        names = {name: code for code, name in enumerate(folded) if counts[name] == 1}
        return {name: code for name, code in truths.items() if code >= 0} | names

    @cached_property
    def _by_spelling(self) -> dict[str, int]:
        return {name: code for name, code in self._by_name.items() if category_of(name) == name}

    def _code(self, name: str) -> int:
        code = self._by_name.get(name, self.by_folded.get(name.casefold(), -1))
        if code < 0 and self.by_number:
            with suppress(ValueError):
                return self.by_number.get(number_of(name), -1)
        return code

    def code_of_cell(self, cell: Any) -> int:
        """Return the cell's category index, or −1. The cell 7 also matches the category 007."""
        code = self._by_spelling.get(cell)
        return self._code(category_of(cell)) if code is None else code

    def codes(self, cells: pd.Series) -> NDArray[np.intp]:
        """Return `code_of_cell` for each cell."""
        places, names = factorized(cells)
        return np.array([self._code(name) for name in names], np.intp)[places]

    parse = codes

    def parse_few(self, cells: Sequence[Any]) -> NDArray[np.intp]:
        return np.array([self.code_of_cell(cell) for cell in cells], np.intp)

    def unseen(self, codes: NDArray[Any], rows: pd.Index) -> list[Unseen]:
        what = (
            f"a value of '{self.name}' that training lacked; they count as none of its categories"
        )
        return Unseen.among(rows, codes < 0, self.name, "category", what) if self.complete else []

    def encode(self, codes: NDArray[Any], out: NDArray[np.float32]) -> None:
        out[:] = codes[:, None] == np.arange(self.width)

    def decode(self, values: NDArray[np.float32]) -> str:
        return self.categories[int(values.argmax())] if values.any() else "(another)"

    def schema(self) -> dict[str, Any]:
        return {"type": ["string", "number", "boolean", "null"], "examples": self._common}

    def example(self) -> str:
        return next(iter(self._common), "")

    @property
    def _common(self) -> list[str]:
        """The categories with a 0/1 feature. Others may be rare, and so must not be shown."""
        return list(filter(None, self.categories[: self.width - self.quantities]))


@dataclass(frozen=True)
class TargetEncoded(Text):
    """A column of many categories, each described by `statistics` of its training rows.

    The first `one_hot` categories, the commonest, also have a 0/1 feature. The last row of
    `statistics` is for an unknown value.
    """

    one_hot: int
    statistics: Sequence[Sequence[float]]

    @property
    def width(self) -> int:
        return self.quantities + self.one_hot

    @property
    def quantities(self) -> int:
        return len(self.statistics[0])

    @cached_property
    def table(self) -> NDArray[np.float32]:
        return np.array(self.statistics, np.float32)

    def encode(self, codes: NDArray[Any], out: NDArray[np.float32]) -> None:
        out[:, : self.quantities] = self.table[codes]
        out[:, self.quantities :] = codes[:, None] == np.arange(self.one_hot)

    def decode(self, values: NDArray[np.float32]) -> str:
        return super().decode(values[self.quantities :])


@dataclass(frozen=True)
class Date:
    """A column of dates or times. `parts` has the mean and deviation of each feature in `PARTS`.

    If `flagged`, an empty cell gets the means and a 0/1 feature; otherwise it stays NaN. `low` and
    `high` are the training range, in days since 1970. If `clamped`, the network sees a time beyond
    that range as its nearer end. `zone` and `last_year` say how `moments_of` reads a cell.
    """

    name: str
    parts: Mapping[str, Sequence[float]]
    flagged: bool
    order: DateOrder | None
    low: float
    high: float
    clamped: bool = False
    zone: str | None = None
    last_year: int | None = None

    @property
    def width(self) -> int:
        return self.quantities + self.flagged

    @property
    def quantities(self) -> int:
        return len(self.parts)

    def moments(self, cells: pd.Series) -> pd.DatetimeIndex:
        """Read the cells as training did, on its clock."""
        return moments_of(cells, self.order, zone=self.zone, last_year=self.last_year)

    def parse(self, cells: pd.Series) -> NDArray[np.datetime64]:
        return np.asarray(self.moments(cells))

    def parse_few(self, cells: Sequence[Any]) -> NDArray[np.datetime64]:
        moments = iso_moments(cells)
        return self.parse(pd.Series(cells)) if moments is None else moments

    def encode(self, moments: NDArray[Any], out: NDArray[np.float32]) -> None:
        empty, filler = np.isnat(moments), 0 if self.flagged else np.nan
        for at, (part, (mean, std)) in enumerate(self.parts.items()):
            out[:, at] = np.where(empty, filler, (PARTS[part](moments) - mean) / std)
        out[:, self.quantities :] = empty[:, None]

    def decode(self, values: NDArray[np.float32]) -> str:
        """Format one encoded cell to the minute, or to the day if training had no times."""
        mean, std = self.parts["time"]
        shown = self._shown(mean + std * float(values[0]))
        return "" if values[self.quantities :].any() else shown

    def unseen(self, moments: NDArray[Any], rows: pd.Index) -> list[Unseen]:
        empty = np.isnat(moments)
        far = far_outside(PARTS["time"](moments), self.low, self.high, FAR_SHARE)
        return _far_or_empty(self.name, rows, far & ~empty, empty & (not self.flagged))

    def schema(self) -> dict[str, Any]:
        return {"type": ["string", "null"], "description": "A date or time, best in ISO 8601"}

    def example(self) -> str:
        return str(np.datetime64(round(self.parts["time"][0]), "D"))

    def _shown(self, days: float) -> str:
        if not {"day_sine", "day_cosine"} & self.parts.keys():
            return str(np.datetime64(round(days), "D"))
        date, _, clock = str(np.datetime64(round(days * 1440), "m")).partition("T")
        return clock if self.low > -0.1 and self.high < 1.1 else f"{date} {clock}"


# A column becomes `width` features. The first `quantities` are continuous, and the rest 0 or 1.
# `RowEncoder` parses and encodes the numeric columns together, and asks the others to do their own.
Column = Numeric | Text | Date


def column_from(stored: Mapping[str, Any]) -> Column:
    """Rebuild a column from its fields, which tell the kinds apart."""
    kinds = {"statistics": TargetEncoded, "categories": Text, "parts": Date, "mean": Numeric}
    column: Column = next(kind for key, kind in kinds.items() if key in stored)(**stored)
    return column
