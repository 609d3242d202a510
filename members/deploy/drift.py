"""Find out whether a batch's inputs or uncertainty differ from those of the validation rows.

Each measure gets a two-sample Kolmogorov-Smirnov test, with Bonferroni's correction (Rabanser et
al., 2019). The distributions are compared at stored cut points alone, which can only lower the
statistic, and lets the counts of chunks add up. The cut points lie on a grid, so that none of them
gives away a validation row's value.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray

from members.data.preprocessing.formats import InputFormat
from members.likelihoods import Predictive
from members.nn.models import Inputs

# The false alarm rate: the chance of reporting a batch that has not drifted.
LEVEL = 0.01
# A smaller distance is not reported, however many rows prove it.
LEAST_DISTANCE = 0.1
CUTS, NAMED = 33, 5
# The grid's step follows the spread of at least this many neighbouring rows, or groups.
LEAST_ROWS = 10
# This many rows at each end have no say in the cut points, which would show how extreme they are.
TRIMMED = 2
# A step of the grid is at least this share of the value, so that rounding splits no tie.
FINEST = 2**-8
# The grid is shifted by this share of a step, so that it misses round numbers.
OFFSET = 0.382
# The measures that follow those of the inputs.
UNCERTAINTIES = ("total uncertainty", "epistemic uncertainty")

# Shaped (rows, measures).
Measures = NDArray[np.float32]


class Drift(NamedTuple):
    """A column or other `measure` that has drifted.

    `distance` is the largest gap between the two cumulative distributions, from 0 to 1.
    """

    measure: str
    distance: float
    p_value: float


class Tally(NamedTuple):
    """How many of `rows` rows lie up to each cut point of each measure."""

    rows: int
    below: NDArray[np.int64]

    def plus(self, other: "Tally | None") -> "Tally":
        return Tally(self.rows + other.rows, self.below + other.below) if other else self


@dataclass(frozen=True)
class Reference:
    """The distribution of each measure over the validation rows.

    A measure has a name, cut points, and a count of the `rows` that lie up to each point. If the
    rows come in `groups`, only those count as independent.
    """

    rows: int
    names: Sequence[str]
    cuts: Sequence[Sequence[float]]
    below: Sequence[Sequence[int]]
    groups: int | None = None

    @classmethod
    def fit(cls, names: Sequence[str], measures: Measures, groups: int | None = None) -> Self:
        cuts, below = [], []
        for column in measures.T:
            ordered = np.sort(column).astype(np.float64)
            cuts.append(_cut_points(ordered, groups or len(ordered)).tolist())
            below.append(np.searchsorted(ordered, cuts[-1], side="right").tolist())
        return cls(len(measures), list(names), cuts, below, groups)

    def joined(self, other: Self) -> Self:
        """Add other measures of the same rows."""
        names, cuts = [*self.names, *other.names], [*self.cuts, *other.cuts]
        return replace(self, names=names, cuts=cuts, below=[*self.below, *other.below])

    @cached_property
    def _tables(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The cut points and the shares up to each, padded to one length."""
        cuts, shares = (np.full((len(self.names), CUTS + 1), fill) for fill in (np.inf, 1.0))
        for at, (points, counts) in enumerate(zip(self.cuts, self.below, strict=True)):
            cuts[at, : len(points)] = points
            shares[at, : len(points)] = np.divide(counts, self.rows)
        return cuts, shares

    def tally(self, measures: Measures) -> Tally:
        cuts = self._tables[0]
        below = np.zeros(cuts.shape, np.int64)
        for at in range(0, len(measures), 128):
            below += (measures[at : at + 128, :, None] <= cuts).sum(axis=0)
        return Tally(len(measures), below)

    def drifts(self, tally: Tally) -> list[Drift]:
        """Return what has drifted, the furthest first."""
        distances = abs(tally.below / max(tally.rows, 1) - self._tables[1]).max(axis=1)
        independent = self.groups or self.rows
        rows = independent * tally.rows / (independent + tally.rows)
        p_values = len(self.names) * 2 * np.exp(-2 * rows * distances**2)
        found: dict[str, Drift] = {}
        for at in np.argsort(-distances, kind="stable"):
            if p_values[at] > LEVEL or distances[at] < LEAST_DISTANCE:
                break
            name = self.names[at]
            found.setdefault(name, Drift(name, float(distances[at]), float(p_values[at])))
        return list(found.values())


def _cut_points(ordered: NDArray[np.float64], independent: int) -> NDArray[np.float64]:
    """Return the next grid point above each quantile, and one below the lowest.

    Near a quantile, the grid's step is a power of two. It is about half the range of the values
    around the quantile, or the gap to the next different value if that is wider.
    """
    reach = max(LEAST_ROWS * len(ordered) // (2 * independent), len(ordered) // (2 * CUTS))
    inner = ordered[TRIMMED:-TRIMMED] if len(ordered) >= LEAST_ROWS else ordered
    ranks = np.linspace(0, len(inner) - 1, CUTS).astype(int)
    values, distinct = inner[ranks], np.unique(inner)
    spans = inner.take(ranks + reach, mode="clip") - inner.take(ranks - reach, mode="clip")
    gaps = np.diff(distinct) if len(distinct) > 1 else np.array([FINEST])
    widths = np.maximum(spans / 2, gaps.take(distinct.searchsorted(values), mode="clip"))
    # A few values may lie close together by chance. A table's features have a deviation of 1.
    widths = np.maximum(widths, FINEST * abs(values) if independent >= LEAST_ROWS else 1)
    steps = 2 ** np.floor(np.log2(widths))
    above = (np.floor(values / steps - OFFSET) + 1 + OFFSET) * steps
    return np.unique(np.append(above, above[0] - steps[0]))


def note_of(drifts: Sequence[Drift]) -> str:
    named = ", ".join(f"{one.measure} ({one.distance:.2f})" for one in drifts[:NAMED])
    more = f" and {len(drifts) - NAMED:,} more" if len(drifts) > NAMED else ""
    return (
        f"Drift: these rows differ from the validation rows in {named}{more}, by a distance from 0 "
        "to 1. Intervals, sets and --abstain hold only for rows like those"
    )


def measured(inputs: Measures, prediction: Predictive) -> Measures:
    """Add each row's uncertainties to the measures of its inputs."""
    return np.concatenate([inputs, of_prediction(prediction)], axis=1, dtype=np.float32)


def of_prediction(prediction: Predictive) -> Measures:
    """Measure each row's `UNCERTAINTIES`. A row with several targets gets their mean."""
    total, epistemic = prediction.total, prediction.epistemic
    both = torch.stack([total, torch.zeros_like(total) if epistemic is None else epistemic], dim=1)
    return both.reshape(len(both), 2, -1).mean(dim=2).clamp_max(1e38).float().numpy()


def of_batch(form: InputFormat, batch: Inputs) -> Measures:
    """Measure inputs that are in the form that the network takes."""
    return form.drift_measures(form.unbatched(batch))
