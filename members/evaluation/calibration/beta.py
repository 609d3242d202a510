"""A Beta distribution for each class's probability, and its isotonic recalibration.

This follows Branch-SWAG, section 3.2. Each Beta is mirrored, as there, so that it describes the
rarer of the outcomes "this class" and "another class". That keeps probabilities near 1 precise. A
case is one class in one row.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from members.likelihoods.bins import HALF_EDGES
from members.likelihoods.classification import Prediction

SHAPES = ("unimodal", "bimodal")
# The minimum number of cases for a shape, and for a bin.
LEAST_CASES, LEAST_IN_BIN = 50, 10
KNOTS = np.linspace(0, 1, 201)
# The range of α + β. Above it the draws all agree; below it they are certain and disagree.
CONCENTRATIONS = (1e-6, 1e10)

Floats = NDArray[np.float64]
# For each shape, the predicted levels at which the observed frequency reaches each of `KNOTS`.
Maps = Mapping[str, Sequence[float] | None]


class Betas(NamedTuple):
    """Beta(a, b) for the rarer outcome, which is "another class" where `mirrored`."""

    a: Floats
    b: Floats
    mirrored: NDArray[np.bool_]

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

    def of_shape(self, shape: str) -> NDArray[np.bool_]:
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


def rarer_happened(betas: Betas, labels: Tensor) -> NDArray[np.bool_]:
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
