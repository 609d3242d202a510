"""A Beta distribution for each class's probability, and its recalibration, after Branch-SWAG.

Each is mirrored to describe the rarer outcome, "this class" or "another class". That is the
paper's mirror image, and keeps the digits of a probability near 1.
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
# The fewest cases of a shape, and in a bin.
LEAST_CASES, LEAST_IN_BIN = 50, 10
KNOTS = np.linspace(0, 1, 201)
# Beyond these, α + β means draws that all agree, or that are each sure and disagree.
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
        """The logarithmic bin of each mean. Bin 0 is the outermost."""
        return np.searchsorted(HALF_EDGES.numpy()[:-1], self.mean)

    def quantiles(self, levels: Sequence[float]) -> Floats:
        """Stacked, with the levels first."""
        from scipy.special import betaincinv

        return np.stack([betaincinv(self.a, self.b, level) for level in levels])

    def of_shape(self, shape: str) -> NDArray[np.bool_]:
        return ((self.a < 1) & (self.b < 1)) == (shape == "bimodal")

    def select(self, cases: Any) -> "Betas":
        return Betas(*(part[cases] for part in self))


def fit(prediction: Prediction) -> Betas:
    """By the method of moments: α + β = m (1 − m) / v − 1, for the draws' mean and variance."""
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
    """By shape, each Beta's distribution function at the frequency observed in its bin.

    These are uniform if the Betas are calibrated. The outermost bin is left out: its cases differ
    by many orders of magnitude, so that its frequency describes none of them. So is a bin with
    too few cases to have a frequency.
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
        # One case at the predicted rate is added, so that a bin too small to show any stays there.
        frequency = (happened + 1) / (count + 1 / predicted)
        levels[shape] = betainc(some.a, some.b, frequency)[count >= LEAST_IN_BIN]
    return levels


def isotonic_maps(levels: Mapping[str, Floats]) -> dict[str, list[float] | None]:
    """The isotonic regression of observed frequency on level is the levels' own distribution."""
    return {
        shape: np.quantile(found, KNOTS).tolist() if len(found) >= LEAST_CASES else None
        for shape, found in levels.items()
    }


def recalibrated(levels: Floats, knots: Sequence[float]) -> Floats:
    """Where knots are tied, a level gets the middle of their frequencies."""
    # The slope between two smaller knots can overflow.
    distinct, index = np.unique(np.where(np.less(knots, 1e-280), 0, knots), return_inverse=True)
    return np.interp(levels, distinct, np.bincount(index, KNOTS) / np.bincount(index))


def wasserstein(levels: Floats) -> float:
    """The area between the levels' distribution function and the uniform one. At most 1/2."""
    steps, ordered = np.linspace(0, 1, len(levels) + 1), np.sort(levels)
    start, end = steps[:-1] - ordered, steps[1:] - ordered
    return float((end * abs(end) - start * abs(start)).sum() / 2)


def tails(level: float) -> tuple[float, float]:
    """The levels at which a central interval begins and ends."""
    return (1 - level) / 2, (1 + level) / 2


def unmirrored(betas: Betas, ends: Floats) -> tuple[Tensor, Tensor]:
    """An interval for each class's probability, from the stacked ends for its rarer outcome."""
    lower, upper = np.where(betas.mirrored, 1 - ends[::-1], ends)
    return torch.from_numpy(lower), torch.from_numpy(upper)
