"""Columns of numbers and of text, as rows of floats."""

import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype
from torch import Tensor

from members.errors import InputError

EMPTY = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", r"\N")
# Marks that stand for an unknown number, and that could be a real category.
NO_NUMBER = ("-", "--", "–", "—", "?", ".", "None", "none", "na", "NAN", "n.a.")
_NUMBER = r"[-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_WHOLE_FLOAT = re.compile(r"^(-?\d+)\.0+$")
_MIDNIGHT = re.compile(r"^(\d{4}-\d\d-\d\d) 00:00:00$")
# A number is far outside training's range if it lies this share of the range beyond it. Where the
# range was not stored, it is far if it lies this many standard deviations from the mean.
FAR_SHARE, FAR_DEVIATIONS = 0.5, 4.5
PLACES_SHOWN = 3


class UnseenWarning(UserWarning):
    """Rows hold categories, empty cells or extreme numbers that training did not."""


def texts(cells: pd.Series) -> pd.Series:
    """Categories, spelt alike whichever program wrote them. An empty cell is ""."""
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError as error:
        raise InputError(f"each cell of '{cells.name}' must hold one value ({error})") from None
    found = np.array([*map(_category, distinct.tolist()), ""], dtype=object)
    return pd.Series(found[codes], cells.index, object)


def _category(value: object) -> str:
    text = _MIDNIGHT.sub(r"\1", _WHOLE_FLOAT.sub(r"\1", column_name(value)))
    return "" if text in EMPTY else text.capitalize() if text.lower() in ("true", "false") else text


def is_empty(cells: pd.Series) -> NDArray[np.bool_]:
    blank = cells.isna() if is_numeric_dtype(cells) else cells.str.strip().isin(EMPTY)
    return blank.to_numpy(bool, copy=True)


def parsed(cells: pd.Series) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """The numbers, with NaN for the rest; and which cells are neither numbers nor empty."""
    if is_numeric_dtype(cells):
        values = cells.to_numpy(np.float64, na_value=np.nan)
        return values, np.isinf(values)
    text = cells.astype("string").fillna("").str.strip()
    is_number = text.str.fullmatch(_NUMBER).to_numpy(bool)
    values = np.full(len(text), np.nan)
    values[is_number] = text[is_number].to_numpy(object).astype(np.float64)
    return values, ~np.isfinite(values) & ~text.isin([*EMPTY, *NO_NUMBER]).to_numpy(bool)


def numbers(cells: pd.Series, advice: str = "") -> NDArray[np.float64]:
    """An empty cell is NaN, and any other that is no number is refused."""
    values, wrong = parsed(cells)
    if wrong.any():
        raise InputError(
            f"{place(cells, int(wrong.argmax()))}: '{cells.name}' holds numbers, and "
            f"'{cells[wrong].iloc[0]!s:.40}' is not one{advice}"
        )
    return values


def float_columns(frame: pd.DataFrame) -> dict[str, NDArray[np.float64]]:
    """The columns that are float64 already. Taking them together is far quicker than one by one."""
    floats = frame.loc[:, (frame.dtypes == np.float64).to_numpy(bool)]
    return dict(zip(floats.columns.tolist(), floats.to_numpy().T, strict=True))


def place(cells: pd.Series | pd.DataFrame, position: int) -> str:
    """A reader of files names its index "line" or "row"."""
    return f"{cells.index.name or 'index'} {cells.index[position]}"


def span_of(low: float, high: float) -> float:
    """The width of a range. A single value is measured by its own size."""
    return high - low or abs(high) or 1.0


class Unseen(NamedTuple):
    """The rows that have something in a column that training lacked.

    `places` names the first few.
    """

    column: str
    kind: str
    rows: int
    what: str
    places: tuple[str, ...]

    @classmethod
    def among(cls, cells: pd.Series, chosen: NDArray[np.bool_], kind: str, what: str) -> Self:
        return cls(str(cells.name), kind, int(chosen.sum()), what, places_of(cells, chosen))

    def joined(self, later: Self) -> Self:
        """With the same finding in later rows."""
        places = (*self.places, *later.places)[:PLACES_SHOWN]
        return self._replace(rows=self.rows + later.rows, places=places)

    @property
    def note(self) -> str:
        more = " and others" if self.rows > len(self.places) else ""
        return f"{self.rows:,} row(s) have {self.what}. See {', '.join(self.places)}{more}"


def places_of(cells: pd.Series, chosen: NDArray[np.bool_]) -> tuple[str, ...]:
    """The first few chosen cells in the order of their file, such as "line 7 (999999)"."""
    if not chosen.any():
        return ()
    is_numbered = cells.index.name and is_numeric_dtype(cells.index)
    some = cells[chosen].sort_index() if is_numbered else cells[chosen]
    return tuple(
        f"{place(some, at)} ({value:.10g})"
        if isinstance(value, float) and not math.isnan(value)
        else place(some, at)
        for at, value in enumerate(some.iloc[:PLACES_SHOWN])
    )


