"""How well scores rank the rows of one class above the others: ROC AUC and average precision.

Each measure returns a value for every row, whose weighted mean is the measure.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
# Takes each row's score, whether it is of the class, and its share of all the weight.
Measure = Callable[[Floats, Flags, Floats], Floats]


def roc_auc(scores: Floats, positive: Flags, shares: Floats) -> Floats:
    """The chance that a row of the class has a higher score than another row. Ties count half.

    The values vary as the rows' influence does, which gives the interval of DeLong et al. (1988).
    """
    ranks, ours, others = _tallies(scores, positive, shares)
    beaten = (others.cumsum() - others / 2) / others.sum()
    beating = 1 - (ours.cumsum() - ours / 2) / ours.sum()
    area = ours @ beaten / ours.sum()
    influences = (beaten - area) / ours.sum(), (beating - area) / others.sum()
    return area + np.where(positive, influences[0][ranks], influences[1][ranks])


def average_precision(scores: Floats, positive: Flags, shares: Floats) -> Floats:
    """The mean precision at the scores of the class's rows, without interpolation."""
    _, ours, others = (one[::-1] for one in _tallies(scores, positive, shares))
    precisions = ours.cumsum() / np.maximum((ours + others).cumsum(), np.finfo(float).tiny)
    return np.full(len(scores), ours @ precisions / ours.sum())


def _tallies(
    scores: Floats, positive: Flags, shares: Floats
) -> tuple[NDArray[np.intp], Floats, Floats]:
    """Return each row's rank, and the weight of the class and of the others at each rank.

    Only the class's own scores are sorted. All rows between two of those share a rank.
    """
    own = np.append(np.unique(scores[positive]), np.inf)
    below = own.searchsorted(scores)
    ranks = 2 * below + (own[below] == scores)
    ours, others = (
        np.bincount(ranks, shares * rows, 2 * len(own)) for rows in (positive, ~positive)
    )
    return ranks, ours.astype(np.float64), others.astype(np.float64)
