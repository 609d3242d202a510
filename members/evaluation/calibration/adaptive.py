"""Adaptive conformal inference (Gibbs and Candès, 2021), for rows that arrive in time order.

    αₜ₊₁ = αₜ + step · (α − errₜ)

Bounds are set at the level 1 − αₜ of the recent scores, and errₜ is the share of the next batch
that they miss. Since αₜ stays bounded, the mean of errₜ tends to α, however the rows drift.

Rows that trained the model are too easy, and would make the bounds too narrow. So a track of rows
in doubt starts with floors: the thresholds from before it. They are lifted for good once its own
threshold reaches that level, since such rows are as hard as held-out ones.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import NDArray

from members.evaluation.calibration.conformal import least_rows

# The step is this for each row of a batch, up to the second number.
STEP, LARGEST_STEP = 0.001, 0.1
# A score loses half its weight after this many later ones.
HALF_LIFE = 500
# A threshold from fewer rows is so noisy that it may only widen the bounds.
ROWS_TO_NARROW = 200
# Scores are counted in bins that are 1% wide, so that neither their order nor a row is stored.
BINS_PER_OCTAVE, LEAST_SCORE, LEAST_COUNT = 64, 1e-9, 1e-3


@dataclass(frozen=True)
class Track:
    """A histogram of recent scores, and α − αₜ for each of the `coverages` that are wanted.

    `floors` has a threshold for each too, or is empty. A floor of None stands for no bound at all.
    `doubted` counts the rows that came while there were floors.
    """

    coverages: Sequence[float]
    corrections: Sequence[float]
    bins: Sequence[int] = ()
    counts: Sequence[float] = ()
    floors: Sequence[float | None] = field(default_factory=list)
    doubted: int = 0

    def doubting(self, present: Sequence[float | None]) -> "Track":
        """Prepare for rows that may have trained the model. `present` has the thresholds in use."""
        return replace(self, floors=present) if not (self.floors or self.doubted) else self

    def trusting(self) -> "Track":
        """Prepare for rows that are known to be new. Forget those in doubt, if they were easy."""
        if not self.floors:
            return self
        if self.threshold(0) is None or self._reaches_floor:
            return replace(self, floors=[], doubted=0)
        return Track(self.coverages, [0.0] * len(self.coverages))

    def next_threshold(self, at: int, present: float | None) -> float | None:
        """Return the threshold to use after the `present` one."""
        if (found := self.threshold(at)) is None:
            return present
        floor = self.floors[at] if self.floors else 0
        if sum(self.counts) < ROWS_TO_NARROW:
            found = max(found, present or 0)
        return None if floor is None else max(found, floor)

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
        doubted = self.doubted + len(scores) * bool(self.floors)
        track = Track(self.coverages, corrections, *histogram, self.floors, doubted)
        is_lifted = doubted >= ROWS_TO_NARROW and track._reaches_floor
        return replace(track, floors=[]) if is_lifted else track

    @property
    def _reaches_floor(self) -> bool:
        own, floor = self.threshold(0), self.floors[0] if self.floors else None
        return own is not None and floor is not None and own >= floor
