"""Adaptive conformal inference (Gibbs and Candès, 2021), for rows that arrive in time order.

    αₜ₊₁ = αₜ + step · (α − errₜ)

Bounds are set at the level 1 − αₜ of the recent scores, and errₜ is the share of the next batch
that they miss. Since αₜ stays bounded, the mean of errₜ tends to α, however the rows drift.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from members.evaluation.calibration.conformal import least_rows

# The step is this for each row of a batch, up to the second number.
STEP, LARGEST_STEP = 0.001, 0.1
# A score loses half its weight after this many later ones.
HALF_LIFE = 500
# Scores are counted in bins that are 1% wide, so that neither their order nor a row is stored.
BINS_PER_OCTAVE, LEAST_SCORE, LEAST_COUNT = 64, 1e-9, 1e-3


@dataclass(frozen=True)
class Track:
    """A histogram of recent scores, and α − αₜ for each of the `coverages` that are wanted."""

    coverages: Sequence[float]
    corrections: Sequence[float]
    bins: Sequence[int] = ()
    counts: Sequence[float] = ()

    def threshold(self, at: int) -> float | None:
        """Return the threshold for one of the coverages, or None while scores are too few."""
        coverage, rows = self.coverages[at], sum(self.counts)
        if rows < least_rows(coverage):
            return None
        rank = round((rows + 1) * (coverage + self.corrections[at]), 9)
        place = min(int(np.searchsorted(np.cumsum(self.counts), rank)), len(self.bins) - 1)
        # Where the paper's bounds would be infinite, these grow beyond the largest score.
        growth = 1 + max(rank - rows, 0) / (rows * (1 - coverage))
        return float(growth * 2 ** (self.bins[place] / BINS_PER_OCTAVE))

    def updated(self, scores: NDArray[np.float64]) -> "Track":
        """Learn from the scores of the next batch."""
        if not len(scores):
            return self
        corrections, step = list(self.corrections), min(STEP * len(scores), LARGEST_STEP)
        for at, coverage in enumerate(self.coverages):
            if (threshold := self.threshold(at)) is not None:
                change = step * (float(np.mean(scores > threshold)) - (1 - coverage))
                corrections[at] = max(corrections[at] + change, -coverage)
        new = np.ceil(BINS_PER_OCTAVE * np.log2(scores.clip(LEAST_SCORE)))
        bins, places = np.unique([*self.bins, *new], return_inverse=True)
        faded = np.multiply(self.counts, math.pow(0.5, len(scores) / HALF_LIFE))
        counts = np.bincount(places, [*faded, *np.ones(len(new))])
        kept = counts >= LEAST_COUNT
        histogram = bins[kept].astype(int).tolist(), counts[kept].round(6).tolist()
        return Track(self.coverages, corrections, *histogram)
