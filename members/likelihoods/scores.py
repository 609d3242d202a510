"""The mean of a value over rows, with its 95% confidence interval."""

import math
from typing import NamedTuple

from torch import Tensor

Z_95 = 1.959963984540054


class Score(NamedTuple):
    """A value and its 95% interval over rows. None means not applicable."""

    value: float | None
    low: float | None = None
    high: float | None = None


def share_score(hits: Tensor) -> Score:
    """Return the fraction that is True, with the score interval of Wilson (1927)."""
    rows = hits.numel()
    share = int(hits.sum()) / rows
    pull = Z_95**2 / rows
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * (share * (1 - share) + pull / 4)) / (1 + pull)
    return Score(share, max(centre - half, 0.0), min(centre + half, 1.0))


def mean_score(rows: Tensor | None, least: float = 0.0) -> Score:
    """Return the mean with its normal interval, which is cut off below at `least`."""
    if rows is None:
        return Score(None)
    mean = float(rows.double().mean())
    if rows.numel() < 2:
        return Score(mean)
    half = Z_95 * float(rows.double().std()) / math.sqrt(rows.numel())
    return Score(mean, max(mean - half, least), mean + half)
