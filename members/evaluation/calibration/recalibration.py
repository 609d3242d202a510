"""The recalibrated interval: where the frequency of an outcome lies among like cases.

Branch-SWAG reads it off each Beta, at the levels that an isotonic map gives. That fails where the
Betas are narrower than their miscalibration: the observed frequency then lies so far in their tails
that every level rounds to 0 or 1, where a Beta's quantile is 0 or 1 whatever was observed. It also
fails where the levels all come from one frequency, whose own sampling error the map knows nothing
of. In both cases the interval is taken from the validation counts themselves.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from members.evaluation.calibration import beta
from members.evaluation.calibration.beta import Betas, Floats
from members.likelihoods.bins import HALF_EDGES
from members.likelihoods.classification import Prediction

# A level beyond these has lost the digits that tell where the frequency was.
LEVELS = (1e-280, 1 - 1e-12)
# The map's interval stands if its chance of holding the frequency is this share of its level.
LEAST_SUPPORT = 0.9

# For each shape and each bin: its independent cases, how many of them had the rarer outcome, and
# their mean predicted probability of it. A bin with too few cases holds zeros.
Counts = Mapping[str, Sequence[Sequence[float]]]
Flags = NDArray[np.bool_]


def count(prediction: Prediction, labels: Tensor) -> dict[str, list[list[float]]]:
    """For a prediction shaped (rows, classes)."""
    betas = beta.fit(prediction)
    happened, index = beta.rarer_happened(betas, labels), betas.bin
    counts = {}
    for shape in beta.SHAPES:
        table, of_shape = np.zeros((len(HALF_EDGES), 3)), betas.of_shape(shape)
        for at in range(len(table)):
            cases = of_shape & (index == at)
            if (total := cases.sum()) >= beta.LEAST_IN_BIN:
                # One mistake can show twice in a row: in the class chosen, and in the true one.
                independent = max(cases.any(axis=-1).sum(), total / 2)
                predicted = betas.select(cases).mean.mean()
                table[at] = independent, independent * happened[cases].mean(), predicted
        counts[shape] = table.tolist()
    return counts


def interval(betas: Betas, level: float, maps: beta.Maps, counts: Counts | None) -> Floats:
    """The lower and the upper end for each rarer outcome, stacked. NaN where nothing is known."""
    ends = np.full((2, *betas.a.shape), np.nan)
    for shape, knots in maps.items():
        if not knots:
            continue
        cases = betas.of_shape(shape)
        some = betas.select(cases)
        found = _from_map(some, level, knots)
        if counts:
            bins = np.array(counts[shape])[some.bin]
            known = np.flatnonzero(bins[:, 0])
            failed = known[~_stands(found[:, known], level, bins[known], some.bin[known] == 0)]
            found[:, failed] = _from_counts(some.mean[failed], level, bins[failed])
        ends[:, cases] = found
    return ends


def _from_map(betas: Betas, level: float, knots: Sequence[float]) -> Floats:
    """NaN if the upper level is saturated, or both are one. A lower level of 0 only widens it."""
    low, high = np.interp(beta.tails(level), beta.KNOTS, knots)
    if not LEVELS[0] < high < LEVELS[1] or math.isclose(low, high, rel_tol=1e-6):
        return np.full((2, len(betas.a)), np.nan)
    return betas.quantiles([low, high])


def _stands(ends: Floats, level: float, bins: Floats, is_outermost: Flags) -> Flags:
    """Whether the counts in each case's bin bear out the map's interval. NaN never stands.

    The interval must likely hold the frequency under the prior of `beta.observed_levels`. That
    prior trusts a sure prediction more than a few rows, so the counts alone must allow it too.
    They are the only test in the outermost bin, whose cases have no one frequency.
    """
    from scipy.special import betainc

    cases, happened, predicted = bins.T
    below = betainc(happened + 1, cases - happened + 1 / predicted - 1, ends)
    is_likely = below[1] - below[0] >= LEAST_SUPPORT * level
    chance_of_less = betainc(happened + 0.5, cases - happened + 0.5, ends[1])
    is_allowed = (happened == 0) | (chance_of_less >= beta.tails(level)[0])
    return (is_likely | is_outermost) & is_allowed & ~np.isnan(ends[1])


def _from_counts(means: Floats, level: float, bins: Floats) -> Floats:
    """Jeffreys' interval for the bin's frequency, widened for each case's place in its bin.

    The frequency may be the same throughout a bin, or follow the predicted odds. It holds both.
    """
    cases, happened, predicted = bins.T
    jeffreys = Betas(happened + 0.5, cases - happened + 0.5, np.zeros(len(bins), bool))
    ends = jeffreys.quantiles(beta.tails(level))
    ends[0, happened == 0] = 0
    # Only in the outermost bin, which spans many orders of magnitude, can the ratio be above 3.
    ratio = np.minimum(means / (1 - means) * (1 - predicted) / predicted, 3)
    moved = ratio * ends / (1 - ends + ratio * ends)
    return np.stack([np.minimum(ends[0], moved[0]), np.maximum(ends[1], moved[1])])
