"""Parse formatted numbers: 1,234.5 and 1.234,5, $5 and USD 5, 12% and (3)."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray
from pandas.api.types import is_numeric_dtype, is_scalar
from pyarrow import compute

from members.data.preprocessing.cells import EMPTY, NO_NUMBER, number_of, numbers, place
from members.errors import InputError

# Readers append this space to a cell that the file stores as a number: its "." is a decimal point.
NUMBER_MARK = "\u2003"
UNKNOWN = (*EMPTY, *NO_NUMBER)
_GAPS = " '\u00a0\u2009\u202f\u2019"
_CODES = (
    "USD|EUR|GBP|JPY|CHF|CNY|RMB|INR|BRL|CAD|AUD|NZD|HKD|SGD|KRW|MXN|ARS|CLP|COP|ZAR|SEK|NOK|DKK|"
    r"PLN|CZK|HUF|RON|RUB|UAH|TRY|AED|SAR|ILS|THB|IDR|MYR|VND|TWD|NGN|KES|EGP|PKR|kr\.?|Rs\.?|zł|Kč"
)
# A code needs its space, or the identifier INR0042 would be a sum of money.
_CURRENCY = f"[A-Z]{{0,2}}\\$|[€£¥₹₩₽₺₪₫₱฿₴₦]|^(?:{_CODES})[{_GAPS}]|[{_GAPS}](?:{_CODES})$"
_SYMBOLS = {"USD": "$", "US$": "$", "EUR": "€", "GBP": "£", "JPY": "¥", "INR": "₹"}
_AMOUNT = f"[0-9][eE][-+]?[0-9]|[-+−()0-9.,{_GAPS}]"
# This is a plain number, unless the decimal mark is a comma.
AMBIGUOUS = r"^\s*[-+]?[1-9][0-9]{0,2}\.[0-9]{3} *$"
# Where these signs come first, as in $1,200, a comma separates thousands.
_POINT_CURRENCY = r"^[-−( ]*(?:US)?[$£¥₹]"
_NUMBER_LIKE = re.compile(r"[-+−(]*[$€£¥]? ?[.,]?\d[\d.,' ]*(?:[eE][-+]?\d+)? ?[%)$€£]?")


def _number_pattern(decimal: str, thousands: str) -> str:
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_GAPS}][0-9]{{3}})+)"
    fraction = f"[{decimal}][0-9]"
    return f"[-+]?(?:{whole}(?:{fraction}*)?|{fraction}+)(?:[eE][-+]?[0-9]+)?"


PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}


def looks_like_number(cell: str) -> bool | None:
    """Test one cell quickly, to detect a file's structure. Return None if it is empty."""
    return None if cell.strip() in UNKNOWN else bool(_NUMBER_LIKE.fullmatch(cell.strip()))


def is_mostly_numbers(cells: pd.Series) -> bool:
    """Whether most cells are numbers, or nearly all distinct ones are (many may say "unknown")."""
    if is_numeric_dtype(cells):
        return True
    text, dot, comma = _match_notations(_sample(cells[~cells.str.strip().isin(UNKNOWN)]))
    read = dot | comma
    return bool(2 * read.sum() > len(text) or text[read].nunique() > 10 * text[~read].nunique())


