"""A Beta distribution for each class's probability, and its isotonic recalibration.

This follows Branch-SWAG, section 3.2. Each Beta is mirrored, as there, so that it describes the
rarer of the outcomes "this class" and "another class". That keeps probabilities near 1 precise. A
case is one class in one row.

A recalibrated interval is for the observed frequency of an outcome among similar cases. It takes
each Beta's quantiles at the levels that an isotonic map gives, which can fail in two ways. If the
Betas are narrower than their miscalibration, every level rounds to 0 or 1, and so do the quantiles.
If all levels come from one frequency, the map ignores that frequency's sampling error. The interval
is then computed from the validation counts.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from members.likelihoods.bins import HALF_EDGES
from members.likelihoods.classification import Prediction
from members.likelihoods.ranking import Flags, Floats

SHAPES = ("unimodal", "bimodal")
# The minimum number of cases for a shape, and for a bin.
LEAST_CASES, LEAST_IN_BIN = 50, 10
KNOTS = np.linspace(0, 1, 201)
# The range of α + β. Above it the draws all agree; below it they are certain and disagree.
CONCENTRATIONS = (1e-6, 1e10)
# Outside this range a level has lost its precision.
LEVELS = (1e-280, 1 - 1e-12)
# The map's interval is kept if it contains the frequency with this fraction of its stated level.
LEAST_SUPPORT = 0.9

# For each shape, the predicted levels at which the observed frequency reaches each of `KNOTS`.
Maps = Mapping[str, Sequence[float] | None]
# For each shape and each bin: its independent cases, how many of them had the rarer outcome, and
# their mean predicted probability of it. A bin with too few cases holds zeros.
Counts = Mapping[str, Sequence[Sequence[float]]]


class Betas(NamedTuple):
    """Beta(a, b) for the rarer outcome, which is "another class" where `mirrored`."""

    a: Floats
    b: Floats
    mirrored: Flags

    @property
    def mean(self) -> Floats:
        return self.a / (self.a + self.b)

    @property
    def bin(self) -> NDArray[np.intp]:
        """The index of each mean's logarithmic bin. Bin 0 is the one nearest to 0."""
        return np.searchsorted(HALF_EDGES.numpy()[:-1], self.mean)

    def quantiles(self, levels: Sequence[float]) -> Floats:
        """Return the quantiles, stacked along a new first dimension."""
        from scipy.special import betaincinv

        return np.stack([betaincinv(self.a, self.b, level) for level in levels])

    def of_shape(self, shape: str) -> Flags:
        return ((self.a < 1) & (self.b < 1)) == (shape == "bimodal")

    def select(self, cases: Any) -> "Betas":
        return Betas(*(part[cases] for part in self))


def fit(prediction: Prediction) -> Betas:
    """Fit by the method of moments: α + β = m (1 − m) / v − 1, with mean m and variance v."""
    assert prediction.variance is not None
    logs = prediction.log_mean.double().numpy(force=True)
    variance = prediction.variance.double().numpy(force=True)
    mirrored = logs > np.log(0.5)
    rare = np.where(mirrored, -np.expm1(logs), np.exp(logs)).clip(1e-100)
    total = (rare * (1 - rare) / variance.clip(1e-200) - 1).clip(*CONCENTRATIONS)
    return Betas(rare * total, (1 - rare) * total, mirrored)


def rarer_happened(betas: Betas, labels: Tensor) -> Flags:
    is_class = labels.numpy()[..., None] == np.arange(betas.a.shape[-1])
    return is_class != betas.mirrored


def observed_levels(prediction: Prediction, labels: Tensor) -> dict[str, Floats]:
    """For each shape, evaluate each Beta's CDF at the frequency observed in its bin.

    These levels are uniform if the Betas are calibrated. Bins with too few cases are left out. So
    is bin 0, whose cases span many orders of magnitude and share no one frequency.
    """
    from scipy.special import betainc

    betas = fit(prediction)
    outcomes, index = rarer_happened(betas, labels), betas.bin
    levels = {}
    for shape in SHAPES:
        cases = betas.of_shape(shape) & (index > 0)
        some, bins = betas.select(cases), index[cases]
        count = np.bincount(bins)[bins]
        happened = np.bincount(bins, outcomes[cases])[bins]
        predicted = np.bincount(bins, some.mean)[bins] / count
        # Add one pseudo-case at the predicted rate, so that a bin with no events stays near it.
        frequency = (happened + 1) / (count + 1 / predicted)
        levels[shape] = betainc(some.a, some.b, frequency)[count >= LEAST_IN_BIN]
    return levels


