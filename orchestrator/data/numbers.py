"""Numbers as people write them: 1,234.5 and 1.234,5, $5, 12% and (3)."""

from collections import defaultdict

import pandas as pd
from pandas.api.types import is_numeric_dtype

from members.errors import InputError
from members.preprocessing.tables import EMPTY, NO_NUMBER, place

_GAPS = " '\u00a0\u2009\u202f\u2019"
_SIGNS = "[$€£¥₹]"


def _form(decimal: str, thousands: str) -> str:
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_GAPS}][0-9]{{3}})+)"
    fraction = f"[{decimal}][0-9]"
    return f"[-+]?(?:{whole}(?:{fraction}*)?|{fraction}+)(?:[eE][-+]?[0-9]+)?"


FORMS = {".": _form(".", ","), ",": _form(",", ".")}


def is_mostly_numbers(cells: pd.Series) -> bool:
    if is_numeric_dtype(cells):
        return True
    _, dot, comma = _readings(_spread(cells[~cells.str.strip().isin([*EMPTY, *NO_NUMBER])]))
    return bool(2 * (dot | comma).sum() > len(dot))


class Numbers:
    """Rewrites one file's numbers in the plain form. Most cells say what their decimal mark is.

    One that does not, such as 1,234, takes `decimal`; or else the mark that all the others of its
    column have; or else that of all the file's. `option` names the way to give `decimal`.
    """

    def __init__(self, decimal: str | None, separator: str | None, option: str) -> None:
        self._decimal, self._separator, self._option = decimal, separator, option
        self._marks: dict[str, set[str]] = defaultdict(set)

    def observe(self, frame: pd.DataFrame, names: list[str]) -> None:
        """Learn from those columns which decimal marks the file has."""
        for name in names:
            if not is_numeric_dtype(frame[name]):
                _, dot, comma = _readings(_spread(frame[name]))
                self._learn(name, dot, comma)

    def plain(self, frame: pd.DataFrame, names: list[str]) -> pd.DataFrame:
        """A copy with those columns rewritten. A cell that is no number stays as it is."""
        self.observe(frame, names)
        frame = frame.copy(deep=False)
        for name in (name for name in names if not is_numeric_dtype(frame[name])):
            text, dot, comma = _readings(frame[name])
            self._learn(name, dot, comma)
            unclear = dot & comma & text.str.contains("[.,]").astype(bool)
            if unclear.any() and self._mark(name, text[unclear]) == ",":
                dot = dot & ~unclear
            plain = text.str.replace(f"[,{_GAPS}]", "", regex=True).where(dot, frame[name])
            swapped = text.mask(dot, "").str.replace(f"[.{_GAPS}]", "", regex=True)
            frame[name] = plain.mask(comma & ~dot, swapped.str.replace(",", "."))
        return frame

    def _learn(self, name: str, dot: pd.Series, comma: pd.Series) -> None:
        sure = {".": dot & ~comma, ",": comma & ~dot}
        self._marks[name] |= {mark for mark in sure if sure[mark].any()}

    def _mark(self, name: str, unclear: pd.Series) -> str:
        marks = self._marks[name] or set().union(*self._marks.values())
        if self._decimal or len(marks) == 1:
            return self._decimal or next(iter(marks))
        # Semicolons are the separator where the comma is the decimal mark.
        doubtful = unclear if self._separator == ";" else unclear[unclear.str.contains(",")]
        if not len(doubtful):
            return "."
        raise InputError(
            f"{place(doubtful, 0)}: '{doubtful.iloc[0]}' in '{name}' could be a fraction or "
            f'thousands; give the decimal mark, "." or ",", as {self._option}'
        )


def _spread(cells: pd.Series) -> pd.Series:
    """Enough of a column to judge it by."""
    return cells.iloc[:: len(cells) // 10_000 + 1]


def _readings(cells: pd.Series) -> tuple[pd.Series, pd.Series, pd.Series]:
    """The text without signs, and which cells are numbers with a decimal point and with a comma."""
    text = _bare(cells)
    dot, comma = (text.str.fullmatch(form).astype(bool) for form in FORMS.values())
    return text, dot, comma


def _bare(cells: pd.Series) -> pd.Series:
    text = cells.str.strip()
    if not text.str.contains(f"{_SIGNS}|[%(−]").any():
        return text
    text = text.str.replace(f"[{_GAPS}]*{_SIGNS}[{_GAPS}]*", "", regex=True).str.replace("−", "-")
    text = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    return text.str.replace(f"[{_GAPS}]*%$", "e-2", regex=True)
