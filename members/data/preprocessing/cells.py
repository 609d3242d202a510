"""Parse a table's cells as numbers or categories, and name their rows in messages."""

import math
import re
import unicodedata
from decimal import Decimal
from itertools import pairwise
from typing import Any, Literal

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype, is_scalar

from members.errors import InputError

EMPTY = ("", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", r"\N")
# These mean "missing" in a numeric column, but may be real categories in a text column.
NO_NUMBER = ("-", "--", "–", "—", "?", ".", "None", "none", "na", "NAN", "n.a.")
# What a spreadsheet shows where a formula failed. Among numbers or dates, these are empty cells.
FORMULA_ERRORS = ("#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#CALC!")
# Words that a column of numbers may hold, in lower case.
_WORDS = {"true": 1.0, "false": 0.0} | {error.lower(): math.nan for error in FORMULA_ERRORS}
_NUMBER = r"[-+]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]+)?"
_WHOLE_FLOAT = re.compile(r"^(-?\d+)\.0+$")
_MIDNIGHT = re.compile(r"^(\d{4}-\d\d-\d\d) 00:00:00$")
# Combining marks are among these characters. No language has so many marks in a row.
_MANY_MARKS = re.compile(r"(?:[^\w\x00-\x7f]|[\uff9e\uff9f]){32}")
_TYPED_NUMBERS = (float, int, np.floating, np.integer, np.bool_, Decimal)
PLACES_SHOWN = 3


def composed(text: str, form: Literal["NFC", "NFKC"] = "NFC") -> str:
    """Return Unicode's composed form. Sorting marks takes quadratic time, so long runs are cut."""
    if text.isascii():
        return text
    cuts = [0, *(run.end() for run in _MANY_MARKS.finditer(text)), len(text)]
    return "".join(unicodedata.normalize(form, text[start:end]) for start, end in pairwise(cuts))


def column_name(name: object) -> str:
    """Normalise a heading's Unicode form and whitespace."""
    return " ".join(composed(str(name)).split())


def texts(cells: pd.Series, literal: bool = False) -> pd.Series:
    """Return the cells as category names in one normal spelling, with "" for an empty cell.

    If `literal`, words such as NA are names too.
    """
    codes, names = factorized(cells, literal)
    return pd.Series(np.array(names, dtype=object)[codes], cells.index, object)


def factorized(cells: pd.Series, literal: bool = False) -> tuple[NDArray[np.intp], list[str]]:
    """Return each cell's place in a list of category names, which may repeat a name."""
    try:
        codes, distinct = pd.factorize(cells)
    except TypeError as error:
        raise InputError(f"each cell of '{cells.name}' must hold one value ({error})") from None
    return codes, [*map(literal_name if literal else _category, distinct.tolist()), ""]


def category_of(cell: Any) -> str:
    """Return one cell's name as `texts` gives it."""
    if not is_scalar(cell):
        raise TypeError("a cell must hold one value")
    return "" if pd.isna(cell) else _category(cell)


def number_of(cell: Any) -> float:
    """Return one cell's value as `numbers` gives it. Raise `ValueError` unless it is plain."""
    if isinstance(cell, str):
        if (text := cell.strip()) in EMPTY or text in NO_NUMBER:
            return math.nan
        cell = float(text) if re.fullmatch(_NUMBER, text) else math.inf
    if cell is None or cell is pd.NA:
        return math.nan
    if isinstance(cell, _TYPED_NUMBERS) and not math.isinf(cell):
        return float(cell)
    raise ValueError("a cell is not a plain number")


def literal_name(value: object) -> str:
    """Return a cell's normal spelling. A word such as NA stays as it is."""
    text = _MIDNIGHT.sub(r"\1", _WHOLE_FLOAT.sub(r"\1", column_name(value)))
    return text.capitalize() if text.lower() in ("true", "false") else text


def _category(value: object) -> str:
    return "" if (text := literal_name(value)) in EMPTY else text


def is_empty(cells: pd.Series) -> NDArray[np.bool_]:
    blank = cells.isna() if is_numeric_dtype(cells) else cells.str.strip().isin(EMPTY)
    return blank.to_numpy(bool, copy=True)


def parsed(cells: pd.Series) -> tuple[NDArray[np.float64], NDArray[np.bool_]]:
    """Return the cells as floats (NaN for non-numbers), and a mask of the invalid cells."""
    if is_numeric_dtype(cells):
        values = cells.to_numpy(np.float64, na_value=np.nan)
        return values, np.isinf(values)
    text = cells.astype("string").fillna("").str.strip()
    is_number = text.str.fullmatch(_NUMBER).to_numpy(bool)
    values = np.full(len(text), np.nan)
    values[is_number] = text[is_number].to_numpy(object).astype(np.float64)
    return values, ~np.isfinite(values) & ~text.isin([*EMPTY, *NO_NUMBER]).to_numpy(bool)


def numbers(cells: pd.Series, advice: str = "") -> NDArray[np.float64]:
    """Return the cells as floats, with NaN for an empty one. Raise on any other non-number."""
    values, wrong = parsed(cells)
    if wrong.any() and not is_numeric_dtype(cells):
        words = cells[wrong].astype("string").str.strip().str.lower().tolist()
        values[wrong] = [_WORDS.get(word, math.inf) for word in words]
        wrong = np.isinf(values)
    if wrong.any():
        raise InputError(
            f"{place(cells, int(wrong.argmax()))}: '{cells.name}' holds numbers, and "
            f"'{cells[wrong].iloc[0]!s:.40}' is not one{advice}"
        )
    return values


def float_columns(frame: pd.DataFrame) -> dict[str, NDArray[np.float64]]:
    """Return the float64 columns by name. One call is far quicker than indexing each column."""
    floats = frame.loc[:, (frame.dtypes == np.float64).to_numpy(bool)]
    return dict(zip(floats.columns.tolist(), floats.to_numpy().T, strict=True))


def place(cells: pd.Series | pd.DataFrame, position: int) -> str:
    """Name a row in a message, as "line 7". File readers name their index "line" or "row"."""
    return f"{cells.index.name or 'index'} {cells.index[position]}"


def places_of(cells: pd.Series, chosen: NDArray[np.bool_]) -> tuple[str, ...]:
    """Name the first few chosen cells in file order, each as "line 7". Notes show no values."""
    if not chosen.any():
        return ()
    is_numbered = cells.index.name and is_numeric_dtype(cells.index)
    some = cells[chosen].sort_index() if is_numbered else cells[chosen]
    return tuple(place(some, at) for at in range(min(len(some), PLACES_SHOWN)))
