"""A predictor's calibrated bounds, and how they widen for rows that are unlike training."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from members.likelihoods import Likelihood, Predictive

# The share of targets that lie between `lower` and `upper`.
LEVEL = 0.95
# A row that is beyond a column's range by one width of that range would get this much slack.
# `python -m benchmarks.coverage extremes` tests the rule on rows that were cut from real tables.
SLACK_PER_WIDTH = 10.0
# Beyond this many widths, bounds are empty.
FARTHEST = 0.25


class Later(NamedTuple):
    """How bounds held on the latest training rows, when only the earlier ones were trained on.

    They held `coverage` of those `rows`. That speaks for dates up to `horizon` after training's, in
    widths of its range. If the rows have drifted, such dates get `slack`; None leaves them empty.
    """

    rows: int
    coverage: float
    drifts: bool
    horizon: float
    slack: float | None


@dataclass(frozen=True)
class Bounds:
    """`reach` has each numeric target's conformal threshold at `LEVEL`, or None if rows were too
    few. `later` has what is known of later dates, by the position of their input column.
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
        marks, slack = size > 0, (SLACK_PER_WIDTH * size).where(size <= FARTHEST, math.inf)
        for at, later in self.later.items():
            is_later = (torch.arange(excess.shape[1]) == at) & (excess > 0)
            is_tested = is_later & (excess <= later.horizon)
            slack = slack.where(~is_later, math.inf)
            slack = slack.where(~is_tested, math.inf if later.slack is None else later.slack)
            marks = marks if later.drifts else marks & ~is_tested
        return marks, slack.amax(dim=1)
