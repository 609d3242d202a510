"""Pick the best candidate on validation rows, and measure how much that flatters those rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from members.evaluation.calibration.cross_fitting import RowScores, folds

C = TypeVar("C")


@dataclass(frozen=True)
class Selection(Generic[C]):
    """The best candidate on all rows, and for each fold the best without that fold."""

    winner: C
    without_fold: list[C]

    def optimism(
        self, scores_of: Callable[[C], RowScores | None], item_sizes: Tensor
    ) -> RowScores | None:
        """Score each fold with the candidate that won without it, minus the winner's scores.

        Return None if one of those candidates has no scores.
        """
        own, *held_out = map(scores_of, [self.winner, *self.without_fold])
        if not (own and all(held_out)):
            return None
        gaps = RowScores(*map(torch.zeros_like, own))
        for fold, scores in zip(folds(item_sizes), filter(None, held_out), strict=True):
            for gap, theirs, ours in zip(gaps, scores, own, strict=True):
                gap[fold] = (theirs - ours)[fold]
        return gaps


def select(candidates: Sequence[C], losses: Callable[[C], Sequence[Any]]) -> Selection[C]:
    """Pick the candidates of least loss. A tie goes to the earlier one.

    `losses` returns a candidate's loss on all rows, and then on all but each fold.
    """
    by_rows = zip(*map(losses, candidates), strict=True)
    winner, *without_fold = (candidates[rivals.index(min(rivals))] for rivals in by_rows)
    return Selection(winner, without_fold)
