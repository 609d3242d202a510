"""Decide from the training rows how each input column is encoded, or that it is left out."""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import composed, texts
from members.data.preprocessing.columns import Column, Date, Numeric, Text
from members.data.preprocessing.numbers import UNKNOWN
from members.data.preprocessing.tables import TableFormat
from members.errors import InputError
from orchestrator.data.rules import Rules
from orchestrator.data.tables.constants import constant_of
from orchestrator.data.tables.dates import DateHints, date_note, fit_date
from orchestrator.data.tables.headers import UNNAMED
from orchestrator.data.tables.outliers import coarse, scaled
from orchestrator.data.tables.rare_values import is_sparse, rare_values
from orchestrator.data.tables.target_encoding import MOST_ONE_HOT, fit_target_encoding
from orchestrator.settings.sections import Data

MOST_CATEGORIES = 100
# Fewer rows than this may all differ by chance.
ENOUGH_ROWS = 20
FEW_VALUES = 4
ADVICE = "; correct or empty the cell, or list the column in data.categorical or data.ignore"
IDENTIFYING = re.compile(
    rf"(?i:index|idx|row|rownames|key|#|{UNNAMED}\d+|(.*[\W_])?(id|uuid|no|nr)\.?)|.*[a-z]I[Dd]"
)
_WITH_UNIT = r"^[-+]?[\d.,]*\d ?([^\W\d_]+[.²³]?|[°%][^\d]*|[^\W\d_]+/[^\W\d_]+|)$"
# Beyond this, float64 gives neighbouring whole numbers the same value.
_EXACT = 2**53


class Encoding(NamedTuple):
    """How columns are to be read. `numeric` ones hold floats; `categorical` are never identifiers.

    `dates` has what the table says about each such column. With `signals`, which describe the rows'
    targets, a column of many categories is target-encoded, and cross-fitted by `groups`.
    `time` is the column by which the splits follow each other.
    """

    numeric: Collection[str]
    categorical: Collection[str]
    dates: Mapping[str, DateHints]
    signals: NDArray[np.float64] | None
    groups: NDArray[np.int64] | None = None
    time: str | None = None


def fit_columns(
    train: pd.DataFrame, encoding: Encoding, settings: Data, rules: Rules, notes: list[str]
) -> tuple[TableFormat, dict[str, NDArray[np.float64]]]:
    """Fit a format. Also return the training rows' out-of-fold target encodings, by column."""
    columns: list[Column] = []
    identifiers, constant, personal, cross_fitted = [], [], [], {}
    # The columns in which all rows, or all but a few, are alike.
    alike: list[tuple[pd.Series, Date | None]] = []
    for name in map(str, train):
        if name in encoding.dates:
            date = fit_date(train[name], encoding.dates[name], forecasts=name == encoding.time)
            if date is None or date.low == date.high:
                constant.append(name)
                alike.append((train[name], date))
            elif rules.drop_rare_values and is_sparse(pd.Series(date.moments(train[name]))):
                personal.append(name)
                alike.append((train[name], date))
            else:
                columns.append(replace(date, clamped=rules.interpret_dates))
                notes.append(date_note(train[name], date))
            continue
        is_numeric, is_listed = name in encoding.numeric, name in encoding.categorical
        values = train[name] if is_numeric else texts(train[name]).rename(name)
        if not is_numeric and not is_listed:
            _check_units(values, notes)
        rare = (
            rare_values(values, encoding.groups)
            if rules.drop_rare_values and not is_numeric
            else set()
        )
        is_personal = bool(rare) and len(rare) == values.nunique()
        is_personal |= is_numeric and rules.drop_rare_values and is_sparse(values)
        if not is_listed and _is_identifier(values, is_numeric):
            identifiers.append(name)
        elif _is_constant(values):
            if not name.startswith(UNNAMED):
                constant.append(name)
                alike.append((values, None))
        elif is_personal:
            personal.append(name)
            alike += [(values, None)] if is_numeric else []
        elif is_numeric:
            columns.append(_numeric(values, settings, rules))
        elif encoding.signals is not None and values.nunique() > MOST_ONE_HOT:
            column, cross_fitted[name] = fit_target_encoding(
                values, encoding.signals, encoding.groups, rare
            )
            notes += near_duplicates_note(name, sorted(column.categories[:MOST_CATEGORIES]))
            columns.append(column)
        else:
            columns.append(_text(values, rare, notes))
    if personal:
        notes.append(
            "Left out, since only a few rows share each of their values, or they look like e-mail "
            f"addresses or credentials: {', '.join(personal)}"
        )
    if identifiers:
        notes.append(
            f"Left out as identifiers, since nearly every row differs: {', '.join(identifiers)}"
        )
    if constant:
        notes.append(f"Left out, being empty or alike in all training rows: {', '.join(constant)}")
    if not columns:
        left = ", ".join([*identifiers, *personal, *constant])
        why = f" ({left}: identifiers, rare values, or alike in all training rows)" if left else ""
        raise InputError(f"no column is left to predict from{why}")
    copied = [name for name in personal if name not in {*encoding.numeric, *encoding.dates}]
    checked = [found for one in alike if (found := constant_of(*one, encoding.groups))]
    columns += [column for column, _ in checked]
    usual = [value for _, value in checked]
    return TableFormat(columns, [*identifiers, *copied], constants=usual), cross_fitted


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


def _is_identifier(values: pd.Series, is_numeric: bool) -> bool:
    if not is_numeric:
        values = values[values != ""]
        return len(values) >= ENOUGH_ROWS and values.nunique() > 0.9 * len(values)
    if not IDENTIFYING.fullmatch(str(values.name)):
        return False
    is_whole = bool((values % 1 == 0).all())
    return is_whole and bool(values.nunique() > 0.9 * len(values) or values.median() > _EXACT)


def _numeric(values: pd.Series, settings: Data, rules: Rules) -> Numeric:
    array = values.to_numpy()
    column = Numeric(str(values.name), *_moments(array), flagged=bool(np.isnan(array).any()))
    column = scaled(column, array, keep_linear=bool(settings.keep_outliers))
    if column.scale and rules.drop_rare_values:
        column = replace(column, median=coarse(column.median or 0, column.scale))
    mean, std = _moments(column.compressed(array)) if column.scale else (column.mean, column.std)
    if not np.isfinite(std):
        raise InputError(f"'{column.name}' holds numbers too large to work with; rescale them")
    return replace(column, mean=mean, std=std or 1.0)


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
