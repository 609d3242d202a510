"""A predictor's calibrated bounds, and how they widen for rows that are unlike training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from members.evaluation.calibration import conformal
from members.likelihoods import Likelihood, Predictive
from members.likelihoods.normal_mixtures import LARGEST_Z

# The share of targets that lie between `lower` and `upper`.
LEVEL = 0.95
# A row's slack is this times the square root of its excess, in widths of a column's range.
# `python -m benchmarks.coverage extremes` tests the rule on rows that were cut from real tables.
SLACK = 4.0
# Beyond this many widths, bounds are empty.
FARTHEST = 0.1


def reach_of(scores: Tensor) -> float | None:
    """Return the threshold at `LEVEL` for a regression's conformal scores, or None for no scores.

    If they are too few for a conformal one, it is Student's bound for normal errors of their size.
    """
    if (found := conformal.quantile(scores, LEVEL)) is not None or not len(scores):
        return found
    from scipy.special import stdtrit

    student = stdtrit(len(scores), (1 + LEVEL) / 2) * float(scores.square().mean().sqrt())
    return max(min(student, LARGEST_Z), float(scores.max()))


class Later(NamedTuple):
    """A backtest: how the bounds held on the latest training rows, after training on the others.

    They covered the share `coverage` of those `rows`. The result is trusted for dates up to
    `horizon` after training's last, in widths of training's range. Such dates get `slack`, or empty
    bounds if that is None. They are marked if `drifts` is true, or if a trend adds `growth` to the
    slack for each width.
    """

    rows: int
    coverage: float
    drifts: bool
    horizon: float
    slack: float | None
    growth: float = 0.0


@dataclass(frozen=True)
class Bounds:
    """Gives predictions their calibrated bounds, and widens those outside training's range.

    `reach` has the result of `reach_of` for each numeric target, and is empty if no rows were held
    out. `later` has the backtest of each date column, by its position.
    """

    reach: Sequence[float | None] = ()
    later: Mapping[int, Later] = field(default_factory=dict)

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored["reach"], {int(at): Later(*one) for at, one in stored["later"].items()})

    def applied(self, prediction: Any, excess: Tensor | None, likelihood: Likelihood) -> Predictive:
        """Give a prediction its bounds. `excess` is that of `TrainingRange`, for a table."""
        changes: dict[str, Any] = {"reach": self.reach} if self.reach else {}
        if excess is not None:
            changes["outside"], slack = self.marks_and_slack(excess)
            unit = likelihood.slack_unit(prediction)
            changes["slack"] = unit * slack.view(-1, *[1] * (unit.ndim - 1))
        return replace(prediction, **changes)

    def marks_and_slack(self, excess: Tensor) -> tuple[Tensor, Tensor]:
        """Mark the columns in which each row is unlike training, and give the row's slack."""
        size = excess.abs().double()
        marks, slack = size > 0, (SLACK * size.sqrt()).where(size <= FARTHEST, math.inf)
        for at, later in self.later.items():
            is_later = (torch.arange(excess.shape[1]) == at) & (excess > 0)
            is_tested = is_later & (excess <= later.horizon)
            slack = slack.where(~is_later, math.inf)
            if later.slack is not None:
                slack = slack.where(~is_tested, later.slack + later.growth * size)
            marks = marks if later.drifts or later.growth else marks & ~is_tested
        return marks, slack.amax(dim=1)
