"""Columns of numbers and of text, as rows of floats."""

import math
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


class UnseenWarning(UserWarning):
    """Rows hold categories, or empty cells, that training did not."""


def texts(cells: pd.Series) -> pd.Series:
    """Categories, spelt alike whichever program wrote them. An empty cell is ""."""
    codes, distinct = pd.factorize(cells)
    found = pd.Series([*map(str, distinct.tolist()), ""], dtype=object).str.normalize("NFC")
    found = found.str.split().str.join(" ").str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)
    found = found.str.replace(r"^(\d{4}-\d\d-\d\d) 00:00:00$", r"\1", regex=True)
    found = found.mask(found.str.lower().isin(["true", "false"]), found.str.capitalize())
    return pd.Series(found.mask(found.isin(EMPTY), "").to_numpy()[codes], cells.index, object)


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


def place(cells: pd.Series | pd.DataFrame, position: int) -> str:
    """A reader of files names its index "line" or "row"."""
    return f"{cells.index.name or 'index'} {cells.index[position]}"


class Unseen(NamedTuple):
    """How many rows have something in a column that training lacked."""

    column: str
    rows: int
    what: str

    @property
    def note(self) -> str:
        return f"{self.rows:,} row(s) have {self.what}"


@dataclass(frozen=True)
class Numeric:
    """Standardised. An empty cell gets the mean, and a flag if training had such cells."""

    name: str
    mean: float
    std: float
    flagged: bool

    @property
    def width(self) -> int:
        return 1 + self.flagged

    def encode(self, cells: pd.Series, out: NDArray[np.float32]) -> None:
        values = numbers(cells)
        empty = np.isnan(values)
        out[:, 0] = np.where(empty, 0, (values - self.mean) / self.std).clip(-1e30, 1e30)
        out[:, 1:] = empty[:, None]

    def decode(self, values: NDArray[np.float32]) -> str:
        """To a ten-thousandth of the column's spread, which float32 keeps."""
        value = self.mean + self.std * float(values[0])
        decimals = 4 - math.floor(math.log10(self.std))
        return "" if values[1:].any() else f"{round(value, decimals) + 0.0:.12g}"

    def unseen(self, cells: pd.Series) -> Unseen:
        rows = 0 if self.flagged else int(np.isnan(parsed(cells)[0]).sum())
        return Unseen(
            self.name, rows, f"no '{self.name}', which training always had; they get its mean"
        )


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

    def unseen(self, cells: pd.Series) -> Unseen:
        strange = texts(cells[(self.codes(cells) < 0) & self.complete])
        shown = next((f"'{one:.40}'" for one in strange if one), "an empty cell")
        what = f"a value of '{self.name}' that training lacked, such as {shown}"
        return Unseen(self.name, len(strange), f"{what}; they count as none of its categories")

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
        absent = {name.casefold(): name for name in self.names if name not in frame}
        frame = frame.rename(
            columns=lambda n: n if n in self.names else absent.get(n.casefold(), n)
        )
        if missing := [name for name in self.names if name not in frame]:
            has = ", ".join(frame.columns[:30])
            raise InputError(f"the table lacks the column(s) {', '.join(missing)}; it has {has}")
        frame = frame[self.names]
        if frame.columns.has_duplicates:
            raise InputError(
                f"two columns are named '{frame.columns[frame.columns.duplicated()][0]}'"
            )
        return frame

    def encode(self, frame: pd.DataFrame) -> NDArray[np.float32]:
        features, at = np.empty((len(frame), self.width), np.float32), 0
        for column in self.columns:
            column.encode(frame[column.name], features[:, at : at + column.width])
            at += column.width
        return features

    def decode(self, features: NDArray[np.float32]) -> dict[str, str]:
        """One encoded row, for people to read."""
        parts = np.split(features, np.cumsum([column.width for column in self.columns])[:-1])
        return {one.name: one.decode(part) for one, part in zip(self.columns, parts, strict=True)}

    def unseen(self, frame: pd.DataFrame) -> list[Unseen]:
        return [found for one in self.columns if (found := one.unseen(frame[one.name])).rows]


def column_name(name: object) -> str:
    """Without the spaces and line breaks that a heading gathers in a spreadsheet."""
    return " ".join(unicodedata.normalize("NFC", str(name)).split())


def _is_cell(value: object) -> bool:
    return np.ndim(value) == 0  # type: ignore[arg-type]
