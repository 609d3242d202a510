"""Encode a table's numeric and text columns as float features."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from torch import Tensor

from members.data.preprocessing.cells import (
    PLACES_SHOWN,
    column_name,
    float_columns,
    numbers,
    parsed,
    places_of,
    texts,
)
from members.errors import InputError

# A number is reported if it lies outside the training range by this share of the range's width. If
# no range was stored, it is reported at this many standard deviations from the mean.
FAR_SHARE, FAR_DEVIATIONS = 0.5, 4.5


class UnseenWarning(UserWarning):
    """Rows hold categories, empty cells or extreme numbers that training did not."""


def far_outside(
    values: NDArray[np.float64], low: float, high: float, widths: float
) -> NDArray[np.bool_]:
    """Mask the values over `widths` range widths outside a range, which may be a single value."""
    reach = widths * (high - low or abs(high) or 1.0)
    return (values < low - reach) | (values > high + reach)


class Unseen(NamedTuple):
    """A count of rows whose value in one column is unlike training's. `places` names a few."""

    column: str
    kind: str
    rows: int
    what: str
    places: tuple[str, ...]

    @classmethod
    def among(cls, cells: pd.Series, chosen: NDArray[np.bool_], kind: str, what: str) -> Self:
        return cls(str(cells.name), kind, int(chosen.sum()), what, places_of(cells, chosen))

    def joined(self, later: Self) -> Self:
        """Merge with the same finding from a later chunk of rows."""
        places = (*self.places, *later.places)[:PLACES_SHOWN]
        return self._replace(rows=self.rows + later.rows, places=places)

    @property
    def note(self) -> str:
        more = " and others" if self.rows > len(self.places) else ""
        return f"{self.rows:,} row(s) have {self.what}. See {', '.join(self.places)}{more}"


