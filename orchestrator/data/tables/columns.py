"""Decide from the training rows how each input column is encoded, or that it is left out."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import NO_NUMBER, composed, texts
from members.data.preprocessing.columns import Column, Date, Numeric, Text
from members.data.preprocessing.numbers import UNKNOWN
from members.data.preprocessing.tables import TableFormat
from members.errors import InputError
from members.redaction import may_be_credential
from orchestrator.data.column_names import UNNAMED
from orchestrator.data.rules import Rules
from orchestrator.data.tables.dates import date_note
from orchestrator.data.tables.outliers import LONG_TAIL, Floats, are_outliers, coarse, spread_of
from orchestrator.data.tables.rare_values import is_sparse, rare_among, rare_values
from orchestrator.data.tables.target_encoding import (
    MOST_ONE_HOT,
    CrossFitted,
    Tally,
    fit_target_encoding,
)

MOST_CATEGORIES = 100
# Fewer rows than this may all differ by chance.
ENOUGH_ROWS = 20
FEW_VALUES = 4
# A column identifies rows if it has more distinct values than this share of them.
MOSTLY = 0.9
ADVICE = "; correct or empty the cell, or list the column in data.categorical or data.ignore"
IDENTIFYING = re.compile(
    rf"(?i:index|idx|row|rownames|key|#|{UNNAMED}\d+|(.*[\W_])?(id|uuid|no|nr)\.?)|.*[a-z]I[Dd]"
)
_WITH_UNIT = r"^[-+]?[\d.,]*\d ?([^\W\d_]+[.²³]?|[°%][^\d]*|[^\W\d_]+/[^\W\d_]+|)$"
# Beyond this, float64 gives neighbouring whole numbers the same value.
_EXACT = 2**53
# A fraction that was stored as a float32 is off by less than this share.
FLOAT32_ERROR = 1e-7
SECOND = 1 / 86_400
# The reasons to leave a column out, as its note begins.
PERSONAL = (
    "Left out, since only a few rows share each of their values, or they look like e-mail "
    "addresses or credentials"
)
IDENTIFIER = "Left out as identifiers, since nearly every row differs"
CONSTANT = "Left out, being empty or alike in all training rows"


@dataclass
class ColumnFitter:
    """Fits a table's input columns one by one to their training rows, and then gives the format.

    With `signals`, which describe the rows' targets, a column of many categories is target-encoded.
    If the rows are a sample, `tallies` describes such columns in all training rows.
    """

    rules: Rules
    keep_outliers: bool
    groups: NDArray[np.int64] | None
    signals: Floats | None
    notes: list[str]
    tallies: Mapping[str, Tally] = field(default_factory=dict)

    def __post_init__(self) -> None:
        # The training rows' out-of-fold target encodings, by column.
        self.cross_fitted: dict[str, CrossFitted] = {}
        self._columns: list[Column] = []
        # The names of the columns that are left out, by the reason.
        self._left: dict[str, list[str]] = {PERSONAL: [], IDENTIFIER: [], CONSTANT: []}
        # Of those, the personal texts, which predictions copy as they do identifiers.
        self._copied: list[str] = []
        # And those in which all rows, or all but a few, are alike.
        self._alike: list[tuple[pd.Series, Date | None]] = []

    def add_dates(self, cells: pd.Series, date: Date | None) -> None:
        if date is None or date.low == date.high:
            self._leave_out(cells, CONSTANT, date)
        elif self.rules.drop_rare_values and is_sparse(pd.Series(date.moments(cells))):
            self._leave_out(cells, PERSONAL, date)
        else:
            self._columns.append(replace(date, clamped=self.rules.interpret_dates))
            self.notes.append(date_note(cells, date))

    def add_numbers(self, values: pd.Series) -> None:
        if _numbers_identify(values):
            self._left[IDENTIFIER].append(str(values.name))
        elif _is_constant(values):
            self._add_constant(values)
        elif self.rules.drop_rare_values and is_sparse(values):
            self._leave_out(values, PERSONAL)
        else:
            self._columns.append(self._numeric(values))

    def add_text(self, cells: pd.Series, is_listed: bool) -> None:
        """Fit categories. A column that `is_listed` in `data.categorical` is no identifier."""
        values = texts(cells).rename(name := str(cells.name))
        if not is_listed:
            _check_units(values, self.notes)
        if tally := self.tallies.get(name):
            # A group lies in one fold, so a category has at least as many groups as folds.
            folds = pd.Series((tally.rows > 0).sum(axis=1), tally.names)
            rare = rare_among(name, tally.counts.drop("", errors="ignore"), folds, self.groups)
        else:
            rare = rare_values(values, self.groups) if self.rules.drop_rare_values else set()
        if not is_listed and (_tally_identifies(tally) if tally else _texts_identify(values)):
            self._left[IDENTIFIER].append(name)
        elif _is_constant(values):
            self._add_constant(values)
        elif len(rare) == (len(tally.names) if tally else values.nunique()):
            self._left[PERSONAL].append(name)
            self._copied.append(name)
        elif self.signals is not None and values.nunique() > MOST_ONE_HOT:
            column, own = fit_target_encoding(values, self.signals, self.groups, rare, tally)
            self.notes += near_duplicates_note(name, sorted(column.categories[:MOST_CATEGORIES]))
            self._columns.append(column)
            self.cross_fitted[name] = own
        else:
            self._columns.append(_text(values, rare, self.notes))

    def format(self) -> TableFormat:
        """Return the format, whose last columns are the constant ones, and note what it lacks."""
        self.notes += [f"{why}: {', '.join(names)}" for why, names in self._left.items() if names]
        if not self._columns:
            left = ", ".join(n for why in (IDENTIFIER, PERSONAL, CONSTANT) for n in self._left[why])
            why = f" ({left}: identifiers, rare values, or alike in all training rows)"
            raise InputError(f"no column is left to predict from{why if left else ''}")
        checked = [found for one in self._alike if (found := _constant(*one, self.groups))]
        columns = [*self._columns, *(column for column, _ in checked)]
        usual = [value for _, value in checked]
        return TableFormat(columns, [*self._left[IDENTIFIER], *self._copied], constants=usual)

    def _add_constant(self, values: pd.Series) -> None:
        if not str(values.name).startswith(UNNAMED):  # Stray separators make such columns.
            self._leave_out(values, CONSTANT)

    def _leave_out(self, cells: pd.Series, why: str, date: Date | None = None) -> None:
        self._left[why].append(str(cells.name))
        self._alike.append((cells, date))

    def _numeric(self, values: pd.Series) -> Numeric:
        """Standardise a column, on a logarithmic scale if it has outliers or a long tail."""
        name, array = str(values.name), values.to_numpy()
        mean, std = _moments(array)
        column, spread = Numeric(name, mean, std, bool(np.isnan(array).any())), spread_of(array)
        is_wide = are_outliers(array, spread).any() or std > LONG_TAIL * spread.width > 0
        if is_wide and not self.keep_outliers:
            median, width = spread.median, spread.width
            median = coarse(median or 0, width) if self.rules.drop_rare_values else median
            column = replace(column, median=median, scale=width)
            mean, std = _moments(column.compressed(array))
        if not np.isfinite(std):
            raise InputError(f"'{name}' holds numbers too large to work with; rescale them")
        return replace(column, mean=mean, std=std or 1.0)


def has_many_categories(cells: pd.Series, is_listed: bool) -> bool:
    """Whether `ColumnFitter.add_text` may target-encode a column, of which this is a sample.

    A sample has few repeats, so any at all may be a sign of categories.
    """
    values = texts(cells)
    return values.nunique() > MOST_ONE_HOT and (is_listed or not values[values != ""].is_unique)


def counts_rows(values: NDArray[np.float64]) -> bool:
    """Whether a whole column of numbers goes up by one at each row."""
    return len(values) >= ENOUGH_ROWS and bool((np.diff(values) == 1).all())


def near_duplicates_note(name: str, categories: list[str]) -> list[str]:
    """Return a note if two categories differ only in case, character width or a full stop."""
    folded: dict[str, str] = {}
    for one in categories:
        plain = composed(one, "NFKC").casefold().removesuffix(".")
        if plain and (similar := folded.setdefault(plain, one)) != one:
            how = "case" if similar.casefold() == one.casefold() else "how they are typed"
            return [f"In '{name}', '{similar}' and '{one}' differ only in {how}, and stay apart"]
    return []


def with_units(values: pd.Series) -> list[str]:
    """Return the distinct values if they are numbers with a unit, such as "5 mm"; else []."""
    distinct = pd.Series(values[~values.isin(UNKNOWN)].unique()[:1000], dtype=object)
    units = distinct.str.extract(_WITH_UNIT)[0]
    named = units[units != ""]
    if units.notna().all() and 1 <= named.nunique() <= 2:
        return distinct[named.index].tolist()
    return []


def _check_units(values: pd.Series, notes: list[str]) -> None:
    """Refuse a column of many values such as "36 months": categories would lose their order."""
    found = with_units(values)
    if len(found) >= ENOUGH_ROWS:
        raise InputError(
            f"'{values.name}' holds numbers with a unit, such as '{found[0]}'; remove the unit, or "
            "list the column in data.categorical or data.ignore"
        )
    if len(found) > FEW_VALUES:
        notes.append(
            f"'{values.name}' holds numbers with a unit, which are taken as categories; remove the "
            "unit to use them as numbers"
        )


def _is_constant(values: pd.Series) -> bool:
    array = values.to_numpy()
    return bool((array == array[0]).all() or pd.isna(array).all())


def _mostly_differ(values: pd.Series) -> bool:
    return values.nunique() > MOSTLY * len(values)


def _texts_identify(values: pd.Series) -> bool:
    return len(filled := values[values != ""]) >= ENOUGH_ROWS and _mostly_differ(filled)


def _tally_identifies(tally: Tally) -> bool:
    counts = tally.counts.drop("", errors="ignore")
    return bool(len(counts) + tally.others > MOSTLY * (counts.sum() + tally.others))


def _numbers_identify(values: pd.Series) -> bool:
    if not IDENTIFYING.fullmatch(str(values.name)) or not (values % 1 == 0).all():
        return False
    return _mostly_differ(values) or bool(values.median() > _EXACT)


def _moments(values: NDArray[np.float64]) -> tuple[float, float]:
    with np.errstate(over="ignore", invalid="ignore"):
        if np.isnan(values).any():
            return float(np.nanmean(values)), float(np.nanstd(values))
        return float(values.mean()), float(values.std())


def _text(values: pd.Series, rare: set[str], notes: list[str]) -> Text:
    name = str(values.name)
    counts = values.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    counts = counts.drop(list(rare))
    if len(counts) > MOST_CATEGORIES:
        notes.append(
            f"'{name}' has {len(counts):,} categories; all but the {MOST_CATEGORIES} commonest "
            'count as one, unless data.features = "full"'
        )
    categories = sorted(counts.index[:MOST_CATEGORIES])
    notes += near_duplicates_note(name, categories)
    others = len(values) - int(counts.iloc[:MOST_CATEGORIES].sum())
    return Text(name, categories, not others, other_rows=others)


def _constant(
    cells: pd.Series, date: Date | None, groups: NDArray[np.int64] | None
) -> tuple[Column, float | str] | None:
    """Return a column that marks all but a constant column's usual value, and that value.

    Return None for a value that names a person or grants access. Like an identifier, it may not be
    stored, and another one does not make a row unusual.
    `cells` are floats for a column of numbers. `date` reads a column of dates.
    """
    name, is_numeric = str(cells.name), cells.dtype == np.float64
    values = pd.Series(date.moments(cells), cells.index) if date else cells
    spelt = texts(values).rename(name)
    is_shared = ~spelt.isin({"", *rare_values(spelt, groups)})
    has_empty = bool((spelt == "").any())
    if not is_shared.any():
        if not has_empty:
            return None
        placeholders = texts(cells[spelt == ""])  # Such as the date 9999-12-31.
        return Text(name, sorted({"", *NO_NUMBER, *placeholders}), True), ""
    value = values[is_shared].mode()[0]
    # Several random keys are usually a database's, but a single one may be a service's.
    if may_be_credential(name, spelt[is_shared].mode()[0]):
        return None
    if date:
        moment = np.datetime64(value, "s")
        day = float(moment.astype(np.int64)) * SECOND
        one_day = replace(date, parts={"time": [day, 1.0]}, low=day - SECOND, high=day + SECOND)
        return one_day, str(moment)
    if is_numeric:
        number = float(value)
        margin = 0.0 if number.is_integer() else FLOAT32_ERROR * abs(number)
        unit = min(abs(number), 1.0) or 1.0
        return Numeric(name, number, unit, has_empty, number - margin, number + margin), number
    return Text(name, [str(value)], True), str(value)