class Numbers:
    """A parser for the numbers of one file, or of one batch of rows in memory.

    In a file, an ambiguous cell such as 1,234 takes the first of: `decimal`; the mark of its
    column's other cells; the mark of all columns but `codes`; the mark that training found,
    `trained`. Failing those, 1.234 is a fraction unless `commas_likely`. `option` is the setting or
    flag for `decimal`, for messages.

    Rows in memory have no `option`. They need not come from one place, so `trained` decides, and
    an ambiguous cell is refused if its column shows the other mark.
    """

    def __init__(
        self,
        decimal: str | None,
        commas_likely: bool,
        option: str | None,
        codes: Collection[str] = (),
        trained: str | None = None,
    ) -> None:
        self._decimal, self._commas_likely = decimal, commas_likely or trained == ","
        self._codes, self._in_memory = set(codes), option is None
        self._trained = None if commas_likely and trained == "." else trained
        self._remedy = (
            f'give the decimal mark, "." or ",", as {option}' if option else "give it as a number"
        )
        self._marks: dict[str, set[str]] = defaultdict(set)
        self._all_marks: set[str] = set()
        self._currencies: dict[str, str] = {}
        # The frame that was last scanned for each mark.
        self._scanned: dict[str, pd.DataFrame] = {}
        # The mark by which ambiguous cells were read, before any cell showed one.
        self._assumed: str | None = None
        self._has_plain_fractions = False

    @property
    def has_decimal_commas(self) -> bool:
        """Whether any number so far had a decimal comma."""
        return self._decimal == "," or "," in self._all_marks

    @property
    def mark(self) -> str | None:
        """The decimal mark of the numbers so far. None if they show neither, or both."""
        marks = self._all_marks | ({"."} if self._has_plain_fractions else set())
        return self._decimal or (marks.pop() if len(marks) == 1 else None)

    def typed(self, whole: pd.DataFrame, names: Collection[str]) -> pd.DataFrame:
        """Convert to floats those of the columns that hold only plain, unambiguous numbers."""
        return _replaced(whole, self._floats(whole, names, whole))

    def plain(self, part: pd.DataFrame, names: list[str], whole: pd.DataFrame) -> pd.DataFrame:
        """Return `part`, some rows of `whole`, with those columns as floats or plain notation."""
        if not (names := _text_columns(part, names)):
            return part
        columns: dict[str, Any] = self._floats(part, names, whole)
        if not (self._decimal or self._all_marks or self._assumed):
            self._assumed = "." if any(_any_match(part[n], AMBIGUOUS) for n in columns) else None
        columns |= {n: self._normalised(part[n], whole).array for n in names if n not in columns}
        return _replaced(part, columns)

    def _floats(
        self, part: pd.DataFrame, names: Collection[str], whole: pd.DataFrame
    ) -> dict[str, NDArray[np.float64]]:
        """The fast path: parse with pyarrow the columns where it agrees with `_normalised`."""
        names = _text_columns(part, names)
        with ThreadPoolExecutor(pa.cpu_count()) as pool:
            found = pool.map(_cast_to_floats, [pa.array(part[name].array) for name in names])
            parsed = dict(zip(names, found, strict=True))
        floats = {name: values for name, values in parsed.items() if values is not None}
        if floats and not self._decimal:
            self._scan(whole, ",", skipped=floats if len(part) == len(whole) else ())
        if self._decimal != "." and (self.has_decimal_commas or self._commas_likely):
            floats = {n: one for n, one in floats.items() if not _any_match(part[n], AMBIGUOUS)}
        if not self._has_plain_fractions:
            self._has_plain_fractions = any((one % 1 > 0).any() for one in floats.values())
        return floats

    def _normalised(self, cells: pd.Series, whole: pd.DataFrame) -> pd.Series:
        """Rewrite numbers with a decimal point and no other marks. Leave other cells unchanged."""
        text, dot, comma = _match_notations(cells)
        _refuse_mixed_percents(cells, dot | comma)
        self._refuse_mixed_currencies(cells[dot | comma])
        self._record_marks(str(cells.name), dot, comma)
        ambiguous = dot & comma & text.str.contains("[.,]").astype(bool)
        if ambiguous.any() and self._decimal_mark(str(cells.name), cells[ambiguous], whole) == ",":
            dot = dot & ~ambiguous
        plain = text.str.replace(f"[,{_GAPS}]", "", regex=True).where(dot, cells)
        swapped = text.mask(dot, "").str.replace(f"[.{_GAPS}]", "", regex=True)
        return plain.mask(comma & ~dot, swapped.str.replace(",", "."))

    def _record_marks(self, name: str, dot: pd.Series, comma: pd.Series) -> None:
        sure = {".": dot & ~comma, ",": comma & ~dot}
        self._marks[name] |= {mark for mark in sure if sure[mark].any()}
        other, marks = (",", "commas") if self._assumed == "." else (".", "points")
        if self._assumed and not self._in_memory and other in self._marks[name] - self._all_marks:
            raise InputError(
                f"{place(comma, int(sure[other].argmax()))}: decimal {marks} begin in '{name}', "
                f"after numbers such as 1.234; {self._remedy}"
            )
        self._all_marks |= self._marks[name]

    def _scan(self, whole: pd.DataFrame, character: str, skipped: Collection[str] = ()) -> None:
        """Record the decimal marks of the columns that hold `character`, once for each frame."""
        if self._scanned.get(character) is whole:
            return
        self._scanned[character] = whole
        for name in _text_columns(whole, [n for n in map(str, whole) if n not in skipped]):
            if name in self._codes:
                continue
            cells = _sample(whole[name])
            if _any_match(cells, re.escape(character)) and is_mostly_numbers(cells):
                self._record_marks(name, *_match_notations(cells)[1:])

    def _decimal_mark(self, name: str, ambiguous: pd.Series, whole: pd.DataFrame) -> str:
        if self._decimal:
            return self._decimal
        if name in whole and not is_numeric_dtype(whole[name]):
            self._record_marks(name, *_match_notations(_sample(whole[name]))[1:])
        if self._in_memory and self._trained:
            marks = self._marks[name] | {self._trained}
        else:
            for character in "" if self._marks[name] else ",.":
                self._scan(whole, character)
            marks = self._marks[name] or self._all_marks
        if len(marks) == 1:
            return next(iter(marks))
        if self._trained and not marks:
            self._assumed = self._trained
            return self._trained
        doubtful = ambiguous
        if not self._commas_likely:
            doubtful = doubtful[doubtful.str.contains(",")]
            doubtful = doubtful if marks else doubtful[~doubtful.str.contains(_POINT_CURRENCY)]
        if not len(doubtful):
            return "."
        raise InputError(
            f"{place(doubtful, 0)}: '{doubtful.iloc[0].strip()}' in '{name}' could be a fraction "
            f"or thousands; {self._remedy}"
        )

    def _refuse_mixed_currencies(self, cells: pd.Series) -> None:
        priced = cells[cells.str.strip().str.contains(_CURRENCY)]
        if priced.empty:
            return
        currencies = priced.str.strip().str.replace(_AMOUNT, "", regex=True)
        first = self._currencies.setdefault(str(cells.name), currencies.iloc[0])
        if (other := currencies != first).any():
            raise InputError(
                f"{place(priced, int(other.argmax()))}: '{cells.name}' has "
                f"'{priced[other].iloc[0]}' beside sums in {first}; convert them to one currency, "
                "or train with the column in data.categorical"
            )


