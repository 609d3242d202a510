"""Keep values that few rows share out of a table's format, which every export holds."""

from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import texts
from members.data.preprocessing.columns import Column, Date, Text
from members.data.preprocessing.tables import TableFormat
from orchestrator.data.tables.outliers import coarse

# A category is stored only if this many training rows share it.
LEAST_SHARED = 5
# A column of many values, most of whose rows share theirs with few others, probably names people.
# One person may have several rows, so its categories need more.
MANY_VALUES, FEW_ROWS, LEAST_IF_PERSONAL = 50, 10, 20
# A stored range is wider than the training rows' by about this share on each side.
MARGIN = 0.02
# Dates get a tenth of that, since the days after training's last are the ones that get predicted.
DATE_SHARE = 0.1


def rare_values(values: pd.Series, groups: NDArray[np.int64] | None) -> set[str]:
    """Return the categories that too few rows share. Among many groups, a group counts as one."""
    if groups is not None and len(np.unique(groups)) > MANY_VALUES:
        values = values[~pd.MultiIndex.from_arrays([values, groups]).duplicated()]
    counts = values[values != ""].value_counts()
    is_personal = len(counts) > MANY_VALUES and 2 * counts[counts < FEW_ROWS].sum() > counts.sum()
    return set(counts.index[counts < (LEAST_IF_PERSONAL if is_personal else LEAST_SHARED)])


def anonymous(
    form: TableFormat, train: pd.DataFrame, groups: NDArray[np.int64] | None
) -> TableFormat:
    """Return the format with ranges that end at no row's value, and without rare categories.

    Only an earlier run's format has such categories. They get names that match no cell, so that
    the other features keep their places.
    """

    def hidden(column: Column) -> Column:
        if isinstance(column, Text):
            rare = rare_values(texts(train[column.name]), groups)
            names = [
                f"(rare value {at})" if name in rare else name
                for at, name in enumerate(column.categories)
            ]
            return replace(column, categories=names)
        assert column.low is not None and column.high is not None
        width = (column.high - column.low) * (DATE_SHARE if isinstance(column, Date) else 1)
        low, high = column.low - MARGIN * width, column.high + MARGIN * width
        return replace(column, low=coarse(low, width), high=coarse(high, width))

    return replace(form, columns=list(map(hidden, form.columns)))