@dataclass(frozen=True)
class Numeric:
    """A standardised numeric column. An empty cell gets the mean, and a 0/1 feature if `flagged`.

    `low` and `high` are the training range without outliers; older predictors lack them. With a
    `scale`, x first becomes asinh((x − median) / scale), which is nearly linear near the median and
    logarithmic far from it. `mean` and `std` then describe the transformed values.
    """

    name: str
    mean: float
    std: float
    flagged: bool
    low: float | None = None
    high: float | None = None
    median: float | None = None
    scale: float | None = None

    @property
    def width(self) -> int:
        return 1 + self.flagged

    def compressed(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.arcsinh((values - (self.median or 0)) / self.scale) if self.scale else values

    def encode(self, values: NDArray[np.float64], out: NDArray[np.float32]) -> None:
        empty = np.isnan(values)
        with np.errstate(over="ignore"):
            standard = (self.compressed(values) - self.mean) / self.std
        out[:, 0] = np.where(empty, 0, standard).clip(-1e30, 1e30)
        out[:, 1:] = empty[:, None]

    def restored(self, standard: NDArray[np.float32]) -> NDArray[np.float64]:
        """Convert standardised values back to the column's own units."""
        values = self.mean + self.std * standard.astype(np.float64)
        return (self.median or 0) + self.scale * np.sinh(values) if self.scale else values

    def decode(self, values: NDArray[np.float32]) -> str:
        """Format one encoded cell to 1/10,000 of the column's spread, which float32 resolves."""
        value = float(self.restored(values[:1])[0])
        decimals = 4 - math.floor(math.log10(self.scale or self.std))
        return "" if values[1:].any() else f"{round(value, decimals) + 0.0:.12g}"

    def unseen(self, values: NDArray[np.float64], rows: pd.Index) -> list[Unseen]:
        if self.low is None or self.high is None:
            reach = FAR_DEVIATIONS * self.std
            far = (values < self.mean - reach) | (values > self.mean + reach)
            known = f"(mean {self.mean:.6g}, standard deviation {self.std:.6g})"
        else:
            far = far_outside(values, self.low, self.high, FAR_SHARE)
            known = f"({self.low:.10g} to {self.high:.10g})"
        empty = np.isnan(values) & (not self.flagged)
        kinds = [
            (far, "far", f"a value of '{self.name}' far outside training's range {known}"),
            (empty, "empty", f"no '{self.name}', which training always had; they get its mean"),
        ]
        return [
            Unseen.among(pd.Series(values, rows, name=self.name), chosen, kind, what)
            for chosen, kind, what in kinds
            if chosen.any()
        ]


@dataclass(frozen=True)
class Text:
    """A one-hot column. An empty cell is the category "", and an unknown value is all zeros.

    `complete` is false if rare training values were encoded as unknown too.
    """

    name: str
    categories: Sequence[str]
    complete: bool

    @property
    def width(self) -> int:
        return len(self.categories)

    def codes(self, cells: pd.Series) -> NDArray[np.intp]:
        """Return each cell's category index, or −1. The cell 7 also matches the category 007."""
        names, categories = texts(cells), pd.Series(list(self.categories))
        codes = pd.Index(categories).get_indexer(pd.Index(names))
        if (codes < 0).any():
            known = pd.Series(parsed(categories)[0]).dropna().drop_duplicates(keep=False)
            known = known[known.abs() < 2**53]
            at = pd.Index(known).get_indexer(pd.Index(parsed(names[codes < 0])[0]))
            codes[codes < 0] = np.append(known.index, -1)[at]
        return codes

    def unseen(self, cells: pd.Series) -> list[Unseen]:
        if not self.complete or not (unknown := self.codes(cells) < 0).any():
            return []
        names = texts(cells).rename(self.name)
        shown = next((f"'{one:.40}'" for one in names[unknown] if one), "an empty cell")
        what = (
            f"a value of '{self.name}' that training lacked, such as {shown}; they count as none "
            "of its categories"
        )
        return [Unseen.among(names, unknown, "category", what)]

    def encode(self, cells: pd.Series, out: NDArray[np.float32]) -> None:
        out[:] = self.codes(cells)[:, None] == np.arange(self.width)

    def decode(self, values: NDArray[np.float32]) -> str:
        return self.categories[int(values.argmax())] if values.any() else "(another)"


@dataclass(frozen=True)
class TableFormat:
    """The encoding of a table's input columns.

    `identifiers` names the columns that were left out as row identifiers. `decimal_commas` is true
    if the training file had decimal commas.
    """

    columns: Sequence[Numeric | Text]
    identifiers: Sequence[str] = ()
    decimal_commas: bool = False

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        columns = [(Text if "categories" in one else Numeric)(**one) for one in stored["columns"]]
        return cls(columns, stored["identifiers"], stored["decimal_commas"])

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.columns]

    @property
    def width(self) -> int:
        return sum(column.width for column in self.columns)

    def names_of(self, kind: type[Numeric | Text]) -> list[str]:
        return [column.name for column in self.columns if isinstance(column, kind)]

    def matched(self, inputs: Any) -> pd.DataFrame:
        """Select the format's columns by name, ignoring case. An array goes by position."""
        if isinstance(inputs, Tensor | np.ndarray):
            array = inputs.numpy(force=True) if isinstance(inputs, Tensor) else inputs
            if array.ndim != 2 or array.shape[1] != len(self.columns):
                raise InputError(
                    f"an array must have a row an input and the columns {', '.join(self.names)}; "
                    f"got the shape {list(array.shape)}"
                )
            return pd.DataFrame(array, columns=self.names)
        if isinstance(inputs, Mapping | pd.Series) and not any(map(np.ndim, dict(inputs).values())):
            inputs = [dict(inputs)]
        try:
            frame = pd.DataFrame(inputs).rename(columns=column_name)
        except (TypeError, ValueError) as error:
            raise InputError(
                f"give a DataFrame, a dict of columns or a list of dicts ({error})"
            ) from error
        names, present = self.names, set(frame.columns)
        absent = {name.casefold(): name for name in names if name not in present}
        others = present.difference(names)
        frame = frame.rename(columns={n: absent.get(n.casefold(), n) for n in others})
        if missing := [name for name in names if name not in frame]:
            has = ", ".join(frame.columns[:30])
            raise InputError(
                f"the table lacks the column(s) {', '.join(missing[:30])}; it has {has}"
            )
        frame = frame[names]
        if len(repeated := frame.columns[frame.columns.duplicated()]):
            raise InputError(f"two columns are named '{repeated[0]}'")
        return frame

    def numbers(self, frame: pd.DataFrame) -> dict[str, NDArray[np.float64]]:
        """Return the numeric columns, with NaN for an empty cell. Raise on text or infinities."""
        ready = {n: one for n, one in float_columns(frame).items() if not np.isinf(one).any()}
        return {n: ready[n] if n in ready else numbers(frame[n]) for n in self.names_of(Numeric)}

    def encode(self, frame: pd.DataFrame) -> NDArray[np.float32]:
        # Columns are filled where each is contiguous, which is several times faster.
        features, at = np.empty((len(frame), self.width), np.float32, order="F"), 0
        values = self.numbers(frame)
        for column in self.columns:
            out = features[:, at : at + column.width]
            if isinstance(column, Numeric):
                column.encode(values[column.name], out)
            else:
                column.encode(frame[column.name], out)
            at += column.width
        return np.ascontiguousarray(features)

    def decode(self, features: NDArray[np.float32]) -> dict[str, str]:
        """Format one encoded row as text, by column."""
        parts = np.split(features, np.cumsum([column.width for column in self.columns])[:-1])
        return {one.name: one.decode(part) for one, part in zip(self.columns, parts, strict=True)}

    def unseen(self, frame: pd.DataFrame) -> list[Unseen]:
        """Find values that are unlike training's, and rows that have no input at all."""
        found, values = [], self.numbers(frame)
        blank = np.full(len(frame), len(self.columns) > 1)
        for one in self.columns:
            if isinstance(one, Numeric):
                found += one.unseen(values[one.name], frame.index)
                blank &= np.isnan(values[one.name])
            else:
                found += one.unseen(frame[one.name])
                if blank.any():
                    blank[blank] = texts(frame[one.name][blank]) == ""
        if blank.any():
            what = "no input at all, as a note below a table would; they are predicted all the same"
            found.append(Unseen.among(frame.iloc[:, 0].rename(""), blank, "blank", what))
        return found
