"""The recalibrated interval for the observed frequency of an outcome among similar cases.

Branch-SWAG (section 3.2) takes each Beta's quantiles at the levels that an isotonic map gives. That
fails in two cases. If the Betas are narrower than their miscalibration, every level rounds to 0 or
1, and so do the quantiles. If all levels come from one frequency, the map ignores that frequency's
sampling error. In both cases the interval is computed from the validation counts.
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

# Outside this range a level has lost its precision.
LEVELS = (1e-280, 1 - 1e-12)
# The map's interval is kept if it contains the frequency with this fraction of its stated level.
LEAST_SUPPORT = 0.9

# For each shape and each bin: its independent cases, how many of them had the rarer outcome, and
# their mean predicted probability of it. A bin with too few cases holds zeros.
Counts = Mapping[str, Sequence[Sequence[float]]]
Flags = NDArray[np.bool_]


def count(prediction: Prediction, labels: Tensor) -> dict[str, list[list[float]]]:
    """Compute the `Counts` of a prediction shaped (rows, classes)."""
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
    """Return the stacked lower and upper bounds for each rarer outcome; NaN where unknown."""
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
            failed = known[
                ~_is_supported(found[:, known], level, bins[known], some.bin[known] == 0)
            ]
            found[:, failed] = _from_counts(some.mean[failed], level, bins[failed])
        ends[:, cases] = found
    return ends


def _from_map(betas: Betas, level: float, knots: Sequence[float]) -> Floats:
    """Return the map's interval; NaN if its upper level is saturated or both levels are equal."""
    low, high = np.interp(beta.tails(level), beta.KNOTS, knots)
    if not LEVELS[0] < high < LEVELS[1] or math.isclose(low, high, rel_tol=1e-6):
        return np.full((2, len(betas.a)), np.nan)
    return betas.quantiles([low, high])


def _is_supported(ends: Floats, level: float, bins: Floats, is_outermost: Flags) -> Flags:
    """Check each interval against the counts in its case's bin. A NaN interval fails.

    It must probably contain the frequency under the prior of `beta.observed_levels`. That prior can
    outweigh a few rows, so the counts alone must allow the interval too. In bin 0, whose cases
    share no one frequency, only the second test applies.
    """
    from scipy.special import betainc

    cases, happened, predicted = bins.T
    below = betainc(happened + 1, cases - happened + 1 / predicted - 1, ends)
    is_likely = below[1] - below[0] >= LEAST_SUPPORT * level
    chance_of_less = betainc(happened + 0.5, cases - happened + 0.5, ends[1])
    is_allowed = (happened == 0) | (chance_of_less >= beta.tails(level)[0])
    return (is_likely | is_outermost) & is_allowed & ~np.isnan(ends[1])


def _from_counts(means: Floats, level: float, bins: Floats) -> Floats:
    """Return the Jeffreys interval (Brown et al., 2001) for the frequency in each case's bin.

    It is widened to cover both a frequency that is constant within the bin and one that follows the
    predicted odds.
    """
    cases, happened, predicted = bins.T
    jeffreys = Betas(happened + 0.5, cases - happened + 0.5, np.zeros(len(bins), bool))
    ends = jeffreys.quantiles(beta.tails(level))
    ends[0, happened == 0] = 0
    # Only in the outermost bin, which spans many orders of magnitude, can the ratio be above 3.
    ratio = np.minimum(means / (1 - means) * (1 - predicted) / predicted, 3)
    moved = ratio * ends / (1 - ends + ratio * ends)
    return np.stack([np.minimum(ends[0], moved[0]), np.maximum(ends[1], moved[1])])
