"""Numbers as people write them: 1,234.5 and 1.234,5, $5, 12% and (3)."""

from collections import defaultdict
from collections.abc import Collection

import pandas as pd
from pandas.api.types import is_numeric_dtype

from members.errors import InputError
from members.preprocessing.tables import EMPTY, NO_NUMBER, place

# A reader ends a cell with this space if the file stores it as a number, which is never unclear.
SURE = "\u2003"
_GAPS = " '\u00a0\u2009\u202f\u2019"
_SIGNS = "[$€£¥₹]"


def _form(decimal: str, thousands: str) -> str:
    whole = f"(?:[0-9]+|[1-9][0-9]{{0,2}}(?:[{thousands}{_GAPS}][0-9]{{3}})+)"
    fraction = f"[{decimal}][0-9]"
    return f"[-+]?(?:{whole}(?:{fraction}*)?|{fraction}+)(?:[eE][-+]?[0-9]+)?"


FORMS = {".": _form(".", ","), ",": _form(",", ".")}


def is_mostly_numbers(cells: pd.Series) -> bool:
    """Most cells are numbers; or nearly all distinct ones, as beside many that say "unknown"."""
    if is_numeric_dtype(cells):
        return True
    text, dot, comma = _readings(_spread(cells[~cells.str.strip().isin([*EMPTY, *NO_NUMBER])]))
    read = dot | comma
    return bool(2 * read.sum() > len(text) or text[read].nunique() > 10 * text[~read].nunique())


class Numbers:
    """Rewrites one file's numbers in the plain form. Most cells say what their decimal mark is.

    One that does not, such as 1,234, takes `decimal`; or else the mark that all the others of its
    column have; or else that of all the file's columns but `codes`. Failing those, 1.234 is a
    fraction unless `commas_likely`. `option` names the way to give `decimal`.
    """

    def __init__(
        self, decimal: str | None, commas_likely: bool, option: str, codes: Collection[str] = ()
    ) -> None:
        self._decimal, self._commas_likely = decimal, commas_likely
        self._option, self._codes = option, codes
        self._marks: dict[str, set[str]] = defaultdict(set)

    @property
    def met_commas(self) -> bool:
        """Whether any number so far had a decimal comma."""
        return self._decimal == "," or any("," in marks for marks in self._marks.values())

    def plain(self, part: pd.DataFrame, names: list[str], whole: pd.DataFrame) -> pd.DataFrame:
        """A copy of some rows of `whole`, with those columns rewritten where they are numbers."""
        part = part.copy(deep=False)
        for name in (name for name in names if not is_numeric_dtype(part[name])):
            text, dot, comma = _readings(part[name])
            _refuse_mixed_percents(part[name], dot | comma)
            self._learn(name, dot, comma)
            unclear = dot & comma & text.str.contains("[.,]").astype(bool)
            if unclear.any() and self._mark(name, text[unclear], whole) == ",":
                dot = dot & ~unclear
            plain = text.str.replace(f"[,{_GAPS}]", "", regex=True).where(dot, part[name])
            swapped = text.mask(dot, "").str.replace(f"[.{_GAPS}]", "", regex=True)
            part[name] = plain.mask(comma & ~dot, swapped.str.replace(",", "."))
        return part

    def _learn(self, name: str, dot: pd.Series, comma: pd.Series) -> None:
        sure = {".": dot & ~comma, ",": comma & ~dot}
        self._marks[name] |= {mark for mark in sure if sure[mark].any()}

    def _mark(self, name: str, unclear: pd.Series, whole: pd.DataFrame) -> str:
        if self._decimal:
            return self._decimal
        if name in whole:
            self._learn(name, *_readings(_spread(whole[name]))[1:])
        for other in map(str, whole) if not self._marks[name] else ():
            cells = _spread(whole[other])
            if (
                other not in self._codes
                and not is_numeric_dtype(cells)
                and is_mostly_numbers(cells)
            ):
                self._learn(other, *_readings(cells)[1:])
        marks = self._marks[name] or set().union(*self._marks.values())
        if len(marks) == 1:
            return next(iter(marks))
        doubtful = unclear if self._commas_likely else unclear[unclear.str.contains(",")]
        if not len(doubtful):
            return "."
        raise InputError(
            f"{place(doubtful, 0)}: '{doubtful.iloc[0]}' in '{name}' could be a fraction or "
            f'thousands; give the decimal mark, "." or ",", as {self._option}'
        )


def _refuse_mixed_percents(cells: pd.Series, are_numbers: pd.Series) -> None:
    percents = cells.str.contains("%", regex=False)
    if percents.any() and (bare := are_numbers & ~percents & cells.str.contains("[1-9]")).any():
        raise InputError(
            f"{place(cells, int(bare.argmax()))}: '{cells.name}' has '{cells[bare].iloc[0]}' "
            f"beside '{cells[percents].iloc[0]}'; write a percent sign in all its cells or none"
        )


def _spread(cells: pd.Series) -> pd.Series:
    """Enough of a column to judge it by."""
    return cells.iloc[:: len(cells) // 10_000 + 1]


def _readings(cells: pd.Series) -> tuple[pd.Series, pd.Series, pd.Series]:
    """The text without signs, and which cells are numbers with a decimal point and with a comma."""
    text = _bare(cells)
    dot, comma = (text.str.fullmatch(form).astype(bool) for form in FORMS.values())
    return text, dot, comma & ~cells.str.endswith(SURE).astype(bool)


def _bare(cells: pd.Series) -> pd.Series:
    text = cells.str.strip()
    if not text.str.contains(f"{_SIGNS}|[%(−]").any():
        return text
    text = text.str.replace(f"[{_GAPS}]*{_SIGNS}[{_GAPS}]*", "", regex=True).str.replace("−", "-")
    text = text.str.replace(r"^\((.*)\)$", r"-\1", regex=True)
    return text.str.replace(f"[{_GAPS}]*%$", "e-2", regex=True)
