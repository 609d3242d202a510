"""Score a regression's ensemble as it grows, without going over every member's mixture again.

A mixture's density and distribution function are sums over its members. The distribution function
is summed on a grid for each row, from which the CRPS and the interval follow to about three digits.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property, partial
from statistics import NormalDist
from typing import Any

import torch
from torch import Tensor
from torch.special import ndtri

from members.likelihoods.normal_mixtures import NormalMixture, in_blocks
from members.likelihoods.regression_prediction import ENDS, RegressionPrediction

# The grid is even in asinh, from a row's mean, and in units of a third of its standard deviation.
_STEPS = torch.linspace(-5.5, 5.5, 64, dtype=torch.float64)
# A row is scored without the grid if that is further off than this share for the first members, or
# if its standard deviation has since changed by more than this factor.
_MOST_ERROR, _MOST_CHANGE = 0.005, 1.5


@dataclass(frozen=True, eq=False)
class _Scored(RegressionPrediction):
    """`known` has each row's log density and CRPS for its target, and its interval's two ends."""

    known: Tensor = field(kw_only=True)

    def log_prob(self, targets: Any) -> Tensor:
        return self.known[:, 0]

    def crps(self, targets: Any) -> Tensor:
        return self.known[:, 1]

    @cached_property
    def _bounds(self) -> tuple[Tensor, Tensor]:
        return self.known[:, 2], self.known[:, 3]

    def _fields_by_row(self) -> list[str]:
        return [*super()._fields_by_row(), "known"]


class GrowingScores:
    """Begins with `first`, which is the average of that many `members`."""

    def __init__(self, first: Any, members: int, targets: Tensor) -> None:
        self._targets, self._members, self._std = targets.double(), members, first.std
        self._centre, self._unit = first.mean[:, None], self._std[:, None] / 3
        self._log_density = first.log_prob(targets) + math.log(members)
        self._sums = members * self._terms(first)
        exact = _exact(first, targets)
        errors = (self._from_grid(first) - exact).abs()
        sizes = torch.stack([exact[:, 0], *[exact[:, 2] - exact[:, 1]] * 2], dim=1)
        self._fits = (errors <= _MOST_ERROR * sizes).all(dim=1)

    def add(self, member: RegressionPrediction, average: RegressionPrediction) -> _Scored:
        """Return the new `average`, ready to be scored on the targets and on no others."""
        targets, self._members = self._targets, self._members + 1
        self._log_density = self._log_density.logaddexp(member.log_prob(targets))
        self._sums += self._terms(member)
        found, change = self._from_grid(average), (average.std / self._std).log().abs()
        if (is_off := ~self._fits | (change > math.log(_MOST_CHANGE))).any():
            found[is_off] = _exact(average[is_off], targets[is_off])
        known = torch.cat([self._log_density[:, None] - math.log(self._members), found], dim=1)
        fields = average.means, average.stds, average.weights, average.shapes, average.floor
        return _Scored(*fields, known=known)

    def _from_grid(self, average: RegressionPrediction) -> Tensor:
        """Approximate `_exact`."""
        miss, at_target, below = (self._sums / self._members).tensor_split([1, 2], dim=1)
        half_spread = torch.trapezoid(below * (1 - below) * _STEPS.cosh(), _STEPS)[:, None]
        ends = [self._quantile(level, below, at_target) for level in ENDS]
        if (floor := average.floor) is not None:
            ends = [end.maximum(floor[..., None]) for end in ends]
        return torch.cat([miss - half_spread * self._unit, *ends], dim=1)

    def _terms(self, part: RegressionPrediction) -> Tensor:
        """Return each row's E|X − y| and F(y), and then F on its grid."""

        def block(rows: slice) -> Tensor:
            mixture, targets = part[rows].to(torch.float64).components(), self._targets[rows]
            means, unit = mixture.means - self._centre[rows], self._unit[rows]
            fields = means / unit, mixture.stds / unit, mixture.weights
            standard = NormalMixture(*(one.float() for one in fields))
            nodes = map(partial(standard.means.new_full, targets.shape), _STEPS.sinh().tolist())
            found = [mixture.miss(targets), mixture.cdf(targets), *map(standard.cdf, nodes)]
            return torch.stack(found, dim=1)

        return in_blocks(len(self._targets), part[:1].components().means.numel(), block)

    def _quantile(self, level: float, below: Tensor, at_target: Tensor) -> Tensor:
        """Interpolate Φ⁻¹(F). The target is always on the right side, so coverage is exact."""
        after = (below < level).sum(dim=1, keepdim=True).clamp(1, len(_STEPS) - 1)
        pair = torch.cat([after - 1, after], dim=1)
        low, high = ndtri(below.gather(1, pair).clamp(1e-9, 1 - 1e-9)).split(1, dim=1)
        share = ((NormalDist().inv_cdf(level) - low) / (high - low)).nan_to_num().clamp(0, 1)
        start, end = (self._centre + self._unit * _STEPS.sinh()[pair]).split(1, dim=1)
        found, targets = start.lerp(end, share), self._targets[:, None]
        above, under = (targets.nextafter(targets + way * math.inf) for way in (1, -1))
        return torch.where(at_target < level, found.fmax(above), found.fmin(under))


def _exact(prediction: RegressionPrediction, targets: Tensor) -> Tensor:
    return torch.stack([prediction.crps(targets), prediction.lower, prediction.upper], dim=1)
