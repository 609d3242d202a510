"""What a table's columns are, judged from its training rows alone."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from members.errors import InputError
from members.preprocessing.tables import Numeric, TableFormat, Text, numbers, parsed, texts
from orchestrator.data.tablefiles import UNNAMED

MOST_CATEGORIES = 100
# Fewer rows than this may all differ by chance.
ENOUGH_ROWS = 20
ADVICE = "; correct or empty the cell, or list the column in data.categorical or data.ignore"
_IDENTIFYING = re.compile(
    rf"(?i:index|idx|row|rownames|key|#|{UNNAMED}\d+|(.*[\W_])?(id|uuid|no|nr)\.?)|.*[a-z]I[Dd]"
)
_WITH_UNIT = r"^[-+]?[\d.,]*\d ?([^\W\d_]+|[°%][^\d]*|[^\W\d_]+/[^\W\d_]+)$"


def fit_columns(
    train: pd.DataFrame, numeric: Collection[str], kept: Collection[str], notes: list[str]
) -> TableFormat:
    """`numeric` columns hold plain numbers. Those in `kept` are never taken for identifiers."""
    columns: list[Numeric | Text] = []
    identifiers, constant = [], []
    for name in train:
        name = str(name)
        values = pd.Series(numbers(train[name], ADVICE)) if name in numeric else texts(train[name])
        if name not in numeric and name not in kept:
            _refuse_units(name, values)
        if values.nunique(dropna=False) == 1:
            constant += [] if name.startswith(UNNAMED) else [name]
        elif name not in kept and _identifies(name, values, name in numeric):
            identifiers.append(name)
        elif name in numeric:
            columns.append(_numeric(name, values))
        else:
            columns.append(_text(name, values, notes))
    if identifiers:
        notes.append(
            f"Left out as identifiers, since nearly every row differs: {', '.join(identifiers)}. "
            "To use text as categories all the same, list it in data.categorical"
        )
    if constant:
        notes.append(f"Left out, being empty or alike in all training rows: {', '.join(constant)}")
    if not columns:
        left = ", ".join([*identifiers, *constant])
        why = f" ({left}: identifiers, or alike in all training rows)" if left else ""
        raise InputError(f"no column is left to predict from{why}")
    return TableFormat(columns, identifiers)


def counts_rows(cells: pd.Series) -> bool:
    """Whether a whole column of numbers goes up by one at each row."""
    return len(cells) >= ENOUGH_ROWS and all(
        (np.diff(parsed(part)[0]) == 1).all() for part in (cells.iloc[:ENOUGH_ROWS], cells)
    )


def case_twins(name: str, categories: list[str]) -> list[str]:
    """A note on the first two that differ only in case, if any do."""
    folded: dict[str, str] = {}
    for one in categories:
        if (twin := folded.setdefault(one.casefold(), one)) != one:
            return [f"In '{name}', '{twin}' and '{one}' differ only in case, and stay apart"]
    return []


def _refuse_units(name: str, values: pd.Series) -> None:
    """A few values such as "36 months" do well as categories. Many would lose their order."""
    distinct = pd.Series(values[values != ""].unique()[:1000], dtype=object)
    units = distinct.str.extract(_WITH_UNIT)[0]
    if len(distinct) >= ENOUGH_ROWS and units.notna().all() and units.nunique() <= 2:
        raise InputError(
            f"'{name}' holds numbers with a unit, such as '{distinct[0]}'; remove the unit, or "
            "list the column in data.categorical or data.ignore"
        )


def _identifies(name: str, values: pd.Series, is_numeric: bool) -> bool:
    if not is_numeric:
        values = values[values != ""]
        return len(values) >= ENOUGH_ROWS and values.nunique() > 0.9 * len(values)
    named = bool(_IDENTIFYING.fullmatch(name))
    return named and bool((values % 1 == 0).all()) and values.nunique() > 0.9 * len(values)


def _numeric(name: str, values: pd.Series) -> Numeric:
    mean, std = float(values.mean()), float(values.std(ddof=0))
    if not np.isfinite(std):
        raise InputError(f"'{name}' holds numbers too large to work with; rescale them")
    return Numeric(name, mean, std or 1.0, bool(values.isna().any()))


def _text(name: str, values: pd.Series, notes: list[str]) -> Text:
    counts = values.value_counts().sort_index().sort_values(ascending=False, kind="stable")
    if len(counts) > MOST_CATEGORIES:
        notes.append(
            f"'{name}' has {len(counts):,} categories; all but the {MOST_CATEGORIES} commonest "
            "count as one"
        )
    categories = sorted(counts.index[:MOST_CATEGORIES])
    notes += case_twins(name, categories)
    return Text(name, categories, len(counts) <= MOST_CATEGORIES)
