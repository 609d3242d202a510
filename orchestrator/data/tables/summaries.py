"""Find a row of totals or averages among a table's rows of data."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from members.data.preprocessing.cells import place

_SUMMARY = re.compile(r"(?i)\s*(grand |sub-?)?(totals?|sum|average|avg\.?|mean)\s*([:(].*)?")
# The start of a row that may follow a summary, however many cells it fills.
_TRAILER = re.compile(r"(?i)\s*((sources?|notes?)\b|(sd|std|stdev|median|min|max|count)\W*$)")
_TOTAL = r"(?i)\b(?:sub-?)?totals?\b"
# Footnotes may follow the summary, in up to this many rows.
FOOTNOTE_ROWS = 20
# One cell may be the sum of fewer terms by chance, as in a column of mostly zeros.
CONVINCING_TERMS = 10


def labelled_summary(frame: pd.DataFrame) -> str | None:
    """Return a message if the last row, footnotes aside, is labelled as a total or a mean."""
    for position in range(-1, -min(FOOTNOTE_ROWS + 1, len(frame)), -1):
        cells = {
            name: str(c) for name, c in frame.iloc[position].dropna().items() if str(c).strip()
        }
        for name, cell in cells.items():
            is_label = _SUMMARY.fullmatch(cell) and (position == -1 or len(cells) > 1)
            if is_label and (frame[name] == cell).sum() == 1:
                return f"{place(frame, position)} looks like a summary ('{cell}')"
        if 2 * len(cells) > frame.shape[1] and not _TRAILER.match(next(iter(cells.values()))):
            break
    return None


def summed_row(frame: pd.DataFrame, numbers: Mapping[str, NDArray[np.float64]]) -> str | None:
    """Return a message if a row is the sum of others in the numeric columns `numbers`.

    The candidates are the first row, the last, and any that mentions a total. Such a row may be a
    subtotal of the rows since the previous one.
    """
    mentions = np.zeros(len(frame), bool)
    for name, kind in frame.dtypes.items():
        if name not in numbers and isinstance(kind, pd.StringDtype):
            mentions |= frame[name].str.contains(_TOTAL).to_numpy(bool, na_value=False)
    labelled = np.flatnonzero(mentions)[:3].tolist()
    since = zip(labelled, [0, *(row + 1 for row in labelled)], strict=False)
    groups = [(row, slice(start, row + 1)) for row, start in since]
    # A category such as "total loss" also stands in rows that add up nothing.
    has_subtotals = all(_terms(numbers, *group) for group in groups)
    for row, rows in (*groups, *((row, slice(None)) for row in (0, len(frame) - 1, *labelled))):
        terms = _terms(numbers, row, rows)
        if len(terms) > 1 or sum(terms) >= CONVINCING_TERMS or (has_subtotals and row in labelled):
            return f"{place(frame, row)} looks like a summary (it is the sum of other rows)"
    return None


def _terms(numbers: Mapping[str, NDArray[np.float64]], row: int, rows: slice) -> list[int]:
    """Count the terms in each column where `row` sums `rows`. Return [] if under half do."""
    filled = [values for values in numbers.values() if abs(values[row]) > 0]
    sums = [values[rows] for values in filled if _adds_up(values[row], values[rows])]
    return [int((np.abs(one) > 0).sum()) - 1 for one in sums if 2 * len(sums) >= len(filled)]


def _adds_up(total: float, values: NDArray[np.float64]) -> bool:
    """Whether `total` is the sum of three or more smaller terms. `values` includes it too."""
    if (np.abs(values) >= abs(total)).sum() > 1 or (np.abs(values) > 0).sum() <= 3:
        return False
    return bool(abs(np.nansum(values / total) - 2) <= 1e-6)
