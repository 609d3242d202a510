"""Cross-fitting: score each validation row under a choice that the other rows made.

Rows that chose a temperature or a setting would otherwise flatter it, and the conformal threshold.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import torch
from torch import Tensor

from members.evaluation.calibration.temperature import bounded, fit_temperature
from members.likelihoods.averaging import Predictive, mean_of
from members.likelihoods.scores import PLAIN, WeightsAndGroups

FOLDS = 5
# Keeps an NLL finite in float32.
LARGEST_NLL = 1e30
# Fewer held-out rows than this cannot show that a temperature is needed, or that nothing drifts.
ENOUGH_ROWS = 100


class RowScores(NamedTuple):
    """Each target's NLL and conformal score."""

    nll: Tensor
    conformal: Tensor

    @classmethod
    def of(cls, prediction: Predictive, targets: Tensor) -> Self:
        logs = prediction.log_prob(targets)
        nll = -(logs if prediction.discrete else bounded(logs))
        return cls(
            nll.clamp_max(LARGEST_NLL).double(), prediction.conformal_scores(targets).double()
        )

    def beats(self, other: Self, sample: WeightsAndGroups = PLAIN) -> bool:
        """Whether the NLL is below the other's by more than a standard error."""
        half_width = sample.half_width(gains := other.nll - self.nll)
        return bool(half_width and float(sample.mean(gains)) > half_width / 2)

    def plus(self, other: Self | None) -> Self:
        return type(self)(*map(torch.add, self, other)) if other else self


def folds(item_sizes: Tensor) -> Iterator[Tensor]:
    """Yield a mask of each fold's targets. An item, such as a sentence, stays in one fold."""
    count = min(FOLDS, len(item_sizes))  # A single item gives no folds.
    numbers = (torch.arange(len(item_sizes)) % count).repeat_interleave(item_sizes)
    return (numbers == fold for fold in range(count if count > 1 else 0))


def cross_fitted_temperature(
    members: Sequence[Predictive],
    targets: Tensor,
    item_sizes: Tensor,
    sample: WeightsAndGroups = PLAIN,
) -> RowScores:
    """Score each fold of the members' average, at the temperature that the other folds give."""
    scores = RowScores.of(mean_of(members), targets)
    for fold in folds(item_sizes):
        temperature = fit_temperature(
            [one[~fold] for one in members], targets[~fold], sample[~fold]
        )
        held_out = mean_of((one[fold] for one in members), temperature)
        scores.nll[fold], scores.conformal[fold] = RowScores.of(held_out, targets[fold])
    return scores