@dataclass(frozen=True)
class Numeric:
    """Standardised. An empty cell gets the mean, and a flag if training had such cells.

    `low` and `high` are training's range without its outliers; early predictors lack them.
    With a `scale`, a number x first becomes asinh((x − median) / scale), which is nearly linear
    among the usual values and logarithmic far from them. `mean` and `std` are then of that.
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
        """Encoded numbers, in the column's own units."""
        values = self.mean + self.std * standard.astype(np.float64)
        return (self.median or 0) + self.scale * np.sinh(values) if self.scale else values

    def decode(self, values: NDArray[np.float32]) -> str:
        """To a ten-thousandth of the column's spread, which float32 keeps."""
        value = float(self.restored(values[:1])[0])
        decimals = 4 - math.floor(math.log10(self.scale or self.std))
        return "" if values[1:].any() else f"{round(value, decimals) + 0.0:.12g}"

    def unseen(self, values: NDArray[np.float64], rows: pd.Index) -> list[Unseen]:
        if self.low is None or self.high is None:
            reach = FAR_DEVIATIONS * self.std
            far = (values < self.mean - reach) | (values > self.mean + reach)
            known = f"(mean {self.mean:.6g}, standard deviation {self.std:.6g})"
        else:
            reach = FAR_SHARE * span_of(self.low, self.high)
            far = (values < self.low - reach) | (values > self.high + reach)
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
    """One-hot, with "" for an empty cell. Any other value is all zeros.

    `complete` is false if training had rare values that were encoded so too.
    """

    name: str
    categories: Sequence[str]
    complete: bool

    @property
    def width(self) -> int:
        return len(self.categories)

    def codes(self, cells: pd.Series) -> NDArray[np.intp]:
        """−1 for any other value. A code such as 007 is also known by its number alone."""
        names, categories = texts(cells), pd.Series(list(self.categories))
        codes = pd.Index(categories).get_indexer(pd.Index(names))
        if (codes < 0).any():
            known = pd.Series(parsed(categories)[0]).dropna().drop_duplicates(keep=False)
            known = known[known.abs() < 2**53]
            at = pd.Index(known).get_indexer(pd.Index(parsed(names[codes < 0])[0]))
            codes[codes < 0] = np.append(known.index, -1)[at]
        return codes

    def unseen(self, cells: pd.Series) -> list[Unseen]:
        if not self.complete or not (strange := self.codes(cells) < 0).any():
            return []
        names = texts(cells).rename(self.name)
        shown = next((f"'{one:.40}'" for one in names[strange] if one), "an empty cell")
        what = (
            f"a value of '{self.name}' that training lacked, such as {shown}; they count as none "
            "of its categories"
        )
        return [Unseen.among(names, strange, "category", what)]

    def encode(self, cells: pd.Series, out: NDArray[np.float32]) -> None:
        out[:] = self.codes(cells)[:, None] == np.arange(self.width)

    def decode(self, values: NDArray[np.float32]) -> str:
        return self.categories[int(values.argmax())] if values.any() else "(another)"


@dataclass(frozen=True)
class TableFormat:
    """`identifiers` names the columns that were left out because they tell rows apart.

    `decimal_commas` says that the training file had them, so that others may too.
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
        """The format's columns, by name in any case. Only an array goes by position."""
        if isinstance(inputs, Tensor | np.ndarray):
            array = inputs.numpy(force=True) if isinstance(inputs, Tensor) else inputs
            if array.ndim != 2 or array.shape[1] != len(self.columns):
                raise InputError(
                    f"an array must have a row an input and the columns {', '.join(self.names)}; "
                    f"got the shape {list(array.shape)}"
                )
            return pd.DataFrame(array, columns=self.names)
        if isinstance(inputs, Mapping | pd.Series) and all(map(_is_cell, dict(inputs).values())):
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
        if frame.columns.has_duplicates:
            raise InputError(
                f"two columns are named '{frame.columns[frame.columns.duplicated()][0]}'"
            )
        return frame

    def numbers(self, frame: pd.DataFrame) -> dict[str, NDArray[np.float64]]:
        """The numeric columns, with NaN for an empty cell. Text and infinities are refused."""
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
        """One encoded row, for people to read."""
        parts = np.split(features, np.cumsum([column.width for column in self.columns])[:-1])
        return {one.name: one.decode(part) for one, part in zip(self.columns, parts, strict=True)}

    def unseen(self, frame: pd.DataFrame) -> list[Unseen]:
        """What training lacked, column by column, and then the rows that have no input at all."""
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


def column_name(name: object) -> str:
    """Without the spaces and line breaks that a heading gathers in a spreadsheet."""
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def _is_cell(value: object) -> bool:
    return np.ndim(value) == 0  # type: ignore[arg-type]