def signs_of(cells: pd.Series) -> pd.Series:
    """Return the currency or the percent sign of each cell that has one."""
    text = (cells.iloc[:0] if is_numeric_dtype(cells) else cells).astype("string[pyarrow]")
    signed = text[text.str.strip().str.contains(f"{_CURRENCY}|%", na=False)]
    return signed.str.strip().str.replace(_AMOUNT, "", regex=True).replace(_SYMBOLS)


def with_floats(frame: pd.DataFrame, names: list[str], advice: str) -> pd.DataFrame:
    """Convert a result of `Numbers.plain` to floats. Errors end with `advice`."""
    kinds = frame.dtypes.to_dict()
    return _replaced(frame, {n: numbers(frame[n], advice) for n in names if kinds[n] != np.float64})


def floats_of(columns: Mapping[str, pd.Series], mark: str | None) -> dict[str, NDArray[np.float64]]:
    """Parse columns in memory, with cells of any types. `mark` is training's decimal mark."""
    found = {name: numbers(cells) for name, cells in columns.items() if is_numeric_dtype(cells)}
    if parts := {name: _typed_and_text(one) for name, one in columns.items() if name not in found}:
        index = next(iter(columns.values())).index
        text = pd.DataFrame({name: part[1] for name, part in parts.items()}, index)
        plain = Numbers(None, False, None, trained=mark).plain(text, list(parts), text)
        found |= {name: np.fmin(part[0], numbers(plain[name])) for name, part in parts.items()}
    return found