def isotonic_maps(levels: Mapping[str, Floats]) -> dict[str, list[float] | None]:
    """Fit each shape's isotonic regression (Zadrozny and Elkan, 2002) of frequency on level.

    Its solution is the empirical CDF of the levels, which is stored as quantiles.
    """
    return {
        shape: np.quantile(found, KNOTS).tolist() if len(found) >= LEAST_CASES else None
        for shape, found in levels.items()
    }


def recalibrated(levels: Floats, knots: Sequence[float]) -> Floats:
    """Apply an isotonic map to levels. Tied knots get the mean of their frequencies."""
    # The slope between two smaller knots can overflow.
    distinct, index = np.unique(np.where(np.less(knots, 1e-280), 0, knots), return_inverse=True)
    return np.interp(levels, distinct, np.bincount(index, KNOTS) / np.bincount(index))


def wasserstein(levels: Floats) -> float:
    """Return the Wasserstein distance of the levels from uniform (Branch-SWAG, section 4.2)."""
    steps, ordered = np.linspace(0, 1, len(levels) + 1), np.sort(levels)
    start, end = steps[:-1] - ordered, steps[1:] - ordered
    return float((end * abs(end) - start * abs(start)).sum() / 2)


def tails(level: float) -> tuple[float, float]:
    """Return the quantile levels at which a central interval begins and ends."""
    return (1 - level) / 2, (1 + level) / 2


def unmirrored(betas: Betas, ends: Floats) -> tuple[Tensor, Tensor]:
    """Convert stacked bounds for the rarer outcome to bounds for each class's probability."""
    lower, upper = np.where(betas.mirrored, 1 - ends[::-1], ends)
    return torch.from_numpy(lower), torch.from_numpy(upper)


def counts_of(prediction: Prediction, labels: Tensor) -> dict[str, list[list[float]]]:
    """Compute the `Counts` of a prediction shaped (rows, classes)."""
    betas = fit(prediction)
    happened, index = rarer_happened(betas, labels), betas.bin
    counts = {}
    for shape in SHAPES:
        table, of_shape = np.zeros((len(HALF_EDGES), 3)), betas.of_shape(shape)
        for at in range(len(table)):
            cases = of_shape & (index == at)
            if (total := cases.sum()) >= LEAST_IN_BIN:
                # One mistake can show twice in a row: in the class chosen, and in the true one.
                independent = max(cases.any(axis=-1).sum(), total / 2)
                predicted = betas.select(cases).mean.mean()
                table[at] = independent, independent * happened[cases].mean(), predicted
        counts[shape] = table.tolist()
    return counts


def recalibrated_interval(betas: Betas, level: float, maps: Maps, counts: Counts | None) -> Floats:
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
    low, high = np.interp(tails(level), KNOTS, knots)
    if not LEVELS[0] < high < LEVELS[1] or math.isclose(low, high, rel_tol=1e-6):
        return np.full((2, len(betas.a)), np.nan)
    return betas.quantiles([low, high])


def _is_supported(ends: Floats, level: float, bins: Floats, is_outermost: Flags) -> Flags:
    """Check each interval against the counts in its case's bin. A NaN interval fails.

    It must probably contain the frequency under the prior of `observed_levels`. That prior can
    outweigh a few rows, so the counts alone must allow the interval too. In bin 0, whose cases
    share no one frequency, only the second test applies.
    """
    from scipy.special import betainc

    cases, happened, predicted = bins.T
    below = betainc(happened + 1, cases - happened + 1 / predicted - 1, ends)
    is_likely = below[1] - below[0] >= LEAST_SUPPORT * level
    chance_of_less = betainc(happened + 0.5, cases - happened + 0.5, ends[1])
    is_allowed = (happened == 0) | (chance_of_less >= tails(level)[0])
    return (is_likely | is_outermost) & is_allowed & ~np.isnan(ends[1])


def _from_counts(means: Floats, level: float, bins: Floats) -> Floats:
    """Return the Jeffreys interval (Brown et al., 2001) for the frequency in each case's bin.

    It is widened to cover both a frequency that is constant within the bin and one that follows the
    predicted odds.
    """
    cases, happened, predicted = bins.T
    jeffreys = Betas(happened + 0.5, cases - happened + 0.5, np.zeros(len(bins), bool))
    ends = jeffreys.quantiles(tails(level))
    ends[0, happened == 0] = 0
    # Only in the outermost bin, which spans many orders of magnitude, can the ratio be above 3.
    ratio = np.minimum(means / (1 - means) * (1 - predicted) / predicted, 3)
    moved = ratio * ends / (1 - ends + ratio * ends)
    return np.stack([np.minimum(ends[0], moved[0]), np.maximum(ends[1], moved[1])])
