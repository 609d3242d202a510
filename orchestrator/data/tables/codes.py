"""Find values of a target that probably stand for "unknown", such as −999."""

import re

import numpy as np
import pandas as pd

from members.errors import InputError
from orchestrator.data.tables.outliers import FEW_CELLS, Floats, end_widths, spread_of

# Programs write nines for "unknown", or the largest number of a type.
_NINES = re.compile(r"-?(9{2,}(\.9+)?|9{2,}[6-8]|32767|32768|65535|214748364[78]|4294967295)")
# Surveys have several codes side by side, such as −7, −8 and −9.
MOST_CODES = 3
# A repeated value this many widths from all others is no measurement.
ABSURD = 1e4


def refuse_codes(values: pd.Series, are_classes: bool) -> None:
    """Raise if a target's lowest or highest values look like codes."""
    distinct, counts = np.unique(values.dropna().to_numpy(), return_counts=True)
    for count in range(1, min(MOST_CODES, len(distinct) - 2) + 1):
        for step in (1, -1):
            if _are_codes(distinct[::step], counts[::step], count, are_classes):
                codes = ", ".join(f"{one:.12g}" for one in distinct[::step][:count])
                raise InputError(
                    f"the target '{values.name}' is {codes} in {counts[::step][:count].sum():,} "
                    'row(s), unlike its other values. If that is a code for "unknown", set '
                    f"data.missing = [{codes}]. If it is a real value, set data.missing = []"
                )


def _are_codes(ordered: Floats, counts: np.ndarray, count: int, are_classes: bool) -> bool:
    """Whether the first `count` of the distinct values are codes. They begin at either end."""
    codes, others = ordered[:count], ordered[count:]
    is_low, usual = codes[0] < others[0], spread_of(others)
    widths = end_widths(np.sort(others[(others >= usual.low) & (others <= usual.high)]))
    distance = abs(others[0] - codes[-1])
    gap, is_repeated = distance / widths[0 if is_low else 1], counts[:count].min() >= FEW_CELLS
    if all(_NINES.fullmatch(f"{one:.12g}") for one in codes):
        return bool(gap > (0.25 if is_repeated else 1))
    if not is_repeated or not is_low or (codes % 1).any() or codes[-1] >= 0:
        return bool(is_repeated and gap > ABSURD and not are_classes)
    if are_classes or gap > 1:
        return bool(gap > 1)
    is_spike = counts[:count].min() >= 3 * np.median(counts[count:][:10])
    is_apart = distance >= 2 * np.median(np.diff(others[:10]))
    return bool(is_spike or is_apart if others[0] >= 0 else is_spike and gap > 0.1)