def _typed_and_text(cells: pd.Series) -> tuple[NDArray[np.float64], Any]:
    """Split a column into its typed numbers, with NaN for the rest, and the rest as text."""
    typed = np.full(len(cells), np.nan)
    if cells.dtype == "string[pyarrow]":
        return typed, cells.fillna("").array
    text = [""] * len(cells)
    for at, cell in enumerate(cells.tolist()):
        if isinstance(cell, str):
            text[at] = cell.encode(errors="replace").decode()
            continue
        try:
            typed[at] = number_of(cell)
        except (ValueError, OverflowError):
            text[at] = "" if is_scalar(cell) and pd.isna(cell) else str(cell)
    return typed, pd.array(text, "string[pyarrow]")


def _text_columns(frame: pd.DataFrame, names: Collection[str]) -> list[str]:
    kinds = frame.dtypes.to_dict()
    return [name for name in names if not is_numeric_dtype(kinds[name])]


def _replaced(frame: pd.DataFrame, columns: dict[str, Any]) -> pd.DataFrame:
    """Replace columns in one step, since setting one at a time takes quadratic time."""
    if not columns:
        return frame
    every = {n: columns[n] if n in columns else frame[n].array for n in map(str, frame)}
    return pd.DataFrame(every, frame.index)


def _cast_to_floats(text: Any) -> NDArray[np.float64] | None:
    """Return floats, or None unless all cells are finite or missing, and one is a number."""
    values = None
    try:
        values = text.cast(pa.float64())
    except pa.ArrowInvalid:
        text = compute.utf8_trim_whitespace(text)
        unknown = compute.is_in(text, pa.array(UNKNOWN))
        with suppress(pa.ArrowInvalid):
            values = compute.if_else(unknown, "nan", text).cast(pa.float64())
    if values is None or np.isinf(floats := np.asarray(values)).any() or np.isnan(floats).all():
        return None
    return floats


def _any_match(cells: pd.Series, pattern: str) -> bool:
    return bool(compute.any(compute.match_substring_regex(pa.array(cells), pattern)).as_py())


def _refuse_mixed_percents(cells: pd.Series, are_numbers: pd.Series) -> None:
    percents = cells.str.contains("%", regex=False)
    if percents.any() and (bare := are_numbers & ~percents & cells.str.contains("[1-9]")).any():
        raise InputError(
            f"{place(cells, int(bare.argmax()))}: '{cells.name}' has '{cells[bare].iloc[0]}' "
            f"beside '{cells[percents].iloc[0]}'; write a percent sign in all its cells or none"
        )


def _sample(cells: pd.Series) -> pd.Series:
    """Return up to 10,000 evenly spaced cells."""
    return cells.iloc[:: len(cells) // 10_000 + 1]


def _match_notations(cells: pd.Series) -> tuple[pd.Series, pd.Series, pd.Series]:
    """Return the text without symbols, and masks of the decimal-point and decimal-comma numbers."""
    text = _without_symbols(cells)
    dot, comma = (text.str.fullmatch(form).astype(bool) for form in PATTERNS.values())
    return text, dot, comma & ~cells.str.endswith(NUMBER_MARK).astype(bool)


def _without_symbols(cells: pd.Series) -> pd.Series:
    text = cells.str.strip()
    if not text.str.contains(f"{_CURRENCY}|[%(−]").any():
        return text
    text = text.str.replace(f"[{_GAPS}]*(?:{_CURRENCY})[{_GAPS}]*", "", regex=True)
    text = text.str.replace("−", "-").str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    return text.str.replace(f"[{_GAPS}]*%$", "e-2", regex=True)
