"""Keep values that few rows share out of a table's format, which every export holds."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import texts
from members.data.preprocessing.columns import Column, Date, Text
from members.data.preprocessing.tables import TableFormat
from members.redaction import is_credential
from orchestrator.data.tables.outliers import Floats, coarse, end_widths, spread_of

# A category is stored only if this many training rows share it.
LEAST_SHARED = 5
# A column of many values, most of whose rows share theirs with few others, probably names people.
# One person may have several rows, so its categories need more.
MANY_VALUES, FEW_ROWS, LEAST_IF_PERSONAL = 20, 10, 20
_EMAIL = re.compile(r"[^@\s]@[\w-]+\.\w")
# A stored range is wider than the training rows' by about this share on each side.
MARGIN = 0.02
# Dates get a tenth of that, since the days after training's last are the ones that get predicted.
DATE_SHARE = 0.1
# With this many training outliers in an input, the network can learn them, so they are within its
# training range.
ENOUGH_TO_LEARN = 20


def rare_values(values: pd.Series, groups: NDArray[np.int64] | None) -> set[str]:
    """Return the categories that too few rows or groups share, and any that are private."""
    counts, holders = values[values != ""].value_counts(), None
    if groups is not None:
        holders = pd.Series(groups).groupby(values.to_numpy()).nunique()
    return rare_among(str(values.name), counts, holders, groups)


def rare_among(
    name: str, counts: pd.Series, holders: pd.Series | None, groups: NDArray[np.int64] | None
) -> set[str]:
    """The same, from each category's `counts` of rows and the number of groups that hold it."""
    is_personal = len(counts) > MANY_VALUES and 2 * counts[counts < FEW_ROWS].sum() > counts.sum()
    is_rare = counts < (LEAST_IF_PERSONAL if is_personal else LEAST_SHARED)
    if groups is not None and holders is not None:
        # A few groups are sites or batches rather than people.
        least = LEAST_SHARED if len(np.unique(groups)) > MANY_VALUES else 2
        is_rare |= holders.reindex(counts.index) < least
    common = counts.index[~is_rare]
    private = (one for one in common if _EMAIL.search(one) or is_credential(name, one))
    return {*counts.index[is_rare], *private}


def is_sparse(values: pd.Series) -> bool:
    """Whether nearly all rows are alike, so that the mean would reveal the values of the others.

    Single digits, as of a rare flag, reveal nothing.
    """
    counts = values.value_counts(dropna=False)
    others = counts.iloc[1:][counts.index[1:].notna()]
    is_few = others.sum() < LEAST_SHARED and counts.iloc[0] >= LEAST_IF_PERSONAL
    return bool(is_few and not others.index.isin(range(-9, 10)).all())


def anonymous(
    form: TableFormat, train: pd.DataFrame, groups: NDArray[np.int64] | None, has_rare: bool
) -> TableFormat:
    """Return the format with ranges that end at no row's value, and without rare categories.

    A format `has_rare` categories only without `Rules.drop_rare_values`. They get names that
    match no cell, so that the other features keep their places.
    """

    def hidden(column: Column) -> Column:
        if isinstance(column, Text) and not has_rare:
            return column
        if isinstance(column, Text):
            rare = rare_values(values := texts(train[column.name]).rename(column.name), groups)
            names = [
                f"(rare value {at})" if name in rare else name
                for at, name in enumerate(column.categories)
            ]
            hidden_rows = int(values.isin(rare.intersection(column.categories)).sum())
            return replace(column, categories=names, other_rows=column.other_rows + hidden_rows)
        if isinstance(column, Date):
            width = DATE_SHARE * (column.high - column.low)
            low, high = _blurred(column.low, column.high, width, width)
            return replace(column, low=low, high=high)
        found = _intervals(train[column.name].dropna().to_numpy())
        low, high = min(one[0] for one in found), max(one[1] for one in found)
        return replace(column, low=low, high=high, intervals=found)

    inputs = form.required.columns
    return replace(form, columns=[*map(hidden, inputs), *form.columns[len(inputs) :]])


def _intervals(values: Floats) -> list[list[float]]:
    """Return `Numeric.intervals`: the usual range, and any outliers that are enough to learn."""
    low, high, *_ = spread_of(values)
    usual = np.unique(values[(values >= low) & (values <= high)])
    found = [(low, high, *end_widths(usual))]
    for others in (values[values < low], values[values > high]):
        if len(others) >= ENOUGH_TO_LEARN:
            width = max(np.ptp(others), high - low)
            found.append((others.min(), others.max(), width, width))
    return [
        [*_blurred(first, last, below, above), float(f"{below:.1g}"), float(f"{above:.1g}")]
        for first, last, below, above in found
    ]


def _blurred(low: float, high: float, below: float, above: float) -> tuple[float, float]:
    """Widen and round a range, given the width at each end."""
    return coarse(float(low - MARGIN * below), below), coarse(float(high + MARGIN * above), above)
