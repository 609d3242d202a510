"""The mean of a value over rows, which may have weights or groups, with its 95% interval."""

import math
from dataclasses import dataclass
from typing import NamedTuple, Self

import torch
from torch import Tensor

Z_95 = 1.959963984540054


class Score(NamedTuple):
    """A value and its 95% interval over rows. None means not applicable."""

    value: float | None
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True, eq=False)
class WeightsAndGroups:
    """The weights and groups of the rows that are scored.

    `weights` are positive, in float64. `groups` numbers each row's group; a group's rows are
    consecutive, and only different groups are independent. None means equal, or independent.
    """

    weights: Tensor | None = None
    groups: Tensor | None = None

    def __getitem__(self, rows: slice | Tensor) -> Self:
        return type(self)(*(None if one is None else one[rows] for one in vars(self).values()))

    @property
    def is_plain(self) -> bool:
        return self.weights is None and self.groups is None

    def unweighted(self) -> Self:
        return type(self)(None, self.groups)

    def shares(self, rows: int) -> Tensor:
        """Return each row's share of all the weight."""
        weights = torch.ones(rows, dtype=torch.float64) if self.weights is None else self.weights
        return weights / weights.sum()

    def mean(self, values: Tensor) -> Tensor:
        """Average along the first dimension, in float64."""
        if self.weights is None:
            return values.double().mean(dim=0)
        return torch.tensordot(self.shares(len(values)), values.double(), dims=1)

    def by_group(self, values: Tensor) -> Tensor:
        """Sum the values of each group."""
        if self.groups is None:
            return values
        return self.groups.unique_consecutive(return_inverse=True)[1].bincount(values)

    def half_width(self, values: Tensor) -> float | None:
        """Return half of the mean's interval, or None if there is only one group.

        It uses the cluster-robust variance (Liang and Zeger, 1986), which is what resampling whole
        groups estimates, and Student's quantile, since groups may be few.
        """
        if self.is_plain:
            rows = len(values)
            return Z_95 * float(values.double().std()) / math.sqrt(rows) if rows > 1 else None
        sums = self.by_group(self.shares(len(values)) * (values.double() - self.mean(values)))
        if (count := len(sums)) < 2:
            return None
        return widening(count) * Z_95 * float(sums.norm())


PLAIN = WeightsAndGroups()


def widening(groups: int) -> float:
    """The factor that widens an interval to make up for having few groups (Hesterberg, 2015)."""
    from scipy.special import stdtrit

    return math.sqrt(groups / (groups - 1)) * float(stdtrit(groups - 1, 0.975)) / Z_95


def share_score(hits: Tensor, sample: WeightsAndGroups = PLAIN) -> Score:
    """Return the fraction that is True, with the score interval of Wilson (1927).

    Under weights or groups, that is for the effective number of rows (Korn and Graubard, 1998).
    """
    hits = hits.flatten()
    share, rows = min(float(sample.mean(hits)), 1.0), float(len(hits))
    if not sample.is_plain:
        if (half := sample.half_width(hits)) is None:
            return Score(share)
        if hits.all() or not hits.any():  # Nothing shows how alike a group's rows are.
            rows = 1 / float(sample.by_group(sample.shares(len(hits))).square().sum())
        elif half:
            rows = min(rows, share * (1 - share) * (Z_95 / half) ** 2)
    pull = Z_95**2 / rows
    centre = (share + pull / 2) / (1 + pull)
    half = math.sqrt(pull * (share * (1 - share) + pull / 4)) / (1 + pull)
    return Score(share, max(centre - half, 0.0), min(centre + half, 1.0))


def mean_score(rows: Tensor | None, sample: WeightsAndGroups = PLAIN, least: float = 0.0) -> Score:
    """Return the mean with its normal interval, which is cut off below at `least`."""
    if rows is None:
        return Score(None)
    mean, half = float(sample.mean(rows.flatten())), sample.half_width(rows.flatten())
    return Score(mean) if half is None else Score(mean, max(mean - half, least), mean + half)
